"""Action spaces. Policies, schedules and solvers choose actions through this interface, and do not enumerate them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.numerics.arrays import sample_categorical, sample_stratified


class QFunction(Protocol):
    """The result of planning: Q_h(x, a) for the steps below `horizon`."""

    @property
    def horizon(self) -> int: ...

    @property
    def initial_value(self) -> float:
        """The mean of max_a Q_0(x, a) over the start distribution."""

    def compute_q_values(self, step: int, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        """Q at `step`, for all discrete actions."""


class ActionSpace(Protocol):
    """Encoded actions. `Codec` converts them to the env's format."""

    def sample_actions(self, row_count: int, rng: np.random.Generator, *, stratified: bool) -> Num[Array, "n ..."]:
        """Uniform actions. If `stratified`, they are together as balanced as `row_count` allows."""

    def maximize_q_values(
        self, q_function: QFunction, step: int, x: Num[Array, "n D"], mask: Bool[Array, "n K"] | None = None
    ) -> tuple[Num[Array, "n ..."], Float[Array, "n"]]:
        """The best action for each row of `x` among those that `mask` allows, and its Q-value."""


@dataclass(frozen=True)
class DiscreteActionSpace:
    """The indices below `num_actions`."""

    num_actions: int

    def sample_actions(self, row_count: int, rng: np.random.Generator, *, stratified: bool) -> Int[Array, "n"]:
        if stratified:
            return sample_stratified(self.num_actions, row_count, rng)
        return rng.integers(self.num_actions, size=row_count)

    def maximize_q_values(
        self, q_function: QFunction, step: int, x: Num[Array, "n D"], mask: Bool[Array, "n K"] | None = None
    ) -> tuple[Int[Array, "n"], Float[Array, "n"]]:
        return select_best_actions(q_function.compute_q_values(step, x), mask)

    def sample_best_actions(
        self, q_values: Float[Array, "n K"] | None, row_count: int, tolerance: float, rng: np.random.Generator
    ) -> Int[Array, "n"]:
        """Uniform among the actions within the relative `tolerance` of the best. Without `q_values`, among all."""
        q_values = np.zeros((row_count, self.num_actions)) if q_values is None else q_values
        best_values = q_values.max(1, keepdims=True)
        return sample_categorical(q_values >= best_values - tolerance * np.abs(best_values), rng)


def select_best_actions(
    q_values: Float[Array, "n K"], mask: Bool[Array, "n K"] | None = None
) -> tuple[Int[Array, "n"], Float[Array, "n"]]:
    """The masked argmax over discrete actions, and the maximum. Ties go to the first action."""
    q_values = q_values if mask is None else np.where(mask, q_values, -np.inf)
    actions = q_values.argmax(1)
    return actions, q_values[np.arange(len(actions)), actions]

"""The paper's own setting: finite classes Φ and Υ, searched exhaustively."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, Dynamics, FunctionClass, Outcomes
from flambe_rl.models.lookup import StateLookup
from flambe_rl.storage.schema import stored
from flambe_rl.validation import find_distribution_error, validate_array

MAX_CELLS = 50_000_000  # in the tables of all valid pairs together
MAX_ADVERSARIAL_PAIRS = 400  # valid pairs; that oracle's cost is cubic in their number


@stored("FiniteDynamics", "choice phi outcomes")
@dataclass(frozen=True, eq=False)
class FiniteDynamics(Dynamics):
    """One member of each class. The outcomes are all the states, in order."""

    choice: tuple[int, int]  # indices in Φ and Υ
    phi: Float[Array, "S K d"]
    outcomes: Outcomes

    @cached_property
    def _lookup(self) -> StateLookup:
        return StateLookup(self.outcomes.x)

    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K d"]:
        return self.phi[self._lookup(x)]

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n d"]:
        return np.asarray(self.outcomes.mu).T[self._lookup(x_next)]


class Finite(FunctionClass):
    """Candidates `phis`, each of shape (S, K, d), and `mus`, each (d, S), for an env with `Discrete(S)` states.

    Pairs whose product is no transition kernel are skipped. `oracle` is "mle", or "adversarial" for the
    minimax oracle that the paper's appendix offers instead. Raises ValueError if the shapes differ, a member is in no
    valid pair, or the classes are too large.
    """

    def __init__(self, phis: Sequence[Any], mus: Sequence[Any], oracle: Literal["mle", "adversarial"] = "mle") -> None:
        if oracle not in ("mle", "adversarial"):
            raise ValueError(f'oracle must be "mle" or "adversarial", but is {oracle!r}')
        self.phis, self.mus, self.oracle = (
            _stack_members("phis", phis, "S K d"),
            _stack_members("mus", mus, "d S"),
            oracle,
        )
        states, actions, d = self.phis.shape[1:]
        if self.mus.shape[1:] != (d, states):
            raise ValueError(f"mus must have shape (d, S) = {(d, states)} to match phis, but have {self.mus.shape[1:]}")
        cell_count = len(self.phis) * len(self.mus) * states * actions * states
        if cell_count > MAX_CELLS:
            raise ValueError(f"the classes make tables of {cell_count:,} numbers in all; the limit is {MAX_CELLS:,}")
        kernels = self.phis[:, None] @ self.mus[None, :, None]
        errors = [
            [find_distribution_error(f"(phis[{i}] @ mus[{j}])", t) for j, t in enumerate(row)]
            for i, row in enumerate(kernels)
        ]
        is_valid = np.array([[text is None for text in row] for row in errors])
        for i, j in np.argwhere(~is_valid.any(1, keepdims=True) | ~is_valid.any(0))[:1]:
            unpaired_name = f"mus[{j}]" if is_valid[i].any() else f"phis[{i}]"
            raise ValueError(f"{unpaired_name} makes a transition kernel with no partner; for example, {errors[i][j]}")
        self.pairs, self.kernels = np.argwhere(is_valid), np.maximum(kernels[is_valid], 0)
        self.is_signed = bool(self.phis.min() < 0 or self.mus.min() < 0)
        if oracle == "adversarial" and len(self.pairs) > MAX_ADVERSARIAL_PAIRS:
            raise ValueError(
                f"the adversarial oracle takes {MAX_ADVERSARIAL_PAIRS} valid pairs, not {len(self.pairs):,}"
            )

    def validate_spaces(self, codec: Codec) -> None:
        shape, state_count = self.phis.shape[1:], len(codec.enumerate_states())
        if (state_count, codec.num_actions) != shape[:2]:
            raise ValueError(
                f"phis have shape {shape}, but the env has {state_count} states and {codec.num_actions} actions"
            )

    def fit(self, data: Batch, context: Context) -> FiniteDynamics:
        assert context.codec
        states = context.codec.enumerate_states()
        lookup = StateLookup(states)
        counts, target = np.zeros(self.kernels.shape[1:]), lookup(data.x_next)
        np.add.at(counts, (lookup(data.x), data.action, target), 1)
        select_pair = self._select_by_likelihood if self.oracle == "mle" else self._select_by_minimax
        i, j = self.pairs[select_pair(counts)].tolist()
        is_terminal = (
            np.bincount(target, data.terminated * 2 - 1, len(states)) > 0
        )  # the classes do not model termination
        return FiniteDynamics((i, j), self.phis[i], Outcomes(states, is_terminal, self.mus[j]))

    def _select_by_likelihood(self, counts: Float[Array, "S K S"]) -> int:
        is_observed = counts > 0
        return int((np.log(np.maximum(self.kernels[:, is_observed], 1e-300)) @ counts[is_observed]).argmax())

    def _select_by_minimax(self, counts: Float[Array, "S K S"]) -> int:
        """argmin_f max_g Σ_i g(x_i, a_i, x'_i) - E_{x' ~ f} g(x_i, a_i, x'), over g = sign(f' - f'') for all pairs."""
        kernels = self.kernels.reshape(len(self.kernels), -1)
        residuals = (counts - counts.sum(-1, keepdims=True) * self.kernels).reshape(kernels.shape)
        return int(np.max([(np.sign(kernel - kernels) @ residuals.T).max(0) for kernel in kernels], 0).argmin())


def _stack_members(name: str, members: Sequence[Any], shape: str) -> Array:
    arrays = [validate_array(f"{name}[{i}]", member, shape) for i, member in enumerate(members)]
    if not arrays:
        raise ValueError(f"{name} is empty")
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(f"{name}[{i}] has shape {array.shape}, but {name}[0] has {arrays[0].shape}")
    return np.stack(arrays)

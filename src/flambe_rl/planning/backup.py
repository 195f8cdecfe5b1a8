"""The Bellman backup of a low rank MDP, Q_h(x, a) = r + ⟨φ_h(x, a), w_h⟩, for many objectives at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.actions import select_best_actions
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.sparse import Matrix, multiply_matrix, to_matrix

MAX_STORED_BYTES = 128 * 2**20  # of the weights that a pass over a shared model stores before it uses checkpoints

# (step, x, φ(x, ·), the expected value of the next step) -> Q(x, ·), with one column for each objective.
# A reward is added to the third argument; a stopping problem may append further choices to the K actions.
Objective = Callable[[int, Num[Array, "n D"], Float[Matrix, "n K d"], Float[Array, "n K C"]], Float[Array, "n K C"]]


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimal policy for each column of an objective, over the first `len(w)` steps."""

    mdp: LowRankMDP
    objective: Objective
    w: Sequence[Float[Array, "d C"]]
    value: Float[Array, "C"]

    def compute_q_values(
        self, h: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"] | None = None
    ) -> Float[Array, "n K C"]:
        phi = self.mdp.get_dynamics(h).features(x) if phi is None else phi
        return self.objective(h, x, phi, multiply_matrix(phi, self.w[h]))

    def select_actions(
        self, step: int, x: Num[Array, "n D"], column: int | Int[Array, "n"], phi: Float[Matrix, "n K d"] | None = None
    ) -> Int[Array, "n"]:
        """The greedy action of each row for its `column` of the objective."""
        return select_best_actions(self.compute_q_values(step, x, phi)[np.arange(len(x)), :, column])[0]


@dataclass(frozen=True, eq=False)
class LinearQFunction:
    """The `QFunction` of a solution with one column."""

    solution: Solution

    @property
    def horizon(self) -> int:
        return len(self.solution.w)

    @property
    def initial_value(self) -> float:
        return float(self.solution.value[0])

    def compute_q_values(self, step: int, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        return self.solution.compute_q_values(step, x)[..., 0]


def solve_backward(
    mdp: LowRankMDP,
    objective: Objective,
    column_count: int = 1,
    depth: int | None = None,
    convergence_tolerance: float = 0,
    first_pass: Objective | None = None,
) -> Solution:
    """One backward pass over steps 0..depth-1: w_h = ∫ μ_h(x') V_{h+1}(x') dx', with V = 0 after termination.

    If neither the model nor the objective depends on the step, `convergence_tolerance` may give a relative change in
    w below which the earlier steps reuse it. `first_pass` replaces `objective` in this pass only, to record its inputs.
    """
    depth = mdp.horizon if depth is None else depth
    w = np.zeros((mdp.steps[depth - 1].rank, column_count), np.float32)
    stored: list[Float[Array, "d C"] | None] = []
    stored_bytes = 0
    stride = math.isqrt(depth)
    is_converged = False
    for h in reversed(range(depth)):
        # With a model for each step, the weights are linear in the data and need no checkpoints.
        is_shared = h > 0 and mdp.steps[h] is mdp.steps[h - 1]
        is_dropped = is_shared and not is_converged and stored_bytes > MAX_STORED_BYTES and h % stride
        stored.append(None if is_dropped else w)
        stored_bytes += w.nbytes
        if not (is_converged and h):
            previous_w = w
            w = _back_up(mdp, first_pass or objective, h, w)
            is_converged = bool(
                convergence_tolerance and h > 1 and np.abs(w - previous_w).max() <= convergence_tolerance * w.max()
            )
    weights: Any = stored[::-1]
    if stored_bytes > MAX_STORED_BYTES:
        weights = _CheckpointedWeights(weights, partial(_back_up, mdp, objective))
    return Solution(mdp, objective, weights, w[0])


def _back_up(mdp: LowRankMDP, objective: Objective, h: int, w: Float[Array, "d C"]) -> Float[Array, "d2 C"]:
    """w_{h-1} from w_h."""
    arrivals, phi = mdp.get_layer(h)
    v = _maximize_over_actions(objective(h, arrivals.x, phi, multiply_matrix(phi, w)))
    return multiply_matrix(arrivals.mu, v * ~arrivals.terminated[:, None])


class _CheckpointedWeights(Sequence):
    """Weights by step, where those that are None in `stored` are recomputed from the next stored step.

    The last recomputed segment is cached, so reading all steps in order costs at most one backward pass.
    """

    def __init__(self, stored: list[Any], back_up: Callable[[int, Array], Array]) -> None:
        self._stored, self._back_up = stored, back_up
        self._segment: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, step: Any) -> Any:
        if self._stored[step] is not None:
            return self._stored[step]
        step, segment = step % len(self), self._segment
        if step not in segment:
            checkpoint = next(h for h in range(step, len(self)) if self._stored[h] is not None)
            segment = {checkpoint: self._stored[checkpoint]}
            for h in range(checkpoint, step, -1):
                segment[h - 1] = self._back_up(h, segment[h])
            self._segment = segment
        return segment[step]


def _maximize_over_actions(q: Float[Array, "n K C"]) -> Float[Array, "n C"]:
    """The maximum over actions. NumPy reduces a leading axis many times faster than a short inner one."""
    return np.ascontiguousarray(q.swapaxes(0, 1)).max(0)


def compute_occupancy(solution: Solution, column: int = 0) -> Iterator[tuple[Float[Matrix, "m d"], Float[Array, "m"]]]:
    """Step by step, the features φ_h(x, π(x)) of one column's policy and the probability of each x."""
    latent_probability = np.ones(1)
    for h in range(len(solution.w)):
        arrivals, phi = solution.mdp.get_layer(h)
        state_probability = (latent_probability @ to_matrix(arrivals.mu)) * ~arrivals.terminated
        action = solution.select_actions(h, arrivals.x, column, phi)
        action_features = phi[np.arange(len(action)), action]
        yield action_features, state_probability
        latent_probability = state_probability @ to_matrix(action_features)

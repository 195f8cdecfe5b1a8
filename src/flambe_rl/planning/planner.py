"""What a planner provides: policy mixtures that cover the learned features."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.learning.coverage import CoverageStatistics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.sparse import Matrix
from flambe_rl.planning.backup import Solution, solve_backward

NeedFunction = Callable[[Float[Matrix, "n k"]], Float[Array, "n K"]]


class MixtureMember(NamedTuple):
    """The greedy policy of one column. After the solution's last step it acts uniformly."""

    solution: Solution
    column: int


@dataclass(frozen=True)
class Mixture:
    """A uniform mixture: each episode draws one member and follows it throughout. Empty, it acts uniformly."""

    members: tuple[MixtureMember, ...] = ()

    def select_member_actions(
        self, x: Num[Array, "n D"], h: int, member: Int[Array, "n"], uniform_actions: Int[Array, "n"]
    ) -> Int[Array, "n"]:
        """The action of each row's member, or the `uniform_actions` one after its last step."""
        action = uniform_actions.copy()
        indices_by_solution: dict[Solution, list[int]] = {}  # one evaluation of Q serves all columns of a solution
        columns = np.zeros(len(self.members), int)
        for index in np.unique(member).tolist() if self.members else ():
            solution, columns[index] = self.members[index]
            indices_by_solution.setdefault(solution, []).append(index)
        for solution, indices in indices_by_solution.items():
            if h < len(solution.w):
                rows = np.flatnonzero((member[:, None] == indices).any(1))
                action[rows] = solution.select_actions(h, x[rows], columns[member[rows]])
        return action


class Planner(ABC):
    """Plans exploration policies that cover the features of a model."""

    supports_signed_features: ClassVar[bool] = True  # whether it works with features of both signs

    @abstractmethod
    def cover(self, mdp: LowRankMDP, h: int, seed: int = 0) -> Mixture:
        """For `Paper`: a mixture over steps 0..h that covers φ_h in the model, ignoring the collected data."""

    @abstractmethod
    def need(self, statistics: CoverageStatistics) -> NeedFunction:
        """For `Adaptive`: maps codes (n, k) to an exploration bonus (n, K) of about 1 / (1 + visit count)."""


def solve_reachability(
    mdp: LowRankMDP, h: int, reward: Callable[[Float[Matrix, "n K d"]], Float[Array, "n K C"]], column_count: int
) -> Solution:
    """The policies that maximize the expected `reward(φ_h(x_h, a_h))`."""
    return solve_backward(mdp, lambda t, x, phi, future: reward(phi) if t == h else future, column_count, h + 1)

"""What a plan maximizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.numerics.sparse import Matrix
from flambe_rl.planning.sample_rows import DistinctRows, SampleIndex

# (step, x, φ(x, ·)) -> the expected reward of each action
Reward = Callable[[int, Num[Array, "n D"], Float[Matrix, "n K d"]], Float[Array, "n K"]]


@dataclass(frozen=True, eq=False)
class ReturnObjective:
    """The return of `reward`, where an untried action earns the lowest possible return from its step on."""

    reward: Reward
    sample_index: SampleIndex | None = None  # real transitions, to plan cautiously and to estimate the value
    # (step, rows) -> their reward. None for the recorded reward, whose residuals the rows hold.
    evaluate_rows: Callable[[int, DistinctRows], Float[Array, "e"]] | None = None
    # Whether the data contradict the model's assumptions, as observations that are not Markov do. The residuals then
    # bound nothing, and the value's interval is the range of the returns.
    is_model_refuted: bool = False
    min_returns: Float[Array, "H"] | None = None  # from each step on, if tighter than the sum of the least rewards
    discount: float = 1 - 1e-8  # it only breaks ties: of equal returns, the earlier one depends on fewer predictions
    pessimism_weight: float = 1 - 1e-7  # below 1, so that the model breaks the tie where all actions are untried

    def compute_row_rewards(self, step: int, rows: DistinctRows) -> Float[Array, "e"] | None:
        return self.evaluate_rows(step, rows) if self.evaluate_rows else None

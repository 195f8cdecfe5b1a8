"""When the fit of a group of steps is due to be made again."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.table import Batch
from flambe_rl.learning.coverage import CoverageStatistics, compute_levels
from flambe_rl.learning.selection import FittedModel
from flambe_rl.storage.schema import stored

NEVER = -2  # as a round; the data that a run starts with are of round -1


@dataclass(frozen=True)
class RefitConfig:
    """Factors by which the data of one state must grow. Geometric growth keeps the number of fits logarithmic."""

    refit_growth: float = 3.0  # before the current fit is refined
    search_growth: float = 1.3  # before all classes compete again, if the last search changed the fit
    stable_search_growth: float = 2.25  # the same, if it did not
    complete_search_growth: float = 25.0  # the same, if the fit is deterministic
    final_search_growth: float = 1.1  # the same, when no more data will come
    # In units of `min_sample_count`: with fewer rows than this, a search that changes nothing is no evidence.
    stable_sample_factor: float = 4
    scored_group_count: int = 8  # fits that are scored on new data in one round, so that scoring costs little
    scored_row_count: int = 512  # for each of them
    outlier_score_threshold: float = -1.5  # nats; a deterministic fit that is right never scores below 0


REFIT_CONFIG = RefitConfig()


@stored(
    "Part",
    "steps fit coverage_statistics=tallies fit_round=fitted search_round=searched data_round=changed "
    "is_stable=stable is_complete=settled likelihood score_round=scored counts_by_round=counts_then",
)
@dataclass
class StepGroupState:
    """The fit that a group of steps shares, and the rounds in which it was made."""

    steps: range
    fit: FittedModel | None = None
    coverage_statistics: list[CoverageStatistics] = field(default_factory=list)
    fit_round: int = NEVER  # the last round whose data the fit has seen
    search_round: int = NEVER  # the same for the last search over all classes
    data_round: int = NEVER  # the last round that brought data
    is_stable: bool = False  # whether the last search kept the class, the rank and the number of states
    is_complete: bool = False  # whether no class could score higher
    likelihood: float = 0.0  # the score of a recent fit, on the data that came after it
    score_round: int = NEVER  # the round in which that was computed
    # The coverage counts as of `fit_round` and `search_round`.
    counts_by_round: dict[int, list[Float[Array, "k K"]]] = field(default_factory=dict)

    @property
    def needs_final_fit(self) -> bool:
        return self.fit is not None and getattr(self.fit.dynamics, "needs_final_fit", False)

    def compute_growth(self, since_round: int) -> float:
        """The largest factor by which the data of one state have grown since the given round."""
        assert self.fit
        earlier_counts = self.counts_by_round[since_round]
        if self.fit.dynamics.has_exact_states:  # a search at each new state would gain nothing
            return self.coverage_statistics[-1].counts.sum() / max(earlier_counts[-1].sum(), 1)
        offset, factor = self.fit.dynamics.min_sample_count, 1.0
        for statistics, counts in zip(self.coverage_statistics, earlier_counts, strict=True):
            level_growth = (statistics.levels + offset) / (compute_levels(counts) + offset)
            total_growth = (statistics.counts.mean(1) + offset) / (counts.mean(1) + offset)
            factor = max(factor, level_growth.max(), np.sqrt(total_growth.max()))
        return factor

    def needs_model_search(self, is_last_chance: bool, config: RefitConfig = REFIT_CONFIG) -> bool:
        """Whether all classes should compete again."""
        if self.fit is None:
            return True
        if self.is_complete:
            threshold = config.complete_search_growth
        elif is_last_chance:
            threshold = config.final_search_growth
        else:
            threshold = config.stable_search_growth if self.is_stable else config.search_growth
        return self.data_round > self.search_round and self.compute_growth(self.search_round) >= threshold

    def needs_refit(self, config: RefitConfig = REFIT_CONFIG) -> bool:
        """Whether the current fit should be refined on the new data."""
        assert self.fit
        if not self.fit.dynamics.has_exact_states:
            return self.compute_growth(self.fit_round) >= config.refit_growth
        is_cheap = len(self.steps) > 1 or not self.needs_final_fit
        return is_cheap or self.compute_growth(self.fit_round) >= config.search_growth

    def record_score(self, unseen: Batch, round_index: int, config: RefitConfig = REFIT_CONFIG) -> None:
        """Score the fit on rows that it has not seen. Outliers show that a complete fit has missed a state."""
        if not self.fit or len(unseen) <= 1:
            return
        stride = len(unseen) // config.scored_row_count + 1  # whole steps are left out, since each is its own pool
        sample = unseen[(unseen.step - unseen.step[0]) % stride == 0][: config.scored_row_count]
        scores = self.fit.dynamics.score_transitions(sample)
        self.likelihood, self.score_round = float(scores.mean()), round_index
        if self.is_complete and (scores < config.outlier_score_threshold).sum() > 1:
            self.is_complete = self.is_stable = False

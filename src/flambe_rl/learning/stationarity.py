"""The comparison of one model for all steps with a model for each step.

The best shared fit meets three rivals, from the cheapest to the most expensive:

1. a table for each step over the observations themselves, which needs no fit;
2. a table for each step over the shared fit's states and latents;
3. fits of all classes to single steps, which find what no shared fit can, on the steps where they have the best chance.

The tables are shrunk to the pooled one, so they win even if only one step differs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.splits import select_held_out
from flambe_rl.data.table import Batch
from flambe_rl.learning.selection import (
    SELECTION_CONFIG,
    FittedModel,
    HeldOutSplit,
    ScoredFit,
    can_improve,
    list_regular_classes,
    select_known_rows,
)
from flambe_rl.learning.step_evidence import (
    compute_step_gains,
    depends_on_step,
    is_step_informative,
    label_transitions,
    score_transfer,
)
from flambe_rl.learning.step_groups import StepGroups
from flambe_rl.learning.sufficiency import has_missed_structure
from flambe_rl.models.base import Context, FunctionClass, TransitionModel
from flambe_rl.numerics.statistics import is_significant_gain

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 2**16, 2**23  # bound the cost of one comparison


@dataclass(frozen=True)
class StationarityConfig:
    shared_retest_growth: float = 1.5  # of the store; a comparison reuses the shared fit, and so is cheap
    retest_growth: float = 3.0  # the same while each step has its own model, when a comparison needs a new shared fit
    min_step_rows: int = 16  # with fewer at every step, no class can be fitted to one step and scored on it
    rough_fit_rows: int = 4096  # for a shared fit while exploring, and for the fit of a single step
    rival_step_count: int = 4  # steps on which all classes compete with the shared fit
    min_z_score: float = 3.0  # standard errors by which they must win, since a run repeats the comparison many times


STATIONARITY_CONFIG = StationarityConfig()


@dataclass(frozen=True, eq=False)
class SharedEncoderTable(FunctionClass):
    """Keeps the encoders of a fit to all steps, and fits only its table. That needs far fewer rows."""

    shared_model: Any  # it has the method `refit_table`
    class_name: str

    @property
    def name(self) -> str:
        return self.class_name

    def fit(self, data: Batch, context: Context) -> TransitionModel:
        return self.shared_model.refit_table(data)


@dataclass(eq=False)
class StationarityComparison:
    """One comparison on `batch`. It makes a fit only when the result depends on it."""

    groups: StepGroups  # their fits are the incumbents
    batch: Batch
    shared_classes: Sequence[FunctionClass]
    step_classes: Sequence[FunctionClass]
    context: Context

    def is_shared_model_best(self) -> bool:
        """Ties go to the shared model, unless it would replace fits by step with no evidence that sharing helps."""
        if depends_on_step(self.batch[self.context.rng.permutation(len(self.batch))]):  # a log may be sorted
            return False
        if np.bincount(self.batch.step)[: self.groups.store.horizon].max() < STATIONARITY_CONFIG.min_step_rows:
            return True
        if self._are_step_fits_specific:
            return False
        if self._split is None:
            return True
        shared_fit, is_final = self._shared_fit, self.context.is_final
        has_step_input = shared_fit.function_class.has_step_input  # such a class compares both variants in its fit
        is_step_useful = not has_step_input and is_step_informative(self._step_gains)
        # If the states are too coarse, the step may only stand for the rest of x. Then real fits must show the gain.
        if is_step_useful and not has_missed_structure(shared_fit.dynamics, self._split.train):
            return False
        # A shared encoder needs many rows to notice a new state, so exploring with it by mistake wastes episodes.
        is_costly_mistake = not is_final and not shared_fit.dynamics.has_exact_states
        has_step_structure = is_final and any(fit.dynamics.nonterminal_mask.sum() > 1 for fit in self._step_fits)
        if (is_costly_mistake or has_step_structure) and not self._does_sharing_help():
            return False
        # An incumbent with exact states has met its best rival in the tables. Another one is checked at the end.
        is_checked = has_step_input or not (is_step_useful or (is_final and not shared_fit.dynamics.has_exact_states))
        if self.groups.is_stationary and is_checked:
            return True
        return not self._do_step_fits_win()

    def list_table_classes(self) -> list[FunctionClass]:
        """For a final fit, the class of tables over the shared fit's states, if those gain from the step."""
        if not self.context.is_final or self._are_step_fits_specific or self._split is None:
            return []
        fit = self._shared_fit
        if not hasattr(fit.dynamics, "refit_table") or not is_step_informative(self._step_gains):
            return []
        full_fit = FittedModel.fit_class(
            fit.function_class, self._sample, replace(self.context, warm_start=fit.dynamics)
        )
        if not hasattr(full_fit.dynamics, "refit_table"):
            return []
        return [SharedEncoderTable(full_fit.dynamics, fit.function_class.name)]

    @cached_property
    def _step_fits(self) -> list[FittedModel]:
        return [] if self.groups.is_stationary else [state.fit for state in self.groups.states if state.fit]

    @cached_property
    def _are_step_fits_specific(self) -> bool:
        """Whether the incumbents have structure, and none predicts the next step. That spares the shared fit.

        At the end most of them must also be complete, since otherwise shared encoders may improve them.
        """
        states, config = self.groups.states, STATIONARITY_CONFIG
        steps = [step for step, state in enumerate(states[:-1]) if state.fit and state.fit.dynamics.rank > 1]
        if not steps or (self.context.is_final and np.mean([state.is_complete for state in states]) < 0.5):
            return False
        for step in steps[:: len(steps) // (2 * config.rival_step_count) + 1]:
            model, rows = self.groups.get_model(step), np.flatnonzero(self.batch.step == step + 1)
            if model and len(rows):
                scores = model.score_transitions(self.batch[rows[: config.rough_fit_rows]])
                if is_significant_gain(scores, np.zeros_like(scores), config.min_z_score):
                    return False
        return True

    @cached_property
    def _sample(self) -> Batch:
        """Whole episodes in a random order, up to the bounds on the size."""
        batch, rng = self.batch, self.context.rng
        max_rows = np.clip(
            MAX_SAMPLE_VALUES // batch.observations.shape[1], STATIONARITY_CONFIG.rough_fit_rows, MAX_SAMPLE_ROWS
        )
        episode_rank = rng.permutation(batch.episode_id.max() + 1)[batch.episode_id]
        return batch[np.argsort(episode_rank, kind="stable")[:max_rows]]

    @cached_property
    def _is_held_out(self) -> Array:
        """By row of the store, so that the shared fit and the fits of single steps exclude the same episodes."""
        is_held_out = np.zeros(len(self.groups.store), bool)
        is_held_out[self.batch.row_index] = select_held_out(self.batch)
        return is_held_out

    def _split_rows(self, batch: Batch) -> HeldOutSplit | None:
        return HeldOutSplit.from_mask(batch, self._is_held_out[batch.row_index])

    @cached_property
    def _split(self) -> HeldOutSplit | None:
        return self._split_rows(
            self._sample if self.context.is_final else self._sample[: STATIONARITY_CONFIG.rough_fit_rows]
        )

    @cached_property
    def _held_out_fit(self) -> ScoredFit:
        """The best shared fit to the training episodes."""
        assert self._split
        incumbent = self.groups.get_fit(0) if self.groups.is_stationary else None
        step_winners = Counter(fit.function_class.name for fit in self._step_fits if fit.dynamics.rank > 1)
        winners = [each for each in self.shared_classes for name, _ in step_winners.most_common(1) if each.name == name]
        regular_classes = list_regular_classes(self.shared_classes, *winners[: self.context.is_final])
        classes = [incumbent.function_class] if incumbent else regular_classes
        leader = self._split.compare_classes(classes, self.context)
        # Other expensive classes compete for the shared model once that has won, or a fit of theirs beats it.
        for function_class in self.shared_classes:
            is_due = function_class.has_step_input and function_class not in classes
            if is_due and can_improve(function_class, leader.fit.dynamics, self._split.train):
                leader = self._split.compare_classes([function_class], self.context, leader)
        return leader

    @cached_property
    def _shared_fit(self) -> FittedModel:
        return (self.groups.get_fit(0) if self.groups.is_stationary else None) or self._held_out_fit.fit

    @cached_property
    def _labeled_sample(self) -> Batch:
        return label_transitions(self._shared_fit.dynamics, self._sample)

    @cached_property
    def _step_gains(self) -> Float[Array, "priors H"]:
        return compute_step_gains(self._labeled_sample)

    def _does_sharing_help(self) -> bool:
        scores = score_transfer(self._labeled_sample)
        return is_significant_gain(scores, np.zeros_like(scores), STATIONARITY_CONFIG.min_z_score)

    def _select_rival_steps(self) -> list[int]:
        """The steps whose tables gain most, and steps at even quantiles of the rows."""
        horizon, count = self.groups.store.horizon, STATIONARITY_CONFIG.rival_step_count // 2
        steps = self.batch.step[self.batch.step < horizon]
        best_steps = np.argsort(-self._step_gains.max(0)[:horizon], kind="stable")[:count]
        typical_steps = np.quantile(steps, np.arange(count) / count, method="lower")
        return list(dict.fromkeys([*best_steps.tolist(), *typical_steps.tolist()]))

    def _do_step_fits_win(self) -> bool:
        """Whether fits to single steps beat the shared fit on held-out episodes, together or at one of the steps."""
        assert self._split
        shared, gains = self._held_out_fit, [np.zeros(0)]
        # Without any shared structure, the expensive classes get one step on which to find some.
        tries_all_classes = self.context.is_final and shared.fit.dynamics.rank == 1 and not self._step_fits
        for step in self._select_rival_steps():
            rows = self.context.rng.permutation(np.flatnonzero(self.batch.step == step))
            split = self._split_rows(self.batch[rows[: STATIONARITY_CONFIG.rough_fit_rows]])
            if split is None or len(rows) < STATIONARITY_CONFIG.min_step_rows:
                continue
            incumbent = None if self.groups.is_stationary else self.groups.get_fit(step)
            classes = list_regular_classes(self.step_classes, incumbent.function_class if incumbent else None)
            if tries_all_classes and len(rows) > SELECTION_CONFIG.min_expensive_level * self.batch.num_actions:
                classes, tries_all_classes = list(self.step_classes), False
            rival = split.compare_classes(classes, replace(self.context, stationary=True))
            rival_class = rival.fit.function_class
            if rival_class.is_expensive and rival_class is not shared.fit.function_class:
                shared = self._split.compare_classes([rival_class], self.context, shared)
            # The shared fit has only a sample of the rows, so the pairs that it does not know are left out.
            model, test = shared.fit.dynamics, split.test
            gains.append((rival.scores - model.score_transitions(test))[select_known_rows(model, test)])
            for gain in (gains[-1], np.concatenate(gains)):
                if is_significant_gain(gain, np.zeros_like(gain), STATIONARITY_CONFIG.min_z_score):
                    return True
        return False

"""When stationary and per-step models are compared, and the groups of steps that follow from the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import MAX_STEP
from flambe_rl.learning.stationarity import STATIONARITY_CONFIG, StationarityComparison
from flambe_rl.learning.step_groups import StepGroups
from flambe_rl.models.base import Context, FunctionClass
from flambe_rl.models.survey import Survey
from flambe_rl.storage.schema import stored


@stored("StructureSearch", "classes stationary candidates tested_row_count retest_growth")
@dataclass(eq=False)
class StructureSearch:
    classes: Sequence[FunctionClass]
    stationary: bool | None  # the user's choice; None lets the data decide
    candidates: Sequence[FunctionClass] = ()  # the classes that apply to the current structure
    tested_row_count: int = 0  # of the store at the last comparison
    retest_growth: float = 2.0  # the factor by which the store grows before the next

    def is_due(self, row_count: int, is_last_chance: bool) -> bool:
        return row_count > self.tested_row_count * (1 if is_last_chance else self.retest_growth)

    def update_structure(self, groups: StepGroups, context: Context) -> list[FunctionClass]:
        """Compare again, reset `groups` if the result has changed, and update `candidates`.

        Returns the classes that compete before `candidates` in a final fit for each step.
        """
        store, self.tested_row_count = groups.store, len(groups.store)
        # Rows beyond the horizon join the shared model unless the step matters; then the others are compared alone.
        step_ranges = [get_all_steps(store)] if self.stationary is not False else []
        step_ranges = list(dict.fromkeys(step_ranges if self.stationary else [*step_ranges, range(store.horizon)]))
        table_classes: list[FunctionClass] = []
        for steps in step_ranges:
            batch = groups.get_batch(store.find_rows(steps))
            survey = Survey.from_batch(batch, store.codec, context.rank)
            shared_classes, step_classes = (self._list_applicable(survey, is_shared) for is_shared in (True, False))
            is_stationary = bool(self.stationary)
            if self.stationary is None and len(steps) > 1:
                comparison = StationarityComparison(groups, batch, shared_classes, step_classes, context)
                is_stationary = comparison.is_shared_model_best()
                table_classes = [] if is_stationary else comparison.list_table_classes()
            if is_stationary:
                break
        if is_stationary != groups.is_stationary or (is_stationary and steps != groups.states[0].steps):
            groups.reset_groups(steps if is_stationary else None)
        self.candidates = shared_classes if is_stationary else step_classes
        self.retest_growth = (
            STATIONARITY_CONFIG.shared_retest_growth if is_stationary else STATIONARITY_CONFIG.retest_growth
        )
        return table_classes

    def _list_applicable(self, survey: Survey, is_stationary: bool) -> Sequence[FunctionClass]:
        survey = replace(survey, is_stationary=is_stationary)
        return [each for each in self.classes if each.is_applicable(survey)] or self.classes


def get_all_steps(store: TransitionStore) -> range:
    """The steps below the horizon, and those beyond it if a log has any."""
    return range(MAX_STEP + 1 if store["step"].max(initial=0) >= store.horizon else store.horizon)

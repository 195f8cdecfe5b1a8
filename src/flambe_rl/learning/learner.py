"""Lines 7 and 8 of Algorithm 1, for all steps: keeps the MLE current as data arrive, refitting only what changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch, Rollout
from flambe_rl.learning.memory_limit import MemoryLimit
from flambe_rl.learning.refit_schedule import NEVER, REFIT_CONFIG
from flambe_rl.learning.selection import FittedModel, HeldOutSelector, ModelSelector
from flambe_rl.learning.step_groups import StepGroups
from flambe_rl.learning.structure import StructureSearch, get_all_steps
from flambe_rl.models.base import Context, FunctionClass, TransitionModel, UnvisitedDynamics
from flambe_rl.models.mdp import LowRankMDP, estimate_start_distribution
from flambe_rl.storage.schema import stored
from flambe_rl.validation import validate_integer

MAX_RANK = 256  # that a user can fix; the classes that choose their own may exceed it
PLANNING_SUPPORT_SIZE = 32  # next observations for each latent, in the plans that guide exploration


def _migrate_learner(values: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 stores the state of all the learner's components in one node."""
    return {
        "groups": StepGroups(values["store"], values["parts"], values["shared"], values["_tallied"]),
        "structure": StructureSearch(
            *(values[key] for key in ("_classes", "_stationary", "_suited", "_surveyed", "_survey_growth"))
        ),
        "memory_limit": MemoryLimit(values["_memory"], values["capacity"]),
        **{key: values[key] for key in ("rank", "seed", "mdp", "_selector", "_blank", "_round", "_starts")},
    }


@stored(
    "Learner",
    "groups structure memory_limit rank seed selector=_selector mdp _unvisited=_blank _round_index=_round "
    "_start_count=_starts",
    migrate_version_1=_migrate_learner,
)
@dataclass(eq=False)
class Learner:
    """Coordinates the components that maintain the model. It never reads the rewards. Its fields are all its state."""

    groups: StepGroups
    structure: StructureSearch
    memory_limit: MemoryLimit
    rank: int | None
    seed: int
    selector: ModelSelector = field(default_factory=HeldOutSelector)
    mdp: LowRankMDP = field(init=False)  # from the first update on
    _unvisited: UnvisitedDynamics = field(init=False)  # the model of steps without data
    _round_index: int = -1
    _start_count: int = 0  # first observations in the start distribution

    @classmethod
    def from_store(
        cls,
        store: TransitionStore,
        classes: Sequence[FunctionClass],
        rank: int | None,
        stationary: bool | None,
        memory: int,
        seed: int,
    ) -> Learner:
        """A learner without a model, for the arguments of `explore`. Raises ValueError if one is invalid."""
        seed = validate_integer("seed", seed, 0)
        rank = None if rank is None else validate_integer("rank", rank, 1, MAX_RANK)
        if stationary not in (None, True, False):
            raise ValueError(f"stationary must be True, False or None, but is {stationary!r}")
        for function_class in classes:
            function_class.validate_spaces(store.codec)
        learner = cls(StepGroups(store), StructureSearch(classes, stationary), MemoryLimit(memory), rank, seed)
        learner.groups.reset_groups(get_all_steps(store) if stationary else None)
        learner.memory_limit.limit_start_count(store)
        return learner

    @property
    def store(self) -> TransitionStore:
        return self.groups.store

    @property
    def is_stationary(self) -> bool:
        return self.groups.is_stationary

    @property
    def is_stationarity_inferred(self) -> bool:
        """Whether the steps share a model only because the data so far allow it."""
        return self.is_stationary and self.structure.stationary is None

    @property
    def class_names(self) -> list[str]:
        """The function class at each step."""
        fits = map(self.groups.get_fit, range(self.mdp.horizon))
        return [fit.function_class.name if fit else "none" for fit in fits]

    @property
    def likelihood(self) -> float:
        """The mean over groups of the last score on unseen rows."""
        return float(np.mean([state.likelihood for state in self.groups.states]))

    def add_rollout(self, rollout: Rollout, round_index: int, rows: Any) -> None:
        """Store the given rows of a rollout, within the cap on memory."""
        self._round_index = round_index
        rows = self.memory_limit.select_admitted_rows(self.groups, rollout, np.arange(len(rollout))[rows])
        self.store.add_rollout(rollout, round_index, rows)
        if self.store.nbytes > self.memory_limit.max_bytes:
            self.groups.count_new_rows(round_index)
            self.memory_limit.thin_store(self.groups)

    def update_model(self, round_index: int, refit_all: bool = False, is_final: bool = False) -> None:
        """Take in the rows that the store has gained. With `refit_all`, leave none of them unfitted."""
        groups, self._round_index = self.groups, round_index
        is_structure_due = is_final or self.structure.is_due(len(self.store), refit_all)
        if is_structure_due or groups.identity.is_update_cheap(self.store):
            self._identify_states()
        table_classes: list[FunctionClass] = []
        if is_structure_due:
            old_states = groups.states
            table_classes = self.structure.update_structure(groups, self._build_context(self.store.horizon, is_final))
            if groups.states is not old_states:  # levels of one step and of all steps are not comparable
                self.selector = type(self.selector)()
        classes = [*table_classes, *self.structure.candidates]
        groups.count_new_rows(round_index)
        self._score_fits()
        for index, state in enumerate(groups.states):
            is_affected = refit_all or round_index in (state.data_round, groups.states[index - 1].fit_round)
            if state.data_round == NEVER or not is_affected:
                continue
            is_outdated = state.data_round > state.fit_round and (refit_all or not state.fit or state.needs_refit())
            is_search_due = bool(table_classes) or state.needs_model_search(refit_all)
            if (is_outdated or (is_final and state.needs_final_fit)) and not is_search_due:
                self._refit_group(index, None, is_final)
            if is_search_due or state.needs_model_search(refit_all):  # the refit may have revealed a rare state
                self._refit_group(index, classes, is_final)
        self._assemble_mdp()

    def retest_stationarity(self) -> bool:
        """Test a stationary model on all the data. Returns whether the steps no longer share it."""
        was_stationary = self.is_stationary
        if was_stationary and len(self.store) > self.structure.tested_row_count:
            self.structure.tested_row_count = 0
            self.update_model(self._round_index)
        return was_stationary != self.is_stationary

    def _build_context(self, stream_index: int, is_final: bool) -> Context:
        rng = np.random.default_rng([self.seed, self._round_index + 1, stream_index, 1])
        return Context(rng, self.rank, is_final=is_final, codec=self.store.codec, stationary=self.structure.stationary)

    def _identify_states(self) -> None:
        if self.groups.identity.update_representatives(self.store):
            for state in self.groups.states:
                state.data_round = self._round_index if state.fit else state.data_round

    def _score_fits(self) -> None:
        """Score the fits that have waited longest, on the rows that came after them."""
        due_states = [
            state
            for state in self.groups.states
            if state.fit and state.data_round > max(state.fit_round, state.score_round)
        ]
        for state in sorted(due_states, key=lambda state: state.score_round)[: REFIT_CONFIG.scored_group_count]:
            rows = self.store.find_rows(state.steps)
            unseen = self.groups.get_batch(rows[self.store["round"][rows] > state.fit_round])
            state.record_score(unseen, self._round_index)

    def _refit_group(self, index: int, classes: Sequence[FunctionClass] | None, is_final: bool) -> None:
        """Select among `classes`, or refine the current fit if that is None."""
        is_search = classes is not None
        groups, state, old_model = self.groups, self.groups.states[index], self.groups.get_model(index)
        batch, context = groups.get_group_batch(index), self._build_context(index, is_final)
        context = replace(context, warm_start=old_model, previous_step=groups.get_model(index - 1), is_search=is_search)
        if is_search or (old_model and not old_model.has_exact_states):
            batch = batch[np.argsort(groups.rank_rows(index, batch), kind="stable")]
        level = groups.compute_level(index, batch)
        if classes is not None:
            state.fit = self.selector.select_model(classes, batch, context, state.fit, level)
            model, state.search_round = state.fit.dynamics, self._round_index
            is_unchanged = old_model is not None and _get_signature(old_model, batch) == _get_signature(model, batch)
            state.is_stable = (
                is_unchanged and not 0 < level < REFIT_CONFIG.stable_sample_factor * model.min_sample_count
            )
        else:
            assert state.fit
            state.fit = FittedModel.fit_class(state.fit.function_class, batch, context)
        model, state.fit_round = state.fit.dynamics, self._round_index
        state.is_complete = (
            model.is_deterministic(batch) if level >= model.min_sample_count else not level and model.rank == 1
        )
        groups.recount_rows(index, batch)
        if index + 1 < len(groups.states) and (next_state := groups.states[index + 1]).fit:
            if not (old_model and old_model.rank == model.rank):
                next_state.is_stable = next_state.is_complete = False
            groups.recount_rows(index + 1, groups.get_group_batch(index + 1))

    def _assemble_mdp(self) -> None:
        store = self.store
        if store.start_count > self._start_count:
            start = estimate_start_distribution(store.observations, store.start_ids)
            if not self._start_count:
                self._unvisited = UnvisitedDynamics.from_observations(store.observations, store.codec.num_actions)
                self.mdp = LowRankMDP(start, [], PLANNING_SUPPORT_SIZE)
            self._start_count = store.start_count
        else:
            start = self.mdp.start
        fits = map(self.groups.get_fit, range(store.depth))
        models = [fit.dynamics.select_step(step) if fit else self._unvisited for step, fit in enumerate(fits)]
        self.mdp = self.mdp.with_steps(start, models)


def _get_signature(model: TransitionModel, batch: Batch) -> tuple[type, int, int]:
    """The type, the rank and the number of states."""
    return type(model), model.rank, model.states(batch[:1].x).shape[1]

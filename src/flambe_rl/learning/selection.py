"""Choosing among function classes by held-out likelihood."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from flambe_rl.array_types import Array, Bool, Float
from flambe_rl.data.splits import select_held_out
from flambe_rl.data.table import Batch
from flambe_rl.learning.sufficiency import SUFFICIENCY_CONFIG, has_many_unique_states, has_missed_structure
from flambe_rl.models.base import Context, FunctionClass, Sampler, TransitionModel
from flambe_rl.models.factored import Factored
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.interpolated import Interpolated
from flambe_rl.models.neural import Neural
from flambe_rl.models.prototypes import Prototypes
from flambe_rl.models.regression import RegressedDynamics
from flambe_rl.models.signed import Signed
from flambe_rl.models.tabular import Tabular
from flambe_rl.numerics.statistics import is_significant_gain
from flambe_rl.storage.schema import stored
from flambe_rl.validation import validate_instance

# From simple to flexible: a later class has to beat an earlier one clearly.
DEFAULT_CLASSES = (
    Tabular(),
    Factored(),
    Signed(),
    Prototypes(),
    Gaussian(),
    Interpolated(),
    Neural(),
    Neural(hidden=32),
    Neural(encoder="conv"),
)
MAX_TEST_ROWS, MAX_TEST_CELLS = 32_768, 2**22  # the score takes memory for rows times steps


@dataclass(frozen=True)
class SelectionConfig:
    min_z_score: float = 1.5  # standard errors by which a later class must beat an earlier one
    min_expensive_level: float = 12  # rows for each action in the rarest state; with fewer, a network only overfits
    retry_growth: float = 2.0  # the factor by which that level grows before an expensive class that lost is retried
    clear_z_score: float = 10.0  # standard errors of a win that more data are unlikely to reverse
    clear_retry_growth: float = 8.0  # replaces `retry_growth` for the rivals of an expensive class with such a win


SELECTION_CONFIG = SelectionConfig()


def validate_classes(classes: FunctionClass | Sequence[FunctionClass]) -> list[FunctionClass]:
    class_list: list = list(classes) if isinstance(classes, list | tuple) else [classes]
    if not class_list:
        raise ValueError("classes is empty")
    return [validate_instance(function_class, FunctionClass) for function_class in class_list]


@stored("Fit", "dynamics function_class=by")
@dataclass(frozen=True, eq=False)
class FittedModel:
    dynamics: TransitionModel
    function_class: FunctionClass

    @classmethod
    def fit_class(cls, function_class: FunctionClass, batch: Batch, context: Context) -> FittedModel:
        result = function_class.fit(batch, context)
        if isinstance(result, Sampler):
            result = RegressedDynamics.from_sampler(result, batch, context.rng)
        if not isinstance(result, TransitionModel):
            raise TypeError(f"{type(function_class).__name__}.fit must return a Dynamics or a Sampler, not {result!r}")
        return cls(result, function_class)


class ModelSelector(Protocol):
    def select_model(
        self,
        classes: Sequence[FunctionClass],
        batch: Batch,
        context: Context,
        incumbent: FittedModel | None,
        level: float,
    ) -> FittedModel:
        """The best fit to `batch` among `classes`. `incumbent` is the fit that it replaces, and `level` the rows for
        each action in the rarest state, or 0 if nothing that leads to these rows would justify an expensive class."""


class ScoredFit(NamedTuple):
    """A fit to the training rows of a `HeldOutSplit`, with its scores on the test rows."""

    fit: FittedModel
    scores: Float[Array, "n"]
    is_clear_winner: bool = False

    def beats_leader(self, leader: ScoredFit, test: Batch) -> bool:
        """Ties go to the leader, unless it has a state for each observation and still predicts nothing.

        A leader that knows most rows of `test`, and predicts those better, does not lose by the rest: the fit to all
        rows will know them, and plans avoid what it does not know.
        """
        min_z_score = SELECTION_CONFIG.min_z_score
        is_simpler = leader.fit.dynamics.has_exact_states and not self.fit.dynamics.has_exact_states
        if is_simpler and not is_significant_gain(leader.scores, np.zeros_like(leader.scores), min_z_score):
            return not is_significant_gain(leader.scores, self.scores, min_z_score)
        if not is_significant_gain(self.scores, leader.scores, min_z_score):
            return False
        rows = select_known_rows(leader.fit.dynamics, test)
        return not is_significant_gain(leader.scores[rows], self.scores[rows], min_z_score)


def select_known_rows(model: TransitionModel, batch: Batch) -> Bool[Array, "n"]:
    """The rows whose (x, a) the model has data for, if those are the majority. Otherwise all rows."""
    is_known = model.compute_uncertainty(batch.x, batch.action) < 0.5
    return is_known | (is_known.mean() < 0.5)


class HeldOutSplit(NamedTuple):
    train: Batch
    test: Batch

    @classmethod
    def from_mask(cls, batch: Batch, is_held_out: Bool[Array, "n"]) -> HeldOutSplit | None:
        """None if one of the two parts would be empty."""
        if is_held_out.all() or not is_held_out.any():
            return None
        test_row_count = min(MAX_TEST_ROWS, MAX_TEST_CELLS // (1 + int(np.ptp(batch.step))))
        return cls(batch[~is_held_out], batch[is_held_out][:test_row_count])

    def compare_classes(
        self, classes: Sequence[FunctionClass], context: Context, leader: ScoredFit | None = None
    ) -> ScoredFit:
        """The first of `leader` and `classes` that no later one beats significantly."""
        for function_class in classes:  # each may start from the leader, but from no fit that saw the test rows
            fit_context = replace(context, warm_start=leader.fit.dynamics if leader else None, is_final=False)
            fit = FittedModel.fit_class(function_class, self.train, fit_context)
            challenger = ScoredFit(fit, fit.dynamics.score_transitions(self.test))
            if leader is None:
                leader = challenger
            elif challenger.beats_leader(leader, self.test):
                is_clear = is_significant_gain(challenger.scores, leader.scores, SELECTION_CONFIG.clear_z_score)
                leader = challenger._replace(is_clear_winner=is_clear)
        assert leader
        return leader


def list_regular_classes(classes: Sequence[FunctionClass], *winners: FunctionClass | None) -> list[FunctionClass]:
    """The classes that always compete: the cheap ones, and the expensive ones that are among the earlier `winners`."""
    regular_classes = [each for each in classes if not each.is_expensive or any(each is winner for winner in winners)]
    return regular_classes or list(classes[:1])


def can_improve(function_class: FunctionClass, model: TransitionModel, batch: Batch) -> bool:
    """Whether the expensive `function_class` has a chance against `model`, a fit to `batch`."""
    if function_class.requires_misfit and model.has_exact_states:
        return has_many_unique_states(model, batch)
    if model.is_deterministic(batch):
        return False
    if not function_class.requires_misfit or model.nonterminal_mask.sum() <= 1:
        return True
    return batch.observations.shape[1] > SUFFICIENCY_CONFIG.max_width or has_missed_structure(model, batch)


@stored("Selector", "_last_winner=_favourite _loss_levels=_lost_at _clear_win_level")
@dataclass(eq=False)
class HeldOutSelector:
    """Compares classes on held-out episodes, and skips the expensive ones that have no chance."""

    _last_winner: FunctionClass | None = None  # the last class to find any structure
    # By class name, and whether the cheap classes had found no structure.
    _loss_levels: dict[tuple[str, bool], float] = field(default_factory=dict)
    _clear_win_level: float = 0  # at which an expensive class last won clearly, on the rows of several steps

    def select_model(
        self,
        classes: Sequence[FunctionClass],
        batch: Batch,
        context: Context,
        incumbent: FittedModel | None,
        level: float,
    ) -> FittedModel:
        is_settled = level < SELECTION_CONFIG.clear_retry_growth * self._clear_win_level
        if is_settled and incumbent and incumbent.function_class in classes:
            return FittedModel.fit_class(incumbent.function_class, batch, context)
        regular_classes = list_regular_classes(
            classes, self._last_winner, incumbent.function_class if incumbent else None
        )
        split = HeldOutSplit.from_mask(batch, select_held_out(batch)) if len(classes) > 1 else None
        leader = split.compare_classes(regular_classes, context) if split and len(regular_classes) > 1 else None
        fit = (
            _refit_leader(leader, batch, context)
            if leader
            else FittedModel.fit_class(regular_classes[0], batch, context)
        )
        # Rank 1 after a step of higher rank suggests that the cheap classes have missed a state.
        is_rank_one = fit.dynamics.rank == 1
        current_fit = fit
        for function_class in classes:
            loss_level = self._loss_levels.get((function_class.name, is_rank_one), 0)
            is_due = level > max(SELECTION_CONFIG.min_expensive_level, SELECTION_CONFIG.retry_growth * loss_level)
            if not (split and is_due) or function_class in regular_classes:
                continue
            if can_improve(function_class, current_fit.dynamics, batch):
                leader = leader or split.compare_classes(regular_classes, context)
                leader = split.compare_classes([function_class], context, leader)
                if leader.fit.function_class is function_class:
                    current_fit = leader.fit
                else:
                    self._loss_levels[function_class.name, is_rank_one] = level
        if leader and current_fit is not fit:
            fit = _refit_leader(leader, batch, context)
        is_clear_win = leader and leader.is_clear_winner and fit.function_class.is_expensive and np.ptp(batch.step)
        self._clear_win_level = level if is_clear_win else 0
        if level and fit.dynamics.rank > 1:
            self._last_winner = fit.function_class
        return fit


def _refit_leader(leader: ScoredFit, batch: Batch, context: Context) -> FittedModel:
    """The fit of the winning class to all rows."""
    model = leader.fit.dynamics
    if not (type(model) is type(context.warm_start) and model.has_exact_states):  # or else that has trained for longer
        context = replace(context, warm_start=model)
    return FittedModel.fit_class(leader.fit.function_class, batch, context)

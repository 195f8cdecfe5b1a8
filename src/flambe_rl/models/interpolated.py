"""The class for low-dimensional continuous control.

A network predicts the next observation, a noise model adds residuals to it, and φ(x, a) spreads the results over
nearby *anchors*: stored observations, each of which is a latent that emits itself. The weights keep the predicted
mean, so actions whose effect in one step is far smaller than the anchors' spacing still differ in value.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, Dynamics, FunctionClass, Outcomes
from flambe_rl.models.latent import MAX_REPEAT_FRACTION
from flambe_rl.models.next_state import NextStateRegressor, fit_step_input
from flambe_rl.models.residual_noise import ResidualNoise, ResidualSample, find_noisy_rows
from flambe_rl.models.scoring import compute_contrastive_scores
from flambe_rl.models.survey import Survey
from flambe_rl.numerics.interpolation import (
    build_neighbor_tree,
    cluster_points,
    compute_interpolation_weights,
    select_bandwidth,
    subsample_by_grid,
)
from flambe_rl.numerics.sparse import SparseArray
from flambe_rl.storage.schema import stored

INTERPOLATION_BLOCK_ROWS = 8192  # bounds the size of temporary arrays
MAX_RESIDUAL_ROWS = 2**16  # bounds the cost of the noise model
BANDWIDTH_SAMPLE_SIZE = 512  # enough for a median
MIN_TERMINATION_PROBABILITY = 1e-3  # a logistic output never reaches 0


@dataclass(frozen=True)
class ModelSize:
    """Upper bounds on the parts of a model. Planning time is linear in each."""

    anchor_count: int
    residual_count: int  # for one observation and action
    regime_count: int  # distinct models among the steps


@dataclass(frozen=True)
class InterpolationConfig:
    max_width: int = 32  # in more dimensions, nearest neighbors are not close
    max_relative_step_size: float = 0.8  # the mean squared step over the variance; independent observations have 2
    final_size: ModelSize = ModelSize(20_000, 8, 16)  # a plan takes seconds
    rough_size: ModelSize = ModelSize(3000, 4, 4)  # while exploring, when the model is solved in every round
    # With a step input, the anchors times the steps. Plans then compute rewards and states again at each step.
    max_anchor_steps: int = 200_000
    max_cell_count: int = 1000  # exploration has to cover each cell
    rows_per_cell: int = 30  # enough for several samples of each action
    neighbor_count: int = 12  # enough to surround a point in a few dimensions
    # A residual that is less likely gets fewer neighbors. Several residuals already smooth φ, and a narrow kernel is
    # faster and crosses walls less often.
    dominant_probability: float = 0.9
    terminal_anchor_divisor: int = 20  # terminal anchors have no value to interpolate, so they get this small share
    # The anchor spacing over the median distance of a residual from its representative. Interpolation then restores
    # about the variance that the clustering of the residuals removes.
    noisy_resolution: float = 1.5
    cold_epoch_count: int = 4  # of a rough fit from random weights; from a warm start, one is enough
    rows_per_final_epoch: int = 800  # so that training time is linear in the data
    max_final_epochs: int = 60  # the error no longer falls after that
    step_test_growth: float = 2.0  # the factor by which the data grow before the step input is tested again
    # Divided by a cell's visits, the fraction of each transition that counts as untried. Among plans of equal value
    # in the model, this selects the one that stays within the data.
    uncertainty_scale: float = 1e-3


INTERPOLATION_CONFIG = InterpolationConfig()


def count_final_epochs(data: Batch) -> int:
    config = INTERPOLATION_CONFIG
    return int(np.clip(len(data) // config.rows_per_final_epoch, 2, config.max_final_epochs))


@stored(
    "InterpolatedDynamics",
    "regressor=motion anchors nonterminal_count=going_on cells visits needs_final_fit=rough "
    "noise regimes regime_index step_test_row_count",
)
@dataclass(frozen=True, eq=False)
class InterpolatedDynamics(Dynamics):
    """With `regimes`, the dynamics depend on the step, and `select_step` gives the model to plan with."""

    regressor: NextStateRegressor
    anchors: Num[Array, "d D"]  # the nonterminal ones, then the terminal ones
    nonterminal_count: int
    cells: Num[Array, "S D"]  # the centers of the coarser states in which data are counted
    visits: Float[Array, "S K"]
    needs_final_fit: bool
    noise: ResidualNoise | None = None  # its groups are 2 * action + terminated; None for deterministic dynamics
    regimes: list[InterpolatedDynamics] = field(default_factory=list)  # they differ in the network's first bias only
    regime_index: Int[Array, "H"] | None = None  # by step
    step_test_row_count: int = 0  # the rows on which the step input was last tested

    min_sample_count, has_exact_states = 1, True

    def select_step(self, step: int) -> InterpolatedDynamics:
        return self if self.regime_index is None else self.regimes[self.regime_index.take(step, mode="clip")]

    @property
    def fitted_counts(self) -> Float[Array, "S K"]:
        """The rows behind each state and action. With a step input, they come from all steps."""
        return self.visits

    @cached_property
    def outcomes(self) -> Outcomes:  # type: ignore[override]
        index = np.arange(len(self.anchors))
        return Outcomes(self.anchors, index >= self.nonterminal_count, SparseArray.from_labels(index, len(index)))

    @cached_property
    def _anchor_trees(self) -> list[Any]:
        """Of the nonterminal anchors, and of the terminal ones."""
        return list(map(build_neighbor_tree, np.split(self.embed_observations(self.anchors), [self.nonterminal_count])))

    @cached_property
    def _cell_tree(self) -> Any:
        return build_neighbor_tree(self.embed_observations(self.cells))

    def _interpolate(
        self,
        points: Float[Array, "*n D"],
        termination: Float[Array, "*n"],
        neighbor_count: int = INTERPOLATION_CONFIG.neighbor_count,
    ) -> SparseArray:
        """Weights on nearby nonterminal anchors, and weight `termination` on the nearest terminal anchor."""
        nonterminal_tree, terminal_tree = self._anchor_trees
        k = min(neighbor_count, nonterminal_tree.n)
        shape = (*termination.shape, k + 1)
        points, termination = points.reshape(-1, points.shape[-1]), self._round_termination(termination.ravel())
        index, weight = np.zeros((len(points), k + 1), np.int32), np.zeros((len(points), k + 1), np.float32)
        for start in range(0, len(points) if k else 0, INTERPOLATION_BLOCK_ROWS):
            rows = slice(start, start + INTERPOLATION_BLOCK_ROWS)
            index[rows, :k] = nonterminal_tree.query(points[rows], k)[1].reshape(-1, k)
            offsets = nonterminal_tree.data[index[rows, :k]] - points[rows, None]
            weight[rows, :k] = compute_interpolation_weights(offsets.astype(np.float32)) * (1 - termination[rows, None])
        weight[:, k] = termination
        if termination.any():
            index[termination > 0, k] = self.nonterminal_count + terminal_tree.query(points[termination > 0])[1]
        return SparseArray.from_padded(index.reshape(shape), weight.reshape(shape), len(self.anchors))

    def _round_termination(self, termination: Float[Array, "n"]) -> Float[Array, "n"]:
        """0 where it is negligible or no anchor is terminal, and 1 if all anchors are."""
        if not self.nonterminal_count:
            return np.ones_like(termination)
        return termination * (termination > MIN_TERMINATION_PROBABILITY) * (self.nonterminal_count < len(self.anchors))

    def _spread_predictions(
        self, x: Num[Array, "n D"], action: Int[Array, "n A"], points: Float[Array, "n A D"], termination: Array
    ) -> SparseArray:
        """φ, of shape (n, A, d), from the network's predictions for A actions at each x."""
        if self.noise is None:
            return self._interpolate(points, termination)
        shape, termination = (*termination.shape, len(self.anchors)), self._round_termination(termination.ravel())
        branch_probabilities = np.column_stack([1 - termination, termination])
        pair, terminated = np.nonzero(branch_probabilities)
        sources, groups = self.embed_observations(x)[pair // shape[1]], 2 * action.ravel()[pair] + terminated
        branch, residuals, probabilities = self.noise.list_residuals(sources, groups)
        if not residuals.any():
            return self._interpolate(points, termination.reshape(shape[:-1]))
        pair, terminated = pair[branch], terminated[branch]
        outcomes = points.reshape(-1, points.shape[-1])[pair] + residuals
        config, weights = INTERPOLATION_CONFIG, probabilities * branch_probabilities[pair, terminated]
        # D + 2 neighbors surround a point in D dimensions.
        reduced_count = min(outcomes.shape[1] + 2, config.neighbor_count)
        neighbor_counts = np.where(probabilities < config.dominant_probability, reduced_count, config.neighbor_count)
        entries = []
        for neighbor_count in np.unique(neighbor_counts):
            indices = np.flatnonzero(neighbor_counts == neighbor_count)
            spread = self._interpolate(outcomes[indices], terminated[indices].astype(np.float32), neighbor_count)
            rows, columns, values = spread.list_entries()
            entries.append((pair[indices[rows]], columns, values * weights[indices[rows]]))
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        return SparseArray.sum_entries(rows, columns, values, shape)

    def features(self, x: Num[Array, "n D"]) -> SparseArray:
        points, termination = self.regressor(x)
        action = np.arange(termination.size).reshape(termination.shape) % termination.shape[1]
        return self._spread_predictions(x, action, points, termination)

    def compute_features(self, x: Num[Array, "n D"], action: Int[Array, "n"]) -> SparseArray:
        return self._compute_pair_features(self.regressor, x, action)

    def _compute_pair_features(
        self, regressor: NextStateRegressor, x: Num[Array, "n D"], action: Int[Array, "n"]
    ) -> SparseArray:
        pairs = np.arange(len(x))[:, None], action[:, None]
        points, termination = regressor(x)
        return self._spread_predictions(x, pairs[1], points[pairs], termination[pairs])[:, 0]

    def score_transitions(self, batch: Batch) -> Float[Array, "n"]:
        features = self._compute_pair_features(self.regressor.bind_steps(batch.step), batch.x, batch.action)
        emissions = self.emissions(batch.x_next, batch.terminated)
        untried = self.compute_uncertainty(batch.x, batch.action)
        return compute_contrastive_scores(features, emissions, untried, batch.step)

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> SparseArray:
        return self._interpolate(self.embed_observations(x_next), terminated.astype(np.float32))

    def compute_posterior(self, x_next: Num[Array, "n D"]) -> SparseArray:
        return self.emissions(x_next, np.zeros(len(x_next), bool))

    def embed_observations(self, x: Num[Array, "n D"]) -> Float[Array, "n D"]:
        return self.regressor.standardize(x)

    def find_cells(self, x: Num[Array, "n D"]) -> Int[Array, "n"]:
        return self._cell_tree.query(self.embed_observations(x))[1]

    def measure_bandwidth(self, x: Num[Array, "n D"]) -> float:
        """The median width of the interpolation kernel at the observations `x`, in standardized coordinates."""
        tree = max(self._anchor_trees, key=lambda tree: tree.n)
        points = self.embed_observations(x[:: len(x) // BANDWIDTH_SAMPLE_SIZE + 1])
        distances = tree.query(points, min(INTERPOLATION_CONFIG.neighbor_count, tree.n))[0]
        return float(np.median(select_bandwidth(distances.reshape(len(points), -1))))

    def states(self, x: Num[Array, "n D"]) -> SparseArray:
        return SparseArray.from_labels(self.find_cells(x), len(self.cells))

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        visits = self.visits[self.find_cells(x)]
        return np.maximum(visits == 0, INTERPOLATION_CONFIG.uncertainty_scale / (1 + visits))


class Interpolated(FunctionClass):
    """For up to 32 continuous coordinates. Its rank is the number of anchors.

    It takes no arguments. `fit` returns an `InterpolatedDynamics`. Unless `context.stationary` is true, the step is
    an input of its network if that predicts held-out episodes better.
    """

    has_step_input = True

    is_expensive = has_step_input = True

    def is_applicable(self, survey: Survey) -> bool:
        return (
            survey.repeat_fraction < MAX_REPEAT_FRACTION
            and survey.width <= INTERPOLATION_CONFIG.max_width
            and survey.relative_step_size < INTERPOLATION_CONFIG.max_relative_step_size
        )

    def fit(self, data: Batch, context: Context) -> InterpolatedDynamics:
        config = INTERPOLATION_CONFIG
        size = config.final_size if context.is_final else config.rough_size
        regressor, step_test_row_count = _fit_regressor(data, context)
        sample = _compute_residual_sample(regressor, data[:: len(data) // MAX_RESIDUAL_ROWS + 1])
        is_noisy = find_noisy_rows(sample, regressor.step_scale)
        resolution = _choose_resolution(sample, is_noisy, size.residual_count)
        anchor_count = size.anchor_count
        if regressor.has_step_input:
            affordable_count = config.max_anchor_steps // (int(data.step.max()) + 1)
            anchor_count = min(anchor_count, max(affordable_count, config.rough_size.anchor_count))
        anchors, nonterminal_count = _select_anchors(regressor, data, context.rank or anchor_count, resolution)
        cells = _select_cells(regressor, data)
        visits = np.zeros((len(cells), data.num_actions), np.float32)
        model = InterpolatedDynamics(regressor, anchors, nonterminal_count, cells, visits, not context.is_final)
        np.add.at(visits, (model.find_cells(data.x), data.action), 1)
        if is_noisy.any():
            radius = model.measure_bandwidth(data.x_next)
            noise = ResidualNoise.fit(sample, is_noisy, 2 * data.num_actions, size.residual_count, radius)
            model = replace(model, noise=noise)
        if regressor.has_step_input:
            regime_index, central_steps = regressor.cluster_steps(data, size.regime_count)
            regimes = [replace(model, regressor=regressor.bind_steps(step)) for step in central_steps[:, None]]
            model = replace(model, regimes=regimes, regime_index=regime_index)
        return replace(model, step_test_row_count=step_test_row_count)


def _fit_regressor(data: Batch, context: Context) -> tuple[NextStateRegressor, int]:
    """The network, and the number of rows on which its step input was last tested."""
    config, earlier_model = INTERPOLATION_CONFIG, context.warm_start or context.previous_step
    start, tested_row_count = None, 0
    if isinstance(earlier_model, InterpolatedDynamics):
        start, tested_row_count = earlier_model.regressor, earlier_model.step_test_row_count
    epoch_count = count_final_epochs(data) if context.is_final else 1 if start else config.cold_epoch_count
    if context.stationary:
        start, tested_row_count = start and start.replace_step_embedding(None), 0
    elif len(data) > tested_row_count * (1 if context.is_final else config.step_test_growth):
        candidate, tested_row_count = fit_step_input(data, start, context.rng), len(data)
        if not (candidate and start and start.has_step_input):  # otherwise `start` has been trained for longer
            start = candidate or (start and start.replace_step_embedding(None))
    return NextStateRegressor.fit(data, start, epoch_count, context.rng), tested_row_count


def _compute_residual_sample(regressor: NextStateRegressor, data: Batch) -> ResidualSample:
    x, x_next = regressor.standardize(data.x), regressor.standardize(data.x_next)
    return ResidualSample(x, x_next, regressor.compute_residuals(data), 2 * data.action.astype(int) + data.terminated)


def _choose_resolution(sample: ResidualSample, is_noisy: Bool[Array, "n"], residual_count: int) -> float:
    """The smallest useful spacing of anchors: the size of the error that the network and the noise model leave."""
    errors = sample.residual[:INTERPOLATION_BLOCK_ROWS]
    if is_noisy.any():
        labels, centroids = cluster_points(errors, residual_count, 0)
        errors = INTERPOLATION_CONFIG.noisy_resolution * (errors - centroids[labels])
    return float(np.median(np.linalg.norm(errors, axis=1))) + 1e-3


def _select_anchors(
    regressor: NextStateRegressor, data: Batch, max_count: int, resolution: float
) -> tuple[Num[Array, "d D"], int]:
    """Evenly spaced next observations, the nonterminal ones first, and the number of those."""
    nonterminal, terminal = data.x_next[~data.terminated], data.x_next[data.terminated]
    terminal_count = max_count // INTERPOLATION_CONFIG.terminal_anchor_divisor + 1
    terminal = terminal[subsample_by_grid(regressor.standardize(terminal), terminal_count, resolution)]
    terminal = terminal[: max_count // 2]
    indices = subsample_by_grid(regressor.standardize(nonterminal), max_count - len(terminal), resolution)
    anchors = np.concatenate([nonterminal[indices], terminal])
    return anchors if len(anchors) else data.x_next[:1], len(indices)


def _select_cells(regressor: NextStateRegressor, data: Batch) -> Num[Array, "S D"]:
    """Evenly spaced observations among those in which an action can be taken."""
    config = INTERPOLATION_CONFIG
    candidates = np.concatenate([data.x[data.step == 0], data.x_next[~data.terminated], data.x[:1]])
    cell_count = int(np.clip(len(data) // config.rows_per_cell, 1, config.max_cell_count))
    return candidates[subsample_by_grid(regressor.standardize(candidates), cell_count)]

"""The network that predicts the next observation, and the test of whether it needs the step as an input."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.splits import select_held_out
from flambe_rl.data.table import Batch
from flambe_rl.networks.mlp import MLP, STEP_BIN_COUNT, StepEmbedding
from flambe_rl.numerics.interpolation import build_neighbor_tree, cluster_points
from flambe_rl.storage.schema import stored

MAX_RESCALING = 4  # of a warm start's weights; a coordinate that was almost constant would get huge ones
MAX_EVALUATED_ROWS = 16_384  # bounds the cost of a comparison
PROBE_COUNT = 64  # observations on which the predictions of the steps are compared


@dataclass(frozen=True)
class StepInputConfig:
    """Errors are squared, in typical steps, and compared for each coordinate and for termination."""

    warm_epoch_count: int = 3  # for each of the two networks that are compared
    cold_epoch_count: int = 6  # the same, from random weights
    max_error: float = 4.0  # errors are clipped, so that rare jumps do not decide
    min_gain: float = 0.002  # a smaller effect of the step is within the error of a network
    min_relative_gain: float = 0.05  # two training runs of one network differ by less
    min_z_score: float = 3.0  # there is one test for each coordinate, at each doubling of the data
    regime_radius: float = 0.05  # in typical steps; steps whose predictions are this close share a model


STEP_INPUT_CONFIG = StepInputConfig()


@stored("Motion", "center scale step_scale=stride mlp=predictor steps_per_bin")
@dataclass(frozen=True, eq=False)
class NextStateRegressor:
    """The predicted next observation and probability of termination, in standardized coordinates."""

    center: Float[Array, "D"]
    scale: Float[Array, "D"]
    step_scale: Float[Array, "D"]  # the typical displacement, standardized
    mlp: MLP
    steps_per_bin: int = 1  # of the network's step input

    @property
    def has_step_input(self) -> bool:
        return self.mlp.step_embedding is not None

    def standardize(self, x: Num[Array, "n D"]) -> Float[Array, "n D"]:
        return ((x - self.center) / self.scale).astype(np.float32)

    def __call__(self, x: Num[Array, "n D"]) -> tuple[Float[Array, "n K D"], Float[Array, "n K"]]:
        z = self.standardize(x)
        output = self.mlp(z).reshape(len(x), len(self.mlp.biases[-1]) // (z.shape[1] + 1), z.shape[1] + 1)
        return z[:, None] + output[..., :-1] * self.step_scale, (1 + np.tanh(output[..., -1] / 2)) / 2

    def compute_step_bins(self, step: Int[Array, "n"]) -> Int[Array, "n"]:
        return np.minimum(step // self.steps_per_bin, STEP_BIN_COUNT - 1).astype(np.int32)

    def bind_steps(self, step: Int[Array, "n"]) -> NextStateRegressor:
        """The regressor without a step input, for one step in all rows or for one step in each row."""
        return replace(self, mlp=self.mlp.bind_steps(self.compute_step_bins(step)))

    def replace_step_embedding(self, embedding: StepEmbedding | None) -> NextStateRegressor:
        return replace(self, mlp=replace(self.mlp, step_embedding=embedding))

    @classmethod
    def initialize(
        cls, data: Batch, warm_start: NextStateRegressor | None, rng: np.random.Generator
    ) -> NextStateRegressor:
        """In the units of `data`: the function of `warm_start`, or else random weights."""
        x, x_next = data.x.astype(np.float64), data.x_next.astype(np.float64)
        observations = np.concatenate([x, x_next])
        center, std = observations.mean(0), observations.std(0)
        scale = np.where(std > 0, std, 1)
        step_scale = (np.sqrt(((x_next - x) ** 2).mean(0)) / scale + 1e-6).astype(np.float32)
        mlp = MLP.initialize_random(len(center), data.num_actions * (len(center) + 1), rng)
        if warm_start:
            weights, biases = list(warm_start.mlp.weights), list(warm_start.mlp.biases)
            biases[0] = (biases[0] + warm_start.standardize(center[None])[0] @ weights[0]).astype(np.float32)
            weights[0] = (weights[0] * np.minimum(scale / warm_start.scale, MAX_RESCALING)[:, None]).astype(np.float32)
            factors = np.append(warm_start.step_scale * warm_start.scale / (step_scale * scale), 1)
            factors = np.tile(factors, data.num_actions).clip(max=MAX_RESCALING).astype(np.float32)
            weights[-1], biases[-1] = weights[-1] * factors, biases[-1] * factors
            mlp = replace(warm_start.mlp, weights=weights, biases=biases)
        return cls(center, scale, step_scale, mlp, int(data.step.max()) // STEP_BIN_COUNT + 1)

    @classmethod
    def fit(
        cls, data: Batch, warm_start: NextStateRegressor | None, epoch_count: int, rng: np.random.Generator
    ) -> NextStateRegressor:
        """The result has a step input if `warm_start` has one."""
        from flambe_rl.networks.training import train_regressor  # only here: planning and acting do not need JAX

        initial = cls.initialize(data, warm_start, rng)
        target = ((data.x_next.astype(np.float64) - data.x) / initial.scale / initial.step_scale).astype(np.float32)
        columns = initial.standardize(data.x), data.action, target, data.terminated.astype(np.float32)
        step_bin = initial.compute_step_bins(data.step) if initial.has_step_input else None
        return replace(initial, mlp=train_regressor(initial.mlp, *columns, epoch_count, rng, step_bin))

    def predict_rows(self, data: Batch) -> tuple[Float[Array, "n D"], Float[Array, "n"]]:
        """The prediction for each row's action and step."""
        points, termination = self.bind_steps(data.step)(data.x)
        return points[np.arange(len(data)), data.action], termination[np.arange(len(data)), data.action]

    def compute_residuals(self, data: Batch) -> Float[Array, "n D"]:
        return self.standardize(data.x_next) - self.predict_rows(data)[0]

    def compute_errors(self, data: Batch) -> Float[Array, "n D+1"]:
        """The clipped squared errors of the coordinates, in typical steps, and that of termination."""
        points, termination = self.predict_rows(data)
        errors = [(self.standardize(data.x_next) - points) / self.step_scale, termination - data.terminated]
        return np.minimum(np.column_stack(errors) ** 2, STEP_INPUT_CONFIG.max_error)

    def cluster_steps(self, data: Batch, max_count: int) -> tuple[Int[Array, "H"], Int[Array, "R"]]:
        """Regimes of steps with similar predictions: the regime of each step, and the central step of each regime."""
        probes = data.x[:: len(data) // PROBE_COUNT + 1]
        bins = self.compute_step_bins(np.arange(int(data.step.max()) + 1))
        steps = np.unique(bins, return_index=True)[1]
        predictions = (self.bind_steps(step)(probes) for step in steps[:, None])
        signatures = np.stack([np.dstack([points / self.step_scale, ends]) for points, ends in predictions])
        signatures = (signatures - signatures.mean(0)).reshape(len(steps), -1) / np.sqrt(signatures[0, ..., 0].size)
        labels, centroids = cluster_points(signatures, max_count, STEP_INPUT_CONFIG.regime_radius)
        central_indices = [((signatures - centroid) ** 2).sum(1).argmin() for centroid in centroids]
        return labels[bins], steps[central_indices]


def fit_step_input(
    data: Batch, warm_start: NextStateRegressor | None, rng: np.random.Generator
) -> NextStateRegressor | None:
    """A regressor with the step as an input, if it predicts held-out episodes clearly better than one without.

    The contrastive score cannot decide this: in a continuous space both pick the true x' out of a small pool.
    """
    config, is_held_out = STEP_INPUT_CONFIG, select_held_out(data, fold=1)  # fold 0 is for the choice among classes
    if not np.ptp(data.step) or is_held_out.all() or not is_held_out.any():
        return None
    train, test = data[~is_held_out], data[rng.permutation(np.flatnonzero(is_held_out))[:MAX_EVALUATED_ROWS]]
    # The embedding of `warm_start` has seen the held-out rows.
    initial = NextStateRegressor.initialize(train, warm_start, rng).replace_step_embedding(None)
    epoch_count, seed = config.warm_epoch_count if warm_start else config.cold_epoch_count, rng.integers(2**63)

    def train_from(start: NextStateRegressor) -> NextStateRegressor:
        return NextStateRegressor.fit(train, start, epoch_count, np.random.default_rng(seed))

    baseline_errors = train_from(initial).compute_errors(test)
    if baseline_errors.mean(0).max() < config.min_gain:
        return None
    candidate = train_from(initial.replace_step_embedding(StepEmbedding.initialize_random(rng)))
    errors = candidate.compute_errors(test)
    # A gain that remains with the steps of similar rows is not from the step: it comes from a luckier training run,
    # or from the step standing in for a function of x that the network underfits.
    control_errors = candidate.compute_errors(replace(test, step=_find_neighbor_steps(initial, train, test)))
    gains = np.stack([baseline_errors, control_errors]) - errors
    min_gain = np.maximum(config.min_gain, config.min_relative_gain * errors.mean(0))
    thresholds = np.maximum(min_gain, config.min_z_score * gains.std(1) / np.sqrt(len(test)))
    return candidate if (gains.mean(1) > thresholds).all(0).any() else None


def _find_neighbor_steps(regressor: NextStateRegressor, train: Batch, test: Batch) -> Int[Array, "n"]:
    """For each row of `test`, the step of the nearest row of `train`: a draw of the step given the observation."""
    train = train[:: len(train) // MAX_EVALUATED_ROWS + 1]
    return train.step[build_neighbor_tree(regressor.standardize(train.x)).query(regressor.standardize(test.x))[1]]

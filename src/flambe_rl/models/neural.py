"""The class that learns its encoders from the dynamics alone, and so ignores whatever does not affect them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.splits import FOLD_COUNT, select_held_out
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, FunctionClass
from flambe_rl.models.gaussian import Gaussian, GaussianDynamics
from flambe_rl.models.latent import MAX_REPEAT_FRACTION, LatentDynamics, build_latent_dynamics
from flambe_rl.models.survey import Survey
from flambe_rl.networks.encoder import Encoder
from flambe_rl.networks.equinox_module import EquinoxModule, build_convolution, get_image_shape, partition_module
from flambe_rl.numerics.arrays import center_rows, choose_padded_size, normalize_rows
from flambe_rl.numerics.covariance import LowRankCovariance
from flambe_rl.validation import validate_integer

if TYPE_CHECKING:
    from flambe_rl.networks.training import Objective

FIT_ROWS = 4096  # for the encoders; the table P gets all the data
SLOTS = 8  # an encoder's component count is a multiple of this, so that few shapes are compiled

EncoderPair = tuple[Encoder, Encoder]


@dataclass(frozen=True)
class NeuralConfig:
    steps_per_epoch: int = 100  # of Adam, between evaluations of the held-out likelihood
    max_search_epochs: int = 15  # bounds the cost of a run; most stall earlier
    min_improvement: float = 0.01  # nats for each transition; an epoch that gains less is stalled
    max_stalled_epochs: int = 2  # each one lowers the input noise, which also blurs sharp boundaries
    batch_size: int = 256  # smaller batches are no faster on a CPU
    random_restarts: int = 2  # a random initialization often ends in a local optimum
    max_logit_margin: float = 6.0  # initial logits are scaled to this gap between the top two, to keep gradients
    input_noise_std: float = 0.5  # added to whitened inputs in training, against overfitting


NEURAL_CONFIG = NeuralConfig()


@dataclass(frozen=True)
class Neural(FunctionClass):
    """Linear encoders or, with `hidden` units, MLPs. Its emissions are distributions over the stored x'.

    Args:
        hidden: The number of units in each encoder's hidden layer. With 0, the encoders are linear.
        encoder: Replaces the hidden layer: "conv" for a small convolutional network, or an Equinox module that
            maps one standardized observation, as a float32 array of the space's shape, to a vector.

    Raises:
        ValueError: `hidden` is negative, `encoder` is neither "conv" nor callable, or both are given.
    """

    hidden: int = 0
    encoder: Any = None

    is_expensive = True

    def __post_init__(self) -> None:
        validate_integer("hidden", self.hidden, 0)
        if self.encoder is not None and (self.hidden or not (self._uses_convolution or callable(self.encoder))):
            raise ValueError('encoder must be "conv" or an Equinox module, and cannot be combined with `hidden`')

    @property
    def _uses_convolution(self) -> bool:
        return isinstance(self.encoder, str) and self.encoder == "conv"

    @property
    def name(self) -> str:
        return (
            "conv"
            if self._uses_convolution
            else "encoder"
            if self.encoder is not None
            else "mlp"
            if self.hidden
            else "linear"
        )

    @cached_property
    def _partitioned_encoder(self) -> tuple[list[Array], Any]:
        return partition_module(self.encoder)

    def get_objective(self) -> Objective:
        """The function that the encoders maximize."""
        from flambe_rl.networks.training import compute_log_likelihood  # only here, since it imports JAX

        return compute_log_likelihood

    def _build_module(self, codec: Codec) -> EquinoxModule | None:
        shape = codec.shape
        if self.encoder is None or (self._uses_convolution and not get_image_shape(shape)):
            return None
        leaves, structure = build_convolution(shape) if self._uses_convolution else self._partitioned_encoder
        return EquinoxModule(leaves, np.ones(math.prod(shape), np.float32), shape, self._uses_convolution, structure)

    def validate_spaces(self, codec: Codec) -> None:
        if not self._uses_convolution and (module := self._build_module(codec)):
            try:
                module(np.zeros((1, len(module.scale)), np.float32))
            except (TypeError, ValueError) as error:
                raise ValueError(f"the encoder fails on an observation of shape {module.shape}: {error}") from error

    def is_applicable(self, survey: Survey) -> bool:
        return survey.repeat_fraction < MAX_REPEAT_FRACTION and (
            not self._uses_convolution or get_image_shape(survey.shape) is not None
        )

    def fit(self, data: Batch, context: Context) -> LatentDynamics:
        fit_data = data[:FIT_ROWS]
        is_held_out = select_held_out(fit_data, fold=1) & (
            len(fit_data) >= FOLD_COUNT
        )  # fold 0 is for the choice among classes
        train, test = (fit_data[~is_held_out], fit_data[is_held_out]) if is_held_out.any() else (fit_data, fit_data)
        initializations = list(
            _iterate_initializations(train, context, NEURAL_CONFIG.random_restarts if self.encoder is None else 1)
        )
        component_count = max(
            [context.rank or 1] + [len(encoder.bias) for initial in initializations for encoder in initial or ()]
        )
        module = self._build_module(context.codec) if context.codec else None
        setup = self.get_objective(), module or self.hidden, -(-component_count // SLOTS) * SLOTS
        max_epochs = NEURAL_CONFIG.max_search_epochs if context.is_search else 1
        results = (
            result
            for initial in initializations
            for result in train_encoders(initial, train, test, *setup, max_epochs, context.rng)
        )
        return build_latent_dynamics(*max(results, key=lambda result: result[0])[1], data, len(fit_data), context.rank)


def _iterate_initializations(data: Batch, context: Context, restart_count: int) -> Iterator[EncoderPair | None]:
    """Initial encoders, one pair for each training run. None stands for a random initialization."""
    warm_start, previous_step = context.warm_start, context.previous_step
    if isinstance(warm_start, LatentDynamics):
        yield warm_start.f, warm_start.q
    if context.is_search or not isinstance(warm_start, LatentDynamics):
        if not isinstance(warm_start, GaussianDynamics):
            clustered = Gaussian().fit(data, replace(context, warm_start=None))
            yield clustered.f, clustered.q
        if isinstance(previous_step, LatentDynamics) and len(previous_step.f.output_weight):
            yield previous_step.f, previous_step.q
        yield from [None] * restart_count


class _EncoderPreconditioner:
    """Converts the encoder of x or of x' to whitened observations for training, and back.

    With an `initial` encoder, the variance within its components is scaled down, so that distractors do not
    dominate the gradient.
    """

    def __init__(self, x: Num[Array, "n D"], initial: Encoder | None, hidden: int | EquinoxModule) -> None:
        rows, self._center = center_rows(x)
        self._x, self._initial = x, initial if initial and len(initial.bias) > 1 else None
        self._hidden_size = 0 if isinstance(hidden, EquinoxModule) else hidden
        self._module: EquinoxModule | None = hidden if isinstance(hidden, EquinoxModule) else None
        self._covariance, self.gain = LowRankCovariance.from_variances(rows), np.float32(1)
        if (
            self._module
        ):  # it must see observations as they are, so an image gets one scale and one center for all pixels
            if self._initial and self._initial.module:
                self._center, self._module = self._initial.center, self._initial.module
            else:
                is_image = get_image_shape(self._module.shape) is not None
                self._center = np.full_like(self._center, self._center.mean()) if is_image else self._center
                std = np.full_like(rows[0], (x - self._center).std()) if is_image else self._covariance.scale
                self._module = replace(self._module, scale=np.where(std > 0, std, 1))
            # Without this factor, Adam's first steps would overwrite the linear term.
            self.gain = np.float32(min(2 / rows.shape[1] ** 0.5, 1))
            self._covariance = replace(self._covariance, scale=self._module.scale / self.gain)
        elif self._initial:
            memberships = self._initial(x)
            self._covariance = LowRankCovariance.from_residuals(
                rows - memberships @ (normalize_rows(memberships.T) @ rows), rows
            )

    def whiten_inputs(self, x: Num[Array, "n D"]) -> Float[Array, "n D"]:
        return self._covariance.whiten((x - self._center).astype(np.float32))

    def initialize_encoder(self, component_count: int, rng: np.random.Generator) -> Encoder:
        def draw_weights(rows: int, columns: int, size: float) -> Float[Array, "rows columns"]:
            return rng.standard_normal((rows, columns), np.float32) * np.float32(size / max(rows, 1) ** 0.5)

        width, hidden_size = len(self._center), self._hidden_size
        whiten_weights = self._covariance.whiten_weights
        module = self._module and replace(self._module, scale=np.full(width, self.gain))
        hidden_output_size = module(np.zeros((1, width), np.float32)).shape[1] if module else hidden_size
        weight, bias = draw_weights(width, component_count, 0.3), np.zeros(component_count, np.float32)
        hidden = (
            draw_weights(width, hidden_size, 1),
            draw_weights(1, hidden_size, 0.3)[0],
            draw_weights(hidden_output_size, component_count, 0.3),
        )
        if initial := self._initial:
            k = len(initial.bias)
            logits = initial.compute_logits(self._x)
            shift = self._center - initial.center
            top_logits = np.sort(logits, 1)[:, -2:]
            logit_factor = min(
                1, NEURAL_CONFIG.max_logit_margin / (np.median(top_logits[:, 1] - top_logits[:, 0]) + 1e-9)
            )
            weight[:, :k], bias[:k] = (
                logit_factor * whiten_weights(initial.weight),
                logit_factor * (initial.bias + shift @ initial.weight),
            )
            bias[k:] = logit_factor * top_logits[:, 1].min() - NEURAL_CONFIG.max_logit_margin
            if initial.output_weight.shape[0] == hidden_output_size and bool(initial.module) == bool(module):
                hidden[0][:] = whiten_weights(initial.hidden_weight)
                hidden[1][:] = initial.hidden_bias + shift @ initial.hidden_weight
                hidden[2][:, :k] = logit_factor * initial.output_weight
        return Encoder(np.zeros(width, np.float32), weight, bias, *hidden, module)

    def unwhiten_encoder(self, trained: Encoder) -> Encoder:
        unwhiten_weights = self._covariance.unwhiten_weights
        module = trained.module and replace(trained.module, scale=self._covariance.scale * self.gain)
        return replace(
            trained,
            center=self._center,
            weight=unwhiten_weights(trained.weight),
            hidden_weight=unwhiten_weights(trained.hidden_weight),
            module=module,
        )


def train_encoders(
    initial: EncoderPair | None,
    train: Batch,
    test: Batch,
    objective: Objective,
    hidden: int | EquinoxModule,
    component_count: int,
    max_epochs: int,
    rng: np.random.Generator,
) -> Iterator[tuple[float, EncoderPair]]:
    """One training run: the held-out likelihood and the encoders after each epoch."""
    import jax  # only here, since planning and acting should not pay for the import

    from flambe_rl.networks import training

    f, q = (
        _EncoderPreconditioner(train.x, initial and initial[0], hidden),
        _EncoderPreconditioner(train.x_next, initial and initial[1], hidden),
    )

    def pad_batch(data: Batch, max_rows: int) -> training.TrainingBatch:
        """Unless observations are wide, shapes do not depend on the amount of data, so nothing recompiles."""
        size = choose_padded_size(max(len(data), training.CONTRAST_GROUP_SIZE), data.x.shape[1], max_rows)
        columns = f.whiten_inputs(data.x), data.action, q.whiten_inputs(data.x_next), data.terminated * np.float32(1)
        return training.TrainingBatch(
            *(jax.device_put(np.resize(column, (size, *column.shape[1:]))) for column in columns)
        )

    rows = pad_batch(train, FIT_ROWS), pad_batch(test, FIT_ROWS // 4)
    table = 0.1 * rng.standard_normal((component_count, train.num_actions, 2 * component_count), np.float32)
    table[..., component_count:] += np.log(train.terminated.mean() + 1e-6)
    parameters = jax.device_put(
        training.EncoderParameters(
            f.initialize_encoder(component_count, rng), q.initialize_encoder(component_count, rng), table
        )
    )
    batch_size = min(NEURAL_CONFIG.batch_size, len(rows[0].x))
    jitter = (
        NEURAL_CONFIG.input_noise_std * f.gain * rng.standard_normal((2 * batch_size, train.x.shape[1]), np.float32)
    )
    best_likelihood = -np.inf
    stalled_epochs = 0 if initial else -1  # random encoders may need one epoch before they improve
    for _ in range(max_epochs):
        batches = rng.integers(len(train), size=(NEURAL_CONFIG.steps_per_epoch, batch_size), dtype=np.int32)
        parameters, likelihood = training.train_epoch(objective, parameters, *rows, batches, jitter)
        trained = jax.device_get(parameters)
        held_out_likelihood = float(likelihood)
        yield held_out_likelihood, (f.unwhiten_encoder(trained.f), q.unwhiten_encoder(trained.q))
        if held_out_likelihood < best_likelihood + NEURAL_CONFIG.min_improvement:
            stalled_epochs, jitter = stalled_epochs + 1, jitter / 3
            if stalled_epochs == NEURAL_CONFIG.max_stalled_epochs:
                return
        best_likelihood = max(best_likelihood, held_out_likelihood)

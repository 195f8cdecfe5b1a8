"""All gradient training, in JAX. Each routine compiles once for each shape of network."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.networks.encoder import Encoder
from flambe_rl.networks.equinox_module import EquinoxModule
from flambe_rl.networks.mlp import MLP, STEP_BIN_COUNT, StepEmbedding, find_step_intervals

REGRESSION_BUFFER_ROWS = 2**16  # regression data are sampled to this many rows, so that nothing recompiles
CONTRAST_GROUP_SIZE = 16  # rows that swap their x' with each other; it divides the sizes of all batches


@dataclass(frozen=True)
class EncoderTrainingConfig:
    learning_rate: float = 0.01  # inputs are whitened, so one rate serves all tasks
    table_rate_factor: float = 10  # the table's logits must move much further than the weights
    weight_decay: float = 0.3  # each step shrinks the encoders' weights by this times the learning rate


@dataclass(frozen=True)
class RegressionConfig:
    learning_rate: float = 4e-3  # the initial one; it decays linearly to 0
    warmup_steps: int = 50  # Adam's first steps have no moment estimates, and would undo a warm start
    steps_per_epoch: int = 250  # in one compiled call, which amortizes its overhead
    batch_size: int = 128  # for a given CPU time, more steps help more than larger batches
    huber_delta: float = 0.1  # in typical steps; the loss is linear beyond it, so rare jumps do not dominate
    # The L1 penalty on a step interval's vector, in standard errors of its gradient. It keeps noise out of short ones.
    step_penalty: float = 2.0


ENCODER_TRAINING_CONFIG = EncoderTrainingConfig()
REGRESSION_CONFIG = RegressionConfig()

for _network_type in (Encoder, MLP, StepEmbedding):
    jax.tree_util.register_dataclass(_network_type)
# JAX raises an error on import if these lists do not match the fields.
jax.tree_util.register_dataclass(EquinoxModule, ["leaves", "scale"], ["shape", "is_built_in", "structure"])


def jit_deterministic(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`. By default a GPU would multiply with 10 bits, and add in an order that varies from run to run."""
    full_precision = jax.default_matmul_precision("highest")(function)
    return jax.jit(full_precision, compiler_options={"xla_gpu_deterministic_ops": True}, **options)


class EncoderParameters(NamedTuple):
    f: Encoder
    q: Encoder
    table: Float[
        Array, "S K 2*d"
    ]  # logits of P(z|s, a), or of the classifier; the second half of the latents is terminal


class TrainingBatch(NamedTuple):
    """Standardized transitions, padded to a fixed number."""

    x: Float[Array, "n D"]
    action: Int[Array, "n"]
    x_next: Float[Array, "n D"]
    terminated: Float[Array, "n"]


Objective = Callable[[EncoderParameters, TrainingBatch], jax.Array]


def _encode_batch(parameters: EncoderParameters, rows: TrainingBatch) -> tuple[jax.Array, jax.Array]:
    """f(x) and q(·|x'). Termination splits every latent in two."""
    f, q = jax.nn.softmax(parameters.f.compute_logits(rows.x)), jax.nn.softmax(parameters.q.compute_logits(rows.x_next))
    terminated = rows.terminated[:, None]
    return f, jnp.concatenate([q * (1 - terminated), q * terminated], 1)


def compute_log_likelihood(parameters: EncoderParameters, rows: TrainingBatch) -> jax.Array:
    """mean_i log Σ_z φ_z(x_i, a_i) q(z|x'_i) / q̄_z: the log-likelihood of a model whose emissions are
    distributions over the x' in `rows`, minus that of the model which ignores (x, a)."""
    f, q = _encode_batch(parameters, rows)
    table = jax.nn.softmax(parameters.table)
    by_state = (q / (q.mean(0) + 1e-6)) @ table.reshape(-1, q.shape[1]).T
    by_state = by_state.reshape(len(f), *table.shape[:2])
    action_one_hot = jax.nn.one_hot(rows.action, table.shape[1])
    return jnp.log((by_state * action_one_hot[:, None] * f[..., None]).sum((1, 2)) + 1e-3).mean()


def compute_contrastive_likelihood(parameters: EncoderParameters, rows: TrainingBatch) -> jax.Array:
    """The log-likelihood of classifying real transitions against those with another row's x', minus that of chance.

    The classifier is P(real) = Σ_{s, z} f(x)_s q(z|x') σ(table[s, a, z]).
    """
    f, q = _encode_batch(parameters, rows)
    pairs = f[:, :, None] * jax.nn.one_hot(rows.action, parameters.table.shape[1])[:, None]
    by_latent = pairs.reshape(len(f), -1) @ jax.nn.sigmoid(parameters.table).reshape(-1, q.shape[1])
    # Within each group of rows, every x' is tried with every (x, a).
    probabilities = jnp.einsum(
        "giz,gjz->gij", *(code.reshape(-1, CONTRAST_GROUP_SIZE, q.shape[1]) for code in (by_latent, q))
    )
    is_real = jnp.eye(CONTRAST_GROUP_SIZE, dtype=bool)
    scores = jnp.log(2 * jnp.where(is_real, probabilities, 1 - probabilities) + 1e-3)
    return (scores * jnp.where(is_real, 1, 1 / (CONTRAST_GROUP_SIZE - 1))).sum(-1).mean()


def _assign_update_rules(parameters: EncoderParameters) -> EncoderParameters:
    """`parameters` with each array replaced by the label of its update rule."""

    def label_encoder(encoder: Encoder) -> Encoder:
        labels = jax.tree.map(lambda leaf: "weight" if leaf.ndim > 1 else "bias", encoder)
        return replace(labels, center="fixed", module=labels.module and replace(labels.module, scale="fixed"))

    return EncoderParameters(label_encoder(parameters.f), label_encoder(parameters.q), cast(Any, "table"))


def _build_optimizer(config: EncoderTrainingConfig = ENCODER_TRAINING_CONFIG) -> optax.GradientTransformation:
    rules = {
        "fixed": optax.set_to_zero(),
        "weight": optax.adamw(config.learning_rate, weight_decay=config.weight_decay),
        "bias": optax.adam(config.learning_rate),
        "table": optax.adam(config.table_rate_factor * config.learning_rate),
    }
    return optax.partition(rules, _assign_update_rules)


@partial(jit_deterministic, static_argnums=0)
def update_encoders(
    objective: Objective,
    parameters: EncoderParameters,
    optimizer_state: optax.OptState,
    rows: TrainingBatch,
    batch: Int[Array, "batch"],
    jitter: Float[Array, "2*batch D"],
) -> tuple[EncoderParameters, optax.OptState]:
    x, action, x_next, terminated = (column[batch] for column in rows)
    noisy_rows = TrainingBatch(x + jitter[: len(batch)], action, x_next + jitter[len(batch) :], terminated)
    gradient = jax.grad(lambda p: -objective(p, noisy_rows))(parameters)
    updates, optimizer_state = _build_optimizer().update(gradient, optimizer_state, parameters)
    return optax.apply_updates(parameters, updates), optimizer_state


_initialize_optimizer = jit_deterministic(lambda parameters: _build_optimizer().init(parameters))
_evaluate_objective = jit_deterministic(
    lambda objective, parameters, rows: objective(parameters, rows), static_argnums=0
)


def train_epoch(
    objective: Objective,
    parameters: EncoderParameters,
    rows: TrainingBatch,
    test: TrainingBatch,
    batches: Int[Array, "steps batch"],
    jitter: Float[Array, "2*batch D"],
) -> tuple[EncoderParameters, jax.Array]:
    """One step of Adam on each batch of row indices. Also returns the objective on `test` afterwards."""
    optimizer_state, jitter = _initialize_optimizer(parameters), jax.device_put(jitter)
    for batch in batches:  # not a compiled loop: inside one, convolutions on a CPU are many times slower
        parameters, optimizer_state = update_encoders(objective, parameters, optimizer_state, rows, batch, jitter)
    return parameters, _evaluate_objective(objective, parameters, test)


def train_regressor(
    mlp: MLP,
    x: Float[Array, "n D"],
    action: Int[Array, "n"],
    target: Float[Array, "n outputs"],
    flag: Float[Array, "n"],
    epoch_count: int,
    rng: np.random.Generator,
    step_bin: Int[Array, "n"] | None = None,
    config: RegressionConfig = REGRESSION_CONFIG,
) -> MLP:
    """Regress `target` in all but each action's last output, which becomes the logit of `flag`.

    `step_bin` is required if `mlp` has a step embedding.
    """
    rows = np.resize(rng.permutation(len(x))[:REGRESSION_BUFFER_ROWS], REGRESSION_BUFFER_ROWS)
    data = jax.device_put(jax.tree.map(lambda column: column[rows], (x, action, target, flag, step_bin)))
    penalties = None
    if step_bin is not None:
        row_counts = np.bincount(find_step_intervals(step_bin).ravel(), minlength=2 * STEP_BIN_COUNT)
        penalties = (config.step_penalty * np.sqrt(row_counts) / len(x)).astype(np.float32)
    state = jax.device_put((mlp, optax.adam(config.learning_rate).init(mlp)))
    rates = config.learning_rate * np.linspace(1, 0, epoch_count * config.steps_per_epoch, dtype=np.float32)
    rates[: config.warmup_steps] *= np.linspace(0, 1, config.warmup_steps)
    for epoch_rates in rates.reshape(epoch_count, config.steps_per_epoch):
        state = run_regression_epoch(
            state,
            data,
            rng.integers(REGRESSION_BUFFER_ROWS, size=(config.steps_per_epoch, config.batch_size), dtype=np.int32),
            epoch_rates,
            penalties,
        )
    return jax.device_get(state[0])


@jit_deterministic
def run_regression_epoch(
    state: tuple[MLP, optax.OptState],
    data: tuple,
    batches: Int[Array, "steps batch"],
    rates: Float[Array, "steps"],
    penalties: Float[Array, "intervals"] | None,
) -> tuple[MLP, optax.OptState]:
    """Adam on a Huber loss for the targets, which rare jumps do not dominate, and a logistic loss for the flag."""

    def compute_loss(mlp: MLP, batch: Array) -> jax.Array:
        x, action, target, flag, step_bin = jax.tree.map(lambda column: column[batch], data)
        outputs = mlp.bind_steps(step_bin)(x).reshape(len(x), -1, target.shape[1] + 1)
        output = (outputs * jax.nn.one_hot(action, outputs.shape[1])[..., None]).sum(1)
        delta = REGRESSION_CONFIG.huber_delta
        error = optax.huber_loss(output[:, :-1], target, delta=delta).sum(1) / delta
        loss = (error + optax.sigmoid_binary_cross_entropy(output[:, -1], flag)).mean()
        if mlp.step_embedding is None or penalties is None:
            return loss
        return loss + jnp.sqrt((mlp.step_embedding.table**2).sum(1) + 1e-8) @ penalties

    def apply_update(state: tuple[MLP, optax.OptState], inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (mlp, optimizer_state), (batch, rate) = state, inputs
        updates, optimizer_state = optax.adam(rate).update(jax.grad(compute_loss)(mlp, batch), optimizer_state)
        return (optax.apply_updates(mlp, updates), optimizer_state), None

    return jax.lax.scan(apply_update, state, (batches, rates))[0]

"""A small network for the part of the reward that no linear term explains.

It is trained in NumPy: every noisy reward is tested with it, and importing JAX takes longer than that test.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int
from flambe_rl.data.table import Batch
from flambe_rl.rewards.bases import ConstantBasis, NetworkBasis, compute_standardization
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.ridge import compute_z_score, is_step_gain
from flambe_rl.rewards.terms import RewardTerm

EPSILON = 1e-6  # Adam's; its square also keeps denormal numbers, which are slow, out of the moments


@dataclass(frozen=True)
class RewardNetworkConfig:
    hidden_units: tuple[int, ...] = (64, 64)  # small enough to add about 10 µs to one action
    batch_size: int = 128
    learning_rate: float = 5e-3  # halved after each check that finds no improvement on an earlier one
    momentum_rate: float = 0.1  # Adam's 1 - β₁
    variance_rate: float = 0.01  # Adam's 1 - β₂
    input_penalty: float = 0.7  # of the group lasso on each input's weights, which removes distractors
    updates_per_check: int = 100  # between two evaluations on the held-out rows
    max_checks: int = 40
    max_stalled_checks: int = 4  # in a row; the XOR of two among a hundred inputs shows within that many
    min_check_gain: float = 3.0  # nats of held-out log-likelihood, below which a check counts as stalled


NETWORK_CONFIG = RewardNetworkConfig()


class _Examples(NamedTuple):
    inputs: Float[Array, "n D"]
    action: Int[Array, "n"]
    target: Float[Array, "n"]
    weight: Float[Array, "n"]

    def select_rows(self, row_index: Array) -> _Examples:
        return _Examples(*(column[row_index] for column in self))


class _Network:
    """A ReLU network. Each of `layers` is a view of `parameters`, with the bias in its last row."""

    def __init__(self, sizes: tuple[int, ...], parameters: Float[Array, "p"] | None = None) -> None:
        shapes = [(inputs + 1, outputs) for inputs, outputs in itertools.pairwise(sizes)]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.sizes, self.parameters = sizes, np.zeros(ends[-1], np.float32) if parameters is None else parameters
        self.layers = list(map(np.reshape, np.split(self.parameters, ends[:-1]), shapes))

    def compute_activations(self, inputs: Float[Array, "n D"]) -> list[Array]:
        activations = [inputs]
        for layer in self.layers[:-1]:
            activations.append(np.maximum(activations[-1] @ layer[:-1] + layer[-1], 0))
        return [*activations, activations[-1] @ self.layers[-1][:-1] + self.layers[-1][-1]]

    def compute_errors(self, examples: _Examples) -> Float[Array, "n"]:
        outputs = self.compute_activations(examples.inputs)[-1][np.arange(len(examples.action)), examples.action]
        return examples.weight * np.square(outputs - examples.target, dtype=float)

    def write_gradient(self, examples: _Examples, gradient: _Network) -> None:
        """Backpropagate the weighted squared error of `examples` into the parameters of `gradient`."""
        *activations, outputs = self.compute_activations(examples.inputs)
        error, taken = np.zeros_like(outputs), (np.arange(len(outputs)), examples.action)
        error[taken] = examples.weight * (outputs[taken] - examples.target)
        for index in reversed(range(len(self.layers))):
            gradient.layers[index][:-1], gradient.layers[index][-1] = activations[index].T @ error, error.sum(0)
            if index:
                error = error @ self.layers[index][:-1].T * (activations[index] > 0)


def fit_network(
    data: Batch, residual: Float[Array, "n"], weight: Float[Array, "n"], is_held_out: Bool[Array, "n"], horizon: int
) -> list[RewardTerm]:
    """Return the terms of a regression of `residual` on (x, a, step), or none unless it clearly beats predicting 0."""
    unit = float(np.sqrt(np.mean(weight * residual**2)))
    if unit**2 <= CONFIG.exact_error or is_held_out.all() or not is_held_out.any():
        return []
    center, scale = compute_standardization(data.x)
    step_inputs = np.stack([np.linspace(-1, 1, horizon), np.arange(horizon) == horizon - 1], 1, dtype=np.float32)
    inputs = np.hstack([(data.x - center) * scale, step_inputs.take(data.step, 0, mode="clip")], dtype=np.float32)
    examples = _Examples(inputs, data.action, (residual / unit).astype(np.float32), weight.astype(np.float32))
    train, test = examples.select_rows(~is_held_out), examples.select_rows(is_held_out)
    network = _train_network((inputs.shape[1], *NETWORK_CONFIG.hidden_units, data.num_actions), train, test)
    errors = network.compute_errors(test)
    if compute_z_score(errors, test.weight * test.target**2) <= CONFIG.min_z_score:
        return []

    weights, biases = [layer[:-1] for layer in network.layers], [layer[-1] for layer in network.layers]
    weights[0], step_weight = np.split(weights[0], [len(center)])
    mean_step_input = train.inputs[:, len(center) :].mean(0)
    test.inputs[:, len(center) :] = mean_step_input
    depends_on_step = is_step_gain(unit**2 * errors, unit**2 * network.compute_errors(test))
    biases[0] = biases[0] + mean_step_input @ step_weight
    step_bias = (step_inputs - mean_step_input) @ step_weight if depends_on_step else None
    return [
        RewardTerm("source", NetworkBasis(center, scale, weights[:-1], biases[:-1], step_bias), unit * weights[-1]),
        RewardTerm("source", ConstantBasis(), unit * biases[-1][None]),
    ]


def _train_network(sizes: tuple[int, ...], train: _Examples, test: _Examples) -> _Network:
    """Adam from an output of 0. Returns the mean of the iterates between two checks that scores best on `test`."""
    config = NETWORK_CONFIG
    rng, network, gradient, best = np.random.default_rng(0), _Network(sizes), _Network(sizes), _Network(sizes)
    for layer in network.layers[:-1]:
        layer[:] = rng.normal(0, len(layer) ** -0.5, layer.shape)
    momentum, variance = np.zeros((2, len(network.parameters)), np.float32)
    best_error, stalled_checks, learning_rate = best.compute_errors(test).mean(), 0, config.learning_rate
    for _ in range(config.max_checks):
        mean, input_weights = _Network(sizes), network.layers[0][:-1]
        for row_index in rng.integers(len(train.action), size=(config.updates_per_check, config.batch_size)):
            network.write_gradient(train.select_rows(row_index), gradient)
            gradient.parameters += EPSILON**2
            momentum += config.momentum_rate * (gradient.parameters - momentum)
            variance += config.variance_rate * (gradient.parameters**2 - variance)
            network.parameters -= learning_rate * momentum / (np.sqrt(variance) + EPSILON)
            norms = np.linalg.norm(input_weights, axis=1, keepdims=True) + EPSILON
            input_weights *= np.maximum(1 - learning_rate * config.input_penalty / norms, 0)
            mean.parameters += network.parameters / config.updates_per_check
        error = mean.compute_errors(test).mean()
        gain = len(test.action) / 2 * np.log((best_error + CONFIG.exact_error) / (error + CONFIG.exact_error))
        if gain > 0:
            best, best_error = mean, error
        elif best.parameters.any():
            learning_rate /= 2
        stalled_checks = 0 if gain > config.min_check_gain else stalled_checks + 1
        if stalled_checks == config.max_stalled_checks:
            break
    return best

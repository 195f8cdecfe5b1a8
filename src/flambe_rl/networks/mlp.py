"""A multilayer perceptron with one output vector for each action, and optionally with the step as an input."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.storage.schema import stored

HIDDEN_SIZES = (96, 96)  # fits smooth low-dimensional dynamics, and a forward pass takes microseconds
STEP_EMBEDDING_SIZE = 4  # independent ways in which the dynamics can change with the step
STEP_LEVEL_COUNT = 11  # resolutions of the step; the finest has 2**10 bins, so that longer horizons cost no more
STEP_BIN_COUNT = 2 ** (STEP_LEVEL_COUNT - 1)
STEP_EMBEDDING_GAIN = 4.0  # so that the embedding, which starts at zero, is learned in a few hundred updates


def find_step_intervals(step_bin: Any) -> Any:
    """For each bin, the heap indices of the `STEP_LEVEL_COUNT` dyadic intervals that contain it."""
    return (step_bin[:, None] + STEP_BIN_COUNT) >> np.arange(STEP_LEVEL_COUNT, dtype=np.int32)


@stored("StepEmbedding", "table projection")
@dataclass(frozen=True, eq=False)
class StepEmbedding:
    """A learned input for each step: the sum of one vector for each dyadic interval that contains the step.

    Neighboring steps share most vectors, so a trend is learned from all rows, and a sudden change stays sharp.
    """

    table: Float[Array, "2*bins E"]  # a binary heap of the intervals
    projection: Float[Array, "E hidden"]

    @classmethod
    def initialize_random(cls, rng: np.random.Generator) -> StepEmbedding:
        """An embedding that has no effect yet."""
        projection = rng.standard_normal((STEP_EMBEDDING_SIZE, HIDDEN_SIZES[0]), np.float32) / STEP_EMBEDDING_SIZE**0.5
        return cls(np.zeros((2 * STEP_BIN_COUNT, STEP_EMBEDDING_SIZE), np.float32), projection)

    def __call__(self, step_bin: Any) -> Any:
        """The term that each of the bins, which are below `STEP_BIN_COUNT`, adds to the first layer's bias."""
        return STEP_EMBEDDING_GAIN * self.table[find_step_intervals(step_bin)].sum(1) @ self.projection


@stored("Predictor", "weights biases step_embedding")
@dataclass(frozen=True, eq=False)
class MLP:
    """Runs on NumPy and JAX arrays."""

    weights: list[Float[Array, "inputs outputs"]]
    biases: list[Float[Array, "outputs"]]
    step_embedding: StepEmbedding | None = None

    @classmethod
    def initialize_random(cls, input_size: int, output_size: int, rng: np.random.Generator) -> MLP:
        shapes = list(itertools.pairwise((input_size, *HIDDEN_SIZES, output_size)))
        weights = [rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for shape in shapes]
        return cls([*weights[:-1], 0 * weights[-1]], [np.zeros(shape[1], np.float32) for shape in shapes])

    def bind_steps(self, step_bin: Any) -> MLP:
        """The network without a step input, for one bin in all rows or for one bin in each row."""
        if self.step_embedding is None:
            return self
        first_bias = self.biases[0] + self.step_embedding(step_bin)
        return replace(self, biases=[first_bias, *self.biases[1:]], step_embedding=None)

    def __call__(self, x: Any) -> Any:
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = x @ weight + bias
            x = (x + (x * x + 1) ** 0.5) / 2  # squareplus: a smooth ReLU that needs only arithmetic operators
        return x @ self.weights[-1] + self.biases[-1]

"""The feature maps of an observation in which the terms of a reward model are linear."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.models.base import TransitionModel
from flambe_rl.models.latent import LatentDynamics
from flambe_rl.models.lookup import StateLookup
from flambe_rl.numerics.covariance import MAX_AXES, compute_principal_axes
from flambe_rl.numerics.sparse import Matrix, SparseArray
from flambe_rl.storage.schema import stored

Steps = Sequence[TransitionModel]  # the dynamics of each step

FEATURE_SLOPES = (0.3, 3.0)  # of the tanh features, per standard deviation: from nearly linear to local
MAX_AXIS_ROWS = 1024  # from which the principal axes of wide observations are estimated


class Basis(ABC):
    """Maps the observations at one step to features."""

    is_partition: ClassVar[bool] = True  # whether the features are a distribution over states, so weights are a table

    @property
    def depends_on_step(self) -> bool:
        return False

    @abstractmethod
    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> Float[Matrix, "n p"]:
        """Return the features of the observations `x` in which an action is taken at `step`."""

    def encode_outcomes(self, steps: Steps, step: int, x_next: Num[Array, "n D"]) -> Float[Matrix, "n q"]:
        """Return the features of the observations `x_next` to which an action at `step` leads."""
        return self.encode_sources(steps, step, x_next)


@stored("ConstantBasis")
@dataclass(frozen=True)
class ConstantBasis(Basis):
    """The single feature 1. All instances are equal."""

    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> Float[Array, "n 1"]:
        return np.ones((len(x), 1))


@stored("ComponentBasis", "reference_step")
@dataclass(frozen=True, eq=False)
class ComponentBasis(Basis):
    """The posterior over the states of the dynamics at `reference_step`, or at each step if that is None.

    Encoders give their components instead: states that were merged for their equal dynamics may differ in reward.
    """

    reference_step: int | None

    @property
    def depends_on_step(self) -> bool:
        return self.reference_step is None

    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> Float[Matrix, "n p"]:
        dynamics = self._get_dynamics(steps, step)
        return dynamics.encode_sources(x) if isinstance(dynamics, LatentDynamics) else dynamics.states(x)

    def encode_outcomes(self, steps: Steps, step: int, x_next: Num[Array, "n D"]) -> Float[Matrix, "n q"]:
        dynamics = self._get_dynamics(steps, step)
        return dynamics.q(x_next) if isinstance(dynamics, LatentDynamics) else dynamics.states(x_next)

    def _get_dynamics(self, steps: Steps, step: int) -> TransitionModel:
        return steps[min(step, len(steps) - 1) if self.reference_step is None else self.reference_step]


@stored("ObservationBasis", "observations")
@dataclass(frozen=True, eq=False)
class ObservationBasis(Basis):
    """One indicator for each of the distinct `observations`."""

    observations: Num[Array, "p D"]

    @cached_property
    def _lookup(self) -> StateLookup:
        return StateLookup(self.observations)

    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> SparseArray:
        return SparseArray.from_labels(self._lookup(x), len(self.observations))


def compute_standardization(x: Num[Array, "n D"]) -> tuple[Float[Array, "D"], Float[Array, "D"]]:
    """Return the mean and the inverse standard deviation of each coordinate; the latter is 0 if it is constant."""
    return x.mean(0, dtype=np.float64), 1 / np.where(x.max(0) > x.min(0), x.std(0, dtype=np.float64), np.inf)


@stored("SmoothBasis", "center projection weight bias")
@dataclass(frozen=True, eq=False)
class SmoothBasis(Basis):
    """The coordinates z = (x - center) · projection, followed by the random features tanh(z · weight + bias)."""

    center: Float[Array, "D"]
    projection: Float[Array, "D r"]
    weight: Float[Array, "r m"]
    bias: Float[Array, "m"]

    is_partition = False

    @classmethod
    def sample_features(cls, x: Num[Array, "n D"], feature_count: int, rng: np.random.Generator) -> SmoothBasis:
        """Return a basis for the standardized `x`, with `feature_count` features that each change sign at a row."""
        center, scale = compute_standardization(x)
        if np.count_nonzero(scale) > MAX_AXES:
            standardized = (x[:MAX_AXIS_ROWS] - center) * scale
            projection = scale[:, None] * compute_principal_axes(standardized.astype(np.float32))[1]
        else:
            projection = scale[:, None] * (np.arange(len(scale))[:, None] == np.flatnonzero(scale))
        weight = rng.standard_normal((projection.shape[1], feature_count)) ** 3  # so each reads few coordinates
        weight *= np.geomspace(*FEATURE_SLOPES, feature_count) / np.linalg.norm(weight, axis=0).clip(1e-30)
        origins = (x[rng.integers(len(x), size=feature_count)] - center) @ projection
        return cls(center, projection, weight, -(origins * weight.T).sum(1))

    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> Float[Array, "n r+m"]:
        z = (x - self.center) @ self.projection
        return np.concatenate([z, np.tanh(z @ self.weight + self.bias)], 1) if len(self.bias) else z


@stored("NetworkBasis", "center scale weights biases step_bias")
@dataclass(frozen=True, eq=False)
class NetworkBasis(Basis):
    """The last hidden layer of a ReLU network of (x - center) · scale."""

    center: Float[Array, "D"]
    scale: Float[Array, "D"]
    weights: list[Float[Array, "inputs outputs"]]
    biases: list[Float[Array, "outputs"]]
    step_bias: Float[Array, "H units"] | None  # added to the first layer; later steps get the last row

    is_partition = False

    @property
    def depends_on_step(self) -> bool:
        return self.step_bias is not None

    def encode_sources(self, steps: Steps, step: int, x: Num[Array, "n D"]) -> Float[Array, "n units"]:
        hidden = ((x - self.center) * self.scale).astype(np.float32) @ self.weights[0] + self.biases[0]
        if self.step_bias is not None:
            hidden += self.step_bias[min(step, len(self.step_bias) - 1)]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            hidden = np.maximum(hidden, 0) @ weight + bias
        return np.maximum(hidden, 0)

"""How the latent states of a generated problem are observed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from applied_problems import Array, make_unbounded_box
from gymnasium import spaces
from numpy.random import Generator
from scipy import stats
from scipy.spatial.distance import cdist

NOISE_FREE_KINDS = ("discrete", "one_hot", "embedded")
PERSISTENT_KINDS = ("autoregressive", "episode_offset", "persistent_distractors")
INDEPENDENT_KINDS = ("gaussian_low", "gaussian_high", "curve", "distractors", "distractor_bits", "dict")
OBSERVATION_KINDS = NOISE_FREE_KINDS + INDEPENDENT_KINDS + PERSISTENT_KINDS


@dataclass(frozen=True)
class Emission:
    """A flat observation is `(means[state] + noise) @ mixing`, followed by `bit_count` Bernoulli(0.5) bits.

    The noise is white Gaussian noise plus a stationary AR(1) process, whose current value is called `drift`.
    """

    kind: str
    means: Array  # (state_count, dimension)
    white_scale: Array  # (dimension,)
    drift_scale: Array  # (dimension,)
    autocorrelation: float  # of the drift; 1 is a constant offset for each episode
    mixing: Array  # (dimension, dimension)
    bit_count: int

    def make_space(self) -> spaces.Space:
        state_count, dimension = self.means.shape
        if self.kind == "discrete":
            return spaces.Discrete(state_count)
        if self.kind == "distractor_bits":
            return spaces.MultiBinary(dimension + self.bit_count)
        if self.kind == "dict":
            sensors, flags = make_unbounded_box(dimension - 1), spaces.MultiBinary(self.bit_count)
            return spaces.Dict(mode=spaces.Discrete(2), sensors=sensors, flags=flags)
        return make_unbounded_box(dimension)

    def sample_drift(self, rng: Generator, count: int, previous: Array | None = None) -> Array:
        """Return the drift at unit scale, shape (count, dimension): the successor of `previous`, if that is given."""
        if self.kind not in PERSISTENT_KINDS:
            return np.zeros((count, self.means.shape[1]))
        innovation = rng.standard_normal((count, self.means.shape[1]))
        if previous is None:
            return innovation
        return self.autocorrelation * previous + (1 - self.autocorrelation**2) ** 0.5 * innovation

    def sample_rows(self, rng: Generator, states: Array, drift: Array) -> Array:
        """Return one flat observation for each of `states`."""
        rows = self.means[states]
        if self.kind not in NOISE_FREE_KINDS:
            rows = (rows + self.white_scale * rng.standard_normal(rows.shape) + self.drift_scale * drift) @ self.mixing
        return np.hstack([rows, rng.random((len(rows), self.bit_count)) < 0.5]) if self.bit_count else rows

    def format_rows(self, rows: Array) -> Any:
        """Convert one flat observation, or a batch of them, to the format of `make_space()`."""
        if self.kind == "discrete":
            return rows[..., 0].astype(np.int64)[()]
        if self.kind == "dict":
            sensors, flags = rows[..., 1 : -self.bit_count], rows[..., -self.bit_count :]
            mode = rows[..., 0].astype(np.int64)[()]
            return {"flags": flags.astype(np.int8), "mode": mode, "sensors": sensors.astype(np.float32)}
        return rows.astype(np.int8 if self.kind == "distractor_bits" else np.float32)

    def compute_confusion_matrix(self) -> Array:
        """Return the union bound on P(the nearest mean is that of the column's state | the row's state)."""
        whitened = self.means / np.maximum(np.hypot(self.white_scale, self.drift_scale), 1e-9)
        errors = stats.norm.sf(cdist(whitened, whitened) / 2) * (1 - np.eye(len(whitened)))
        return errors + np.diag(1 - errors.sum(1))


def sample_separated_points(rng: Generator, count: int, dimension: int) -> Array:
    """Return `count` random points whose smallest pairwise distance is 1, by farthest point sampling."""
    candidates, indices = rng.standard_normal((3 * count, dimension)), [0]
    while len(indices) < count:
        distances = cdist(candidates, candidates[indices]).min(1)
        indices.append(int(distances.argmax()))
    return candidates[indices] / (distances.max() if count > 1 else 1)


def sample_means(rng: Generator, kind: str, state_count: int) -> Array:
    """Return the noise-free coordinates of the states, whose smallest pairwise distance is about 1."""
    states = np.arange(state_count)
    if kind == "discrete":
        return states[:, None].astype(float)
    if kind in ("one_hot", "distractor_bits"):
        return np.eye(state_count)
    if kind == "dict":  # neither `mode` nor `sensors` identifies the state alone
        sensors = sample_separated_points(rng, (state_count + 1) // 2, rng.integers(2, 6))
        return np.column_stack([states % 2, sensors[states // 2]])
    if kind == "curve":
        dimension = rng.integers(1, 7)
        points = rng.standard_normal(dimension) * (states[:, None] / state_count) ** rng.uniform(0.7, 1.5, dimension)
        return points / np.linalg.norm(np.diff(points, axis=0), axis=1).min()
    if kind != "embedded" and kind != "gaussian_low" and rng.random() < 0.3:
        return np.eye(state_count) / np.sqrt(2)
    low, high = {"gaussian_low": (2, 5), "gaussian_high": (16, 65)}.get(kind, (2, 9))
    return sample_separated_points(rng, state_count, rng.integers(low, high))


def generate_emission(rng: Generator, kind: str, state_count: int, separation: float) -> Emission:
    """`separation` is the smallest distance between two states' means, in standard deviations of the noise."""
    means = sample_means(rng, kind, state_count)
    is_noisy = kind not in (*NOISE_FREE_KINDS, "distractor_bits")
    scale = np.full(means.shape[1], is_noisy / separation)
    drift_fraction = np.full(len(scale), rng.uniform(0.5, 1) * (kind in ("autoregressive", "episode_offset")))
    if kind == "dict":
        scale[0] = 0
    if kind in ("distractors", "persistent_distractors"):
        count = rng.integers(1, 13)
        means, scale = np.pad(means, ((0, 0), (0, count))), np.append(scale, rng.uniform(0.3, 2, count))
        drift_fraction = np.append(drift_fraction, np.full(count, float(kind == "persistent_distractors")))
    mixing = np.eye(len(scale))
    if is_noisy and kind != "dict" and len(scale) > 1:
        if rng.random() < 0.4:
            mixing = stats.ortho_group.rvs(len(scale), random_state=rng)
        if rng.random() < 0.3:  # coordinates in different units
            mixing = mixing * 10 ** rng.uniform(-1, 2, len(scale))
    autocorrelation = 1.0 if kind == "episode_offset" else rng.uniform(0.7, 0.98)
    bit_count = {"distractor_bits": int(rng.integers(2, 13)), "dict": int(rng.integers(1, 5))}.get(kind, 0)
    white_scale, drift_scale = scale * np.sqrt(1 - drift_fraction), scale * np.sqrt(drift_fraction)
    return Emission(kind, means, white_scale, drift_scale, autocorrelation, mixing, bit_count)

"""The noise model of `Interpolated`: a few weighted residuals for each region of the observation space.

The regions are the leaves of a decision tree, which splits only where the distribution of the residuals differs.
Uniform noise is therefore estimated from all rows, however rare its jumps, and a wall gets leaves of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int
from flambe_rl.numerics.arrays import encode_one_hot
from flambe_rl.numerics.interpolation import build_neighbor_tree, cluster_points
from flambe_rl.storage.schema import stored


@dataclass(frozen=True)
class NoiseConfig:
    compared_neighbor_count: int = 3  # at a discontinuity of the dynamics, one of these lies on the same side
    # In typical steps for each standard deviation of x. The error of a network varies more slowly than this.
    max_error_slope: float = 4.0
    min_difference: float = 0.08  # in typical steps; smaller differences between residuals are ignored
    min_noisy_row_count: int = 3  # fewer are isolated errors of the network
    min_split_gain: float = 12.0  # nats; the best of all thresholds rarely gains this much by chance
    min_leaf_rows: int = 12  # enough for a frequency
    max_leaf_count: int = 1000  # about; bounds the time of a fit
    max_depth: int = 16  # bounds the time of a lookup
    threshold_count: int = 256  # the most that are tried on one coordinate


NOISE_CONFIG = NoiseConfig()


class ResidualSample(NamedTuple):
    """Transitions in standardized coordinates."""

    x: Float[Array, "n D"]
    x_next: Float[Array, "n D"]
    residual: Float[Array, "n D"]
    group: Int[Array, "n"]  # rows of different groups, such as actions, share nothing


def find_noisy_rows(sample: ResidualSample, step_scale: Float[Array, "D"]) -> Bool[Array, "n"]:
    """The rows whose residual is noise and not an error of the network, which neighboring rows would share.

    Where a coordinate is clipped or reset, they share its next value instead.
    """
    config = NOISE_CONFIG
    is_noisy = np.zeros(len(sample.x), bool)
    is_large = (np.abs(sample.residual) > config.min_difference * step_scale).any(1)
    for group in np.unique(sample.group[is_large]):
        members = np.flatnonzero(sample.group == group)
        if len(members) <= config.compared_neighbor_count:
            continue
        rows = members[is_large[members]]
        distances, neighbors = build_neighbor_tree(sample.x[members]).query(
            sample.x[rows], config.compared_neighbor_count + 1
        )
        neighbors = members[neighbors]
        differences = [np.abs(column[rows, None] - column[neighbors]) for column in (sample.residual, sample.x_next)]
        excess = (np.minimum(*differences) / step_scale).max(2) - config.max_error_slope * distances
        is_noisy[rows] = ((excess > config.min_difference) | (neighbors == rows[:, None])).all(1)
    return is_noisy & (is_noisy.sum() >= config.min_noisy_row_count)


@stored("ResidualNoise", "coordinate threshold left_child residuals probabilities")
@dataclass(frozen=True, eq=False)
class ResidualNoise:
    """A forest whose node g is the root of group g. A node's right child follows its left child."""

    coordinate: Int[Array, "nodes"]
    threshold: Float[Array, "nodes"]  # infinite at a leaf
    left_child: Int[Array, "nodes"]  # a leaf is its own
    residuals: Float[Array, "nodes M D"]
    probabilities: Float[Array, "nodes M"]  # padded with zeros

    @classmethod
    def fit(
        cls, sample: ResidualSample, is_noisy: Bool[Array, "n"], group_count: int, max_count: int, radius: float
    ) -> ResidualNoise:
        """At most `max_count` residuals for each leaf, about `radius` or more apart. Without noise, one of zero."""
        config, width = NOISE_CONFIG, sample.x.shape[1]
        min_leaf_rows = max(config.min_leaf_rows, len(sample.x) // config.max_leaf_count // 2)
        queue = [(np.flatnonzero(sample.group == group), 0) for group in range(group_count)]
        nodes = []
        for index, (rows, depth) in enumerate(queue):  # it grows as nodes split
            coordinate, threshold, left_child = 0, np.inf, index
            residuals, probabilities = np.zeros((max_count, width), np.float32), np.zeros(max_count, np.float32)
            probabilities[0] = 1
            if is_noisy[rows].any():
                labels, centroids = cluster_points(sample.residual[rows], max_count, radius)
                residuals[: len(centroids)] = centroids
                probabilities[: len(centroids)] = np.bincount(labels) / len(rows)
                if depth < config.max_depth and (split := _find_split(sample.x[rows], labels, min_leaf_rows)):
                    coordinate, threshold = split
                    left_child = len(queue)
                    is_right = sample.x[rows, coordinate] > threshold
                    queue += [(rows[~is_right], depth + 1), (rows[is_right], depth + 1)]
            nodes.append((coordinate, threshold, left_child, residuals, probabilities))
        return cls(*map(np.array, zip(*nodes, strict=True)))

    def list_residuals(
        self, x: Float[Array, "n D"], group: Int[Array, "n"]
    ) -> tuple[Int[Array, "e"], Float[Array, "e D"], Float[Array, "e"]]:
        """The possible residuals of all rows, as (row index, residual, probability), sorted by row."""
        rows, node = np.arange(len(x)), group
        while np.isfinite(threshold := self.threshold[node]).any():
            node = self.left_child[node] + (x[rows, self.coordinate[node]] > threshold)
        rows, slots = np.nonzero(self.probabilities[node])
        return rows, self.residuals[node[rows], slots], self.probabilities[node[rows], slots]


def _find_split(x: Float[Array, "n D"], labels: Int[Array, "n"], min_leaf_rows: int) -> tuple[int, float] | None:
    """The coordinate and threshold that best predict one of the labels, if the gain in likelihood is significant."""
    from scipy.special import xlogy

    def compute_log_likelihood(counts: Float[Array, "*t k"]) -> Float[Array, "*t k"]:
        total = counts.sum(-1, keepdims=True)
        return xlogy(counts, counts / total) + xlogy(total - counts, 1 - counts / total)

    if len(x) < 2 * min_leaf_rows or not labels.any():
        return None
    stride = len(x) // NOISE_CONFIG.threshold_count + 1
    sizes = np.arange(min_leaf_rows, len(x) - min_leaf_rows + 1, stride)  # of the left side
    one_hot = encode_one_hot(labels, labels.max() + 1).astype(np.float64)
    best_gain, best_split = NOISE_CONFIG.min_split_gain, None
    for coordinate, values in enumerate(x.T):
        order = np.argsort(values, kind="stable")
        cumulative, values = one_hot[order].cumsum(0), values[order]
        left, total = cumulative[sizes - 1], cumulative[-1]
        gains = compute_log_likelihood(left) + compute_log_likelihood(total - left) - compute_log_likelihood(total)
        gains = gains.max(1) * (values[sizes - 1] < values[sizes])
        if gains.max() > best_gain:
            size = sizes[gains.argmax()]
            best_gain, best_split = gains.max(), (coordinate, (float(values[size - 1]) + float(values[size])) / 2)
    return best_split

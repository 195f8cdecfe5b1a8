"""Representative subsets of a set of points, and interpolation between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.numerics.arrays import encode_one_hot, normalize_rows

GRID_BISECTION_COUNT = 9  # finds the cell size to within 2%
MAX_GRID_CELL_SIZE = 64  # covers all of a standardized sample
LLOYD_ITERATION_COUNT = 4  # later iterations move the centroids little
NEWTON_ITERATION_COUNT = 2  # leaves an error in the mean that is far below the spacing of the points
NEWTON_RIDGE = 0.02  # limits the tilt outside the convex hull of the neighbors
MAX_NEWTON_STEP = 4  # in inverse bandwidths; a longer step overshoots


def build_neighbor_tree(points: Float[Array, "n D"]) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(points)


def subsample_by_grid(points: Float[Array, "n D"], max_count: int, min_cell_size: float = 1e-3) -> Int[Array, "k"]:
    """The first point in each cell of the finest grid that has at most `max_count` cells in use."""
    hash_multipliers = np.random.default_rng(0).integers(2**62, size=points.shape[1])
    low, high = np.log(min_cell_size), np.log(MAX_GRID_CELL_SIZE)
    best_indices = np.zeros(min(len(points), 1), int)
    for _ in range(GRID_BISECTION_COUNT):
        middle = (low + high) / 2
        cell_hashes = (np.floor(points / np.exp(middle) + 0.5).astype(np.int64) * hash_multipliers).sum(1)
        first_indices = np.unique(cell_hashes, return_index=True)[1]
        if len(first_indices) <= max_count:
            high, best_indices = middle, first_indices
        else:
            low = middle
    return np.sort(best_indices)


def cluster_points(
    points: Float[Array, "n D"], max_count: int, radius: float
) -> tuple[Int[Array, "n"], Float[Array, "k D"]]:
    """The labels and centroids of k-means, with clusters added until all points are within `radius` of one.

    The farthest-point initialization gives even a few outlying points a cluster of their own.
    """
    seeds = [points[((points - points.mean(0)) ** 2).sum(1).argmin()]]
    squared_distances = ((points - seeds[0]) ** 2).sum(1)
    while len(seeds) < max_count and squared_distances.max() > radius**2:
        seeds.append(points[squared_distances.argmax()])
        squared_distances = np.minimum(squared_distances, ((points - seeds[-1]) ** 2).sum(1))
    centroids = np.array(seeds)
    for _ in range(LLOYD_ITERATION_COUNT):
        labels = (points @ centroids.T - (centroids**2).sum(1) / 2).argmax(1)
        labels = (np.cumsum(np.bincount(labels) > 0) - 1)[labels]  # without empty clusters
        centroids = normalize_rows(encode_one_hot(labels, labels.max() + 1).T) @ points
    return labels, centroids


def select_bandwidth(distances: Float[Array, "n k"]) -> Float[Array, "n"]:
    """The width of the interpolation kernel, from the sorted distances to the neighbors, or their squares."""
    return distances[:, distances.shape[1] // 3]


def compute_interpolation_weights(offsets: Float[Array, "n k D"]) -> Float[Array, "n k"]:
    """Gaussian weights on the sorted neighbors, tilted so that their mean offset is near zero (maximum entropy)."""
    squared_distances = np.einsum("nkd,nkd->nk", offsets, offsets)
    squared_bandwidth = select_bandwidth(squared_distances)[:, None] + 1e-12
    offsets = offsets / np.sqrt(squared_bandwidth)[..., None]
    logits = -1.5 * np.minimum(squared_distances / squared_bandwidth, 20)
    tilt = np.zeros((len(offsets), offsets.shape[2]), np.float32)
    ridge = NEWTON_RIDGE * np.eye(offsets.shape[2], dtype=np.float32)
    for _ in range(NEWTON_ITERATION_COUNT):
        weights = normalize_rows(np.exp(logits - logits.max(1, keepdims=True)))
        mean = (weights[:, None] @ offsets)[:, 0]
        centered = offsets - mean[:, None]
        hessian = (centered * weights[..., None]).mT @ centered + ridge
        newton_step = np.linalg.solve(hessian, -(mean + NEWTON_RIDGE * tilt)[..., None])
        newton_step /= np.maximum(np.linalg.norm(newton_step, axis=1, keepdims=True) / MAX_NEWTON_STEP, 1)
        tilt = tilt + newton_step[..., 0]
        logits = logits + (offsets @ newton_step)[..., 0]
    return normalize_rows(np.exp(logits - logits.max(1, keepdims=True)))

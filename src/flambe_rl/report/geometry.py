"""2D positions for observations, features and the nodes of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Num

Projection = Callable[[Num[Array, "n k"]], Float[Array, "n 2"]]

MAJORIZATION_ITERATIONS = 60  # of stress majorisation; from the classical start, a grid has unfolded by then


def fit_principal_projection(points: Num[Array, "n k"]) -> tuple[Projection, Float[Array, "2"]]:
    """The projection on the first two principal axes, and the fraction of the variance along each."""
    center = points.mean(0, dtype=np.float64)
    variance, axes = np.linalg.eigh((points - center).T @ (points - center))
    padding = (0, max(2 - len(variance), 0))
    variance, axes = np.pad(variance[::-1].clip(0), padding), np.pad(axes[:, ::-1], ((0, 0), padding))[:, :2]
    has_variance = variance.sum() > 1e-10 * len(points)
    return lambda rows: (rows - center) @ axes, variance[:2] / variance.sum() if has_variance else np.zeros(2)


def project_observations(x: Num[Array, "m D"]) -> tuple[Float[Array, "m 2"], list[str]]:
    """Observations in their own coordinates if they have two, else in principal ones; and the axes' names."""
    if x.shape[1] <= 2:
        axis_labels = ["coordinate 0 of the observation", "coordinate 1" if x.shape[1] == 2 else ""]
        return np.pad(x.astype(np.float64), ((0, 0), (0, 2 - x.shape[1]))), axis_labels
    scale = x.std(0, dtype=np.float64)
    standardized = x / np.where(scale > 0, scale, 1)
    project, variance_fractions = fit_principal_projection(standardized)
    return project(standardized), [
        f"principal axis {i + 1} of the observations ({fraction:.0%})" for i, fraction in enumerate(variance_fractions)
    ]


def compute_graph_layout(adjacency: Bool[Array, "G G"]) -> Float[Array, "G 2"]:
    """Node positions whose distances approximate the path lengths. Connected components are packed in rows."""
    from scipy.sparse.csgraph import connected_components, shortest_path

    component_count, component_labels = connected_components(adjacency, directed=False)
    path_lengths = shortest_path(adjacency, directed=False, unweighted=True)
    positions = np.zeros((len(adjacency), 2))
    components = sorted((np.flatnonzero(component_labels == i) for i in range(component_count)), key=len, reverse=True)
    layouts = [_minimize_stress(path_lengths[np.ix_(rows, rows)]) for rows in components]
    sizes = [layout.max(0) + 1.5 for layout in layouts]
    row_width = 1.15 * math.sqrt(sum(size.prod() for size in sizes))
    corner, row_height = np.zeros(2), 0.0
    for rows, layout, size in zip(components, layouts, sizes, strict=True):
        if corner[0] + size[0] / 2 > row_width:
            corner, row_height = np.array([0, corner[1] + row_height]), 0.0
        positions[rows], row_height = corner + layout, max(row_height, size[1])
        corner[0] += size[0]
    return positions * [1, -1]


def _minimize_stress(path_lengths: Float[Array, "g g"]) -> Float[Array, "g 2"]:
    """Stress majorisation, from classical scaling. Noise separates nodes that have the same neighbours."""
    centered_squares = path_lengths**2 - (path_lengths**2).mean(0)
    variance, axes = np.linalg.eigh((centered_squares.mean(1, keepdims=True) - centered_squares) / 2)
    positions = np.random.default_rng(0).normal(0, 0.02, (len(path_lengths), 2))
    positions += (axes * np.sqrt(variance.clip(0)))[:, :-3:-1]
    weight = (path_lengths > 0) / np.maximum(path_lengths, 1) ** 2
    inverse = np.linalg.inv(np.diag(weight.sum(1)) - weight + 1)
    for _ in range(MAJORIZATION_ITERATIONS):
        points = positions @ [1, 1j]
        coupling = weight * path_lengths / (np.abs(points[:, None] - points) + 1e-9)
        positions = inverse @ (coupling.sum(1)[:, None] * positions - coupling @ positions)
    return positions - positions.min(0)

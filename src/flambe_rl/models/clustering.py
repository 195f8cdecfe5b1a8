"""Initializations of the MLE: hard clusterings of x and of x' that explain the dynamics.

Each side is seen in a few low-dimensional views and clustered in each by Ward's method, which keeps small
clusters. Of all the views and all the numbers of clusters, the pair with the best held-out likelihood wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.table import Batch
from flambe_rl.models.latent import MAX_STATES
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import center_rows, encode_one_hot
from flambe_rl.numerics.covariance import compute_principal_axes, count_signal_axes
from flambe_rl.numerics.dirichlet_evidence import compute_log_evidence, merge_by_evidence
from flambe_rl.numerics.statistics import is_significant_gain

VIEW_WIDTH = 32  # the most dimensions of a view; further axes add mostly noise to the distances


@dataclass(frozen=True)
class ClusteringConfig:
    # Ward's method is quadratic, so it gets this many rows or a quarter of all. The others join the nearest cluster.
    tree_row_count: int = 320
    cluster_counts: tuple[int, ...] = (2, 3, 4, 5, 6, 8, 12, 16)  # tried besides the view's natural size
    min_component_rows: int = 25  # clusters that the dynamics do not need stay separate only with this many rows each
    selection_penalty: float = 2.0  # nats that a clustering must gain over none, since the best of many is biased
    min_predictive_z_score: float = 3.0  # of the agreement of predictions and groups, for a predictive view
    gap_ratio: float = 1.8  # a merge that costs this many times the previous one joins separated clusters
    ridge_penalties: tuple[float, ...] = (1e-3, 0.3, 3.0)  # relative to the mean eigenvalue; the best one is used


CLUSTERING_CONFIG = ClusteringConfig()


class Clustering(NamedTuple):
    labels: Int[Array, "n"]
    size: int
    components: Int[Array, "n"]  # `labels`, split further where the view shows clear gaps
    is_natural_size: bool = False  # whether this is the number of clusters that the view itself suggests
    cost: float = 0.0  # nats that it took to fit the labels to the dynamics, and that the score must repay


def cut_ward_tree(view: Float[Array, "n r"], min_size: int) -> list[Clustering]:
    """Ward's tree of the rows of `view`, cut into several numbers of clusters, each `min_size` or more if possible."""
    from scipy.cluster.hierarchy import ward

    tree_row_count = min(len(view), max(CLUSTERING_CONFIG.tree_row_count, len(view) // 4))
    if tree_row_count < 8 or not np.ptp(view[:tree_row_count], axis=0).any():
        return []
    tree = ward(view[:tree_row_count].astype(np.float64))
    heights = tree[::-1, 2][: min(max(MAX_STATES, min_size), tree_row_count // 4)]
    gaps = np.flatnonzero(
        (heights[:-1] > CLUSTERING_CONFIG.gap_ratio * heights[1:]) & (heights[:-1] > 1e-4 * heights[0])
    )
    natural_size = gaps[-1] + 2 if len(gaps) else 2
    max_possible_size = min(len(heights), 1 + (heights > 1e-4 * heights[0]).sum())
    sizes = sorted(
        {min(max(size, min_size), max_possible_size) for size in (*CLUSTERING_CONFIG.cluster_counts, natural_size)}
    )
    max_size, natural_size = sizes[-1], max(natural_size, sizes[0])
    # Undo the last merges, one at a time. Each leaf of the finest cut then has a label in every coarser cut.
    children = tree[:, :2].astype(int)
    parent = np.arange(2 * tree_row_count - 1)
    parent[children[: tree_row_count - max_size]] = np.arange(tree_row_count, 2 * tree_row_count - max_size)[:, None]
    for _ in range(tree_row_count.bit_length()):
        parent = parent[parent]
    nodes, leaf = np.unique(parent[:tree_row_count], return_inverse=True)
    if tree_row_count < len(view):
        memberships = encode_one_hot(leaf, max_size)
        means = memberships.T @ view[:tree_row_count] / memberships.sum(0)[:, None]
        leaf = np.concatenate([leaf, (view[tree_row_count:] @ means.T - (means**2).sum(1) / 2).argmax(1)])
    labels = {}
    for size in range(max_size, 1, -1):
        labels[size] = np.searchsorted(np.unique(nodes), nodes)
        first, second = children[tree_row_count - size]
        nodes = np.where((nodes == first) | (nodes == second), 2 * tree_row_count - size, nodes)
    components = labels[natural_size][leaf]
    has_enough_rows = len(view) >= CLUSTERING_CONFIG.min_component_rows * natural_size
    cuts = {size: labels[size][leaf] for size in sizes}
    return [
        Clustering(cut, size, components if has_enough_rows and size < natural_size else cut, size == natural_size)
        for size, cut in cuts.items()
    ]


class _CandidateClusterings:
    """The candidate clusterings of x, or of x'."""

    def __init__(
        self, x: Array, neighbor_encoders: Sequence[Encoder], warm_start: Encoder | None, min_size: int
    ) -> None:
        self._min_size = min_size
        zeros = np.zeros(len(x), int)
        self.candidates = [Clustering(zeros, 1, zeros, True)]
        for encoder in (warm_start, *neighbor_encoders) if warm_start else neighbor_encoders:
            used_labels, labels = np.unique(encoder.compute_logits(x).argmax(1), return_inverse=True)
            self.candidates.append(Clustering(labels, len(used_labels), labels, True))
        logits = [
            center_rows(neighbor_encoder.compute_logits(x))[0]
            for neighbor_encoder in neighbor_encoders
            if len(neighbor_encoder.bias) > 1
        ]
        if logits:
            logits = [block - block.mean(1, keepdims=True) for block in logits]
            self.candidates += cut_ward_tree(
                np.concatenate([block / (block.std() + 1e-30) for block in logits], 1), min_size
            )
        for scaled in iterate_scalings(center_rows(x)[0]):
            self._eigenvalues, axes = compute_principal_axes(scaled)
            self._projections = scaled @ axes
            self.candidates += cut_ward_tree(
                self._projections[:, : max(2, count_signal_axes(scaled, self._eigenvalues, VIEW_WIDTH)[0])], min_size
            )

    def add_predictive_view(self, groups: Int[Array, "n"]) -> None:
        """Cluster by what x says about `groups`, which leaves out whatever the dynamics ignore.

        Each row is predicted by a ridge regression on all the others, so a view of noise shows nothing.
        """
        n = len(groups)
        groups = np.unique(groups, return_inverse=True)[1]
        target = encode_one_hot(groups, groups.max() + 1)
        target -= target.mean(0)
        if not (self._eigenvalues[0] > 0 and target.any()):
            return
        moments, squares, predictions = self._projections.T @ target, self._projections**2, []
        for ridge in CLUSTERING_CONFIG.ridge_penalties:
            inverse = 1 / (n * (self._eigenvalues + ridge * self._eigenvalues.mean()))
            leverage = (squares @ inverse)[:, None] + 1 / n  # the last term is the intercept's
            fitted = self._projections @ (moments * inverse[:, None])
            predictions.append((fitted - leverage * target) / (1 - leverage))
        best_prediction = max(
            predictions, key=lambda prediction: np.vdot(prediction, target) / (np.linalg.norm(prediction) + 1e-30)
        )
        eigenvalues, axes = compute_principal_axes(best_prediction)
        agreement = ((best_prediction @ axes) * (target @ axes)).mean(0) / (eigenvalues + 1e-3 * eigenvalues[0] + 1e-30)
        axes = axes * np.clip(agreement, 0, 1)
        if is_significant_gain(
            ((best_prediction @ axes) * (target @ axes)).sum(1) / (best_prediction @ axes).std().clip(1e-30),
            np.zeros(n),
            CLUSTERING_CONFIG.min_predictive_z_score,
        ):
            self.candidates += cut_ward_tree((best_prediction @ axes)[:, :VIEW_WIDTH], self._min_size)


def iterate_scalings(x: Float[Array, "n D"]) -> Iterator[Float[Array, "n D"]]:
    """As given, and standardized if the coordinates' scales differ."""
    scale = np.sqrt(np.einsum("nd,nd->d", x, x) / len(x))
    yield x / (scale.max() + 1e-30)
    if scale.any() and scale.max() > 2 * scale[scale > 0].min():
        yield x / np.where(scale > 0, scale, 1)


def cluster_transitions(
    data: Batch, neighbor_encoders: Sequence[Encoder], warm_start: tuple[Encoder, Encoder] | None, min_size: int
) -> tuple[Int[Array, "n"], Int[Array, "n"]]:
    """The components of x and of x'. `neighbor_encoders` are of the previous step, `warm_start` of this one."""
    sources = _CandidateClusterings(data.x, neighbor_encoders, warm_start and warm_start[0], 2)
    targets = _CandidateClusterings(data.x_next, neighbor_encoders, warm_start and warm_start[1], max(min_size, 2))
    action_count, flag_count = data.num_actions, 1 + int(data.terminated.any())
    scores: dict[tuple[int, int], float] = {}

    def label_outcomes(j: int) -> Int[Array, "n"]:
        return targets.candidates[j].labels * flag_count + data.terminated

    def count_transitions(i: int, j: int) -> Int[Array, "S K d"]:
        state = sources.candidates[i]
        shape = (state.size, action_count, targets.candidates[j].size * flag_count)
        cells = (state.labels * action_count + data.action) * shape[2] + label_outcomes(j)
        return np.bincount(cells, minlength=math.prod(shape)).reshape(shape)

    def score_pair(i: int, j: int) -> float:
        if (i, j) not in scores:
            pair = sources.candidates[i], targets.candidates[j]
            cost = sum(
                clustering.cost + CLUSTERING_CONFIG.selection_penalty * (clustering.size > 1) + 1e-6 * clustering.size
                for clustering in pair
            ) + 1e9 * max(min_size - pair[1].size, 0)
            scores[i, j] = compute_log_evidence(count_transitions(i, j)) - cost
        return scores[i, j]

    def ascend_coordinates(i: int, j: int) -> tuple[int, int]:
        while True:
            j = max(range(len(targets.candidates)), key=lambda j: score_pair(i, j))
            i, previous_i = max(range(len(sources.candidates)), key=lambda i: score_pair(i, j)), i
            if i == previous_i:
                return i, j

    natural = [
        [i for i, clustering in enumerate(clusterings.candidates) if clustering.is_natural_size]
        for clusterings in (sources, targets)
    ]
    # Many clusters may share their dynamics, as when a state looks different each time. Count those as one.
    finest = [
        max(indices, key=lambda i: clusterings.candidates[i].size)
        for clusterings, indices in zip((sources, targets), natural, strict=True)
    ]
    if max(sources.candidates[finest[0]].size, targets.candidates[finest[1]].size) > 2:
        table = count_transitions(*finest)
        assignments = merge_by_evidence(table.reshape(*table.shape[:2], -1, flag_count).sum(-1), None)
        for clusterings, indices, index, assignment in zip(
            (sources, targets), natural, finest, assignments, strict=True
        ):
            indices.append(len(clusterings.candidates))
            fine_clustering = clusterings.candidates[index]
            size = assignment.shape[1]
            clusterings.candidates.append(
                Clustering(
                    assignment.argmax(1)[fine_clustering.labels],
                    size,
                    fine_clustering.labels,
                    cost=fine_clustering.size * math.log(size),
                )
            )
    i, j = ascend_coordinates(
        *max(((i, j) for i in natural[0] for j in natural[1]), key=lambda pair: score_pair(*pair))
    )
    targets.add_predictive_view(sources.candidates[i].labels * action_count + data.action)
    i, j = ascend_coordinates(i, j)
    sources.add_predictive_view(label_outcomes(j) * action_count + data.action)
    i, j = ascend_coordinates(max(range(len(sources.candidates)), key=lambda i: score_pair(i, j)), j)
    return sources.candidates[i].components, targets.candidates[j].components

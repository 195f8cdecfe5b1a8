"""Maps observations to states, whatever precision they were recorded in.

Two observations are one state if they are equal, or if both of these hold:

- a loss of precision explains their difference (`precision.py`);
- the difference is a small fraction of the displacement to each neighboring state.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.models.precision import SEPARATION, is_compression_error, is_rounding_error
from flambe_rl.numerics.hashing import get_row_bytes, hash_rows

NEIGHBOR_COUNT = 8  # states that each observation is compared with
LOOKUP_BLOCK_SIZE = 2**19  # values in a temporary array
MAX_CACHE_SIZE = 2**16  # results that a StateLookup keeps for observations without an exact match
MIN_FRAME_WIDTH = 256  # values; narrower uint8 observations are not images, and match only exactly
FRAME_SEPARATION = 4  # as SEPARATION, for compression errors, which are larger than rounding errors
FRAME_EXTENT = 8  # compression changes at least 1/8 as many values as a change of state does
FLOAT_DIMENSIONS, FRAME_DIMENSIONS = 6, 16  # of the neighbor search; a k-d tree is slow in more
SEARCH_TOLERANCE = 0.5  # relative error in the neighbors' distances, which keeps the search near linear


class StateLookup:
    """Finds observations in a list of distinct states. The result for a row depends on no other row or call."""

    def __init__(self, known: Num[Array, "S D"]) -> None:
        self._known, self._index = known, {key: i for i, key in enumerate(get_row_bytes(known))}
        self._cache: dict[int, int] = {}

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return StateLookup, (self._known,)

    @cached_property
    def _matcher(self) -> _Matcher | None:
        return _Matcher(self._known) if _can_lose_precision(self._known) else None

    def __call__(self, x: Num[Array, "n D"]) -> Int[Array, "n"]:
        """The index of each observation's state, or -1 if it is none of the known states."""
        x = x.astype(self._known.dtype, copy=False)
        exact_indices = [self._index.get(key, -1) for key in get_row_bytes(x)]
        indices = np.array(exact_indices, int)
        if -1 in exact_indices and self._matcher:
            rows, cache = np.flatnonzero(indices < 0), self._cache if len(self._cache) < MAX_CACHE_SIZE else {}
            keys = hash_rows(x[rows])
            if uncached := {key: row for key, row in zip(keys, rows, strict=True) if key not in cache}:
                cache.update(zip(uncached, self._matcher.find_states(x[list(uncached.values())]).tolist(), strict=True))
            indices[rows], self._cache = [cache[key] for key in keys], cache
        return indices


def find_representatives(observations: Num[Array, "u D"]) -> Int[Array, "u"]:
    """For each of the distinct `observations`, the index of the last one that is the same state."""
    identity = np.arange(len(observations))
    if len(observations) < 2 or not _can_lose_precision(observations):
        return identity
    # Single-linkage clustering, one scale at a time. Each observation takes the largest valid cluster that contains it.
    matcher, clusters, representatives = _Matcher(observations), identity, identity.copy()
    distinct_pairs = np.zeros((2, 0), int)
    while True:
        active = np.unique(clusters)
        neighbors, distances = matcher.find_neighbors(active)
        if len(variants := np.flatnonzero(clusters != identity)):
            states, is_valid = clusters[variants], np.ones(len(observations), bool)
            others = neighbors[np.searchsorted(active, states)]
            is_valid[states[~matcher.is_separated(observations, variants, states, others)]] = False
            first, second = clusters[distinct_pairs]
            is_valid[first[first == second]] = False  # 0 is a rounding of 1e-9 and of 2e-9, but those two are distinct
            representatives[is_valid[clusters]] = clusters[is_valid[clusters]]
        if len(active) == 1 or (matcher.has_frames and len(variants)):
            return representatives
        pairs = np.stack([active.repeat(neighbors.shape[1]), neighbors.ravel()])
        is_linked = matcher.is_precision_loss(observations, *pairs)
        if not matcher.has_frames:
            distinct_pairs = np.concatenate([distinct_pairs, pairs[:, ~is_linked]], 1)
            is_linked &= distances.ravel() <= SEPARATION * distances[np.searchsorted(active, pairs), 0].min(0)
        elif len(links := np.flatnonzero(is_linked)):
            # JPEG frames of similar states also differ by ringing, so each link has to be separated by itself.
            others = np.stack([np.delete(neighbors, column, 1) for column in range(neighbors.shape[1])], 1)
            others = others.reshape(len(is_linked), -1)[links]
            is_linked[links] = matcher.is_separated(observations, pairs[1, links], pairs[0, links], others)
        if not is_linked.any():
            return representatives
        clusters = _find_last_connected(pairs[:, is_linked], len(observations))[clusters]


def _can_lose_precision(observations: Num[Array, "u D"]) -> bool:
    """True for floats and frames. Integers, bits and the codes of discrete spaces are exact."""
    if observations.dtype == np.uint8:
        return observations.shape[1] >= MIN_FRAME_WIDTH and bool(observations.max(initial=0) > 1)
    return observations.dtype.kind == "f" and observations.size > 0


def _find_last_connected(pairs: Int[Array, "2 e"], node_count: int) -> Int[Array, "node_count"]:
    """For each node, the largest index in its connected component."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (node_count, node_count))
    labels, last = csgraph.connected_components(graph, directed=False)[1], np.zeros(node_count, int)
    np.maximum.at(last, labels, np.arange(node_count))
    return last[labels]


def _map_blocks(function: Callable[[slice], Array], row_count: int, width: int) -> Array:
    """Concatenates `function` of consecutive slices of the rows, each with about LOOKUP_BLOCK_SIZE values."""
    size = max(LOOKUP_BLOCK_SIZE // width, 1)
    return np.concatenate([function(slice(start, start + size)) for start in range(0, max(row_count, 1), size)])


def _is_small_along(
    direction: Float[Array, "n k D"], error: Float[Array, "n D"], displacement: Float[Array, "n k D"]
) -> Bool[Array, "n"]:
    """Whether each error has a smaller component along each of its k directions than the displacement has."""
    overlap = np.abs(np.einsum("nd,nkd->nk", error, direction))
    return (overlap < np.einsum("nkd,nkd->nk", displacement, direction)).all(1)


@lru_cache(maxsize=1)  # the models of all steps share it
def _draw_projection(width: int, dimensions: int) -> Float[Array, "width dimensions"]:
    return np.random.default_rng(0).normal(size=(width, dimensions))


def _build_tree(points: Float[Array, "n k"]) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(points)


class _Matcher:
    """Compares observations with `known` ones, with each float coordinate in units of its range."""

    def __init__(self, known: Num[Array, "S D"]) -> None:
        self._known, self.has_frames, width = known, known.dtype == np.uint8, known.shape[1]
        self._low, high = known.min(0).astype(np.float64), known.max(0).astype(np.float64)
        self._extent, self._magnitude = high - self._low, np.maximum(high, -self._low)
        if self.has_frames:  # a static background adds compression error and nothing else
            self._weight = self._extent
        else:
            is_constant = is_rounding_error(self._low, high, self._extent, self._magnitude)
            self._weight = 1 / np.where(is_constant, np.inf, self._extent)
        dimensions = FRAME_DIMENSIONS if self.has_frames else FLOAT_DIMENSIONS
        self._projection = _draw_projection(width, dimensions) if width > dimensions else None
        self._points = self._project(known)

    @cached_property
    def _tree(self) -> Any:
        return _build_tree(self._points)

    def _project(self, x: Num[Array, "n D"]) -> Float[Array, "n k"]:
        def project_block(rows: slice) -> Array:
            points = (x[rows] - self._low) * self._weight
            return points if self._projection is None else points @ self._projection

        return np.clip(np.nan_to_num(_map_blocks(project_block, *x.shape)), -1e100, 1e100)  # squares stay finite

    def find_neighbors(self, indices: Int[Array, "n"]) -> tuple[Int[Array, "n k"], Float[Array, "n k"]]:
        """For each of the known observations `indices`, the nearest others among them and their distances."""
        points, count = self._points[indices], min(NEIGHBOR_COUNT + 1, len(indices))
        distances, nearest = _build_tree(points).query(points, range(1, count + 1), eps=SEARCH_TOLERANCE)
        order = np.argsort(nearest == np.arange(len(indices))[:, None], axis=1, kind="stable")[:, :-1]
        return indices[np.take_along_axis(nearest, order, 1)], np.take_along_axis(distances, order, 1)

    def find_states(self, x: Num[Array, "n D"]) -> Int[Array, "n"]:
        """The index of the known observation that is the same state as each row, or -1."""
        count = min(NEIGHBOR_COUNT + 1, len(self._known))
        nearest = self._tree.query(self._project(x), range(1, count + 1), eps=SEARCH_TOLERANCE)[1]
        states = np.full(len(x), -1)
        # The projection can misorder frames, whose error is not negligible beside the distances between states.
        for column in range(count if self.has_frames else 1):
            rows = np.flatnonzero(states < 0)
            rows = rows[self.is_precision_loss(x, rows, nearest[rows, column])]
            rows = rows[self.is_separated(x, rows, nearest[rows, column], np.delete(nearest[rows], column, 1))]
            states[rows] = nearest[rows, column]
        return states

    def is_precision_loss(
        self, x: Num[Array, "u D"], rows: Int[Array, "n"], states: Int[Array, "n"]
    ) -> Bool[Array, "n"]:
        """Whether a loss of precision explains the difference between each of `x[rows]` and `known[states]`."""

        def compare_block(block: slice) -> Array:
            first, second = x[rows[block]], self._known[states[block]]
            if self.has_frames:
                return is_compression_error(first, second)

            def compare_values(pair: Array, column: Array) -> Array:
                values = first[pair, column].astype(np.float64), second[pair, column].astype(np.float64)
                return is_rounding_error(*values, self._extent[column], self._magnitude[column])

            # The largest difference of a pair rejects nearly all distinct states, at the cost of one value.
            is_loss = compare_values(np.arange(len(first)), np.abs(first - second).argmax(1))
            pair, column = np.nonzero((first != second) & is_loss[:, None])
            is_loss[pair[~compare_values(pair, column)]] = False
            return is_loss

        return _map_blocks(compare_block, len(rows), x.shape[1])

    def is_separated(
        self, x: Num[Array, "u D"], rows: Int[Array, "n"], states: Int[Array, "n"], neighbors: Int[Array, "n k"]
    ) -> Bool[Array, "n"]:
        """Whether each of `x[rows]` deviates from `known[states]` by little of the displacement to any neighbor."""
        if not neighbors.size:  # compression can be told from a change of state only by comparison with one
            return np.full(len(rows), not self.has_frames)

        def compare_block(block: slice) -> Array:
            origin = self._known[states[block]].astype(np.float32 if self.has_frames else np.float64)
            error, displacement = x[rows[block]] - origin, self._known[neighbors[block]] - origin[:, None]
            if self.has_frames:
                min_changed_count = (displacement != 0).sum(2).min(1)
                is_diffuse = (error != 0).sum(1) * FRAME_EXTENT >= min_changed_count
                # Cubing lets the pixels of an object outweigh the ringing in a compressed neighbor.
                direction = displacement * displacement * displacement
                return is_diffuse & _is_small_along(direction, FRAME_SEPARATION * error, displacement)
            displacement *= self._weight
            return _is_small_along(displacement, SEPARATION * error * self._weight, displacement)

        return _map_blocks(compare_block, len(rows), x.shape[1] * neighbors.shape[1])

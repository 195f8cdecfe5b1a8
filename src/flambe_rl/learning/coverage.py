"""Coverage of each step by the data.

A step's rows are counted in two codes of x: the posterior over the previous step's latents, and the states that the
step's own φ distinguishes. The first includes a new latent before the step's own model has been refitted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.models.base import TransitionModel
from flambe_rl.numerics.arrays import encode_one_hot, iterate_blocks
from flambe_rl.numerics.sparse import Matrix, SparseArray
from flambe_rl.storage.schema import TRANSIENT, stored

T = TypeVar("T")
CodeFunction = Callable[[Num[Array, "n D"]], Float[Matrix, "n k"]]


@stored("Tally", "counts gram")
@dataclass(eq=False)
class CoverageStatistics:
    """Σ ξξᵀ over the data of each action, for a code ξ(x). A sparse code keeps only the diagonal."""

    counts: Float[Array, "k K"]  # Σ |ξ|
    gram: Float[Array, "k k K"] | None
    _cache: dict[int, tuple[Any, Any]] = field(default_factory=dict, repr=False, metadata=TRANSIENT)

    def get_cached(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, cached under the identity of `key` until `add_rows` is called."""
        if id(key) not in self._cache:
            self._cache[id(key)] = compute(), key
        return self._cache[id(key)][0]

    @property
    def levels(self) -> Float[Array, "k"]:
        return self.get_cached(compute_levels, lambda: compute_levels(self.counts))

    @classmethod
    def from_codes(cls, codes: Float[Matrix, "n k"], action: Int[Array, "n"], num_actions: int) -> CoverageStatistics:
        code_size = codes.shape[1]
        gram = None if isinstance(codes, SparseArray) else np.zeros((code_size, code_size, num_actions))
        statistics = cls(np.zeros((code_size, num_actions)), gram)
        statistics.add_rows(codes, action)
        return statistics

    def add_rows(self, codes: Float[Matrix, "n k"], action: Int[Array, "n"]) -> None:
        """Replaces the arrays rather than updating them, since checkpoints identify unchanged arrays by identity."""
        self._cache.clear()
        num_actions = self.counts.shape[1]
        if isinstance(codes, SparseArray):
            rows, columns, values = codes.list_entries()
            new_counts = np.bincount(columns * num_actions + action[rows], np.abs(values), self.counts.size)
            self.counts = self.counts + new_counts.reshape(self.counts.shape)
            return
        for block in iterate_blocks(len(action), self.counts.size):
            block_codes = codes[block]
            one_hot_action = encode_one_hot(action[block], num_actions)
            self.counts = self.counts + abs(block_codes).T @ one_hot_action
            if self.gram is not None:
                codes_by_action = (block_codes[:, :, None] * one_hot_action[:, None]).reshape(
                    len(one_hot_action), self.counts.size
                )
                self.gram = self.gram + (block_codes.T @ codes_by_action).reshape(self.gram.shape)


def list_shared_codes(model: TransitionModel, x: Num[Array, "n D"]) -> list[CodeFunction]:
    """The codes of a model of all steps: its states, and if it has only one, the latents that lead to x."""
    return [model.states] if model.states(x[:1]).shape[1] > 1 else [model.states, model.compute_posterior]


def compute_levels(counts: Float[Array, "k K"]) -> Float[Array, "k"]:
    """Each state's rows for each action, as a harmonic mean, which the least frequent action dominates."""
    return 1 / (1 / (counts + 1)).mean(1) - 1

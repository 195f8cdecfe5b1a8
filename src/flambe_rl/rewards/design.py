"""Transitions as the rows of a regression of the reward on `RewardTerm`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.numerics.arrays import iterate_blocks, label_groups
from flambe_rl.numerics.sparse import Matrix, SparseArray
from flambe_rl.rewards.bases import Basis, ConstantBasis, Steps
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.terms import STEP_STRIDE, RewardTerm, Role

DesignMatrix = Any  # a SciPy CSR array if the basis is a partition, else a NumPy array


class Features(NamedTuple):
    """The features in one basis of each row's x, of its x' as the next step's x, and of its x' as an outcome."""

    source: DesignMatrix
    next_source: DesignMatrix
    outcome: DesignMatrix


@dataclass(frozen=True, eq=False)
class RegressionRows:
    """Each row is one transition, or has the mean features of several."""

    step: Int[Array, "n"]
    action: Int[Array, "n"]
    terminated: Bool[Array, "n"]
    fold: Int[Array, "n"]
    features: dict[Basis, Features]
    action_count: int

    @classmethod
    def encode_transitions(
        cls, data: Batch, fold: Int[Array, "n"], bases: Sequence[Basis], steps: Steps, sources_only: bool = False
    ) -> RegressionRows:
        """Return one row for each transition. With `sources_only`, the rows serve only terms of (x, a)."""
        step = data.step.astype(np.int64)
        ones = sparse.csr_array((np.ones(len(data)), np.zeros(len(data), np.int32), np.arange(len(data) + 1)))
        features: dict[Basis, Features] = {ConstantBasis(): Features(ones, ones, ones)}
        for basis in bases:
            if sources_only:
                features[basis] = Features(_encode_rows(basis, False, steps, data, data.source_index, step), None, None)
                continue
            index = np.concatenate([data.source_index, data.target_index])
            both = _encode_rows(basis, False, steps, data, index, np.concatenate([step, step + 1]))
            source, outcome = both[: len(data)], both[len(data) :]
            features[basis] = Features(source, outcome, outcome)
            if basis.is_partition:
                features[basis] = Features(
                    source, outcome, _encode_rows(basis, True, steps, data, data.target_index, step)
                )
        return cls(step, data.action, data.terminated, fold, features, data.num_actions)

    def compute_confidence(self, basis: Basis, error_probability: float) -> Float[Array, "n"]:
        """Return a weight for each row, of mean 1, that is small where `basis` may have decoded x or x' wrongly.

        A weight is halved at `error_probability`, or at the median for the state if that is larger.
        """
        weight, (source, _, outcome) = np.ones(len(self.step)), self.features[basis]
        for posterior in (source, outcome):
            is_likeliest = posterior > 0.5
            probability = np.maximum(1 - (posterior * is_likeliest).sum(1), 0)
            if probability.max() > 0:
                state = is_likeliest @ np.arange(1, posterior.shape[1] + 1)  # 0 where no state is likely
                group = label_groups(self.step * basis.depends_on_step, state)
                count = np.bincount(group)
                median = probability[np.lexsort((probability, group))][count.cumsum() - count // 2 - 1]
                median = np.where(state > 0, median[group], np.median(probability))
                weight /= 1 + probability / np.maximum(median, error_probability)
        return weight / weight.mean()

    def merge_duplicates(self, weight: Float[Array, "n"]) -> tuple[RegressionRows, Int[Array, "n"]]:
        """Return the weighted mean of each group of nearly equal rows, and the group of each row."""
        rng, labels = np.random.default_rng(0), (self.step, self.action, self.terminated, self.fold)
        hashes = sum(column * rng.integers(2**62, dtype=np.int64) for column in labels)
        for matrices in self.features.values():
            for matrix in matrices:
                levels = np.rint(matrix.data * CONFIG.posterior_levels).astype(np.int64)
                rounded = sparse.csr_array((levels, matrix.indices, matrix.indptr), matrix.shape)
                hashes += rounded @ rng.integers(2**62, size=matrix.shape[1])
        _, member, group = np.unique(hashes, return_index=True, return_inverse=True)
        share = weight / np.bincount(group, weight)[group]
        mean = sparse.csc_array((share, group, np.arange(len(group) + 1))).tocsr()
        features = {basis: Features(*(mean @ m for m in matrices)) for basis, matrices in self.features.items()}
        step, action, terminated, fold = (column[member] for column in labels)
        return RegressionRows(step, action, terminated, fold, features, self.action_count), group

    def create_term(
        self, role: Role, basis: Basis, by_action: bool = False, terminal_only: bool = False, per_step: bool = False
    ) -> RewardTerm:
        """Return a term with a weight of 0 for every feature, or for every (step, feature) in these rows."""
        matrix = self._get_features(role, basis)
        keys = np.unique(_compute_step_keys(matrix, self.step)) if per_step or basis.depends_on_step else None
        weights = np.zeros((matrix.shape[1] if keys is None else len(keys), self.action_count if by_action else 1))
        return RewardTerm(role, basis, weights, terminal_only, step_keys=keys)

    def build_design(self, term: RewardTerm) -> DesignMatrix:
        """Return the matrix whose product with `term.weights.ravel()` is the term's value in each row."""
        factor = (self.terminated | (not term.terminal_only)).astype(float)
        if term.step_scale is not None:
            factor *= term.step_scale.take(self.step, mode="clip")
        design = self._select_columns(term, self._get_features(term.role, term.basis), self.step, factor)
        if term.role != "potential":
            return design
        factor *= ~(self.terminated & term.is_zero_after_termination)
        return self._select_columns(term, self.features[term.basis].next_source, self.step + 1, factor) - design

    def predict_rewards(self, terms: Sequence[RewardTerm]) -> Float[Array, "n"]:
        rewards = np.zeros(len(self.step))
        for term in terms:
            if term.basis.is_partition or term.weights.shape[1] == 1:
                rewards += self.build_design(term) @ term.weights.ravel()
            else:
                rewards += (self.features[term.basis].source @ term.weights)[np.arange(len(rewards)), self.action]
        return rewards

    def _get_features(self, role: Role, basis: Basis) -> DesignMatrix:
        return self.features[basis].outcome if role == "outcome" else self.features[basis].source

    def _select_columns(
        self, term: RewardTerm, matrix: DesignMatrix, step: Int[Array, "n"], factor: Float[Array, "n"]
    ) -> DesignMatrix:
        if not term.basis.is_partition:
            return matrix * factor[:, None]
        row = np.repeat(np.arange(len(step)), np.diff(matrix.indptr))
        values, column = matrix.data * factor[row], matrix.indices.astype(np.int64)
        if term.step_keys is not None:
            keys = _compute_step_keys(matrix, step)
            column = np.minimum(term.step_keys.searchsorted(keys), len(term.step_keys) - 1)
            values *= term.step_keys[column] == keys
        if term.weights.shape[1] > 1:
            column = column * self.action_count + self.action[row]
        design = sparse.csr_array(
            (values, column.astype(np.int32), matrix.indptr.astype(np.int32)), (len(step), term.weights.size)
        )
        design.eliminate_zeros()
        return design


def predict_transitions(terms: Sequence[RewardTerm], data: Batch, steps: Steps) -> Float[Array, "n"]:
    """Return the sum of `terms` for each transition, without holding the features of all transitions at once."""
    bases = list(dict.fromkeys(term.basis for term in terms if term.basis != ConstantBasis()))
    feature_count = max((len(term.weights) for term in terms if not term.basis.is_partition), default=1)
    sources_only = all(term.role == "source" for term in terms)
    blocks = (data[block] for block in iterate_blocks(len(data), feature_count))
    encoded = (RegressionRows.encode_transitions(block, block.step, bases, steps, sources_only) for block in blocks)
    return np.concatenate([rows.predict_rewards(terms) for rows in encoded])


def _compute_step_keys(matrix: DesignMatrix, step: Int[Array, "n"]) -> Int[Array, "entries"]:
    return np.repeat(step * STEP_STRIDE, np.diff(matrix.indptr)) + matrix.indices


def _encode_rows(
    basis: Basis, as_outcomes: bool, steps: Steps, data: Batch, index: Int[Array, "n"], step: Int[Array, "n"]
) -> DesignMatrix:
    """Return the features of `data.observations[index]`, computed once for each distinct observation and step."""
    encode: Callable[[Steps, int, Num[Array, "u D"]], Matrix] = (
        basis.encode_outcomes if as_outcomes else basis.encode_sources
    )
    keys, inverse = np.unique(step * (STEP_STRIDE * basis.depends_on_step) + index, return_inverse=True)
    step, index = np.divmod(keys, STEP_STRIDE)
    starts = np.flatnonzero(np.diff(step, prepend=-1))
    blocks = (
        encode(steps, block_step, data.observations[step_index[block]])
        for block_step, step_index in zip(step[starts].tolist(), np.split(index, starts[1:]), strict=True)
        for block in iterate_blocks(len(step_index), data.observations.shape[1])
    )
    if not basis.is_partition:
        return np.concatenate(list(blocks))[inverse]
    entries, row_count, width = [], 0, 0
    for block in map(SparseArray.from_array, blocks):
        row, column, value = block.list_entries()
        is_kept = np.abs(value) > CONFIG.min_posterior
        entries.append((row[is_kept] + row_count, column[is_kept], value[is_kept]))
        row_count, width = row_count + block.shape[0], max(width, block.size)
    row, column, value = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((value.astype(float), (row, column)), (row_count, width))[inverse]

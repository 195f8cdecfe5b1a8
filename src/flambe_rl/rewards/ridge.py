"""Cross-validated ridge regression of the reward on a set of terms, and the score on which all estimators compete."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.data.splits import FOLD_COUNT
from flambe_rl.rewards.bases import ConstantBasis
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.design import DesignMatrix, RegressionRows
from flambe_rl.rewards.terms import RewardTerm

LAST_FOLD = FOLD_COUNT - 1  # the only fold that scores an estimator which is too costly to fit once for each


def compute_z_score(errors: Float[Array, "n"], other_errors: Float[Array, "n"]) -> float:
    """Return the lead of the squared `errors` in Gaussian log-likelihood, in standard errors (Vuong's test).

    Each estimator gets the variance that suits it, so one that predicts a few rare rewards exactly leads clearly.
    Rows in which either error is NaN are left out.
    """
    if not (is_valid := ~np.isnan(errors + other_errors)).all():
        errors, other_errors = errors[is_valid], other_errors[is_valid]
    if not len(errors):
        return 0.0
    variance, other_variance = errors.mean() + CONFIG.exact_error, other_errors.mean() + CONFIG.exact_error
    standard_error = (errors / variance - other_errors / other_variance).std() * np.sqrt(len(errors)) / 2
    return float(len(errors) / 2 * np.log(other_variance / variance) / max(standard_error, 1))


def is_step_gain(errors: Float[Array, "n"], shared_errors: Float[Array, "n"]) -> bool:
    """Whether an estimator that reads the step, with the squared `errors`, beats one that all steps share."""
    return (
        compute_z_score(errors, shared_errors) > CONFIG.min_z_score
        and np.nanmean(shared_errors - errors) > CONFIG.min_step_gain
    )


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A sum of terms that is fitted once without each fold, and once to all rows."""

    weights: dict[RewardTerm, Float[Array, "p F+1"]]
    penalties: Float[Array, "terms"]
    weight_count: int  # of those that the data determine
    errors: Float[Array, "t"]  # the weighted squared error of each transition when it is held out
    is_exact: bool  # whether it reproduces every reward

    def improves_on(self, other: RidgeFit) -> bool:
        """Whether it is exact, clearly beats `other`, or ties with fewer weights and no new step term."""
        if self.is_exact:
            return True
        if self.depends_on_step and not other.depends_on_step:
            return is_step_gain(self.errors, other.errors)
        threshold = -CONFIG.min_z_score if self.weight_count < other.weight_count else CONFIG.min_z_score
        return compute_z_score(self.errors, other.errors) > threshold

    @property
    def depends_on_step(self) -> bool:
        return any(term.depends_on_step for term in self.weights)

    def get_terms(self, fold: int = FOLD_COUNT) -> list[RewardTerm]:
        """Return the terms as fitted without `fold`; by default, as fitted to all rows."""
        return [replace(term, weights=w[:, fold].reshape(term.weights.shape)) for term, w in self.weights.items()]


@dataclass(frozen=True, eq=False)
class Targets:
    """The standardized reward and the weight of each transition, and the index of its regression row."""

    rows: RegressionRows
    row_index: Int[Array, "t"]
    reward: Float[Array, "t"]
    weight: Float[Array, "t"]

    @cached_property
    def row_weight(self) -> Float[Array, "n"]:
        return np.bincount(self.row_index, self.weight)

    @cached_property
    def row_mean(self) -> Float[Array, "n"]:
        return np.bincount(self.row_index, self.weight * self.reward) / self.row_weight

    @cached_property
    def fold_squares(self) -> Float[Array, "F"]:
        return np.bincount(self.rows.fold[self.row_index], self.weight * self.reward**2, FOLD_COUNT)


class NormalEquations:
    """The moments of `terms` in each fold, from which any subset of the terms is fitted."""

    def __init__(self, targets: Targets, terms: Sequence[RewardTerm]) -> None:
        self._targets, root = targets, np.sqrt(targets.row_weight)
        ends = np.cumsum([term.weights.size for term in terms])
        self._columns = {term: np.arange(end - term.weights.size, end) for term, end in zip(terms, ends, strict=True)}
        self._is_sparse = all(term.basis.is_partition for term in terms)
        designs = map(targets.rows.build_design, terms)
        if self._is_sparse:
            design = sparse.hstack(list(designs), format="csr")
            design.data *= np.repeat(root, np.diff(design.indptr))
        else:
            design = np.hstack([design.toarray() if sparse.issparse(design) else design for design in designs])
            design *= root[:, None]
        self._fold_rows = [np.flatnonzero(targets.rows.fold == fold) for fold in range(FOLD_COUNT)]
        self._blocks = [design[index] for index in self._fold_rows]
        del design
        self._grams = [(block.T @ block).T for block in self._blocks]
        folds = zip(self._blocks, self._fold_rows, strict=True)
        self._moments = np.array([block.T @ (root * targets.row_mean)[index] for block, index in folds])
        self._is_used = np.sum([gram.diagonal() for gram in self._grams], 0) > 0

    def fit_term(self, new_term: RewardTerm, parent: RidgeFit | None) -> RidgeFit:
        """Fit `new_term` together with the terms of `parent`, with the penalty for it that scores best.

        Where several solutions fit equally well, the terms of `parent` keep their weights.
        """
        if parent and not self._is_used[self._columns[new_term]].any():
            return parent
        initial = (parent.weights if parent else {}) | {new_term: np.zeros((new_term.weights.size, FOLD_COUNT + 1))}
        terms, weights, count = list(initial), np.concatenate(list(initial.values())), len(self._targets.reward)
        sizes, columns = [term.weights.size for term in terms], np.concatenate([self._columns[term] for term in terms])
        is_used, frozen_terms = self._is_used[columns], _find_frozen_terms(terms)
        columns, start, term_index = columns[is_used], weights[is_used].T, np.repeat(range(len(terms)), sizes)[is_used]
        is_free = np.array([term not in frozen_terms for term in terms])[term_index]
        system = _FoldSystem(self._select_grams(columns), self._moments[:, columns], self._targets, is_free)

        penalties = np.zeros(len(terms))
        solutions = system.solve_folds(start, penalties[term_index])
        error = system.compute_error(solutions[:-1])
        is_exact = system.compute_error([solutions[-1]] * FOLD_COUNT) <= CONFIG.exact_error * count
        # With few transitions for each weight, only a table like that of the dynamics is taken at face value.
        is_exact &= 2 * len(columns) <= count or all(map(_is_plain_table, terms))
        if is_exact:
            solutions[-1] = system.solve_fold(FOLD_COUNT, solutions[-1], penalties[term_index], CONFIG.rounding_error)
        elif not _is_intercept(new_term):
            # A penalty is the ratio of the noise's variance to the weights', so it falls as the noise is explained.
            noise_ratio = min(max(error, 0) / (parent.errors.sum() + CONFIG.exact_error), 1) if parent else 1
            for penalty in CONFIG.table_penalties if self._is_sparse else CONFIG.smooth_penalties:
                next_penalties = np.append(parent.penalties * noise_ratio if parent else [], penalty)
                next_solutions = system.solve_folds(start[:-1], next_penalties[term_index])
                if (next_error := system.compute_error(next_solutions)) >= error:
                    break
                penalties, solutions[:-1], error = next_penalties, next_solutions, next_error
            if penalties.any():
                solutions[-1] = system.solve_fold(FOLD_COUNT, start[-1], penalties[term_index])
        weights[is_used] = np.transpose(solutions)
        weights_by_term = dict(zip(terms, np.split(weights, np.cumsum(sizes)[:-1]), strict=True))
        return RidgeFit(
            weights_by_term, penalties, len(columns), self._compute_errors(columns, solutions[:-1]), is_exact
        )

    def _select_grams(self, columns: Int[Array, "p"]) -> list[DesignMatrix]:
        grams = [gram[columns][:, columns] for gram in self._grams]
        return (
            [gram.toarray() for gram in grams] if self._is_sparse and len(columns) <= CONFIG.max_direct_size else grams
        )

    def _compute_errors(self, columns: Int[Array, "p"], solutions: list[Array]) -> Float[Array, "t"]:
        targets, weights = self._targets, np.zeros(len(self._is_used))
        prediction = np.zeros(len(targets.row_weight))
        for index, block, solution in zip(self._fold_rows, self._blocks, solutions, strict=True):
            weights[columns] = solution
            prediction[index] = block @ weights
        return targets.weight * (targets.reward - (prediction / np.sqrt(targets.row_weight))[targets.row_index]) ** 2


def _is_intercept(term: RewardTerm) -> bool:
    return term.basis == ConstantBasis() and term.weights.size == 1


def _find_frozen_terms(terms: list[RewardTerm]) -> list[RewardTerm]:
    """Return the `terms` that keep their weights when the last one is added, since a joint fit could make them huge.

    They would cancel on the data, but not on the outcomes of a learned model. Any potential cancels against a term
    in x' and one in x; and where x' is a smooth function of x, so do any two smooth terms.
    """
    varying = [term for term in terms if term.basis != ConstantBasis() and not term.terminal_only]
    if terms[-1] in varying and not terms[-1].basis.is_partition:
        return [term for term in varying if term.role != terms[-1].role]
    return [term for term in varying if term.role == "potential"] if len({term.role for term in varying}) == 3 else []


def _is_plain_table(term: RewardTerm) -> bool:
    return term.basis.is_partition and term.depends_on_step == term.basis.depends_on_step


def _sum_other_folds(parts: Any) -> list[Any]:
    """Return the sum of `parts` without each one, and then that of all."""
    total = sum(parts[1:], parts[0])
    return [*(total - part for part in parts), total]


class _FoldSystem:
    """The normal equations of one sum of terms. Fold `FOLD_COUNT` holds out no rows."""

    def __init__(
        self, grams: list[DesignMatrix], moments: Float[Array, "F p"], targets: Targets, is_free: Array
    ) -> None:
        self._held_out = grams, moments, targets.fold_squares
        self._grams, self._moments, self._squares = map(_sum_other_folds, (grams, moments, targets.fold_squares))
        self._count, self._is_free = len(targets.reward), is_free

    def compute_error(self, solutions: Sequence[Array]) -> float:
        """Return the sum of the squared errors of each solution in its own fold."""
        folds = zip(solutions, *self._held_out, strict=True)
        return float(sum(squares + w @ (gram @ w - 2 * moment) for w, gram, moment, squares in folds))

    def solve_folds(self, starts: Float[Array, "f p"], penalty: Float[Array, "p"]) -> list[Array]:
        return [self.solve_fold(fold, start, penalty) for fold, start in enumerate(starts)]

    def solve_fold(
        self, fold: int, start: Float[Array, "p"], penalty: Float[Array, "p"], tolerance: float | None = None
    ) -> Float[Array, "p"]:
        """Minimize the squared error without `fold`, plus `penalty` times the squared weights, from `start` on.

        A sparse system is solved by Jacobi-preconditioned conjugate gradients; by default as precisely as its
        noise warrants, a stopping rule that SciPy's solver does not have.
        """
        gram, diagonal = self._grams[fold], penalty + CONFIG.proximal_penalty
        residual = self._moments[fold] - gram @ start - penalty * start
        if not sparse.issparse(gram):
            free, solution = self._is_free, start.copy()
            solution[free] += np.linalg.solve(gram[free][:, free] + np.diag(diagonal[free]), residual[free])
            return solution
        error = self._squares[fold] - start @ (self._moments[fold] + residual)
        preconditioner = self._is_free / (np.maximum(gram.diagonal(), 0) + diagonal)
        solution, direction, previous_norm = start, np.zeros(len(start)), 1.0
        for _ in range(CONFIG.max_iterations):
            norm = residual @ (preconditioner * residual)
            noise_level = CONFIG.tolerance * max(error / self._count, CONFIG.exact_error)
            if norm <= (noise_level if tolerance is None else tolerance * self._count):
                break
            direction = preconditioner * residual + norm / previous_norm * direction
            image = gram @ direction + diagonal * direction
            step_size = norm / (direction @ image)
            solution, residual = solution + step_size * direction, residual - step_size * image
            error, previous_norm = error - step_size * norm, norm
        return solution

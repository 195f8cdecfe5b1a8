"""The sums of terms that compete within a list of bases, from the simplest on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from flambe_rl.rewards.bases import Basis, ConstantBasis
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.ridge import LAST_FOLD, NormalEquations, RidgeFit, Targets, compute_z_score, is_step_gain
from flambe_rl.rewards.terms import RewardTerm, Role


def select_linear_fit(targets: Targets, bases: Sequence[Basis], step_terms: bool = True) -> RidgeFit:
    """Return the first sum of terms that is exact, or else the simplest of those with the best held-out score.

    With `step_terms`, the best sum that all steps share also competes with its extensions by a term in the step.
    """
    create_term = targets.rows.create_term
    constant = _extend_fit(targets, None, create_term("source", ConstantBasis()))
    intercepts = best = _extend_fit(targets, constant, create_term("outcome", ConstantBasis(), terminal_only=True))

    def generate_fits() -> Iterator[RidgeFit]:
        shared_bases = [basis for basis in bases if not basis.depends_on_step]
        for basis in shared_bases:
            yield from _fit_structures(targets, basis, intercepts)
        if step_terms and targets.rows.step.any():
            yield from _fit_step_extensions(targets, shared_bases, best)
        for basis in bases:
            if basis.depends_on_step:
                yield from _fit_structures(targets, basis, intercepts)

    fits = generate_fits()
    while not best.is_exact and (fit := next(fits, None)):
        best = fit if fit.improves_on(best) else best
    return best


def _fit_structures(targets: Targets, basis: Basis, intercepts: RidgeFit) -> Iterator[RidgeFit]:
    """Fit the reward as a function of x', of (x, a), and as both of these plus a potential, which comes first."""
    create_term = targets.rows.create_term
    action = create_term("source", ConstantBasis(), by_action=True)
    state, outcome, potential = (
        create_term("source", basis),
        create_term("outcome", basis),
        create_term("potential", basis),
    )
    terminal_outcome = replace(outcome, terminal_only=True)
    tables = [create_term("source", basis, by_action=True, terminal_only=flag) for flag in (False, True)]
    tables = tables if basis.is_partition else []
    terms = [*intercepts.weights, action, state, outcome, potential, terminal_outcome, *tables]
    equations = NormalEquations(targets, terms)

    def fit_in_sequence(fit: RidgeFit, *added_terms: RewardTerm) -> Iterator[RidgeFit]:
        for term in added_terms:
            fit = equations.fit_term(term, fit)
            yield fit

    by_action = equations.fit_term(action, intercepts)
    yield by_action
    by_termination = equations.fit_term(terminal_outcome, intercepts)
    yield by_termination
    yield from fit_in_sequence(by_termination, outcome, action)
    yield from fit_in_sequence(by_termination, *tables[1:])
    shaped_fits = fit_in_sequence(intercepts, potential, terminal_outcome, action, outcome, state, *tables)
    yield from (next(shaped_fits) for _ in range(4))
    yield from fit_in_sequence(by_action, state, *tables[:1])
    yield from shaped_fits


def _extend_fit(targets: Targets, parent: RidgeFit | None, term: RewardTerm) -> RidgeFit:
    return NormalEquations(targets, [*(parent.weights if parent else ()), term]).fit_term(term, parent)


def _fit_step_extensions(targets: Targets, bases: Sequence[Basis], parent: RidgeFit) -> Iterator[RidgeFit]:
    """Extend `parent` by terms in the step. Each kind is first fitted to the residuals alone, which costs far less."""
    rows, roles = targets.rows, list[Role](["outcome", "source"])
    residuals = replace(targets, reward=targets.reward - rows.predict_rewards(parent.get_terms())[targets.row_index])
    errors = residuals.weight * residuals.reward**2
    signatures = {(term.role, term.basis, term.weights.shape) for term in parent.weights if not term.terminal_only}
    for basis, role in itertools.product(bases, roles):
        shared = rows.create_term(role, basis, by_action=role == "source" and basis.is_partition)
        if any(is_step_gain(fit.errors, errors) for fit in _fit_step_variants(residuals, shared, None)):
            has_shared = (role, basis, shared.weights.shape) in signatures
            yield from _fit_step_variants(
                targets, shared, parent if has_shared else _extend_fit(targets, parent, shared)
            )


def _fit_step_variants(targets: Targets, shared: RewardTerm, parent: RidgeFit | None) -> Iterator[RidgeFit]:
    """Add `shared` to `parent` with a linear trend, then with a factor for each step, then as a table for each step."""
    rows, step_scale = targets.rows, np.linspace(-1, 1, targets.rows.step.max() + 1)
    fit = _extend_fit(targets, parent, replace(shared, step_scale=step_scale))
    yield fit
    train_weight, is_scored = targets.row_weight * (rows.fold != LAST_FOLD), rows.fold[targets.row_index] == LAST_FOLD
    for _ in range(CONFIG.max_scale_updates):
        terms = fit.get_terms(LAST_FOLD)
        unscaled = rows.predict_rewards([replace(terms[-1], step_scale=None)])
        residual = targets.row_mean - rows.predict_rewards(terms)
        moment, mass = (np.bincount(rows.step, train_weight * unscaled * column) for column in (residual, unscaled))
        if not mass.any():
            break
        step_scale = step_scale + moment / (mass + CONFIG.scale_penalty * mass.mean())
        step_scale /= np.abs(step_scale).max()
        previous, fit = fit, _extend_fit(targets, parent, replace(shared, step_scale=step_scale))
        weight_count = fit.weight_count + int(np.count_nonzero(mass))
        fit = replace(fit, errors=np.where(is_scored, fit.errors, np.nan), weight_count=weight_count)
        if not fit.is_exact and compute_z_score(fit.errors, previous.errors) <= CONFIG.min_z_score:
            break
        yield fit
    if shared.basis.is_partition:
        table = rows.create_term(shared.role, shared.basis, by_action=shared.weights.shape[1] > 1, per_step=True)
        yield _extend_fit(targets, parent, table)

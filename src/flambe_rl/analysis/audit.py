"""Estimates a model's errors in the env itself, where the true dynamics are unknown.

At each step, new policies reach the model's latents and then act uniformly. Half of their episodes are used to fit a
reference model. Its disagreement with the model defines a test function, and the other half measures the model's
backup error on that function. That estimates a lower bound on criterion (1)'s TV error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Any, cast

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.learning.selection import HeldOutSelector
from flambe_rl.model import Model
from flambe_rl.models.base import Context, Dynamics, Outcomes, compute_features
from flambe_rl.models.factored import Factored
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.survey import Survey
from flambe_rl.models.tabular import Tabular
from flambe_rl.numerics.arrays import encode_one_hot, iterate_blocks, normalize_rows
from flambe_rl.numerics.sparse import Matrix, SparseArray, flatten_distinct, multiply_matrix, to_dense, to_matrix
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.planning.planner import Mixture, MixtureMember, solve_reachability
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike, open_simulator
from flambe_rl.simulation.rollout import ActionChoice, BehaviorPolicy, collect_rollouts
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.validation import validate_integer, validate_positive


@dataclass(frozen=True)
class AuditConfig:
    """The tuning constants of `audit`. The counts bound its cost."""

    max_group_count: int = 16  # latents are partitioned into at most this many targets
    target_count: int = 4  # of those are visited at each step
    min_reach: float = 0.02  # a target with a lower predicted probability would get too few episodes
    stationary_step_count: int = 10  # steps that are audited if the model is stationary


AUDIT_CONFIG = AuditConfig()
JOINT_CONFIDENCE = 0.95  # for all intervals at once
REFERENCE_CLASSES = (Tabular(), Factored(), Gaussian())
_AUDIT_STREAM = 2**32 - 2  # replaces the round index in seeds, so that no episode repeats one of exploration


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class StepAudit:
    step: int
    predicted_reach: float  # of the target on which the model and the env differ most
    achieved_reach: Estimate
    backup_error: Estimate  # under the policy that looked worst, followed by a uniform action
    untried: Estimate  # the fraction of those actions for which the model has no data
    flagged: bool  # whether an interval lies wholly beyond the tolerance


@dataclass(frozen=True)
class Audit:
    """The result of `audit`: one record for each audited step, and the episodes and env steps spent."""

    steps: list[StepAudit]
    tolerance: float
    episodes: int
    env_steps: int

    @property
    def flagged(self) -> bool:
        return any(step.flagged for step in self.steps)

    @property
    def verdict(self) -> str:
        if flagged_steps := [step.step for step in self.steps if step.flagged]:
            return (
                f"The model is off by more than {self.tolerance:g} at {len(flagged_steps)} of {len(self.steps)} "
                f"audited steps, first at step {flagged_steps[0]}. "
                "It is under-trained, or its function classes do not fit the env."
            )
        return (
            f"No error above {self.tolerance:g} was found. That is an estimate from a few policies, not a proof: "
            "errors may lie where these did not go, or be too rare for this many episodes."
        )


def audit(
    model: Model,
    env: EnvLike,
    *,
    episodes: int = 600,
    tolerance: float = 0.03,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
) -> Audit:
    """Test `model` against `env`, spending `episodes` on each audited step. The model does not change.

    A step is flagged if its error exceeds `tolerance` with confidence. At most `num_envs` env instances exist at
    once. Raises ValueError if the env's spaces differ from the model's in more than key order or dtype.
    """
    episodes, seed, budget = validate_integer("episodes", episodes, 40), validate_integer("seed", seed, 0), Budget()
    steps = list(range(model.horizon))
    if model.summary.stationary:
        steps = np.unique(
            np.geomspace(1, model.horizon, AUDIT_CONFIG.stationary_step_count).round().astype(int) - 1
        ).tolist()
    z_score = NormalDist().inv_cdf(1 - (1 - JOINT_CONFIDENCE) / (2 * len(steps) * (AUDIT_CONFIG.target_count + 2)))
    with open_simulator(env, env_args, num_envs) as simulator, threadpool_limits(1, "blas"):
        simulator.resolve_horizon(model.horizon)
        try:
            model.codec.validate_compatible(simulator.codec)
        except ValueError as error:
            raise ValueError(f"the model is for other spaces than those of env: {error}") from None
        results = [
            _audit_step(model, simulator, h, episodes, validate_positive("tolerance", tolerance), z_score, budget, seed)
            for h in steps
        ]
    return Audit(results, tolerance, budget.episodes, budget.steps)


def _estimate_mean(values: Float[Array, "n"], z_score: float) -> Estimate:
    """A normal interval for values in [-1, 1], widened so that it does not vanish when all of them agree."""
    if not len(values):
        return Estimate(0, -1, 1)
    mean, n = float(values.mean()), len(values)
    margin = z_score * float(np.sqrt(values.var() / n + (z_score / (2 * n)) ** 2))
    return Estimate(mean, mean - margin, mean + margin)


def _compute_posterior(dynamics: Dynamics, x: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Matrix, "n d"]:
    """Functions of the outcome with values in [0, 1], whose sum is at most 1."""
    emissions = dynamics.emissions(x, terminated)
    if isinstance(emissions, SparseArray):
        return replace(emissions, values=np.abs(emissions.values)).normalize_rows()
    return normalize_rows(np.abs(emissions))


def _plan_targets(
    model: Model, h: int, rng: np.random.Generator
) -> tuple[Mixture, list[float], Callable[[Array], Array]]:
    """Policies that steer x_h to groups of latents, their predicted reach, and each x's membership in each group."""
    if h == 0:
        return Mixture(), [1.0], lambda x: np.ones((len(x), 1))
    previous_dynamics = model.mdp.get_dynamics(h - 1)
    groups = encode_one_hot(
        rng.permutation(previous_dynamics.rank) % AUDIT_CONFIG.max_group_count,
        min(previous_dynamics.rank, AUDIT_CONFIG.max_group_count),
    )

    def compute_memberships(x: Num[Array, "n D"]) -> Float[Array, "n C"]:
        return _compute_posterior(previous_dynamics, x, np.zeros(len(x), bool)) @ groups

    w = previous_dynamics.outcomes.mu @ (
        compute_memberships(previous_dynamics.outcomes.x) * ~previous_dynamics.outcomes.terminated[:, None]
    )
    members, values = list[MixtureMember](), np.zeros(0)
    # A backward pass is linear in its columns, so groups are planned for only until enough are reachable.
    while len(members) < w.shape[1] and (values >= AUDIT_CONFIG.min_reach).sum() < AUDIT_CONFIG.target_count:
        block = w[:, len(members) : len(members) + AUDIT_CONFIG.target_count]
        policies = solve_reachability(model.mdp, h - 1, partial(multiply_matrix, other=block), block.shape[1])
        members += [MixtureMember(policies, column) for column in range(block.shape[1])]
        values = np.append(values, policies.value)
    chosen = np.flatnonzero(values >= min(AUDIT_CONFIG.min_reach, values.max()))[: AUDIT_CONFIG.target_count].tolist()
    return (
        Mixture(tuple(members[i] for i in chosen)),
        values[chosen].tolist(),
        lambda x: compute_memberships(x)[:, chosen],
    )


def _build_misfit(dynamics: Dynamics, reference: Dynamics) -> Callable[[Batch], Float[Array, "n"]]:
    """g(x') - Ê g(x') by transition, where g in [0, 1] picks the reference's latents that the model underestimates."""

    def build_expectation(source: Dynamics) -> Callable[[Batch], Float[Array, "n d"]]:
        outcomes: Outcomes = source.outcomes
        w = to_matrix(outcomes.mu) @ to_matrix(_compute_posterior(reference, outcomes.x, outcomes.terminated))

        def compute_expectation(batch: Batch) -> Float[Array, "n d"]:
            phi, row_indices = flatten_distinct(compute_features(source, batch.x, batch.action))
            result = phi @ w
            return (result if isinstance(result, np.ndarray) else result.toarray())[row_indices]

        return compute_expectation

    predict_model, predict_reference = build_expectation(dynamics), build_expectation(reference)

    def compute_block(batch: Batch) -> Float[Array, "n"]:
        predicted, is_tried = (
            predict_model(batch),
            reference.untried(batch.x)[np.arange(len(batch)), batch.action, None] < 0.5,
        )
        is_underestimated = is_tried & (predict_reference(batch) > predicted)
        return (
            is_underestimated * (to_dense(_compute_posterior(reference, batch.x_next, batch.terminated)) - predicted)
        ).sum(1)

    return lambda batch: np.concatenate(
        [compute_block(batch[block]) for block in iterate_blocks(len(batch), reference.rank)]
    )


@dataclass(frozen=True)
class _RecodingBehavior:
    """Converts the env's rows to those of the model before `policy` sees them."""

    policy: BehaviorPolicy
    recode_rows: Callable[[Array], Array]

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        return self.policy.select_actions(self.recode_rows(x), step, member, rng)


def _audit_step(
    model: Model,
    simulator: Simulator,
    h: int,
    episodes: int,
    tolerance: float,
    z_score: float,
    budget: Budget,
    seed: int,
) -> StepAudit:
    rng, dynamics = np.random.default_rng([seed, _AUDIT_STREAM, h]), model.mdp.get_dynamics(h)
    mixture, predicted, compute_memberships = _plan_targets(model, h, rng)
    recode_rows = partial(model.codec.recode, source=simulator.codec)  # key order and dtype may differ

    behavior = _RecodingBehavior(MixtureBehavior(model.codec.action_space, mixture), recode_rows)

    def collect_batch(
        members: Int[Array, "n"], split_index: int
    ) -> tuple[Batch, Int[Array, "k"], Int[Array, "targets"]]:
        """The transitions at step h, the target of each, and the episodes started for each target."""
        store, row_targets, started = TransitionStore(model.codec, h + 1), [], []
        for rollout, chosen in collect_rollouts(
            simulator, behavior, members, h + 1, budget, (seed, _AUDIT_STREAM, h, split_index)
        ):
            rows = rollout.select_step(np.full(len(chosen), h))
            store.add_rollout(replace(rollout, observations=recode_rows(rollout.observations)), 0, rows)
            row_targets.append(chosen[rollout.env_index[rows]])
            is_truncated = rollout.is_first_episode & rollout.truncated & ~rollout.terminated & (rollout.step < h)
            started.append(
                np.delete(chosen, rollout.env_index[is_truncated])
            )  # a truncated episode says nothing about reach
        counts = np.bincount(np.concatenate(started), minlength=len(predicted))
        return store.get_batch(np.arange(len(store))), np.concatenate(row_targets), counts

    def estimate_per_episode(values: Float[Array, "k"], started: int) -> Estimate:
        return _estimate_mean(
            np.pad(values, (0, started - len(values))), z_score
        )  # episodes that ended sooner count as 0

    batch, target, started = collect_batch(np.arange(episodes // 2) % len(predicted), 0)
    memberships = compute_memberships(batch.x)
    reaches = [estimate_per_episode(memberships[target == c, c], started[c]) for c in range(len(predicted))]
    gaps = [max(reach.low - p, p - reach.high) for reach, p in zip(reaches, predicted, strict=True)]
    worst, error, untried = int(np.argmax(gaps)), *[estimate_per_episode(np.zeros(0), started.sum())] * 2
    if len(batch) > 1:
        survey = Survey.from_batch(batch, model.codec, None)
        context = Context(rng, previous_step=model.mdp.steps[h - 1] if h else None)
        reference = (
            HeldOutSelector()
            .select_model([c for c in REFERENCE_CLASSES if c.is_applicable(survey)], batch, context, None, len(batch))
            .dynamics
        )
        compute_misfit = _build_misfit(dynamics, cast(Dynamics, reference))
        worst_target = int((np.bincount(target, compute_misfit(batch), len(started)) / np.maximum(started, 1)).argmax())
        batch, _, started = collect_batch(np.full(episodes - episodes // 2, worst_target), 1)
        if len(batch):
            error = estimate_per_episode(compute_misfit(batch), started[worst_target])
            untried = estimate_per_episode(
                dynamics.untried(batch.x)[np.arange(len(batch)), batch.action], started[worst_target]
            )
    flagged = max(gaps[worst], error.low, untried.low) > tolerance
    return StepAudit(h, predicted[worst], reaches[worst], error, untried, flagged)

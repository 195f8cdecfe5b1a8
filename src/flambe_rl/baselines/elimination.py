"""What OLIVE and witness-rank elimination share: a version space over finite classes, and the optimistic loop.

A candidate picks a pair (φ, μ) for each step. Its Q-function is Proposition 3's, Q_h = R_h + ⟨φ_h, θ_h⟩, with
θ_h = ∫ μ_h V_{h+1}. There are exponentially many, so the survivors are defined by the tests and never listed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.baselines.base import Learned, NotApplicable, Options, Trial, open_trial
from flambe_rl.baselines.decoys import Classes, resolve_classes_and_reward
from flambe_rl.data.actions import ActionSpace
from flambe_rl.models.base import Dynamics, Outcomes
from flambe_rl.models.finite import Finite, FiniteDynamics
from flambe_rl.models.lookup import StateLookup
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.planning.backup import LinearQFunction, solve_backward
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.simulation.rollout import ActionChoice
from flambe_rl.validation import validate_positive

DEFAULT_EPSILON, DEFAULT_DELTA = (
    0.01,
    0.01,
)  # an accuracy that leaves the stop to the budget, unless returns hardly vary
MAX_SEARCH_ELEMENTS = 2**22  # in the Q-functions of one step of the optimistic search
ROUNDING_TOLERANCE = (
    1e-5  # of the range of a test function: what rounding, and tables in single precision, may add to a mean
)


@dataclass(frozen=True)
class EliminationConfig:
    """The tuning constants of `run_elimination`."""

    initial_episode_count: int = 16  # a round doubles it until the candidate is refuted or confirmed
    beam_width: int = 128  # value functions that the optimistic search carries from one step to the previous one


ELIMINATION_CONFIG = EliminationConfig()


class Candidate(NamedTuple):
    pairs: list[int]  # for each step, a row of its class's `pairs`
    policy: Int[Array, "H S"]
    v: Float[Array, "H+1 S"]


def compute_bernstein_bound(count: Any, variance: Any, span: Any, log_factor: float) -> Any:
    """The bound on a sum of `count` centered terms within `span` that fails with probability exp(-log_factor)."""
    range_term = span * log_factor / 3
    return (
        range_term
        + np.sqrt(range_term**2 + 2 * np.maximum(variance, 0) * log_factor)
        + ROUNDING_TOLERANCE * count * span
        + 1e-9
    )


class VersionSpace:
    """The candidates whose average Bellman error no data set has shown to differ from zero."""

    def __init__(self, classes: list[Finite], reward: Float[Array, "H S K"], log_factor: float) -> None:
        self.classes, self.reward, self.log_factor = classes, reward, log_factor
        # For each step and data set: the pairs (s, a) and next states s' that were seen, and how often.
        self._data: list[list[tuple[Int[Array, "n"], Int[Array, "n"], Float[Array, "n"]]]] = [[] for _ in classes]

    def add_test(self, h: int, counts: Float[Array, "S K S"]) -> None:
        """One more test at step h: the transitions of one roll-in."""
        table = counts.reshape(-1, counts.shape[-1])
        pair, state = np.nonzero(table)
        self._data[h].append((pair, state, table[pair, state]))

    def observe_counts(self, counts: Float[Array, "H S K S"]) -> None:
        """Receives every new transition. Bellman errors are tested by data set, in `add_test`."""

    def get_allowed_pairs(self, h: int) -> Int[Array, "P"]:
        """The pairs that may stand at step h, whatever follows them."""
        return np.arange(len(self.classes[h].pairs))

    def test_pairs(
        self, h: int, pairs: Any, v: Float[Array, "n S"]
    ) -> tuple[Float[Array, "n P S K"], Bool[Array, "n P"]]:
        """The Q_h that each pair makes of each V_{h+1}, and whether it passes all the tests at step h."""
        kernels = self.classes[h].kernels[pairs]
        min_v = v.min(1, keepdims=True)
        v = v - min_v
        mean, square = (np.tensordot(power, kernels, (1, 3)) for power in (v, v**2))
        q = self.reward[h] + mean + min_v[..., None, None]
        if not self._data[h]:
            return q, np.ones(q.shape[:2], bool)
        # The importance weight of a uniform action is K where it is the candidate's own, and 0 elsewhere.
        is_greedy = (q.argmax(-1)[..., None] == np.arange(q.shape[-1])).reshape(*q.shape[:2], -1).astype(float)
        visits, observed = np.zeros((is_greedy.shape[-1], len(self._data[h]))), []
        for i, (pair, state, count) in enumerate(self._data[h]):
            table = np.zeros((len(visits), v.shape[1]))
            table[pair, state] = count
            visits[:, i] = table.sum(1)
            observed.append(v @ table.T)
        mean, variance = mean.reshape(is_greedy.shape), (square - mean**2).reshape(is_greedy.shape)
        error = (is_greedy * mean) @ visits - is_greedy @ np.stack(observed, -1)
        limit = compute_bernstein_bound(
            visits.sum(0), (is_greedy * variance) @ visits, v.max(1)[:, None, None], self.log_factor
        )
        return q, (np.abs(error) <= limit).all(-1)

    def find_survivors(self, h: int, v_next: Float[Array, "S"]) -> Int[Array, "P"]:
        pairs = self.get_allowed_pairs(h)
        return pairs[self.test_pairs(h, pairs, v_next[None])[1][0]]

    def find_optimistic_candidate(self, start: Float[Array, "S"], rng: np.random.Generator) -> Candidate | None:
        """The survivor that predicts the most, built from the last step back. None if none is left."""
        v = np.zeros((1, len(start)))
        levels = []
        for h in reversed(range(len(self.classes))):
            pairs = self.get_allowed_pairs(h)
            q, passed = self.test_pairs(h, pairs, v)
            if not passed.any():
                return None
            (successor, pair), q = np.nonzero(passed), q[passed]
            v = q.max(-1)
            kept = self._select_beam(h, v, rng) if h else np.argmax(v @ start, keepdims=True)
            v = v[kept]
            levels.append((pairs[pair[kept]], q[kept].argmax(-1), v, successor[kept]))
        path, row = [], 0
        for *columns, successor in reversed(levels):
            path.append([column[row] for column in columns])
            row = successor[row]
        chosen, policy, values = zip(*path, strict=True)
        return Candidate(list(chosen), np.stack(policy), np.stack([*values, 0 * start]))

    def _select_beam(self, h: int, v: Float[Array, "n S"], rng: np.random.Generator) -> Int[Array, "kept"]:
        """All distinct V_h if they are few; else the best for each of many state distributions that step h - 1
        can produce. Optimism needs only one that is as good as V* on the optimal policy's distribution."""
        kernels = self.classes[h - 1].kernels[self.get_allowed_pairs(h - 1)]
        beam_width = int(np.clip(MAX_SEARCH_ELEMENTS // max(kernels[..., 0].size, 1), 1, ELIMINATION_CONFIG.beam_width))
        distinct = np.unique(v @ rng.random(v.shape[1]), return_index=True)[1]
        if len(distinct) <= beam_width or not len(kernels):
            return distinct[:beam_width]
        rows = kernels.reshape(len(kernels), -1, v.shape[1])
        kernel, first, second = (rng.integers(size, size=beam_width) for size in (len(rows), *[rows.shape[1]] * 2))
        mixing_weight = rng.random((beam_width, 1))
        return np.unique(
            (v @ (mixing_weight * rows[kernel, first] + (1 - mixing_weight) * rows[kernel, second]).T).argmax(0)
        )


class Eliminated(Learned):
    """A policy, and how the elimination went.

    Attributes:
        classes: The `Finite` class of each step.
        rounds: How many optimistic candidates were refuted.
        certified: Whether the policy's return was shown to be within ε of the most that any survivor predicts.
        survivors: For each step, the indices (in Φ, in Υ) of the pairs that pass that step's tests when the
            returned candidate follows them.
    """

    def __init__(
        self, trial: Trial, version_space: VersionSpace, best: Candidate, start: Array, rounds: int, certified: bool
    ) -> None:
        states = trial.simulator.codec.enumerate_states()
        lookup, terminated = StateLookup(states), np.zeros(len(states), bool)
        steps: list[Dynamics] = []
        for step, pair in zip(version_space.classes, best.pairs, strict=True):
            i, j = step.pairs[pair].tolist()
            steps.append(FiniteDynamics((i, j), step.phis[i], Outcomes(states, terminated, step.mus[j])))
        mdp = LowRankMDP(Outcomes(states, terminated, start[None]), steps)
        solution = solve_backward(mdp, lambda h, x, phi, future: version_space.reward[h, lookup(x), :, None] + future)
        super().__init__(trial, LinearQFunction(solution))
        self.classes, self.rounds, self.certified, self._space = version_space.classes, rounds, certified, version_space
        self.survivors = [self._list_surviving_pairs(h, best.v[h + 1]) for h in range(self.horizon)]

    def _list_surviving_pairs(self, h: int, v_next: Float[Array, "S"]) -> list[tuple[int, int]]:
        return [(i, j) for i, j in self.classes[h].pairs[self._space.find_survivors(h, v_next)].tolist()]

    def survives(self, candidate: Sequence[tuple[int, int]]) -> bool:
        """Whether the candidate with these indices (in Φ, in Υ), one pair for each step, passes every test."""
        if len(candidate) != self.horizon:
            raise ValueError(f"a candidate has one pair for each of {self.horizon} steps, but got {len(candidate)}")
        v = np.zeros(self._space.reward.shape[1])
        for h, (i, j) in reversed(list(enumerate(candidate))):
            if (i, j) not in self._list_surviving_pairs(h, v):
                return False
            v = (self._space.reward[h] + self.classes[h].phis[i] @ (self.classes[h].mus[j] @ v)).max(1)
        return True


@dataclass(frozen=True, eq=False)
class _TabularBehavior:
    """Follows a table of actions, but for a uniform action at `uniform_step`. Episodes stop after `last_step`."""

    action_space: ActionSpace
    lookup: StateLookup
    actions: Int[Array, "H S"]
    uniform_step: int | None
    last_step: int

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        uniform_actions = self.action_space.sample_actions(len(x), rng, stratified=False)
        actions = uniform_actions if step == self.uniform_step else self.actions[step, self.lookup(x)]
        return ActionChoice(actions, np.full(len(x), step <= self.last_step))


def _collect_counts(
    trial: Trial, version_space: VersionSpace, policy: Int[Array, "H S"], episodes: int, uniform_step: int | None = None
) -> Float[Array, "H S K S"]:
    """How often each (h, s, a, s') occurs. Episodes with a uniform action stop after it."""
    codec, last_step = trial.simulator.codec, trial.horizon if uniform_step is None else uniform_step
    lookup = StateLookup(codec.enumerate_states())

    behavior = _TabularBehavior(codec.action_space, lookup, policy, uniform_step, last_step)
    counts = np.zeros((*policy.shape, codec.num_actions, policy.shape[1]))
    for rollout, _ in trial.collect_rollouts(behavior, np.zeros(episodes, int)):
        state = lookup(rollout.observations)
        np.add.at(counts, (rollout.step, state[rollout.source_index], rollout.action, state[rollout.target_index]), 1)
    version_space.observe_counts(counts)
    return counts


def _test_candidate(
    trial: Trial, version_space: VersionSpace, f: Candidate, epsilon: float
) -> tuple[Array, float, int | None]:
    """Run f's policy, doubling the episodes, until f is refuted, is within ε/2 of its prediction, or the budget ends.

    Returns the transitions' counts, a bound on the prediction minus the return, and the step that refutes f, if any.
    """
    kernels = np.stack([c.kernels[pair] for c, pair in zip(version_space.classes, f.pairs, strict=True)])
    # The Bellman error of each transition. Summed over an episode, its mean is the prediction minus the return.
    errors = np.einsum("hsat,ht->hsa", kernels, f.v[1:])[..., None] - f.v[1:, None, None]
    variances, span = (kernels * errors**2).sum(-1, keepdims=True), np.ptp(f.v[1:], axis=1)
    counts, n = np.zeros(kernels.shape), 0
    while True:
        counts += _collect_counts(trial, version_space, f.policy, max(n, ELIMINATION_CONFIG.initial_episode_count))
        n, (error, variance) = int(counts[0].sum()), ((counts * t).sum((1, 2, 3)) for t in (errors, variances))
        excess = np.abs(error) / compute_bernstein_bound(n, variance, span, version_space.log_factor)
        gap = (
            float(abs(error.sum()) + compute_bernstein_bound(n, variance.sum(), span.max(), version_space.log_factor))
            / n
        )
        is_refuted = (excess > 1) | [pair not in version_space.get_allowed_pairs(h) for h, pair in enumerate(f.pairs)]
        if is_refuted.any() or gap <= epsilon / 2 or trial.is_budget_spent:
            return counts, gap, int(np.where(is_refuted, excess, -1).argmax()) if is_refuted.any() else None


def run_elimination(
    version_space_type: type[VersionSpace],
    env: EnvLike,
    classes: Classes | None,
    reward: Any,
    epsilon: float,
    delta: float,
    options: Options,
) -> Eliminated:
    """Run the optimistic candidate until it is refuted or certified. Act uniformly at a step that refutes it."""
    epsilon = validate_positive("epsilon", epsilon)
    if validate_positive("delta", delta) >= 1:
        raise ValueError(f"delta must be below 1, but is {delta!r}")
    with open_trial(env, **options) as trial:
        step_classes, reward = resolve_classes_and_reward(trial, env, options.get("env_args"), classes, reward)
        # A union bound for the truth: two signs, and about as many data sets at a step as it has pairs.
        version_space = version_space_type(
            step_classes, reward, math.log(2 * sum(len(c.pairs) for c in step_classes) / delta)
        )
        starts, rounds = np.full(reward.shape[1], 1e-9), 0
        tested: list[tuple[Candidate, float]] = []
        while True:
            start = normalize_rows(starts)
            f = version_space.find_optimistic_candidate(start, trial.rng)
            if f is None:
                raise NotApplicable("the data refute every candidate, so the classes do not hold the env's dynamics")
            # The optimistic value bounds the optimum, so a policy whose lower bound is within epsilon of it suffices.
            lower_bounds = [candidate.v[0] @ start - gap for candidate, gap in tested]
            certified = bool(max(lower_bounds, default=-np.inf) >= f.v[0] @ start - epsilon)
            if certified or trial.is_budget_spent:
                return Eliminated(trial, version_space, tested[np.argmax(lower_bounds)][0], start, rounds, certified)
            counts, gap, step = _test_candidate(trial, version_space, f, epsilon)
            starts += counts[0].sum((1, 2))
            tested.append((f, gap))
            for h, table in enumerate(counts):
                version_space.add_test(h, table)
            if step is not None:
                rounds, episodes = rounds + 1, int(counts[0].sum()) * reward.shape[2]
                version_space.add_test(step, _collect_counts(trial, version_space, f.policy, episodes, step)[step])

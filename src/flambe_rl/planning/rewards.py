"""A user's reward function as r_h(x, a): its expectation over the model's next observations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.hashing import find_first_occurrences
from flambe_rl.numerics.sparse import Matrix, SparseArray, multiply_matrix
from flambe_rl.planning.sample_rows import DistinctRows
from flambe_rl.planning.snapshot import snapshot_value

RewardFunction = Callable[[Any, Any, Any, int], Any]  # (obs, action, next_obs, step) -> one number a row

IndexedObservations = tuple[Num[Array, "u D"], Int[Array, "n"]]  # observations as a table and the rows to take from it

MAX_CALL_ELEMENTS = 2**20  # numbers in the observations of one call
MAX_EXACT_SUPPORT = 64  # latents with up to this many next observations are summed in full
ADDITIVE_SUPPORT_SIZE = 2  # for each latent, if the reward is a sum of a part in (x, a) and a part in x'
COUPLED_SUPPORT_SIZE = 32  # if it is not
BASELINE_ANCHOR_COUNT = 4  # pairs (x₀, a₀) over which the baseline is averaged
MIN_RELATIVE_WEIGHT = 1e-3  # of a pair's largest latent weight; an inexact sum drops smaller ones
NOISE_MARGIN = 20  # wide enough for the tails of the noise, over millions of actions
PROBE_ROW_COUNT = 8  # transitions of each step on which a policy checks that its reward function has not changed


def evaluate_reward(
    function: RewardFunction,
    codec: Codec,
    x: IndexedObservations,
    action: Int[Array, "n"],
    x_next: IndexedObservations,
    step: int,
) -> Float[Array, "n"]:
    """Call `function` in the env's format and validate its result."""
    block_size, results = max(MAX_CALL_ELEMENTS // x[0].shape[1], 1), [np.zeros(0)]
    for start in range(0, len(action), block_size):
        block = slice(start, start + block_size)
        obs, next_obs = (codec.decode(table.take(rows[block], 0)) for table, rows in (x, x_next))
        actions = codec.decode_actions(action[block])
        result = np.asarray(function(obs, actions, next_obs, step))
        if result.shape not in ((len(actions),), (len(actions), 1)) or result.dtype.kind not in "biuf":
            raise ValueError(
                f"the reward function must return one number a row, shape ({len(actions)},), but at step {step} "
                f"it returned {result.dtype} of shape {result.shape}"
            )
        if not np.isfinite(result).all():
            row = int(np.isfinite(result).ravel().argmin())
            formatted_observation = np.array2string(x[0][x[1][block][row]], threshold=8)
            raise ValueError(
                f"at step {step}: the reward function returned {result.ravel()[row]} for action {actions[row]} "
                f"and the observation with numbers {formatted_observation}"
            )
        results.append(result.ravel())
    return np.concatenate(results)


class _QuadratureRule(NamedTuple):
    """How to sum over x' at one step."""

    x: Num[Array, "m D"]
    mu: Matrix
    baseline: Float[Array, "m"] | None = None
    baseline_mean: Float[Array, "d 1"] | None = None


class _Probe(NamedTuple):
    """Transitions whose rewards at planning time span the range of the reward."""

    x: IndexedObservations
    action: Int[Array, "n"]
    x_next: IndexedObservations
    reward: Float[Array, "n"]

    @classmethod
    def from_transitions(
        cls, x: IndexedObservations, action: Int[Array, "n"], x_next: IndexedObservations, reward: Float[Array, "n"]
    ) -> _Probe:
        rows = np.linspace(0, len(reward) - 1, PROBE_ROW_COUNT).astype(int)
        rows[:2] = reward.argmin(), reward.argmax()
        index = np.arange(PROBE_ROW_COUNT)
        return cls((x[0][x[1][rows]], index), action[rows], (x_next[0][x_next[1][rows]], index), reward[rows])

    def compute_deviation(self, function: RewardFunction, codec: Codec, step: int) -> float:
        """The largest change in these rewards, beyond rounding."""
        difference = evaluate_reward(function, codec, self.x, self.action, self.x_next, step) - self.reward
        return max(float(np.abs(difference).max() - 1e-5 * np.abs(self.reward).max()), 0)


class ExpectedReward:
    """E r(x, a, x'). Where a latent has many x', a baseline g(x') = r(x₀, a₀, x') is summed over all of them,
    and r - g over a few. That is exact unless the reward couples x' with (x, a); then more x' are used."""

    def __init__(self, function: RewardFunction, codec: Codec, mdp: LowRankMDP) -> None:
        self._function, self._codec, self._mdp = function, codec, mdp
        self._rules: dict[int, _QuadratureRule] = {}
        self._list_terms = LastCallCache(_list_terms)
        self._probes: dict[int, _Probe] = {}
        self._is_planning = True
        self._max_deviation = np.inf

    def __reduce__(self) -> tuple:
        """The standard pickler would store the function by name, which loses its snapshot and fails for a lambda."""
        return _restore_reward, (cloudpickle.dumps(vars(self)),)

    def freeze(self) -> None:
        """After planning, switch to a snapshot of the function, so that acting uses the reward that was planned for.

        What a snapshot cannot copy, such as a module's attributes, is checked by the probes. A random function
        may deviate from them by `NOISE_MARGIN` times what it does now.
        """
        self._function, self._is_planning = snapshot_value(self._function), False
        deviations = [probe.compute_deviation(self._function, self._codec, h) for h, probe in self._probes.items()]
        self._max_deviation = NOISE_MARGIN * max(deviations, default=0)

    def evaluate_rows(self, step: int, rows: DistinctRows) -> Float[Array, "e"]:
        """The reward of real transitions, as if they were made at `step`."""
        x, x_next = (rows.observations, rows.source_index), (rows.observations, rows.target_index)
        return evaluate_reward(self._function, self._codec, x, rows.action, x_next, step)

    def __call__(self, h: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"]) -> Float[Array, "n K"]:
        if h in self._rules:
            if (
                h in self._probes
                and self._probes[h].compute_deviation(self._function, self._codec, h) > self._max_deviation
            ):
                raise RuntimeError(
                    f"at step {h}: the reward function has changed since the policy was planned; it reads state that "
                    "cannot be copied, such as an attribute of a module, a class or an env. Pass that value to the "
                    "function as a default argument, or plan again"
                )
            if len(x) > 1 and not self._is_planning:  # a repeated observation may have thousands of successors
                rows, inverse = np.unique(find_first_occurrences(x), return_inverse=True)
                return self._compute_expectation(self._rules[h], h, x[rows], phi[rows])[0][inverse]
            return self._compute_expectation(self._rules[h], h, x, phi)[0]
        for support_size in (
            ADDITIVE_SUPPORT_SIZE,
            COUPLED_SUPPORT_SIZE,
        ):  # the first call is the planner's, on all the model's x
            self._rules[h] = self._build_rule(h, x, support_size)
            reward, is_additive = self._compute_expectation(self._rules[h], h, x, phi)
            if is_additive:
                break
        return reward

    def _build_rule(self, h: int, x: Num[Array, "n D"], support_size: int) -> _QuadratureRule:
        outcomes = self._mdp.get_dynamics(h).outcomes
        if outcomes.subsample_support(MAX_EXACT_SUPPORT) is outcomes:
            return _QuadratureRule(outcomes.x, outcomes.mu)

        def compute_baseline(x_next: Num[Array, "m D"]) -> Float[Array, "m"]:
            anchor, outcome = np.divmod(np.arange(BASELINE_ANCHOR_COUNT * len(x_next)), len(x_next))
            source, action = (x, anchor * len(x) // BASELINE_ANCHOR_COUNT), anchor % self._codec.num_actions
            return (
                evaluate_reward(self._function, self._codec, source, action, (x_next, outcome), h)
                .reshape(BASELINE_ANCHOR_COUNT, -1)
                .mean(0)
            )

        subsampled = outcomes.subsample_support(support_size)
        return _QuadratureRule(
            subsampled.x,
            subsampled.mu,
            compute_baseline(subsampled.x),
            outcomes.mu @ compute_baseline(outcomes.x)[:, None],
        )

    def _compute_expectation(
        self, rule: _QuadratureRule, h: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"]
    ) -> tuple[Float[Array, "n K"], bool]:
        """The expectation, and whether it is exact despite the subsampled x'."""
        row, action, outcome, pair, weight = self._list_terms(rule.mu, phi, rule.baseline is None)
        reward = evaluate_reward(self._function, self._codec, (x, row), action, (rule.x, outcome), h)
        if h not in self._probes and self._is_planning and len(reward):
            self._probes[h] = _Probe.from_transitions((x, row), action, (rule.x, outcome), reward)
        residual, shape = reward if rule.baseline is None else reward - rule.baseline[outcome], phi.shape[:2]
        mean = np.bincount(pair, weight * residual, shape[0] * shape[1])
        if rule.baseline_mean is None:
            return mean.reshape(shape), True
        is_additive = np.abs(residual - mean[pair]).max() <= 1e-5 * np.abs(reward).max()
        return mean.reshape(shape) + multiply_matrix(phi, rule.baseline_mean)[..., 0], bool(is_additive)


def _restore_reward(state: bytes) -> ExpectedReward:
    reward = object.__new__(ExpectedReward)
    vars(reward).update(cloudpickle.loads(state))
    return reward


def _list_terms(mu: Matrix, phi: Float[Matrix, "n K d"], is_exact: bool) -> tuple[Array, ...]:
    """The terms of the sums over x', as (row, action, outcome, row and action together, weight)."""
    if isinstance(mu, SparseArray):
        pair_weights, outcome_weights = SparseArray.from_array(phi), mu
    else:
        pair_weights, outcome_weights = (
            SparseArray.from_array(multiply_matrix(phi, mu)),
            SparseArray.from_labels(np.arange(mu.shape[1]), mu.shape[1]),
        )
    pair, latent, latent_weight = pair_weights.list_entries()
    if not is_exact:
        is_kept = np.abs(latent_weight) > MIN_RELATIVE_WEIGHT * pair_weights.reduce_rows(np.maximum).ravel()[pair]
        pair, latent, latent_weight = pair[is_kept], latent[is_kept], latent_weight[is_kept]
    entry, outcome, weight = outcome_weights[latent].list_entries()
    pair, weight = pair[entry], latent_weight[entry] * weight
    mass = np.bincount(pair, weight)[pair]
    return *np.divmod(pair, phi.shape[1]), outcome, pair, weight / np.where(mass != 0, mass, 1)

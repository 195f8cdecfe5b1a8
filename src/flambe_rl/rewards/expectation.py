"""The env's reward as r_h(x, a): the expectation of its model under the learned dynamics."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import Matrix, multiply_matrix
from flambe_rl.rewards.bases import Basis
from flambe_rl.rewards.terms import AdditiveReward, Role
from flambe_rl.rewards.version_1 import StepRewardModel, Version1Reward

MAX_CACHED_SIZE = 2**25  # numbers in the weights of all cached steps


def create_recorded_reward(
    rewards: AdditiveReward | list[StepRewardModel], mdp: LowRankMDP
) -> RecordedReward | Version1Reward:
    """Return the env's reward as a function of (step, x, φ(x, ·)), from the `rewards` of a `Model`."""
    return Version1Reward(rewards, mdp) if isinstance(rewards, list) else RecordedReward(rewards, mdp)


class _StepWeights(NamedTuple):
    """The terms at one step, summed as far as possible."""

    of_sources: dict[tuple[Basis, Role, bool], Float[Array, "p C"]]  # by (basis, role, terminal_only)
    of_latents: Float[Array, "d 3"] | None  # the integrals over μ of the outcome terms, the potential and `terminated`


class RecordedReward:
    """E r_h(x, a, x', terminated), with x' and `terminated` from the dynamics of `mdp`.

    The potential is evaluated on the observations with which `mdp` continues, so it telescopes in every plan.
    """

    def __init__(self, reward: AdditiveReward, mdp: LowRankMDP) -> None:
        self._reward, self._mdp, terms = reward, mdp, reward.terms
        self._reads_outcomes = any(term.role != "source" or term.terminal_only for term in terms)
        self._is_shaped = any(term.role == "potential" for term in terms)
        self._is_stationary = mdp.is_stationary and not any(term.depends_on_step for term in terms)
        self._weights: dict[int, _StepWeights] = {}
        # A backward pass on stationary dynamics has the same observations at every step.
        self._encode_sources = {term.basis: LastCallCache(term.basis.encode_sources) for term in terms}
        self._encode_outcomes = {term.basis: LastCallCache(term.basis.encode_outcomes) for term in terms}
        self._last_call: tuple[Array | None, Array] = None, reward.bias

    def __call__(self, step: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"]) -> Float[Array, "n K"]:
        last_x, rewards = self._last_call
        if not (self._is_stationary and last_x is x):
            rewards, next_potential, potential = self._compute_parts(step, x, phi)
            if self._is_shaped:
                rewards = rewards + (next_potential - potential)
            self._last_call = x, rewards
        return rewards

    def compute_min_returns(self) -> Float[Array, "H"] | None:
        """Return a lower bound of the return from each step on, or None if the reward has no potential.

        The sum of each step's least reward would count the potential's largest drop at every step, not once.
        """
        if not self._is_shaped:
            return None
        min_rewards, extreme_potentials = np.zeros(self._mdp.horizon), []
        for step in range(self._mdp.horizon)[: 2 if self._is_stationary else None]:
            arrivals, phi = self._mdp.get_layer(step)
            unshaped, *potentials = self._compute_parts(step, arrivals.x, phi)
            min_rewards[step:] = unshaped.min(initial=0)
            extreme_potentials += [reduce(potential) for potential in potentials for reduce in (np.min, np.max)]
        return min_rewards[::-1].cumsum()[::-1] - np.ptp(extreme_potentials)

    def _compute_parts(self, step: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"]) -> tuple[Array, Any, Any]:
        """Return the unshaped reward, E Φ(x') and Φ(x). The last two are 0 without a potential."""
        weights, unshaped = self._get_weights(step, x), self._reward.bias
        next_potential: Any = 0.0
        potential: Any = 0.0
        if weights.of_latents is not None:
            expected = multiply_matrix(phi, weights.of_latents)
            unshaped, next_potential = unshaped + expected[..., 0], expected[..., 1]
        for (basis, role, terminal_only), table in weights.of_sources.items():
            values = self._compute_features(basis, step, x) @ table
            if role == "potential":
                potential = potential + values
            else:
                unshaped = unshaped + (values * expected[..., 2] if terminal_only else values)
        if unshaped.ndim == 1:
            unshaped = unshaped[None].repeat(len(x), 0)
        low, high = self._reward.bounds
        return np.minimum(np.maximum(unshaped, low), high), next_potential, potential

    def _compute_features(self, basis: Basis, step: int, x: Num[Array, "n D"]) -> Float[Matrix, "n p"]:
        return self._encode_sources[basis](self._mdp.steps, step * basis.depends_on_step, x)

    def _get_weights(self, step: int, x: Num[Array, "n D"]) -> _StepWeights:
        step = 0 if self._is_stationary else step
        if (weights := self._weights.get(step)) is None:
            weights = _StepWeights({}, self._integrate_outcomes(step) if self._reads_outcomes else None)
            for term in self._reward.terms:
                if term.role != "outcome":
                    key, feature_count = (
                        (term.basis, term.role, term.terminal_only),
                        self._compute_features(term.basis, step, x).shape[1],
                    )
                    table = term.compute_weights(step, feature_count)
                    weights.of_sources[key] = weights.of_sources[key] + table if key in weights.of_sources else table
            size = sum(array.size for array in (*weights.of_sources.values(), weights.of_latents) if array is not None)
            if len(self._weights) * size < MAX_CACHED_SIZE:
                self._weights[step] = weights
        return weights

    def _integrate_outcomes(self, step: int) -> Float[Array, "d 3"]:
        outcomes = self._mdp.get_dynamics(step).outcomes
        values = np.zeros((len(outcomes.x), 3))
        values[:, 2] = outcomes.terminated
        for term in self._reward.terms:
            if term.role == "potential":
                features = self._compute_features(term.basis, step + 1, outcomes.x)
                is_included = ~(outcomes.terminated & term.is_zero_after_termination)
                values[:, 1] += (features @ term.compute_weights(step + 1, features.shape[1]))[:, 0] * is_included
            elif term.role == "outcome":
                encode = self._encode_outcomes[term.basis]
                features = encode(self._mdp.steps, step * term.basis.depends_on_step, outcomes.x)
                is_included = outcomes.terminated | (not term.terminal_only)
                values[:, 0] += (features @ term.compute_weights(step, features.shape[1]))[:, 0] * is_included
        return multiply_matrix(outcomes.mu, values)

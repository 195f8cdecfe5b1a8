"""A seeded generator of small MDPs with exact solutions.

problem = generate_problem(seed)
model = fl.explore(problem.make_env, horizon=problem.horizon, steps=problem.traits.step_budget)
regret = (problem.best_value - problem.compute_return(model.plan())) / problem.value_range
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from applied_problems import LOG_FIELDS, Array, Problem, TransitionBatch, sample_categorical, simulate_episodes
from generated_observations import NOISE_FREE_KINDS, PERSISTENT_KINDS, Emission, generate_emission
from generated_tables import Traits, sample_initial_distribution, sample_probabilities, sample_rewards, sample_traits
from gymnasium import spaces
from numpy.random import Generator

import flambe_rl as fl

# The next three are fractions of `value_range`.
MAX_DECODING_LOSS = 0.01  # what the optimal policy loses by acting on the state with the nearest mean
MAX_STANDARD_ERROR = 0.02  # of the optimal policy's mean return, if the whole budget were spent on estimating it
MIN_RANDOM_REGRET = 0.15  # of the uniformly random policy, so that a problem is not solved by chance
TABLE_ATTEMPTS = 20  # for one set of traits
MAX_TRAIT_ATTEMPTS = 100
OBSERVATIONS_PER_STATE = 300  # for the action frequencies at each step
SIMULATED_EPISODES = 2000  # for the return under persistent noise


@dataclass(frozen=True, eq=False)
class GeneratedProblem(Problem):
    """A finite latent MDP. A simulator state is a row (latent state, step, *drift), and observations are flat rows."""

    traits: Traits
    initial_distribution: Array  # (state_count,)
    probabilities: Array  # (horizon, state_count, action_count, state_count, 2); the last index is `terminated`
    rewards: Array  # the mean rewards, with the shape of `probabilities`
    reward_noise_scale: float  # the standard deviation of Gaussian noise
    reward_bounds: tuple[float, float]  # the two values of a Bernoulli reward
    emission: Emission

    horizon = property(lambda self: self.traits.horizon)
    action_count = property(lambda self: self.traits.action_count)
    observation_space = property(lambda self: self.emission.make_space())
    truncation_probability = property(lambda self: (self.traits.truncation == "random") * 0.7 / self.horizon)

    def make_env(self) -> GeneratedEnv:
        return GeneratedEnv(self)

    def sample_initial_states(self, rng: Generator, count: int) -> Array:
        latents = rng.choice(self.traits.state_count, count, p=self.initial_distribution)
        return np.column_stack([latents, np.zeros(count), self.emission.sample_drift(rng, count)])

    def sample_transitions(self, rng: Generator, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        latents, steps = states[:, :2].astype(int).T
        outcomes = sample_categorical(rng, self.probabilities[steps, latents, actions].reshape(len(states), -1))
        next_latents, terminated = np.divmod(outcomes, 2)
        rewards = self.add_reward_noise(rng, self.rewards[steps, latents, actions, next_latents, terminated])
        drift = self.emission.sample_drift(rng, len(states), states[:, 2:])
        return np.column_stack([next_latents, steps + 1, drift]), rewards, terminated == 1

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return self.emission.sample_rows(rng, states[:, 0].astype(int), states[:, 2:])

    def add_reward_noise(self, rng: Generator, means: Array) -> Array:
        if self.traits.reward_noise == "bernoulli":
            low, high = self.reward_bounds
            return np.where(rng.uniform(low, high, means.shape) < means, high, low)
        return rng.normal(means, self.reward_noise_scale) if self.reward_noise_scale else means

    def solve(self, reduce: Callable[[Array, int], Array], rewards: Array | None = None) -> tuple[float, Array]:
        """Backward induction. `reduce(q_values, step)` maps (state, action) values to state values.

        Returns the value at the start, and the Q-values of shape (horizon, state_count, action_count).
        """
        q_values = (self.probabilities * (self.rewards if rewards is None else rewards)).sum((3, 4))
        values = np.zeros(self.traits.state_count)
        for step in reversed(range(self.horizon)):
            q_values[step] += self.probabilities[step, ..., 0] @ values
            values = reduce(q_values[step], step)
        return float(self.initial_distribution @ values), q_values

    def evaluate_table(self, action_probabilities: Array, rewards: Array | None = None) -> float:
        """Return the exact value of a latent policy that broadcasts to (horizon, state_count, action_count)."""
        table = np.broadcast_to(action_probabilities, self.probabilities.shape[:3])
        return self.solve(lambda q_values, step: (q_values * table[step]).sum(1), rewards)[0]

    @cached_property
    def optimal_q_values(self) -> Array:
        return self.solve(lambda q_values, _: q_values.max(1))[1]

    @cached_property
    def optimal_policy(self) -> Array:
        """One-hot action probabilities of shape (horizon, state_count, action_count)."""
        return np.eye(self.action_count)[self.optimal_q_values.argmax(2)]

    @cached_property
    def best_value(self) -> float:
        return float(self.initial_distribution @ self.optimal_q_values[0].max(1))

    @cached_property
    def worst_value(self) -> float:
        return self.solve(lambda q_values, _: q_values.min(1))[0]

    @property
    def value_range(self) -> float:
        return self.best_value - self.worst_value

    def compute_baseline_returns(self, reward: None = None) -> tuple[float, float]:
        return self.best_value, self.evaluate_table(np.array(1 / self.action_count))

    def compute_return_variance(self) -> float:
        """Return the variance of the optimal policy's return, as the sum of its martingale increments."""
        values = np.pad(self.optimal_q_values.max(2), ((0, 1), (0, 0)))
        next_values = values[1:, None, None, :, None] * [1, 0]
        increments = (self.rewards + next_values - values[:-1, :, None, None, None]) ** 2 + self.reward_noise_scale**2
        if self.traits.reward_noise == "bernoulli":
            increments += (self.rewards - self.reward_bounds[0]) * (self.reward_bounds[1] - self.rewards)
        start_variance = self.initial_distribution @ (values[0] - self.best_value) ** 2
        return float(start_variance + self.evaluate_table(self.optimal_policy, increments))

    def compute_return(self, policy: Any, seed: int = 0) -> float:
        """Return the true expected return of any object with `batch(obs, step)`.

        Exact without observation noise. Under independent noise, the action frequencies in each state are sampled.
        Under persistent noise, the optimal advantages of simulated episodes are summed, which has a low variance.
        """
        rng, emission, state_count = np.random.default_rng([seed, 1]), self.emission, self.traits.state_count

        def select_actions(states: Array, rows: Array, step: int) -> Array:
            return np.asarray(policy.batch(emission.format_rows(rows), step))

        if emission.kind in PERSISTENT_KINDS:
            advantages = self.optimal_q_values - self.optimal_q_values.max(2, keepdims=True)
            batches = simulate_episodes(self, select_actions, SIMULATED_EPISODES, rng)
            total = sum(advantages[batch.step, batch.state[:, 0].astype(int), batch.action].sum() for batch in batches)
            return self.best_value + float(total) / SIMULATED_EPISODES
        latents = np.repeat(np.arange(state_count), 1 if emission.kind in NOISE_FREE_KINDS else OBSERVATIONS_PER_STATE)
        drift = emission.sample_drift(rng, len(latents))
        actions = [select_actions(latents, emission.sample_rows(rng, latents, drift), h) for h in range(self.horizon)]
        indicators = np.eye(self.action_count)[np.reshape(actions, (self.horizon, state_count, -1))]
        return self.evaluate_table(indicators.mean(2))

    def simulate_log(self, step_count: int, seed: int = 0, behavior_policy: Array | None = None) -> TransitionBatch:
        """Return the first `step_count` transitions of consecutive episodes, with their latent states.

        `behavior_policy` has action probabilities that broadcast to (horizon, state_count, action_count), and is
        uniform by default. Observations are flat rows.
        """
        rng = np.random.default_rng([seed, 2])
        table = np.broadcast_to(1.0 if behavior_policy is None else behavior_policy, self.probabilities.shape[:3])

        def select_actions(states: Array, rows: Array, step: int) -> Array:
            return sample_categorical(rng, table[step, states[:, 0].astype(int)])

        episode_count, batches = step_count // self.horizon + 1, []
        while sum(len(batch.step) for batch in batches) < step_count:
            first_episode = max((batch.episode.max(initial=0) + 1 for batch in batches), default=0)
            lengths = rng.geometric(max(self.truncation_probability, 1e-12), episode_count)
            for batch in simulate_episodes(self, select_actions, episode_count, rng):
                is_recorded = batch.step < lengths[batch.episode]
                batch = batch._replace(episode=batch.episode + first_episode)
                batches.append(TransitionBatch(*(column[is_recorded] for column in batch)))
        log = TransitionBatch(*map(np.concatenate, zip(*batches, strict=True)))
        log = log._replace(state=log.state[:, 0].astype(int), next_state=log.next_state[:, 0].astype(int))
        order = np.argsort(log.episode, kind="stable")[:step_count]
        return TransitionBatch(*(column[order] for column in log))

    def generate_log(self, step_count: int, seed: int = 0, behavior_policy: Array | None = None) -> fl.Transitions:
        """Return the result of `simulate_log` as the input of `fl.fit`."""
        log, format_rows = self.simulate_log(step_count, seed, behavior_policy), self.emission.format_rows
        log = log._replace(obs=format_rows(log.obs), next_obs=format_rows(log.next_obs))
        columns, action_space = {name: getattr(log, name) for name in LOG_FIELDS}, spaces.Discrete(self.action_count)
        return fl.Transitions(**columns, observation_space=self.observation_space, action_space=action_space)


class GeneratedEnv(gym.Env):
    """The Gymnasium interface to a `GeneratedProblem`, without the overhead of the batched simulator."""

    def __init__(self, problem: GeneratedProblem) -> None:
        self.problem, self.emission, self.horizon = problem, problem.emission, problem.horizon
        self.observation_space, self.action_space = problem.observation_space, spaces.Discrete(problem.action_count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.step_count, self.drift = self.sample_index(self.problem.initial_distribution), 0, None
        return self.sample_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        problem, index = self.problem, (min(self.step_count, self.horizon - 1), self.state, int(action))
        self.state, terminated = divmod(self.sample_index(problem.probabilities[index]), 2)
        reward = problem.add_reward_noise(self.np_random, problem.rewards[index][self.state, terminated])
        self.step_count += 1
        truncated = self.step_count >= self.horizon and problem.traits.truncation != "none"
        truncated |= self.np_random.random() < problem.truncation_probability
        return self.sample_observation(), float(reward), bool(terminated), truncated, {}

    def sample_index(self, probabilities: Array) -> int:
        cumulative = probabilities.cumsum()
        return bisect_right(cumulative, self.np_random.random() * cumulative[-1])

    def sample_observation(self) -> Any:
        self.drift = self.emission.sample_drift(self.np_random, 1, self.drift)
        return self.emission.format_rows(self.emission.sample_rows(self.np_random, [self.state], self.drift)[0])


def sample_problem(rng: Generator, traits: Traits) -> GeneratedProblem:
    """Return a problem with `traits`, whose states are still observed directly."""
    probabilities, rewards = sample_probabilities(rng, traits), sample_rewards(rng, traits)
    if traits.reward_transform == "offset":
        rewards += rng.choice([-1, 1]) * 10 ** rng.uniform(1, 3)
    elif traits.reward_transform == "scale":
        rewards *= 10 ** (rng.choice([-1, 1]) * rng.uniform(2, 4))
    noise_scale = (traits.reward_noise == "gaussian") * rng.uniform(0.05, 0.5) * np.ptp(rewards)
    start = sample_initial_distribution(rng, traits, probabilities)
    emission = generate_emission(rng, "discrete", traits.state_count, np.inf)
    bounds = rewards.min(), rewards.max()
    return GeneratedProblem(traits, start, probabilities, rewards, noise_scale, bounds, emission)


def is_informative(problem: GeneratedProblem) -> bool:
    """Whether actions matter in `problem`, and its budget is enough to measure by how much."""
    if problem.value_range <= 1e-6 * np.abs(problem.rewards).max():
        return False
    best_value, random_value = problem.compute_baseline_returns()
    standard_error = np.sqrt(problem.compute_return_variance() * problem.horizon / problem.traits.step_budget)
    is_nontrivial = best_value - random_value >= MIN_RANDOM_REGRET * problem.value_range
    return is_nontrivial and standard_error <= MAX_STANDARD_ERROR * problem.value_range


def add_emission(rng: Generator, problem: GeneratedProblem) -> GeneratedProblem:
    """Draw the observations, and reduce their noise until decoding errors cost at most `MAX_DECODING_LOSS`."""
    traits, separation = problem.traits, rng.uniform(4.5, 12)
    while True:
        emission = generate_emission(rng, traits.observation, traits.state_count, separation)
        decoded_value = problem.evaluate_table(emission.compute_confusion_matrix() @ problem.optimal_policy)
        if problem.best_value - decoded_value <= MAX_DECODING_LOSS * problem.value_range:
            return replace(problem, emission=emission)
        separation *= 1.1


def generate_problem(seed: int, **trait_overrides: Any) -> GeneratedProblem:
    """Return the problem of `seed`. Keyword arguments fix fields of `Traits`, for example `observation="dict"`.

    Raises ValueError if no informative problem has the fixed traits.
    """
    rng = np.random.default_rng([seed, 0])
    for _ in range(MAX_TRAIT_ATTEMPTS):
        traits = sample_traits(rng, **trait_overrides)
        for _ in range(TABLE_ATTEMPTS):
            if is_informative(problem := sample_problem(rng, traits)):
                return add_emission(rng, problem)
    raise ValueError(f"no informative problem has the traits {trait_overrides}")

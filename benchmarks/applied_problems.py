"""Problems from operations research, maintenance and clinical logs, each with an independent reference return.

`run_case(name, seed)` learns and plans with default settings. The seed controls exploration, the logged data and
evaluation. The problems do not depend on it.

A constant action scores 1 in shaped-chain and random-truncation, so only the prediction error is informative there.
"""

from __future__ import annotations

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import sparse, stats

# isort: split
import flambe_rl as fl

Array = NDArray[Any]
RewardFunction = Callable[[Array, Array, Array, int], Array]  # (obs, action, next_obs, step)
Controller = Callable[[Array, Array, int], Array]  # (states, observations, step) -> actions

MAX_SCORE_STANDARD_ERROR = 0.012
EVALUATION_BATCH_SIZE = 500
MAX_EVALUATION_BATCHES = 200


class Problem(ABC):
    """A batched simulator with a latent state and a reference solution."""

    horizon: int
    action_count: int
    observation_space: spaces.Space
    truncation_probability: float = 0.0  # censors `ProblemEnv` episodes only; returns are over the full horizon

    @abstractmethod
    def sample_initial_states(self, rng: Generator, count: int) -> Array: ...

    @abstractmethod
    def sample_transitions(self, rng: Generator, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Return (next_states, rewards, terminated)."""

    @abstractmethod
    def sample_observations(self, rng: Generator, states: Array) -> Array: ...

    @abstractmethod
    def compute_baseline_returns(self, reward: RewardFunction | None) -> tuple[float, float]:
        """Return the expected returns of (the reference policy, the uniformly random policy)."""


class ProblemEnv(gym.Env):
    """The Gymnasium interface to a `Problem`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.horizon = problem, problem.horizon
        self.observation_space, self.action_space = problem.observation_space, spaces.Discrete(problem.action_count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.states, self.step_count = self.problem.sample_initial_states(self.np_random, 1), 0
        return self.problem.sample_observations(self.np_random, self.states)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        problem, rng = self.problem, self.np_random
        self.states, rewards, terminated = problem.sample_transitions(rng, self.states, np.array([action]))
        self.step_count += 1
        truncated = self.step_count >= self.horizon or rng.random() < problem.truncation_probability
        return problem.sample_observations(rng, self.states)[0], float(rewards[0]), bool(terminated[0]), truncated, {}


class TransitionBatch(NamedTuple):
    episode: Array
    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    step: Array
    state: Array
    next_state: Array


LOG_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "step")  # the arguments of `fl.Transitions`


def simulate_episodes(
    problem: Problem, controller: Controller, episode_count: int, rng: Generator
) -> Iterator[TransitionBatch]:
    """Yield the transitions of all active episodes, one batch for each step."""
    episodes, states = np.arange(episode_count), problem.sample_initial_states(rng, episode_count)
    obs = problem.sample_observations(rng, states)
    for step in range(problem.horizon):
        actions = controller(states, obs, step)
        next_states, rewards, terminated = problem.sample_transitions(rng, states, actions)
        next_obs, steps = problem.sample_observations(rng, next_states), np.full(len(obs), step)
        yield TransitionBatch(episodes, obs, actions, rewards, next_obs, terminated, steps, states, next_states)
        active = ~terminated
        if not active.any():
            return
        episodes, states, obs = episodes[active], next_states[active], next_obs[active]


def sample_returns(
    problem: Problem, controller: Controller, reward: RewardFunction | None, episode_count: int, rng: Generator
) -> Array:
    """Return one sum for each episode: of `reward`, or of the problem's own reward if `reward` is None."""
    returns = np.zeros(episode_count)
    for step, batch in enumerate(simulate_episodes(problem, controller, episode_count, rng)):
        returns[batch.episode] += reward(batch.obs, batch.action, batch.next_obs, step) if reward else batch.reward
    return returns


def sample_categorical(rng: Generator, probabilities: Array) -> Array:
    """Return one column index for each row of `probabilities`."""
    cumulative = probabilities.cumsum(1)
    return (cumulative <= rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(1)


class Outcome(NamedTuple):
    probability: float
    next_state: int
    reward: float = 0.0
    terminated: bool = False


class FiniteProblem(Problem):
    """A finite latent MDP. The reference is the optimal policy given the latent state, by dynamic programming."""

    state_count: int

    @abstractmethod
    def list_outcomes(self, state: int, action: int) -> list[Outcome]: ...

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) == 0).astype(float)

    def get_reference_action_mask(self) -> Array:
        """Return the (state, action) pairs that the reference policy may use."""
        return np.ones((self.state_count, self.action_count), bool)

    @cached_property
    def outcome_tables(self) -> tuple[Array, Array, Array, Array]:
        """The fields of `Outcome`, each of shape (state_count, action_count, outcome_count)."""
        rows = [self.list_outcomes(*pair) for pair in np.ndindex(self.state_count, self.action_count)]
        width = max(map(len, rows))
        table = np.array([row + [Outcome(0.0, 0)] * (width - len(row)) for row in rows], float)
        table = table.reshape(self.state_count, self.action_count, width, len(Outcome._fields))
        probability, next_state, reward, terminated = np.moveaxis(table, 3, 0)
        if probability.min() < 0 or not np.allclose(probability.sum(2), 1):
            raise ValueError(f"{type(self).__name__}.list_outcomes must return probabilities >= 0 that sum to 1")
        return probability, next_state.astype(int), reward, terminated.astype(bool)

    def sample_initial_states(self, rng: Generator, count: int) -> Array:
        return rng.choice(self.state_count, count, p=self.get_initial_distribution())

    def sample_transitions(self, rng: Generator, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        probability, next_state, reward, terminated = self.outcome_tables
        index = states, actions, sample_categorical(rng, probability[states, actions])
        return next_state[index], reward[index], terminated[index]

    def compute_baseline_returns(self, reward: RewardFunction | None) -> tuple[float, float]:
        """Exact values. A `reward` other than None requires noise-free observations, and must not read `step`."""
        probability, next_state, rewards, terminated = self.outcome_tables
        if reward is not None:
            obs = self.sample_observations(np.random.default_rng(0), np.arange(self.state_count))
            states, actions, _ = np.indices(probability.shape).reshape(3, -1)
            rewards = reward(obs[states], actions, obs[next_state.ravel()], 0).reshape(probability.shape)
        mean_reward, mask = (probability * rewards).sum(2), self.get_reference_action_mask()
        continuation = probability * ~terminated
        optimal = uniform = np.zeros(self.state_count)
        for _ in range(self.horizon):
            optimal = np.where(mask, mean_reward + (continuation * optimal[next_state]).sum(2), -np.inf).max(1)
            uniform = (mean_reward + (continuation * uniform[next_state]).sum(2)).mean(1)
        initial = self.get_initial_distribution()
        return float(initial @ optimal), float(initial @ uniform)


class LoggedProblem(FiniteProblem):
    """A finite problem that is learned from a log. The reference uses only actions of positive logging probability."""

    behavior_policy: Array  # (state_count, action_count)

    def get_reference_action_mask(self) -> Array:
        return self.behavior_policy > 0

    def generate_log(self, episode_count: int, seed: int) -> fl.Transitions:
        rng = np.random.default_rng(seed)

        def select_actions(states: Array, obs: Array, step: int) -> Array:
            return sample_categorical(rng, self.behavior_policy[states])

        batches = list(simulate_episodes(self, select_actions, episode_count, rng))
        columns = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in LOG_FIELDS}
        action_space = spaces.Discrete(self.action_count)
        return fl.Transitions(**columns, observation_space=self.observation_space, action_space=action_space)


def make_unbounded_box(dimension: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (dimension,), np.float32)


def add_gaussian_noise(rng: Generator, means: Array, standard_deviation: float) -> Array:
    return (means + standard_deviation * rng.standard_normal(means.shape)).astype(np.float32)


class Inventory(FiniteProblem):
    """Lost-sales inventory control with Poisson(5) demand and lead time 2; 341 states.

    The observation is (units on hand, units that arrive in the next period), and the action is the order quantity.
    """

    horizon, action_count = 40, 11
    storage_capacity, holding_cost, lost_sale_cost = 20, 1.0, 9.0
    shape = (storage_capacity + action_count, action_count)
    state_count = shape[0] * shape[1]

    def __init__(self, use_box: bool = False) -> None:
        box = spaces.Box(0, np.array(self.shape, np.float32) - 1)
        self.observation_space = box if use_box else spaces.MultiDiscrete(self.shape)
        self.demand_distribution = np.append(stats.poisson.pmf(np.arange(20), 5), stats.poisson.sf(19, 5))

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) == np.ravel_multi_index((10, 5), self.shape)).astype(float)

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        on_hand, in_transit = divmod(state, self.action_count)
        outcomes = []
        for demand, probability in enumerate(self.demand_distribution):
            remaining = min(max(on_hand - demand, 0), self.storage_capacity)
            cost = self.holding_cost * remaining + self.lost_sale_cost * max(demand - on_hand, 0)
            outcomes.append(Outcome(probability, (remaining + in_transit) * self.action_count + action, -cost))
        return outcomes

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return np.stack(np.divmod(states, self.action_count), 1).astype(self.observation_space.dtype)


def compute_stockout_fee_reward(obs: Array, action: Array, next_obs: Array, step: int) -> Array:
    """Holding cost 1 for each remaining unit, and a fee of 50 for each period that ends with no stock."""
    remaining = next_obs[:, 0].astype(float) - obs[:, 1]
    return -np.maximum(remaining, 0) - 50.0 * (remaining < 0.5)


class Maintenance(FiniteProblem):
    """Five latent wear levels with random jumps, read by 6 noisy sensors. The actions are run, service and replace."""

    horizon, action_count, state_count = 50, 3, 5
    observation_space = make_unbounded_box(6)
    operating_costs = (0.0, 0.3, 1.0, 2.5, 10.0)
    service_cost, replacement_cost = 3.0, 8.0

    def __init__(self, sensor_noise: float) -> None:
        self.sensor_noise = sensor_noise
        wear = np.arange(self.state_count)[:, None] / (self.state_count - 1)
        self.sensor_means = np.array([3.0, -2.5, 2.0, 3.0, -2.0, 2.5]) * wear ** np.array([1, 1, 2, 0.5, 1.5, 1])

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        failed_state = self.state_count - 1
        if action == 0:
            jumps = ((0.84, 0), (0.12, 1), (0.04, 2))
            return [Outcome(p, min(state + jump, failed_state), -self.operating_costs[state]) for p, jump in jumps]
        if action == 1:
            serviced_state = state if state == failed_state else max(state - 2, 0)
            reward = -self.service_cost - self.operating_costs[state]
            return [Outcome(0.8, serviced_state, reward), Outcome(0.2, state, reward)]
        return [Outcome(1.0, 0, -self.replacement_cost)]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return add_gaussian_noise(rng, self.sensor_means[states], self.sensor_noise)


class Clinical(LoggedProblem):
    """Five latent severity levels, 6 noisy vital signs and 4 treatments. Discharge pays 1, death pays `death_reward`.

    The behavior policy depends on the severity. With `full_support=False` it never takes 2 treatments at each level.
    """

    horizon, action_count, state_count = 20, 4, 5
    observation_space = make_unbounded_box(6)
    optimal_treatments = (0, 1, 1, 2, 3)

    def __init__(self, full_support: bool = True, death_reward: float = 0.0, vital_noise: float = 0.4) -> None:
        self.death_reward, self.vital_noise = death_reward, vital_noise
        severity = np.arange(self.state_count)[:, None] / (self.state_count - 1)
        self.vital_means = np.array([3.5, -3.0, 3.0, 3.5, -2.5, 3.0]) * severity ** np.array([1, 1, 2, 0.5, 1.5, 1])
        if full_support:
            self.behavior_policy = 0.1 + 0.6 * np.eye(self.action_count)[[0, 0, 1, 3, 3]]
        else:
            rows = [[0.6, 0.4, 0, 0], [0.7, 0.3, 0, 0], [0, 0.4, 0.6, 0], [0, 0, 0.3, 0.7], [0, 0, 0.5, 0.5]]
            self.behavior_policy = np.array(rows)

    def get_initial_distribution(self) -> Array:
        return np.array([0.0, 0.25, 0.35, 0.3, 0.1])

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        dose_error = abs(action - self.optimal_treatments[state])
        improvement, deterioration = (0.40, 0.28, 0.20, 0.12)[dose_error], (0.15, 0.24, 0.32, 0.40)[dose_error]
        mortality = 0.012 * state * (1 + dose_error / 2)
        is_mildest, is_worst = state == 0, state == self.state_count - 1
        return [
            Outcome(improvement, max(state - 1, 0), float(is_mildest), is_mildest),
            Outcome(deterioration, min(state + 1, self.state_count - 1), self.death_reward * is_worst, is_worst),
            Outcome(mortality, state, self.death_reward, True),
            Outcome(1 - improvement - deterioration - mortality, state),
        ]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return add_gaussian_noise(rng, self.vital_means[states], self.vital_noise)


class TabularSurvival(LoggedProblem):
    """400 discrete patient states and 5 treatments. The only reward is 1 on survival, so no return exceeds 1.

    The last two states are the terminal observations for death and survival.
    """

    horizon, action_count, patient_state_count = 100, 5, 400
    state_count = patient_state_count + 2
    observation_space = spaces.Discrete(state_count)

    def __init__(self) -> None:
        rng, count = np.random.default_rng(0), self.patient_state_count
        self.severity = rng.random(count)
        self.treatment_quality = rng.permuted(np.tile(np.linspace(0, 1, self.action_count), (count, 1)), axis=1)
        self.successors = rng.integers(count, size=(count, self.action_count, 12))
        self.behavior_policy = rng.dirichlet(np.full(self.action_count, 2.0), self.state_count)

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) < self.patient_state_count) / self.patient_state_count

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        if state >= self.patient_state_count:
            return [Outcome(1.0, state, 0.0, True)]
        severity, quality = self.severity[state], self.treatment_quality[state, action]
        mortality, recovery = 0.01 + 0.16 * severity * (1 - quality), 0.02 + 0.16 * (1 - severity) * quality
        successors = self.successors[state, action]
        return [
            Outcome(mortality, self.patient_state_count, 0.0, True),
            Outcome(recovery, self.patient_state_count + 1, 1.0, True),
            *(Outcome((1 - mortality - recovery) / len(successors), int(successor)) for successor in successors),
        ]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return states


class ThinWallMaze(Problem):
    """A point in a maze of 5 x 5 unit cells with walls of zero thickness. A move into a wall is cancelled on its axis.

    The reference policy is optimal on a grid of 50 x 50 bins; its return is measured in the continuous problem.
    """

    horizon, action_count, size = 80, 4, 5
    observation_space = spaces.Box(0, size, (2,), np.float32)
    displacements = 0.4 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    motion_noise, bins_per_cell = 0.1, 10
    layout = (
        "+-+-+-+-+-+",
        "|     |   |",
        "+-+-+ + + +",
        "|   |   | |",
        "+ + + +-+ +",
        "| |   |   |",
        "+ +-+-+ +-+",
        "|   | |   |",
        "+-+ + +-+ +",
        "|     |   |",
        "+-+-+-+-+-+",
    )
    goal_cells = ((1, 0), (2, 0), (4, 0), (3, 2), (0, 4), (2, 3), (3, 3), (4, 3))

    def __init__(self) -> None:
        self.walls = np.array([[character != " " for character in row] for row in self.layout])

    def sample_initial_states(self, rng: Generator, count: int) -> Array:
        return rng.uniform(0.3, 0.7, (count, 2))

    def sample_transitions(self, rng: Generator, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        moves = np.clip(self.displacements[actions] + self.motion_noise * rng.standard_normal(states.shape), -0.9, 0.9)
        for axis_mask in np.eye(2):
            targets = states + moves * axis_mask
            rows, columns = (np.floor(states) + np.floor(targets) + 1).astype(int).T
            states = np.where(self.walls[rows, columns][:, None], states, targets)
        return states, np.zeros(len(states)), np.zeros(len(states), bool)

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return states.astype(np.float32)

    def compute_bin_indices(self, states: Array) -> Array:
        return (states * self.bins_per_cell).astype(int) @ np.array([self.size * self.bins_per_cell, 1])

    @cached_property
    def grid_model(self) -> tuple[Array, sparse.csr_array]:
        """The bin centers, and the transition matrix from (bin, action) to bin, from 100 samples for each row."""
        rng, side, sample_count = np.random.default_rng(0), self.size * self.bins_per_cell, 100
        centers = (np.indices((side, side)).reshape(2, -1).T + 0.5) / self.bins_per_cell
        rows = np.repeat(np.arange(len(centers) * self.action_count), sample_count)
        states = centers[rows // self.action_count] + rng.uniform(-0.5, 0.5, (len(rows), 2)) / self.bins_per_cell
        columns = self.compute_bin_indices(self.sample_transitions(rng, states, rows % self.action_count)[0])
        return centers, sparse.csr_array((np.full(len(rows), 1 / sample_count), (rows, columns)))

    def compute_baseline_returns(self, reward: RewardFunction | None) -> tuple[float, float]:
        """Monte Carlo values. `reward` must read `next_obs` only."""
        if reward is None:
            raise ValueError("reward must not be None: ThinWallMaze has no reward of its own")
        (centers, matrix), rng = self.grid_model, np.random.default_rng(0)
        bin_rewards = reward(centers, np.zeros(len(centers), int), centers, 0)
        values, greedy_actions = np.zeros(len(centers)), np.zeros((self.horizon, len(centers)), int)
        for step in reversed(range(self.horizon)):
            action_values = (matrix @ (bin_rewards + values)).reshape(-1, self.action_count)
            values, greedy_actions[step] = action_values.max(1), action_values.argmax(1)

        def select_greedy_actions(states: Array, obs: Array, step: int) -> Array:
            return greedy_actions[step, self.compute_bin_indices(states)]

        def select_random_actions(states: Array, obs: Array, step: int) -> Array:
            return rng.integers(self.action_count, size=len(states))

        reference = sample_returns(self, select_greedy_actions, reward, 2000, rng).mean()
        return float(reference), float(sample_returns(self, select_random_actions, reward, 2000, rng).mean())


def compute_goal_reward(cell: tuple[int, int], obs: Array, action: Array, next_obs: Array, step: int) -> Array:
    """1 for each step that ends in the maze cell `cell`."""
    return (np.floor(next_obs) == cell).all(1).astype(float)


MAZE_GOAL_REWARDS = tuple(partial(compute_goal_reward, cell) for cell in ThinWallMaze.goal_cells)


class NoiseBitLock(FiniteProblem):
    """A combination lock with 2 live states and an absorbing state, one-hot, followed by 10 Bernoulli(0.5) bits.

    The correct action depends on the step and the state, and the step is not observed. The final reward is
    Bernoulli(0.5).
    """

    horizon, action_count, noise_bit_count = 10, 4, 10
    state_count = 3 * (horizon + 1)
    observation_space = spaces.MultiBinary(3 + noise_bit_count)

    def __init__(self) -> None:
        self.correct_actions = np.random.default_rng(0).integers(self.action_count, size=(self.horizon, 2))

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) < 2) / 2

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        step, latent = divmod(state, 3)
        offset = 3 * min(step + 1, self.horizon)
        if step == self.horizon or latent == 2 or action != self.correct_actions[step, latent]:
            return [Outcome(1.0, offset + 2)]
        final_reward = float(step == self.horizon - 1)
        return [Outcome(0.25, offset + live, reward) for live in range(2) for reward in (0.0, final_reward)]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        noise_bits = rng.integers(2, size=(len(states), self.noise_bit_count))
        return np.hstack([np.eye(3)[states % 3], noise_bits]).astype(np.int8)


class NoisyChain(FiniteProblem):
    """Ten positions, observed as one-hot plus Gaussian noise. The actions move left, stay and move right.

    A move fails with probability 0.2. Each step that ends at the last position pays 1.
    """

    action_count, state_count = 3, 10
    observation_space = make_unbounded_box(state_count)

    def __init__(self, horizon: int, observation_noise: float, truncation_probability: float = 0.0) -> None:
        self.horizon, self.observation_noise = horizon, observation_noise
        self.truncation_probability = truncation_probability

    def compute_reward(self, state: int, next_state: int) -> float:
        return float(next_state == self.state_count - 1)

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        target = min(max(state + action - 1, 0), self.state_count - 1)
        return [Outcome(p, result, self.compute_reward(state, result)) for p, result in ((0.8, target), (0.2, state))]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return add_gaussian_noise(rng, np.eye(self.state_count)[states], self.observation_noise)


class ShapedChain(NoisyChain):
    """The reward is the change in position. It is potential-based, so no return exceeds 9."""

    def compute_reward(self, state: int, next_state: int) -> float:
        return float(next_state - state)


class QuadrantReward(FiniteProblem):
    """A cycle of 3 noisy one-hot states, and two Gaussian coordinates that are resampled at each step.

    The dynamics ignore the two coordinates. Their quadrant is the index of the action that pays 1 / horizon.
    """

    horizon, action_count, state_count = 10, 4, 12
    observation_space = make_unbounded_box(5)
    quadrant_signs = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) < 4) / 4

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        position, quadrant = divmod(state, 4)
        reward = (action == quadrant) / self.horizon
        return [Outcome(0.25, 4 * ((position + action) % 3) + index, reward) for index in range(4)]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        coordinates = np.abs(rng.standard_normal((len(states), 2))) * self.quadrant_signs[states % 4]
        return np.hstack([add_gaussian_noise(rng, np.eye(3)[states // 4], 0.1), coordinates]).astype(np.float32)


class UnobservedKey(FiniteProblem):
    """A corridor with a key at position 0 and a door at position 4. The actions are left, right and interact.

    Only the position is observed, so the observation is not Markov. Opening the door with the key pays 1 and
    terminates. The dynamics are deterministic, so a policy of (observation, step) attains the reference.
    """

    horizon, action_count, length = 30, 3, 5
    state_count = 2 * length
    observation_space = spaces.Discrete(length)

    def get_initial_distribution(self) -> Array:
        return (np.arange(self.state_count) == 2).astype(float)

    def list_outcomes(self, state: int, action: int) -> list[Outcome]:
        has_key, position = divmod(state, self.length)
        if action < 2:
            return [Outcome(1.0, has_key * self.length + min(max(position + 2 * action - 1, 0), self.length - 1))]
        is_opened = bool(has_key) and position == self.length - 1
        return [Outcome(1.0, self.length if position == 0 else state, float(is_opened), is_opened)]

    def sample_observations(self, rng: Generator, states: Array) -> Array:
        return states % self.length


@dataclass(frozen=True)
class Case:
    """A problem and its budget. For a `LoggedProblem`, `episodes` is the size of the log."""

    make_problem: Callable[[], Problem]
    steps: int | None = None
    episodes: int | None = None
    rewards: tuple[RewardFunction | None, ...] = (None,)  # one plan for each; None is the problem's own reward


CASES: dict[str, Case] = {
    "inventory": Case(Inventory, steps=50_000),
    "inventory-stockout-fee": Case(Inventory, steps=50_000, rewards=(compute_stockout_fee_reward,)),
    "inventory-box": Case(partial(Inventory, use_box=True), steps=50_000),
    "maintenance-low-noise": Case(partial(Maintenance, sensor_noise=0.1), steps=30_000),
    "maintenance-high-noise": Case(partial(Maintenance, sensor_noise=0.3), steps=30_000),
    "clinical-log": Case(Clinical, episodes=3000),
    "clinical-log-partial-support": Case(partial(Clinical, full_support=False, death_reward=-1.0), episodes=3000),
    "thin-wall-maze": Case(ThinWallMaze, steps=50_000, rewards=MAZE_GOAL_REWARDS),
    "noise-bit-lock": Case(NoiseBitLock, episodes=2000),
    "tabular-survival-log": Case(TabularSurvival, episodes=10_000),
    "shaped-chain": Case(partial(ShapedChain, horizon=100, observation_noise=0.2), steps=30_000),
    "quadrant-reward": Case(QuadrantReward, steps=20_000),
    "random-truncation": Case(
        partial(NoisyChain, horizon=25, observation_noise=0.1, truncation_probability=0.03), steps=20_000
    ),
    "unobserved-key": Case(UnobservedKey, steps=20_000),
}


def learn_model(case: Case, problem: Problem, seed: int, **options: Any) -> fl.Model:
    if isinstance(problem, LoggedProblem):
        if case.episodes is None:
            raise ValueError("case.episodes must be set for a LoggedProblem, but is None")
        return fl.fit(problem.generate_log(case.episodes, seed), horizon=problem.horizon, seed=seed, **options)
    return fl.explore(partial(ProblemEnv, problem), steps=case.steps, episodes=case.episodes, seed=seed, **options)


def estimate_return(
    problem: Problem, policy: fl.Policy, reward: RewardFunction | None, max_standard_error: float, rng: Generator
) -> tuple[float, float]:
    """Return (mean return, standard error), from as many batches as `max_standard_error` requires."""

    def select_actions(states: Array, obs: Array, step: int) -> Array:
        return policy.batch(obs, step)

    returns = np.zeros(0)
    for _ in range(MAX_EVALUATION_BATCHES):
        returns = np.append(returns, sample_returns(problem, select_actions, reward, EVALUATION_BATCH_SIZE, rng))
        if (standard_error := float(stats.sem(returns))) <= max_standard_error:
            break
    return float(returns.mean()), standard_error


def measure_case(case: Case, seed: int, **options: Any) -> dict[str, Any]:
    """Learn, plan and evaluate `case`. `options` are keyword arguments of `fl.explore` or `fl.fit`.

    For several rewards, each figure is a mean over them, `policy` is the first plan and `policies` has all of them.
    `warnings` has the messages that learning and planning issued.
    """
    problem = case.make_problem()
    reference, random = np.array([problem.compute_baseline_returns(reward) for reward in case.rewards]).T
    scale = float((reference - random).mean())
    start_time = time.process_time()
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        model = learn_model(case, problem, seed, **options)
        policies = [model.plan(reward) for reward in case.rewards]
    seconds = time.process_time() - start_time
    rng, max_standard_error = np.random.default_rng([seed, 1]), MAX_SCORE_STANDARD_ERROR * scale
    plans = zip(policies, case.rewards, strict=True)
    achieved, errors = np.array([estimate_return(problem, *plan, max_standard_error, rng) for plan in plans]).T
    predicted = np.array([policy.value for policy in policies])
    return {
        "achieved": float(achieved.mean()),
        "predicted": float(predicted.mean()),
        "reference": float(reference.mean()),
        "random": float(random.mean()),
        "score": float((achieved - random).mean()) / scale,
        "prediction_error": float(np.abs(predicted - achieved).mean()) / scale,
        "seconds": seconds,
        "score_standard_error": float(np.linalg.norm(errors)) / len(errors) / scale,
        "warnings": [str(warning.message) for warning in recorded_warnings],
        "model": model,
        "policy": policies[0],
        "policies": policies,
        "returns": achieved,
        "standard_errors": errors,
    }


def run_case(name: str, seed: int = 0, **options: Any) -> dict[str, Any]:
    """Return the result of `measure_case` for `CASES[name]`."""
    return measure_case(CASES[name], seed, **options)

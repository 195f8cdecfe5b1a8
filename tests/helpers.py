"""Small envs and data sets that several test files use."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np

import flambe_rl as fl
from flambe_rl.data.spaces import Codec
from flambe_rl.models.finite import FiniteDynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.simulation.rollout import ActionChoice


class StepCountingWrapper(gym.Wrapper):
    """Counts resets and steps in `counters`, which all instances share."""

    def __init__(self, env, counters):
        super().__init__(env)
        self.counters = counters

    def reset(self, **options):
        self.counters["episodes"] += 1
        return super().reset(**options)

    def step(self, action):
        self.counters["steps"] += 1
        self.counters["actions"].append(int(action))
        return super().step(action)


def make_counters():
    return {"episodes": 0, "steps": 0, "actions": []}


class Corridor(gym.Env):
    """Positions 0..size-1. The last action moves right, the others left. Arriving at the end pays 1 and terminates.

    `encode_position(position)` is the observation, and `decode_action(action)` the index of an action.
    """

    def __init__(
        self, observation_space=None, encode_position=int, action_space=None, decode_action=int, size=5, horizon=8
    ):
        self.observation_space = observation_space or gym.spaces.Discrete(size)
        self.action_space = action_space or gym.spaces.Discrete(2)
        self.encode_position, self.decode_action, self.size, self.horizon = (
            encode_position,
            decode_action,
            size,
            horizon,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.steps = 0
        return self.encode_position(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        self.position = self.position + 1 if self.decode_action(action) == 1 else max(self.position - 1, 0)
        terminated = self.position == self.size - 1
        return self.encode_position(self.position), float(terminated), terminated, False, {}


def build_batch(x, action, x_next, num_actions, terminated=None):
    rows = np.arange(len(x))
    terminated = np.zeros(len(x), bool) if terminated is None else terminated
    return fl.Batch(
        np.concatenate([x, x_next]), rows, action, len(x) + rows, terminated, 0 * rows, rows, num_actions, rows
    )


def sample_lock_step(n, seed, **settings):
    """Uniform actions at a lock's first step, and which of them were right."""
    env = gym.make_vec("flambe_rl/Lock-v0", n, **settings)
    x, _ = env.reset(seed=seed)
    action = np.random.default_rng(seed).integers(env.rules.actions, size=n)
    x_next, *_, info = env.step(action)
    return build_batch(x, action, x_next, env.rules.actions), info["state"] < env.rules.live_states


def get_saved_bytes(model, directory):
    model.save(directory / "bytes.safetensors")
    return (directory / "bytes.safetensors").read_bytes()


def build_true_mdp(env):
    """The env's own factors as a learned MDP."""
    states = Codec.from_spaces(env.observation_space, env.action_space).enumerate_states()
    terminated = np.zeros(len(states), bool)
    steps = [
        FiniteDynamics((0, 0), phi, fl.Outcomes(states, terminated, mu))
        for phi, mu in zip(env.phi, env.mu, strict=True)
    ]
    return LowRankMDP(fl.Outcomes(states, terminated, env.start[None]), steps)


def enumerate_occupancies(env):
    """P(s_h, a_h) of every deterministic policy, by summing over all trajectories: shape (policies, H, S, K)."""
    horizon, states, actions = env.reward.shape
    policies = np.array(list(itertools.product(range(actions), repeat=horizon * states))).reshape(-1, horizon, states)
    result, policy_indices = np.zeros((len(policies), *env.reward.shape)), np.arange(len(policies))
    for path in itertools.product(range(states), repeat=horizon):
        actions_taken = policies[:, np.arange(horizon), path]
        probabilities = [env.kernel[h, path[h], actions_taken[:, h], path[h + 1]] for h in range(horizon - 1)]
        for h in range(horizon):
            result[policy_indices, h, path[h], actions_taken[:, h]] += env.start[path[0]] * np.prod(probabilities, 0)
    return result


class ScriptedEnv(gym.Env):
    """One observation. `rule(step, action, rng)` gives the reward, `terminated` and `truncated`."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, rule, horizon):
        self.rule, self.horizon = rule, horizon

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = -1
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, *self.rule(self.steps, action, self.np_random), {}


class FunctionBehavior:
    """A behavior policy that takes the actions `choose_actions(x, rng)` and never stops an episode."""

    def __init__(self, choose_actions):
        self.choose_actions = choose_actions

    def select_actions(self, x, step, member, rng):
        return ActionChoice(self.choose_actions(x, rng), np.ones(len(x), bool))


class HiddenBitEnv(gym.Env):
    """Step 1 pays 1 if the action at step 0 was `decode_bit(obs)`, and its observation shows whether it was.

    The first observation is Gaussian, so it has no clusters. A policy that cannot decode it returns 0.5.
    """

    action_space, horizon = gym.spaces.Discrete(2), 2

    def __init__(self, decode_bit, width):
        self.observation_space, self.decode_bit = gym.spaces.Box(-np.inf, np.inf, (width,)), decode_bit

    def sample_noise(self):
        return self.np_random.standard_normal(self.observation_space.shape, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first_obs, self.is_correct = self.sample_noise(), None
        return self.first_obs, {}

    def step(self, action):
        if self.is_correct is not None:
            return self.sample_noise(), float(self.is_correct), True, False, {}
        self.is_correct = bool(action == self.decode_bit(self.first_obs))
        return self.is_correct + self.sample_noise() / 10, 0.0, False, False, {}


def make_factory(env):
    """A factory of copies of `env`. Its episodes run in batches, several times faster than those of one instance."""
    return partial(copy.deepcopy, env)

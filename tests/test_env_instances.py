"""Env instances that share state, differ or drift, and the instance limit."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from chain_envs import Chain, EncodedChain, assert_solves_chain
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from helpers import FunctionBehavior, StepCountingWrapper, get_saved_bytes, make_counters

import flambe_rl as fl
from flambe_rl.numerics.independence import ContingencyTable
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import open_simulator
from flambe_rl.simulation.rollout import collect_rollouts


def collect_uniformly(env, seed=0, episodes=400, num_envs=None):
    """Rounds of 16 episodes with uniform actions, without the cost of fitting. Returns the spent budget."""
    budget = Budget(episodes)
    with open_simulator(env, num_envs=num_envs) as simulator:
        behavior = FunctionBehavior(lambda x, rng: rng.integers(simulator.codec.num_actions, size=len(x)))
        for round_index in range(episodes // 16):
            list(collect_rollouts(simulator, behavior, np.zeros(16, int), 8, budget, (seed, round_index)))
    return budget


class SimulatorClient(gym.Env):
    def __init__(self, simulator):
        self.reset, self.step, self.horizon = simulator.reset, simulator.step, 8
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space


class NoisyChain(EncodedChain):
    """Its observations have noise from `draw_noise(self)`."""

    def __init__(self, draw_noise=lambda env: env.np_random.normal(), **chain_args):
        space = spaces.Box(-np.inf, np.inf, (1,))
        super().__init__(space, lambda state: np.float32([state + 0.05 * draw_noise(self)]), **chain_args)


class GloballySeededChain(NoisyChain):
    """Seeds the global generator in `reset`, and draws from it an action-dependent number of times."""

    def __init__(self):
        super().__init__(lambda env: np.random.normal())  # noqa: NPY002

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def step(self, action):
        np.random.random(action)  # noqa: NPY002
        return super().step(action)


class SlipperyChain(Chain):
    """Ignores the seed of `reset`."""

    def __init__(self, rng, **chain_args):
        super().__init__(**chain_args)
        self.rng = rng

    def step(self, action):
        return super().step(action if self.rng.random() < 0.8 else self.rng.randrange(3))


class CyclingStartChain(Chain):
    def __init__(self, counter):
        super().__init__(size=40)
        self.counter = counter

    def reset(self, **arguments):
        self.initial_state = next(self.counter) % 30
        return super().reset(**arguments)


class RunningMeanObservation(gym.ObservationWrapper):
    total = sample_count = 0

    def observation(self, obs):
        self.total, self.sample_count = self.total + obs, self.sample_count + 1
        return obs - self.total / self.sample_count


class RunningScaleReward(gym.RewardWrapper):
    total = 1

    def reward(self, reward):
        self.total += reward
        return reward / self.total**0.5


def make_box_chain():
    return EncodedChain(spaces.Box(-9, 9, (1,)), lambda state: np.float32([state]))


INSTANCE_INDICES = count()


def get_instance_index():
    """Pickled by reference, so that worker threads share the counter."""
    return next(INSTANCE_INDICES)


def vary_instances(make_env):
    indices = count()
    return lambda: make_env(next(indices))


UNSOUND_ENVS = {
    "shared simulator": (lambda: partial(SimulatorClient, Chain()), "num_envs=1"),
    "shared noisy simulator": (lambda: partial(SimulatorClient, NoisyChain()), "num_envs=1"),
    "shared lake": (lambda: partial(SimulatorClient, gym.make("FrozenLake-v1")), "num_envs=1"),
    "shared by sub-envs": (lambda: SyncVectorEnv([partial(SimulatorClient, Chain())] * 4), "share state"),
    "layout": (lambda: vary_instances(lambda index: Chain(shift=index)), "fix its seed"),
    "noisy layout": (lambda: vary_instances(lambda index: NoisyChain(shift=index)), "fix its seed"),
    "sub-env layout": (lambda: SyncVectorEnv([vary_instances(lambda index: Chain(shift=index))] * 4), "fix its seed"),
    "unseeded layout": (
        lambda: vary_instances(lambda index: SlipperyChain(random.Random(index), shift=index)),
        "fix its seed",
    ),
    "running mean": (lambda: lambda: RunningMeanObservation(make_box_chain()), "statistics"),
    "running mean, one instance": (lambda: RunningMeanObservation(NoisyChain()), "statistics"),
    "running reward scale": (lambda: RunningScaleReward(Chain(size=3)), "the reward.*statistics"),
}
SOUND_ENVS = {
    "stochastic": lambda: "FrozenLake-v1",
    "noisy": lambda: NoisyChain,
    "unseeded": lambda: partial(SlipperyChain, random.Random(0)),
    "equal private seeds": lambda: lambda: SlipperyChain(random.Random(0)),
    "unseeded noise": lambda: partial(NoisyChain, lambda env, rng=random.Random(0): rng.gauss()),  # noqa: B008
    "global generator": lambda: GloballySeededChain,
    "global generator in sub-envs": lambda: SyncVectorEnv([GloballySeededChain] * 4),
    "cycling starts": lambda: partial(CyclingStartChain, count()),
    "not Markov": lambda: partial(EncodedChain, spaces.Discrete(2), lambda state: int(state > 1)),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", UNSOUND_ENVS)
def test_unsound_instances_are_rejected(name, seed):
    build_env, pattern = UNSOUND_ENVS[name]
    with pytest.raises(ValueError, match=pattern):
        collect_uniformly(build_env(), seed, episodes=800)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SOUND_ENVS)
def test_sound_instances_are_accepted_at_a_small_cost(name, seed):
    assert collect_uniformly(SOUND_ENVS[name](), seed).check_episodes <= 0.2 * 400


def test_deterministic_env_needs_no_replays():
    assert collect_uniformly(Chain).check_episodes == 0


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize(
    "make_env",
    [
        lambda index: Chain(size=6 - index % 2),
        lambda index: wrappers.TransformReward(Chain(), (index % 2 + 1.0).__mul__),
    ],
    ids=["last step", "reward only"],
)
def test_late_difference_is_rejected(make_env, worker_count):
    def make_instance():
        env = make_env(get_instance_index())
        env.observation_space = spaces.Discrete(6)
        return env

    with ThreadPoolExecutor(2) as executor, pytest.raises(ValueError, match="not copies of one MDP"):
        fl.explore(make_instance, steps=4000, horizon=8, executor=executor if worker_count else None)


def test_evaluate_rejects_a_shared_simulator_unless_num_envs_is_one():
    make_env = partial(SimulatorClient, Chain())
    policy = fl.explore(make_env, steps=1000, num_envs=1).plan()
    assert fl.evaluate(policy, make_env, episodes=20, num_envs=1).mean_return == 1
    with pytest.raises(ValueError, match="share state"):
        fl.evaluate(policy, make_env, episodes=20)


@pytest.mark.parametrize("steps", [20, 600])
def test_replays_count_against_the_budget(steps):
    counters = make_counters()
    model = fl.explore(lambda: StepCountingWrapper(gym.make("FrozenLake-v1"), counters), horizon=8, steps=steps)
    assert (model.summary.steps, model.summary.episodes) == (steps, counters["episodes"])
    assert counters["steps"] == steps
    assert 0.9 * steps <= len(model.transitions) <= steps - (steps > 20)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: wrappers.NormalizeObservation(make_box_chain()),
        lambda: wrappers.TimeLimit(wrappers.NormalizeReward(Chain()), 8),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([make_box_chain] * 2)),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Chain] * 2)),
        lambda: SyncVectorEnv([lambda: wrappers.NormalizeReward(Chain())] * 2),
    ],
)
def test_updating_normalization_is_rejected(make_env):
    with pytest.raises(ValueError, match=r"Normalize.*update_running_mean = False"):
        fl.explore(make_env, steps=100)


def test_frozen_normalization_is_accepted():
    env = wrappers.NormalizeObservation(make_box_chain())
    env.update_running_mean = False
    assert_solves_chain(fl.explore(env, steps=1000, classes=fl.Tabular()), env)


@pytest.mark.parametrize("seed", range(3))
def test_contingency_table_flags_only_dependent_outcomes(seed):
    rng, independent, dependent = np.random.default_rng(seed), ContingencyTable(), ContingencyTable()
    sources, draws = rng.integers(8, size=2000), rng.random(2000)
    assert not any(map(independent.add, sources, draws < 0.3))
    assert any(map(dependent.add, sources, draws < 0.3 + 0.3 * (sources % 2)))


class CountedLake(gym.Wrapper):
    open_count = peak_count = 0

    def __init__(self):
        super().__init__(gym.make("FrozenLake-v1", max_episode_steps=8))
        CountedLake.open_count += 1
        CountedLake.peak_count = max(CountedLake.peak_count, CountedLake.open_count)

    def close(self):
        CountedLake.open_count -= 1


@pytest.mark.parametrize("num_envs", [1, 3])
def test_num_envs_caps_instances_with_any_workers(num_envs, tmp_path):
    CountedLake.peak_count = 0
    explore = partial(fl.explore, CountedLake, steps=1000, num_envs=num_envs)
    with ThreadPoolExecutor(4) as executor:
        assert get_saved_bytes(explore(executor=executor), tmp_path) == get_saved_bytes(explore(), tmp_path)
    assert (CountedLake.peak_count, CountedLake.open_count) == (num_envs, 0)


def test_num_envs_counts_sub_envs():
    with open_simulator("flambe_rl/Lock-v0", num_envs=5) as simulator:
        assert (simulator.is_lockstep, simulator.count_envs(100)) == (True, 5)
    with pytest.raises(ValueError, match="num_envs is 2, but the vector env has 3"):
        collect_uniformly(SyncVectorEnv([Chain] * 3), num_envs=2)

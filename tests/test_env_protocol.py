"""Step limits, autoreset modes, native vector forms, and results that violate the Gymnasium API."""

from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from chain_envs import Chain, EncodedChain
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import Autoreset, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList
from helpers import FunctionBehavior, StepCountingWrapper, make_counters

import flambe_rl as fl
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import open_simulator
from flambe_rl.simulation.rollout import collect_rollouts

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*mission")


def assert_chain_transitions(env, shift=0, episodes=120, **simulate_args):
    """Follows the chain with some random actions, and compares every row with the true dynamics."""
    terminated_count = 0
    with open_simulator(env, **simulate_args) as simulator:

        def decode_states(x):
            return np.ravel(simulator.codec.decode(x)).astype(int)

        behavior = FunctionBehavior(lambda x, rng: (decode_states(x) + shift + (rng.random(len(x)) < 0.2)) % 3)
        for run, _ in collect_rollouts(simulator, behavior, np.zeros(episodes, int), 8, Budget(), (0,)):
            state, next_state = (decode_states(run.observations[rows]) for rows in (run.source_index, run.target_index))
            expected_state = np.where(run.action == (state + shift) % 3, state + 1, 0)
            expected_rows = [expected_state, expected_state == 5, expected_state == 5]
            np.testing.assert_array_equal([next_state, run.reward, run.terminated], expected_rows)
            terminated_count += run.terminated.sum()
    assert terminated_count > 0


class VectorChain(VectorEnv):
    """Resets each sub-env in the step that terminates it."""

    horizon = 8

    def __init__(self, num_envs, mode=AutoresetMode.SAME_STEP, has_final_obs=True, **_ignored_args):
        self.num_envs, self.has_final_obs = num_envs, has_final_obs
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.single_observation_space, self.single_action_space = spaces.Discrete(6), spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.states = np.zeros(self.num_envs, int)
        return self.states, {}

    def step(self, actions):
        final_states = np.where(actions == self.states % 3, self.states + 1, 0)
        terminated = final_states == 5
        self.states = np.where(terminated, 0, final_states)
        info = {"final_obs": final_states, "_final_obs": terminated} if self.has_final_obs else {}
        return self.states, terminated.astype(float), terminated, np.zeros(self.num_envs, bool), info


def make_buffered_chain():
    buffer = np.zeros(1, np.float32)
    return EncodedChain(spaces.Box(0, 9, (1,)), lambda state: np.copyto(buffer, state) or buffer)


@pytest.mark.parametrize(
    "make_env",
    [
        partial(VectorChain, 4, None),
        partial(VectorChain, 4, AutoresetMode.NEXT_STEP),
        partial(SyncVectorEnv, [make_buffered_chain] * 4, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: DictInfoToList(SyncVectorEnv([Chain] * 4, autoreset_mode=AutoresetMode.SAME_STEP)),
        partial(AsyncVectorEnv, [Chain] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: Autoreset(Chain()),
    ],
)
def test_final_observations_are_correct(make_env):
    assert_chain_transitions(make_env, episodes=40)


@pytest.mark.parametrize(
    "make_env",
    [
        *(partial(VectorChain, 4, mode, has_final_obs=False) for mode in (None, *AutoresetMode)),
        partial(AsyncVectorEnv, [make_buffered_chain] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        partial(AsyncVectorEnv, [Chain], shared_memory=False),
    ],
)
def test_lost_final_observations_are_rejected(make_env):
    with pytest.raises(ValueError, match="autoreset"):
        fl.explore(make_env, steps=3000, classes=fl.Tabular())


def test_id_uses_its_vector_form_only_with_arguments_that_the_form_names(monkeypatch):
    monkeypatch.setitem(gym.registry, "Dual-v0", EnvSpec("Dual-v0", Chain, vector_entry_point=VectorChain))
    assert_chain_transitions("Dual-v0", shift=1, env_args={"shift": 1})
    for name, env_args in (("Dual-v0", {}), ("CartPole-v1", {"disable_env_checker": True})):
        with open_simulator(name, env_args) as simulator:
            assert simulator.is_lockstep


class ActionRepeat(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        self.env.step(action)
        return self.env.step(action)


def make_long_chain(limit):
    return TimeLimit(Chain(size=100), limit)


@pytest.mark.parametrize(
    ("make_env", "expected_horizon"),
    [
        (lambda: TimeLimit(make_long_chain(40), 200), 40),
        (lambda: TimeLimit(make_long_chain(200), 40), 40),
        (lambda: ActionRepeat(make_long_chain(80)), 27),
        (lambda: TimeLimit(ActionRepeat(make_long_chain(80)), 20), 20),
        (lambda: SyncVectorEnv([lambda: ActionRepeat(make_long_chain(60))] * 2), 20),
        (lambda: AsyncVectorEnv([partial(make_long_chain, 40)]), 40),
        (lambda: AsyncVectorEnv([lambda: TimeLimit(ActionRepeat(make_long_chain(60)), 50)]), 20),
        ("minigrid:MiniGrid-Empty-5x5-v0", 100),
    ],
)
def test_default_horizon_is_the_effective_step_limit(make_env, expected_horizon):
    with open_simulator(make_env) as simulator:
        assert simulator.resolve_horizon(None) == expected_horizon


def test_measuring_the_step_limit_counts_against_the_budget():
    counters = make_counters()
    model = fl.explore(lambda: StepCountingWrapper(ActionRepeat(make_long_chain(12)), counters), steps=100)
    assert (model.horizon, model.summary.steps, model.summary.episodes) == (4, counters["steps"], counters["episodes"])


class MalformedChain(Chain):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def step(self, action):
        return self.transform(super().step(action))


def replace_value(index, convert):
    return partial(MalformedChain, lambda result: (*result[:index], convert(result[index]), *result[index + 1 :]))


class LegacyResetChain(Chain):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


FORMS = {
    "single": lambda make_env: make_env,
    "sub-env": lambda make_env: lambda: SyncVectorEnv([make_env] * 2),
    "wrapped": lambda make_env: lambda: gym.wrappers.TransformObservation(TimeLimit(make_env(), 8), int, None),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("make_env", "pattern"),
    [
        (partial(MalformedChain, lambda result: (*result[:3], {})), "5 values.*truncated"),
        (LegacyResetChain, r"2 values \(observation, info\)"),
        *((replace_value(1, lambda _, value=value: value), "reward") for value in (None, [1, 0], np.nan, "1", 1e39)),
        (replace_value(1, lambda _: 2**53 + 1), "reward is 9007199254740993"),
        (replace_value(2, lambda _: 0.5), "terminated must be a boolean"),
        (replace_value(3, str), "truncated must be one boolean"),
    ],
)
def test_api_violation_is_named(make_env, pattern, form):
    with pytest.raises((TypeError, ValueError), match=pattern):
        fl.explore(FORMS[form](make_env), steps=100)


@pytest.mark.parametrize("form", ["single", "sub-env"])
@pytest.mark.parametrize(
    ("index", "convert"), [(1, np.atleast_1d), (1, Fraction), (1, np.float32), (2, np.atleast_1d), (2, int), (3, float)]
)
def test_unambiguous_values_are_read_correctly(index, convert, form):
    assert_chain_transitions(FORMS[form](replace_value(index, convert)), episodes=10)


def test_legacy_env_object_is_named():
    legacy_class = type("LegacyEnv", (), {"reset": None, "step": None})
    for env in (legacy_class, legacy_class()):
        with pytest.raises(TypeError, match="legacy gym API"):
            fl.explore(env, steps=10)

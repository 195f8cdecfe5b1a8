"""Sound inputs that resemble the faults which the boundaries check for."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
from chain_envs import Chain, EncodedChain

import flambe_rl as fl
from flambe_rl.credentials import is_credential

UNBOUNDED_BOX = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)


class ExogenousChain(Chain):
    """Also shows a signal that `update_signal(env)` advances, and that no reset clears."""

    def __init__(self, update_signal):
        super().__init__(size=3)
        self.observation_space, self.update_signal, self.signal, self.clock = UNBOUNDED_BOX, update_signal, 0.0, 0

    def get_observation(self):
        self.signal, self.clock = self.update_signal(self), self.clock + 1
        return np.float32([self.state, self.signal])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["seeded", "unseeded", "series"])
def test_signal_that_persists_across_resets_is_no_drift(kind, seed):
    rng = random.Random(seed)
    update_signal = {
        "seeded": lambda env: 0.9 * env.signal + 0.1 * env.np_random.normal(),
        "unseeded": lambda env: 0.99 * env.signal + 0.1 * rng.gauss(),
        "series": lambda env: np.sin(env.clock / 100),
    }[kind]
    model = fl.explore(lambda: ExogenousChain(update_signal), steps=3000, seed=seed, classes=fl.Tabular())
    assert model.summary.transitions > 2500


def test_starts_from_a_shared_schedule_are_accepted():
    schedule = itertools.cycle([0, 1])

    class ScheduledChain(Chain):
        def reset(self, **arguments):
            self.initial_state = next(schedule)
            return super().reset(**arguments)

    assert fl.evaluate(fl.explore(ScheduledChain, steps=3000).plan(), Chain, episodes=1).mean_return == 1


@pytest.mark.parametrize(("key", "value"), [("terminal_observation", 2), ("final_observation", True)])
def test_info_does_not_replace_a_transformed_observation(key, value):
    class ReportingChain(Chain):
        def step(self, action):
            return *super().step(action)[:4], {key: value}

    env = gym.wrappers.TransformObservation(ReportingChain(size=3), lambda state: 7 - state, gym.spaces.Discrete(8))
    log = fl.explore(env, steps=200).transitions
    assert set(log.next_obs[log.terminated]) == {5}


def test_horizon_attribute_wins_over_max_steps():
    env = Chain(size=3, horizon=3)
    env.max_steps, env.step_count = 2, 0
    assert fl.explore(env, steps=60).horizon == 3


def test_large_measurement_is_rounded_to_float32():
    env = EncodedChain(UNBOUNDED_BOX, lambda state: np.array([state, 20551753.8 + 1000 * state]), size=3)
    assert fl.evaluate(fl.explore(env, steps=300).plan(), env, episodes=1).mean_return == 1


def test_fractional_timestamps_that_float32_would_merge_are_refused():
    episode = {"observations": np.c_[np.zeros(5), 1.7e9 + np.arange(5) + 0.5], "actions": [0] * 4}
    episode |= {"rewards": [0] * 4, "terminations": [0] * 4}
    with pytest.raises(ValueError, match="float64"):
        fl.Transitions.from_episodes([episode], UNBOUNDED_BOX, gym.spaces.Discrete(2))


@pytest.mark.parametrize(("observations", "fill_reward"), [([3, 3], 1), ([3, 3], -1), ([0, 0], 0)])
def test_padding_with_arbitrary_actions_is_removed(observations, fill_reward):
    episode = {"observations": [0, 1, 3, *observations], "actions": [1, 1, 0, 1], "terminations": [0, 1, 1, 1]}
    episode["rewards"] = [0, 1, fill_reward, fill_reward]
    assert len(fl.Transitions.from_episodes([episode], gym.spaces.Discrete(4), gym.spaces.Discrete(2))) == 2


def test_one_step_episodes_of_zeros_are_not_padding():
    flags, spaces = [1, 0] * 4, {"observation_space": gym.spaces.Discrete(2), "action_space": gym.spaces.Discrete(2)}
    log = fl.Transitions(
        obs=[0] * 8, action=flags, reward=flags, next_obs=flags, terminated=flags, step=[0] * 8, **spaces
    )
    assert len(log) == 8


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        *((key, "abcdefghijklmnopqrst", True) for key in ("use_auth_token", "start_password", "dbpass", "openai_key")),
        *((key, "abcdef", True) for key in ("secret_id", "token_read")),
        *(("obs_key", value, False) for value in ("agentPos", "camera_10", "RGB")),
        ("key", "C#", False),
        ("agent_token", "X", False),
        ("max_password_length", 4096, False),
    ],
)
def test_credentials_are_told_from_lookup_keys(key, value, expected):
    assert is_credential(key, value) == expected

"""What a log contributes: its transitions at all steps, and a start distribution only in place of an env's."""

from functools import partial

import numpy as np
import pytest
from chain_envs import Chain
from gymnasium import spaces

import flambe_rl as fl
from flambe_rl.models.mdp import estimate_start_distribution


class RandomStart(Chain):
    """One step, which pays 1 if the episode starts in state 1."""

    def __init__(self, probability):
        super().__init__(size=3, horizon=1)
        self.probability = probability

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.random() < self.probability)
        return self.state, {}

    def step(self, action):
        return 2, float(self.state), True, False, {}


def build_log(episode_count, length, noise=0.0, shift_from=np.inf, reward_until=np.inf):
    """Random actions in a chain of 4 states that does not terminate. Its last state pays 1 and leads to state 0."""
    rng = np.random.default_rng(0)
    action, state = rng.integers(2, size=(length, episode_count)), np.zeros((length + 1, episode_count), int)
    for h in range(length):
        state[h + 1] = (state[h] + 1) % 4 * (action[h] == (state[h] + (h >= shift_from)) % 2)
    obs = np.eye(4, dtype=np.float32)[state] + rng.normal(0, noise, (*state.shape, 4)).astype(np.float32)
    step = np.arange(length).repeat(episode_count)
    return fl.Transitions(
        obs=obs[:-1].reshape(-1, 4) if noise else state[:-1].ravel(),
        action=action.ravel(),
        reward=(state[1:].ravel() == 3) * (step < reward_until),
        next_obs=obs[1:].reshape(-1, 4) if noise else state[1:].ravel(),
        terminated=np.zeros(len(step), bool),
        step=step,
        observation_space=spaces.Box(-np.inf, np.inf, (4,)) if noise else spaces.Discrete(4),
        action_space=spaces.Discrete(2),
    )


@pytest.mark.parametrize("budget", [{"steps": 300}, {"schedule": fl.Adaptive(visits=2)}])
@pytest.mark.parametrize("uses_model", [False, True])
def test_start_distribution_is_that_of_the_env(budget, uses_model):
    model = fl.explore(partial(RandomStart, 0.9), steps=200)
    start = model if uses_model else model.transitions
    assert fl.explore(partial(RandomStart, 0), start=start, **budget).mdp.start.x.argmax(1).tolist() == [0]


def test_continued_model_keeps_its_sample_of_resets():
    make_env = partial(RandomStart, 0.3)
    model = fl.explore(make_env, steps=2000)
    assert fl.explore(make_env, start=model, steps=2003).plan().value == pytest.approx(model.plan().value, abs=0.002)


def test_thinning_does_not_skew_the_start_distribution():
    model = fl.explore(partial(RandomStart, 0.1), steps=6000, memory=2**16)
    assert model.summary.transitions < model.summary.steps
    assert model.plan().value == pytest.approx(0.1, abs=0.03)
    assert fl.fit(model.transitions).plan().value == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("width", [1, 1024])
def test_start_distribution_is_unbiased_for_sorted_and_periodic_rows(width):
    x = np.arange(4096, dtype=np.float32)[:, None].repeat(width, 1)
    start = estimate_start_distribution(x)
    assert start.mu[0] @ (start.x[:, 0] >= 2048) == pytest.approx(0.5, abs=0.06)
    assert start.mu[0] @ (start.x[:, 0] % 2) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("episode_count", "length", "noise", "horizon", "expected_value"),
    [(1, 40_000, 0, 7, 2), (1, 3000, 0.05, 7, 2), (100, 20, 0, 3, 1), (1, 500, 0, 1, 0)],
)
@pytest.mark.filterwarnings("ignore:the reward is 0")
def test_stationary_model_is_fitted_to_rows_beyond_the_horizon(episode_count, length, noise, horizon, expected_value):
    log = build_log(episode_count, length, noise)
    model = fl.fit(log, horizon=horizon, classes=[fl.Tabular(), fl.Gaussian()])
    assert model.summary.stationary
    assert model.summary.transitions == len(model.transitions) == len(log)
    assert model.plan().value == pytest.approx(expected_value, abs=0.1)


def test_explore_keeps_logged_rows_beyond_the_horizon():
    log = fl.explore(Chain, steps=1000).transitions
    model = fl.explore(Chain, start=log, horizon=3, steps=50)
    assert model.summary.transitions == len(model.transitions) == len(log) + model.summary.steps
    assert model.summary.history[-1].depth == 3


@pytest.mark.parametrize(("shift_from", "stationary"), [(7, True), (3, False)])
def test_other_dynamics_beyond_the_horizon_are_not_fitted(shift_from, stationary):
    log = build_log(300, 30, shift_from=shift_from)
    model = fl.fit(log, horizon=7)
    assert model.summary.stationary == stationary
    assert model.plan().value == pytest.approx(2, abs=0.01)
    assert len(model.transitions) == len(log)
    assert model.summary.transitions == 300 * 7


def test_other_rewards_beyond_the_horizon_do_not_change_the_value():
    assert fl.fit(build_log(300, 30, reward_until=7), horizon=7).plan().value == pytest.approx(2, abs=0.02)


def test_episode_beyond_the_horizon_limit_requires_a_horizon():
    with pytest.raises(ValueError, match=r"10,001 steps.*pass horizon"):
        fl.fit(build_log(1, 10_001))

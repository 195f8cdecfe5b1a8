"""Peak allocations on inputs for which a quadratic buffer would take several times the asserted bound."""

import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from chain_envs import EncodedChain, assert_solves_chain
from gymnasium import spaces

import flambe_rl as fl
from flambe_rl.learning.coverage import CoverageStatistics
from flambe_rl.networks import training

STATE_COUNT = 3000


class RingEnv(gym.Env):
    """Starts in state 0, which leads to any state. Every other state advances by `action`."""

    observation_space, action_space, horizon = spaces.Discrete(STATE_COUNT), spaces.Discrete(2), 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        self.state = int((self.state + action) % STATE_COUNT if self.state else self.np_random.integers(STATE_COUNT))
        return self.state, 1.0, False, False, {}


def call_within_memory(max_mebibytes, function, *args, **kwargs):
    tracemalloc.start()
    try:
        result = function(*args, **kwargs)
        assert tracemalloc.get_traced_memory()[1] / 2**20 < max_mebibytes
    finally:
        tracemalloc.stop()
    return result


@pytest.fixture(scope="module")
def ring_log():
    """Each state and action once as an outcome of state 0, and three times as a source."""
    states, actions = np.tile(np.arange(STATE_COUNT), 8), np.repeat(np.arange(8) % 2, STATE_COUNT)
    is_first_step = np.repeat(np.arange(8) < 2, STATE_COUNT) | (states == 0)
    return fl.Transitions(
        obs=np.where(is_first_step, 0, states),
        action=actions,
        reward=np.ones(len(states)),
        next_obs=np.where(is_first_step, states, (states + actions) % STATE_COUNT),
        terminated=np.zeros(len(states), bool),
        step=np.where(is_first_step, 0, 1),
        observation_space=RingEnv.observation_space,
        action_space=RingEnv.action_space,
    )


def test_dense_row_is_stored_once(ring_log):
    call = partial(call_within_memory, 32)
    classes = [fl.Tabular(), fl.Tabular()]  # two classes, so that held-out rows are scored
    model = call(fl.fit, ring_log, horizon=2, stationary=True, classes=classes)
    policy = call(model.plan, lambda obs, action, next_obs, step: (next_obs >= STATE_COUNT // 2) & (step == 0))
    assert policy.value == pytest.approx(0.5, abs=0.02)
    zeros = np.zeros(5000, int)
    for each_policy in (policy, call(model.plan)):
        assert call(each_policy.batch, zeros, 0).shape == zeros.shape
    assert call(model.sample, zeros, zeros, 0, seed=0)[0].mean() == pytest.approx(STATE_COUNT / 2, rel=0.05)


def test_audit_is_linear_in_state_count(ring_log):
    model = fl.fit(ring_log, horizon=2, stationary=True, classes=fl.Tabular())
    assert not call_within_memory(24, fl.audit, model, RingEnv, episodes=200).flagged


def test_sampling_from_factored_model_does_not_copy_emissions(ring_log):
    model = fl.fit(ring_log, horizon=2, stationary=True, classes=fl.Factored(), rank=1)
    states = np.arange(STATE_COUNT)
    assert len(set(call_within_memory(8, model.sample, states, states % 2, 0, seed=0)[0])) > STATE_COUNT / 2


def test_wide_observations_are_not_copied_for_each_row():
    frames = np.random.default_rng(0).integers(256, size=(3, 100_000), dtype=np.uint8)
    make_env = partial(EncodedChain, spaces.Box(0, 255, (100_000,), np.uint8), frames.__getitem__, size=3, horizon=4)
    assert_solves_chain(call_within_memory(128, fl.explore, make_env, steps=160, stationary=True), make_env)


def test_training_pads_wide_observations_by_data_size(monkeypatch):
    row_counts = []

    def record_row_counts(objective, parameters, train_rows, test_rows, batches, jitter):
        row_counts.extend([len(train_rows.x), len(test_rows.x), batches.shape[1], len(jitter) // 2])
        return parameters, 0.0

    monkeypatch.setattr(training, "train_epoch", record_row_counts)
    rng, space = np.random.default_rng(0), spaces.Box(0, 1, (40_000,))
    make_env = partial(EncodedChain, space, lambda state: rng.random(40_000, np.float32), size=3, horizon=1)
    fl.explore(make_env, steps=20, classes=fl.Neural())
    assert max(row_counts) == 64


def test_coverage_statistics_of_many_actions_use_blocks():
    rng = np.random.default_rng(0)
    codes, actions = rng.random((10_000, 16), np.float32), rng.integers(256, size=10_000)
    statistics = call_within_memory(32, CoverageStatistics.from_codes, codes, actions, 256)
    np.testing.assert_allclose(statistics.counts[:, 7], codes[actions == 7].sum(0), rtol=1e-4)
    np.testing.assert_allclose(statistics.gram[..., 7], codes[actions == 7].T @ codes[actions == 7], rtol=1e-4)

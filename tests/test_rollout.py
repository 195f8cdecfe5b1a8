import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import Corridor, FunctionBehavior, StepCountingWrapper, make_counters

import flambe_rl as fl
from flambe_rl.data.store import TransitionStore
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import open_simulator
from flambe_rl.simulation.rollout import collect_rollouts

FORMS = {
    "factory": lambda make_env: make_env,
    "env": lambda make_env: make_env(),
    "factory of one env": lambda make_env: (lambda env: lambda: env)(make_env()),
    **{
        mode.name: lambda make_env, mode=mode: SyncVectorEnv([make_env] * 6, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


UNIFORM_BEHAVIOR = FunctionBehavior(lambda x, rng: rng.integers(2, size=len(x)))


def collect_store(env, episodes, horizon, budget=None):
    with open_simulator(env) as simulator:
        store = TransitionStore(simulator.codec, horizon)
        for rollout, _ in collect_rollouts(
            simulator, UNIFORM_BEHAVIOR, np.zeros(episodes, int), horizon, budget or Budget(), (0,)
        ):
            store.add_rollout(rollout, 0)
    return store


@pytest.mark.parametrize("form", FORMS)
def test_stored_rows_equal_env_transitions(form):
    counters, budget = make_counters(), Budget()
    store = collect_store(
        FORMS[form](lambda: StepCountingWrapper(gym.wrappers.TimeLimit(Corridor(size=4), 8), counters)), 90, 8, budget
    )
    data = store.get_batch(np.arange(len(store)))
    state, next_state = store.codec.decode(data.x), store.codec.decode(data.x_next)
    np.testing.assert_array_equal(next_state, np.where(data.action == 1, state + 1, np.maximum(state - 1, 0)))
    np.testing.assert_array_equal(data.terminated, next_state == 3)  # also at the last step, where it is truncated too
    np.testing.assert_array_equal(store["reward"], next_state == 3)
    assert (state <= data.step).all()
    assert (data.terminated & (data.step == 7)).any()
    assert len(store) == budget.steps == counters["steps"]
    assert len(store.observations) == 4


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("budget", [{"episodes": 77}, {"steps": 501}, {"episodes": 50, "steps": 203}])
def test_budgets_are_hard_caps(form, budget):
    counters = make_counters()
    summary = fl.explore(FORMS[form](lambda: StepCountingWrapper(Corridor(), counters)), **budget).summary
    assert summary.steps == counters["steps"] <= budget.get("steps", np.inf)
    assert summary.episodes <= budget.get("episodes", np.inf)
    assert summary.stopped == "the budget is spent"
    if form != "SAME_STEP":  # which resets an env after its last step, whether or not it is stepped again
        assert summary.episodes == counters["episodes"]


def test_native_vector_env_with_terminations():
    store = collect_store("CartPole-v1", 40, 30)
    data = store.get_batch(np.arange(len(store)))
    np.testing.assert_allclose(data.x_next[:, 0], data.x[:, 0] + 0.02 * data.x[:, 1], atol=1e-5)
    assert data.terminated.any()
    assert np.abs(data.x[data.step == 0]).max() <= 0.05


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_vector_envs_give_their_horizon(mode):
    for name, horizon in (("flambe_rl:flambe_rl/Lock-v0", 10), ("CartPole-v1", 500)):
        vector_args = {"vector_kwargs": {"context": "spawn"}} if mode == "async" else {}
        env = gym.make_vec(name, 2, mode, **vector_args)
        with open_simulator(env) as simulator:
            assert simulator.step_limit == horizon
        env.close()


def test_episodes_have_independent_seeds():
    starts = collect_store(lambda: gym.make("flambe_rl/Lock-v0"), 100, 1).starts
    assert len(np.unique(starts, axis=0)) == 100


def test_budget_below_the_vector_envs_size_is_rejected():
    with pytest.raises(ValueError, match="has 6 envs"):
        fl.explore(SyncVectorEnv([Corridor] * 6), episodes=5)


def test_undeclared_truncation_shortens_horizon():
    class TruncatingCorridor(Corridor):
        def step(self, action):
            obs, reward, terminated, _, info = super().step(action)
            return obs, reward, terminated, self.steps == 3, info

    model = fl.explore(TruncatingCorridor, stationary=False)
    assert (model.horizon, model.summary.stopped, model.plan().value) == (3, "nothing is left to cover", 0)


def test_dropping_rows_keeps_the_others_intact():
    store = collect_store("flambe_rl/Lock-v0", 50, 10)
    rows = np.arange(0, len(store), 3)
    original_batch, starts, original_bytes = store.get_batch(rows), store.starts, store.nbytes
    x, x_next = original_batch.x, original_batch.x_next
    store.keep_rows(rows)
    kept_batch = store.get_batch(np.arange(len(store)))
    for new, old in (
        (kept_batch.x, x),
        (kept_batch.x_next, x_next),
        (kept_batch.action, original_batch.action),
        (store.starts, starts),
    ):
        np.testing.assert_array_equal(new, old)
    assert store.nbytes < 0.8 * original_bytes


def test_initial_observations_respect_memory_limit():
    rng = np.random.default_rng(0)
    env = Corridor(gym.spaces.Box(0, 1, (512,)), lambda p: rng.random(512), horizon=1)
    model = fl.explore(env, schedule=fl.Paper(1500, 1), memory=2**20, classes=fl.Gaussian())
    assert model.transitions.log.observations.nbytes < 2**20

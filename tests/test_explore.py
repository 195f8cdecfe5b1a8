from dataclasses import dataclass

import gymnasium as gym
import locks
import numpy as np
import pytest
from helpers import Corridor, StepCountingWrapper, get_saved_bytes, make_counters

import flambe_rl as fl
from flambe_rl.data.store import TransitionStore


def measure_opening_rate(model, env, **options):
    return (fl.evaluate(model.plan(), env, episodes=400, **options).returns >= 1).mean()


@pytest.mark.parametrize("planner", [fl.Elliptical(), fl.Simplex()], ids=["elliptical", "simplex"])
@pytest.mark.parametrize("kind", ["", "Distractor", "Dense"])
def test_long_locks_are_solved(kind, planner):
    env, env_args = f"flambe_rl/{kind}Lock-v0", {"horizon": 12, "combination_seed": 5}
    model = fl.explore(env, env_args=env_args, episodes=5000, planner=planner)
    result = fl.evaluate(model.plan(), env, env_args=env_args)
    assert result.mean_return == pytest.approx(2.1 if kind == "Dense" else 1, abs=0.03)
    assert result.predicted_return == pytest.approx(result.mean_return, abs=0.05)
    assert model.summary.ranks == [2] * 12
    assert model.summary.history[-1].depth == 12
    assert model.summary.history[-1].likelihood > 0.03


@pytest.mark.parametrize(
    "name", ["5 live states, 6 actions", "mixed units and offsets", "tanh network", "dying terminates", "12×12 image"]
)
def test_lock_variants_are_solved(name):
    env = locks.make_disguised_lock(name, 6, 11)
    assert measure_opening_rate(fl.explore(env, episodes=3000), env) >= 0.95


@pytest.mark.parametrize("function_class", [fl.Neural(), fl.Neural(hidden=32)], ids=lambda c: c.name)
def test_each_neural_class_solves_lock(function_class, make_lock):
    model = fl.explore(make_lock, episodes=2500, classes=function_class)
    assert set(model.summary.classes) == {function_class.name}
    assert measure_opening_rate(model, make_lock) >= 0.95


@pytest.mark.parametrize("planner", [fl.Elliptical(beta=0.3), fl.Simplex()], ids=["elliptical", "simplex"])
def test_paper_schedule_solves_lock(planner):
    """Under uniform actions, about 1 of the last step's 4,200 episodes would start it in a live state."""
    env, env_args = "flambe_rl/Lock-v0", {"horizon": 7, "actions": 4}
    model = fl.explore(
        env, env_args=env_args, schedule=fl.Paper(n=600, rounds=7), planner=planner, classes=fl.Gaussian()
    )
    assert (model.summary.episodes, model.summary.stopped) == (600 * 7 * 7, "all rounds done")
    assert [dynamics.visits.sum() for dynamics in model.mdp.steps] == pytest.approx([600 * 7] * 7, rel=1e-3)
    assert measure_opening_rate(model, env, env_args=env_args) >= 0.95


@pytest.mark.parametrize("name", ["flambe_rl/Lock-v0", "FrozenLake-v1"])
def test_exploration_is_independent_of_reward(name):
    def collect_actions(transform):
        counters = make_counters()
        fl.explore(
            lambda: StepCountingWrapper(gym.wrappers.TransformReward(gym.make(name), transform), counters),
            horizon=4,
            episodes=700,
        )
        return counters["actions"]

    rng = np.random.default_rng(0)
    assert collect_actions(lambda r: r) == collect_actions(lambda r: 100 * rng.standard_normal() - r)


def test_model_bytes_are_determined_by_seed(tmp_path):
    def explore_to_bytes(seed):
        options = {"env_args": {"horizon": 3}, "episodes": 600, "classes": [fl.Gaussian(), fl.Neural()]}
        return get_saved_bytes(fl.explore("flambe_rl/SimplexLock-v0", seed=seed, **options), tmp_path)

    assert explore_to_bytes(1) == explore_to_bytes(1) != explore_to_bytes(2)


def test_lock_is_solved_within_memory_limit(monkeypatch):
    sizes, add_rollout = [], TransitionStore.add_rollout
    monkeypatch.setattr(
        TransitionStore,
        "add_rollout",
        lambda self, *env_args: (sizes.append(self.nbytes), add_rollout(self, *env_args)),
    )
    model = fl.explore("flambe_rl/Lock-v0", episodes=6000, memory=2**21)
    assert 2**20 < max(sizes) <= 2**21
    assert model.summary.stopped == "the store is full"
    assert measure_opening_rate(model, "flambe_rl/Lock-v0") >= 0.95


def test_frozen_lake_with_no_settings():
    model = fl.explore("FrozenLake-v1")
    assert (model.summary.stationary, model.summary.stopped) == (True, "nothing is left to cover")
    assert fl.evaluate(model.plan(), "FrozenLake-v1", episodes=500).mean_return > 0.6


def test_step_dependent_dynamics_are_not_stationary():
    class StepDependentCorridor(Corridor):
        def step(self, action):
            return super().step(1 - action if self.steps == 2 else action)

    model = fl.explore(lambda: StepDependentCorridor(horizon=4), episodes=500)
    assert not model.summary.stationary
    assert fl.evaluate(model.plan(), lambda: StepDependentCorridor(horizon=4)).mean_return == 1


@pytest.mark.parametrize("budget", [{"episodes": 1}, {"steps": 1}, {"steps": 7}, {"episodes": 9}])
@pytest.mark.parametrize("name", ["flambe_rl/Lock-v0", "FrozenLake-v1", "CartPole-v1"])
def test_tiny_budget_still_gives_a_usable_model(name, budget):
    policy = fl.explore(name, horizon=10, **budget).plan()
    assert np.isfinite([policy.value, fl.evaluate(policy, name, episodes=2).mean_return]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"rank": 0}, "rank must be"),
        ({"horizon": 11}, "ends its episodes after 10 steps"),
        ({"planner": "simplex"}, "instance of Planner"),
        ({"classes": fl.Gaussian}, "instance of FunctionClass"),
    ],
)
def test_invalid_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.explore("flambe_rl/Lock-v0", **options)


@dataclass(frozen=True)
class DisplacementDynamics(fl.Dynamics):
    """A user's own model of the corridor: each action moves by a fixed amount."""

    displacements: np.ndarray
    outcomes: fl.Outcomes

    def features(self, x):
        return np.eye(5)[np.clip(x.argmax(1)[:, None] + self.displacements, 0, 4)]

    def emissions(self, x_next, terminated):
        return x_next


class DisplacementClass(fl.FunctionClass):
    def fit(self, data, context):
        observed_displacements = data.x_next.argmax(1) - data.x.argmax(1)
        displacements = np.array([np.sign(observed_displacements[data.action == a].sum()) for a in range(2)])
        return DisplacementDynamics(displacements, fl.Outcomes(np.eye(5, dtype=np.uint8), np.arange(5) == 4, np.eye(5)))


def test_user_class_explores_plans_samples_and_reloads(tmp_path):
    fl.explore(Corridor, episodes=300, classes=DisplacementClass(), stationary=True).save(tmp_path / "model")
    with pytest.raises(ValueError, match="like=DisplacementDynamics"):
        fl.load(tmp_path / "model")
    model = fl.load(tmp_path / "model", like=DisplacementDynamics)
    assert fl.evaluate(model.plan(lambda obs, action, next_obs, step: next_obs == 4), Corridor).mean_return == 1
    next_obs, terminated = model.sample([3, 3], [0, 1], 0)
    assert (next_obs.tolist(), terminated.tolist()) == ([2, 4], [False, True])


@pytest.mark.parametrize("terminates_on_failure", [True, False])
def test_one_constant_observation_does_not_imply_finite_env(terminates_on_failure):
    emit_noisy = locks.build_one_hot_emission(3, 5, None)

    def make_env():
        return locks.LockEmissionWrapper(
            lambda state, h, rng: emit_noisy(state, h, rng) * (state < 2), terminates_on_failure, horizon=5
        )

    assert measure_opening_rate(fl.explore(make_env, episodes=2000), make_env) >= 0.95

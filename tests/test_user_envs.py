from functools import partial

import equinox as eqx
import gymnasium as gym
import jax
import locks
import numpy as np
import pytest
import third_party_envs
from gymnasium import spaces
from helpers import Corridor, HiddenBitEnv, ScriptedEnv, make_factory

import flambe_rl as fl


@pytest.fixture(scope="module")
def car_model():
    return fl.explore("MountainCar-v0", steps=25_000)


def test_mountain_car(car_model, tmp_path):
    car_model.save(tmp_path / "car")
    result = fl.evaluate(fl.load(tmp_path / "car").plan(), "MountainCar-v0", episodes=30)
    assert (car_model.summary.stationary, set(car_model.summary.classes)) == (True, {"interpolated"})
    assert result.mean_return > -115
    assert result.predicted_return == pytest.approx(result.mean_return, abs=15)


@pytest.mark.parametrize(
    ("reward", "min_return"),
    [
        (lambda obs, action, next_obs, step: abs(next_obs[:, 0] + 0.6) < 0.05, 180),
        (lambda obs, action, next_obs, step: next_obs[:, 0] < -1.1, 25),
        (lambda obs, action, next_obs, step: abs(next_obs[:, 1]) > 0.05, 45),
    ],
    ids=["park", "left wall", "speed"],
)
def test_one_mountain_car_model_plans_several_rewards(car_model, reward, min_return):
    assert fl.evaluate(car_model.plan(reward), "MountainCar-v0", reward=reward, episodes=10).mean_return > min_return


@pytest.mark.filterwarnings("ignore:.*mission")
def test_one_minigrid_model_reaches_any_cell():
    def make_env():
        return third_party_envs.make_minigrid("Empty-5x5")

    model = fl.explore(make_env, horizon=20, steps=2500)
    for x, y in np.ndindex(3, 3):

        def is_at_cell(obs, action, next_obs, step, x=x, y=y):
            return next_obs["image"][:, x + 1, y + 1, 0] == 10  # the agent's code

        assert fl.evaluate(model.plan(is_at_cell), make_env, reward=is_at_cell, episodes=1).mean_return >= 1


def test_stock_minigrid_env_is_solved():
    name = "minigrid:MiniGrid-Empty-5x5-v0"
    with pytest.warns(UserWarning, match="mission"):
        assert fl.evaluate(fl.explore(name, horizon=20, steps=3000).plan(), name, episodes=1).mean_return > 0.9


def test_taxi_is_solved():
    assert fl.evaluate(fl.explore("Taxi-v4", steps=50_000).plan(), "Taxi-v4", episodes=300).mean_return > 7


def test_noisy_frames_are_denoised_and_stored_as_uint8(tmp_path):
    rng = np.random.default_rng(0)

    def render_frame(position):
        frame = rng.normal(100, 10, (20, 20))
        frame[:3, 2 * position : 2 * position + 2] += 130
        return frame.clip(0, 255).astype(np.uint8)

    env = Corridor(spaces.Box(0, 255, (20, 20), np.uint8), render_frame, size=10, horizon=14)
    model = fl.explore(env, steps=4000)
    assert (model.rank, model.summary.classes[0], model.transitions.log.observations.dtype) == (
        10,
        "prototypes",
        np.uint8,
    )
    model.save(tmp_path / "model")
    assert fl.evaluate(fl.load(tmp_path / "model").plan(), env, episodes=20).mean_return == 1


class PointMassEnv(gym.Env):
    """A point on a line, which should end near 1. From step `flip_step` on, the controls are reversed."""

    observation_space, action_space, horizon = spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Discrete(2), 6

    def __init__(self, flip_step=99):
        self.flip_step = flip_step

    def _get_observation(self):  # a constant, one that changes only far out, and a large offset
        return np.array([7, self.x > 0.9, 1e9 + self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.h = self.np_random.uniform(-0.1, 0.1), 0
        return self._get_observation(), {}

    def step(self, action):
        self.x += (0.2 if (action == 1) == (self.h < self.flip_step) else -0.2) + 0.003 * self.np_random.normal()
        self.h += 1
        return self._get_observation(), float(self.h == self.horizon and self.x > 0.9), False, False, {}


@pytest.mark.parametrize(("flip_step", "episodes"), [(99, 900), (3, 400)])
def test_control_with_ill_scaled_coordinates_and_step_dependence(flip_step, episodes):
    model = fl.explore(lambda: PointMassEnv(flip_step), episodes=episodes)
    assert model.summary.stationary == (flip_step == 99)
    assert fl.evaluate(model.plan(), lambda: PointMassEnv(flip_step), episodes=50).mean_return > 0.8
    policy = model.plan(lambda obs, action, next_obs, step: next_obs[:, 1] * (step == 5))
    assert fl.evaluate(policy, lambda: PointMassEnv(flip_step), episodes=50).mean_return > 0.8


@pytest.mark.parametrize("stationary", [True, False])
def test_stationarity_can_be_forced(stationary):
    for env in (Corridor, "flambe_rl/Lock-v0"):
        model = fl.explore(env, horizon=2, episodes=60, stationary=stationary)
        assert (model.mdp.steps[0] is model.mdp.steps[1]) == model.summary.stationary == stationary


def test_non_markov_env_has_different_predicted_and_achieved_returns():
    """The observation hides the position, so the model treats termination as random."""

    def make_env():
        return Corridor(spaces.Discrete(2), lambda p: int(p == 4))

    result = fl.evaluate(fl.explore(make_env, episodes=500, stationary=True).plan(), make_env, episodes=10)
    assert result.mean_return == 1
    assert 0.2 < result.predicted_return < 0.9


def test_convolutional_encoder_opens_a_lock_of_images(tmp_path):
    env = locks.make_disguised_lock("12×12 image", 2, 0)
    fl.explore(env, schedule=fl.LevelByLevel(200), classes=fl.Neural(encoder="conv")).save(tmp_path / "model")
    model = fl.load(tmp_path / "model")
    assert model.mdp.steps[0].f.module.is_built_in
    assert fl.evaluate(model.plan(), env).mean_return > 0.95


def test_user_encoder_is_trained_saved_and_loaded(tmp_path):
    """The bit is a threshold on the norm of 8 coordinates, which the linear part of the encoder cannot represent."""

    def make_encoder(seed):
        return eqx.nn.MLP(8, 6, 16, 1, activation=jax.numpy.square, key=jax.random.key(seed))

    env = partial(HiddenBitEnv, lambda obs: obs @ obs > 7.34, 8)  # the median
    model = fl.explore(env, schedule=fl.LevelByLevel(2000), classes=fl.Neural(encoder=make_encoder(0)))
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="like=encoder"):
        fl.load(tmp_path / "model")
    inputs = model.transitions.obs[:50], model.transitions.action[:50], 0
    for like in (make_encoder(1), fl.Neural(encoder=make_encoder(1)), model):
        np.testing.assert_array_equal(fl.load(tmp_path / "model", like=like).features(*inputs), model.features(*inputs))
    assert fl.evaluate(model.plan(), env, episodes=500).mean_return > 0.85
    with pytest.raises(ValueError, match=r"the encoder fails on an observation of shape \(4,\)"):
        fl.explore("CartPole-v1", classes=fl.Neural(encoder=make_encoder(0)))


def test_features_as_observations(lock_model, make_lock):
    env, unwrapped_env = fl.FeatureObservation(make_lock(), lock_model), make_lock()
    features, obs = env.reset(seed=1)[0], unwrapped_env.reset(seed=1)[0]
    for step in range(5):
        expected = lock_model.features(np.tile(obs, (10, 1)), np.arange(10), min(step, 3))
        np.testing.assert_allclose(features, expected.ravel(), atol=1e-6)
        assert env.observation_space.contains(features)
        if step < 4:
            features, obs = env.step(step)[0], unwrapped_env.step(step)[0]


@pytest.mark.parametrize(
    ("rule", "optimal_return"),
    [
        (lambda h, a, rng: (1.0, a == (h >= 20), False), 30),
        (lambda h, a, rng: (0.1 if a == 0 else float(h == 29), a == 0, False), 1),
    ],
    ids=["the fatal action changes", "only survivors are paid"],
)
@pytest.mark.parametrize("budget", [{"schedule": fl.Adaptive(visits=100)}, {"steps": 20_000}])
def test_steps_unreached_by_random_actions_are_explored(rule, optimal_return, budget):
    result = fl.evaluate(fl.explore(partial(ScriptedEnv, rule, 30), **budget).plan(), ScriptedEnv(rule, 30), episodes=1)
    assert (result.mean_return, result.predicted_return) == pytest.approx((optimal_return, optimal_return), abs=0.01)


@pytest.mark.parametrize("schedule", [None, fl.LevelByLevel(100)])
def test_random_truncation_neither_shortens_the_horizon_nor_fails_the_audit(schedule):
    env = ScriptedEnv(lambda h, a, rng: (float(a), False, rng.random() < 0.1), 12)
    model = fl.explore(make_factory(env), steps=20_000, schedule=schedule)
    assert model.horizon == 12
    assert not fl.audit(model, make_factory(env), episodes=200).flagged

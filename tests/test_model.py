import gymnasium as gym
import numpy as np
import pytest
from helpers import Corridor
from scipy import stats

import flambe_rl as fl


def undo_rotation(obs):
    return obs @ gym.make("flambe_rl/Lock-v0", horizon=4).unwrapped.rules.mixing.T / 8


def is_alive(obs):
    return undo_rotation(obs)[:, :3].argmax(1) < 2


REWARDS = {  # with the best return
    "next_obs": (lambda obs, action, next_obs, step: is_alive(next_obs), 4),
    "obs and action": (lambda obs, action, next_obs, step: ~is_alive(obs) * (action == 3), 3),
    "both, coupled": (lambda obs, action, next_obs, step: (step + 1.0) * (is_alive(obs) & ~is_alive(next_obs)), 4),
    "noise in both": (
        lambda obs, action, next_obs, step: undo_rotation(next_obs)[:, 7] > undo_rotation(obs)[:, 7],
        2.5,
    ),
    "negative": (lambda obs, action, next_obs, step: -1.0 - is_alive(obs), -5),
}


@pytest.mark.parametrize("name", REWARDS)
def test_plans_new_rewards(name, lock_model, make_lock):
    reward, optimal_return = REWARDS[name]
    result = fl.evaluate(lock_model.plan(reward), make_lock, reward=reward, episodes=300)
    assert (result.mean_return, result.predicted_return) == pytest.approx((optimal_return, optimal_return), abs=0.2)
    margin = stats.t.ppf(0.975, 299) * stats.sem(result.returns)
    assert result.confidence_interval == pytest.approx(result.returns.mean() + np.array([-margin, margin]))


def test_rewards_get_the_envs_format_and_stop_at_termination():
    def reward(obs, action, next_obs, step):
        assert type(step) is int
        assert set(obs) == {"cell"} and obs["cell"].min() >= 10 and set(action) <= {5, 6}
        return np.ones(len(action))

    spaces = gym.spaces.Dict(cell=gym.spaces.Discrete(5, start=10)), gym.spaces.Discrete(2, start=5)
    env = Corridor(spaces[0], lambda p: {"cell": p + 10}, spaces[1], lambda a: a - 5)
    model = fl.explore(env, episodes=200)
    assert model.plan(reward).value == pytest.approx(8)
    assert model.plan(lambda *batch: -reward(*batch)).value == pytest.approx(-4)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda obs, action, next_obs, step: 1.0, "one number a row"),
        (lambda obs, action, next_obs, step: obs, "one number a row"),
        (lambda obs, action, next_obs, step: np.where(action == 2, np.nan, 0), "at step 3.* nan for action 2"),
        (1, "must be a function"),
    ],
)
def test_invalid_rewards_are_named(reward, message, lock_model):
    with pytest.raises((ValueError, TypeError), match=message):
        lock_model.plan(reward)


def test_reward_independent_of_dynamics_is_learned():
    class ArgmaxEnv(gym.Env):
        """Naming the larger coordinate pays, and changes nothing."""

        observation_space, action_space, horizon = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2), 2

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
            return self.obs, {}

        def step(self, action):
            is_correct = action == self.obs.argmax()
            return self.reset()[0], is_correct, False, False, {}

    assert fl.evaluate(fl.explore(ArgmaxEnv, episodes=600).plan(), ArgmaxEnv, episodes=300).mean_return > 1.8


@pytest.mark.parametrize(
    ("compute_reward", "optimal_return"),
    [
        (lambda step, position: (position == 2) * (1 - step / 10), 0.9 + 0.7 + 0.5 + 0.3),
        (lambda step, position: position * (step == 7), 4),
        (lambda step, position: position == [1, 0, 1, 2, 3, 2, 1, 2][step], 8),
    ],
    ids=["falling", "last step only", "moving goal"],
)
def test_step_dependent_reward_is_learned_with_stationary_dynamics(compute_reward, optimal_return):
    class StepRewardCorridor(Corridor):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(compute_reward(self.steps - 1, obs)), *rest

    model = fl.explore(StepRewardCorridor, episodes=1500)
    result = fl.evaluate(model.plan(), StepRewardCorridor, episodes=1)
    assert model.summary.stationary
    assert (result.mean_return, result.predicted_return) == pytest.approx((optimal_return, optimal_return), abs=0.05)


def test_features_are_distributions_padded_to_the_rank(make_lock):
    model = fl.explore(make_lock, episodes=100, rank=40)
    obs = np.stack([make_lock().reset(seed=seed)[0] for seed in range(5)])
    phi = model.features(obs, np.arange(5), 3)
    assert phi.shape == (5, 40) == (5, model.rank)
    np.testing.assert_allclose(phi.sum(1), 1, atol=1e-5)
    assert not phi[:, model.summary.ranks[3] :].any()


def test_samples_follow_the_true_kernel(lake_model):
    next_obs, terminated = lake_model.sample(np.full(6000, 14), np.full(6000, 2), 9, seed=0)
    true_distribution = np.zeros(16)
    for probability, state, *_ in gym.make("FrozenLake-v1").unwrapped.P[14][2]:
        true_distribution[state] += probability
    np.testing.assert_allclose(np.bincount(next_obs, minlength=16) / 6000, true_distribution, atol=0.08)
    np.testing.assert_array_equal(terminated, next_obs == 15)


def test_samples_repeat_only_with_a_seed(lock_model, make_lock):
    env = make_lock()
    obs, info = env.reset(seed=0)
    inputs = np.tile(obs, (200, 1)), np.full(200, env.unwrapped.rules.combination[0, info["state"]]), 0
    first, second = lock_model.sample(*inputs, seed=3)[0], lock_model.sample(*inputs, seed=3)[0]
    np.testing.assert_array_equal(first, second)
    assert (lock_model.sample(*inputs)[0] != lock_model.sample(*inputs)[0]).any()
    assert first.dtype == np.float32
    assert is_alive(first).mean() > 0.97


def test_single_and_batched_actions_agree(lock_model, lake_model, make_lock):
    obs = np.stack([make_lock().reset(seed=seed)[0] for seed in range(20)])
    for policy, batch in ((lock_model.plan(), obs), (lake_model.plan(), np.arange(16))):
        actions = [policy(single_obs, 0) for single_obs in batch]
        assert actions == policy.batch(batch, 0).tolist()
        assert {type(action) for action in actions} == {int}
        assert len(policy.batch(batch[:0], 0)) == 0


def test_invalid_inputs_are_named(lock_model):
    policy, obs = lock_model.plan(), np.zeros((3, 8))
    for call, message in [
        (lambda: policy(obs[0], 4), "step must be .* from 0 to 3"),
        (lambda: policy(obs[0], -1), "step must be"),
        (lambda: policy(obs, 0), r"shape \(8,\)"),
        (lambda: lock_model.features(obs, [0, 1, 10], 0), "action is 10"),
        (lambda: lock_model.sample(obs, [0, 1], 0), "3 observations but 2 actions"),
        (lambda: fl.evaluate(policy, "CartPole-v1"), r"shape \(8,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_evaluation_counts_only_first_episode_of_each_env(lake_model):
    vector_env = gym.make_vec("FrozenLake-v1", 16)
    results = [fl.evaluate(lake_model.plan(), env, episodes=700) for env in (vector_env, "FrozenLake-v1")]
    assert set(results[0].returns) == {0, 1}
    assert len(results[0].returns) == 700
    assert results[0].mean_return == pytest.approx(results[1].mean_return, abs=0.08)
    assert np.diff(results[1].confidence_interval)[0] == pytest.approx(
        2 * 1.96 * results[1].returns.std() / 700**0.5, 0.01
    )

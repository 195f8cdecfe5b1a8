import gymnasium as gym
import numpy as np
import pytest
import scipy.linalg
from gymnasium.utils.env_checker import check_env
from tasks import BestSimplexPolicy

import flambe_rl as fl

LOCK_IDS = [f"flambe_rl/{kind}Lock-v0" for kind in ("", "Simplex", "Distractor", "Dense")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LOCK_IDS)
def test_passes_gymnasiums_checker(name):
    check_env(gym.make(name, horizon=5).unwrapped)


@pytest.mark.parametrize(("horizon", "width"), [(4, 8), (6, 16), (25, 32), (100, 128)])
def test_observation_is_a_rotated_noisy_code_of_state_and_step(horizon, width):
    env = gym.make_vec(LOCK_IDS[0], 2000, horizon=horizon)
    env.reset(seed=0)
    obs, *_, info = env.step(np.arange(2000) % 10)
    noise = obs @ np.linalg.inv(scipy.linalg.hadamard(width))
    noise[np.arange(2000), info["state"]] -= 1
    noise[:, 3 + 1] -= 1
    np.testing.assert_allclose(noise.mean(0), 0, atol=0.01)
    np.testing.assert_allclose(noise.std(0), 0.1 * (np.arange(width) < horizon + 4), atol=0.01)


def test_distractors_are_independent_signs():
    env = gym.make_vec(LOCK_IDS[2], 2000, horizon=20)
    inverse = np.linalg.inv(scipy.linalg.hadamard(32))
    first, second = ((obs @ inverse)[:, 24:] for obs in (env.reset(seed=0)[0], env.step(np.zeros(2000, int))[0]))
    np.testing.assert_allclose(np.abs(first), 1, atol=1e-5)
    assert np.abs((first * second).mean(0)).max() < 0.1


@pytest.mark.parametrize(("name", "optimal_return"), [(LOCK_IDS[0], 1), (LOCK_IDS[2], 1), (LOCK_IDS[3], 1.5)])
def test_correct_actions_give_optimal_return(name, optimal_return):
    env = gym.make(name, horizon=6, combination_seed=3)
    info, total_reward, terminated_flags = env.reset(seed=1)[1], 0, []
    for correct_actions in env.unwrapped.rules.combination:
        _, reward, terminated, _, info = env.step(correct_actions[info["state"]])
        total_reward += reward
        terminated_flags.append(terminated)
    assert total_reward == pytest.approx(optimal_return)
    assert terminated_flags == [False] * 5 + [True]


def test_wrong_action_leads_to_absorbing_state_with_small_random_reward():
    env = gym.make_vec(LOCK_IDS[0], 4000)
    state = env.reset(seed=0)[1]["state"]
    _, reward, *_, info = env.step((env.rules.combination[0, state] + 1) % 10)
    assert (info["state"] == 2).all()
    assert set(reward) == {0, 0.1}
    assert reward.mean() == pytest.approx(0.05, abs=0.003)
    _, reward, *_, info = env.step(np.arange(4000) % 10)
    assert (info["state"] == 2).all()
    assert not reward.any()


def test_simplex_lock_has_its_published_best_return():
    env_args = {"horizon": 30}
    result = fl.evaluate(BestSimplexPolicy(LOCK_IDS[1], env_args), LOCK_IDS[1], env_args=env_args, episodes=5000)
    assert result.mean_return == pytest.approx(0.68, abs=0.03)


def test_combination_depends_on_combination_seed():
    first, second = (gym.make(LOCK_IDS[0], combination_seed=seed).unwrapped.rules.combination for seed in (0, 1))
    assert (first != second).any()
    with pytest.raises(ValueError, match="horizon"):
        gym.make(LOCK_IDS[0], horizon=0)

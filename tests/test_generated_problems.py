"""The generator of small MDPs: its exact solutions, and the agreement of its env, simulator and logs."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from applied_problems import sample_returns
from generated_observations import OBSERVATION_KINDS
from generated_problems import MAX_DECODING_LOSS, generate_problem
from scipy import stats
from scipy.spatial.distance import cdist

import flambe_rl as fl


def enumerate_return(problem, actions, step, state):
    """Return the expected return of the policy `actions[step, state]`, by recursion over all paths."""
    if step == problem.horizon:
        return 0.0
    index, total = (step, state, actions[step, state]), 0.0
    for next_state, terminated in np.argwhere(problem.probabilities[index] > 0):
        future = 0.0 if terminated else enumerate_return(problem, actions, step + 1, next_state)
        outcome = (*index, next_state, terminated)
        total += problem.probabilities[outcome] * (problem.rewards[outcome] + future)
    return total


def make_decoding_policy(problem):
    """Return the optimal latent policy, applied to the state with the nearest mean. It takes flat or formatted rows."""
    emission = problem.emission
    scale = np.maximum(np.hypot(emission.white_scale, emission.drift_scale), 1e-3)

    def select_actions(obs, step):
        rows = np.column_stack([obs["mode"], obs["sensors"]] if isinstance(obs, dict) else [obs])
        unmixed = rows[:, : len(scale)] @ np.linalg.inv(emission.mixing)
        return problem.optimal_policy[step].argmax(1)[cdist(unmixed / scale, emission.means / scale).argmin(1)]

    return SimpleNamespace(batch=select_actions)


@pytest.mark.parametrize("seed", range(12))
def test_best_and_worst_values_equal_those_of_all_policies(seed):
    problem = generate_problem(seed, state_count=2, action_count=2, horizon=3)
    policies = np.reshape(list(itertools.product(range(2), repeat=6)), (-1, 3, 2))
    returns = [[enumerate_return(problem, actions, 0, state) for state in range(2)] for actions in policies]
    values = returns @ problem.initial_distribution
    assert (problem.worst_value, problem.best_value) == pytest.approx((values.min(), values.max()))
    assert [problem.evaluate_table(np.eye(2)[actions]) for actions in policies] == pytest.approx(values)


@pytest.mark.parametrize(("seed", "observation"), list(enumerate(OBSERVATION_KINDS)))
def test_computed_return_equals_that_of_the_simulator_and_the_env(seed, observation):
    problem = generate_problem(seed, observation=observation, truncation="horizon", horizon=5)
    policy, env, rng = make_decoding_policy(problem), problem.make_env(), np.random.default_rng(seed)
    expected = problem.compute_return(policy)
    assert problem.best_value - expected < 2 * MAX_DECODING_LOSS * problem.value_range

    def run_episode(episode):
        obs, total = env.reset(seed=episode)[0], 0.0
        for step in itertools.count():
            assert obs in env.observation_space
            batch = {key: value[None] for key, value in obs.items()} if isinstance(obs, dict) else obs[None]
            obs, reward, terminated, truncated, _ = env.step(policy.batch(batch, step)[0])
            total += reward
            if terminated or truncated:
                return total

    simulated = sample_returns(problem, lambda states, obs, step: policy.batch(obs, step), None, 4000, rng)
    for returns in (simulated, list(map(run_episode, range(100)))):
        assert abs(np.mean(returns) - expected) < 4 * stats.sem(returns) + 0.01 * problem.value_range


def test_a_log_follows_its_behavior_policy_in_episode_order():
    problem = generate_problem(0, state_count=4, action_count=3, termination="hazard", truncation="random")
    log = problem.simulate_log(3000, behavior_policy=np.eye(3)[[0, 1, 2, 0]])
    continues = log.step[1:] > 0
    assert len(log.step) == 3000
    assert (log.action == log.state % 3).all()
    assert (log.obs[1:][continues] == log.next_obs[:-1][continues]).all()
    assert not log.terminated[:-1][continues].any()


def test_the_seed_determines_the_problem():
    first, second, other = map(generate_problem, (5, 5, 6))
    assert first.traits == second.traits != other.traits
    assert first.best_value == second.best_value


@pytest.mark.parametrize(
    ("seed", "traits"),
    [
        (0, {"observation": "distractors", "reward": "twin_states"}),
        (1, {"observation": "curve", "reward": "shaped", "reward_noise": "none", "horizon": 30}),
        (2, {"observation": "discrete", "termination": "hazard"}),
        (3, {"observation": "dict", "stationarity": "change_point", "horizon": 4}),
    ],
)
def test_default_settings_solve_a_log_of_a_generated_problem(seed, traits):
    problem = generate_problem(seed, **{"stationarity": "stationary", "state_count": 5} | traits)
    policy = fl.fit(problem.generate_log(8000), horizon=problem.horizon).plan()
    achieved = problem.compute_return(policy)
    assert problem.best_value - achieved < 0.05 * problem.value_range
    assert abs(policy.value - achieved) < 0.1 * problem.value_range

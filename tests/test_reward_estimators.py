"""The model of the env's reward. Dynamics are fitted once with a forced class; each test supplies its own rewards."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from gymnasium import spaces
from stored_cases import CountingClass

import flambe_rl as fl
from flambe_rl.data.store import TransitionStore
from flambe_rl.rewards.expectation import RecordedReward
from flambe_rl.rewards.fitting import fit_reward, fit_reward_table

ACTION_COUNT = 3


def simulate_log(start, move, horizon, episode_count=600, seed=0):
    """Uniform actions. `move(state, action, rng)` gives the next states and `terminated`."""
    rng, rows = np.random.default_rng(seed), []
    episode, state = np.arange(episode_count), start(episode_count, rng)
    for step in range(horizon):
        action = rng.integers(ACTION_COUNT, size=len(state))
        next_state, terminated = move(state, action, rng)
        rows.append((episode, state, action, next_state, terminated, np.full(len(state), step)))
        episode, state = episode[~terminated], next_state[~terminated]
    episode, *columns = map(np.concatenate, zip(*rows, strict=True))
    return [column[np.argsort(episode, kind="stable")] for column in columns]


def fit_dynamics(log, space, function_class, stationary=True, reward=None, horizon=None):
    columns = dict(zip(("obs", "action", "next_obs", "terminated", "step"), log, strict=True))
    reward = np.zeros(len(log[1])) if reward is None else reward
    transitions = fl.Transitions(
        **columns, reward=reward, observation_space=space, action_space=spaces.Discrete(ACTION_COUNT)
    )
    return fl.fit(transitions, classes=function_class, stationary=stationary, horizon=horizon)


def replace_rewards(model, reward, fit=fit_reward):
    log = replace(model.transitions.log, reward=np.asarray(reward, float))
    rewards = fit(TransitionStore.from_log(log, model.horizon), model.mdp)
    return replace(model, rewards=rewards, transitions=fl.Transitions.from_log(log), transition_sample=None)


def predict_rewards(model, obs, step):
    x = model.codec.encode(obs)
    return RecordedReward(model.rewards, model.mdp)(step, x, model.mdp.steps[step].features(x))


def compute_model_value(model, reward=None):
    """The best return in the model, without the corrections from real transitions."""
    return replace(model, transitions=None, transition_sample=None).plan(reward).value


def depends_on_step(model):
    return any(term.depends_on_step for term in model.rewards.terms)


@cache
def fit_random_mdp(stationary=True, function_class=fl.Tabular, state_count=6, hazard=0.0):
    kernel = np.random.default_rng(1).dirichlet(np.ones(state_count), (state_count, ACTION_COUNT))

    def move(state, action, rng):
        return rng.multinomial(1, kernel[state, action]).argmax(1), rng.random(len(state)) < hazard * (1 + action)

    log = simulate_log(lambda count, rng: rng.integers(state_count, size=count), move, horizon=12)
    return fit_dynamics(log, spaces.Discrete(state_count), function_class(), stationary), log


TABLE = np.random.default_rng(2).random((6, ACTION_COUNT))
STEP_FACTORS = np.random.default_rng(3).random(12)
EXACT_REWARDS = {
    "state and action": lambda obs, action, next_obs, step: TABLE[obs, action],
    "next state": lambda obs, action, next_obs, step: TABLE[next_obs, 0],
    "potential": lambda obs, action, next_obs, step: 9 * (TABLE[next_obs, 1] - TABLE[obs, 1]) + TABLE[obs, action],
    "trend": lambda obs, action, next_obs, step: (next_obs == 2) * (1 - step / 20),
    "step factor": lambda obs, action, next_obs, step: TABLE[obs, action] * STEP_FACTORS[step],
    "moving goal": lambda obs, action, next_obs, step: 1.0 * (next_obs == step % 6),
}


@pytest.mark.parametrize("stationary", [True, False])
@pytest.mark.parametrize("name", EXACT_REWARDS)
def test_a_noiseless_reward_gives_the_plan_of_its_function(name, stationary):
    model, (obs, action, next_obs, _, step) = fit_random_mdp(stationary)
    function = EXACT_REWARDS[name]
    model = replace_rewards(model, function(obs, action, next_obs, step))
    assert compute_model_value(model) == pytest.approx(compute_model_value(model, function), abs=1e-3)
    assert depends_on_step(model) == (name in ("trend", "step factor", "moving goal"))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-200), (0, 1e200)])
def test_per_step_dynamics_pool_a_noisy_reward_at_any_offset_and_scale(offset, scale):
    model, (obs, action, *_) = fit_random_mdp(stationary=False)
    model = replace_rewards(model, offset + scale * (np.random.default_rng(0).random(len(obs)) < TABLE[obs, action]))
    assert not depends_on_step(model)
    np.testing.assert_allclose((predict_rewards(model, np.arange(6), 7) - offset) / scale, TABLE, atol=0.07)


def test_stationary_dynamics_do_not_pool_a_noisy_reward_that_changes():
    model, (obs, action, _, _, step) = fit_random_mdp()
    mean = np.where(step < 6, TABLE[obs, action], 1 - TABLE[obs, action])
    model = replace_rewards(model, np.random.default_rng(0).normal(mean, 0.3))
    np.testing.assert_allclose(predict_rewards(model, np.arange(6), 5), TABLE, atol=0.15)
    np.testing.assert_allclose(predict_rewards(model, np.arange(6), 6), 1 - TABLE, atol=0.15)


def test_a_terminal_reward_is_collected_once_where_pairs_share_their_dynamics():
    model, (_, _, next_obs, terminated, _) = fit_random_mdp(function_class=fl.Factored, state_count=30, hazard=0.15)
    assert 0.5 < replace_rewards(model, terminated & (next_obs < 27)).plan().value <= 1


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("stationary", [True, False])
def test_a_reward_that_is_seen_once_is_kept(noise, stationary):
    def move(state, action, rng):
        return np.where((action == state % 2) & (state > 0), state + 1, 0), np.zeros(len(state), bool)

    _, _, next_obs, *_ = log = simulate_log(lambda count, rng: np.ones(count, int), move, 6, seed=3)
    reward = np.random.default_rng(0).normal(next_obs == 7, noise)
    assert (next_obs == 7).sum() == 1
    policy = fit_dynamics(log, spaces.Discrete(8), fl.Tabular(), stationary, reward).plan()
    assert [policy(step + 1, step) for step in range(6)] == [1, 0] * 3


def test_a_log_with_each_state_and_action_once_is_taken_at_face_value():
    obs, action = np.indices(TABLE.shape).reshape(2, -1)
    log = obs, action, (obs + action) % 6, obs < 0, 0 * obs
    model = fit_dynamics(log, spaces.Discrete(6), fl.Tabular(), reward=TABLE[obs, action])
    np.testing.assert_allclose(predict_rewards(model, np.arange(6), 0), TABLE, atol=1e-9)


def test_a_class_without_states_gets_a_table_over_observations():
    model, (obs, action, *_) = fit_random_mdp(function_class=CountingClass, state_count=3)
    np.testing.assert_allclose(
        predict_rewards(replace_rewards(model, TABLE[obs, action]), np.arange(3), 0), TABLE[:3], atol=1e-4
    )


@pytest.mark.parametrize("stationary", [True, False])
def test_the_plain_table_has_the_mean_of_each_state_and_action(stationary):
    model, (obs, action, *_) = fit_random_mdp(stationary)
    model = replace_rewards(model, TABLE[obs, action], fit_reward_table)
    np.testing.assert_allclose(predict_rewards(model, np.arange(6), 3), TABLE)


def test_a_potential_telescopes_under_decoding_errors():
    def observe(position, rng):
        return np.column_stack([position, rng.normal(np.eye(5)[position.astype(int)], 0.25)])

    def move(state, action, rng):
        position = np.clip(state[:, 0] + (action - 1) * (rng.random(len(state)) < 0.8), 0, 4)
        return observe(position, rng), np.zeros(len(state), bool)

    state, action, next_state, *rest = simulate_log(lambda count, rng: observe(np.zeros(count), rng), move, 100, 150)
    log, reward = (state[:, 1:], action, next_state[:, 1:], *rest), next_state[:, 0] - state[:, 0]
    model = fit_dynamics(log, spaces.Box(-9, 9, (5,), np.float64), fl.Gaussian(), reward=reward)
    assert compute_model_value(model) == pytest.approx(4, abs=0.2)
    assert model.plan().value == pytest.approx(4, abs=0.2)
    assert -7 < RecordedReward(model.rewards, model.mdp).compute_min_returns()[0] < -3.8  # not 100 times -1


def test_a_nonlinear_potential_telescopes_between_anchors():
    def move(state, action, rng):
        velocity = 0.9 * state[:, 1] + 0.02 * (action - 1)
        return np.column_stack([np.clip(state[:, 0] + velocity, -1, 1), velocity]), np.zeros(len(state), bool)

    def compute_reward(obs, action, next_obs, step):
        return 10 * (np.abs(obs[:, 0] - 0.3) - np.abs(next_obs[:, 0] - 0.3)) - 0.01 * (action != 1)

    log = simulate_log(lambda count, rng: rng.uniform(-1, 1, (count, 2)) * [1, 0.1], move, 100, 40)
    reward = compute_reward(*log[:3], log[4])
    model = fit_dynamics(log, spaces.Box(-9, 9, (2,), np.float64), fl.Interpolated(), reward=reward)
    assert compute_model_value(model) == pytest.approx(compute_model_value(model, compute_reward), abs=0.3)


@cache
def fit_distractor_cycle():
    """Three noisy one-hot states, followed by eight Gaussian coordinates that the dynamics ignore."""

    def observe(position, rng):
        return np.hstack([rng.normal(np.eye(3)[position], 0.1), rng.standard_normal((len(position), 8))])

    def move(state, action, rng):
        return observe((state[:, :3].argmax(1) + action) % 3, rng), np.zeros(len(state), bool)

    log = simulate_log(lambda count, rng: observe(np.zeros(count, int), rng), move, 5, 2500)
    model = fit_dynamics(log, spaces.Box(-9, 9, (11,), np.float64), fl.Gaussian())
    return model, log, observe(np.arange(3000) % 3, np.random.default_rng(1))


REWARDED_ACTIONS = {
    "exclusive or": lambda obs, step: obs[:, 3] * obs[:, 4] > 0,
    "state and threshold": lambda obs, step: (obs[:, :3].argmax(1) + (obs[:, 7] > 0.5)) % 3,
    "oblique, at the last step": lambda obs, step: np.where(step == 4, obs[:, 3] > obs[:, 9], -1),
}


@pytest.mark.parametrize("name", REWARDED_ACTIONS)
def test_a_reward_may_read_what_the_dynamics_ignore(name, tmp_path):
    model, (obs, action, _, _, step), test_obs = fit_distractor_cycle()
    model = replace_rewards(model, action == REWARDED_ACTIONS[name](obs, step))
    rewards = predict_rewards(model, test_obs, 4)
    assert np.mean(rewards.argmax(1) == REWARDED_ACTIONS[name](test_obs, 4)) > 0.96
    assert rewards.max(1).mean() > 0.93
    assert depends_on_step(model) == ("step" in name)
    extreme_rewards = predict_rewards(model, 9 * np.sign(test_obs), 4)
    assert -0.01 <= extreme_rewards.min() < extreme_rewards.max() <= 1.01

    model.save(tmp_path / "model")
    policy = pickle.loads(pickle.dumps(fl.load(tmp_path / "model").plan()))
    np.testing.assert_array_equal(policy.batch(test_obs, 4), model.plan().batch(test_obs, 4))


def test_pure_noise_gets_a_constant():
    model, (obs, *_), _ = fit_distractor_cycle()
    assert replace_rewards(model, np.random.default_rng(0).standard_normal(len(obs))).rewards.terms == []

"""`policy.value` and `policy.value_interval` against exact returns, and plans that keep to what the data support."""

import json
import pickle
import warnings
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
from chain_envs import Chain
from gymnasium import spaces

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.models import transition_sample
from flambe_rl.models.tabular import TabularDynamics, TransitionCounts
from flambe_rl.planning import value_estimate


class SurvivalMDP:
    """Outcome `state_count` is death and the next is survival, which pays 1. Both terminate."""

    horizon, action_count = 12, 4

    def __init__(self, state_count, seed=0):
        rng, self.state_count = np.random.default_rng(seed), state_count
        shape = state_count, self.action_count
        ends = rng.uniform(0.08, 0.2, (*shape, 2))
        moves = rng.dirichlet(np.full(state_count, 0.3), shape) * (1 - ends.sum(2, keepdims=True))
        self.probabilities = np.concatenate([moves, ends], 2)

    def generate_log(self, episode_count, seed):
        rng, batches = np.random.default_rng(seed), []
        state = rng.integers(self.state_count, size=episode_count)
        for step in range(self.horizon):
            action = rng.integers(self.action_count, size=len(state))
            outcome = rng.multinomial(1, self.probabilities[state, action]).argmax(1)
            batches.append((state, action, outcome, np.full(len(state), step)))
            state = outcome[outcome < self.state_count]
        state, action, outcome, step = map(np.concatenate, zip(*batches, strict=True))
        return build_log(state, action, outcome == self.state_count + 1, outcome, outcome >= self.state_count, step)

    def fit_model(self, episode_count, seed=0, function_class=None):
        log = self.generate_log(episode_count, seed)
        return fl.fit(log, horizon=self.horizon, classes=function_class or fl.Tabular(), stationary=True)

    def compute_return(self, policy, terminal_rewards=(0, 1)):
        states, values = np.arange(self.state_count), np.zeros(self.state_count)
        for step in reversed(range(self.horizon)):
            values = self.probabilities[states, policy.batch(states, step)] @ np.append(values, terminal_rewards)
        return values.mean()


def build_log(obs, action, reward, next_obs, terminated, step, observation_space=None):
    return fl.Transitions(
        obs=obs,
        action=action,
        reward=np.asarray(reward, float),
        next_obs=next_obs,
        terminated=terminated,
        step=step,
        observation_space=observation_space or spaces.Discrete(1000),
        action_space=spaces.Discrete(4),
    )


def fit_bandit(obs, action, reward):
    """One step for each episode, which ends in observation 999."""
    count = len(action)
    log = build_log(obs + np.zeros(count, int), action, reward, np.full(count, 999), np.ones(count, bool), [0] * count)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the data never take")
        return fl.fit(log, classes=fl.Tabular())


def get_estimate(policy):
    return policy.value, policy.value_interval


@pytest.fixture(scope="module")
def survival_model():
    return SurvivalMDP(20).fit_model(400)


def test_value_is_free_of_optimism_and_interval_covers_true_return():
    mdp, errors, planner_errors, is_covered, widths = SurvivalMDP(30), [], [], [], []
    for seed in range(10):
        model = mdp.fit_model(800, seed)
        policy, greedy_policy = model.plan(), replace(model, transitions=None, transition_sample=None).plan()
        true_return, (low, high) = mdp.compute_return(policy), policy.value_interval
        errors.append(policy.value - true_return)
        planner_errors.append(greedy_policy.value - mdp.compute_return(greedy_policy))
        is_covered.append(0 <= low <= true_return <= high <= 1)
        widths.append(high - low)
    assert np.mean(planner_errors) > 0.15
    assert abs(np.mean(errors)) < 0.04
    assert sum(is_covered) >= 9 and np.median(widths) < 0.3


def test_reward_function_is_estimated_like_recorded_reward(survival_model):
    recorded = survival_model.plan()
    scaled = survival_model.plan(lambda obs, action, next_obs, step: 5.0 * (next_obs == 21))
    assert scaled.value == pytest.approx(5 * recorded.value, abs=0.1)
    assert scaled.value_interval == pytest.approx(5 * np.array(recorded.value_interval), abs=0.15)
    negated = survival_model.plan(lambda obs, action, next_obs, step: -1.0 * (next_obs == 20))
    low, high = negated.value_interval
    assert -1 <= low < SurvivalMDP(20).compute_return(negated, (-1, 0)) < high <= 0


class ImmortalDynamics(TabularDynamics):
    """A wrong model, in which every death is a survival."""

    @cached_property
    def outcomes(self):
        outcomes = super().outcomes
        return replace(outcomes, x=np.where(outcomes.terminated[:, None], outcomes.x[-1], outcomes.x))


class ImmortalClass(fl.FunctionClass):
    def fit(self, data, context):
        return ImmortalDynamics(TransitionCounts.from_batch(data))


def test_real_transitions_correct_wrong_model_of_user_class():
    mdp = SurvivalMDP(5)
    policy = mdp.fit_model(3000, function_class=ImmortalClass()).plan(lambda obs, action, next_obs, step: next_obs == 6)
    true_return, (low, high) = mdp.compute_return(policy), policy.value_interval
    assert policy.q_function.initial_value > true_return + 0.3
    assert policy.value == pytest.approx(true_return, abs=0.05) and low <= true_return <= high


def test_deterministic_env_has_exact_value_and_no_shrinkage():
    model = fl.explore(Chain, steps=2000, classes=fl.Tabular(), stationary=True)
    policy = model.plan()
    assert policy.value == pytest.approx(1, abs=1e-9) and policy.q_function.initial_value == pytest.approx(1, abs=1e-6)
    assert policy.value_interval == pytest.approx((1, 1), abs=0.05) and policy.value_interval[1] == 1


def test_interval_includes_uncertainty_of_start_distribution():
    obs = np.arange(100) % 2
    low, high = fit_bandit(obs, np.zeros(100, int), obs).plan().value_interval
    assert (low, high) == pytest.approx((0.4, 0.6), abs=0.015)  # 1.96 standard errors of 0.05


@pytest.mark.parametrize("row_count", [10, 1000])
def test_interval_allows_for_outcome_that_was_never_seen(row_count):
    action = np.repeat([0, 1], row_count)
    policy = fit_bandit(0, action, action).plan()
    assert policy.value == pytest.approx(1)
    assert 2 / row_count < 1 - policy.value_interval[0] < 4 / row_count  # the rule of three


def test_unseen_start_states_widen_interval():
    """Half of the episodes start in a state that occurs once, so half of the future ones start in a new state."""
    obs = np.append(np.zeros(400, int), np.arange(1, 401))
    action = np.append(np.arange(400) % 2, np.ones(400, int))
    low, high = fit_bandit(obs, action, action).plan().value_interval
    assert 0.45 < low <= 0.5 and high == 1


def test_refuted_model_has_range_of_returns_as_interval(survival_model):
    policy = survival_model.plan()
    plan = policy._estimate_value.args[0]
    refuted_plan = plan._replace(objective=replace(plan.objective, is_model_refuted=True))
    assert value_estimate.estimate_value(refuted_plan) == (pytest.approx(policy.value), (0, 1))


def test_plan_distrusts_few_samples_without_sample_variance():
    """In each state, action 0 pays 0.7 in 200 rows. The others pay 0.5, but are often lucky in their 2 rows."""
    rng, action = np.random.default_rng(0), np.tile(np.repeat([0, 1, 2, 3], [200, 2, 2, 2]), 40)
    obs = np.arange(40).repeat(206)
    model = fit_bandit(obs, action, rng.random(len(action)) < np.where(action, 0.5, 0.7))
    lucky_counts = np.bincount(obs * 4 + action, model.transitions.reward).reshape(40, 4)[:, 1:] == 2
    assert lucky_counts.any(1).mean() > 0.4
    assert (model.plan().batch(np.arange(40), 0) == 0).mean() > 0.9


def test_plan_avoids_action_whose_rows_are_decoding_errors():
    """Action 1 is logged only in state 1, where all actions pay more. In state 0, its rows are those of state 1."""
    rng = np.random.default_rng(0)
    state = rng.integers(2, size=6000)
    action = np.where(state, rng.choice([1, 2, 3], 6000), rng.choice([0, 2, 3], 6000))
    obs, next_obs = (np.eye(2)[state] + rng.normal(0, 0.33, (2, 6000, 2))).astype(np.float32)
    log = build_log(
        obs, action, state + 0.5 * (action == 0), next_obs, np.zeros(6000, bool), [0] * 6000, spaces.Box(-9, 9, (2,))
    )
    model = fl.fit(log, classes=fl.Gaussian(), rank=2)
    group = model.transition_sample.groups[0]
    assert group.cell_counts.min() > 5 and np.count_nonzero(group.support_counts) == 6
    assert set(model.plan().batch(obs[obs[:, 0] > obs[:, 1] + 0.5], 0)) == {0}


@pytest.mark.parametrize("function_class", [fl.Tabular(), fl.Factored()])
def test_unseen_pair_has_no_outcome(function_class):
    log = build_log([0, 1] * 20, [0, 1] * 20, [0, 1] * 20, [1, 0] * 20, [False] * 40, [0, 1] * 20)
    with pytest.warns(UserWarning, match="never take"):
        model = fl.fit(log, classes=function_class, stationary=True)
    obs, action = [0, 0, 7], [0, 1, 0]
    assert model.features(obs, action, 0).sum(1) == pytest.approx([1, 0, 0], abs=1e-5)
    next_obs, terminated = model.sample(obs, action, 0, seed=0)
    assert (next_obs[1:].tolist(), terminated.tolist()) == ([0, 7], [False, True, True])


@pytest.mark.parametrize("reward", [None, lambda obs, action, next_obs, step: next_obs == 20])
def test_estimate_is_same_after_saving_and_pickling(reward, survival_model, tmp_path):
    survival_model.save(tmp_path / "model")
    loaded_model = fl.load(tmp_path / "model")
    policies = (
        survival_model.plan(reward),
        loaded_model.plan(reward),
        pickle.loads(pickle.dumps(survival_model.plan(reward))),
    )
    assert loaded_model.transitions is None and len(set(map(get_estimate, policies))) == 1


def test_model_without_sample_uses_transitions_or_has_no_interval(survival_model):
    model = replace(survival_model, transition_sample=None)
    assert get_estimate(model.plan()) == get_estimate(survival_model.plan())
    policy = replace(model, transitions=None).plan()
    assert get_estimate(policy) == (policy.q_function.initial_value, None)


def test_capped_sample_keeps_every_cell_and_gives_wider_interval(monkeypatch):
    mdp = SurvivalMDP(5)
    full_policy = mdp.fit_model(3000).plan()
    monkeypatch.setattr(transition_sample, "SAMPLE_CONFIG", transition_sample.SampleConfig(max_row_count=1000))
    model = mdp.fit_model(3000)
    group, policy = model.transition_sample.groups[0], model.plan()
    assert np.bincount(group.source_index * 4 + group.action).tolist() == [50] * 20
    assert group.cell_counts.sum() == len(model.transitions)
    assert policy.value == pytest.approx(full_policy.value, abs=0.04)
    assert (
        policy.value_interval[0]
        < full_policy.value_interval[0]
        < full_policy.value_interval[1]
        < policy.value_interval[1]
    )


def test_reward_of_outcome_outside_capped_sample_counts(monkeypatch):
    monkeypatch.setattr(transition_sample, "SAMPLE_CONFIG", transition_sample.SampleConfig(max_row_count=2))
    zeros = np.zeros(1000, int)
    log = build_log(zeros, np.arange(1000) % 4, zeros, (np.arange(1000) < 20) * 1, zeros == 0, zeros)
    model = fl.fit(log, classes=fl.Tabular())
    assert len(model.transition_sample.observations) == 1
    for sign in (1, -1):
        policy = model.plan(lambda obs, action, next_obs, step, sign=sign: sign * next_obs)
        assert policy.value_interval[0] - 1e-6 < sign * 0.02 < policy.value_interval[1] + 1e-6


def test_shared_step_records_give_similar_interval(survival_model, monkeypatch):
    expected = survival_model.plan()
    expected_interval = expected.value_interval
    monkeypatch.setattr(value_estimate, "MAX_STORED_BYTES", 40_000)
    interval = survival_model.plan().value_interval
    assert interval != expected_interval and interval == pytest.approx(expected_interval, abs=0.03)


def test_commands_and_evaluation_show_interval(tmp_path, capsys):
    model = fl.explore(Chain, steps=500, classes=fl.Tabular(), stationary=True)
    policy = model.plan()
    assert fl.evaluate(policy, Chain, episodes=2).predicted_interval == policy.value_interval
    model.transitions.save(tmp_path / "log.npz")
    for arguments in (["fit", tmp_path / "log.npz", "--out", tmp_path / "run"], ["plan", tmp_path / "run"]):
        assert main([*map(str, arguments), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        low, high = result["predicted_interval"]
        assert 0.5 < low < result["predicted_return"] == pytest.approx(high)

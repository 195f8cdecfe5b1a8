from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import Corridor, HiddenBitEnv, StepCountingWrapper, build_batch, make_counters, sample_lock_step

import flambe_rl as fl
from flambe_rl import analysis
from flambe_rl.baselines.base import NotApplicable
from flambe_rl.baselines.homer import Contrastive, homer
from flambe_rl.baselines.pcid import fit_decoder, pcid
from flambe_rl.baselines.rep_ucb import build_width_function, rep_ucb
from flambe_rl.models.base import Context
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.neural import Neural
from flambe_rl.models.tabular import Tabular
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.sparse import to_dense

LOCK_ID, SEPARABLE_LOCK_ID = "flambe_rl/Lock-v0", "flambe_rl/SeparableLock-v0"
parametrize_algorithm = pytest.mark.parametrize("algorithm", [homer, pcid, rep_ucb])


def sample_first_step(name, n, **settings):
    """Under uniform actions: the true (state, action) as one number, the next observation and the next state."""
    env = gym.make_vec(name, n, **settings)
    state, action = env.reset(seed=0)[1]["state"], np.random.default_rng(1).integers(env.rules.actions, size=n)
    x_next, *_, info = env.step(action)
    return state * env.rules.actions + action, x_next, info["state"]


def compute_purity(labels, true_states):
    """The fraction of rows whose true state is the most frequent one under their label."""
    return sum(np.bincount(true_states[labels == label]).max() for label in np.unique(labels)) / len(labels)


@pytest.mark.parametrize(("name", "min_margin", "max_margin"), [(SEPARABLE_LOCK_ID, 1.5, 2), (LOCK_ID, 0, 0.1)])
def test_only_the_separable_lock_has_a_margin_between_backward_probabilities(name, min_margin, max_margin):
    pair, _, state = sample_first_step(name, 40_000)
    backward = [np.bincount(pair[state == s], minlength=20) / (state == s).sum() for s in range(3)]
    assert min_margin < min(np.abs(backward[i] - backward[j]).sum() for i in range(3) for j in range(i)) < max_margin


def test_separable_lock_opens_only_with_correct_actions():
    check_env(gym.make(SEPARABLE_LOCK_ID).unwrapped)
    env, rng = gym.make_vec(SEPARABLE_LOCK_ID, 5000), np.random.default_rng(0)
    for select_actions, expected_rate in (
        (lambda h, s: env.rules.combination[h, s], 1),
        (lambda h, s: (env.rules.combination[h, s] + 1) % 10, 1),
        (lambda h, s: rng.integers(10, size=len(s)), 0),
    ):
        info = env.reset(seed=0)[1]
        for h in range(10):
            _, reward, *_, info = env.step(select_actions(h, info["state"]))
        assert (reward == 1).mean() == expected_rate
    with pytest.raises(ValueError, match="more actions than live states"):
        gym.make(SEPARABLE_LOCK_ID, actions=2)


def test_pcid_decodes_the_true_states_among_distractors():
    pair, x, state = sample_first_step(SEPARABLE_LOCK_ID, 3000, distractors=8)
    labels = fit_decoder(x[:1000], pair[:1000]).compute_logits(x[1000:]).argmax(1)
    assert len(np.unique(labels)) == 3 and compute_purity(labels, state[1000:]) > 0.995
    assert len(fit_decoder(x, pair, states=2).bias) == 2
    assert len(fit_decoder(x, pair, min_states=9).bias) >= 9


def test_contrastive_objective_is_the_classifiers_log_likelihood():
    from flambe_rl.networks import training

    rng, n = np.random.default_rng(0), training.CONTRAST_GROUP_SIZE
    f, q = (Encoder.from_linear(np.zeros(4, np.float32), rng.normal(size=(4, k)), rng.normal(size=k)) for k in (3, 2))
    table, (x, x_next) = rng.normal(size=(3, 2, 4)), rng.normal(size=(2, n, 4))
    action, terminated = rng.integers(2, size=(2, n))

    def compute_real_probability(i, j):
        return f(x)[i] @ (1 / (1 + np.exp(-table[:, action[i], 2 * terminated[j] :][:, :2]))) @ q(x_next)[j]

    expected = np.mean([np.log(2 * compute_real_probability(i, i)) for i in range(n)])
    expected += np.mean([np.log(2 - 2 * compute_real_probability(i, j)) for i in range(n) for j in range(n) if i != j])
    value = training.compute_contrastive_likelihood(
        training.EncoderParameters(f, q, table), training.TrainingBatch(x, action, x_next, terminated)
    )
    assert value == pytest.approx(expected, abs=0.004)


def test_classifier_finds_live_states_without_initial_clustering():
    (data, _), (test_batch, is_live) = sample_lock_step(3000, 0, horizon=4), sample_lock_step(1000, 1, horizon=4)
    rng, constant_encoder = (
        np.random.default_rng(0),
        Encoder.from_linear(np.zeros(8, np.float32), np.zeros((8, 1)), np.zeros(1)),
    )
    start = replace(Gaussian().fit(data, Context(rng)), f=constant_encoder, q=constant_encoder)
    model = Neural.fit(Contrastive(), data, Context(rng, warm_start=start))
    assert compute_purity(model.compute_posterior(test_batch.x_next).argmax(1), is_live * 1) > 0.99


@pytest.mark.parametrize("function_class", [Gaussian(), Tabular()])
def test_bonus_is_elliptical(function_class):
    rng = np.random.default_rng(0)
    state, action = rng.integers(3, size=(2, 300))
    data = build_batch(np.eye(3)[state], action, np.eye(3)[state * action % 3], 3)
    data = replace(data, observations=np.eye(3), source_index=state, target_index=state * action % 3)
    dynamics = function_class.fit(data, Context(rng))
    phi = to_dense(dynamics.features(np.eye(3)))
    sigma = np.eye(dynamics.rank) + sum(np.outer(row, row) for row in phi[state, action])
    expected = np.sqrt(np.einsum("sai,ij,saj->sa", phi, np.linalg.inv(sigma), phi))
    np.testing.assert_allclose(build_width_function(dynamics, data)(dynamics.features(np.eye(3))), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "name", "settings", "episodes"),
    [
        (homer, LOCK_ID, {"horizon": 8}, 4000),
        (pcid, SEPARABLE_LOCK_ID, {"horizon": 10}, 5000),
        (pcid, LOCK_ID, {"horizon": 10, "live_states": 1}, 5000),
        (rep_ucb, LOCK_ID, {"horizon": 8}, 2500),
    ],
)
def test_opens_a_lock_and_predicts_its_return(algorithm, name, settings, episodes):
    settings = settings | {"combination_seed": 5}
    policy = algorithm(name, env_args=settings, episodes=episodes)
    result = fl.evaluate(policy, name, env_args=settings, episodes=500)
    assert (result.returns >= 1).mean() >= 0.95 and policy.value == pytest.approx(result.mean_return, abs=0.08)


def test_homer_learns_states_that_clustering_does_not_find():
    env = partial(HiddenBitEnv, lambda obs: obs[0] * obs[1] > 0, 4)
    assert fl.evaluate(homer(env, episodes=3000), env, episodes=500).mean_return > 0.85


@pytest.mark.parametrize(
    ("algorithm", "name"), [(homer, "RandomBlock"), (pcid, "RandomBlock"), (rep_ucb, "RandomSimplex")]
)
def test_exact_regret_is_small(algorithm, name):
    env_id = f"flambe_rl/{name}-v0"
    env = gym.make(env_id, horizon=2)
    policy = algorithm(env_id, env_args={"horizon": 2}, episodes=2500)
    assert analysis.regret(env, policy) < 0.02 and policy.value == pytest.approx(analysis.value(env, policy), abs=0.05)


@parametrize_algorithm
def test_learns_where_episodes_terminate(algorithm):
    policy = algorithm(Corridor, episodes=300)
    assert fl.evaluate(policy, Corridor, episodes=2).mean_return == 1 and policy.value == pytest.approx(1, abs=0.05)


@parametrize_algorithm
@pytest.mark.parametrize("limits", [{"steps": 1}, {"episodes": 1}, {"episodes": 45, "steps": 9000}, {"steps": 130}])
def test_budgets_are_hard_caps(algorithm, limits):
    counters = make_counters()
    policy = algorithm(lambda: StepCountingWrapper(gym.make("FrozenLake-v1"), counters), horizon=6, **limits)
    assert (policy.episodes, policy.steps) == (counters["episodes"], counters["steps"])
    assert all(counters[name] <= limit for name, limit in limits.items()) and any(
        counters[n] == limit for n, limit in limits.items()
    )
    assert {policy(obs, step) for obs in range(16) for step in range(6)} <= {0, 1, 2, 3}


@parametrize_algorithm
def test_run_is_determined_by_seed(algorithm):
    def collect_actions(seed):
        counters = make_counters()
        policy = algorithm(
            lambda: StepCountingWrapper(gym.make(LOCK_ID, horizon=2, actions=3), counters), episodes=150, seed=seed
        )
        return counters["actions"], policy.value

    assert collect_actions(0) == collect_actions(0) != collect_actions(1)


@pytest.mark.parametrize(
    ("algorithm", "settings", "error", "message"),
    [
        (homer, {"hidden": -1}, ValueError, "hidden must be"),
        (homer, {"encoder": "conv"}, NotApplicable, "Discrete"),
        (pcid, {"states": 0}, ValueError, "states must be"),
        (rep_ucb, {"alpha": 0}, ValueError, "alpha must be"),
    ],
)
def test_invalid_settings_are_rejected(algorithm, settings, error, message):
    with pytest.raises(error, match=message):
        algorithm("FrozenLake-v1", episodes=10, **settings)

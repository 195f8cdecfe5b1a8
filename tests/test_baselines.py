import itertools

import gymnasium as gym
import numpy as np
import pytest
from helpers import Corridor, StepCountingWrapper, make_counters

import flambe_rl as fl
from flambe_rl import analysis, envs
from flambe_rl.baselines import NotApplicable, lsvi_ucb, olive, uniform, witness
from flambe_rl.baselines.decoys import build_decoy_class
from flambe_rl.baselines.elimination import VersionSpace
from flambe_rl.data.store import TransitionStore

ELIMINATION_ALGORITHMS = [olive, witness]


def find_true_indices(env, classes):
    def find_index(members, true_member):
        return next(i for i, member in enumerate(members) if np.array_equal(member, true_member))

    return [
        (find_index(c.phis, phi), find_index(c.mus, mu)) for c, phi, mu in zip(classes, env.phi, env.mu, strict=True)
    ]


@pytest.mark.parametrize("algorithm", [*ELIMINATION_ALGORITHMS, lsvi_ucb, uniform])
@pytest.mark.parametrize("limits", [{"episodes": 90}, {"steps": 205}, {"episodes": 1}, {"steps": 1, "episodes": 9}])
def test_budgets_are_hard_caps_and_usage_is_reported(algorithm, limits):
    counters = make_counters()
    policy = algorithm(lambda: StepCountingWrapper(envs.random_simplex(states=6), counters), **limits)
    assert (policy.episodes, policy.steps) == (counters["episodes"], counters["steps"])
    assert all(counters[name] <= limit for name, limit in limits.items())
    assert any(counters[name] == limit for name, limit in limits.items())
    assert policy(0, 3) in range(3)


@pytest.mark.parametrize("algorithm", ELIMINATION_ALGORITHMS)
@pytest.mark.parametrize("seed", range(3))
def test_elimination_solves_lock_and_retains_true_model_in_few_rounds(algorithm, seed):
    horizon = 6
    env = envs.low_rank_lock(horizon=horizon, seed=seed)
    policy = algorithm(lambda: envs.low_rank_lock(horizon=horizon, seed=seed), episodes=3000, seed=seed)
    assert analysis.regret(env, policy) < 0.02 < 0.5 < analysis.optimal_value(env)
    true_indices = find_true_indices(env, policy.classes)
    assert policy.survives(true_indices)
    assert all(pair in remaining_pairs for pair, remaining_pairs in zip(true_indices, policy.survivors, strict=True))
    assert not policy.survives([((i + 1) % 6, j) for i, j in true_indices])
    assert 0 < policy.rounds <= horizon * 2  # H·d; the budget would allow 32


@pytest.mark.parametrize("algorithm", ELIMINATION_ALGORITHMS)
@pytest.mark.parametrize("make_env", [envs.random_simplex, envs.random_signed])
def test_elimination_with_shared_class_stops_when_certified(algorithm, make_env):
    env, other_env = make_env(states=8, horizon=3), make_env(states=8, horizon=3, seed=1)
    classes = fl.Finite([*other_env.phi[:2], *env.phi], [*other_env.mu[:2], *env.mu])
    policy = algorithm(env, classes=classes, epsilon=0.2, episodes=50_000)
    assert policy.certified and policy.episodes < 10_000
    assert analysis.regret(env, policy) < 0.2 and policy.survives(find_true_indices(env, [classes] * 3))
    assert policy.value == pytest.approx(analysis.value(env, policy), abs=0.15)


def test_certificate_uses_true_start_distribution():
    # One decoy is correct on its own trajectories and overestimates non-initial states. The true model pays more.
    next_states = np.zeros((2, 6, 2), int)
    next_states[0, 0], next_states[1, 1:] = [0, 5], 5
    phis, reward = np.eye(6)[next_states], np.zeros((2, 6, 2))
    reward[1, 5] = 1
    env = fl.FiniteMDP(phis[0], np.eye(6), np.eye(6)[0], reward)
    policy = olive(env, classes=fl.Finite(phis, [np.eye(6)]), epsilon=0.5, episodes=2000)
    assert policy.certified and analysis.regret(env, policy) == 0


def test_witness_refutes_models_that_have_no_bellman_error():
    env = envs.random_simplex(states=6, horizon=3)
    olive_policy, witness_policy = (algorithm(env, episodes=1000) for algorithm in ELIMINATION_ALGORITHMS)
    assert len(olive_policy.survivors[-1]) == 36  # with nothing after the last step, all its models predict the same
    assert len(witness_policy.survivors[-1]) < 6 and witness_policy.survives(
        find_true_indices(env, witness_policy.classes)
    )


def test_optimistic_model_has_maximum_value():
    env, rng = envs.random_simplex(states=5, horizon=3), np.random.default_rng(0)
    classes = [build_decoy_class(phi, mu, rng) for phi, mu in zip(env.phi, env.mu, strict=True)]
    classes = [fl.Finite(c.phis[:3], c.mus[:3]) for c in classes]
    values = [
        analysis.optimal_value(fl.FiniteMDP.from_kernel(np.stack(kernels), reward=env.reward))
        for kernels in itertools.product(*(c.kernels for c in classes))
    ]
    optimistic_model = VersionSpace(classes, env.reward, 1.0).find_optimistic_candidate(env.start, rng)
    assert optimistic_model.v[0] @ env.start == pytest.approx(max(values))


def test_true_model_index_is_random_among_decoys():
    env, rng = envs.random_simplex(states=6, horizon=1), np.random.default_rng(0)
    indices = np.array([find_true_indices(env, [build_decoy_class(env.phi[0], env.mu[0], rng)])[0] for _ in range(50)])
    assert set(indices[:, 0]) == set(indices[:, 1]) == set(range(6))


def test_explicit_classes_and_reward_support_env_without_tables():
    true_phi = np.eye(5)[[[0, 1], [0, 2], [1, 3], [2, 4], [4, 4]]]
    reward = np.zeros((5, 2))
    reward[3, 1] = 1
    classes = fl.Finite([true_phi[:, ::-1], true_phi], [np.eye(5)])
    assert fl.evaluate(olive(Corridor, classes=classes, reward=reward, episodes=2000), Corridor).mean_return == 1
    with pytest.raises(NotApplicable, match="give a `reward` table"):
        olive(Corridor, classes=classes, episodes=10)
    with pytest.raises(NotApplicable, match="refute every candidate"):
        witness(Corridor, classes=fl.Finite([true_phi[:, ::-1]], [np.eye(5)]), reward=reward, episodes=2000)
    with pytest.raises(ValueError, match="one for each of the 8 steps"):
        olive(Corridor, classes=[classes], reward=reward, episodes=10)


def make_relabeled_lock():
    env = envs.low_rank_lock()
    return gym.wrappers.TransformObservation(env, lambda state: 11 - state, env.observation_space)


@pytest.mark.parametrize(
    ("algorithm", "env", "reason"),
    [
        (olive, "flambe_rl/Lock-v0", "Discrete observations"),
        (witness, "FrozenLake-v1", "no FiniteMDP"),
        (olive, lambda: gym.wrappers.TransformReward(envs.low_rank_lock(), lambda r: -r), "no FiniteMDP"),
        (lsvi_ucb, "FrozenLake-v1", "true features"),
        (lsvi_ucb, make_relabeled_lock, "true features"),
    ],
)
def test_not_applicable_error_names_reason(algorithm, env, reason):
    with pytest.raises(NotApplicable, match=reason):
        algorithm(env, episodes=10)


def test_lock_features_encode_latent_state():
    for name, step in itertools.product(("Lock", "DistractorLock", "SimplexLock"), (0, 1)):
        env = gym.make_vec(f"flambe_rl/{name}-v0", 20_000, actions=2)
        obs, info = env.reset(seed=0)
        action = np.arange(20_000) % 2
        if step:
            obs, *_, info = env.step(action)
        probability = env.features(obs, action, step)[np.arange(20_000), 2 * info["state"] + action]
        if name == "SimplexLock" and step:  # the state is drawn: the features must be calibrated
            assert probability.mean() == pytest.approx((env.features(obs, action, 1) ** 2).sum(1).mean(), abs=0.004)
            assert probability.min() < 0.5
        else:
            assert (probability == 1).all()


def test_lsvi_ucb_opens_a_long_lock():
    env, env_args = "flambe_rl/Lock-v0", {"horizon": 25, "combination_seed": 3}
    assert fl.evaluate(lsvi_ucb(env, env_args=env_args, episodes=1200), env, env_args=env_args).mean_return > 0.95


def test_lsvi_ucb_learns_delayed_nonlinear_reward():
    env = envs.low_rank_lock(horizon=4, actions=3)
    env.reward = env.reward * np.random.default_rng(0).uniform(0.5, 1, env.reward.shape)
    env.reward[:-1] = 0
    assert analysis.regret(env, lsvi_ucb(env, episodes=300)) < 0.01 < 0.4 < analysis.optimal_value(env)


def test_uniform_baseline_is_uniform_and_respects_memory_limit(monkeypatch):
    sizes, add_rollout, counters = [], TransitionStore.add_rollout, make_counters()
    monkeypatch.setattr(
        TransitionStore,
        "add_rollout",
        lambda store, *env_args: (sizes.append(store.nbytes), add_rollout(store, *env_args)),
    )
    env = envs.random_block(states=8)
    policy = uniform(lambda: StepCountingWrapper(envs.random_block(states=8), counters), episodes=3000, memory=2**17)
    np.testing.assert_allclose(np.bincount(counters["actions"]) / counters["steps"], 1 / 3, atol=0.02)
    assert analysis.regret(env, policy) < 0.03
    assert 2**16 < max(sizes) <= 2**17

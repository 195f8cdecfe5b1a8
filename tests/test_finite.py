import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import StepCountingWrapper, make_counters, make_factory

import flambe_rl as fl
from flambe_rl import analysis, envs

ENV_NAMES = [
    "RandomSimplex",
    "RandomSigned",
    "RandomBlock",
    "HardToReach",
    "LowRankLock",
    "Proposition1",
    "Proposition2",
    "LowerBound",
]


def assert_normalized(phi, mu):
    """Definition 1, with every corner g of the cube."""
    corners = (np.arange(2 ** mu.shape[1])[:, None] >> np.arange(mu.shape[1])) & 1
    assert np.linalg.norm(phi, axis=-1).max() <= 1 + 1e-6
    assert np.linalg.norm(corners @ mu.T, axis=1).max() <= np.sqrt(len(mu)) * (1 + 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ENV_NAMES)
def test_generators_give_valid_normalized_envs(name):
    size_args = {"states": 12} if name.startswith("Random") else {"starts": 9} if name == "LowerBound" else {}
    env = gym.make(f"flambe_rl/{name}-v0", seed=3, **size_args).unwrapped
    check_env(env)
    for phi, mu, kernel in zip(env.phi, env.mu, env.kernel, strict=True):
        assert_normalized(phi, mu)
        assert analysis.rank(kernel) <= len(mu)


@pytest.mark.parametrize("function_class", [fl.Signed(), fl.Factored(), fl.Tabular()], ids=lambda c: c.name)
def test_learned_tables_are_normalized_and_match_samples(function_class):
    model = fl.explore(
        make_factory(envs.proposition_2(horizon=2)), episodes=3000, classes=function_class, stationary=False
    )
    kernel, (states, actions) = analysis.kernel(model), np.divmod(np.arange(45), 3)
    assert kernel.min() > -1e-9
    np.testing.assert_allclose(kernel.sum(-1), 1, atol=1e-6)
    step = model.mdp.steps[1]
    phi = model.features(states, actions, 1)[:, : step.rank]
    assert_normalized(phi, step.outcomes.mu @ np.eye(15))
    assert (phi.min() < 0) == (function_class.name == "signed")
    samples = model.sample(np.full(20_000, 4), np.full(20_000, 2), 1, seed=0)[0]
    np.testing.assert_allclose(np.bincount(samples, minlength=15) / 20_000, kernel[1, 4, 2], atol=0.015)


def test_env_samples_its_kernel():
    env, counts = envs.random_signed(states=4, actions=2, horizon=2), np.zeros((2, 4, 2, 4))
    env.reset(seed=0)
    for action in np.arange(12_000) % 2:
        state = env.reset()[0]
        for h in range(2):
            next_state, reward, terminated, truncated, _ = env.step(action)
            assert (reward, terminated, truncated) == (env.reward[h, state, action], False, h == 1)
            counts[h, state, action, next_state] += 1
            state = next_state
    np.testing.assert_allclose(counts / counts.sum(-1, keepdims=True), env.kernel, atol=0.07)


PHI, MU = np.full((2, 3, 2, 2), 0.5), np.full((2, 2, 3), 1 / 3)


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.FiniteMDP(replace_entry(PHI, (1, 2, 0, 0), 0.7), MU), r"\[1, 2, 0\] sums to 1.2"),
        (lambda: fl.FiniteMDP(PHI, replace_entry(MU, (1, 0), [-1, 1, 1])), r"\[1, 0, 0, 0\] is -0.333333, a negative"),
        (lambda: fl.FiniteMDP(replace_entry(PHI, (0, 1, 1, 0), np.nan), MU), r"phi\[0, 1, 1, 0\] is nan"),
        (lambda: fl.FiniteMDP(PHI, MU.swapaxes(1, 2)), r"mu must have shape \(2, 2, 3\)"),
        (lambda: fl.FiniteMDP(PHI[0, 0], MU), r"phi must have shape \(H, S, K, d\) or"),
        (lambda: fl.FiniteMDP(PHI, MU, start=[0.5, 0.5, 0.5]), "start sums to 1.5"),
        (lambda: fl.FiniteMDP(PHI, MU, reward=np.ones((2, 3))), r"reward must have shape \(3, 2\)"),
        (lambda: fl.FiniteMDP(PHI[0], MU[0]), "give a horizon"),
        (lambda: fl.FiniteMDP.from_kernel(np.full((3, 2, 3), 0.3), horizon=2), r"kernel\[0, 0\] sums to 0.9"),
        (lambda: envs.random_simplex(states=10**6), "the limit is"),
        (
            lambda: fl.Finite([PHI[0], 2 * PHI[0]], MU),
            r"phis\[1\] makes a transition kernel with no partner.*sums to 2",
        ),
        (lambda: fl.Finite(PHI, [MU[0], -MU[0]]), r"mus\[1\] makes.*negative"),
        (lambda: fl.Finite([PHI[0], PHI[0, :2]], MU), r"phis\[1\] has shape"),
        (lambda: fl.Finite(PHI, [MU[0].T]), "mus must have shape"),
        (lambda: fl.Finite([], MU), "phis is empty"),
        (lambda: fl.explore(envs.proposition_1(), classes=fl.Signed(), planner=fl.Simplex()), "elliptical planner"),
        (lambda: analysis.model_error(envs.proposition_1(), np.ones((3, 2, 3))), "must have shape"),
    ],
)
def test_invalid_arrays_are_rejected_with_index(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_mismatched_classes_are_rejected_before_first_step():
    counters = make_counters()
    with pytest.raises(ValueError, match="the env has 10 states"):
        fl.explore(StepCountingWrapper(envs.proposition_1(), counters), classes=fl.Finite(PHI, MU))
    assert counters == make_counters()


@pytest.mark.parametrize("oracle", ["mle", "adversarial"])
@pytest.mark.parametrize("make_env", [envs.random_simplex, envs.random_signed])
def test_finite_classes_select_true_model(make_env, oracle, tmp_path):
    env, decoys = make_env(states=8, horizon=3), make_env(states=8, horizon=4, seed=1)
    classes = fl.Finite([*decoys.phi, *env.phi], [*decoys.mu, *env.mu], oracle)
    fl.explore(make_factory(env), classes=classes, schedule=fl.Paper(n=300, rounds=2), planner=fl.Elliptical(0.3)).save(
        tmp_path / "m"
    )
    model = fl.load(tmp_path / "m")
    assert [step.choice for step in model.mdp.steps] == [(4, 4), (5, 5), (6, 6)]
    assert analysis.model_error(env, model).max() < 1e-12


def test_exact_mle_error_is_within_bound():
    """The nearest candidates are so close that the MLE is usually wrong, and the farthest exceed the bound."""
    mu, rng, sample_count = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]), np.random.default_rng(0), 1000
    phis = rng.dirichlet([1, 1], (50, 3, 2))
    phis = phis[0] + np.geomspace(0.02, 1, 50)[:, None, None, None] * (phis - phis[0])
    env = fl.FiniteMDP(phis[0], mu, horizon=1)

    def compute_total_error(kernel):
        return sample_count * ((np.abs(kernel - env.kernel).sum(-1) / 2) ** 2).mean()

    options = {"classes": fl.Finite(phis, [mu]), "schedule": fl.Paper(n=sample_count, rounds=1)}
    errors = [
        compute_total_error(analysis.kernel(fl.explore(make_factory(env), seed=seed, **options))) for seed in range(10)
    ]
    assert 0 < np.median(errors) <= max(errors) <= analysis.mle_bound(50) < max(map(compute_total_error, phis @ mu))


def test_defaults_exploit_a_low_rank():
    env = envs.random_simplex(horizon=2, seed=12)
    model, tabular_model = (
        fl.explore(make_factory(env), episodes=8000, **options) for options in ({}, {"classes": fl.Tabular()})
    )
    assert model.summary.ranks == [3, 3]
    assert analysis.model_error(env, model).max() < 0.5 * analysis.model_error(env, tabular_model).max()
    for reward in np.random.default_rng(0).random((5, 2, 40, 3)):
        assert analysis.regret(env, model.plan(lambda s, a, _, h, r=reward: r[h, s, a]), reward) < 0.02


def test_signed_features_beat_simplex_ones_on_proposition_2():
    env = envs.proposition_2(horizon=2)
    transitions = fl.explore(make_factory(env), episodes=12_000, classes=fl.Tabular()).transitions
    signed, simplex = (
        analysis.model_error(env, fl.fit(transitions, classes=c, rank=10)).max() for c in (fl.Signed(), fl.Factored())
    )
    assert signed < 0.06
    assert simplex > 2 * signed


def test_learns_a_low_rank_mdp_on_which_uniform_exploration_fails():
    env = envs.low_rank_lock(horizon=8, seed=4)
    assert analysis.block_size(env.kernel[0]) > analysis.rank(env.kernel[0]) == 2
    assert 8000 * analysis.value(env, np.full((12, 5), 0.2)) < 0.05
    model = fl.explore(make_factory(env), episodes=8000)
    assert analysis.value(env, model.plan()) > 0.95 * analysis.optimal_value(env)


@pytest.mark.parametrize("uses_true_class", [False, True])
@pytest.mark.parametrize("planner", [fl.Elliptical(), fl.Simplex()], ids=["elliptical", "simplex"])
def test_unreachable_latents_do_not_increase_episode_count(planner, uses_true_class):
    """A known class even tells the planner of the latent that nothing reaches."""

    def count_episodes(probability):
        env = envs.hard_to_reach(chance=probability)
        options = {"classes": fl.Finite(env.phi[:1], env.mu[:1])} if uses_true_class else {}
        model = fl.explore(
            make_factory(env), episodes=10**6, schedule=fl.Adaptive(visits=100), planner=planner, **options
        )
        assert model.summary.stopped == "nothing is left to cover"
        assert analysis.model_error(env, model).max() < 0.15
        return model.summary.episodes

    assert max(count_episodes(1e-9), count_episodes(1e-3)) < 2 * count_episodes(0.3) < 20_000

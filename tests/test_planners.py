from dataclasses import dataclass

import numpy as np
import pytest
from helpers import build_true_mdp, enumerate_occupancies, make_factory

import flambe_rl as fl
from flambe_rl import analysis, envs
from flambe_rl.models.gaussian import GaussianDynamics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.regression import RegressedDynamics
from flambe_rl.planning.planner import Mixture

SMALL_MDP_ARGS = {"states": 3, "actions": 2, "rank": 3, "horizon": 3}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("h", [0, 2])
def test_simplex_planners_guarantee(h, seed):
    env = envs.random_simplex(**SMALL_MDP_ARGS, seed=seed)
    cover = fl.Simplex().cover(build_true_mdp(env), h)
    max_occupancy = np.tensordot(enumerate_occupancies(env)[:, h], env.phi[h], 2).max(0)
    np.testing.assert_allclose(cover.members[0].solution.value, max_occupancy, rtol=1e-6)
    assert (max_occupancy <= 3 * np.tensordot(analysis.occupancy(env, cover)[h], env.phi[h], 2) + 1e-9).all()


def compute_worst_objective(env, cover, h):
    """max_π E_π φᵀ(Σ_ρ + I/T)⁻¹φ / T, by brute force."""
    phi, rounds = env.phi[h], len(cover.members)
    sigma = np.einsum("sa,sai,saj->ij", analysis.occupancy(env, cover)[h], phi, phi)
    bonus = ((phi @ np.linalg.inv(sigma + np.eye(len(sigma)) / rounds)) * phi).sum(-1)
    return np.tensordot(enumerate_occupancies(env)[:, h], bonus, 2).max() / rounds


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("beta", [0.03, 0.3, 5])
@pytest.mark.parametrize("make_env", [envs.random_simplex, envs.random_signed])
def test_elliptical_planners_guarantee_and_rounds(make_env, beta, seed):
    env = make_env(**SMALL_MDP_ARGS, seed=seed)
    cover = fl.Elliptical(beta).cover(build_true_mdp(env), 2)
    assert 1 <= len(cover.members) <= analysis.elliptical_rounds(3, beta)
    assert compute_worst_objective(env, cover, 2) <= beta
    if len(cover.members) > 1:  # and it halts as soon as it may
        assert compute_worst_objective(env, Mixture(cover.members[:-1]), 2) > beta


@dataclass(frozen=True)
class TableSampler(fl.Sampler):
    """A user's model with only φ and a sampler."""

    phi: np.ndarray
    kernel: np.ndarray

    def features(self, x):
        return self.phi[x.argmax(1)]

    def sample(self, x, action, rng):
        return rng.multinomial(1, self.kernel[x.argmax(1), action]), np.zeros(len(x), bool)


def test_elliptical_planner_needs_only_phi_and_samp():
    env = envs.low_rank_lock(actions=3, horizon=4)
    invalid_outcomes = fl.Outcomes(np.zeros((1, 12)), np.zeros(1, bool), np.full((2, 1), np.nan))
    steps = [
        RegressedDynamics(TableSampler(phi, kernel), invalid_outcomes, np.eye(2))
        for phi, kernel in zip(env.phi, env.kernel, strict=True)
    ]
    cover = fl.Elliptical(0.25, samples=150).cover(LowRankMDP(build_true_mdp(env).start, steps), 3)
    assert analysis.coverage(env, cover, 3) < 3
    assert analysis.coverage(env, Mixture(), 3) > 50


@dataclass(frozen=True)
class CountingClass(fl.FunctionClass):
    def fit(self, data, context):
        counts = np.full((12, data.num_actions, 12), 1e-3)
        np.add.at(counts, (data.x.argmax(1), data.action, data.x_next.argmax(1)), 1)
        kernel = counts / counts.sum(-1, keepdims=True)
        live_probability = kernel[..., :6].sum(-1)
        return TableSampler(np.stack([live_probability, 1 - live_probability], -1), kernel)


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 3000, "stationary": False},
        {"schedule": fl.Paper(400, 3), "planner": fl.Elliptical(0.4, samples=60)},
    ],
)
def test_class_of_samplers_explores_plans_and_reloads(options, tmp_path):
    env = envs.low_rank_lock(actions=3, horizon=4)
    fl.explore(make_factory(env), classes=CountingClass(), **options).save(tmp_path / "model")
    policy = fl.load(tmp_path / "model", like=TableSampler).plan()
    assert analysis.value(env, policy) > 0.9 * analysis.optimal_value(env)


def test_data_are_planned_two_steps_behind():
    """The state is the list of actions so far, and the planner's only policy always takes action 0."""
    requested_steps, next_states_by_step = [], {}
    kernel = np.eye(31)[np.minimum(2 * np.arange(31)[:, None] + [1, 2], 30)]
    env = fl.FiniteMDP.from_kernel(kernel, start=np.eye(31)[0], horizon=4)

    class FirstActionPlanner(fl.Simplex):
        def cover(self, mdp, h, seed=0):
            requested_steps.append(h)
            return Mixture(
                super().cover(build_true_mdp(env), h).members[:1]
            )  # nothing reaches state 0, so all actions tie

    class RecordingTabular(fl.Tabular):
        def fit(self, data, context):
            next_states_by_step[data.step[0]] = data.x_next[np.argsort(data.row_index)][4000:].argmax(1)
            return super().fit(data, context)

    fl.explore(
        make_factory(env), schedule=fl.Paper(n=4000, rounds=2), planner=FirstActionPlanner(), classes=RecordingTabular()
    )
    assert requested_steps == [0, 1, 2]
    actions = ((next_states_by_step[3] + 1)[:, None] >> np.arange(3, -1, -1)) & 1
    # t is uniform on 0..3 and ρ_t plans steps 0..t-1; t = 2 covers φ_1 and then takes two uniform actions.
    np.testing.assert_allclose(actions.mean(0), [1 / 8, 2 / 8, 3 / 8, 4 / 8], atol=0.03)
    assert len(next_states_by_step[3]) == 4000


def test_level_by_level_solves_lock_without_sampling(monkeypatch):
    for model_class in (fl.Dynamics, GaussianDynamics):
        monkeypatch.setattr(model_class, "sample", lambda *_: pytest.fail("SAMP was called"))
    env, env_args = "flambe_rl/Lock-v0", {"horizon": 8}
    model = fl.explore(env, env_args=env_args, schedule=fl.LevelByLevel(n=700))
    assert model.summary.episodes == 8 * 700
    assert fl.evaluate(model.plan(), env, env_args=env_args).mean_return > 0.95


@pytest.mark.parametrize("make_env", [envs.low_rank_lock, envs.random_signed])
def test_lsvi_ucb_with_true_features(make_env):
    env = make_env(horizon=6)
    env.reward = env.phi[..., 0] * (np.arange(6) == 5)[:, None, None]  # linear in φ, as the algorithm assumes
    assert analysis.regret(env, fl.lsvi_ucb(env, env.features, episodes=400)) < 0.01
    assert analysis.regret(env, np.full(env.reward.shape, 1 / env.action_space.n)) > 0.08


def test_lsvi_ucb_with_learned_features(lock_model, make_lock):
    policy = fl.lsvi_ucb(make_lock, lock_model.features, episodes=150)
    assert fl.evaluate(policy, make_lock).mean_return > 0.95
    with pytest.raises(ValueError, match=r"features must have shape \(n, d\)"):
        fl.lsvi_ucb(make_lock, lambda obs, action, step: action, episodes=5)

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import enumerate_occupancies

import flambe_rl as fl
from flambe_rl import analysis, envs

SMALL_MDP_ARGS = {"states": 3, "actions": 2, "rank": 2, "horizon": 3}


@pytest.mark.parametrize("seed", range(4))
def test_exact_quantities_match_brute_force(seed):
    env, other_env = envs.random_simplex(**SMALL_MDP_ARGS, seed=seed), envs.random_signed(**SMALL_MDP_ARGS, seed=seed)
    occupancies, difference = enumerate_occupancies(env), other_env.kernel - env.kernel
    worst_error = (occupancies * np.abs(difference).sum(-1) / 2).sum((2, 3)).max(0)
    np.testing.assert_allclose(analysis.model_error(env, other_env.kernel), worst_error)
    v = np.random.default_rng(seed).random(3)
    worst_error = (occupancies * np.abs(difference @ v)).sum((2, 3)).max(0)
    np.testing.assert_allclose(analysis.backup_error(env, other_env.kernel, v), worst_error)
    values, uniform = (occupancies * env.reward).sum((1, 2, 3)), np.full((3, 2), 0.5)
    assert analysis.regret(env, uniform) == pytest.approx(values.max() - values.mean())
    arrivals = np.tensordot(occupancies[:, 1], env.kernel[1], 2)
    assert analysis.coverage(env, uniform, 1) == pytest.approx((arrivals.max(0) / arrivals.mean(0)).max())


@pytest.mark.parametrize("seed", range(3))
def test_lemma_1_holds_for_learned_features(seed):
    env = envs.random_simplex(**SMALL_MDP_ARGS, seed=seed)
    model, occupancies = fl.explore(env, episodes=200, rank=2, stationary=False), enumerate_occupancies(env)
    epsilon, (states, actions) = analysis.model_error(env, model), np.divmod(np.arange(6), 2)
    for h, step in enumerate(model.mdp.steps):
        errors = []
        for v in itertools.product([0.0, 1.0], repeat=3):
            theta = step.outcomes.mu @ np.array(v)[model.codec.decode(step.outcomes.x)]
            gap = model.features(states, actions, h)[:, : step.rank] @ theta - env.kernel[h].reshape(6, 3) @ v
            errors.append((occupancies[:, h].reshape(-1, 6) @ np.abs(gap)).max())
            assert errors[-1] == pytest.approx(analysis.backup_error(env, model, v)[h], abs=1e-6)
        assert epsilon[h] / 3 < max(errors) <= epsilon[h] + 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_plans_are_optimal_in_the_model(seed):
    model = fl.explore(envs.random_signed(**SMALL_MDP_ARGS, seed=seed), episodes=400)
    model = replace(model, transitions=None, transition_sample=None)  # real rows would adjust the plan and its value
    start = model.mdp.start
    learned_mdp = fl.FiniteMDP.from_kernel(analysis.kernel(model), start=(start.mu @ start.x)[0])
    reward_table = np.random.default_rng(seed).standard_normal((3, 3, 2, 3))
    policy, reward = (
        model.plan(lambda s, a, next_state, h: reward_table[h, s, a, next_state]),
        (learned_mdp.kernel * reward_table).sum(-1),
    )
    optimal_value = (enumerate_occupancies(learned_mdp) * reward).sum((1, 2, 3)).max()
    assert (policy.value, analysis.value(learned_mdp, policy, reward)) == pytest.approx(
        (optimal_value, optimal_value), abs=1e-5
    )


def enumerate_partitions(items):
    if not items:
        yield []
    for rest in enumerate_partitions(items[1:]) if items else ():
        yield [[items[0]], *rest]
        yield from ([*rest[:i], [items[0], *block], *rest[i + 1 :]] for i, block in enumerate(rest))


@pytest.mark.parametrize(("env", "size"), [(envs.proposition_1(6), 6), (envs.random_block(6, rank=3), 3)])
def test_proposition_1_against_all_partitions(env, size):
    table = env.kernel[0].reshape(-1, 6)
    valid = [
        p
        for p in enumerate_partitions(list(range(6)))
        if all(np.linalg.matrix_rank(table[:, block]) == 1 for block in p)
    ]
    assert analysis.block_size(table) == min(map(len, valid)) == size


def test_proposition_1_separates_rank_from_block_size():
    table = envs.proposition_1(200).kernel[0]
    assert (analysis.rank(table), analysis.nonnegative_rank(table), analysis.block_size(table)) == (2, (2, 2), 200)


def test_proposition_2s_kernel_is_the_slack_matrix():
    edges = list(itertools.combinations(range(6), 2))
    matchings = [m for m in itertools.combinations(edges, 3) if len({node for edge in m for node in edge}) == 6]
    rows = [[edge in m for m in matchings] for edge in edges]
    rows += [
        [sum((a in u) != (b in u) for a, b in m) - 1 for m in matchings] for u in itertools.combinations(range(6), 3)
    ]
    expected = {tuple(np.round(np.array(row) / sum(row), 9)) for row in rows}
    assert set(map(tuple, envs.matching_kernel(6).round(9))) == expected


def test_proposition_2_separates_rank_from_nonnegative_rank():
    assert [analysis.rank(envs.matching_kernel(n)) for n in (6, 8)] == [10, 21]
    lower, upper = analysis.nonnegative_rank(envs.matching_kernel(6))
    assert 10 < lower <= upper == 15


def test_square_has_rank_3_and_nonnegative_rank_4():
    square = np.array([np.roll([0.5, 0.5, 0, 0], i) for i in range(4)])
    assert (analysis.rank(square), analysis.nonnegative_rank(square)) == (3, (4, 4))


@pytest.mark.parametrize("rank", [1, 2, 3, 5])
def test_proposition_3_bellman_rank_is_at_most_d(rank):
    env, decoy_env = (envs.random_signed(12, 3, rank, 3, seed) for seed in (0, 1))
    thetas, v = 3 * np.random.default_rng(0).standard_normal((20, 3, rank)), np.zeros(12)
    for h in (2, 1, 0):  # the first θ is the optimal one
        thetas[0, h] = env.mu[h] @ v
        v = (env.reward[h] + env.kernel[h] @ v).max(1)
    q = analysis.linear_q_functions(env, [env.phi, decoy_env.phi], thetas)
    assert analysis.regret(env, np.eye(3)[q[0].argmax(-1)]) == pytest.approx(0, abs=1e-12)
    assert np.linalg.norm(thetas[0], axis=1).max() <= 3 * np.sqrt(rank)
    assert analysis.bellman_rank(env, q) == rank


def test_bellman_rank_agrees_with_brute_force():
    env, q = envs.random_simplex(**SMALL_MDP_ARGS), np.random.default_rng(0).random((8, 3, 3, 2))
    greedy = q.argmax(-1)
    state_occupancies = enumerate_occupancies(env)[greedy.reshape(8, -1) @ 2 ** np.arange(8, -1, -1)].sum(-1)
    errors = np.zeros((3, 8, 8))
    for h, f, g, s in np.ndindex(3, 8, 8, 3):
        a = greedy[g, h, s]
        next_value = env.kernel[h, s, a] @ q[g, h + 1].max(1) if h < 2 else 0
        errors[h, f, g] += state_occupancies[f, h, s] * (q[g, h, s, a] - env.reward[h, s, a] - next_value)
    assert analysis.bellman_rank(env, q) == np.linalg.matrix_rank(errors, tol=1e-9).max() == 2


def test_error_respects_lower_bound_and_vanishes_with_more_episodes():
    def compute_error(episodes, seed):
        env = envs.lower_bound(starts=60, seed=seed)
        return analysis.model_error(env, fl.explore(env, episodes=episodes, classes=fl.Tabular()))[0]

    assert np.mean([compute_error(40, seed) for seed in range(10)]) >= analysis.lower_bound_error(60, 40) > 0.25
    assert compute_error(1000, 0) < 0.05


def test_sample_complexity_has_exponents_of_theorems():
    base_arguments = {"horizon": 3, "actions": 2, "rank": 5, "epsilon": 0.1}
    for theorem, powers in ((analysis.theorem_2, (22, 9, 7, -10)), (analysis.theorem_3, (11, 5, 5, -3))):
        for name, power in zip(base_arguments, powers, strict=True):
            ratio = (
                theorem(**base_arguments | {name: 2 * base_arguments[name]}, class_size=9).episodes
                / theorem(**base_arguments, class_size=9).episodes
            )
            assert math.log2(ratio) == pytest.approx(power, abs=0.06)
    assert analysis.theorem_3(1, 1, 1, 1, math.e / 2, 0.5) == pytest.approx((1, 2, None, 2))

import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import build_batch, sample_lock_step
from scipy.stats import multivariate_normal

import flambe_rl as fl
from flambe_rl.learning.selection import HeldOutSelector
from flambe_rl.networks import training
from flambe_rl.numerics.covariance import LowRankCovariance
from flambe_rl.numerics.dirichlet_evidence import compute_log_evidence, merge_by_evidence
from flambe_rl.numerics.sparse import to_dense

CLASSES = [fl.Gaussian(), fl.Neural(), fl.Neural(hidden=32)]


def make_context(**options):
    return fl.Context(np.random.default_rng(0), **options)


@pytest.mark.parametrize("function_class", CLASSES, ids=lambda c: c.name)
def test_recovers_a_locks_step_among_distractors(function_class):
    fit = function_class.fit(sample_lock_step(1500, 0, distractors=8)[0], make_context())
    test_batch, is_correct = sample_lock_step(1000, 1, distractors=8)
    phi = fit.features(test_batch.x)[np.arange(1000), test_batch.action]
    assert fit.rank == 2
    assert np.abs(phi[:, phi[is_correct].mean(0).argmax()] - is_correct).mean() < 0.01
    np.testing.assert_allclose(phi.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(to_dense(fit.outcomes.mu).sum(1), 1, atol=1e-5)
    entropy = -sum(p * np.log(p) for p in (is_correct.mean(), 1 - is_correct.mean()))
    assert fit.score_transitions(test_batch).mean() == pytest.approx(entropy, abs=0.02)


def sample_checkerboard(n, seed):
    """The state is the sign of a product of two coordinates, and the observations form no clusters."""
    rng = np.random.default_rng(seed)
    x, x_next, action = *rng.uniform(-1, 1, (2, n, 4)).astype(np.float32), rng.integers(2, size=n)
    x_next[:, 0] = np.abs(x_next[:, 0]) * np.sign(x_next[:, 1]) * np.sign(x[:, 0] * x[:, 1]) * (2 * action - 1)
    return build_batch(x, action, x_next, 2)


def test_held_out_likelihood_picks_a_neural_class_where_clustering_fails():
    data, test_batch = sample_checkerboard(4000, 0), sample_checkerboard(2000, 1)
    fit = HeldOutSelector().select_model(CLASSES, data, make_context(), None, level=2000)
    assert isinstance(fit.function_class, fl.Neural)
    assert (
        fit.dynamics.score_transitions(test_batch).mean()
        > 0.7 * np.log(2)
        > fl.Gaussian().fit(data, make_context()).score_transitions(test_batch).mean()
    )


def test_training_compiles_once_for_any_amount_of_data():
    cache_size = training.update_encoders._cache_size()
    for n in (100, 777, 5000):
        fl.Neural(hidden=5).fit(sample_lock_step(n, 0)[0], make_context())
    assert training.update_encoders._cache_size() == cache_size + 1


@pytest.mark.parametrize("n", [200, 600])
def test_noise_rarely_gives_rank_above_one(n):
    ranks = []
    for rng in map(np.random.default_rng, range(20)):
        x, x_next = rng.standard_normal((2, n, 128), np.float32)
        ranks.append(fl.Gaussian().fit(build_batch(x, rng.integers(10, size=n), x_next, 10), make_context()).rank)
    assert ranks.count(1) >= 18


@pytest.mark.parametrize("rank", [1, 3, 5])
def test_rank_can_be_fixed(rank):
    assert fl.Gaussian().fit(sample_lock_step(1000, 0)[0], make_context(rank=rank)).rank == rank


def test_gaussian_density_matches_true_density():
    covariance, rng = np.array([[0.09, 0.05], [0.05, 0.04]]), np.random.default_rng(0)
    action = rng.integers(2, size=3000)
    is_shifted = rng.random(3000) < np.where(action, 0.9, 0.2)
    x_next = rng.multivariate_normal([0, 0], covariance, 3000) + is_shifted[:, None] * [3, 0]
    fit = fl.Gaussian().fit(build_batch(rng.standard_normal((3000, 2)), action, x_next, 2), make_context())
    grid = np.stack(np.meshgrid(np.arange(-2, 5, 0.02), np.arange(-2, 2, 0.02)), -1).reshape(-1, 2)
    inputs = np.zeros_like(grid), np.ones(len(grid), int)
    density = np.exp(fit.log_density(*inputs, grid))
    true_density = sum(
        p * multivariate_normal(mean, covariance).pdf(grid) for p, mean in ((0.1, [0, 0]), (0.9, [3, 0]))
    )
    assert density.sum() * 0.02**2 == pytest.approx(1, abs=1e-3)
    assert np.abs(density - true_density).sum() * 0.02**2 / 2 < 0.05
    samples = fit.sample(*inputs, rng)[0]
    np.testing.assert_allclose(np.cov(samples[samples[:, 0] > 1.5].T), covariance, atol=0.01)


def test_whitened_weights_compute_same_function():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((500, 2)) @ rng.standard_normal((2, 6)) + 0.1 * rng.standard_normal((500, 6))).astype("f")
    noise, weight = LowRankCovariance.from_residuals(x, x), rng.standard_normal((6, 3))
    np.testing.assert_allclose(noise.whiten(x) @ noise.whiten_weights(weight), x @ weight, atol=1e-3)
    np.testing.assert_allclose(noise.unwhiten_weights(noise.whiten_weights(weight)), weight, atol=1e-3)


def test_evidence_is_the_product_of_one_step_ahead_predictions():
    rng = np.random.default_rng(0)
    rows, counts, total = rng.integers([2, 3, 4], size=(60, 3)), np.zeros((2, 3, 4)), 0
    prior = np.bincount(rows[:, 2]) / 60
    for s, a, z in rows:
        total += math.log((counts[s, a, z] + prior[z]) / (counts[s, a].sum() + 1) / prior[z])
        counts[s, a, z] += 1
    assert compute_log_evidence(counts) == pytest.approx(total)


def test_merge_joins_duplicates_and_keeps_rare_latent():
    true_table = np.array([[[0.97, 0.03], [1, 0]], [[1, 0], [0.5, 0.5]]])
    duplicated_table = true_table[[0, 1, 0]][..., [0, 0, 0, 1]] * [1 / 3, 1 / 3, 1 / 3, 1]
    state_of, latent_of = merge_by_evidence(np.random.default_rng(0).multinomial(300, duplicated_table), None)
    groups = [(assignment @ assignment.T).astype(int)[0].tolist() for assignment in (state_of, latent_of)]
    assert groups == [[1, 0, 1], [1, 1, 1, 0]]


def test_predicting_step_index_scores_zero():
    step = np.arange(200) % 10
    data = build_batch(step[:, None], np.zeros(200, int), step[:, None] + 1, 1)
    data = replace(data, observations=np.arange(11)[:, None], source_index=step, target_index=step + 1)
    dynamics = fl.Tabular().fit(data, make_context())
    assert dynamics.score_transitions(data).mean() == pytest.approx(np.log(10), abs=0.02)
    assert dynamics.score_transitions(replace(data, step=step)).mean() == pytest.approx(0, abs=1e-6)

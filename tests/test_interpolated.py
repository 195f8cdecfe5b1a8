"""The noise model and the step input of `Interpolated`, on logs of small systems whose dynamics are known."""

import numpy as np
import pytest

import flambe_rl as fl
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context
from flambe_rl.numerics.sparse import SparseArray, to_dense

HORIZON = 20
MOVES = np.array([[-0.1, 0.0], [0.1, 0.0]])


def simulate_batch(compute_next, row_count=4000, seed=0):
    """Transitions from uniform points of the square [-1, 1]², in which x' = compute_next(x, move, step, rng)."""
    rng, index = np.random.default_rng(seed), np.arange(row_count)
    x, action = rng.uniform(-1, 1, (row_count, 2)), rng.integers(2, size=row_count)
    episode_id, step = np.divmod(index, HORIZON)
    x_next = compute_next(x, MOVES[action], step, rng)
    return Batch(
        observations=np.concatenate([x, x_next]).astype(np.float32),
        source_index=index,
        target_index=index + row_count,
        action=action,
        terminated=x_next[:, 1] > 5,
        step=step,
        episode_id=episode_id,
        row_index=index,
        num_actions=2,
    )


def fit_model(batch, is_final=True, stationary=True):
    return fl.Interpolated().fit(batch, Context(np.random.default_rng(0), is_final=is_final, stationary=stationary))


def sample_displacements(model, x, action, count=20_000):
    x = np.tile(np.float32(x), (count, 1))
    return model.sample(x, np.full(count, action), np.random.default_rng(0))[0] - x


def rotate_point(x, move, step, rng):
    return x + move + 0.1 * np.sin(2 * x[:, ::-1])


@pytest.mark.parametrize("is_final", [False, True])
def test_rare_jumps_keep_their_probability_under_the_action_that_causes_them(is_final):
    def jump_rarely(x, move, step, rng):
        return x + move - np.outer((move[:, 0] > 0) & (rng.random(len(x)) < 0.03), [0, 0.8])

    model = fit_model(simulate_batch(jump_rarely), is_final)
    safe, risky = (sample_displacements(model, [0, 0.3], action)[:, 1] < -0.5 for action in range(2))
    assert risky.mean() == pytest.approx(0.03, abs=0.012)
    assert not safe.any()


def test_noise_has_the_variance_of_its_own_region():
    def add_noise_on_the_right(x, move, step, rng):
        return x + move + 0.15 * (x[:, :1] > 0) * rng.standard_normal(x.shape)

    model = fit_model(simulate_batch(add_noise_on_the_right))
    quiet, noisy = (sample_displacements(model, [position, 0], 1) for position in (-0.5, 0.5))
    assert noisy.std(0) == pytest.approx([0.15, 0.15], rel=0.25)
    assert noisy.mean(0) == pytest.approx(MOVES[1], abs=0.03)
    assert quiet.std(0).max() < 0.05


def test_terminal_outcomes_have_their_own_residuals():
    def explode_rarely(x, move, step, rng):  # either of two terminal observations, far from all others
        is_terminal = rng.random((len(x), 1)) < 0.1
        return np.where(is_terminal, np.outer(rng.choice([6, 9], len(x)), [0, 1]), x + move)

    model = fit_model(simulate_batch(explode_rarely))
    x_next, terminated = model.sample(np.zeros((20_000, 2), np.float32), np.ones(20_000, int), np.random.default_rng(0))
    assert terminated.mean() == pytest.approx(0.1, abs=0.04)
    assert (x_next[terminated, 1] == 9).mean() == pytest.approx(0.5, abs=0.12)
    assert np.abs(x_next[~terminated] - MOVES[1]).max() < 0.3


@pytest.mark.parametrize("row_count", [300, 4000])
def test_deterministic_dynamics_get_no_noise_and_no_step_input(row_count):
    model = fit_model(simulate_batch(rotate_point, row_count), is_final=False, stationary=None)
    assert model.noise is None
    assert model.select_step(3) is model


def test_a_rough_fit_to_few_rows_outscores_gaussian_on_control():
    train, test = simulate_batch(rotate_point, 300), simulate_batch(rotate_point, 400, seed=1)
    gaussian = fl.Gaussian().fit(train, Context(np.random.default_rng(0)))
    assert (
        fit_model(train, is_final=False).score_transitions(test).mean() > gaussian.score_transitions(test).mean() + 0.5
    )


@pytest.mark.parametrize(
    "compute_wind",
    [lambda step: np.where(step < 7, 0.1, -0.1), lambda step: 0.01 * step, lambda step: 0.1 * (-1) ** step],
    ids=["flip", "ramp", "alternating"],
)
def test_each_step_gets_its_own_wind(compute_wind):
    def add_wind(x, move, step, rng):
        return x + move + np.outer(compute_wind(step), [0, 1]) + 0.01 * rng.standard_normal(x.shape)

    model = fit_model(simulate_batch(add_wind), stationary=None)
    winds = [sample_displacements(model.select_step(step), [0, 0], 0, 2000)[:, 1].mean() for step in range(HORIZON)]
    assert winds == pytest.approx(compute_wind(np.arange(HORIZON)), abs=0.015)
    assert model.select_step(HORIZON + 5) is model.select_step(HORIZON - 1)


def test_repeated_sparse_entries_are_summed():
    rng = np.random.default_rng(0)
    rows, columns, values = rng.choice([0, 1, 3], 30), rng.integers(5, size=30), rng.random(30)
    expected = np.zeros((4, 5))
    np.add.at(expected, (rows, columns), values)
    result = SparseArray.sum_entries(rows, columns, values, (2, 2, 5))
    np.testing.assert_allclose(to_dense(result), expected.reshape(2, 2, 5))
    np.testing.assert_allclose(result.reduce_rows(np.maximum).ravel(), expected.max(1))

"""The CSR matrix against dense NumPy arrays, on seeded random inputs."""

import numpy as np
import pytest

from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.numerics.sparse import SparseArray, argmax_rows, has_negative, to_dense


def build_matrices(seed, max_density):
    """A random array with empty rows, and the same array as a `SparseArray`."""
    rng = np.random.default_rng(seed)
    shape = (7, 3, 40)
    array = (rng.random(shape) * (rng.random(shape) < max_density * rng.random((7, 3, 1)) ** 3)).astype(np.float32)
    rows, columns = np.nonzero(array.reshape(-1, 40))
    return array, SparseArray.from_entries(rows, columns, array.reshape(-1, 40)[rows, columns], shape)


@pytest.mark.parametrize("row_count", [0, 1, 9, 5000])
@pytest.mark.parametrize(("seed", "max_density"), [(0, 0), (1, 0.02), (2, 0.3), (3, 3)])
def test_selected_rows_match_dense_array(seed, max_density, row_count):
    array, matrix = build_matrices(seed, max_density)
    rng = np.random.default_rng(seed)
    states, actions, other = rng.integers(7, size=row_count), rng.integers(3, size=row_count), rng.random((40, 2))
    np.testing.assert_allclose(matrix[states] @ other, array[states] @ other, atol=1e-5)
    array, matrix = array[states, actions], matrix[states][np.arange(row_count), actions]
    np.testing.assert_array_equal(to_dense(matrix), array)
    np.testing.assert_array_equal(argmax_rows(matrix), array.argmax(1))
    np.testing.assert_array_equal(matrix.list_entries(), (*array.nonzero(), array[array != 0]))
    np.testing.assert_allclose(matrix.reduce_rows(np.add), array.sum(1), atol=1e-5)
    np.testing.assert_allclose(to_dense(matrix.normalize_rows()), normalize_rows(array), atol=1e-6)


def test_draws_follow_weighted_values():
    matrix = SparseArray.from_array(np.array([[0.0, 1, 0, 3], [2, 0, 2, 0]]))[np.arange(20_000) % 2]
    columns = matrix.draw_columns(np.random.default_rng(0), np.array([1.0, 3, 3, 1])).reshape(-1, 2)
    frequencies = [np.bincount(column, minlength=4) / 10_000 for column in columns.T]
    np.testing.assert_allclose(frequencies, [[0, 0.5, 0, 0.5], [0.25, 0, 0.75, 0]], rtol=0.05)


def test_has_negative_ignores_unselected_rows():
    matrix = SparseArray.from_array(np.array([[1.0, 0], [2, -1]]))
    assert (has_negative(matrix[:1]), has_negative(matrix)) == (False, True)

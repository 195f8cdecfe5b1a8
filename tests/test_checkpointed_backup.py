"""A backward pass over a long horizon stores checkpoints, and recomputes the weights between them."""

import tracemalloc

import numpy as np
from chain_envs import Chain

import flambe_rl as fl
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.planning import backup


def test_checkpoints_give_same_weights_in_less_memory(monkeypatch):
    short_mdp = fl.explore(Chain, steps=500, stationary=True).mdp
    mdp, rewards = (
        LowRankMDP(short_mdp.start, short_mdp.steps[:1] * 400),
        np.random.default_rng(0).random((400, 3, 200)),
    )

    def solve_traced():
        tracemalloc.start()
        solution = backup.solve_backward(mdp, lambda step, x, phi, future: future + rewards[step], 200)
        stored_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return solution, stored_bytes

    expected, full_bytes = solve_traced()
    monkeypatch.setattr(backup, "MAX_STORED_BYTES", 20_000)
    solution, checkpointed_bytes = solve_traced()
    assert checkpointed_bytes < full_bytes / 5
    np.testing.assert_array_equal(solution.value, expected.value)
    for step in (*range(400), *np.random.default_rng(0).integers(400, size=20), -1):
        np.testing.assert_array_equal(solution.w[step], expected.w[step])

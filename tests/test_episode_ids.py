import gymnasium as gym
import numpy as np
import pytest
from chain_envs import Chain

import flambe_rl as fl
from flambe_rl.data.linking import find_previous_rows, infer_episode_ids


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("order", "state_count"), [("episode", 2), ("step", 2), ("shuffled", 10**9)])
def test_episodes_of_a_log_are_recovered(order, state_count, seed):
    rng, rows = np.random.default_rng(seed), []
    for episode in range(40):
        states = rng.integers(state_count, size=rng.integers(2, 9))
        last_step = len(states) - 2
        is_terminal = order == "step" or rng.random() < 0.5
        rows += [(episode, *states[h : h + 2], h, is_terminal and h == last_step) for h in range(last_step + 1)]
    table = np.array(rows)
    orders = {
        "episode": slice(None),
        "step": np.argsort(table[:, 3], kind="stable"),
        "shuffled": rng.permutation(len(rows)),
    }
    episode, source, target, step, terminated = table[orders[order]].T
    inferred = infer_episode_ids(source, target, step, terminated == 1)
    np.testing.assert_array_equal(inferred[:, None] == inferred, episode[:, None] == episode)


@pytest.mark.parametrize("make_env", [Chain, lambda: gym.vector.SyncVectorEnv([lambda: Chain(size=3)] * 3)])
def test_explored_rows_chain_within_their_episodes(make_env):
    log = fl.explore(make_env, steps=600).transitions.log
    previous_rows = find_previous_rows(log.episode_id, log.step)
    np.testing.assert_array_equal(previous_rows < 0, log.step == 0)
    np.testing.assert_array_equal(log.target_index[previous_rows[log.step > 0]], log.source_index[log.step > 0])
    assert len(np.unique(log.episode_id)) == (log.step == 0).sum()

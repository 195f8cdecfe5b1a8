from functools import partial

import numpy as np
import pytest
from chain_envs import Chain, EncodedChain
from gymnasium import spaces
from helpers import make_factory

import flambe_rl as fl
from flambe_rl import analysis, envs


def test_audit_flags_first_undertrained_step():
    env, env_args = "flambe_rl/Lock-v0", {"horizon": 8}
    model = fl.explore(env, env_args=env_args, episodes=600)
    audit_result = fl.audit(model, env, env_args=env_args)
    assert next(step.step for step in audit_result.steps if step.flagged) in (
        model.summary.ranks.index(1) + i for i in (-1, 0)
    )
    assert "under-trained" in audit_result.verdict


@pytest.mark.parametrize("name", ["lock_model", "lake_model"])
def test_audit_passes_accurate_model_without_claiming_proof(name, request, make_lock):
    audit_result = fl.audit(request.getfixturevalue(name), make_lock if name == "lock_model" else "FrozenLake-v1")
    assert not audit_result.flagged
    assert "not a proof" in audit_result.verdict
    assert audit_result.episodes <= 600 * len(audit_result.steps)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("episodes", [100, 10_000])
def test_error_estimate_is_below_exact_error(episodes, seed):
    env = envs.random_simplex(states=10, horizon=2, seed=seed)
    model = fl.explore(make_factory(env), episodes=episodes)
    audit_result, exact = fl.audit(model, make_factory(env), episodes=4000, seed=seed), analysis.model_error(env, model)
    assert all(step.backup_error.low <= exact[step.step] for step in audit_result.steps)
    assert audit_result.flagged == (episodes == 100)


def test_audit_flags_mismatched_env(lock_model):
    audit_result = fl.audit(lock_model, "flambe_rl/Lock-v0", env_args={"horizon": 4, "combination_seed": 8})
    assert audit_result.steps[3].predicted_reach > 0.9 > 0.5 > audit_result.steps[3].achieved_reach.high
    with pytest.raises(ValueError, match="the model is for"):
        fl.audit(lock_model, "FrozenLake-v1")


def test_accepts_another_float_dtype():
    def make_env(dtype):
        return EncodedChain(spaces.Box(0, 1, (1,), dtype), lambda state: np.array([state / 7], dtype))

    model = fl.explore(partial(make_env, np.float32), steps=2000)
    assert not fl.audit(model, partial(make_env, np.float64), episodes=100).flagged


def test_num_envs_limits_the_instance_count():
    instances = []

    def make_env():
        instances.append(Chain())
        return instances[-1]

    assert not fl.audit(fl.explore(Chain, steps=2000), make_env, episodes=40, num_envs=3).flagged
    assert len(instances) == 3


def test_accepts_dict_keys_in_another_order():
    def make_env(keys):
        entries = {"position": spaces.Discrete(6), "parity": spaces.Discrete(2)}
        space = spaces.Dict([(key, entries[key]) for key in keys])
        return EncodedChain(space, lambda state: {"position": state, "parity": state % 2})

    model = fl.explore(partial(make_env, ["position", "parity"]), steps=2000)
    assert not fl.audit(model, partial(make_env, ["parity", "position"]), episodes=100).flagged

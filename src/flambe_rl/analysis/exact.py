"""Errors, coverage and regret on a finite MDP, computed exactly. Maxima over all policies are dynamic programs.

Each function raises TypeError if `env` is not a `FiniteMDP`, and ValueError if an array has the wrong shape.
"""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.spaces import Codec
from flambe_rl.envs.finite import FiniteMDP
from flambe_rl.model import Model
from flambe_rl.numerics.arrays import encode_one_hot
from flambe_rl.numerics.sparse import to_dense
from flambe_rl.planning.planner import Mixture
from flambe_rl.validation import find_distribution_error, validate_array


def get_finite_mdp(env: gym.Env) -> FiniteMDP:
    mdp = getattr(env, "unwrapped", env)
    if not isinstance(mdp, FiniteMDP):
        raise TypeError(f"exact analysis needs a FiniteMDP, not {type(mdp).__name__}; for other envs there is `audit`")
    return mdp


def broadcast_over_steps(name: str, values: Any, shape: tuple[int, ...], axes: str) -> Array:
    """An array with or without its leading axis for the step."""
    array = validate_array(name, values, axes, axes.split(" ", 1)[1])
    if array.shape not in (shape, shape[1:]):
        raise ValueError(f"{name} must have shape {shape} or {shape[1:]}, but has shape {array.shape}")
    return np.broadcast_to(array, shape)


def kernel(model: Model) -> Float[Array, "H S K S"]:
    """The model's T as a table, for `Discrete` observations."""
    states, tables = model.codec.enumerate_states(), []
    first_state = model.codec.decode(states[:1])
    for step in map(model.mdp.get_dynamics, range(model.horizon)):
        emitted = encode_one_hot(model.codec.decode(step.outcomes.x, clip=True) - first_state, len(states))
        tables.append(to_dense(step.features(states)) @ (to_dense(step.outcomes.mu).astype(np.float64) @ emitted))
    return np.stack(tables)


def _compute_kernel_error(mdp: FiniteMDP, model: Model | Any) -> Float[Array, "H S K S"]:
    return (
        broadcast_over_steps(
            "the model's T", kernel(model) if isinstance(model, Model) else model, mdp.kernel.shape, "H S K S"
        )
        - mdp.kernel
    )


def _maximize_expectation(mdp: FiniteMDP, h: int, final_reward: Float[Array, "S K C"]) -> Float[Array, "C"]:
    """max_π E_π last(s_h, a_h), for each column."""
    v = final_reward.max(1)
    for step in mdp.kernel[:h][::-1]:
        v = (step @ v).max(1)
    return mdp.start @ v


def _maximize_by_step(mdp: FiniteMDP, error: Float[Array, "H S K"]) -> Float[Array, "H"]:
    return np.array([_maximize_expectation(mdp, h, error[h, ..., None])[0] for h in range(mdp.horizon)])


def model_error(env: gym.Env, model: Model | Any) -> Float[Array, "H"]:
    """Criterion (1) at each step: max_π E_π TV(T̂_h(·|s, a), T_h(·|s, a)). `model` may also be a table."""
    mdp = get_finite_mdp(env)
    return _maximize_by_step(mdp, np.abs(_compute_kernel_error(mdp, model)).sum(-1) / 2)


def backup_error(env: gym.Env, model: Model | Any, v: Any) -> Float[Array, "H"]:
    """Lemma 1 at each step: max_π E_π |⟨φ̂, θ⟩ - E[v(s')|s, a]| with θ = ∫μ̂v. `v` has shape (S,) or (H, S)."""
    mdp = get_finite_mdp(env)
    v = broadcast_over_steps("v", v, mdp.kernel.shape[:2], "H S")
    return _maximize_by_step(mdp, np.abs(np.einsum("hsat,ht->hsa", _compute_kernel_error(mdp, model), v)))


def _build_policy_tables(mdp: FiniteMDP, policy: Any) -> list[Float[Array, "H S K"]]:
    """The action probabilities of a policy, or of each member of a mixture."""
    shape, states = mdp.reward.shape, np.arange(mdp.reward.shape[1])
    if isinstance(policy, Mixture):
        x = Codec.from_spaces(mdp.observation_space, mdp.action_space).enumerate_states()
        tables = [np.full(shape, 1 / shape[2]) for _ in policy.members or [None]]
        for table, (solution, column) in zip(tables, policy.members, strict=False):
            for h in range(len(solution.w)):
                table[h] = encode_one_hot(solution.select_actions(h, x, column), shape[2])
        return tables
    if hasattr(policy, "batch"):
        return [np.stack([encode_one_hot(policy.batch(states, h), shape[2]) for h in range(mdp.horizon)])]
    table = broadcast_over_steps("policy", policy, shape, "H S K")
    if message := find_distribution_error("policy", table):
        raise ValueError(message)
    return [table]


def occupancy(env: gym.Env, policy: Any) -> Float[Array, "H S K"]:
    """P(s_h, a_h) under a planned policy, a planner's mixture, or a table of action probabilities."""
    mdp = get_finite_mdp(env)
    tables, total = _build_policy_tables(mdp, policy), np.zeros(mdp.reward.shape)
    for table in tables:
        state = mdp.start
        for h, step in enumerate(mdp.kernel):
            pair_probability = state[:, None] * table[h]
            total[h] += pair_probability
            state = np.tensordot(pair_probability, step, 2)
    return total / len(tables)


def coverage(env: gym.Env, cover: Any, step: int) -> float:
    """max_π max_s P_π(s) / P_cover(s) for the state after `step`: how much more often any policy can get anywhere."""
    mdp = get_finite_mdp(env)
    max_probability, cover_probability = (
        _maximize_expectation(mdp, step, mdp.kernel[step]),
        np.tensordot(occupancy(mdp, cover)[step], mdp.kernel[step], 2),
    )
    is_reachable = max_probability > 1e-12
    return (
        float((max_probability[is_reachable] / cover_probability[is_reachable]).max())
        if (cover_probability[is_reachable] > 0).all()
        else np.inf
    )


def _resolve_reward(mdp: FiniteMDP, reward: Any) -> Float[Array, "H S K"]:
    return mdp.reward if reward is None else broadcast_over_steps("reward", reward, mdp.reward.shape, "H S K")


def value(env: gym.Env, policy: Any, reward: Any = None) -> float:
    """The expected return. `reward` has shape (H, S, K) or (S, K), and is by default the env's."""
    return float((occupancy(env, policy) * _resolve_reward(get_finite_mdp(env), reward)).sum())


def optimal_value(env: gym.Env, reward: Any = None) -> float:
    """The largest expected return of any policy. `reward` is as for `value`."""
    mdp = get_finite_mdp(env)
    v = np.zeros(len(mdp.start))
    for step, step_reward in zip(mdp.kernel[::-1], _resolve_reward(mdp, reward)[::-1], strict=True):
        v = (step_reward + step @ v).max(1)
    return float(mdp.start @ v)


def regret(env: gym.Env, policy: Any, reward: Any = None) -> float:
    """`optimal_value` minus the `value` of `policy`, for the same `reward`."""
    return optimal_value(env, reward) - value(env, policy, reward)

"""Recorded rewards as the model's states see them, for checking a plan against real transitions."""

from __future__ import annotations

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.table import Batch, TransitionLog
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.rewards.bases import ComponentBasis
from flambe_rl.rewards.config import CONFIG
from flambe_rl.rewards.design import RegressionRows, predict_transitions
from flambe_rl.rewards.terms import AdditiveReward


def remove_decoding_errors(reward: AdditiveReward, log: TransitionLog, mdp: LowRankMDP) -> Float[Array, "n"]:
    """Return the rewards of `log`, with residuals weighted by the confidence in their states if `reward` is shaped.

    A wrongly decoded observation has a residual on arrival and the opposite one on departure. They cancel in an
    episode, but not in the means by state and action, from which a return would be overestimated.
    """
    if not any(term.role == "potential" and isinstance(term.basis, ComponentBasis) for term in reward.terms):
        return log.reward
    columns = {name: getattr(log, name) for name in ("source_index", "target_index", "terminated", "episode_id")}
    columns |= {"action": log.action.astype(np.intp), "step": np.minimum(log.step, mdp.horizon)}
    data = Batch(log.observations, row_index=np.arange(len(log)), num_actions=log.codec.num_actions, **columns)
    basis = ComponentBasis(0 if mdp.is_stationary else None)
    rows = RegressionRows.encode_transitions(data, data.step, [basis], mdp.steps)
    weight = rows.compute_confidence(basis, CONFIG.potential_decoding_error)
    if np.abs(weight - 1).mean() <= CONFIG.decoding_error:
        return log.reward
    prediction = reward.bias[data.action] + predict_transitions(reward.terms, data, mdp.steps)
    return prediction + weight * (log.reward - prediction)

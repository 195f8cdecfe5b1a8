"""LSVI-UCB (Jin et al., 2020) with the true features: the reference that has no representation to learn."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from flambe_rl.baselines.base import Learned, NotApplicable, Options, open_trial
from flambe_rl.baselines.privileged import find_finite_mdp, list_env_layers
from flambe_rl.planning.backup import LinearQFunction
from flambe_rl.planning.lsvi import FeatureFunction, UserFeatureMap, run_lsvi
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.validation import validate_positive

FEATURE_RESOLUTION = 1 / 128  # of features of norm 1: below the regression error, and keeps replanning cheap


def lsvi_ucb(
    env: EnvLike,
    *,
    features: FeatureFunction | None = None,
    bonus: float = 1.0,
    ridge: float = 0.01,
    **options: Unpack[Options],
) -> Learned:
    """Optimistic least-squares value iteration, for rewards in [0, 1].

    Args:
        features: A function of batches (obs, action, step). By default the env's own `features` method.
        bonus: β, the weight of √(φᵀΛ⁻¹φ).
        ridge: λ. A small one makes an untried direction worth far more than one that was tried once.

    The reward of a `FiniteMDP` need not be linear in φ, so its table is given as well.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took. Raises
    `NotApplicable` if the env lacks what the algorithm requires.
    """
    bonus, ridge = validate_positive("bonus", bonus), validate_positive("ridge", ridge)
    with open_trial(env, **options) as trial:
        env_layers, codec = list_env_layers(env, options.get("env_args")), trial.simulator.codec
        features = features or next(filter(callable, (getattr(layer, "features", None) for layer in env_layers)), None)
        if features is None:
            raise NotApplicable("LSVI-UCB needs the true features, and the env has no `features` method")
        mdp = find_finite_mdp(env_layers)
        scale = 1.0 if mdp is None else max(float(np.abs(mdp.reward).max()), 1.0)
        solution = run_lsvi(
            trial.simulator,
            [UserFeatureMap(features, codec, h) for h in range(trial.horizon)],
            trial.budget,
            bonus * scale,
            trial.horizon * scale,
            ridge,
            [trial.seed],
            None if mdp is None else lambda h, x, phi: mdp.reward[h, codec.decode(x)],
            FEATURE_RESOLUTION,
        )
        return Learned(trial, LinearQFunction(solution))

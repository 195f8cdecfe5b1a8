"""The finite classes and the known reward that the elimination algorithms start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flambe_rl.analysis.exact import broadcast_over_steps
from flambe_rl.array_types import Array, Float
from flambe_rl.baselines.base import NotApplicable, Trial
from flambe_rl.baselines.privileged import find_finite_mdp, list_env_layers
from flambe_rl.models.finite import MAX_CELLS, Finite
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.validation import validate_instance

Classes = Finite | Sequence[Finite]  # one for all steps, or one for each

CLASS_SIZE = 6  # of each Φ_h and Υ_h. With 36 pairs a step, four steps make over a million candidates.


def build_decoy_class(phi: Float[Array, "S K d"], mu: Float[Array, "d S"], rng: np.random.Generator) -> Finite:
    """Classes that hold one step's true factors, each at a random position among decoys.

    A decoy φ has each state's actions shuffled, and a decoy μ has the states shuffled. Any member is such a
    shuffle of any other, so the classes alone do not tell which is true.
    """
    states, actions = np.indices(phi.shape[:2])
    phis = [phi, *(phi[states, rng.permuted(actions, axis=1)] for _ in range(CLASS_SIZE - 1))]
    mus = [mu, *(rng.permutation(mu, axis=1) for _ in range(CLASS_SIZE - 1))]
    return Finite([phis[i] for i in rng.permutation(CLASS_SIZE)], [mus[i] for i in rng.permutation(CLASS_SIZE)])


def resolve_classes_and_reward(
    trial: Trial, env: EnvLike, env_args: Mapping[str, Any] | None, classes: Classes | None, reward: Any
) -> tuple[list[Finite], Float[Array, "H S K"]]:
    """The user's classes and reward, validated; those of a `FiniteMDP` are the defaults."""
    codec, horizon, mdp = trial.simulator.codec, trial.horizon, find_finite_mdp(list_env_layers(env, env_args))
    if not codec.is_discrete:
        raise NotApplicable("it enumerates finite classes of tables, which need Discrete observations")
    if classes is None:
        if mdp is None:
            raise NotApplicable("it needs finite classes that hold the true dynamics, and the env is no FiniteMDP")
        if (cell_count := CLASS_SIZE**2 * mdp.kernel[:horizon].size) > MAX_CELLS:
            raise NotApplicable(f"its classes would make tables of {cell_count:,} numbers; the limit is {MAX_CELLS:,}")
        classes = [build_decoy_class(mdp.phi[h], mdp.mu[h], trial.rng) for h in range(horizon)]
    step_classes = list(classes) if isinstance(classes, Sequence) else [classes] * horizon
    if len(step_classes) != horizon:
        raise ValueError(f"give one Finite, or one for each of the {horizon} steps, not {len(step_classes)}")
    for step in step_classes:
        validate_instance(step, Finite).validate_spaces(codec)
    if reward is None:
        if mdp is None:
            raise NotApplicable("it takes the reward as known, and the env is no FiniteMDP; give a `reward` table")
        reward = mdp.reward[:horizon]
    return step_classes, broadcast_over_steps("reward", reward, (horizon, *step_classes[0].phis.shape[1:3]), "H S K")

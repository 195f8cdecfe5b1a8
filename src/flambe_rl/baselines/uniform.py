"""Uniform exploration: FLAMBE's model fit and planner, on data from random actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from flambe_rl.baselines.base import Learned, Options, open_trial
from flambe_rl.data.store import DEFAULT_MEMORY_BYTES, TransitionStore
from flambe_rl.learning.learner import Learner
from flambe_rl.learning.selection import DEFAULT_CLASSES, validate_classes
from flambe_rl.model import Model
from flambe_rl.models.base import FunctionClass
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.validation import validate_integer

BATCH_EPISODE_COUNT = 256  # between checks of the memory limit


def uniform(
    env: EnvLike,
    *,
    rank: int | None = None,
    classes: FunctionClass | Sequence[FunctionClass] = DEFAULT_CLASSES,
    stationary: bool | None = None,
    memory: int = DEFAULT_MEMORY_BYTES,
    **options: Unpack[Options],
) -> Learned:
    """Spend the budget on uniform actions, fit a model, and plan in it. The settings are those of `explore`.

    `options` are those of `Options`. Returns the policy with the episodes and steps that it took.
    """
    memory = validate_integer("memory", memory, 2**16)
    with open_trial(env, **options) as trial:
        store = TransitionStore(trial.simulator.codec, trial.horizon)
        learner = Learner.from_store(store, validate_classes(classes), rank, stationary, memory, trial.seed)
        behavior, round_index = MixtureBehavior(store.codec.action_space), -1
        while not trial.is_budget_spent:
            for rollout, _ in trial.collect_rollouts(behavior, np.zeros(BATCH_EPISODE_COUNT, int)):
                learner.add_rollout(rollout, round_index, slice(None))
            if round_index < 0 and store.nbytes > memory / 3:  # with a model, thinning can keep the rare states
                learner.update_model(round_index)
                round_index += 1
        model = Model.from_learner(learner, trial.budget.episodes, trial.budget.steps, "the budget is spent", [])
        return Learned(trial, model.plan().q_function)

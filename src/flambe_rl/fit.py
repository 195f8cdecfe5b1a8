"""Learning a model from logged data."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import MAX_HORIZON
from flambe_rl.data.transitions import Transitions
from flambe_rl.learning.learner import Learner
from flambe_rl.learning.selection import DEFAULT_CLASSES, validate_classes
from flambe_rl.model import Model
from flambe_rl.models.base import FunctionClass
from flambe_rl.validation import validate_integer


def fit(
    transitions: Transitions,
    *,
    horizon: int | None = None,
    seed: int = 0,
    rank: int | None = None,
    classes: FunctionClass | Sequence[FunctionClass] = DEFAULT_CLASSES,
    stationary: bool | None = None,
) -> Model:
    """The same kind of model that `explore` gives, with no env. The options are those of `explore`.

    `horizon` is by default the length of the longest logged episode. Give the env's own if that is longer. It is
    required if an episode exceeds the horizon limit, and a ValueError says so. Rows at or beyond `horizon` stay in
    `model.transitions`, and a stationary model is fitted to them too.
    """
    if not isinstance(transitions, Transitions):
        raise TypeError(f"expected Transitions, such as Transitions.load(path), but got {type(transitions).__name__}")
    log = transitions.log
    episode_length = int(log.step.max()) + 1
    if horizon is None and episode_length > MAX_HORIZON:
        raise ValueError(
            f"the longest logged episode has {episode_length:,} steps, but a model's horizon is at most "
            f"{MAX_HORIZON:,}; pass horizon (--horizon), the number of steps to plan for"
        )
    horizon = validate_integer("horizon", episode_length if horizon is None else horizon, 1, MAX_HORIZON)
    store = TransitionStore.from_log(log, horizon)
    learner = Learner.from_store(store, validate_classes(classes), rank, stationary, 2**62, seed)
    untaken_actions = np.setdiff1d(np.arange(log.codec.num_actions), store["action"])
    if len(untaken_actions):
        warnings.warn(
            f"the data never take the actions {log.codec.decode_actions(untaken_actions).tolist()}; plans avoid them",
            stacklevel=2,
        )
    with threadpool_limits(1, "blas"):
        return Model.from_learner(learner, episodes=0, steps=0, stopped="the data are fitted", history=[])

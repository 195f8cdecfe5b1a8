"""The learned features for other RL libraries."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.data.spaces import Codec
from flambe_rl.model import Model


class FeatureObservation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Replaces each observation x by φ_h(x, a) of all actions, concatenated: a vector of K · rank numbers.

    From the model's horizon on, the features are those of its last step. Raises ValueError if the spaces of `env`
    are not compatible with those of `model`.
    """

    def __init__(self, env: gym.Env, model: Model) -> None:
        model = replace(model, transitions=None)  # Gymnasium copies the spec, which holds the model
        gym.utils.RecordConstructorArgs.__init__(self, model=model, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        Codec.from_spaces(env.observation_space, env.action_space).validate_compatible(model.codec)
        self._model, self._step = model, 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (model.codec.num_actions * model.rank,), np.float32)

    def _compute_features(self, obs: Any) -> Float[Array, "features"]:
        codec, actions = self._model.codec, np.arange(self._model.codec.num_actions)
        step = min(self._step, self._model.horizon - 1)
        return self._model.features(
            codec.observation.stack([obs] * len(actions)), codec.decode_actions(actions), step
        ).ravel()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._step = 0
        return self._compute_features(obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        self._step += 1
        return self._compute_features(obs), *rest

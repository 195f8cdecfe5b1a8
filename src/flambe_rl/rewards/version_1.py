"""The reward models in files of format version 1, which `AdditiveReward` cannot represent. Nothing fits them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.models.base import TransitionModel
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.next_state import NextStateRegressor
from flambe_rl.networks.mlp import MLP
from flambe_rl.numerics.caching import LastCallCache
from flambe_rl.numerics.sparse import Matrix, argmax_rows
from flambe_rl.storage.schema import stored


@stored("Network", "regressor=motion mlp=predictor center unit")
@dataclass(frozen=True, eq=False)
class RewardRegressor:
    """The reward of transitions that do not terminate, as `center + unit * mlp(x)`."""

    regressor: NextStateRegressor
    mlp: MLP
    center: float
    unit: float

    def __call__(self, x: Num[Array, "n D"], terminal_rewards: Float[Array, "n K"]) -> Float[Array, "n K"]:
        rewards = self.center + self.unit * self.mlp(self.regressor.standardize(x))[:, :: x.shape[1] + 1]
        return rewards + self.regressor(x)[1] * (terminal_rewards - rewards)


@stored("RewardModel", "table scale center slope exception_keys exceptions network")
@dataclass(frozen=True, eq=False)
class StepRewardModel:
    """r_h(x, a) = scale[h] · (states(x) · table[:, a] + (x - center) · slope[:, a]) + an exception, if any."""

    table: Float[Array, "S K"]
    scale: Float[Array, "H"]
    center: Float[Array, "D"] | None = None
    slope: Float[Array, "D K"] | None = None
    exception_keys: Int[Array, "e"] | None = None  # sorted indices into (H, S, K)
    exceptions: Float[Array, "e"] | None = None
    network: RewardRegressor | None = None  # with it, the table is only for transitions that terminate

    def compute_unscaled(self, dynamics: TransitionModel, x: Num[Array, "n D"]) -> tuple[Array, Int[Array, "n"]]:
        """Return what does not depend on the step: the rewards before scaling, and the likeliest states."""
        states = dynamics.states(x)
        rewards = states @ self.table
        if self.slope is not None:
            rewards = rewards + (x - self.center) @ self.slope
        return self.network(x, rewards) if self.network else rewards, argmax_rows(states)


@dataclass(frozen=True, eq=False)
class Version1Reward:
    """r_h(x, a) from one `StepRewardModel` for each step."""

    models: list[StepRewardModel]
    mdp: LowRankMDP
    _compute_unscaled: Callable = field(default_factory=lambda: LastCallCache(StepRewardModel.compute_unscaled))

    def __call__(self, step: int, x: Num[Array, "n D"], phi: Float[Matrix, "n K d"]) -> Float[Array, "n K"]:
        model = self.models[step]
        rewards, state = self._compute_unscaled(model, self.mdp.steps[step], x)
        rewards = rewards * model.scale[min(step, len(model.scale) - 1)]
        if model.exception_keys is None or model.exceptions is None:
            return rewards
        state_count, action_count = model.table.shape
        keys = (step * state_count + state[:, None].astype(np.int64)) * action_count + np.arange(action_count)
        index = np.minimum(model.exception_keys.searchsorted(keys), len(model.exceptions) - 1)
        return rewards + model.exceptions[index] * (model.exception_keys[index] == keys)

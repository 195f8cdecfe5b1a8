"""The stored model of the env's reward: a sum of terms that are linear in features of x or of x'."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from flambe_rl.array_types import Array, Float, Int
from flambe_rl.rewards.bases import Basis
from flambe_rl.storage.schema import stored

Role = Literal["source", "outcome", "potential"]
STEP_STRIDE = 2**32  # the key of a feature at a step is step * STEP_STRIDE + feature index


@stored("RewardTerm", "role basis weights terminal_only step_scale step_keys")
@dataclass(frozen=True, eq=False)
class RewardTerm:
    """f = features · weights, which enters the reward as f(x, a), f(x') or f(x') - f(x), according to `role`."""

    role: Role
    basis: Basis
    weights: Float[Array, "p C"]  # C is the number of actions, or 1 if they share the weights
    terminal_only: bool = False  # if true, the term is 0 on transitions that do not terminate
    step_scale: Float[Array, "L"] | None = None  # a factor for each step; later steps get the last one
    step_keys: Int[Array, "p"] | None = None  # sorted; with them, each row of `weights` is for one step only

    @property
    def depends_on_step(self) -> bool:
        return self.step_scale is not None or self.step_keys is not None or self.basis.depends_on_step

    @property
    def is_zero_after_termination(self) -> bool:
        """Whether a potential omits f(x') on termination. The states of a table need not cover such an x'."""
        return self.basis.is_partition

    def compute_weights(self, step: int, feature_count: int) -> Float[Array, "feature_count C"]:
        """Return the weights of all features at `step`."""
        if self.step_scale is not None:
            return self.weights * self.step_scale[min(step, len(self.step_scale) - 1)]
        if self.step_keys is None:
            return self.weights
        rows = slice(*self.step_keys.searchsorted([step * STEP_STRIDE, (step + 1) * STEP_STRIDE]))
        weights = np.zeros((feature_count, self.weights.shape[1]))
        weights[self.step_keys[rows] % STEP_STRIDE] = self.weights[rows]
        return weights


@stored("AdditiveReward", "bias terms bounds")
@dataclass(frozen=True, eq=False)
class AdditiveReward:
    """r_h(x, a, x', terminated) as `bias[a]` plus the sum of `terms`."""

    bias: Float[Array, "K"]
    terms: list[RewardTerm]
    bounds: tuple[float, float]  # the range of the observed rewards less their potential terms

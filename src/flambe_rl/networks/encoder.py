"""The encoder from observations to a distribution over components."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float, Num
from flambe_rl.networks.equinox_module import EquinoxModule
from flambe_rl.numerics.arrays import softmax
from flambe_rl.storage.schema import stored


@stored("Encoder", "center weight bias hidden_weight hidden_bias output_weight module=body")
@dataclass(frozen=True, eq=False)
class Encoder:
    """Logits that are linear in x, plus one hidden layer if it has any units. Runs on NumPy and JAX arrays."""

    center: Float[Array, "D"]
    weight: Float[Array, "D k"]
    bias: Float[Array, "k"]
    hidden_weight: Float[Array, "D units"]
    hidden_bias: Float[Array, "units"]
    output_weight: Float[Array, "units k"]
    module: EquinoxModule | None = None  # replaces the hidden layer

    @classmethod
    def from_linear(cls, center: Float[Array, "D"], weight: Float[Array, "D k"], bias: Float[Array, "k"]) -> Encoder:
        empty_hidden_layer: Any = (np.zeros(shape, np.float32) for shape in ((len(center), 0), (0,), (0, len(bias))))
        return cls(center, weight.astype(np.float32), bias.astype(np.float32), *empty_hidden_layer)

    def compute_logits(self, x: Any) -> Any:
        x = (x - self.center).astype(np.float32, copy=False)
        logits = x @ self.weight + self.bias
        if self.module:
            logits += self.module(x) @ self.output_weight
        elif self.hidden_bias.size:
            hidden = x @ self.hidden_weight + self.hidden_bias
            logits += (hidden * (hidden > 0)) @ self.output_weight
        return logits

    def __call__(self, x: Num[Array, "n D"]) -> Float[Array, "n k"]:
        return softmax(self.compute_logits(x))

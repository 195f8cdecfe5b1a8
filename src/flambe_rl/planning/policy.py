"""The policy that planning returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.actions import QFunction
from flambe_rl.data.spaces import Codec
from flambe_rl.planning.value_estimate import ValueEstimate
from flambe_rl.validation import validate_integer


class Policy:
    """Greedy for a Q-function.

    Attributes:
        horizon: The number of steps for which it acts.
    """

    def __init__(
        self, codec: Codec, q_function: QFunction, estimate_value: Callable[[], ValueEstimate] | None = None
    ) -> None:
        self.codec, self.q_function, self.horizon = codec, q_function, q_function.horizon
        self._estimate_value = estimate_value

    @cached_property
    def _estimate(self) -> ValueEstimate:
        if self._estimate_value is None:
            return ValueEstimate(self.q_function.initial_value, None)
        with threadpool_limits(1, "blas"):  # so that the result does not depend on the number of cores
            return self._estimate_value()

    @property
    def value(self) -> float:
        """The estimate of this policy's true expected return, computed on first use."""
        return self._estimate.value

    @property
    def value_interval(self) -> tuple[float, float] | None:
        """The 95% interval of `value`, as (low, high). None if the model has no sample of its transitions."""
        return self._estimate.interval

    def __call__(self, obs: Any, step: int) -> Any:
        """The action for one observation, as `env.step` takes it. Raises ValueError as `batch` does."""
        return self.codec.decode_action(self._select_actions(self.codec.encode_list([obs]), step)[0])

    def batch(self, obs: Any, step: int) -> Any:
        """The actions for a batch of observations at one step, both in Gymnasium's batched format.

        Raises:
            ValueError: An observation is outside its space, or `step` is not below `horizon`.
        """
        return self.codec.decode_actions(self._select_actions(self.codec.encode(obs), step))

    def _select_actions(self, x: Num[Array, "n D"], step: int) -> Int[Array, "n"]:
        step = validate_integer("step", step, 0, self.horizon - 1)
        return self.codec.action_space.maximize_q_values(self.q_function, step, x)[0] if len(x) else np.zeros(0, int)

    def __repr__(self) -> str:
        return f"Policy(horizon={self.horizon}, value={self.value:.6g})"

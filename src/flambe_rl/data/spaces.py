"""Gymnasium spaces as arrays and back.

An observation becomes one row of numbers in the smallest dtype that holds it, and an action an index.
Batches are in Gymnasium's batched format: arrays with a leading axis, inside dicts and tuples.
Encoding validates each value against its space, and raises ValueError rather than change one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.actions import DiscreteActionSpace
from flambe_rl.data.layouts import (
    CategoricalLayout,
    CompositeLayout,
    Layout,
    NumericLayout,
    build_layout,
    collate_batch,
)
from flambe_rl.storage.schema import stored

MAX_ACTIONS = 256  # every action is tried in every latent state, so the cost is linear in their number
MAX_WIDTH = 100_000  # numbers in one observation


def _describe_layout(layout: Layout) -> Any:
    match layout:
        case NumericLayout():
            return f"{layout.dtype}{list(layout.low.shape)}"
        case CategoricalLayout():
            return f"{layout.sizes.tolist()} values from {layout.start.tolist()}"
    return [(key, _describe_layout(part)) for key, part in zip(layout.keys, layout.parts, strict=True)]


def _get_signature(layout: Layout) -> Any:
    """Equal for layouts that differ only in the order of `Dict` keys, in bounds, or in the precision of a dtype."""
    match layout:
        case NumericLayout():
            return "float" if layout.dtype.kind == "f" else "integer", layout.low.shape
        case CategoricalLayout():
            return layout.sizes.tolist(), layout.start.tolist()
    return dict(zip(layout.keys, map(_get_signature, layout.parts), strict=True))


def _build_action_layout(space: spaces.Space) -> CategoricalLayout:
    if isinstance(space, spaces.MultiBinary):
        return CategoricalLayout(np.full(space.shape, 2, np.int8), np.zeros(space.shape, np.int8), is_multi_binary=True)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return cast(CategoricalLayout, build_layout(space))
    advice = (
        "list the actions to use in `actions`, and wrap the env in gymnasium.wrappers.TransformAction(env, "
        "lambda index: actions[index], gymnasium.spaces.Discrete(len(actions)))"
    )
    is_bounded_vector = isinstance(space, spaces.Box) and len(space.shape) == 1 and space.is_bounded()
    if is_bounded_vector and np.dtype(space.dtype).kind == "f" and 2 ** math.prod(space.shape or ()) <= MAX_ACTIONS:
        advice = f"wrap the env in gymnasium.wrappers.DiscretizeAction(env, bins), or {advice}"
    raise ValueError(
        f"actions must be Discrete, MultiDiscrete or MultiBinary, but the action space is {space}; {advice}"
    )


def _spans_dtype(layout: Layout) -> bool:
    if isinstance(layout, CompositeLayout):
        return all(map(_spans_dtype, layout.parts))
    if isinstance(layout, CategoricalLayout) or layout.dtype.kind == "b":
        return False
    low, high = (
        (-np.inf, np.inf) if layout.dtype.kind == "f" else (np.iinfo(layout.dtype).min, np.iinfo(layout.dtype).max)
    )
    return bool((layout.low == low).all() and (layout.high == high).all())


def _migrate_codec(values: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 does not mark inferred spaces. Their observations are boxes that span their whole dtype."""
    is_inferred = _spans_dtype(values["observation"])
    return values | {"is_observation_inferred": is_inferred, "is_action_inferred": is_inferred}


@stored("Codec", "observation action is_observation_inferred is_action_inferred", migrate_version_1=_migrate_codec)
@dataclass(frozen=True, eq=False)
class Codec:
    """Translates between an env's observations and actions and the arrays that the learners see.

    A space is marked as inferred if it was derived from the values of a log that declares none.
    """

    observation: Layout
    action: CategoricalLayout
    is_observation_inferred: bool = False
    is_action_inferred: bool = False

    @classmethod
    def from_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> Codec:
        action, observation = _build_action_layout(action_space), build_layout(observation_space)
        if observation is None:
            raise ValueError(f"observations must be numbers of a fixed shape, not {observation_space}")
        if observation.width > MAX_WIDTH:
            raise ValueError(f"an observation has {observation.width:,} numbers; the limit is {MAX_WIDTH:,}")
        codec = cls(observation, action)
        if codec.num_actions > MAX_ACTIONS:
            raise ValueError(f"{action_space} has {codec.num_actions:,} actions; the limit is {MAX_ACTIONS}")
        return codec

    @cached_property
    def num_actions(self) -> int:
        return math.prod(self.action.sizes.ravel().tolist())

    @cached_property
    def action_space(self) -> DiscreteActionSpace:
        return DiscreteActionSpace(self.num_actions)

    @cached_property
    def dtype(self) -> np.dtype:
        dtype = self.observation.dtype
        return np.promote_types(dtype, np.float32 if dtype.kind == "f" else np.uint8)

    @cached_property
    def _action_values(self) -> Any:
        offsets = np.unravel_index(np.arange(self.num_actions), self.action.sizes.ravel().tolist())
        return self.action.compute_values(np.stack(offsets, 1))

    @property
    def is_discrete(self) -> bool:
        """Whether an observation is a single index."""
        return isinstance(self.observation, CategoricalLayout) and self.observation.sizes.ndim == 0

    @property
    def shape(self) -> tuple[int, ...]:
        """That of an observation that is one array of numbers, else that of its row."""
        layout = self.observation
        while isinstance(layout, CompositeLayout) and len(layout.parts) == 1:
            layout = layout.parts[0]
        return layout.low.shape or (1,) if isinstance(layout, NumericLayout) else (layout.width,)

    def to_batch(self, observations: Any) -> Any:
        return collate_batch(self.observation, observations)

    def validate_identical(self, other: Codec) -> None:
        """Raise unless rows and action indices mean the same under both."""
        expected, actual = (
            (_describe_layout(codec.observation), _describe_layout(codec.action)) for codec in (self, other)
        )
        if expected != actual:
            raise ValueError(f"the model is for observations and actions {expected}, but these are {actual}")

    def validate_compatible(self, source: Codec) -> None:
        """Raise ValueError unless data of the spaces of `source` can be converted to these spaces.

        The order of `Dict` keys, the bounds of a `Box` and the precision of a dtype may differ. A space that `source`
        only inferred is not compared: its values are validated when they are converted.
        """
        for name, layout, source_layout, is_inferred in (
            ("observation", self.observation, source.observation, source.is_observation_inferred),
            ("action", self.action, source.action, source.is_action_inferred),
        ):
            if not is_inferred and _get_signature(layout) != _get_signature(source_layout):
                raise ValueError(
                    f"expected the {name} space {layout.to_space()}, but the data have {source_layout.to_space()}"
                )

    def encode(self, batch: Any) -> Num[Array, "n D"]:
        """The rows of a batch of observations. Raises ValueError with the key, the value and the row of a bad entry."""
        # Adding zero copies, since envs reuse their arrays, and turns -0.0 into 0.0, so equal means same bytes.
        return self.observation.encode(batch, "observation").astype(self.dtype, copy=False) + 0

    def enumerate_states(self) -> Num[Array, "S D"]:
        """Every observation of a `Discrete` space, in order."""
        if not (self.is_discrete and isinstance(self.observation, CategoricalLayout)):
            raise ValueError(f"tables need Discrete observations, but these are {_describe_layout(self.observation)}")
        return self.encode(self.observation.compute_values(np.arange(int(self.observation.sizes))))

    def recode(self, x: Num[Array, "n D"], source: Codec) -> Num[Array, "n D"]:
        """Convert rows that `source` encoded. Raises ValueError if its spaces are not compatible with these."""
        self.validate_compatible(source)
        return self.encode(source.decode(x))

    def encode_list(self, observations: Sequence[Any]) -> Num[Array, "n D"]:
        return self.encode(self.observation.stack(observations))

    def decode(self, x: Num[Array, "n D"], clip: bool = False) -> Any:
        """The inverse of `encode`. With `clip`, any real rows give the nearest observations in the space."""
        return self.observation.decode(x, clip)

    def encode_actions(self, batch: Any) -> Int[Array, "n"]:
        offsets = self.action.compute_offsets(batch, "action")
        return np.asarray(np.ravel_multi_index(tuple(offsets.T), self.action.sizes.ravel().tolist()))

    def decode_actions(self, index: Int[Array, "n"]) -> Any:
        return self._action_values[index]

    def decode_action(self, index: int) -> Any:
        """One action as `env.step` expects it: a Python int, or an array in the dtype of the space."""
        action = self._action_values[index]
        return action.copy() if action.ndim else int(action)

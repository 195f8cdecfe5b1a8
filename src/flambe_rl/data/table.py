"""Transitions as columns. Every record of transitions extends `TransitionColumns`, so each column is declared once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.linking import infer_episode_ids
from flambe_rl.data.spaces import Codec
from flambe_rl.numerics.arrays import label_groups
from flambe_rl.storage.schema import stored

MAX_HORIZON = 10_000  # steps of a model; planning time is linear in it
MAX_STEP = 2**31 - 1  # the largest value of the int32 step column


@cache
def get_column_dtypes(table_type: Any, include_optional: bool = True) -> dict[str, type]:
    """The dtype of each column of `table_type`, by name.

    A column is a field whose metadata has the "dtype" in which the store keeps it. An optional one may be None.
    """
    return {
        column.name: column.metadata["dtype"]
        for column in fields(table_type)
        if "dtype" in column.metadata and (include_optional or column.default is not None)
    }


@dataclass(frozen=True, eq=False)
class TransitionColumns:
    """Transitions (x, a, x'), where `source_index` and `target_index` index `observations`."""

    observations: Num[Array, "u D"]
    source_index: Int[Array, "n"] = field(metadata={"dtype": np.int32})
    action: Int[Array, "n"] = field(metadata={"dtype": np.int16})
    target_index: Int[Array, "n"] = field(metadata={"dtype": np.int32})
    terminated: Bool[Array, "n"] = field(metadata={"dtype": np.bool_})
    step: Int[Array, "n"] = field(metadata={"dtype": np.int32})

    def __len__(self) -> int:
        return len(self.action)

    def get_columns(self) -> dict[str, Array]:
        """The columns that are not None, by name."""
        columns = {name: getattr(self, name) for name in get_column_dtypes(type(self))}  # type: ignore[arg-type]
        return {name: column for name, column in columns.items() if column is not None}

    def select_rows(self, row_index: Any) -> Self:
        """The rows at a slice, a mask or an array of indices. `observations` is shared."""
        return replace(self, **{name: column[row_index] for name, column in self.get_columns().items()})

    __getitem__ = select_rows


@dataclass(frozen=True, eq=False)
class Batch(TransitionColumns):
    """Transitions as learners see them: without the reward.

    Every prefix `batch[:n]` of a batch that a function class gets is as balanced over states and actions as the data
    allow. `step` is the horizon for all logged rows at or beyond it.
    """

    row_index: Int[Array, "n"] = field(metadata={"dtype": np.intp})  # in the store
    num_actions: int
    episode_id: Int[Array, "n"] = field(metadata={"dtype": np.int32})

    @cached_property
    def x(self) -> Num[Array, "n D"]:
        """The observation of each row."""
        return self.observations[self.source_index]

    @cached_property
    def x_next(self) -> Num[Array, "n D"]:
        """The next observation of each row."""
        return self.observations[self.target_index]

    def map_observations(self, function: Callable[[Num[Array, "u D"]], Any]) -> Any:
        """`function(self.x)` for a function of single rows, computed once for each distinct observation."""
        distinct_index, inverse = np.unique(self.source_index, return_inverse=True)
        return function(self.observations[distinct_index])[inverse]


@dataclass(frozen=True, eq=False, kw_only=True)
class TransitionTable(TransitionColumns):
    """Transitions with their rewards, and with the optional columns that their source provides."""

    reward: Float[Array, "n"] = field(metadata={"dtype": np.float64})
    episode_id: Int[Array, "n"] = field(metadata={"dtype": np.int32})
    truncated: Bool[Array, "n"] | None = field(default=None, metadata={"dtype": np.bool_})
    action_probability: Float[Array, "n"] | None = field(default=None, metadata={"dtype": np.float32})
    action_mask: Bool[Array, "n K"] | None = field(default=None, metadata={"dtype": np.bool_})


@dataclass(frozen=True, eq=False, kw_only=True)
class Rollout(TransitionTable):
    """The transitions of envs that ran side by side, in the order of their steps.

    `episode_id` is 0 unless the rows are those of a log; `label_episodes` tells the episodes apart.
    """

    truncated: Bool[Array, "n"] = field(metadata={"dtype": np.bool_})
    env_index: Int[Array, "n"] = field(metadata={"dtype": np.intp})
    # False in the further episodes that one env of a lockstep simulator starts while the others continue.
    is_first_episode: Bool[Array, "n"] = field(metadata={"dtype": np.bool_})

    @classmethod
    def from_columns(cls, observations: Num[Array, "u D"], **columns: Any) -> Rollout:
        """An absent required column is all zeros: by default the rows are those of one env that never truncates."""
        row_count = len(columns.get("step", ()))
        dtypes = get_column_dtypes(cls, include_optional=False)  # type: ignore[arg-type]
        zeros: dict[str, Any] = {name: np.zeros(row_count, dtype) for name, dtype in dtypes.items()}
        return cls(observations, **zeros | {"is_first_episode": np.ones(row_count, bool)} | columns)

    def label_episodes(self, rows: Int[Array, "k"]) -> Int[Array, "k"]:
        """Number the episodes of the given rows from 0."""
        order, reset_count = np.argsort(self.env_index, kind="stable"), np.zeros(len(self), int)
        reset_count[order] = ((self.step == 0) & ~self.is_first_episode)[order].cumsum()
        return label_groups(self.env_index[rows], (self.episode_id + reset_count)[rows])

    def select_step(self, step: Int[Array, "envs"]) -> Bool[Array, "n"]:
        """The mask of the rows at one given step of each env's first episode."""
        return self.is_first_episode & (self.step == step[self.env_index])


def _migrate_log(values: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 has no episode ids."""
    return values | {
        "episode_id": infer_episode_ids(*(values[key] for key in ("source", "target", "step", "terminated")))
    }


@stored(
    "Log",
    "codec observations source_index=source action target_index=target reward terminated step starts "
    "episode_id truncated action_probability action_mask",
    migrate_version_1=_migrate_log,
)
@dataclass(frozen=True, eq=False, kw_only=True)
class TransitionLog(TransitionTable):
    """The content of a store, with each distinct observation once."""

    codec: Codec
    starts: Int[Array, "k"]  # a sample of the start distribution, as indices into `observations`

"""The transition store: D_0, ..., D_{H-1} of Algorithm 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import MAX_HORIZON, Batch, Rollout, TransitionLog, TransitionTable, get_column_dtypes
from flambe_rl.numerics.growable import GrowableArray
from flambe_rl.numerics.hashing import hash_rows
from flambe_rl.numerics.statistics import distributions_differ
from flambe_rl.storage.schema import stored

DEFAULT_MEMORY_BYTES = 256 * 2**20  # the default of `memory`; the process needs about four times as much
MAX_STARTS = 4096  # distinct first observations kept to stand for the start distribution
MAX_START_SAMPLE_SIZE = (
    2**16
)  # first observations kept where they recur: a standard error of at most 0.002 in a probability
MIN_TRUNCATION_COUNT = 20  # truncations at one step, with no episode that continued, that show a step limit
INDEX_ENTRY_BYTES = 100  # what Python spends on one entry of the index of distinct observations

_COLUMNS = get_column_dtypes(TransitionTable, include_optional=False) | {"round": np.int32}
_ROW_BYTES = sum(np.dtype(dtype).itemsize for dtype in _COLUMNS.values())


@stored(
    "Growth",
    "new_rows=gained round continued_counts=went_on truncated_counts=cut logged_start_count uses_logged_starts",
)
@dataclass(frozen=True, eq=False)
class StoreDelta:
    """The rows that a store has gained since some earlier size, and the rest of its state."""

    new_rows: TransitionLog  # its rows index the observations of all deltas together
    round: Int[Array, "n"]
    continued_counts: Int[Array, "H"]
    truncated_counts: Int[Array, "H"]
    logged_start_count: int = 0
    uses_logged_starts: bool = True


class TransitionStore:
    """Every transition, in order of arrival, with each distinct observation held once."""

    def __init__(self, codec: Codec, horizon: int) -> None:
        self.codec, self.horizon = codec, horizon
        self._observations = GrowableArray(np.empty((0, codec.observation.width), codec.dtype))
        self._columns = {name: GrowableArray(np.empty(0, dtype)) for name, dtype in _COLUMNS.items()}
        self._index_by_hash: dict[int, int] = {}
        self._hashes = GrowableArray(np.empty(0, np.uint64))
        self._starts = np.empty(0, np.int32)  # those of a log, then those of the env
        self._logged_start_count, self._uses_logged_starts = 0, True
        # By step: episodes that continued, or were truncated. No model has a step beyond MAX_HORIZON.
        self._continued_counts, self._truncated_counts = np.zeros((2, min(horizon, MAX_HORIZON)), int)
        self.max_starts = MAX_STARTS
        self.thinning_count = 0
        self._episode_count = 0  # one more than the largest stored episode id
        self.is_consistent = True  # false in the middle of a change, where an interruption may leave it

    @classmethod
    def from_log(cls, log: TransitionLog, horizon: int, codec: Codec | None = None) -> TransitionStore:
        """With all rows of the log, as data of round -1. `codec` is that of an env which will add to them."""
        store, x, action = cls(codec or log.codec, horizon), log.observations, log.action
        starts = log.starts
        if codec:
            if len(np.unique(starts)) > MAX_STARTS or len(starts) > MAX_START_SAMPLE_SIZE:  # thinning cannot free these
                starts = np.random.default_rng(0).permutation(starts)[:MAX_STARTS]
            x, action = codec.recode(x, log.codec), codec.encode_actions(log.codec.decode_actions(action))
        rollout = Rollout.from_columns(x, **log.get_columns() | {"action": action})
        store.add_rollout(rollout, -1, starts=starts)
        store._logged_start_count = len(starts)
        return store

    def to_log(self) -> TransitionLog:
        columns = {name: self[name] for name in _COLUMNS if name != "round"}
        return TransitionLog(self.observations, codec=self.codec, starts=self.start_ids, **columns)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return len(self), len(self.observations), len(self._starts)

    def get_delta(self, sizes: tuple[int, int, int]) -> StoreDelta:
        """Since the store had the given `sizes`. It must not have been thinned in between."""
        rows, observations, starts = sizes
        columns = {name: self[name][rows:] for name in _COLUMNS}
        rounds = columns.pop("round")
        log = TransitionLog(self.observations[observations:], codec=self.codec, starts=self._starts[starts:], **columns)
        return StoreDelta(
            log,
            rounds,
            self._continued_counts.copy(),
            self._truncated_counts.copy(),
            self._logged_start_count,
            self._uses_logged_starts,
        )

    def apply_delta(self, delta: StoreDelta) -> None:
        log = delta.new_rows
        self._intern_observations(log.observations)
        episodes = log.episode_id - (log.episode_id.min() if len(log) and len(self) else 0)
        self._append_rows(log.get_columns() | {"round": delta.round, "episode_id": episodes})
        self._starts = np.concatenate([self._starts, log.starts])
        self._continued_counts, self._truncated_counts = delta.continued_counts.copy(), delta.truncated_counts.copy()
        self._logged_start_count, self._uses_logged_starts = delta.logged_start_count, delta.uses_logged_starts

    def __len__(self) -> int:
        return len(self["step"])

    def __getitem__(self, column: str) -> Array:
        return self._columns[column].values

    @property
    def observations(self) -> Num[Array, "u D"]:
        return self._observations.values

    @property
    def start_ids(self) -> Int[Array, "k"]:
        """A sample of the start distribution, as indices into `observations`."""
        return self._starts[0 if self._uses_logged_starts else self._logged_start_count :]

    @property
    def starts(self) -> Num[Array, "n D"]:
        """The first `max_starts` observations of that sample."""
        return self.observations[self.start_ids[: self.max_starts]]

    @property
    def start_count(self) -> int:
        return len(self._starts)

    @property
    def nbytes(self) -> int:
        return self.observations.nbytes + INDEX_ENTRY_BYTES * len(self._index_by_hash) + _ROW_BYTES * len(self)

    @property
    def depth(self) -> int:
        """The horizon, or less if the env has truncated every episode that reached some step."""
        last_step = int(np.flatnonzero(self._continued_counts + self._truncated_counts).max(initial=0))
        return (
            last_step + 1
            if self._truncated_counts[last_step] >= MIN_TRUNCATION_COUNT and not self._continued_counts[last_step]
            else self.horizon
        )

    def add_rollout(
        self, rollout: Rollout, round_index: int, rows: Any = slice(None), starts: Int[Array, "k"] | None = None
    ) -> None:
        """Keep the given rows of a rollout, episode by episode."""
        rows = np.arange(len(rollout.step))[rows]
        rows = rows[np.argsort(rollout.env_index[rows], kind="stable")]
        endpoints = np.concatenate([rollout.source_index[rows], rollout.target_index[rows]])
        starts = self._select_starts(rollout) if starts is None else starts
        is_used = np.zeros(len(rollout.observations), bool)
        is_used[endpoints] = is_used[starts] = True
        ids = np.zeros(len(is_used), np.int32)
        self.is_consistent = False
        ids[is_used] = self._intern_observations(
            rollout.observations if is_used.all() else rollout.observations[is_used]
        )
        self._starts = np.concatenate([self._starts, ids[starts]])
        if len(starts) and self._logged_start_count and self._uses_logged_starts:
            # The env's resets replace a log's first observations. A run that begins after round 0 continues an
            # explored model, whose first observations were resets too: they count until the env contradicts them.
            logged, resets = np.split(self._starts, [self._logged_start_count])
            self._uses_logged_starts = round_index > 0 and not distributions_differ(self.observations, logged, resets)
        columns = rollout.get_columns() | {
            "source_index": ids[rollout.source_index],
            "target_index": ids[rollout.target_index],
        }
        columns["round"] = np.full(len(rollout), round_index)
        episodes = rollout.label_episodes(rows)
        self._append_rows({name: column[rows] for name, column in columns.items()} | {"episode_id": episodes})
        for counts, truncated in ((self._continued_counts, False), (self._truncated_counts, True)):
            steps = rollout.step[(rollout.truncated == truncated) & ~rollout.terminated]
            counts += np.bincount(steps[steps < len(counts)], minlength=len(counts))
        self.is_consistent = True

    def _append_rows(self, columns: dict[str, Array]) -> None:
        """`episode_id` counts from 0, and is shifted past the ids of the stored episodes."""
        episode_id = columns["episode_id"] + self._episode_count
        for name, column in self._columns.items():
            column.extend(episode_id if name == "episode_id" else columns[name])
        self._episode_count = int(episode_id.max(initial=self._episode_count - 1)) + 1

    def count_missing_resets(self, sample_size: int) -> int:
        """How many more resets the env must give to replace a log's first observations by a sample of this size."""
        reset_count = len(self._starts) - self._logged_start_count
        if not self._logged_start_count or (reset_count and self._uses_logged_starts):
            return 0
        return max(min(sample_size, self.max_starts) - reset_count, 0)

    def _select_starts(self, rollout: Rollout) -> Int[Array, "k"]:
        """The rollout's first observations, in order, up to `max_starts` distinct ones and MAX_START_SAMPLE_SIZE."""
        resets = self._starts[self._logged_start_count :]
        candidates = rollout.source_index[rollout.step == 0][: MAX_START_SAMPLE_SIZE - len(resets)]
        distinct = np.unique(resets) if len(candidates) else resets[:0]
        if not len(candidates) or len(distinct) >= self.max_starts:
            return candidates[:0]
        seen_hashes = set(self._hashes.values[distinct].tolist())
        for count, key in enumerate(hash_rows(rollout.observations[candidates]), 1):
            seen_hashes.add(key)
            if len(seen_hashes) >= self.max_starts:
                return candidates[:count]
        return candidates

    def _intern_observations(self, x: Num[Array, "n D"]) -> Int[Array, "n"]:
        hashes, index, known_count = hash_rows(x), self._index_by_hash, len(self._index_by_hash)
        ids = np.array([index.setdefault(key, len(index)) for key in hashes], np.int32)
        is_new = ids > np.maximum.accumulate(np.concatenate([[known_count - 1], ids[:-1]]))
        self._observations.extend(x if is_new.all() else x[is_new])
        self._hashes.extend(np.array(hashes, np.uint64)[is_new])
        return ids

    def count_rows_within(self, order: Int[Array, "n"], memory: int) -> int:
        """How many rows, taken in the given order, fit into `memory` with their observations. At least one."""
        ids = np.stack([self["source_index"][order], self["target_index"][order]], 1).ravel()
        first_rows = np.full(len(self._index_by_hash), len(order))
        np.minimum.at(first_rows, ids, np.arange(len(ids)) // 2)
        new_observation_counts = np.bincount(first_rows, minlength=len(order) + 1)[:-1]
        row_bytes = _ROW_BYTES + new_observation_counts * (self.observations[0].nbytes + INDEX_ENTRY_BYTES)
        return max(int(np.searchsorted(row_bytes.cumsum(), memory)), 1)

    def keep_rows(self, rows: Int[Array, "n"]) -> None:
        """Drop all but the given rows, which are in ascending order, and the observations that only they use."""
        self.is_consistent, self.thinning_count = False, self.thinning_count + 1
        for column in self._columns.values():
            column.keep_rows(rows)
        self._episode_count = int(self["episode_id"].max(initial=-1)) + 1
        is_used = np.zeros(len(self._index_by_hash), bool)
        references = (self["source_index"], self["target_index"], self._starts)
        for ids in references:
            is_used[ids] = True
        renumbered = is_used.cumsum() - 1
        for ids in references:
            ids[:] = renumbered[ids]
        self._observations.keep_rows(np.flatnonzero(is_used))
        self._hashes.keep_rows(np.flatnonzero(is_used))
        self._index_by_hash = {key: i for i, key in enumerate(self._hashes.values.tolist())}
        self.is_consistent = True

    def find_rows(self, steps: range) -> Int[Array, "n"]:
        """The rows of the transitions at the given steps."""
        step = self["step"]
        return np.flatnonzero((step >= steps.start) & (step < steps.stop))

    def count_rows_by_step(self) -> Int[Array, "H"]:
        """The number of rows at each step below the horizon."""
        return np.bincount(np.minimum(self["step"], self.horizon), minlength=self.horizon)[: self.horizon]

    def get_batch(self, rows: Int[Array, "n"]) -> Batch:
        """The given rows. All steps at or beyond the horizon appear as one step, `horizon`."""
        columns = {name: self[name][rows] for name in ("source_index", "target_index", "terminated", "episode_id")}
        columns["step"] = np.minimum(self["step"][rows], self.horizon)
        action = self["action"][rows].astype(np.intp)
        return Batch(self.observations, action=action, row_index=rows, num_actions=self.codec.num_actions, **columns)

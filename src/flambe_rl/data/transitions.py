"""Logged data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from flambe_rl.array_types import Array, Int
from flambe_rl.data import minari_files, npz_files
from flambe_rl.data.episodes import Columns, check_row_counts, concatenate_episodes, convert_column, remove_padding
from flambe_rl.data.layouts import get_batch_length, slice_batch
from flambe_rl.data.linking import infer_episode_ids
from flambe_rl.data.log_file import StartSample
from flambe_rl.data.spaces import Codec
from flambe_rl.data.store import MAX_START_SAMPLE_SIZE, TransitionStore
from flambe_rl.data.table import MAX_STEP, Rollout, TransitionLog
from flambe_rl.data.values import check_entries, convert_batch
from flambe_rl.storage.schema import stored

ENCODING_BLOCK_ROWS = 4096  # rows encoded at a time


@stored("Transitions", "log")
@dataclass(frozen=True, eq=False, init=False, repr=False)
class Transitions:
    """One row for each transition, in any order. Observations and actions are batches in the env's format.

    `terminated` marks true ends only, not time limits. `step` counts from 0 in each episode. Padding after
    `terminated`, or after the optional `truncated`, is removed if the rows are in episode or step order.
    An invalid value raises ValueError with its row.

    Args:
        obs, next_obs: Batches of n observations of `observation_space`.
        action: A batch of n actions of `action_space`.
        reward, terminated, step, truncated: Shape (n,) or (n, 1).
    """

    log: TransitionLog

    def __init__(
        self,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        step: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        truncated: Any = None,
    ) -> None:
        codec = Codec.from_spaces(observation_space, action_space)
        scalars = {"action": action, "reward": reward, "terminated": terminated, "step": step}
        scalars |= {} if truncated is None else {"truncated": truncated}
        columns: Columns = {name: convert_column(values) for name, values in scalars.items()}
        columns |= {"obs": codec.to_batch(obs), "next_obs": codec.to_batch(next_obs)}
        check_row_counts(columns)
        columns, rows = remove_padding(columns)
        object.__setattr__(self, "log", _build_log(codec, columns, None, rows))

    @classmethod
    def from_log(cls, log: TransitionLog) -> Transitions:
        """Wrap rows that are already encoded and validated."""
        transitions = object.__new__(cls)
        object.__setattr__(transitions, "log", log)
        return transitions

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Mapping[str, Any]], observation_space: spaces.Space, action_space: spaces.Space
    ) -> Transitions:
        """Each episode maps `observations` to T + 1 rows, and `actions`, `rewards` and `terminations` to T.

        `truncations` is optional. Padding after the end of an episode is removed. Other rows after it, and invalid
        values, raise ValueError.
        """
        codec = Codec.from_spaces(observation_space, action_space)
        return cls.from_log(_build_log(codec, concatenate_episodes(episodes, codec)))

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
    ) -> Transitions:
        """Read an .npz file, or a local Minari data set by its directory or its id.

        Spaces that are neither given nor stored in an .npz file are inferred. Raises ValueError if the data are invalid
        or were stored for other spaces than the given ones, and FileNotFoundError if they do not exist.
        """
        path = Path(path).expanduser()
        if not path.exists() and (minari_files.get_root_directory() / path / "data").is_dir():
            path = minari_files.get_root_directory() / path
        read_file = minari_files.read_minari if path.is_dir() else npz_files.read_npz
        try:
            return cls.from_log(_build_log(*read_file(path, observation_space, action_space)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def save(self, path: str | PathLike[str]) -> None:
        """Write an .npz file at exactly `path`, atomically, with the spaces and the start distribution."""
        npz_files.write_npz(self.log, Path(path).expanduser())

    def save_minari(self, directory: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a Minari data set to `directory`, atomically.

        Raises:
            FileExistsError: The directory is not empty, unless it holds a data set and `overwrite` is true.
        """
        minari_files.write_minari(self.log, Path(directory).expanduser(), overwrite)

    def __len__(self) -> int:
        return len(self.log.step)

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} rows, {len(self.log.observations):,} distinct observations)"

    @property
    def obs(self) -> Any:
        """The observations, as one batch in the env's format."""
        return self.log.codec.decode(self.log.observations[self.log.source_index])

    @property
    def action(self) -> Any:
        """The actions, as one batch in the env's format."""
        return self.log.codec.decode_actions(self.log.action)

    @property
    def reward(self) -> Array:
        """The rewards, shape (n,)."""
        return self.log.reward.copy()

    @property
    def next_obs(self) -> Any:
        """The next observations, as one batch in the env's format."""
        return self.log.codec.decode(self.log.observations[self.log.target_index])

    @property
    def terminated(self) -> Array:
        """Whether each transition terminates its episode, shape (n,)."""
        return self.log.terminated.copy()

    @property
    def step(self) -> Array:
        """The step of each transition in its episode, shape (n,)."""
        return self.log.step.astype(int)

    @property
    def observation_space(self) -> spaces.Space:
        return self.log.codec.observation.to_space()

    @property
    def action_space(self) -> spaces.Space:
        return self.log.codec.action.to_space()


def _build_log(
    codec: Codec, columns: Columns, starts: StartSample | None = None, rows: Int[Array, "n"] | None = None
) -> TransitionLog:
    """Validate and encode `columns`. `rows` are their indices in the user's data, for error messages."""
    converters: dict[str, Callable[[Any], Array]] = {
        "obs": codec.encode,
        "next_obs": codec.encode,
        "action": codec.encode_actions,
        "reward": partial(convert_batch, shape=(), dtype=np.float64, name="reward"),
        "terminated": partial(convert_batch, shape=(), dtype=bool, name="terminated"),
        "truncated": partial(convert_batch, shape=(), dtype=bool, name="truncated"),
    }
    steps = convert_batch(columns["step"], (), np.int64, "step")
    check_entries((steps >= 0) & (steps <= MAX_STEP), steps, "step", f"must be an integer from 0 to {MAX_STEP}")
    starts = starts if starts and starts.row_count == len(steps) and len(starts.indices) else None
    if steps.min() and not starts:
        raise ValueError(f"step must count from 0, where episodes start, but its least value is {steps.min()}")

    def convert_block(name: str, block: slice) -> Array:
        batch = slice_batch(columns[name], block)
        try:
            return converters[name](batch)
        except ValueError:
            for offset in range(get_batch_length(batch)):
                try:
                    converters[name](slice_batch(batch, slice(offset, offset + 1)))
                except ValueError as error:
                    row = block.start + offset
                    user_row = row if rows is None else rows[row]
                    raise ValueError(f"{name}, row {user_row} (step {steps[row]}): {error}") from None
            raise

    store, empty = TransitionStore(codec, int(steps.max()) + 1), np.zeros(0, int)
    for first_row in range(0, len(steps), ENCODING_BLOCK_ROWS):
        block = slice(first_row, first_row + ENCODING_BLOCK_ROWS)
        values = {name: convert_block(name, block) for name in converters if name in columns}
        x = np.concatenate([values["obs"], values["next_obs"]])
        source, target = np.split(np.arange(len(x)), 2)
        scalars = {name: values[name] for name in ("action", "reward", "terminated")}
        rollout = Rollout.from_columns(x, source_index=source, target_index=target, step=steps[block], **scalars)
        store.add_rollout(rollout, 0, starts=empty)
    if starts:
        store.max_starts = len(starts.indices)
        store.add_rollout(
            Rollout.from_columns(codec.recode(starts.observations, starts.codec)), 0, starts=starts.indices
        )
    log = store.to_log()
    log = replace(log, episode_id=infer_episode_ids(log.source_index, log.target_index, log.step, log.terminated))
    if starts:
        return log
    # Shuffled, since the rows may be sorted.
    return replace(
        log, starts=np.random.default_rng(0).permutation(log.source_index[steps == 0])[:MAX_START_SAMPLE_SIZE]
    )

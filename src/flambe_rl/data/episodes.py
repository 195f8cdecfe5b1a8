"""The episode structure of logged data: lists of episodes as columns, and the removal of padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Int, Num
from flambe_rl.data.layouts import get_batch_length, slice_batch
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import MAX_STEP
from flambe_rl.data.values import NUMERIC_KINDS, convert_batch
from flambe_rl.validation import validate_integer

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "step")
# The keys of an episode that have one entry for each action, and their columns. "truncations" is optional.
EPISODE_KEYS = {"actions": "action", "rewards": "reward", "terminations": "terminated", "truncations": "truncated"}

# The arguments of `Transitions` except the spaces: the COLUMNS and optionally "truncated", each a batch.
Columns = dict[str, Any]


def concatenate_episodes(episodes: Iterable[Mapping[str, Any]], codec: Codec) -> Columns:
    """The columns of all episodes, without padding. Raises ValueError with the index of an invalid episode."""
    parts = []
    for index, episode in enumerate(episodes):
        if missing := [key for key in ("observations", "actions", "rewards", "terminations") if key not in episode]:
            raise ValueError(f"episode {index} has no {', '.join(missing)}")
        _check_lengths(index, episode, codec)
        try:
            if len(episode["actions"]):
                parts.append(_encode_episode(episode, codec))
        except ValueError as error:
            raise ValueError(f"episode {index}: {error}") from None
    if not parts:
        raise ValueError("there are no transitions")
    columns = dict(zip(COLUMNS, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    columns["action"] = codec.decode_actions(columns["action"])
    return columns | {name: codec.decode(columns[name]) for name in ("obs", "next_obs")}


def _check_lengths(index: int, episode: Mapping[str, Any], codec: Codec) -> None:
    length = len(episode["actions"])
    counts = {key: len(episode[key]) for key in EPISODE_KEYS if episode.get(key) is not None}
    for key, count in ({"observations": get_batch_length(codec.to_batch(episode["observations"]))} | counts).items():
        expected = length + (key == "observations")
        if count != expected:
            raise ValueError(f"episode {index} has {length} actions, so it needs {expected} {key}, not {count}")


def _encode_episode(episode: Mapping[str, Any], codec: Codec) -> tuple[Array, ...]:
    """The COLUMNS of one episode, with observations as rows and actions as indices."""
    observations = codec.to_batch(episode["observations"])
    columns = {name: convert_column(episode[key]) for key, name in EPISODE_KEYS.items() if episode.get(key) is not None}
    length = _count_data_rows(columns | {"next_obs": slice_batch(observations, slice(1, None))})
    columns = slice_batch(columns, slice(length))
    if "truncated" in columns:
        convert_batch(columns["truncated"], (), bool, "truncated")
    x = codec.encode(slice_batch(observations, slice(length + 1)))
    return (
        x[:-1],
        codec.encode_actions(columns["action"]),
        convert_batch(columns["reward"], (), np.float64, "reward"),
        x[1:],
        convert_batch(columns["terminated"], (), bool, "terminated"),
        validate_integer("first_step", episode.get("first_step", 0), 0, MAX_STEP) + np.arange(length),
    )


def convert_column(values: Any) -> list[Any] | Array:
    """`values` as a list or an array, which unlike a tuple or a pandas Series is sliced by position."""
    return list(values) if isinstance(values, list | tuple) else np.asanyarray(values)


def check_row_counts(columns: Columns) -> None:
    """Raise ValueError unless all columns have the same, positive number of rows."""
    row_count = get_batch_length(columns["action"])
    if not row_count:
        raise ValueError("there are no transitions")
    for name, column in columns.items():
        if (length := get_batch_length(column)) != row_count:
            raise ValueError(f"{name} must have {row_count} rows, one for each action, but has {length}")


def _find_ends(columns: Columns) -> Bool[Array, "n"]:
    """Where an episode ends. The flags are not validated here, since those of padding may be NaN."""
    flags = tuple(columns[name] for name in ("terminated", "truncated") if name in columns)
    return (np.concatenate(list(_iterate_leaves(flags)), 1) == 1).any(1)


def _iterate_leaves(batch: Any) -> Iterator[Num[Array, "n width"]]:
    """The arrays of a batch that is not yet validated, with NaN for each entry that is missing or is no number."""
    if isinstance(batch, dict | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from _iterate_leaves(part)
        return
    is_plain = type(batch) is np.ndarray and batch.dtype != object
    try:
        array = np.asarray(batch if is_plain or isinstance(batch, list) else batch.tolist())
    except ValueError:  # ragged rows count as distinct and nonzero; validation rejects them later
        array = np.arange(len(batch)) + 2
    if array.dtype.kind not in NUMERIC_KINDS:
        array = np.array([value if isinstance(value, Real | np.bool_) else np.nan for value in array.flat])
    yield array.reshape(len(batch), -1)


def _compare_entries(first: Array, second: Array) -> Array:
    """Elementwise equality, with NaN equal to NaN."""
    return (first == second) | ((first != first) & (second != second))


def _is_constant(batch: Any) -> bool:
    return all(_compare_entries(leaf, leaf[:1]).all() for leaf in _iterate_leaves(batch))


def _count_data_rows(episode: Columns) -> int:
    """The number of rows up to the first end of `episode`. Raises ValueError unless the later rows are padding."""
    is_end = _find_ends(episode)
    if not is_end[:-1].any():
        return len(is_end)
    last = int(is_end.argmax())
    is_terminated = _find_ends({"terminated": episode["terminated"]})[last]
    flag = "terminated" if is_terminated else "truncated"
    tail, from_last = slice_batch(episode, slice(last + 1, None)), slice_batch(episode, slice(last, None))
    rewards = next(_iterate_leaves(tail["reward"]))
    is_unrewarded = ((rewards == 0) | (rewards != rewards)).all()
    is_frozen = _is_constant(from_last["next_obs"])
    stays_ended = _is_constant(from_last[flag])
    is_filled = (stays_ended or _is_constant(tail["action"])) and all(
        _compare_entries(leaf, leaf[:1, :1]).all() for leaf in _iterate_leaves(tail["next_obs"])
    )
    has_fill_reward = is_unrewarded or (stays_ended and _is_constant(tail["reward"]))
    if has_fill_reward and _is_constant(tail[flag]) and (is_frozen or is_filled):
        return last + 1
    raise ValueError(
        f"it is {flag} after {last + 1} of its {len(is_end)} rows, and the later rows are not padding, since their "
        "observations, rewards or flags vary; remove them, or give each episode separately with `step` from 0"
    )


def remove_padding(columns: Columns) -> tuple[Columns, Int[Array, "m"]]:
    """The rows of a flat log that are not padding, and their indices.

    Padding can be recognised only if the rows are in the order of their episodes, or of an array of shape
    (steps, episodes). Raises ValueError for rows after the end of an episode that are not padding.
    """
    step = convert_batch(columns["step"], (), np.int64, "step")
    is_data = ~_find_zero_rows(columns, step)
    for rows in _find_overrun_episodes(columns, step):
        try:
            is_data[rows[_count_data_rows(slice_batch(columns, rows)) :]] = False
        except ValueError as error:
            raise ValueError(f"the episode that starts at row {rows[0]}: {error}") from None
    rows = np.flatnonzero(is_data)
    return (columns if is_data.all() else slice_batch(columns, rows)), rows


def _find_zero_rows(columns: Columns, step: Int[Array, "n"]) -> Bool[Array, "n"]:
    """The unused rows of a zero-initialised buffer of shape (episodes, steps), in which `step` is zero too."""
    is_zero = (step == 0) & (np.append(step[1:], 0) == 0)
    if not (step.any() and _is_in_episode_order(step)):  # one-step episodes may be all zeros
        return np.zeros(len(step), bool)
    for name in ("terminated", "reward", "action", "next_obs", "obs"):
        if len(candidates := np.flatnonzero(is_zero)):
            for leaf in _iterate_leaves(slice_batch(columns[name], candidates)):
                is_zero[candidates] &= (leaf == 0).all(1)
    first_rows = np.flatnonzero((step == 0) & ~is_zero)
    stride = np.diff(first_rows, append=len(step))
    is_buffer = len(first_rows) > 1 and first_rows[0] == 0 and (stride == stride[0]).all()
    follows_end = np.append(False, (_find_ends(columns) | is_zero)[:-1])
    return is_zero & bool(is_buffer and (is_zero & follows_end).any())


def _is_in_episode_order(step: Int[Array, "n"]) -> bool:
    return bool(step[0] == 0 and ((step[1:] == 0) | (step[1:] == step[:-1] + 1)).all())


def _find_overrun_episodes(columns: Columns, step: Int[Array, "n"]) -> list[Int[Array, "T"]]:
    """The row indices of each episode that has rows after its end. Empty if the order of the rows hides episodes."""
    order, episode_count = np.arange(len(step)), int((step == 0).sum())
    if not _is_in_episode_order(step) and episode_count and len(step) % episode_count == 0:
        order = order.reshape(-1, episode_count).T.ravel()
    if not _is_in_episode_order(step[order]):
        return []
    step, is_end = step[order], _find_ends(columns)[order]
    # Unless some step has more rows than the previous step has continuing ones, the order may be a coincidence.
    if (np.bincount(step)[1:] <= np.bincount(step, ~is_end)[:-1]).all():
        return []
    end_counts = np.cumsum(is_end) - is_end
    is_overrun = end_counts > end_counts[np.arange(len(step)) - step]
    linked = np.flatnonzero((step > 0) & ~is_overrun)
    if len(linked):
        previous, current = (
            slice_batch(columns["next_obs"], order[linked - 1]),
            slice_batch(columns["obs"], order[linked]),
        )
        if not all(map(np.array_equal, _iterate_leaves(previous), _iterate_leaves(current))):
            return []  # independent samples of each step
    first_rows = np.flatnonzero(step == 0)
    last_rows = np.append(first_rows[1:], len(step)) - 1
    return [order[first : last + 1] for first, last in zip(first_rows, last_rows, strict=True) if is_overrun[last]]

"""Replays of a recorded episode, which show whether env instances share state, differ or drift.

A mismatch alone proves nothing, since an env may ignore its seed. Each verdict rests on a sequential test whose false
alarm rate holds for any outcome distribution, and which stops at the first replay that contradicts it.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.simulation.simulator import MAX_SEED, Simulator

SEPARATION_PAIRS = 13  # two samples of this size from one distribution are disjoint in under 2 of 1e7 cases
LIKELY_PAIRS = 3  # so many pairs are disjoint by chance in 1 of 10 cases
DRIFT_REPLAYS = 11  # so many independent values are monotonic in 5 of 1e8 cases
MIN_RATIO_INCREASE = 0.002  # above rounding errors; a mean of n samples gives about 5 / n
MIN_VON_NEUMANN_RATIO = 1.4  # independent noise falls below it in about 1 of 15 cases; a later replay tests again
INTERLEAVED_STEPS = 8  # of two instances: enough for random actions to change a shared state
INTERLEAVED_TRIALS = 3  # draws of those actions

SHARED_STATE_MESSAGE = (
    "env instances share state: the outcome in one instance depends on the actions of another; give each instance its "
    "own simulator, or pass num_envs=1 (--num-envs 1)"
)
DIFFERENT_INSTANCES_MESSAGE = (
    "env instances are not copies of one MDP: after the same actions, {} depends on the instance; if the constructor "
    "draws a layout, fix its seed; if the instances share state, separate them; or use one instance, with num_envs=1 "
    "(--num-envs 1)"
)
DRIFT_MESSAGE = (
    "the env drifts: with the same seed and actions, {} changes monotonically from episode to episode; freeze any "
    "running statistics (of a normalisation wrapper, for example) or schedule, or remove the wrapper"
)

Trace = Float[Array, "T+1 D+2"]  # row 0 is the reset; columns are the observation, terminated and truncated


def build_trace(x: Num[Array, "T+1 D"], *outcomes: Num[Array, "T"]) -> Trace:
    """The trace of an episode from its observations, and its terminated and truncated flags."""
    return np.column_stack([x.astype(np.float64), *(np.append(0, column) for column in outcomes)])


class Episode(NamedTuple):
    """An episode recorded in the env at `env_index`, to be replayed in the env at `other_env_index`."""

    seed: int
    actions: Int[Array, "T"]
    trace: Trace
    env_index: int
    other_env_index: int


class _BudgetExhausted(Exception):
    """The remaining budget cannot pay for the next replay."""


@dataclass
class ReplayCheck:
    """Replays `episode` and counts what it spends.

    It stops at `soft_limits` (episodes, steps), or at `hard_limits` once a test is likely to confirm a fault.
    """

    episode: Episode
    soft_limits: tuple[float, float]
    hard_limits: tuple[float, float]
    episode_count: int = 0
    step_count: int = 0
    error_message: str | None = None
    _is_confirming: bool = False

    def run(self, simulator: Simulator) -> ReplayCheck:
        """Returns this object, with `error_message` set if the env is not one fixed MDP."""
        self._rng = np.random.default_rng(self.episode.seed)
        simulator.env_slice = slice(0, None)
        if simulator.is_worker and not simulator.is_lockstep:  # a worker's instances are not those of the recording
            self.episode = self.episode._replace(
                env_index=0, other_env_index=int(self.episode.env_index != self.episode.other_env_index)
            )
        with suppress(_BudgetExhausted):
            self.error_message = self._diagnose_env(simulator)
        return self

    def _diagnose_env(self, simulator: Simulator) -> str | None:
        seed, actions, recorded, env_index, other_env_index = self.episode
        replay_actions = partial(self._replay_actions, simulator)
        first = replay_actions(other_env_index, seed, actions)
        if not _have_difference(first, recorded):
            return None
        second = replay_actions(other_env_index, seed, actions)
        is_reproducible = not _have_difference(first, second)
        if not is_reproducible:
            row, column = _locate_difference(first, second, earliest=True)
            # A step is included, because statistics may be updated in `step` alone.
            if _is_drifting(lambda: replay_actions(other_env_index, seed, actions[: max(row, 1)])[row, column]):
                return DRIFT_MESSAGE.format(_describe_entry(row, column))
        if env_index == other_env_index:
            return None
        row, column = _locate_difference(first, recorded, earliest=is_reproducible)

        def sample_entry(sampled_env_index: int) -> float:
            return replay_actions(sampled_env_index, self._draw_seed(simulator), actions[:row])[row, column]

        if self._are_separated(sample_entry, env_index, other_env_index):
            return DIFFERENT_INSTANCES_MESSAGE.format(_describe_entry(row, column))
        return SHARED_STATE_MESSAGE if self._is_state_shared(simulator, is_reproducible) else None

    def _draw_seed(self, simulator: Simulator) -> int:
        """Sub-envs that draw from one seeded generator differ reproducibly, so each replay gets a new seed."""
        return int(self._rng.integers(MAX_SEED)) if simulator.is_lockstep else self.episode.seed

    def _is_state_shared(self, simulator: Simulator, is_reproducible: bool) -> bool:
        other_env_index, env_index = sorted(
            (self.episode.env_index, self.episode.other_env_index)
        )  # the order in which they step

        def replay_actions(own_actions: Int[Array, "T"], other_actions: Int[Array, "T"]) -> Trace:
            return self._replay_actions(
                simulator, env_index, self._draw_seed(simulator), own_actions, other_env_index, other_actions
            )

        for _ in range(INTERLEAVED_TRIALS if is_reproducible else 1):
            shape = 3, min(INTERLEAVED_STEPS, len(self.episode.actions))
            actions, *sequences = self._rng.integers(simulator.codec.num_actions, size=shape)
            first, second = (replay_actions(actions, sequence) for sequence in sequences)
            if _have_difference(first, second):
                break
        else:
            return False
        row, column = _locate_difference(first, second, earliest=is_reproducible and not simulator.is_lockstep)
        return self._are_separated(lambda sequence: replay_actions(actions[:row], sequence)[row, column], *sequences)

    def _are_separated(self, sample: Callable[..., float], *conditions: object) -> bool:
        """Whether all values of `sample` under one of the two conditions exceed all those under the other."""
        values: tuple[list[float], list[float]] = [], []
        for pair_count in range(SEPARATION_PAIRS):
            self._is_confirming = pair_count >= LIKELY_PAIRS
            for index in self._rng.permutation(2):  # a fixed order could align with a cycle in the env
                values[index].append(sample(conditions[index]))
            if not (np.max(values[0]) < np.min(values[1]) or np.max(values[1]) < np.min(values[0])):
                self._is_confirming = False
                return False
        self._is_confirming = False
        return not _is_serially_correlated(values)  # noise that persists across resets separates instances too

    def _charge_budget(self, episode_count: int, step_count: int) -> None:
        max_episodes, max_steps = self.hard_limits if self._is_confirming else self.soft_limits
        if self.episode_count + episode_count > max_episodes or self.step_count + step_count > max_steps:
            raise _BudgetExhausted
        self.episode_count += episode_count
        self.step_count += step_count

    def _replay_actions(
        self,
        simulator: Simulator,
        env_index: int,
        seed: int,
        actions: Int[Array, "T"],
        other_env_index: int | None = None,
        other_actions: Int[Array, "T"] | None = None,
    ) -> Trace:
        """The trace of `actions` at `env_index`. After its end the last row repeats; after another env's, NaN.

        If given, `other_env_index` takes one of `other_actions` before each step. In lockstep, all other envs do.
        """
        active_envs = (
            np.roll(np.arange(simulator.count_envs(1)), -env_index) if simulator.is_lockstep else np.array([env_index])
        )
        other_envs = np.array([] if other_env_index is None or simulator.is_lockstep else [other_env_index], int)
        other_actions = actions if other_actions is None else other_actions
        self._charge_budget(len(active_envs) + len(other_envs), 0)
        x = simulator.reset_instances(np.append(other_envs, active_envs), seed)[len(other_envs)]
        trace = np.full((len(actions) + 1, len(x) + 2), np.nan)
        trace[0] = np.append(x, [0, 0])
        for index, action in enumerate(actions):
            if len(other_envs):
                self._charge_budget(0, 1)
                with _preserve_global_generators():
                    result = simulator.step(other_envs, other_actions[index : index + 1])
                other_envs = other_envs[~(result.terminated | result.truncated)]
            self._charge_budget(0, len(active_envs))
            result = simulator.step(active_envs, np.where(active_envs == env_index, action, other_actions[index]))
            ended = result.terminated | result.truncated
            trace[index + 1 : None if ended[0] else index + 2] = np.append(
                result.x[0], [result.terminated[0], result.truncated[0]]
            )
            if ended.any():
                break
        return trace


@contextmanager
def _preserve_global_generators() -> Iterator[None]:
    """Instances may share the global random generators, which leaves their distributions independent."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    yield
    np.random.set_state(numpy_state)  # noqa: NPY002
    random.setstate(python_state)


def _have_difference(first: Trace, second: Trace) -> bool:
    return bool((np.abs(first - second) > 0).any())  # NaN is no difference


def _locate_difference(first: Trace, second: Trace, earliest: bool) -> tuple[int, int]:
    """The row and the negative column index of the largest difference; if `earliest`, in the first row with one."""
    difference = np.nan_to_num(np.abs(first - second))
    row = int((difference.any(1) if earliest else difference.max(1)).argmax())
    return row, int(difference[row].argmax()) - difference.shape[1]


def _is_drifting(sample: Callable[[], float]) -> bool:
    """Whether successive samples converge as a running mean does: monotonically, and ever more slowly.

    A sound env may iterate over its start states or a smooth series, and noise that persists across resets converges
    under a repeated seed. None of those has differences whose ratios increase towards 1.
    """
    values = [sample(), sample()]
    for _ in range(DRIFT_REPLAYS - 2):
        values.append(sample())
        differences = np.diff(values)
        if not (differences[-1] * differences[-2] > 0 and abs(differences[-1]) < abs(differences[-2])):
            return False
    early_ratio, late_ratio = map(np.mean, np.array_split(differences[1:] / differences[:-1], 2))
    return bool(late_ratio - early_ratio > MIN_RATIO_INCREASE * (1 - early_ratio))


def _is_serially_correlated(samples: tuple[list[float], list[float]]) -> bool:
    """Von Neumann's ratio, which is about 2 for independent values and far less for a random walk."""
    squared_differences = np.square(np.diff(samples)).sum()
    return bool(
        squared_differences
        < MIN_VON_NEUMANN_RATIO * np.var(np.subtract(samples, np.min(samples, 1)[:, None]), 1).sum() * len(samples[0])
    )


def _describe_entry(row: int, column: int) -> str:
    name = {-2: "terminated", -1: "truncated"}.get(column, "the observation")
    return f"{name} at step {row - 1}" if row else "the first observation"

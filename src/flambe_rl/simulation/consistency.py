"""Evidence from collected episodes on whether all env instances are one MDP. It costs no env steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from flambe_rl.array_types import Array, Int
from flambe_rl.numerics.independence import ContingencyTable
from flambe_rl.simulation.replay import DIFFERENT_INSTANCES_MESSAGE, Episode, build_trace
from flambe_rl.simulation.reward_monitor import RewardMonitor

MAX_MONITORED_STEPS = 50_000  # of a run, which bounds the monitor's time and memory
MAX_COMPARED_STEPS = 2048  # of a round, among which an episode is selected for a replay
MAX_COMPARED_EPISODES = 128

# What contradicts a deterministic env, from the weakest evidence to the strongest.
START_CONFLICT, TRANSITION_CONFLICT, TERMINATION_CONFLICT = 1, 2, 3


class Recording(NamedTuple):
    """The first episode of one env: `rows` of a `Rollout`, in the order of their steps."""

    rollout: Any
    rows: Int[Array, "T"]
    env_index: int
    seed: int
    instance_id: int

    def hash_start(self) -> int:
        return xxh3_64_intdigest(self.rollout.observations[self.rollout.source_index[self.rows[0]]].tobytes())

    def list_steps(self) -> list[tuple[int, int, float, bool]]:
        """The action, the hash of the next observation, the reward and `terminated` of each step."""
        rollout, rows = self.rollout, self.rows
        hashes = [
            xxh3_64_intdigest(rollout.observations[index].tobytes()) for index in rollout.target_index[rows].tolist()
        ]
        actions, *outcomes = (column[rows].tolist() for column in (rollout.action, rollout.reward, rollout.terminated))
        return list(zip(actions, hashes, *outcomes, strict=True))

    def build_episode(self, other_env_index: int) -> Episode:
        rollout, rows = self.rollout, self.rows
        x = rollout.observations[np.append(rollout.source_index[rows[0]], rollout.target_index[rows])]
        trace = build_trace(x, rollout.terminated[rows], rollout.truncated[rows])
        return Episode(self.seed, rollout.action[rows], trace, self.env_index, other_env_index)


def split_recordings(rollout: Any, seeds: Int[Array, "envs"], instance_ids: Int[Array, "envs"]) -> list[Recording]:
    """The first episode of each env of `rollout` that took a step."""
    rows = np.flatnonzero(rollout.is_first_episode)
    rows = rows[np.argsort(rollout.env_index[rows], kind="stable")]
    env_indices, starts = np.unique(rollout.env_index[rows], return_index=True)
    return [
        Recording(rollout, episode_rows, env_index, int(seeds[env_index]), int(instance_ids[env_index]))
        for env_index, episode_rows in zip(env_indices.tolist(), np.split(rows, starts)[1:], strict=True)
    ]


class InstanceMonitor:
    """Tests that the next outcome is independent of the instance, given the episode's whole history.

    That holds for any policy, also in envs that are stochastic, unseeded or not Markov. The monitor never changes
    what a run does, so it may use the instances of workers and forget its evidence on a resume.
    """

    def __init__(self) -> None:
        self._tables: dict[int, ContingencyTable] = {}
        self._step_count = 0
        self._reward_monitor = RewardMonitor()

    @property
    def is_full(self) -> bool:
        return self._step_count >= MAX_MONITORED_STEPS

    def add_recording(self, recording: Recording) -> None:
        """Count one episode. Raises ValueError once outcomes depend on the instance."""
        self._step_count += len(recording.rows)
        history = x = recording.hash_start()
        if history not in self._tables:  # marks the start as seen; a history that is new has no other samples
            self._tables[history] = ContingencyTable()
            return
        steps = recording.list_steps()
        for index, (action, x_next, reward, terminated) in enumerate(steps):
            self._reward_monitor.add_reward(index, (x, action, x_next, terminated), recording.instance_id, reward)
            x = x_next
        for index, step in enumerate(steps):
            key, history = hash((history, step[0])), hash((history, step))
            is_new = key not in self._tables
            self._count_outcome(key, recording.instance_id, history, f"the outcome of step {index}")
            if is_new:
                return

    def _count_outcome(self, key: int, instance_id: int, outcome: int, description: str) -> None:
        if key not in self._tables:
            self._tables[key] = ContingencyTable()
        if self._tables[key].add(instance_id, outcome):
            raise ValueError(DIFFERENT_INSTANCES_MESSAGE.format(description))


def select_replay(recordings: list[Recording], rng: np.random.Generator) -> tuple[int, Episode] | None:
    """The strongest conflict among `recordings` and an episode that shows it, or None if they are deterministic.

    Replays spend the budget, so neither their selection nor their course may depend on a reward.
    """
    env_indices = sorted({recording.env_index for recording in recordings})
    conflicts = [(0, recording.env_index) for recording in recordings]  # each episode's strength and other env
    first_outcomes: dict[tuple, tuple[object, int]] = {}
    signatures = []

    def compare_outcome(index: int, strength: int, key: tuple, outcome: object) -> None:
        expected, first_index = first_outcomes.setdefault(key, (outcome, index))
        if outcome != expected:
            for own_index, paired_index in ((index, first_index), (first_index, index)):
                if strength > conflicts[own_index][0]:
                    conflicts[own_index] = strength, recordings[paired_index].env_index

    for index, recording in enumerate(recordings):
        x, steps = recording.hash_start(), recording.list_steps()
        compare_outcome(index, START_CONFLICT, (), x)
        for action, x_next, _, terminated in steps:
            compare_outcome(index, TRANSITION_CONFLICT, (x, action), x_next)
            compare_outcome(index, TERMINATION_CONFLICT, (x, action, x_next), terminated)
            x = x_next
        signatures.append(steps[-1][-1])
    if not any(strength for strength, _ in conflicts):
        return None
    # An episode with a rare ending is the most likely to have met a goal or a trap.
    scores = [
        (strength, -signatures.count(signature), rng.random())
        for (strength, _), signature in zip(conflicts, signatures, strict=True)
    ]
    index = scores.index(max(scores))
    (strength, other_env_index), recording = conflicts[index], recordings[index]
    if len(env_indices) > 1 and (strength == START_CONFLICT or other_env_index == recording.env_index):
        other_env_index = int(rng.choice([env_index for env_index in env_indices if env_index != recording.env_index]))
    return strength, recording.build_episode(other_env_index)

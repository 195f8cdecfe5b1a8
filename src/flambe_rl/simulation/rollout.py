"""Running policies in the env, within a budget."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from flambe_rl.array_types import Array, Bool, Int, Num
from flambe_rl.data.table import Rollout
from flambe_rl.simulation import consistency
from flambe_rl.simulation.budget import MAX_CHECK_BUDGET_FRACTION, Budget
from flambe_rl.simulation.replay import ReplayCheck
from flambe_rl.simulation.simulator import Simulator


class ActionChoice(NamedTuple):
    """What a behavior policy decides at one step."""

    action: Int[Array, "n"]
    keep_running: Bool[Array, "n"]  # false ends the episode before this action, since the rest is of no use
    member: Int[Array, "n"] | None = None  # the member that each episode follows from now on, if that changes


class BehaviorPolicy(Protocol):
    """The mixture of policies that collects data. It holds no state: each episode's `member` is passed in.

    It must treat each row by itself, and draw the same amount of randomness whatever the observations are. It is given
    all the envs of a task, finished or not, so an env acts the same, to the last bit, in whichever worker it runs.
    """

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice: ...


class RolloutTask(NamedTuple):
    """Episodes that run in parallel. Their budget is reserved in advance, so tasks are independent."""

    seed: tuple[int, ...]
    members: Int[Array, "envs"]
    horizon: int
    max_episodes: int


@dataclass
class RolloutBuffer:
    """The data that a task has collected so far: blocks of observations, and each step's columns of a `Rollout`."""

    task: RolloutTask
    episodes: int = 0
    observation_blocks: list[Array] = field(default_factory=list)
    records: list[dict[str, Array]] = field(default_factory=list)
    seeds: Int[Array, "envs"] | None = None  # these two as in `Simulator`
    instance_ids: Int[Array, "envs"] | None = None

    def build_rollout(self) -> Rollout:
        return concatenate_records(np.concatenate(self.observation_blocks), self.records)


def concatenate_records(observations: Num[Array, "u D"], records: list[dict[str, Array]]) -> Rollout:
    """The rollout with the rows of all `records`, each of which maps column names to arrays."""
    names = records[0] if records else ()
    return Rollout.from_columns(
        observations, **{name: np.concatenate([record[name] for record in records]) for name in names}
    )


Runner = Callable[[Simulator, BehaviorPolicy, Iterable[RolloutTask]], Iterator[RolloutBuffer]]


def run_tasks_in_process(
    simulator: Simulator, behavior: BehaviorPolicy, tasks: Iterable[RolloutTask]
) -> Iterator[RolloutBuffer]:
    for buffer in map(RolloutBuffer, tasks):
        try:
            _run_task(simulator, behavior, buffer)
        finally:  # yield the partial data before an error or an interruption propagates
            if buffer.observation_blocks:
                yield buffer


def collect_rollouts(
    simulator: Simulator,
    behavior: BehaviorPolicy,
    members: Int[Array, "episodes"],
    horizon: int,
    budget: Budget,
    seed: tuple[int, ...],
    runner: Runner = run_tasks_in_process,
) -> Iterator[tuple[Rollout, Int[Array, "envs"]]]:
    """Run one episode for each entry of `members`, in tasks seeded from (seed, task).

    Yields each task's transitions with the member that each of its envs followed. Raises ValueError if the
    env's instances share state, differ or drift. Replays for that check count against `budget` and are not yielded.
    """
    started_count = task_count = compared_steps = 0
    monitor = simulator.monitor = simulator.monitor or consistency.InstanceMonitor()
    compared_recordings: list[consistency.Recording] = []

    def generate_tasks(reserved: Budget) -> Iterator[RolloutTask]:
        """The next task, and as many more as the budget covers in the worst case."""
        nonlocal started_count, task_count
        for task_offset in itertools.count():
            remaining_steps, remaining_episodes = (
                reserved.max_steps - reserved.steps,
                reserved.max_episodes - reserved.episodes,
            )
            requested_count = int(min(len(members) - started_count, max(remaining_steps / horizon, 1)))
            if not (requested_count > 0 and (env_count := reserved.count_available_envs(simulator, requested_count))):
                return
            length = int(min(horizon, remaining_steps / env_count))
            max_started = env_count * (length if simulator.is_lockstep else 1)
            if task_offset and (length < horizon or max_started > remaining_episodes):
                return
            task_members = members[(started_count + np.arange(env_count)) % len(members)]
            task = RolloutTask((*seed, task_count), task_members, length, int(min(max_started, remaining_episodes)))
            reserved.steps += env_count * length
            reserved.episodes += task.max_episodes
            started_count += env_count
            task_count += 1
            yield task

    while started_count < len(members) and budget.count_available_envs(simulator, 1):
        for buffer in runner(simulator, behavior, generate_tasks(replace(budget))):
            rollout = buffer.build_rollout()
            budget.episodes += buffer.episodes
            budget.steps += len(rollout.step)
            yield rollout, buffer.task.members
            is_comparing = (
                simulator.can_replay
                and budget.check_episodes < budget.get_replay_allowance()
                and compared_steps < consistency.MAX_COMPARED_STEPS
                and len(compared_recordings) < consistency.MAX_COMPARED_EPISODES
            )
            if buffer.seeds is None or buffer.instance_ids is None or (monitor.is_full and not is_comparing):
                continue
            recordings = consistency.split_recordings(rollout, buffer.seeds, buffer.instance_ids)
            for recording in () if monitor.is_full else recordings:
                monitor.add_recording(recording)
            if is_comparing:
                compared_recordings += recordings
                compared_steps += len(rollout.step)
    if compared_recordings:
        _replay_conflict(simulator, compared_recordings, budget, np.random.default_rng([*seed, task_count]))


def _replay_conflict(
    simulator: Simulator, recordings: list[consistency.Recording], budget: Budget, rng: np.random.Generator
) -> None:
    """Replay an episode that a deterministic env would not have produced, if there is one and the budget allows.

    The decision depends only on `recordings` and `budget`, so it is the same with any workers and after a resume.
    """
    if not (selection := consistency.select_replay(recordings, rng)):
        return
    strength, episode = selection
    # Random starts are common, so they may use only half of the allowance, and none of an explicit one.
    allowance_fraction = 1 if strength > consistency.START_CONFLICT else any(budget.limits) / 2
    env_count = simulator.count_envs(1)
    if budget.check_episodes >= allowance_fraction * budget.get_replay_allowance():
        return
    if not budget.can_afford_check(env_count, len(episode.actions)):
        return
    remaining = budget.max_episodes - budget.episodes, budget.max_steps - budget.steps
    soft_limits = (
        min(remaining[0], MAX_CHECK_BUDGET_FRACTION * budget.max_episodes - budget.check_episodes),
        min(remaining[1], MAX_CHECK_BUDGET_FRACTION * budget.max_steps - budget.check_steps),
    )
    check = simulator.run_check(ReplayCheck(episode, soft_limits, remaining).run)
    budget.charge_check(check.episode_count, check.step_count)
    if check.error_message:
        raise ValueError(check.error_message)


def _run_task(simulator: Simulator, behavior: BehaviorPolicy, buffer: RolloutBuffer) -> None:
    task = buffer.task
    rng = np.random.default_rng(task.seed)
    env_count, members = len(task.members), task.members.copy()
    with _ErrorLocation("at reset"):
        buffer.observation_blocks.append(simulator.reset(env_count, rng))
    buffer.episodes, buffer.seeds, buffer.instance_ids = env_count, simulator.seeds, simulator.instance_ids
    x = buffer.observation_blocks[0].copy()
    observation_index = np.arange(env_count)  # of each env's current observation in the buffer
    observation_count = env_count
    step = np.zeros(env_count, np.int32)
    is_first_episode = np.ones(env_count, bool)
    ended = np.ones(env_count, bool)
    ended[simulator.env_slice] = False
    all_envs = np.arange(env_count)
    resetting_mask = np.zeros(env_count, bool)  # envs that spend this step on their automatic reset

    def record_observations(env_index: Int[Array, "n"], observations: Num[Array, "n D"]) -> None:
        nonlocal observation_count
        buffer.observation_blocks.append(observations)
        x[env_index], observation_index[env_index] = (
            observations,
            np.arange(observation_count, observation_count + len(observations)),
        )
        observation_count += len(observations)

    for h in range(task.horizon):
        if not simulator.is_lockstep:
            action, keep_running, _ = _select_actions(behavior, x, h, members, all_envs, rng)
            ended |= ~keep_running
            active_envs = np.flatnonzero(~ended)
            action, keep_running = action[active_envs], keep_running[active_envs]
        else:
            if ended.any():
                if buffer.episodes + ended.sum() > task.max_episodes:
                    break
                buffer.episodes += int(ended.sum())
                reset_observations = simulator.reset_finished(ended)
                if reset_observations is None:
                    resetting_mask = ended.copy()
                else:
                    record_observations(np.flatnonzero(ended), reset_observations[ended])
                step[ended], is_first_episode[ended], ended[:] = 0, False, False
            active_envs = np.flatnonzero(~resetting_mask)
            action, keep_running, _ = _select_lockstep_actions(behavior, x, step, members, active_envs, rng)
        if not (keep_running & is_first_episode[active_envs]).any():
            break
        with _ErrorLocation(f"at step {h}"):
            result = simulator.step(active_envs, action)
        source_index = observation_index[active_envs]
        record_observations(active_envs, result.x)
        record = {
            "source_index": source_index,
            "action": action,
            "target_index": observation_index[active_envs],
            "step": step[active_envs],
        }
        record |= {"reward": result.reward, "terminated": result.terminated, "truncated": result.truncated}
        buffer.records.append(record | {"env_index": active_envs, "is_first_episode": is_first_episode[active_envs]})
        step[active_envs] += 1
        ended[active_envs] = result.terminated | result.truncated
        if resetting_mask.any():
            record_observations(np.flatnonzero(resetting_mask), simulator.get_observations()[resetting_mask])
            resetting_mask[:] = False
        if not (is_first_episode & ~ended).any():
            break


def _select_actions(
    policy: BehaviorPolicy,
    x: Num[Array, "envs D"],
    step: int,
    members: Int[Array, "envs"],
    env_index: Int[Array, "n"],
    rng: np.random.Generator,
) -> ActionChoice:
    """The choice for the envs at `env_index`. Updates `members` in place."""
    choice = policy.select_actions(x[env_index], step, members[env_index], rng)
    if choice.member is not None:
        members[env_index] = choice.member
    return choice


def _select_lockstep_actions(
    policy: BehaviorPolicy,
    x: Num[Array, "envs D"],
    steps: Int[Array, "envs"],
    members: Int[Array, "envs"],
    env_index: Int[Array, "n"],
    rng: np.random.Generator,
) -> ActionChoice:
    """The choice for envs that may be at different steps, with one call of the policy for each step."""
    active_steps = steps[env_index]
    if len(env_index) and (active_steps == active_steps[0]).all():
        return _select_actions(policy, x, int(active_steps[0]), members, env_index, rng)
    action, keep_running = np.zeros(len(env_index), int), np.zeros(len(env_index), bool)
    for step in np.unique(active_steps).tolist():
        rows = active_steps == step
        action[rows], keep_running[rows], _ = _select_actions(policy, x, step, members, env_index[rows], rng)
    return ActionChoice(action, keep_running)


class _ErrorLocation:
    """Prefixes the message of a ValueError with `location`. A class, since a generator is slower on each step."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if type(error) is ValueError and len(error.args) == 1:
            error.args = (f"{self._location}: {error.args[0]}",)

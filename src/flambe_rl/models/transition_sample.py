"""The bounded sample of real transitions that a model keeps, so that its plans can be checked against data.

A *cell* is a (state, action) pair, where the state is the largest entry of `Dynamics.states(x)`. The sample caps
the rows of each cell. That choice depends on (x, a) alone, so it biases no conditional mean.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple
from zlib import crc32

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import TransitionLog
from flambe_rl.models.base import TransitionModel
from flambe_rl.models.mdp import MIN_START_SUPPORT_SIZE, LowRankMDP
from flambe_rl.numerics.arrays import label_groups, normalize_rows, rank_within_groups
from flambe_rl.numerics.sparse import Matrix, SparseArray, argmax_rows
from flambe_rl.storage.schema import stored


@dataclass(frozen=True)
class SampleConfig:
    """The tuning constants of `sample_transitions`."""

    max_observation_bytes: int = 16 * 2**20  # about the size of the model itself on long, noisy problems
    max_row_count: int = 200_000  # 3 MB in a file
    # A backward pass visits a stationary model's sample at every step. These limits keep that to about a second.
    max_observation_visits: int = 2_000_000
    max_row_visits: int = 10_000_000
    min_cell_row_count: int = 2  # kept beyond all limits, for a variance; the model grows with its cells too
    support_em_iterations: int = 30  # each shrinks the count of an unsupported cell by a constant factor
    min_support_z_score: float = 3.0  # of a cell's count, over the noise of the count that decoding errors explain
    max_exact_state_probability: float = 0.9999  # above this mean certainty, states have no decoding errors
    max_late_reward_z_score: float = 4.0  # beyond it, rows past the horizon have another reward than earlier ones


SAMPLE_CONFIG = SampleConfig()

ExpectedRewardFunction = Callable[[int, Num[Array, "n D"], Float[Matrix, "n K d"]], Float[Array, "n K"]]


@stored(
    "SampleGroup",
    "source_index action target_index terminated reward_residual is_novel_target cell_counts support_counts",
)
@dataclass(frozen=True, eq=False)
class SampleGroup:
    """The sampled rows of one step, or of all steps of a stationary model, by shuffled episode."""

    source_index: Int[Array, "n"]
    action: Int[Array, "n"]
    target_index: Int[Array, "n"]
    terminated: Bool[Array, "n"]
    reward_residual: Float[Array, "n"]  # the recorded reward less the model's expected reward
    is_novel_target: Bool[Array, "n"]  # whether no other episode visits the state of x'
    cell_counts: Int[Array, "S K"]  # of all rows, sampled or not
    support_counts: Float[Array, "S K"]  # the same without decoding errors; 0 for an unsupported cell


@stored("TransitionSample", "observations groups reward_bounds start_count novel_start_fraction")
@dataclass(frozen=True, eq=False)
class TransitionSample:
    """Steps that share their dynamics hold the same group."""

    observations: Num[Array, "u D"]
    groups: list[SampleGroup]
    reward_bounds: Float[Array, "H 2 2"]  # by (step, terminated): (lowest, highest), or NaN without such a row
    start_count: int  # the episodes behind the model's start distribution
    novel_start_fraction: float  # of episodes that start in a state that no other episode visits


class _CellStatistics(NamedTuple):
    """What the states of all rows of a log show."""

    cell_rank: Int[Array, "n"]  # the number of earlier rows in the row's cell
    is_novel_source: Bool[Array, "n"]
    is_novel_target: Bool[Array, "n"]
    count_tables: list[tuple[Int[Array, "S K"], Float[Array, "S K"]]]  # `cell_counts` and `support_counts`, by group


def sample_transitions(
    log: TransitionLog, mdp: LowRankMDP, expected_reward: ExpectedRewardFunction, row_rewards: Float[Array, "n"]
) -> TransitionSample:
    """Select the rows of `log` that `mdp` keeps, with the residuals of `row_rewards`. The result is deterministic."""
    horizon, is_stationary = mdp.horizon, mdp.is_stationary
    # A log of a few long trajectories counts as one episode for each `horizon` steps.
    episode_id, step = label_groups(log.episode_id, log.step // horizon), np.minimum(log.step, horizon - 1)
    rows = np.flatnonzero(is_stationary | (log.step < horizon))
    # Episodes are shuffled whole, so that consecutive rows, which share an observation, tend to be kept together.
    episode_priority = np.random.default_rng(0).permutation(int(episode_id.max()) + 1)
    rows = rows[np.argsort(episode_priority[episode_id[rows]], kind="stable")]
    step_rows = np.split(
        rows[np.argsort(step[rows], kind="stable")], np.bincount(step[rows], minlength=horizon).cumsum()[:-1]
    )
    group_rows = [rows] if is_stationary else step_rows
    statistics = _count_cells(log, episode_id, mdp, group_rows)
    is_kept = _select_rows(log, rows, statistics.cell_rank, horizon if is_stationary else 1)
    reward_residual = _compute_reward_residuals(
        replace(log, reward=row_rewards), mdp, expected_reward, [each[is_kept[each]] for each in step_rows]
    )

    used, groups = np.unique(np.append(log.source_index[is_kept], log.target_index[is_kept])), []
    for members, tables in zip(group_rows, statistics.count_tables, strict=True):
        kept = members[is_kept[members]]
        source, target = (
            np.searchsorted(used, column[kept]).astype(np.int32) for column in (log.source_index, log.target_index)
        )
        columns = log.terminated[kept], reward_residual[kept], statistics.is_novel_target[kept]
        groups.append(SampleGroup(source, log.action[kept].astype(np.int16), target, *columns, *tables))
    bounds = np.array([compute_reward_bounds(log.reward[members], log.terminated[members]) for members in step_rows])
    if is_stationary:
        groups, bounds = groups * horizon, _pool_reward_bounds(bounds, mdp, expected_reward)
    is_novel_start = statistics.is_novel_source[log.step == 0]
    novel_start_fraction = float(is_novel_start.mean()) if len(is_novel_start) > 1 else 0.0
    start_count = max(len(log.starts), 1)
    if len(mdp.start.x) >= MIN_START_SUPPORT_SIZE and len(mdp.start.x) < len(np.unique(log.starts)):
        start_count = len(mdp.start.x)  # the start distribution is a subsample
    return TransitionSample(log.observations[used], groups, bounds, start_count, novel_start_fraction)


def _count_cells(
    log: TransitionLog, episode_id: Int[Array, "n"], mdp: LowRankMDP, group_rows: list[Int[Array, "k"]]
) -> _CellStatistics:
    """A state is novel if one episode alone visits it. Their share is the Good-Turing estimate of unseen states."""
    action_count, cell_rank, count_tables = log.codec.num_actions, np.zeros(len(log), int), []
    is_novel_source, is_novel_target, is_shared_cell = np.zeros((3, len(log)), bool)
    for index, rows in enumerate(group_rows):
        arrivals = group_rows[index - 1] if index or mdp.is_stationary else rows[:0]
        arrivals = arrivals[~log.terminated[arrivals]]
        observation_index = np.append(log.source_index[rows], log.target_index[arrivals])
        states = decode_states(mdp.steps[index], log.observations, observation_index)
        state, state_count = argmax_rows(states), states.shape[1]
        is_novel = (_count_episodes(state, episode_id[np.append(rows, arrivals)], state_count) == 1)[state]
        # A fit with the step as an input learns each step from the rows of the others too.
        pooled_counts = None if mdp.is_stationary else getattr(mdp.steps[index], "fitted_counts", None)
        if pooled_counts is not None:
            is_novel &= pooled_counts.sum(1)[state] <= 1
        is_novel_source[rows], is_novel_target[arrivals] = np.split(is_novel, [len(rows)])
        cell = state[: len(rows)].astype(np.int64) * action_count + log.action[rows]
        cell_counts = np.bincount(cell, minlength=state_count * action_count).reshape(state_count, -1).astype(np.int32)
        cell_rank[rows] = rank_within_groups(cell)
        is_shared_cell[rows] = _count_episodes(cell, episode_id[rows], cell_counts.size)[cell] > 1
        support_counts = _estimate_support(states[: len(rows)], log.action[rows], cell_counts)
        count_tables.append((cell_counts, support_counts if pooled_counts is None else pooled_counts))
    # From a cell that one episode alone has tried, a novel state may be the only outcome.
    return _CellStatistics(cell_rank, is_novel_source, is_novel_target & is_shared_cell, count_tables)


def _compute_reward_residuals(
    log: TransitionLog, mdp: LowRankMDP, expected_reward: ExpectedRewardFunction, step_rows: list[Int[Array, "k"]]
) -> Float[Array, "n"]:
    """Return the recorded reward less the expected one for `step_rows`, and 0 for other rows."""
    residual = np.zeros(len(log), np.float32)
    for step, rows in enumerate(step_rows):
        if len(rows):
            sources, position = np.unique(log.source_index[rows], return_inverse=True)
            x = log.observations[sources]
            expected = expected_reward(step, x, mdp.get_dynamics(step).features(x))
            residual[rows] = log.reward[rows] - expected[position, log.action[rows]]
    late_rows = step_rows[-1][log.step[step_rows[-1]] >= mdp.horizon]
    if abs(residual[late_rows].sum()) > SAMPLE_CONFIG.max_late_reward_z_score * np.linalg.norm(residual[late_rows]):
        residual[late_rows] = 0
    return residual


def compute_reward_bounds(reward: Float[Array, "n"], terminated: Bool[Array, "n"]) -> Float[Array, "2 2"]:
    """Return (lowest, highest) for the nonterminal rows and for the terminal rows; NaN where there are none."""
    parts = reward[~terminated], reward[terminated]
    return np.array([(part.min(), part.max()) if len(part) else (np.nan, np.nan) for part in parts])


def _pool_reward_bounds(
    bounds: Float[Array, "H 2 2"], mdp: LowRankMDP, expected_reward: ExpectedRewardFunction
) -> Float[Array, "H 2 2"]:
    """In a stationary model, a reward that was paid at one step is possible at all steps with the same reward model."""
    arrivals, phi = mdp.get_layer(mdp.horizon - 1)
    keys = np.array([crc32(expected_reward(step, arrivals.x, phi).tobytes()) for step in range(mdp.horizon)])
    pooled = bounds.copy()
    for key in np.unique(keys):
        steps = keys == key
        donors = bounds if np.isnan(bounds[steps]).all() else bounds[steps]
        pooled[steps] = np.stack([np.fmin.reduce(donors[..., 0]), np.fmax.reduce(donors[..., 1])], 1)
    return pooled


def decode_states(dynamics: TransitionModel, observations: Num[Array, "u D"], index: Int[Array, "n"]) -> Matrix:
    """Return `dynamics.states` of `observations[index]`, computed once for each distinct observation."""
    distinct, position = np.unique(index, return_inverse=True)
    return dynamics.states(observations[distinct if len(distinct) else [0]])[position]


def _count_episodes(label: Int[Array, "n"], episode_id: Int[Array, "n"], label_count: int) -> Int[Array, "labels"]:
    """Return the number of distinct episodes in which each label occurs."""
    return np.bincount(
        np.unique(episode_id.astype(np.int64) * label_count + label) % label_count, minlength=label_count
    )


def _estimate_support(
    states: Float[Matrix, "n S"], action: Int[Array, "n"], cell_counts: Int[Array, "S K"]
) -> Float[Array, "S K"]:
    """Return the number of rows that each cell really has.

    Where `states` are uncertain, an action that a log never takes in one state still gets rows there, from the
    neighbouring states in which it does. EM on P(a|x) = Σ_s states(x)_s P(a|s) attributes those to their own states.
    """
    if (
        isinstance(states, SparseArray)
        or not len(action)
        or states.min() < 0
        or states.max(1).mean() > SAMPLE_CONFIG.max_exact_state_probability
    ):
        return cell_counts.astype(np.float32)
    blocks = [states[action == index] for index in range(cell_counts.shape[1])]
    counts = soft_counts = np.stack([block.sum(0) for block in blocks], 1)
    for _ in range(SAMPLE_CONFIG.support_em_iterations):
        behavior = normalize_rows(counts + 1e-9)
        counts = np.stack(
            [p * (block.T @ (1 / (block @ p + 1e-30))) for block, p in zip(blocks, behavior.T, strict=True)], 1
        )
    noise = np.sqrt(np.maximum(soft_counts - counts, 0))
    return np.where(counts > np.maximum(SAMPLE_CONFIG.min_support_z_score * noise, 0.5), counts, 0).astype(np.float32)


def _select_rows(
    log: TransitionLog, rows: Int[Array, "k"], cell_rank: Int[Array, "n"], visit_count: int
) -> Bool[Array, "n"]:
    """Return the mask of the rows of lowest `cell_rank` that fit all limits, if each is visited `visit_count` times."""
    config = SAMPLE_CONFIG
    order = rows[np.argsort(cell_rank[rows], kind="stable")]
    first_use = (
        np.sort(np.unique(np.stack([log.source_index[order], log.target_index[order]], 1), return_index=True)[1]) // 2
    )
    max_observations = min(
        config.max_observation_bytes // log.observations[0].nbytes, config.max_observation_visits // visit_count
    )
    row_count = min(config.max_row_count, config.max_row_visits // visit_count, *first_use[max_observations:][:1])
    is_kept = np.zeros(len(cell_rank), bool)
    is_kept[order[: max(row_count, int((cell_rank[rows] < config.min_cell_row_count).sum()))]] = True
    return is_kept

"""What may predict a residual: the present (x, a, step) if the model misfits, or the past if x is not Markov."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.diagnostics.residuals import ResidualSample
from flambe_rl.diagnostics.witness import Dependence, measure_dependence, sum_window
from flambe_rl.numerics.arrays import label_groups, rank_within_groups

BLOCK_COLUMNS = 48  # features that are regressed at once: a few MiB for a full sample


@dataclass(frozen=True)
class PredictorConfig:
    """The sizes of the feature sets. The time of a test is linear in them."""

    region_count: int = 48  # Voronoi regions of x, which separate observations that the model's states may merge
    step_bin_count: int = 8  # quantiles of the step, for dynamics that change at some step
    recent_step_count: int = 8  # whose residuals are summed, which averages the noise out of an omitted velocity
    event_count: int = 32  # of each kind of label, those whose earlier occurrence splits the rows most evenly
    present_window_weight: float = 0.25  # a smooth model's harmless bias repeats along a trajectory, and so adds up


PREDICTOR_CONFIG = PredictorConfig()


def measure_predictability(sample: ResidualSample, rng: np.random.Generator) -> tuple[Dependence, Dependence]:
    """The dependence of the residuals on the present, and that of what remains on the episode's past."""
    config = PREDICTOR_CONFIG
    step, action = sample.rows.step, sample.rows.action.astype(int)
    pair = label_groups(sample.state, action)
    region = _label_regions(sample.coordinates, config.region_count, rng)
    region_pair = label_groups(region, action)
    residuals = sample.residuals * sample.is_testable[:, None]

    step_thresholds = np.unique(np.quantile(step, np.arange(config.step_bin_count) / config.step_bin_count))
    features = [sample.coordinates, step / max(step.std(), 1), step[:, None] > step_thresholds]
    partitions = [action, pair, region_pair, label_groups(step, pair), pair]
    present = measure_dependence(
        residuals,
        sample.episode,
        _split_into_blocks(features),
        partitions,
        has_intercept=True,
        window_weight=config.present_window_weight,
    )

    episode = sample.episode
    indicators = [label[:, None] == np.arange(label.max() + 1) for label in (action, region)]
    has_previous_row = np.append(False, (np.diff(episode) == 0) & (np.diff(step) == 1))
    features = [
        *(np.roll(values, 1, 0) * has_previous_row[:, None] for values in (residuals, *indicators)),
        sum_window(residuals, episode, -config.recent_step_count, 0),
        *(_average_earlier_rows(residuals, label_groups(episode, label)) for label in (episode, action, pair)),
        *(rank_within_groups(label_groups(episode, label)) > 0 for label in (sample.state, pair)),
        *(_mark_earlier_events(label, episode) for label in (sample.state, pair, region, region_pair)),
    ]
    features = _split_into_blocks(features)
    partitions = [np.zeros_like(action), action, pair, region_pair]
    past = measure_dependence(present.remainder, episode, features, partitions, has_intercept=False)
    return present, past


def _split_into_blocks(columns: list[Array]) -> list[Num[Array, "n J"]]:
    """Blocks of at most BLOCK_COLUMNS columns. Indicators stay boolean, which takes a quarter of the memory."""
    columns = [column.reshape(len(column), -1) for column in columns]
    numbers = np.hstack([column for column in columns if column.dtype != bool], dtype=np.float32)
    indicators = np.hstack([column for column in columns if column.dtype == bool])
    return [
        np.ascontiguousarray(matrix[:, start : start + BLOCK_COLUMNS])
        for matrix in (numbers, indicators)
        for start in range(0, matrix.shape[1], BLOCK_COLUMNS)
    ]


def _label_regions(points: Float[Array, "n k"], count: int, rng: np.random.Generator) -> Int[Array, "n"]:
    """The nearest of up to `count` k-means++ seeds. With fewer distinct points, each is a region of its own."""
    distances, labels, seed_index = np.full(len(points), np.inf), np.zeros(len(points), int), 0
    for label in range(count):
        offsets = points - points[seed_index]
        new_distances = np.einsum("nk,nk->n", offsets, offsets)
        labels[new_distances < distances] = label
        distances = np.minimum(distances, new_distances)
        if not distances.any():
            break
        seed_index = rng.choice(len(points), p=distances / distances.sum())
    return labels


def _average_earlier_rows(values: Float[Array, "n F"], group: Int[Array, "n"]) -> Float[Array, "n F"]:
    """The mean over the earlier rows of the same group, or 0. It estimates a parameter that is hidden and constant."""
    order = np.argsort(group, kind="stable")
    sums = np.empty_like(values)
    sums[order] = sum_window(values[order], group[order], -len(values), 0)
    return sums / np.maximum(rank_within_groups(group), 1)[:, None]


def _mark_earlier_events(label: Int[Array, "n"], episode: Int[Array, "n"]) -> Bool[Array, "n E"]:
    """For each of `event_count` labels, whether an earlier row of the episode had it."""
    row_count = len(label)
    first_rows = np.unique(label_groups(episode, label), return_index=True)[1]
    later_row_counts = np.searchsorted(episode, episode[first_rows], "right") - first_rows - 1
    fraction = np.bincount(label[first_rows], later_row_counts) / row_count
    events = np.argsort(np.abs(fraction - 0.5), kind="stable")[: PREDICTOR_CONFIG.event_count]
    index, column = np.nonzero(label[first_rows, None] == events)
    first_occurrence = np.full((episode[-1] + 1, len(events)), row_count, np.int32)
    first_occurrence[episode[first_rows[index]], column] = first_rows[index]
    return first_occurrence[episode] < np.arange(row_count)[:, None]

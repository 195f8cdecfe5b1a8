"""The residuals of Lemma 1, f(x') - ⟨φ(x, a), w_f⟩, on a bounded sample of episodes.

The test functions f read only what the model and its reward use. A *state function* is a random projection of the
model's own coordinates if it has any. Otherwise it is one of the observation, averaged over each of the model's states,
so that it ignores what they ignore.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import TransitionLog
from flambe_rl.models.base import Dynamics, TransitionModel
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.arrays import count_group_members, iterate_blocks, label_groups
from flambe_rl.numerics.sparse import Matrix, argmax_rows, multiply_matrix, to_dense, to_matrix
from flambe_rl.planning.adjustment import generalizes_across_states
from flambe_rl.planning.objectives import Reward

MAX_SAMPLE_ROWS = 20_000  # bounds the time of the tests
MAX_SAMPLE_ELEMENTS = 2**23  # in the sample's observations; bounds the time and memory where they are wide
MAX_DENSE_RANK = 128  # features of a higher rank are sparse, so their size does not grow with it
MAX_COORDINATES = 24  # wider observations are projected to this many
STATE_FUNCTION_COUNT = 3  # one random projection may confuse two states, but three rarely do
MODEL_SAMPLE_COUNT = 4  # next observations for each row, where a model has no finite support to sum over
# Counting makes the residuals of a (state, action) sum to zero, so fewer rows than this would predict each other.
MIN_PAIR_ROWS = 5
MIN_RELATIVE_SCALE = 1e-5  # a test function that varies less is constant but for float32 rounding

OUTCOME_NAMES = ("reward", "termination", "next step's reward", *["next state"] * STATE_FUNCTION_COUNT)
REWARD_COLUMN, NEXT_REWARD_COLUMN = 0, 2
STATE_COLUMNS = slice(-STATE_FUNCTION_COUNT, None)

TestFunctions = Callable[[Num[Array, "n D"], Bool[Array, "n"]], Float[Array, "n F"]]  # of (x', terminated)


@dataclass(frozen=True, eq=False)
class ResidualSample:
    """Transitions in the order of episode and step."""

    rows: TransitionLog
    episode: Int[Array, "n"]  # consecutive labels
    coordinates: Float[Array, "n k"]  # of x, standardized
    state: Int[Array, "n"]  # the model's likeliest state; steps with different models have different labels
    residuals: Float[Array, "n F"]  # for each of `OUTCOME_NAMES`, in standard deviations of that outcome
    is_testable: Bool[Array, "n"]  # false where the model was fitted to little more than the row itself


def label_steps(mdp: LowRankMDP) -> Int[Array, "H"]:
    """For each step, the first step that has the same model."""
    first_steps: dict[int, int] = {}
    return np.array([first_steps.setdefault(id(model), step) for step, model in enumerate(mdp.steps)])


def group_rows_by_model(mdp: LowRankMDP, step: Int[Array, "n"]) -> dict[int, Int[Array, "rows"]]:
    """The row indices of each model that has rows, sorted by `step`, under the first step of that model."""
    label = label_steps(mdp).take(step, mode="clip")
    order = np.lexsort((step, label))
    labels, offsets = np.unique(label[order], return_index=True)
    return dict(zip(labels.tolist(), np.split(order, offsets[1:]), strict=True))


def is_smooth(model: TransitionModel, log: TransitionLog) -> bool:
    """Whether `model` generalizes across its states, so that the row count of one state says little."""
    return isinstance(model, Dynamics) and generalizes_across_states(model, log.observations)


def limit_row_count(log: TransitionLog, row_count: int, element_count: int) -> int:
    """`row_count`, or less if that many distinct observations would have more than `element_count` elements."""
    if log.observations.size <= element_count:
        return row_count
    return int(np.clip(element_count // log.observations.shape[1], 1, row_count))


def _sample_episodes(log: TransitionLog, rng: np.random.Generator) -> TransitionLog:
    """Random episodes, in the order of episode and step. The last one may be cut off."""
    row_count = limit_row_count(log, MAX_SAMPLE_ROWS, MAX_SAMPLE_ELEMENTS)
    priority = rng.permutation(int(log.episode_id.max()) + 1)[log.episode_id]
    rows = np.flatnonzero(priority <= np.searchsorted(np.bincount(priority).cumsum(), row_count))
    return log[rows[np.lexsort((log.step[rows], priority[rows]))][:row_count]]


def compute_residuals(log: TransitionLog, mdp: LowRankMDP, reward: Reward, rng: np.random.Generator) -> ResidualSample:
    """The residuals of `mdp` and `reward` on a random sample of the episodes in `log`."""
    rows = _sample_episodes(log, rng)
    action_count = log.codec.num_actions
    coordinates = _compute_coordinates(rows, rng)
    projections = coordinates @ rng.standard_normal((coordinates.shape[1], STATE_FUNCTION_COUNT))
    groups = group_rows_by_model(mdp, rows.step)
    step_labels = label_steps(mdp)
    state = np.zeros(len(rows), int)
    functions: dict[int, TestFunctions] = {}
    for step, group in groups.items():
        states = map_distinct(mdp.steps[step].states, rows.observations, rows.source_index[group])
        state[group] = argmax_rows(states)
        functions[step] = _build_test_functions(mdp.steps[step], step, reward, action_count, states, projections[group])

    outcomes, predictions = np.zeros((2, len(rows), len(OUTCOME_NAMES)))
    outcomes[:, REWARD_COLUMN] = rows.reward
    for step, group in groups.items():
        model = mdp.steps[step]
        next_step = step if mdp.is_stationary else step + 1
        evaluate = functions.get(step_labels[next_step] if next_step < mdp.horizon else -1, _evaluate_termination)
        predict = _build_predictor(model, evaluate, rng)
        for block in iterate_blocks(len(group), action_count * min(model.rank, MAX_DENSE_RANK)):
            index = group[block]
            batch = rows[index]
            keys, inverse = np.unique(2 * batch.target_index.astype(int) + batch.terminated, return_inverse=True)
            outcomes[index, 1:] = evaluate(rows.observations[keys // 2], keys % 2 == 1)[inverse]
            phi = map_distinct(
                partial(_compute_all_features, model, action_count), rows.observations, batch.source_index
            )
            predictions[index, 1:] = predict(batch, phi)
            predictions[index, REWARD_COLUMN] = _predict_rewards(reward, batch, phi, mdp.horizon)

    episode = np.append(0, np.diff(rows.episode_id) != 0).cumsum()
    row_labels = step_labels.take(rows.step, mode="clip")
    state = label_groups(row_labels, state)
    residuals = _standardize_residuals(outcomes, predictions)
    is_counted = ~np.isin(row_labels, [step for step in groups if is_smooth(mdp.steps[step], log)])
    is_testable = ~is_counted | (count_group_members(state, rows.action) >= MIN_PAIR_ROWS)
    return ResidualSample(rows, episode, coordinates, state, residuals, is_testable)


def map_distinct(function: Callable[[Array], Matrix], table: Array, index: Int[Array, "n"]) -> Matrix:
    """`function(table[index])` for a function of single rows, computed once for each distinct index."""
    distinct_index, inverse = np.unique(index, return_inverse=True)
    return function(table[distinct_index])[inverse]


def _compute_coordinates(rows: TransitionLog, rng: np.random.Generator) -> Float[Array, "n k"]:
    def standardize(x: Num[Array, "u D"]) -> Float[Array, "u k"]:
        centered = np.subtract(x, x[0], dtype=np.float64)
        centered -= centered.mean(0)
        scale = np.sqrt(np.einsum("nd,nd->d", centered, centered) / len(x))
        centered /= np.where(scale > 0, scale, 1)
        if x.shape[1] <= MAX_COORDINATES:
            return centered
        return centered @ rng.standard_normal((x.shape[1], MAX_COORDINATES)) / np.sqrt(x.shape[1])

    return to_dense(map_distinct(standardize, rows.observations, rows.source_index)).astype(np.float32)


def _compute_all_features(model: TransitionModel, action_count: int, x: Num[Array, "n D"]) -> Float[Matrix, "n K d"]:
    if isinstance(model, Dynamics):
        return model.features(x)
    return np.stack([to_dense(model.compute_features(x, np.full(len(x), a))) for a in range(action_count)], 1)


def _evaluate_termination(x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n F"]:
    """The test functions of a step whose next step has no data."""
    return np.pad(terminated[:, None].astype(float), ((0, 0), (0, 1 + STATE_FUNCTION_COUNT)))


def _build_test_functions(
    model: TransitionModel,
    step: int,
    reward: Reward,
    action_count: int,
    states: Float[Matrix, "n S"],
    projections: Float[Array, "n P"],
) -> TestFunctions:
    """The functions of an outcome that leads to `step`, from the `states` and `projections` of that step's rows."""
    weights = abs(to_matrix(states))
    state_means = weights.T @ (projections - projections.mean(0)) / (weights.sum(0)[:, None] + 1e-3)

    def evaluate(x_next: Num[Array, "m D"], terminated: Bool[Array, "m"]) -> Float[Array, "m F"]:
        next_reward = np.zeros(len(x_next))
        if not model.has_exact_states:  # the reward may read what the states omit
            next_reward = reward(step, x_next, _compute_all_features(model, action_count, x_next)).max(1)
        embedding = model.embed_observations(x_next) if isinstance(model, Dynamics) else None
        if embedding is None:
            values = multiply_matrix(model.states(x_next), state_means) * ~terminated[:, None]
        else:  # a jump to 0 at termination would hide the motion before it
            values = embedding @ np.random.default_rng(0).standard_normal((embedding.shape[1], STATE_FUNCTION_COUNT))
        return np.column_stack([terminated, next_reward * ~terminated, values])

    return evaluate


def _build_predictor(
    model: TransitionModel, evaluate: TestFunctions, rng: np.random.Generator
) -> Callable[[TransitionLog, Float[Matrix, "n K d"]], Float[Array, "n F"]]:
    """The model's expectation of each test function, as a function of rows and their features."""
    if isinstance(model, Dynamics):
        w = multiply_matrix(model.outcomes.mu, evaluate(model.outcomes.x, model.outcomes.terminated))
        return lambda batch, phi: multiply_matrix(phi[np.arange(len(batch)), batch.action], w)

    def average_samples(batch: TransitionLog, phi: Float[Matrix, "n K d"]) -> Float[Array, "n F"]:
        x = batch.observations[batch.source_index]
        return np.mean([evaluate(*model.sample(x, batch.action, rng)) for _ in range(MODEL_SAMPLE_COUNT)], 0)

    return average_samples


def _predict_rewards(
    reward: Reward, batch: TransitionLog, phi: Float[Matrix, "n K d"], horizon: int
) -> Float[Array, "n"]:
    """The expected reward of each row. Beyond the horizon there is no prediction, and a row keeps its own reward."""
    predictions = batch.reward.astype(np.float64)
    for step in np.unique(batch.step[batch.step < horizon]).tolist():
        index = np.flatnonzero(batch.step == step)
        rewards = reward(step, batch.observations[batch.source_index[index]], phi[index])
        predictions[index] = rewards[np.arange(len(index)), batch.action[index]]
    return predictions


def _standardize_residuals(outcomes: Float[Array, "n F"], predictions: Float[Array, "n F"]) -> Float[Array, "n F"]:
    """Divide by the standard deviation of the outcome, or of the residual if that is larger. Constants give zeros."""
    residuals = np.nan_to_num(outcomes - predictions, posinf=0, neginf=0)
    scale = outcomes.std(0)
    magnitude = np.ones(len(scale))  # the coordinates are standardized
    magnitude[[REWARD_COLUMN, NEXT_REWARD_COLUMN]] = np.abs(outcomes[:, REWARD_COLUMN]).max()
    is_constant = ~(scale > MIN_RELATIVE_SCALE * magnitude)
    scale[NEXT_REWARD_COLUMN] = max(scale[NEXT_REWARD_COLUMN], scale[REWARD_COLUMN])  # both in units of the reward
    return (residuals / np.where(is_constant, np.inf, np.maximum(scale, residuals.std(0)))).astype(np.float32)

"""The comparison of function classes, stationary and by step, on held-out episodes."""

from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import build_batch

import flambe_rl as fl
from flambe_rl.data.splits import FOLD_COUNT, assign_folds
from flambe_rl.learning.selection import FittedModel, ScoredFit
from flambe_rl.learning.sufficiency import has_missed_structure
from flambe_rl.models.base import Context
from flambe_rl.models.scoring import compute_contrastive_scores

STATE_COUNT, HORIZON = 4, 8
pytestmark = pytest.mark.filterwarnings("ignore:the reward is 0")


def advance_ring(state, action, step, rng):
    return (state + action * (rng.random(len(state)) < 0.85)) % STATE_COUNT


def observe_with_noise(state, step, rng):
    return np.eye(STATE_COUNT)[state] + 0.08 * rng.standard_normal((len(state), STATE_COUNT))


def simulate_log(advance=advance_ring, observe=observe_with_noise, episode_count=300, seed=0):
    """Uniform actions from uniform start states."""
    rng, rows = np.random.default_rng(seed), []
    state = rng.integers(STATE_COUNT, size=episode_count)
    obs = observe(state, 0, rng)
    for step in range(HORIZON):
        action = rng.integers(2, size=episode_count)
        state = advance(state, action, step, rng)
        next_obs = observe(state, step + 1, rng)
        rows.append((obs, action, next_obs, np.full(episode_count, step)))
        obs = next_obs
    columns = dict(
        zip(("obs", "action", "next_obs", "step"), map(np.concatenate, zip(*rows, strict=True)), strict=True)
    )
    row_count = len(columns["step"])
    return fl.Transitions(
        **columns,
        reward=np.zeros(row_count),
        terminated=np.zeros(row_count, bool),
        observation_space=spaces.Box(-np.inf, np.inf, obs.shape[1:], np.float64),
        action_space=spaces.Discrete(2),
    )


class ExpensiveGaussian(fl.Gaussian):
    """Counts its fits."""

    is_expensive = True

    def __init__(self):
        self.fit_count = 0

    def fit(self, data, context):
        self.fit_count += 1
        return super().fit(data, context)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_stationary_log_gets_one_gaussian_model(seed):
    summary = fl.fit(simulate_log(seed=seed)).summary
    assert (summary.stationary, set(summary.classes)) == (True, {"gaussian"})


@pytest.mark.parametrize(
    "advance",
    [
        lambda state, action, step, rng: advance_ring(state, action ^ (step == 5), step, rng),
        lambda state, action, step, rng: advance_ring(state, action ^ (step >= 4), step, rng),
        lambda state, action, step, rng: advance_ring(state, action, step, rng) * (step != 3),
    ],
    ids=["one step", "change point", "forced reset"],
)
def test_step_dependent_dynamics_get_a_table_for_each_step(advance):
    model = fl.fit(simulate_log(advance), classes=fl.Gaussian())
    assert not model.summary.stationary
    state, action = np.zeros(1000, int), np.ones(1000, int)
    for step in range(HORIZON):
        predicted = model.sample(np.eye(STATE_COUNT)[state], action, step)[0].argmax(1)
        assert predicted.mean() == pytest.approx(
            advance(state, action, step, np.random.default_rng(0)).mean(), abs=0.25
        )


def test_structure_that_no_shared_fit_finds_is_fitted_by_step():
    """The states' means are drawn again at each step, so that the pooled observations form no clusters."""
    means = np.random.default_rng(0).standard_normal((HORIZON + 1, STATE_COUNT, 2))

    def observe(state, step, rng):
        return means[step, state] + 0.1 * rng.standard_normal((len(state), 2))

    assert not fl.fit(simulate_log(observe=observe), classes=fl.Gaussian(), rank=STATE_COUNT).summary.stationary


def test_expensive_class_is_skipped_if_it_could_only_track_persistent_noise():
    offsets = 0.08 * np.random.default_rng(1).standard_normal((300, STATE_COUNT))
    log = simulate_log(observe=lambda state, step, rng: observe_with_noise(state, step, rng) + offsets)
    expensive_class = ExpensiveGaussian()
    assert fl.fit(log, classes=[fl.Gaussian(), expensive_class]).summary.stationary
    assert expensive_class.fit_count == 0


@pytest.mark.parametrize(("action_effect", "expected"), [(0, False), (0.05, True)])
def test_controlled_coordinate_that_the_states_ignore_is_missed_structure(action_effect, expected):
    rng = np.random.default_rng(0)
    state, action, position = rng.integers(STATE_COUNT, size=2000), rng.integers(2, size=2000), rng.normal(0, 0.1, 2000)
    x = np.column_stack([observe_with_noise(state, 0, rng), position])
    next_position = position + action_effect * (action - 0.5) + rng.normal(0, 0.01, 2000)
    x_next = np.column_stack([observe_with_noise(advance_ring(state, action, 0, rng), 1, rng), next_position])
    blind_batch = build_batch(x * [1, 1, 1, 1, 0], action, x_next * [1, 1, 1, 1, 0], 2)
    model = fl.Gaussian().fit(blind_batch, Context(rng))
    assert has_missed_structure(model, build_batch(x, action, x_next, 2)) == expected


@pytest.mark.parametrize("episode_count", [1, 3, 100])
def test_folds_are_whole_episodes_or_blocks_of_long_ones(episode_count):
    rows = np.arange(3000)
    episode_id, step = np.divmod(rows, len(rows) // episode_count)
    batch = build_batch(rows[:, None], 0 * rows, rows[:, None], 1)
    folds = assign_folds(replace(batch, episode_id=episode_id, step=np.minimum(step, 500)))
    np.testing.assert_allclose(np.bincount(folds) / len(rows), 1 / FOLD_COUNT, atol=0.03)
    assert np.ptp(folds.reshape(-1, 30 if episode_count == 100 else 10), axis=1).max() == 0


def test_score_gives_nothing_for_predicting_the_clock():
    step = np.arange(200) % 10
    clock = np.eye(10)[step]
    np.testing.assert_allclose(compute_contrastive_scores(clock, clock, np.zeros(200), step), 0, atol=1e-6)


class ResettingChain(gym.Env):
    """Action 1 advances, and the others return to the start. Uniform actions reach the end once in 3^11 tries."""

    observation_space, action_space, horizon = spaces.Discrete(12), spaces.Discrete(3), 14

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position = min(self.position + 1, 11) if action == 1 else 0
        return self.position, 0.0, False, False, {}


@dataclass(frozen=True)
class UserDynamics(fl.Dynamics):
    table: np.ndarray
    outcomes: fl.Outcomes

    def features(self, x):
        return self.table[x.argmax(1)]

    def emissions(self, x_next, terminated):
        return x_next.astype(float)


@dataclass(frozen=True)
class UserSampler(fl.Sampler):
    table: np.ndarray

    def features(self, x):
        return self.table[x.argmax(1)]

    def sample(self, x, action, rng):
        return np.eye(12, dtype=x.dtype)[self.table[x.argmax(1), action].argmax(1)], np.zeros(len(x), bool)


@dataclass(frozen=True)
class UserClass(fl.FunctionClass):
    returns_sampler: bool

    def fit(self, data, context):
        table = np.zeros((12, 3, 12))
        table[data.x.argmax(1), data.action, data.x_next.argmax(1)] = 1
        table[~table.any(2), 0] = 1
        outcomes = fl.Outcomes(np.eye(12, dtype=np.uint8), np.zeros(12, bool), np.eye(12))
        return UserSampler(table) if self.returns_sampler else UserDynamics(table, outcomes)


@pytest.mark.parametrize("returns_sampler", [False, True])
def test_stationary_user_class_wins_and_explores_by_its_latents(returns_sampler):
    model = fl.explore(ResettingChain, steps=12_000, classes=UserClass(returns_sampler))
    assert model.summary.stationary
    assert np.max(model.transitions.next_obs) == 11


@pytest.mark.parametrize("planner", [fl.Elliptical(beta=0.3), fl.Elliptical(samples=10)])
@pytest.mark.parametrize("schedule", [None, fl.LevelByLevel(5)])
def test_planner_arguments_that_the_schedule_ignores_are_refused(planner, schedule):
    with pytest.raises(ValueError, match=r"beta and samples.*schedule=Paper"):
        fl.explore(ResettingChain, episodes=5, planner=planner, schedule=schedule)


@pytest.mark.parametrize(("unknown_fraction", "expected"), [(0.3, False), (0.7, True)])
def test_accurate_table_loses_by_unknown_pairs_only_if_they_are_the_majority(unknown_fraction, expected):
    x = np.arange(100)[:, None]
    batch, is_known = build_batch(x, 0 * x[:, 0], x + 100, 1), x[:, 0] >= 100 * unknown_fraction
    fit = FittedModel.fit_class(fl.Tabular(), batch[is_known], Context(np.random.default_rng(0)))
    assert ScoredFit(fit, np.full(100, 2.8)).beats_leader(ScoredFit(fit, 3.0 * is_known), batch) == expected

"""`Gaussian` on the data of many steps: one encoder for x and x', and a table without decoding errors."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from applied_problems import Clinical
from generated_observations import INDEPENDENT_KINDS, PERSISTENT_KINDS
from generated_problems import generate_problem

import flambe_rl as fl
from flambe_rl.data.store import TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context
from flambe_rl.models.survey import Survey

HORIZON, STATE_COUNT = 20, 6
MEANS = np.column_stack(np.divmod(np.arange(STATE_COUNT), 3)).astype(float)


def fit_gaussian(batch):
    return fl.Gaussian().fit(batch, Context(np.random.default_rng(0)))


def convert_to_batch(transitions, horizon):
    store = TransitionStore.from_log(transitions.log, horizon)
    return store.get_batch(np.arange(len(store)))


def simulate_cycle(observe, episode_count=200):
    """Return a batch in which action a adds a + 1 to the state, and the states of shape (episode, step).

    `observe(states, rng)` returns the observations of shape (episode, step, coordinate).
    """
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(episode_count, HORIZON))
    states = np.column_stack([rng.integers(STATE_COUNT, size=episode_count), actions + 1]).cumsum(1) % STATE_COUNT
    observations = observe(states, rng).astype(np.float32).reshape(states.size, -1)
    episode, step = np.indices(actions.shape).reshape(2, -1)
    source = episode * (HORIZON + 1) + step
    return Batch(observations, source, actions.ravel(), source + 1, step < 0, step, source, 2, episode), states


def add_noise(states, rng, scale=0.1):
    return MEANS[states] + scale * rng.standard_normal((*states.shape, 2))


def compute_decoding_error(model, x, states):
    overlap = model.states(x).T @ np.eye(states.max() + 1)[states]
    return 1 - overlap.max(1).sum() / len(x)


@pytest.mark.parametrize("stationarity", ["stationary", "per_step"])
@pytest.mark.parametrize(("seed", "observation"), list(enumerate(INDEPENDENT_KINDS + PERSISTENT_KINDS)))
def test_recovers_the_states_of_generated_problems(seed, observation, stationarity):
    problem = generate_problem(seed, observation=observation, stationarity=stationarity, stochasticity="sparse")
    log, batch = problem.simulate_log(6000), convert_to_batch(problem.generate_log(6000), problem.horizon)
    model = fit_gaussian(batch)
    bayes_error = 1 - problem.emission.compute_confusion_matrix().diagonal()[log.state].mean()
    assert compute_decoding_error(model, batch.x, log.state) < 2 * bayes_error + 0.005
    assert model.states(batch.x).shape[1] <= problem.traits.state_count + 1


DISTRACTORS = {
    "30 bits": lambda shape, rng: rng.integers(2, size=(*shape, 30)),
    "rare bits": lambda shape, rng: rng.random((*shape, 5)) < 0.02,
    "bits of the episode": lambda shape, rng: rng.integers(2, size=(shape[0], 1, 6)).repeat(shape[1], 1),
    "large uniform noise": lambda shape, rng: 50 * rng.random((*shape, 20)),
}


@pytest.mark.parametrize("name", DISTRACTORS)
def test_distractors_yield_no_states(name):
    batch, states = simulate_cycle(lambda s, rng: np.dstack([add_noise(s, rng), DISTRACTORS[name](s.shape, rng)]))
    model = fit_gaussian(batch)
    assert model.states(batch.x).shape[1] == STATE_COUNT
    assert compute_decoding_error(model, batch.observations, states.ravel()) < 0.001


def test_clusters_that_the_dynamics_ignore_are_components_of_one_state():
    batch, _ = simulate_cycle(lambda s, rng: np.dstack([add_noise(s, rng), rng.integers(2, size=s.shape)]))
    assert fit_gaussian(batch).state_assignment.shape == (2 * STATE_COUNT, STATE_COUNT)


def test_finds_a_state_with_three_observations():
    batch, _ = simulate_cycle(add_noise, episode_count=800)
    rare_rows = batch.target_index[[5000, 9000, 13_000]]
    batch.observations[rare_rows] = [[3.0, 1.1], [3.1, 1.0], [2.9, 0.9]]
    labels = fit_gaussian(batch).states(batch.observations).argmax(1)
    assert np.flatnonzero(labels == labels[rare_rows[0]]).tolist() == rare_rows.tolist()


def test_decoding_errors_do_not_become_transitions():
    batch, _ = simulate_cycle(partial(add_noise, scale=0.22))  # the nearest mean is wrong for 3% of the observations
    model = fit_gaussian(batch)
    assert model.table.max(2).min() > 0.99
    assert (model.outcomes.mu @ model.states(model.outcomes.x)).max(1).min() > 0.999


def test_an_action_that_the_log_never_takes_in_a_state_is_untried():
    problem = Clinical(full_support=False)
    model = fit_gaussian(convert_to_batch(problem.generate_log(2000, 0), problem.horizon))
    assert model.untried(problem.vital_means) == pytest.approx(1.0 * (problem.behavior_policy == 0), abs=0.01)


def test_most_actions_that_one_step_of_a_log_never_takes_in_a_state_are_untried():
    problem = Clinical(full_support=False)
    batch = convert_to_batch(problem.generate_log(3000, 0), problem.horizon)
    untried = fit_gaussian(batch[batch.step == 3]).untried(problem.vital_means)
    assert untried[problem.behavior_policy > 0].max() < 0.01
    assert untried[problem.behavior_policy == 0].mean() > 0.79  # soft counts alone give 0.2


def test_an_observation_far_from_the_data_is_untried():
    batch, _ = simulate_cycle(add_noise)
    model = fit_gaussian(batch)
    assert model.untried(batch.x).max() < 0.01
    assert (model.untried(np.array([[0.0, 4.0], [-2.0, 0.0]])) == 1).all()


def test_refit_table_keeps_the_states_and_takes_the_dynamics_of_its_rows():
    problem = generate_problem(0, observation="gaussian_low", stationarity="per_step", stochasticity="deterministic")
    log, batch = problem.simulate_log(6000), convert_to_batch(problem.generate_log(6000), problem.horizon)
    model, means = fit_gaussian(batch), problem.emission.means @ problem.emission.mixing
    for step in range(problem.horizon):
        rows = batch.step == step
        step_model = model.refit_table(batch[rows])
        features = step_model.compute_features(means[log.state[rows]], batch.action[rows])
        emissions = step_model.emissions(means[log.next_state[rows]], batch.terminated[rows])
        assert (features.argmax(1) == emissions.argmax(1)).mean() > 0.95


def test_the_model_is_saved_and_samples_like_the_problem(tmp_path):
    problem = Clinical()
    fl.fit(problem.generate_log(1500, 0), classes=fl.Gaussian(), stationary=True).save(tmp_path / "model")
    obs = np.repeat(problem.vital_means[2:3], 4000, 0).astype(np.float32)
    next_obs, _ = fl.load(tmp_path / "model").sample(obs, np.ones(4000, int), 0, seed=0)
    rng = np.random.default_rng(0)
    next_states = problem.sample_transitions(rng, np.full(4000, 2), np.ones(4000, int))[0]
    expected = problem.sample_observations(rng, next_states)
    assert next_obs.mean(0) == pytest.approx(expected.mean(0), abs=0.1)
    assert np.cov(next_obs.T) == pytest.approx(np.cov(expected.T), abs=0.1)


def test_does_not_compete_on_a_discrete_observation():
    log = fl.explore(fl.envs.random_simplex, episodes=200, classes=fl.Tabular(), stationary=False).transitions
    survey = Survey.from_batch(convert_to_batch(log, 4), log.log.codec, None)
    assert not fl.Gaussian().is_applicable(replace(survey, is_stationary=True))


def test_exploration_samples_every_first_action_of_a_single_start_state():
    template = fl.envs.random_simplex(states=10, horizon=2, seed=1)
    make_env = partial(fl.envs.FiniteMDP, template.phi, template.mu, np.eye(len(template.start))[0])
    transitions = fl.explore(make_env, episodes=1000, classes=fl.Tabular(), stationary=False, seed=1).transitions
    assert np.bincount(transitions.action[transitions.step == 0]).min() > 200


@pytest.mark.parametrize(("observation", "expected"), [("distractor_bits", True), ("one_hot", False)])
def test_competes_on_recurring_observations_only_if_they_have_distractors(observation, expected):
    problem = generate_problem(0, observation=observation, stochasticity="sparse")
    log = problem.generate_log(2000)
    survey = Survey.from_batch(convert_to_batch(log, problem.horizon), log.log.codec, None)
    assert fl.Gaussian().is_applicable(replace(survey, repeat_fraction=1.0, is_stationary=True)) == expected

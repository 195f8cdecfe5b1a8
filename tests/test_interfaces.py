"""The replaceable parts: a model without a finite support, a solver, and the action space."""

import ast
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from chain_envs import Chain

import flambe_rl as fl
from flambe_rl.data.actions import select_best_actions
from flambe_rl.models.base import TransitionModel
from flambe_rl.planning import backup, solver

SOURCE_DIRECTORY = Path(fl.__file__).parent


@dataclass(frozen=True)
class SamplingOnlyModel(TransitionModel):
    """A deterministic table that has neither `outcomes` nor features for all actions."""

    next_state: np.ndarray
    rank = 6

    def compute_features(self, x, action):
        return np.eye(6)[self.next_state[x.argmax(1), action]]

    def sample(self, x, action, rng):
        x_next = self.compute_features(x, action).astype(x.dtype)
        return x_next, x_next[:, -1] == 1

    def score_transitions(self, batch):
        return np.log(0.01 + (self.compute_features(batch.x, batch.action) * batch.x_next).sum(1))

    def states(self, x):
        return x.astype(np.float32)


class SamplingOnlyClass(fl.FunctionClass):
    def fit(self, data, context):
        next_state = np.zeros((6, 3), int)
        next_state[data.x.argmax(1), data.action] = data.x_next.argmax(1)
        return SamplingOnlyModel(next_state)


@dataclass(frozen=True)
class TableQFunction:
    q_values: np.ndarray
    horizon: int
    initial_value: float

    def compute_q_values(self, step, x):
        return self.q_values[step, x.argmax(1)]


class SamplingSolver:
    def supports_model(self, model):
        return isinstance(model, SamplingOnlyModel)

    def solve_mdp(self, mdp, objective, action_space):
        states, q_values = np.eye(6, dtype=np.uint8), np.zeros((mdp.horizon + 1, 6, 3))
        for step in reversed(range(mdp.horizon)):
            q_values[step] = objective.reward(step, states, None)
            for action in range(3):
                x_next, terminated = mdp.steps[step].sample(states, np.full(6, action), None)
                q_values[step, :, action] += ~terminated * q_values[step + 1, x_next.argmax(1)].max(1)
        return solver.SolverResult(TableQFunction(q_values, mdp.horizon, q_values[0, 0].max()), (0, 1))


@pytest.fixture(scope="module")
def chain_model():
    return fl.explore(Chain, steps=2000)


def test_model_without_outcomes_is_fitted_and_planned_by_its_solver(chain_model, monkeypatch):
    model = fl.fit(chain_model.transitions, classes=SamplingOnlyClass(), stationary=True)
    with pytest.raises(TypeError, match=r"no solver supports.*SamplingOnlyModel"):
        model.plan()
    monkeypatch.setattr(solver, "SOLVERS", (*solver.SOLVERS, SamplingSolver()))
    evaluation = fl.evaluate(model.plan(), Chain, episodes=3)
    assert (evaluation.predicted_return, evaluation.mean_return) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize("max_stored_bytes", [backup.MAX_STORED_BYTES, 0])
@pytest.mark.parametrize("reward", [None, lambda obs, action, next_obs, step: next_obs == 3])
def test_policy_round_trips_through_pickle(reward, max_stored_bytes, chain_model, monkeypatch):
    monkeypatch.setattr(backup, "MAX_STORED_BYTES", max_stored_bytes)
    policy = chain_model.plan(reward)
    restored_policy = pickle.loads(pickle.dumps(policy))
    assert restored_policy.value == policy.value
    for step in range(policy.horizon):
        np.testing.assert_array_equal(restored_policy.batch(np.arange(5), step), policy.batch(np.arange(5), step))


def test_masked_argmax_selects_the_best_allowed_action():
    actions, values = select_best_actions(np.array([[3.0, 1, 2], [-1, -3, -2]]), np.array([[0, 1, 1], [0, 1, 0]], bool))
    assert (actions.tolist(), values.tolist()) == ([2, 1], [2, -3])


def test_generic_code_does_not_enumerate_actions():
    """Function classes, coverage by action, the baselines and the figures are for discrete actions by their nature."""
    allowed_prefixes = ("data/", "models/", "learning/", "baselines/", "report/", "analysis/", "schedules/adaptive.py")
    allowed_prefixes += ("rewards/",)  # a reward model has weights for each action
    allowed_prefixes += ("diagnostics/",)  # they count and regress for each action
    allowed_files = ("fit.py", "wrappers.py", "planning/lsvi.py", "planning/rewards.py")
    allowed_files += ("simulation/env_simulators.py", "simulation/replay.py")
    paths = {
        path.relative_to(SOURCE_DIRECTORY).as_posix()
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if any(getattr(node, "attr", None) == "num_actions" for node in ast.walk(ast.parse(path.read_bytes())))
    }
    assert {path for path in paths if not path.startswith(allowed_prefixes)} == set(allowed_files)

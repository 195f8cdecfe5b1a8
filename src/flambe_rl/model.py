"""The learned model, in the env's own format."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.data.table import TransitionLog
from flambe_rl.data.transitions import Transitions
from flambe_rl.diagnostics.findings import MODEL_MISFIT, NON_MARKOV, Diagnostic, diagnose_model
from flambe_rl.learning.learner import Learner
from flambe_rl.models.base import Dynamics, TransitionModel
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.models.transition_sample import TransitionSample, sample_transitions
from flambe_rl.networks.equinox_module import EquinoxModule, partition_module
from flambe_rl.numerics.sparse import to_dense
from flambe_rl.planning.adjustment import generalizes_across_states
from flambe_rl.planning.objectives import ReturnObjective
from flambe_rl.planning.policy import Policy
from flambe_rl.planning.rewards import ExpectedReward, RewardFunction
from flambe_rl.planning.sample_rows import SampleIndex
from flambe_rl.planning.solver import find_solver
from flambe_rl.rewards.expectation import RecordedReward, create_recorded_reward
from flambe_rl.rewards.terms import AdditiveReward
from flambe_rl.rewards.version_1 import StepRewardModel
from flambe_rl.storage.container import load_tree, save_tree
from flambe_rl.storage.schema import is_record_type, stored
from flambe_rl.summary import Progress, Summary, get_next_round
from flambe_rl.validation import validate_integer


@stored("Model", "codec mdp rewards summary fixed_rank transitions transition_sample stored_diagnostics=diagnostics")
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """T_h(x'|x, a) = ⟨φ_h(x, a), μ_h(x')⟩ for each step h, and the env's reward."""

    codec: Codec
    mdp: LowRankMDP
    rewards: AdditiveReward | list[StepRewardModel]  # the list only in files of format version 1
    summary: Summary
    fixed_rank: int | None
    transitions: Transitions | None  # what it was fitted to; None if it was saved without them
    transition_sample: TransitionSample | None = None  # a bounded part of them, for `plan`; None in older files
    stored_diagnostics: tuple[Diagnostic, ...] | None = None  # None in a file of format version 1

    @classmethod
    def from_learner(cls, learner: Learner, episodes: int, steps: int, stopped: str, history: list[Progress]) -> Model:
        """Run the learner's final fit, then fit the rewards, which exploration never reads."""
        from flambe_rl.rewards.fitting import fit_reward  # only here: loading a model does not need SciPy

        learner.update_model(get_next_round(history), refit_all=True, is_final=True)
        store, mdp = learner.store, LowRankMDP(learner.mdp.start, learner.mdp.steps)
        ranks = [dynamics.rank for dynamics in mdp.steps]
        summary = Summary(
            episodes,
            steps,
            learner.groups.count_fitted_rows(),
            stopped,
            learner.seed,
            learner.is_stationary and learner.mdp.is_stationary,
            learner.class_names,
            ranks,
            history,
        )
        model = cls(
            store.codec, mdp, fit_reward(store, mdp), summary, learner.rank, Transitions.from_log(store.to_log())
        )
        return replace(model._with_sample(), stored_diagnostics=model.diagnostics)

    def _select_fitted_rows(self, log: TransitionLog) -> TransitionLog:
        """`log` without its rows beyond the horizon, unless those were fitted too."""
        is_all_fitted = self.mdp.is_stationary and self.summary.transitions >= len(log)
        return log if is_all_fitted or log.step.max() < self.horizon else log[log.step < self.horizon]

    def _with_sample(self) -> Model:
        """This model with a `transition_sample`, if it has one or the transitions to take it from."""
        if (
            self.transition_sample
            or not self.transitions
            or not all(isinstance(each, Dynamics) for each in self.mdp.steps)
        ):
            return self
        from flambe_rl.rewards.denoising import remove_decoding_errors  # only here: loading does not need SciPy

        log = self._select_fitted_rows(self.transitions.log)
        row_rewards = (
            log.reward if isinstance(self.rewards, list) else remove_decoding_errors(self.rewards, log, self.mdp)
        )
        sample = sample_transitions(log, self.mdp, create_recorded_reward(self.rewards, self.mdp), row_rewards)
        return replace(self, transition_sample=sample)

    @cached_property
    def _sample_index(self) -> SampleIndex | None:
        sample = self._with_sample().transition_sample
        return SampleIndex(sample, self.mdp) if sample else None

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The reasons to distrust the model that its own data show, each with a `code` and a `message`.

        It is empty for a sound model, and for one that was stored with neither diagnostics nor transitions.
        """
        if self.stored_diagnostics is not None or self.transitions is None:
            return self.stored_diagnostics or ()
        reward = create_recorded_reward(self.rewards, self.mdp)
        log = self._select_fitted_rows(self.transitions.log)
        with threadpool_limits(1, "blas"):
            return diagnose_model(log, self.mdp, reward, is_log=not self.summary.steps)

    @property
    def is_refuted(self) -> bool:
        """Whether the data contradict the model, so that its predictions bound no return."""
        return any(diagnostic.code in (NON_MARKOV, MODEL_MISFIT) for diagnostic in self.diagnostics)

    @property
    def horizon(self) -> int:
        return self.mdp.horizon

    @cached_property
    def rank(self) -> int:
        """The width of `features`: the rank that was requested, else the largest of any step."""
        return max(self.fixed_rank or 1, *(dynamics.rank for dynamics in self.mdp.steps))

    def plan(self, reward: RewardFunction | None = None) -> Policy:
        """The best policy in the model, for `reward(obs, action, next_obs, step)` or else the env's own reward.

        The function gets batches in the env's format and `step` as an int, and returns one number a row.
        The policy keeps a snapshot of the function, so later changes to the variables that it reads have no effect.
        """
        if reward is not None and not callable(reward):
            raise TypeError(f"reward must be a function of (obs, action, next_obs, step), not {type(reward).__name__}")
        reward_model = (
            create_recorded_reward(self.rewards, self.mdp)
            if reward is None
            else ExpectedReward(reward, self.codec, self.mdp)
        )
        evaluate_rows = reward_model.evaluate_rows if isinstance(reward_model, ExpectedReward) else None
        min_returns = reward_model.compute_min_returns() if isinstance(reward_model, RecordedReward) else None
        objective = ReturnObjective(reward_model, self._sample_index, evaluate_rows, self.is_refuted, min_returns)
        q_function, (min_reward, max_reward), estimate_value = find_solver(self.mdp).solve_mdp(
            self.mdp, objective, self.codec.action_space
        )
        if isinstance(reward_model, ExpectedReward):
            reward_model.freeze()
        if np.isclose(min_reward, max_reward, rtol=1e-6, atol=0) and (reward is not None or max_reward == 0):
            warnings.warn(
                f"the reward is {max_reward:g} everywhere in the model's data; any other value lies outside them",
                stacklevel=2,
            )
        return Policy(self.codec, q_function, estimate_value)

    def features(self, obs: Any, action: Any, step: int) -> Float[Array, "n rank"]:
        """φ for a batch of observations and actions, padded with zeros at steps of lower rank.

        A model that counts observations has no prediction for a pair that is not in its data, and gives zeros.

        `obs` and `action` are in Gymnasium's batched format. Raises ValueError if their lengths differ, a value is
        outside its space, or `step` is not below `horizon`.
        """
        dynamics, x, action_index = self._encode_inputs(obs, action, step)
        phi = np.zeros((len(x), self.rank), np.float32)
        phi[:, : dynamics.rank] = to_dense(dynamics.compute_features(x, action_index))
        phi[_find_unseen_pairs(dynamics, x, action_index)] = 0
        return phi

    def sample(self, obs: Any, action: Any, step: int, seed: int | None = None) -> tuple[Any, Bool[Array, "n"]]:
        """The SAMP oracle: a batch of (next_obs, terminated). Calls without a seed are independent.

        The arguments and errors are those of `features`. A pair whose features are zero has no outcome: its row
        returns `obs` itself, as terminated.
        """
        dynamics, x, action_index = self._encode_inputs(obs, action, step)
        x_next, terminated = dynamics.sample(x, action_index, np.random.default_rng(seed))
        if (is_unseen := _find_unseen_pairs(dynamics, x, action_index)).any():
            x_next, terminated = np.where(is_unseen[:, None], x, x_next), terminated | is_unseen
        return self.codec.decode(x_next, clip=True), terminated

    def _encode_inputs(
        self, obs: Any, action: Any, step: int
    ) -> tuple[TransitionModel, Num[Array, "n D"], Int[Array, "n"]]:
        x, action_index = self.codec.encode(obs), self.codec.encode_actions(action)
        if len(x) != len(action_index):
            raise ValueError(f"there are {len(x)} observations but {len(action_index)} actions")
        return self.mdp.steps[validate_integer("step", step, 0, self.horizon - 1)], x, action_index

    def save(self, path: str | PathLike[str], transitions: bool = False) -> None:
        """Write one safetensors file with all that planning and acting need, which includes a sample of the data.

        With `transitions` it holds all the data, so that `explore` can continue from it.
        """
        model = self._with_sample()
        save_tree(model if transitions else replace(model, transitions=None), Path(path).expanduser())

    def __repr__(self) -> str:
        classes = "+".join(dict.fromkeys(self.summary.classes))
        return f"Model(horizon={self.horizon}, rank={self.rank}, classes={classes}, steps={self.summary.steps})"


def _find_unseen_pairs(model: TransitionModel, x: Num[Array, "n D"], action: Int[Array, "n"]) -> Bool[Array, "n"]:
    """The rows for which `model` has no data, and no neighbors to generalize from."""
    if not model.has_exact_states or (isinstance(model, Dynamics) and generalizes_across_states(model, x)):
        return np.zeros(len(x), bool)
    return model.compute_uncertainty(x, action) >= 1


def _iterate_members(like: Any) -> Iterator[Any]:
    """`like` and everything in it, down to dataclasses of arrays."""
    yield like
    if isinstance(like, dict):
        yield from _iterate_members(list(like.values()))
    elif isinstance(like, list | tuple):
        for item in dict(zip(map(id, like), like, strict=True)).values():
            yield from _iterate_members(item)
    elif is_dataclass(like) and not isinstance(like, type):
        yield from _iterate_members([getattr(like, field.name) for field in fields(like)])


def find_record_types(like: Any) -> list[type]:
    return list(
        filter(
            is_record_type, (member if isinstance(member, type) else type(member) for member in _iterate_members(like))
        )
    )


def bind_encoders(steps: Sequence[TransitionModel], like: Any) -> None:
    """Give the user's own encoders in loaded dynamics their structure, from the modules in `like`."""
    user_modules = [
        member for member in _iterate_members(steps) if isinstance(member, EquinoxModule) and not member.is_built_in
    ]
    if user_modules:
        candidates = [
            member
            for member in _iterate_members(like)
            if is_dataclass(member) and callable(member) and not isinstance(member, type)
        ]
        modules = [
            (member.leaves, member.structure) if isinstance(member, EquinoxModule) else partition_module(member)
            for member in candidates
        ]
        for module in user_modules:
            module.bind_structure(modules)


def load(path: str | PathLike[str], like: Any = None) -> Model:
    """Read a saved model.

    `like` supplies the structure of your own parts: a dataclass, an Equinox encoder, a list of such, or any
    object that contains them, such as the function class or another model.

    Raises ValueError if `path` holds no valid model, or `like` lacks a part that it needs.
    """
    model = load_tree(Path(path).expanduser(), find_record_types(like))
    if not isinstance(model, Model):
        raise ValueError(f"{path} holds {type(model).__name__}, not a model")
    try:
        bind_encoders(model.mdp.steps, like)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return model

"""What HOMER and PCID share: learn the states of one level, learn to reach each, and continue from there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.baselines.base import Learned, Trial
from flambe_rl.data.actions import ActionSpace
from flambe_rl.data.layouts import CategoricalLayout
from flambe_rl.data.spaces import Codec
from flambe_rl.data.store import DEFAULT_MEMORY_BYTES, TransitionStore
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Context, Dynamics, Outcomes, UnvisitedDynamics
from flambe_rl.models.lookup import StateLookup
from flambe_rl.models.mdp import LowRankMDP, estimate_start_distribution
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import encode_one_hot
from flambe_rl.numerics.sparse import Matrix, SparseArray, to_dense
from flambe_rl.planning.backup import Solution
from flambe_rl.planning.behavior import MixtureBehavior
from flambe_rl.planning.objectives import ReturnObjective
from flambe_rl.planning.planner import solve_reachability
from flambe_rl.planning.solver import ExactSolver
from flambe_rl.rewards.expectation import RecordedReward
from flambe_rl.rewards.fitting import fit_reward
from flambe_rl.simulation.rollout import ActionChoice, BehaviorPolicy


@dataclass(frozen=True)
class LevelConfig:
    """The tuning constants of `explore_by_level`."""

    min_action_episodes: int = 10  # at a level, so that a small budget explores the first levels rather than none
    min_reach_probability: float = 1e-3  # a state that no policy reaches with it gets no roll-ins


LEVEL_CONFIG = LevelConfig()
HARD_LOGIT_SCALE = 1e3  # the factor on logits that turns a softmax into an argmax
MAX_ONE_HOT_SIZE = 1024  # a `Discrete` space up to this size is shown to the encoders as one-hot vectors

Abstraction = Callable[[Batch, Context], Dynamics]  # one level's data -> its states, and the table between them


def is_index_space(codec: Codec) -> bool:
    return (
        codec.is_discrete
        and isinstance(codec.observation, CategoricalLayout)
        and int(codec.observation.sizes) <= MAX_ONE_HOT_SIZE
    )


@dataclass(frozen=True, eq=False)
class OneHotDynamics(Dynamics):
    """A level whose observations are bare indices. Their binary digits would mean nothing to a linear encoder."""

    inner: Dynamics  # on one-hot vectors
    outcomes: Outcomes
    lookup: StateLookup
    size: int

    @classmethod
    def fit(cls, fit_abstraction: Abstraction, batch: Batch, context: Context, codec: Codec) -> OneHotDynamics:
        states = codec.enumerate_states()
        lookup = StateLookup(states)
        previous_dynamics = context.previous_step
        batch = replace(batch, observations=encode_one_hot(lookup(batch.observations), len(states)))
        inner = fit_abstraction(
            batch,
            replace(
                context,
                previous_step=previous_dynamics.inner if isinstance(previous_dynamics, OneHotDynamics) else None,
            ),
        )
        return cls(inner, replace(inner.outcomes, x=states[inner.outcomes.x.argmax(1)]), lookup, len(states))

    def _encode_one_hot(self, x: Num[Array, "n D"]) -> Float[Array, "n size"]:
        return encode_one_hot(self.lookup(x), self.size)

    def features(self, x: Num[Array, "n D"]) -> Float[Matrix, "n K d"]:
        return self.inner.features(self._encode_one_hot(x))

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Matrix, "n d"]:
        return self.inner.emissions(self._encode_one_hot(x_next), terminated)

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        return self.inner.untried(self._encode_one_hot(x))

    def states(self, x: Num[Array, "n D"]) -> SparseArray:
        """Each observation, since the reward may differ within an abstract state."""
        return SparseArray.from_labels(self.lookup(x), self.size)


def explore_by_level(trial: Trial, fit_abstraction: Abstraction) -> Learned:
    """At each level: roll in with a reaching policy of the level before, act uniformly, and abstract.

    The levels share the budget evenly. If all episodes end before the horizon, what is left goes into another sweep.
    """
    codec, horizon = trial.simulator.codec, trial.horizon
    store = TransitionStore(codec, horizon)
    max_rows = DEFAULT_MEMORY_BYTES // (2 * codec.observation.width * codec.dtype.itemsize)
    h, depth, mdp = 0, horizon, None
    while h < horizon and len(store) < max_rows and not trial.is_budget_spent:
        previous_row_count, episodes = (
            len(store),
            _allocate_episodes(trial, range(h, max(depth, h + 1)), max_rows - len(store)),
        )
        behavior, targets = _plan_cover(mdp, h, codec.action_space)
        members = trial.rng.permutation(np.resize(targets, episodes if len(targets) else 0))
        for rollout, _ in trial.collect_rollouts(behavior, members):
            store.add_rollout(rollout, h, rollout.step == h)
        if mdp is None:
            unvisited = UnvisitedDynamics.from_observations(store.observations, codec.num_actions)
            mdp = LowRankMDP(estimate_start_distribution(store.starts), [unvisited] * horizon)
        if len(store) == previous_row_count:
            h, depth = 0, min(2 * h, horizon)
            continue
        context = Context(trial.rng, previous_step=mdp.steps[h - 1] if h else None, codec=codec)
        batch = store.get_batch(store.find_rows(range(h, h + 1)))
        level = (
            OneHotDynamics.fit(fit_abstraction, batch, context, codec)
            if is_index_space(codec)
            else fit_abstraction(batch, context)
        )
        mdp, h = mdp.with_steps(mdp.start, [*mdp.steps[:h], level, *mdp.steps[h + 1 :]]), h + 1
    assert mdp
    return plan_recorded_reward(trial, store, mdp)


def _allocate_episodes(trial: Trial, levels: range, max_rows: int) -> int:
    """The episodes for the first of the remaining `levels`, at most `max_rows`."""
    budget = trial.budget
    episodes = min(budget.max_episodes - budget.episodes, max_rows) / len(levels)
    episodes_by_steps = (budget.max_steps - budget.steps) / (sum(levels) + len(levels))
    return min(
        int(
            max(min(episodes, episodes_by_steps), LEVEL_CONFIG.min_action_episodes * trial.simulator.codec.num_actions)
        ),
        max_rows,
    )


@dataclass(frozen=True, eq=False)
class _ReachingBehavior:
    """Member z follows column z of `policies`, takes a uniform action at step `level`, and stops."""

    action_space: ActionSpace
    policies: Solution
    level: int

    def select_actions(
        self, x: Num[Array, "n D"], step: int, member: Int[Array, "n"], rng: np.random.Generator
    ) -> ActionChoice:
        if step < self.level:
            return ActionChoice(self.policies.select_actions(step, x, member), np.ones(len(x), bool))
        uniform_actions = self.action_space.sample_actions(len(x), rng, stratified=False)
        return ActionChoice(uniform_actions, np.full(len(x), step == self.level))


def _plan_cover(mdp: LowRankMDP | None, h: int, action_space: ActionSpace) -> tuple[BehaviorPolicy, Int[Array, "k"]]:
    """Member z reaches state z of level h, and acts uniformly there. Also returns the members that can arrive."""
    if mdp is None or not h:
        return MixtureBehavior(action_space, last_step=0), np.zeros(1, int)
    previous_dynamics = mdp.get_dynamics(h - 1)
    policies = solve_reachability(mdp, h - 1, to_dense, previous_dynamics.rank)

    behavior = _ReachingBehavior(action_space, policies, h)
    return behavior, np.flatnonzero(
        previous_dynamics.outcomes.nonterminal_mask & (policies.value > LEVEL_CONFIG.min_reach_probability)
    )


def harden_encoder(encoder: Encoder) -> Encoder:
    """With all its weight on the likeliest component."""
    names = ("weight", "bias", "output_weight")
    return replace(encoder, **{name: HARD_LOGIT_SCALE * getattr(encoder, name) for name in names})


def plan_recorded_reward(trial: Trial, store: TransitionStore, mdp: LowRankMDP) -> Learned:
    """Plan for the env's reward, on all the next observations that the model keeps."""
    mdp = LowRankMDP(mdp.start, mdp.steps)
    return Learned(
        trial,
        ExactSolver()
        .solve_mdp(mdp, ReturnObjective(RecordedReward(fit_reward(store, mdp), mdp)), store.codec.action_space)
        .q_function,
    )

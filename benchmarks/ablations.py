"""Each departure from the paper, switched off in turn by patching the library, on tasks where it should matter."""

import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import locks
import numpy as np
import third_party_envs
from common import Table, filter_names, list_seeds, map_in_new_processes
from tasks import Trial, make_lock_trial, make_stock_trial, measure_opening_rate

import flambe_rl as fl
from flambe_rl.data.actions import DiscreteActionSpace
from flambe_rl.learning.selection import FittedModel
from flambe_rl.learning.step_groups import StepGroups
from flambe_rl.models import clustering, latent
from flambe_rl.models.regression import RegressedDynamics, build_design_matrix
from flambe_rl.numerics.sparse import to_dense
from flambe_rl.planning.objectives import ReturnObjective
from flambe_rl.planning.solver import ExactSolver
from flambe_rl.schedules import adaptive


def make_variant_trial(name, episodes, seed):
    env = locks.make_disguised_lock(name, 6, seed)
    return Trial({"env": env, "episodes": episodes}, lambda model: measure_opening_rate(model.plan(), env, seed, 300))


class TerminationSwitchEnv(gym.Env):
    """One of two actions ends the episode, and each other step pays 1/20. From step 12 on, the two are swapped."""

    observation_space, action_space, horizon = gym.spaces.Discrete(1), gym.spaces.Discrete(2), 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        terminated, self.step_count = action == (self.step_count >= 12), self.step_count + 1
        return 0, (not terminated) / self.horizon, bool(terminated), False, {}


class StepDependentChainEnv(gym.Env):
    """At each of 30 steps one of two actions advances, and which one depends on the step. Position 30 pays 1."""

    observation_space, action_space, horizon = gym.spaces.Discrete(31), gym.spaces.Discrete(2), 30
    correct_actions = np.random.default_rng(0).integers(2, size=30)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = self.position = 0
        return 0, {}

    def step(self, action):
        self.position, self.step_count = (
            self.position + int(action == self.correct_actions[self.step_count]),
            self.step_count + 1,
        )
        return self.position, float(self.position == self.horizon), False, False, {}


# The budgets are tight, so that a loss in efficiency shows in the result.
TRIALS = {
    "lock, H=3": partial(make_lock_trial, "", 3, 500),
    "lock, H=6": partial(make_lock_trial, "", 6, 650),
    "lock, H=12": partial(make_lock_trial, "", 12, 1400),
    "lock, H=25": partial(make_lock_trial, "", 25, 2800),
    "lock, H=40": partial(make_lock_trial, "", 40, 8000),
    "distractor lock, H=8": partial(make_lock_trial, "Distractor", 8, 3000),
    "tanh lock with distractors, H=6": partial(make_variant_trial, "tanh network, 4 distractors", 3000),
    "lock with 5 live states, H=6": partial(make_variant_trial, "5 live states, 6 actions", 1000),
    "distractor lock, H=20": partial(make_lock_trial, "Distractor", 20, 12_000),
    "Taxi": partial(make_stock_trial, "Taxi-v4", evaluation_episodes=200, steps=30_000),
    "FrozenLake8x8": partial(make_stock_trial, "FrozenLake8x8-v1", evaluation_episodes=300, steps=20_000),
    "CliffWalking": partial(make_stock_trial, "CliffWalking-v1", evaluation_episodes=1, horizon=50, steps=600),
    "DeepSea 15": lambda seed: make_stock_trial(partial(third_party_envs.DeepSea, 15, seed), seed, 1, episodes=300),
    "ladder": partial(make_stock_trial, StepDependentChainEnv, evaluation_episodes=1, episodes=600),
    "fuse": partial(make_stock_trial, TerminationSwitchEnv, evaluation_episodes=1, episodes=300),
}
SEED_COUNTS = {
    "lock, H=6": 40,
    "lock with 5 live states, H=6": 16,
    "lock, H=25": 20,
    "lock, H=40": 3,
    "distractor lock, H=20": 6,
}  # 8 for the other tasks
SHORT_LOCK, WIDE_LOCK = "lock, H=6", "lock with 5 live states, H=6"
MEDIUM_LOCK, DISTRACTOR_LOCK = "lock, H=12", "distractor lock, H=8"


def wrap_attribute(owner, name, wrapper):
    """A patcher that replaces the function `owner.name` by `wrapper(original, ...)`."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def keep_one_transition(plan_round, self, round_index, learner, *args):
    """Each episode keeps only the transition at its target step; in the first round, the steps take turns."""
    plan = plan_round(self, round_index, learner, *args)
    if isinstance(plan, str):
        return plan
    steps = np.arange(learner.store.horizon)
    return plan._replace(kept_step=steps, members=plan.members if round_index else np.resize(steps, len(plan.members)))


def build_count_only_need(self, statistics):
    return lambda code: np.tile(1 / (1 + statistics.counts.sum(0, dtype=np.float32)), (code.shape[0], 1))


def restrict_need_to_code(code_index):
    def compute_need(original, self, step, x):
        if self._is_stationary or not self._needs[step]:
            return original(self, step, x)
        code, need = self._needs[step][code_index]
        return need(code(x)).mean(1)

    return wrap_attribute(adaptive._ProbingBehavior, "_compute_need", compute_need)


def sample_independent_actions(sample_actions, self, row_count, rng, *, stratified):
    return sample_actions(self, row_count, rng, stratified=False)


def select_without_stopping(select_actions, self, x, *args):
    return select_actions(self, x, *args)._replace(keep_running=np.ones(len(x), bool))


def fit_without_previous_step(fit_class, function_class, batch, context):
    return fit_class(function_class, batch, replace(context, previous_step=None))


def fit_with_sampled_outcomes(fit_class, function_class, batch, context):
    """μ from calls of SAMP, with the fit's own states, so that only the backups change."""
    fit = fit_class(function_class, batch, context)
    if isinstance(fit.dynamics, fl.Dynamics) and context.is_final:
        outcomes = RegressedDynamics.from_sampler(fit.dynamics, batch, context.rng).outcomes
        object.__setattr__(fit.dynamics, "outcomes", outcomes)
    return fit


def plan_linear_reward(model):
    """Plans for the env's reward as estimated by ridge regression on φ."""
    log, thetas = model.transitions.log, []
    for step, dynamics in enumerate(model.mdp.steps):
        rows = np.ones(len(log.step), bool) if model.summary.stationary else log.step == step
        phi = build_design_matrix(dynamics, log.observations[log.source_index[rows]], log.action[rows])
        thetas.append(np.linalg.solve(phi.T @ phi + 1e-3 * np.eye(phi.shape[1]), phi.T @ log.reward[rows]))
    objective = ReturnObjective(lambda step, x, phi: to_dense(phi) @ thetas[step])
    return fl.Policy(model.codec, ExactSolver().solve_mdp(model.mdp, objective, model.codec.action_space).q_function)


def solve_without_pessimism(solve_mdp, self, mdp, objective, action_space):
    return solve_mdp(self, mdp, replace(objective, pessimism_weight=0), action_space)


def skip_merging(counts, rank):
    return np.eye(counts.shape[0], dtype=np.float32), np.eye(counts.shape[2], dtype=np.float32)


def override_schedule(build_schedule):
    return lambda episodes, env_args, **_: {"schedule": build_schedule(episodes, env_args["horizon"])}


# name: (tasks, patches, a function from `explore`'s arguments to further ones)
ABLATIONS = {
    "one transition an episode": (
        [MEDIUM_LOCK, DISTRACTOR_LOCK],
        [wrap_attribute(fl.Adaptive, "plan_round", keep_one_transition)],
        None,
    ),
    "the paper's schedule": ([MEDIUM_LOCK], [], override_schedule(lambda n, h: fl.Paper(n // h**2, h))),
    "one fixed batch for each step": (
        [MEDIUM_LOCK, DISTRACTOR_LOCK],
        [],
        override_schedule(lambda n, h: fl.LevelByLevel(n // h)),
    ),
    "needs that ignore the covariance": (
        [MEDIUM_LOCK, "Taxi"],
        [patch.object(fl.Elliptical, "need", build_count_only_need)],
        None,
    ),
    "coverage in φ's own states only": ([MEDIUM_LOCK, DISTRACTOR_LOCK], [restrict_need_to_code(-1)], None),
    "coverage in arriving latents only": ([WIDE_LOCK, "ladder"], [restrict_need_to_code(0)], None),
    "independent, not stratified, actions": (
        [SHORT_LOCK, "lock, H=25"],
        [wrap_attribute(DiscreteActionSpace, "sample_actions", sample_independent_actions)],
        None,
    ),
    "episodes run to their end": (
        ["lock, H=40"],
        [wrap_attribute(adaptive._ProbingBehavior, "select_actions", select_without_stopping)],
        None,
    ),
    "every round refits everything": (["lock, H=40"], [patch.object(fl.Adaptive, "refits_all_steps", True)], None),
    "no start from the step before": (
        [DISTRACTOR_LOCK],
        [wrap_attribute(FittedModel, "fit_class", fit_without_previous_step)],
        None,
    ),
    "one class, the MLP": (["lock, H=3"], [], lambda **_: {"classes": fl.Neural(hidden=32)}),
    "no clustering by predictions": (
        [DISTRACTOR_LOCK, "tanh lock with distractors, H=6"],
        [patch.object(clustering._CandidateClusterings, "add_predictive_view", lambda *_: None)],
        None,
    ),
    "no balanced sample": (
        ["distractor lock, H=20"],
        [patch.object(StepGroups, "rank_rows", lambda self, index, batch: np.arange(len(batch)))],
        None,
    ),
    "no merging of latents": (
        [MEDIUM_LOCK, WIDE_LOCK],
        [patch.object(latent, "merge_by_evidence", skip_merging)],
        None,
    ),
    "backups through SAMP": (
        [MEDIUM_LOCK],
        [wrap_attribute(FittedModel, "fit_class", fit_with_sampled_outcomes)],
        None,
    ),
    "no shared model": (["Taxi", "FrozenLake8x8"], [], lambda **_: {"stationary": False}),
    "no episodes that avoid termination": (
        ["fuse"],
        [patch.object(adaptive, "plan_survival_policy", lambda _: None)],
        None,
    ),
    "a reward linear in φ": (["DeepSea 15"], [patch.object(fl.Model, "plan", plan_linear_reward)], None),
    "no distrust of untried actions": (
        ["CliffWalking", "Taxi"],
        [wrap_attribute(ExactSolver, "solve_mdp", solve_without_pessimism)],
        None,
    ),
}


def measure_ablation(name, task, seeds):
    """The mean score, env steps and CPU seconds over the seeds, and the score's standard error."""
    _, patches, get_extra_arguments = ABLATIONS.get(name, ([], [], None))
    results = []
    warnings.simplefilter("ignore")  # that a reward was never found, which the score shows
    with ExitStack() as stack:
        for patcher in patches:
            stack.enter_context(patcher)
        for seed in seeds:
            trial, start = TRIALS[task](seed), time.process_time()
            model = fl.explore(
                **trial.arguments, **(get_extra_arguments(**trial.arguments) if get_extra_arguments else {}), seed=seed
            )
            seconds = time.process_time() - start
            results.append((trial.score(model), model.summary.steps, seconds))
    return *np.mean(results, 0), np.std(results, 0)[0] / max(len(results) - 1, 1) ** 0.5


def main(options):
    table, baseline_results = Table("without the departure", "task", "result", "env steps", "CPU s"), {}
    for name in filter_names(options, ABLATIONS):
        for task in ABLATIONS[name][0]:
            names = [name] if task in baseline_results else [name, None]
            ablated, *unablated = map_in_new_processes(
                options,
                partial(measure_ablation, task=task, numbers=list_seeds(options, SEED_COUNTS.get(task, 8))),
                names,
            )
            baseline = baseline_results.setdefault(task, unablated and unablated[0])
            results = (f"{score:.3g} ± {error:.2g}" for score, _, _, error in (baseline, ablated))
            table.print_row(
                name,
                task,
                " → ".join(results),
                f"{baseline[1]:,.0f} → {ablated[1]:,.0f}",
                f"{baseline[2]:.1f} → {ablated[2]:.1f}",
            )

"""Stable-Baselines3's PPO and DQN compared with FLAMBE, on the same envs and budgets. They train on the reward."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from common import Table, filter_names, list_seeds, map_in_new_processes
from tasks import TASKS

import flambe_rl as fl

# From hyperparams/ in RL Baselines3 Zoo (github.com/DLR-RM/rl-baselines3-zoo). Other tasks get the library's defaults.
_DQN_PARAMETER_NAMES = (
    "learning_rate buffer_size learning_starts gamma target_update_interval train_freq gradient_steps"
)
_DQN_PARAMETER_NAMES += " exploration_fraction exploration_final_eps"
_DQN_NETWORK_SETTINGS = {"batch_size": 128, "policy_kwargs": {"net_arch": [256, 256]}}
ZOO_SETTINGS = {
    ("DQN", "MountainCar-v0"): dict(
        zip(_DQN_PARAMETER_NAMES.split(), (4e-3, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07), strict=True)
    ),
    ("DQN", "Acrobot-v1"): dict(
        zip(_DQN_PARAMETER_NAMES.split(), (6.3e-4, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1), strict=True)
    ),
    ("PPO", "MountainCar-v0"): {"n_steps": 16, "gae_lambda": 0.98, "n_epochs": 4},
    ("PPO", "Acrobot-v1"): {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
}
ZOO_ENV_COUNT = 16  # for PPO, with normalised observations and rewards
ZOO_STEPS = 120_000  # for DQN on MountainCar
TASK_NAMES = ("lock, H=6", "Taxi-v4", "FrozenLake8x8-v1", "MountainCar-v0", "Acrobot-v1")
EVALUATION_COUNT = 24  # evaluations during training, to find when a learner first meets the target


class GreedyAgentPolicy:
    """A trained agent, as a model and its policy."""

    value = float("nan")

    def __init__(self, agent, horizon):
        self.agent, self.horizon = agent, horizon

    def plan(self):
        return self

    def batch(self, obs, step):
        normalizer = self.agent.get_vec_normalize_env()
        return self.agent.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)[0]


def measure_flambe(name, seed):
    trial = TASKS[name].make_trial(seed)
    model = fl.explore(**trial.arguments, seed=seed)
    policy, seconds = model.plan(), time.process_time()
    score = trial.score(type("Planned", (), {"plan": lambda: policy}))
    return score, model.summary.steps, seconds, seconds if score >= TASKS[name].target else np.inf


def measure_sb3_agent(algorithm, name, steps, seed):
    """The last score, the env steps, the CPU seconds, and those at the first evaluation that met the target."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    trial, settings = TASKS[name].make_trial(seed), ZOO_SETTINGS.get((algorithm, name), {})
    make_env = partial(gym.make, trial.arguments["env"], **trial.arguments.get("env_args", {}))
    horizon, env = make_env().spec.max_episode_steps or make_env().unwrapped.horizon, make_env()
    if settings:
        env = VecNormalize(make_vec_env(make_env, ZOO_ENV_COUNT, seed)) if algorithm == "PPO" else env
        settings = settings | _DQN_NETWORK_SETTINGS if algorithm == "DQN" else settings
    agent = getattr(sb3, algorithm)("MlpPolicy", env, seed=seed, device="cpu", **settings)
    steps = steps or trial.arguments.get("steps") or trial.arguments["episodes"] * horizon

    class EvaluationCallback(BaseCallback):
        evaluation_count, evaluation_seconds, seconds_to_target = 0, 0.0, np.inf

        def _on_step(self):
            if (
                settings
                and self.seconds_to_target == np.inf
                and self.num_timesteps * EVALUATION_COUNT // steps > self.evaluation_count
            ):
                self.evaluation_count, now = self.evaluation_count + 1, time.process_time()
                if (
                    fl.evaluate(GreedyAgentPolicy(agent, horizon), make_env, episodes=32).mean_return
                    >= TASKS[name].target
                ):
                    self.seconds_to_target = now - self.evaluation_seconds
                self.evaluation_seconds += time.process_time() - now
            return True

    callback = EvaluationCallback()
    agent.learn(steps, callback)
    seconds, score = time.process_time() - callback.evaluation_seconds, trial.score(GreedyAgentPolicy(agent, horizon))
    return (
        score,
        agent.num_timesteps,
        seconds,
        min(callback.seconds_to_target, seconds if score >= TASKS[name].target else np.inf),
    )


def main(options):
    table = Table("task", "target", "algorithm", "seeds", "result", "env steps", "CPU s", "CPU s to the target")
    for name in filter_names(options, TASK_NAMES):
        learners = [
            ("FLAMBE", partial(measure_flambe, name), 3),
            *((a, partial(measure_sb3_agent, a, name, None), 1) for a in ("PPO", "DQN")),
        ]
        if name == "MountainCar-v0":
            learners[-1] = "DQN", partial(measure_sb3_agent, "DQN", name, ZOO_STEPS), 3
        for algorithm, learner, seed_count in learners:
            results = map_in_new_processes(options, learner, list_seeds(options, seed_count))
            *medians, seconds_to_target = np.median(results, 0)
            table.print_row(
                name,
                TASKS[name].target,
                algorithm,
                len(results),
                *medians,
                "never" if seconds_to_target == np.inf else seconds_to_target,
            )

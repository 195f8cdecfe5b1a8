"""The traits of a generated problem, and the random transition and reward tables that have them.

An outcome is a pair (next state, terminated), so a table has shape (horizon, state, action, next state, 2).
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from applied_problems import Array
from generated_observations import OBSERVATION_KINDS
from numpy.random import Generator

TRAIT_VALUES = {  # drawn uniformly, so a repeated value is more frequent
    "stochasticity": ("deterministic", "sparse", "dense", "rare_jumps", "chain"),
    "stationarity": (*["stationary"] * 6, "per_step", "change_point", "single_step"),
    "termination": ("none", "none", "terminal_states", "hazard"),
    "truncation": ("horizon", "horizon", "none", "random"),
    "start": ("single", "few", "uniform", "skewed"),
    "reward": ("state_action", "next_state", "goal", "terminal", "shaped", "cost", "step_dependent", "twin_states"),
    "reward_noise": ("none", "none", "gaussian", "bernoulli"),
    "reward_transform": (*["none"] * 4, "offset", "scale"),
    "observation": (*OBSERVATION_KINDS, "discrete", "gaussian_low"),
}
STATIONARY_BUDGET, NONSTATIONARY_BUDGET = 15_000, 40_000  # env steps
MIN_SAMPLES_PER_ROW = 60  # the budget per (step, state, action); it limits the horizon of a nonstationary problem


@dataclass(frozen=True)
class Traits:
    state_count: int
    action_count: int
    horizon: int
    stochasticity: str
    stationarity: str  # of the dynamics
    termination: str
    truncation: str  # "none" never sets `truncated`, so the learner relies on its `horizon` argument
    start: str
    reward: str
    reward_noise: str
    reward_transform: str
    observation: str

    @property
    def step_budget(self) -> int:
        is_stationary = self.stationarity == "stationary" and self.reward != "step_dependent"
        return STATIONARY_BUDGET if is_stationary else NONSTATIONARY_BUDGET

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in asdict(self).items() if value != "none")


def sample_traits(rng: Generator, **overrides: Any) -> Traits:
    values: dict[str, Any] = {name: str(rng.choice(choices)) for name, choices in TRAIT_VALUES.items()}
    values |= {"state_count": int(rng.integers(2, 13)), "action_count": int(rng.integers(2, 6))} | overrides
    max_horizon = 50
    if Traits(**{"horizon": 0} | values).step_budget == NONSTATIONARY_BUDGET:
        row_count = values["state_count"] * values["action_count"]
        max_horizon = min(max_horizon, NONSTATIONARY_BUDGET // (MIN_SAMPLES_PER_ROW * row_count))
    return Traits(**{"horizon": round(np.exp(rng.uniform(np.log(3), np.log(max_horizon))))} | values)


def sample_kernel(rng: Generator, traits: Traits) -> Array:
    """Return P(next state | state, action) for one step."""
    state_count, shape = traits.state_count, (traits.state_count, traits.action_count)
    identity = np.eye(state_count)
    successors = identity[rng.integers(state_count, size=(3, *shape))]
    if traits.stochasticity == "deterministic":
        kernel = successors[0]
    elif traits.stochasticity == "sparse":
        kernel = np.einsum("sak,ksat->sat", rng.dirichlet(np.ones(3), shape), successors)
    elif traits.stochasticity == "dense":
        kernel = rng.dirichlet(np.full(state_count, rng.uniform(0.2, 1)), shape)
    elif traits.stochasticity == "rare_jumps":
        kernel = successors[0] + rng.uniform(0.01, 0.06) * (successors[1] - successors[0])
    else:  # one action for each state advances along a chain; the others stay or go back
        moves = rng.permuted(np.tile([1, -1, 0, -2, -state_count][: shape[1]], (state_count, 1)), axis=1)
        targets = identity[np.clip(np.arange(state_count)[:, None] + moves, 0, state_count - 1)]
        kernel = targets + rng.uniform(0, 0.3) * (identity[:, None] - targets)
    return kernel


def sample_probabilities(rng: Generator, traits: Traits) -> Array:
    """Return P(outcome | step, state, action)."""
    horizon, state_count = traits.horizon, traits.state_count
    steps, special_step = np.arange(horizon), rng.integers(1, horizon - 1)
    kernel_indices = {"per_step": steps, "change_point": steps >= special_step, "single_step": steps == special_step}
    indices = kernel_indices.get(traits.stationarity, 0 * steps).astype(int)
    kernels = np.stack([sample_kernel(rng, traits) for _ in range(indices.max() + 1)])[indices]
    termination = np.zeros(kernels.shape[1:])
    if traits.termination == "terminal_states":
        termination[..., state_count - 1 - (state_count > 5 and rng.random() < 0.5) :] = 1
    elif traits.termination == "hazard":
        termination += rng.uniform(0, min(0.4, 4 / horizon), (state_count, traits.action_count, 1))
    probabilities = np.stack([kernels * (1 - termination), kernels * termination], -1)
    if traits.reward == "twin_states":  # states 2i and 2i + 1 have equal dynamics, and only the reward differs
        probabilities = probabilities[:, np.arange(state_count) // 2 * 2]
    return probabilities


def sample_initial_distribution(rng: Generator, traits: Traits, probabilities: Array) -> Array:
    """No episode starts in a terminal state."""
    states = np.arange(traits.state_count)
    is_terminal = (probabilities[..., 0].sum((0, 1, 2)) == 0) & (probabilities[..., 1].sum((0, 1, 2)) > 0)
    weights = {
        "single": states < 1,
        "few": states < 3,
        "uniform": states >= 0,
        "skewed": 0.4 ** rng.permutation(states),
    }
    allowed = weights[traits.start] * (~is_terminal | (states == 0))
    return allowed / allowed.sum()


def sample_rewards(rng: Generator, traits: Traits) -> Array:
    """Return the mean reward of each (step, state, action, outcome), before `traits.reward_transform`."""
    horizon, state_count, action_count = traits.horizon, traits.state_count, traits.action_count
    rewards = np.zeros((horizon, state_count, action_count, state_count, 2))
    of_pair, of_next_state = rng.random((state_count, action_count, 1, 1)), rng.random((state_count, 1))
    is_goal = np.arange(state_count)[:, None] == rng.integers(state_count // 2, state_count)
    if traits.reward in ("state_action", "twin_states"):
        rewards += of_pair
    elif traits.reward == "next_state":
        rewards += of_next_state
    elif traits.reward == "goal":
        rewards += is_goal
    elif traits.reward == "cost":
        rewards -= of_pair + 10 * is_goal
    elif traits.reward == "shaped":
        potential = rng.uniform(0, 5, state_count)
        rewards += is_goal * rng.integers(2) + potential[:, None] - potential[:, None, None, None]
    elif traits.reward == "step_dependent":
        weights = rng.random(horizon) if rng.random() < 0.5 else np.arange(horizon) >= horizon // 2
        rewards += of_pair + weights.reshape(-1, 1, 1, 1, 1) * (rng.random(of_pair.shape) - of_pair)
    elif traits.termination == "none":  # "terminal": paid at the last step
        rewards[-1] = of_next_state
    else:  # "terminal": paid on termination
        rewards[..., 1] = of_next_state[:, 0]
    return rewards

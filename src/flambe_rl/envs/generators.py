"""Random low rank MDPs, and the paper's constructions. Rewards are random in [0, 1] unless stated otherwise.

Each generator returns a `FiniteMDP` that depends only on its arguments, and raises ValueError if one is out of range.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.envs.finite import FiniteMDP, validate_table_size
from flambe_rl.factors import compute_normalized_factors
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.validation import validate_integer, validate_positive


def _validate_and_seed(seed: int, horizon: int, states: int, actions: int, rank: int = 1) -> np.random.Generator:
    validate_table_size(
        validate_integer("horizon", horizon, 1),
        validate_integer("states", states, 1),
        validate_integer("actions", actions, 1),
    )
    validate_integer("rank", rank, 1, states)
    return np.random.default_rng(validate_integer("seed", seed, 0))


def _build_with_random_reward(phi: Array, mu: Array, rng: np.random.Generator, start: Array | None = None) -> FiniteMDP:
    return FiniteMDP(phi, mu, start, rng.random(phi.shape[:3]))


def _build_from_kernel(kernel: Float[Array, "H S K S"], rank: int, rng: np.random.Generator) -> FiniteMDP:
    """With factors that obey Definition 1."""
    phi, mu = np.zeros((*kernel.shape[:3], rank)), np.zeros((len(kernel), rank, kernel.shape[3]))
    for h, table in enumerate(kernel):
        left, right = compute_normalized_factors(table.reshape(-1, table.shape[-1]), rank)
        phi[h, ..., : len(right)], mu[h, : len(right)] = left.reshape(*table.shape[:2], -1), right
    return _build_with_random_reward(phi, mu, rng)


def random_simplex(states: int = 40, actions: int = 3, rank: int = 3, horizon: int = 4, seed: int = 0) -> FiniteMDP:
    """Overlapping emissions: φ from Dirichlet(0.3) and μ from Dirichlet(1), new at each step."""
    rng = _validate_and_seed(seed, horizon, states, actions, rank)
    phi = rng.dirichlet(np.full(rank, 0.3), (horizon, states, actions))
    return _build_with_random_reward(phi, rng.dirichlet(np.ones(states), (horizon, rank)), rng)


def random_signed(states: int = 20, actions: int = 3, rank: int = 3, horizon: int = 4, seed: int = 0) -> FiniteMDP:
    """T(s'|s, a) ∝ 1 + ⟨u(s, a), v(s')⟩ for random unit vectors u and v, which no small simplex encloses."""
    rng = _validate_and_seed(seed, horizon, states, actions, rank)
    u, v = (
        rng.standard_normal((horizon, states, actions, rank - 1)),
        rng.standard_normal((horizon, 1, states, rank - 1)),
    )
    u, v = (w / np.maximum(np.linalg.norm(w, axis=-1, keepdims=True), 1e-30) for w in (u, v))
    return _build_from_kernel(normalize_rows(1 + 0.999 * u @ v.swapaxes(2, 3)), rank, rng)


def random_block(states: int = 40, actions: int = 3, rank: int = 4, horizon: int = 4, seed: int = 0) -> FiniteMDP:
    """A block MDP: state s belongs to latent s mod rank, and only its latent decides where it leads."""
    rng = _validate_and_seed(seed, horizon, states, actions, rank)
    latent = np.arange(states) % rank
    mu = normalize_rows(rng.uniform(0.5, 1.5, (horizon, rank, states)) * (latent == np.arange(rank)[:, None]))
    return _build_with_random_reward(rng.dirichlet(np.full(rank, 0.3), (horizon, rank, actions))[:, latent], mu, rng)


def hard_to_reach(actions: int = 3, horizon: int = 4, chance: float = 1e-3, seed: int = 0) -> FiniteMDP:
    """Four latents with three states each. No policy reaches latent 3, and none reaches latent 2 with more
    than `chance`. Action 0 leads to latent 0 or 2, and the others to latent 1."""
    rng = _validate_and_seed(seed, horizon, 12, actions)
    phi = np.zeros((horizon, 12, actions, 4))
    phi[:, :, 0], phi[:, :, 1:, 1] = [1 - validate_positive("chance", chance), 0, chance, 0], 1
    mu = np.kron(np.eye(4), np.full(3, 1 / 3))
    return _build_with_random_reward(phi, mu, rng, mu[0])


def low_rank_lock(actions: int = 5, horizon: int = 10, seed: int = 0) -> FiniteMDP:
    """A lock that is no block MDP, and that uniform actions open about once in actions ** horizon episodes.

    Of 12 states, the live latent emits 0..9 and the dead one 6..11. In each of the states 0..5 one action leads to
    the live latent, with a chance from 0.6 to 1; all else leads to the dead one. The last such move has reward 1.
    """
    rng = _validate_and_seed(seed, horizon, 12, actions)
    live = normalize_rows(np.array([25, 25, 25, 25, 2, 2, 1, 0.75, 0.5, 0.25, 0, 0]))
    dead, success_probability = (
        normalize_rows(np.maximum(np.arange(12.0) - 5, 0)),
        np.array([1, 1, 1, 1, 0.8, 0.6, *[0] * 6]),
    )
    is_correct = rng.integers(actions, size=(horizon, 12, 1))[:, np.arange(12) % 2] == np.arange(actions)
    survival_probability = is_correct * success_probability[:, None]
    reward = survival_probability * (np.arange(horizon) == horizon - 1)[:, None, None]
    return FiniteMDP(
        np.stack([survival_probability, 1 - survival_probability], -1), np.stack([live, dead]), live, reward
    )


def proposition_1(states: int = 10, horizon: int = 2, seed: int = 0) -> FiniteMDP:
    """Rank 2, though a block MDP needs a latent for each state: one action leads to the uniform distribution,
    the other to one that is proportional to the index."""
    rng = _validate_and_seed(seed, horizon, states, 2)
    mu = normalize_rows(np.stack([np.ones(states), np.arange(1.0, states + 1)]))
    return _build_with_random_reward(np.broadcast_to(np.eye(2), (horizon, states, 2, 2)), mu, rng, np.eye(states)[0])


def _iterate_matchings(nodes: tuple[int, ...]) -> Iterator[set[tuple[int, int]]]:
    if not nodes:
        yield set()
    for partner in nodes[1:]:
        for rest in _iterate_matchings(tuple(node for node in nodes[1:] if node != partner)):
            yield {(nodes[0], partner), *rest}


def matching_kernel(n: int = 6) -> Float[Array, "constraints matchings"]:
    """Proposition 2's T: the slack matrix of the perfect matching polytope of K_n, with normalized rows."""
    if n not in (4, 6, 8, 10):
        raise ValueError(f"n must be 4, 6, 8 or 10, but is {n!r}")
    edges = list(itertools.combinations(range(n), 2))
    edge_incidence = np.array(
        [[edge in matching for matching in _iterate_matchings(tuple(range(n)))] for edge in edges], float
    )
    odd_sets = [set(nodes) for size in range(1, n, 2) for nodes in itertools.combinations(range(n), size) if 0 in nodes]
    cuts = np.array(
        [[(a in nodes) != (b in nodes) for a, b in edges] for nodes in odd_sets]
    )  # a set and its complement agree
    slack = np.concatenate([edge_incidence, cuts @ edge_incidence - 1])
    return normalize_rows(slack[slack.any(1)])


def proposition_2(n: int = 6, actions: int = 3, horizon: int = 3, seed: int = 0) -> FiniteMDP:
    """States are the matchings. At each step, the rows of `matching_kernel(n)` are assigned to the pairs (s, a)."""
    table = matching_kernel(n)
    rows, states = table.shape
    rng = _validate_and_seed(seed, horizon, states, actions)
    row_assignment = np.stack(
        [rng.permutation(np.resize(rng.permutation(rows), states * actions)) for _ in range(horizon)]
    )
    return _build_from_kernel(
        table[row_assignment.reshape(horizon, states, actions)], int(np.linalg.matrix_rank(table)), rng
    )


def lower_bound(starts: int = 100, seed: int = 0) -> FiniteMDP:
    """Rank 2 alone does not help: each of the equally likely starts has its own hidden right action out of two.

    It leads to the state `starts`, which then pays 1, and the wrong one to `starts + 1`. After n episodes, any
    learner's expected error is at least (1 - 1/starts)ⁿ / 2.
    """
    rng = _validate_and_seed(seed, 2, validate_integer("starts", starts, 1) + 2, 2)
    is_wrong = rng.integers(2, size=(starts, 1)) != np.arange(2)
    phi, reward = np.eye(2)[np.concatenate([is_wrong, [[0, 0], [1, 1]]])], np.zeros((2, starts + 2, 2))
    reward[1, starts] = 1
    return FiniteMDP(phi, np.eye(starts + 2)[starts:], normalize_rows(np.arange(starts + 2) < starts), reward)

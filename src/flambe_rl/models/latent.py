"""Simplex features with encoders on both sides: φ(x, a) = Σ_s f(x)_s P(z|s, a) and μ_z(x') ∝ q(z|x') / q̄_z."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int, Num
from flambe_rl.data.table import Batch
from flambe_rl.models.base import Dynamics, Outcomes, resample_systematic
from flambe_rl.networks.encoder import Encoder
from flambe_rl.numerics.arrays import encode_one_hot, iterate_blocks, normalize_rows
from flambe_rl.numerics.dirichlet_evidence import merge_by_evidence
from flambe_rl.storage.schema import stored

MAX_STATES = 64  # components of one encoder, unless the user fixes a larger rank
MAX_REPEAT_FRACTION = 0.98  # where nearly every observation recurs, counting them is exact and far cheaper
SUPPORT_POINTS_PER_LATENT = (
    128  # next observations kept for each latent: a backup's error is about 1/11 of their spread
)
HARD_ASSIGNMENT_PROBABILITY = 0.999  # encoders that are this certain on average act as hard labels
RARE_ROWS_PER_ACTION = 25  # a component with fewer rows is rare: its counts cannot show that its dynamics are its own
MIN_CONFIDENT_FRACTION = 0.4  # between that of a component's own rows, over 0.8, and that of decoding errors
TABLE_EM_ITERATIONS = 5  # the soft counts are already close to the MLE


@stored(
    "LatentDynamics", "f q state_assignment=state_of latent_assignment=latent_of prior table visits outcomes is_untried"
)
@dataclass(frozen=True, eq=False)
class LatentDynamics(Dynamics):
    """The encoders give components; those that the dynamics do not distinguish share a state or a latent."""

    f: Encoder
    q: Encoder
    state_assignment: Float[Array, "k S"]
    latent_assignment: Float[Array, "2 k2 d"]  # for nonterminal and for terminal outcomes
    prior: Float[Array, "d"]  # q̄
    table: Float[Array, "S K d"]  # P(z|s, a)
    visits: Float[Array, "S K"]
    outcomes: Outcomes
    is_untried: Bool[Array, "k K"] | None = field(default=None, kw_only=True)  # by component; None means by `visits`

    @cached_property
    def _features_by_component(self) -> Float[Array, "k K*d"]:
        return self.state_assignment @ self.table.reshape(len(self.table), -1)

    @cached_property
    def _last_encoding(self) -> list[Any]:
        return [(None, None)]

    def encode_sources(self, x: Num[Array, "n D"]) -> Float[Array, "n k"]:
        """f(x). Selecting one action needs it up to three times, so the result for a single row is cached."""
        if len(x) != 1:
            return self.f(x)
        last_encoding, key = self._last_encoding[0], x.tobytes()
        if last_encoding[0] != key:
            last_encoding = self._last_encoding[0] = key, self.f(x)
        return last_encoding[1]

    def states(self, x: Num[Array, "n D"]) -> Float[Array, "n S"]:
        return self.encode_sources(x) @ self.state_assignment

    def features(self, x: Num[Array, "n D"]) -> Float[Array, "n K d"]:
        return (self.encode_sources(x) @ self._features_by_component).reshape(len(x), *self.table.shape[1:])

    def emissions(self, x_next: Num[Array, "n D"], terminated: Bool[Array, "n"]) -> Float[Array, "n d"]:
        return (
            split_by_termination(self.q(x_next), terminated)
            @ self.latent_assignment.reshape(-1, self.rank)
            / self.prior
        )

    def compute_posterior(self, x_next: Num[Array, "n D"]) -> Float[Array, "n d"]:
        return self.q(x_next) @ self.latent_assignment[0]

    def untried(self, x: Num[Array, "n D"]) -> Float[Array, "n K"]:
        if self._untried_by_component is None:
            return np.zeros((len(x), self.visits.shape[1]), np.float32)
        return self.encode_sources(x) @ self._untried_by_component

    @cached_property
    def _untried_by_component(self) -> Float[Array, "k K"] | None:
        is_untried = self.state_assignment @ self.visits < 0.5 if self.is_untried is None else self.is_untried
        return is_untried.astype(np.float32) if is_untried.any() else None


def find_untried_actions(visits: Float[Array, "k K"], state_assignment: Float[Array, "k S"]) -> Bool[Array, "k K"]:
    """Return which actions have no `visits` in each component. A rare component has the actions of its whole state."""
    is_rare = visits.sum(1, keepdims=True) < RARE_ROWS_PER_ACTION * visits.shape[1]
    return np.where(is_rare, state_assignment @ (state_assignment.T @ visits), visits) == 0


def _count_confident_visits(posteriors: Float[Array, "n k"], data: Batch) -> Float[Array, "k K"]:
    """Count the rows of each component and action, or 0 if they are the decoding errors of another component.

    Those lie near the boundary, so few are confident: have a logit of at least half their component's median logit.
    """
    labels, errors = posteriors.argmax(1), np.maximum(1 - posteriors.max(1), np.finfo(np.float32).eps)
    sizes, shape = np.bincount(labels), (posteriors.shape[1], data.num_actions)
    median_errors = errors[np.lexsort((errors, labels))][(sizes.cumsum() - (sizes + 1) // 2)[labels]]
    visits, confident_visits = (
        np.bincount(labels * shape[1] + data.action, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, errors**2 <= median_errors)
    )
    return visits * (confident_visits >= MIN_CONFIDENT_FRACTION * visits)


def split_by_termination(q: Float[Array, "n k"], terminated: Bool[Array, "n"]) -> Float[Array, "n 2*k"]:
    """Termination is observed, so it splits every component in two."""
    return np.concatenate([q * ~terminated[:, None], q * terminated[:, None]], 1)


def _count_transitions(f: Float[Array, "n S"], data: Batch, q: Float[Array, "n d"]) -> Float[Array, "S K d"]:
    counts = np.zeros((f.shape[1] * data.num_actions, q.shape[1]), np.result_type(f, q))
    for block in iterate_blocks(len(f), len(counts)):
        pairs = f[block, :, None] * encode_one_hot(data.action[block], data.num_actions)[:, None, :]
        counts += pairs.reshape(-1, len(counts)).T @ q[block]
    return counts.reshape(f.shape[1], data.num_actions, q.shape[1])


def encode_rows(encoder: Encoder, observations: Num[Array, "u D"], indices: Int[Array, "n"]) -> Float[Array, "n k"]:
    """`encoder(observations[indices])`, without a copy of all those rows."""
    blocks = iterate_blocks(len(indices), observations.shape[1])
    return np.concatenate([encoder(observations[indices[block]]) for block in blocks])


def build_latent_dynamics(
    f: Encoder, q: Encoder, data: Batch, fitted_row_count: int, rank: int | None
) -> LatentDynamics:
    """A model from encoders fitted to `data[:fitted_row_count]`: merge components, then fit P to all rows."""
    state = encode_rows(f, data.observations, data.source_index)
    latent = split_by_termination(encode_rows(q, data.observations, data.target_index), data.terminated)
    used_columns = [
        np.eye(codes.shape[1], dtype=np.float32)[:, codes[:fitted_row_count].sum(0) > 1e-3] for codes in (state, latent)
    ]
    state_assignment, latent_assignment = merge_by_evidence(
        _count_transitions(state @ used_columns[0], data, latent @ used_columns[1]), rank
    )
    state_assignment, latent_assignment = used_columns[0] @ state_assignment, used_columns[1] @ latent_assignment
    state_assignment[state_assignment.sum(1) == 0, 0] = 1
    is_untried = find_untried_actions(_count_confident_visits(state, data), state_assignment)
    order = np.argsort(latent[:fitted_row_count].argmax(1), kind="stable")
    state, latent = state @ state_assignment, latent @ latent_assignment
    prior = latent[:fitted_row_count].mean(0)

    counts = _count_transitions(state, data, latent)
    if (
        min(state.max(1).mean(), latent.max(1).mean()) < HARD_ASSIGNMENT_PROBABILITY
    ):  # otherwise counting is already the MLE
        for _ in range(TABLE_EM_ITERATIONS):
            table = normalize_rows(counts + 1e-6)
            by_action = table.transpose(1, 0, 2)
            blocks = iterate_blocks(len(data), table[:, 0].size)
            phi = np.concatenate(
                [np.einsum("ns,nsz->nz", state[block], by_action[data.action[block]]) for block in blocks]
            )
            ratio = latent / prior
            counts = table * _count_transitions(state, data, ratio / ((phi * ratio).sum(1, keepdims=True) + 1e-20))
    table = normalize_rows(counts + 1e-4 * prior)  # an untried action needs some distribution

    point_count = min(SUPPORT_POINTS_PER_LATENT, fitted_row_count)
    # In the order of their components, so that terminal and other components keep their proportions in a latent.
    rows = order[np.stack([resample_systematic(weights, point_count) for weights in latent[order].T])]
    weights = np.full(rows.shape, 1 / point_count, np.float32)
    outcomes = Outcomes.from_rows(data[:fitted_row_count].x_next, data.terminated, rows, weights)
    latent_assignment = latent_assignment.reshape(2, -1, len(prior))
    return LatentDynamics(
        f, q, state_assignment, latent_assignment, prior, table, counts.sum(-1), outcomes, is_untried=is_untried
    )

"""A model as a graph that is small enough to draw.

A *node* is a latent. Where latents are too many to tell apart, or are no probabilities, it is a group of next
observations. Either way, the probability of moving to a node is linear in φ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Bool, Float, Int
from flambe_rl.model import Model
from flambe_rl.models.base import Outcomes, UnvisitedDynamics
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.numerics.sparse import SparseArray, has_negative, to_dense, to_matrix
from flambe_rl.validation import validate_instance, validate_integer

MAX_NODES_PER_STEP = 12  # nodes in one column of a graph by step
MAX_STATIONARY_NODES = 600  # nodes of a shared model: their layout takes quadratic time
MAX_STATIONARY_REGIONS = 120  # groups of anchors of a shared model, few enough for the arrows between them to be seen

NodeKind = Literal["latent", "region", "group"]
NODE_KIND_CAPTIONS = {
    "latent": "",
    "region": " The latents are stored observations, too many to draw, so neighbours are joined in regions.",
    "group": " These features have both signs, so latents are no states; next observations with a similar μ are "
    "joined in groups instead.",
}


@dataclass(frozen=True, eq=False)
class Nodes:
    """The nodes that one step leads to, the most visited first. The matrices are SciPy sparse arrays."""

    kind: NodeKind
    outcomes: Outcomes
    entry_weights: Float[Any, "d G"]  # φ @ entry_weights is the probability of each node
    emissions: Float[Any, "G m"]  # each node's distribution over the outcomes
    node_ids: Int[Array, "G"]  # for latents, their columns in `model.features`
    visits: Float[Array, "G"]  # expected in an episode of random actions
    total_count: int  # including the nodes that are not drawn

    def __len__(self) -> int:
        return len(self.node_ids)

    @cached_property
    def terminal_mask(self) -> Bool[Array, "G"]:
        return self.emissions @ self.outcomes.terminated.astype(float) > 0.5

    def select_nodes(self, indices: Int[Array, "k"]) -> Nodes:
        matrices = {"entry_weights": self.entry_weights[:, indices], "emissions": self.emissions[indices]}
        return replace(self, node_ids=self.node_ids[indices], visits=self.visits[indices], **matrices)


class Edges(NamedTuple):
    """The probability of moving from each node to each of the next."""

    max_probability: Float[Array, "G G2"]  # if each observation gets the action that makes it largest
    mean_probability: Float[Array, "G G2"]  # under a random action
    by_action: list[Float[Any, "G G'"]]


class LatentGraph:
    """The nodes and edges of a model, step by step. Actions without data have no edges."""

    def __init__(self, model: Model) -> None:
        self.mdp = validate_instance(model, Model).mdp
        self.is_stationary = model.horizon > 1 and all(dynamics is self.mdp.steps[0] for dynamics in self.mdp.steps)
        # Steps with data. A shared model has the same nodes at all of them.
        self.visited_steps = [
            h for h, dynamics in enumerate(self.mdp.steps) if not isinstance(dynamics, UnvisitedDynamics)
        ] or [0]
        self._expected_features: list[Float[Array, "d"]] = []
        self._tried_fractions: dict[int, Float[Array, "m K"]] = {}

    def resolve_step(self, step: int | None) -> int:
        """Validate `step`. If it is None, return the median of the visited steps with rank above 1."""
        if step is not None:
            return validate_integer("step", step, 0, self.mdp.horizon - 1)
        steps = [h for h in self.visited_steps if self.mdp.steps[h].rank > 1] or self.visited_steps
        return steps[len(steps) // 2]

    def get_tried_fractions(self, h: int) -> Float[Array, "m K"]:
        """For each observation that step h can begin with, the fraction of each action that has data."""
        h = min(h, 1) if self.is_stationary else h
        if h not in self._tried_fractions:
            arrivals = self.mdp.get_layer(h).arrivals
            self._tried_fractions[h] = (1 - self.mdp.get_dynamics(h).untried(arrivals.x)) * ~arrivals.terminated[
                :, None
            ]
        return self._tried_fractions[h]

    def _compute_expected_features(self, last_step: int) -> list[Float[Array, "d"]]:
        """E φ_h under random actions, for h up to `last_step`."""
        for h in range(len(self._expected_features), last_step + 1):
            arrivals, phi = self.mdp.get_layer(h)
            probability = (self._expected_features[-1] if h else np.ones(1)) @ to_matrix(arrivals.mu)
            self._expected_features.append(
                (probability[:, None] * self.get_tried_fractions(h) / phi.shape[1]).ravel() @ to_matrix(phi)
            )
            if self.is_stationary and h > 1:  # only the sum is needed, so the steps between are folded into the first
                self._expected_features[0], self._expected_features[h - 1] = (
                    self._expected_features[0] + self._expected_features[h - 1],
                    np.zeros(1),
                )
        return self._expected_features

    def build_nodes(self, h: int) -> Nodes:
        """The nodes that step h leads to; for h = -1, the start node."""
        from scipy.sparse import csr_array, diags_array

        outcomes = self.mdp.get_dynamics(h).outcomes if h >= 0 else self.mdp.start
        mu = csr_array(to_matrix(outcomes.mu)).astype(np.float64)
        kind, labels = self._group_outcomes(h) if h >= 0 else ("latent", None)
        if labels is None:
            entry_weights, members = diags_array(mu.sum(1)).tocsr(), mu
        else:
            members = SparseArray.from_labels(labels, labels.max() + 1).csr.T
            entry_weights = mu @ members.T
        emissions = (diags_array(1 / np.maximum(members.sum(1), 1e-30)) @ members).tocsr()
        if h < 0:
            visits = np.ones(1)
        else:
            expected_features = self._compute_expected_features(self.mdp.horizon - 1 if self.is_stationary else h)
            visits = np.maximum(
                (sum(expected_features) if self.is_stationary else expected_features[h]) @ entry_weights, 0
            )
        nonempty_indices = np.flatnonzero(members.sum(1) > 0)  # a latent may emit nothing
        all_nodes = Nodes(
            kind, outcomes, entry_weights, emissions, np.arange(len(visits)), visits, len(nonempty_indices)
        )
        return all_nodes.select_nodes(
            nonempty_indices[
                np.argsort(-visits[nonempty_indices], kind="stable")[
                    : MAX_STATIONARY_NODES if self.is_stationary else MAX_NODES_PER_STEP
                ]
            ]
        )

    def _group_outcomes(self, h: int) -> tuple[NodeKind, Int[Array, "m"] | None]:
        dynamics = self.mdp.get_dynamics(h)
        max_count = MAX_STATIONARY_REGIONS if self.is_stationary else MAX_NODES_PER_STEP
        outcomes = dynamics.outcomes
        if dynamics.rank > max_count and (points := dynamics.embed_observations(outcomes.x)) is not None:
            return "region", _cluster_farthest_points(points, outcomes.terminated, max_count)
        if outcomes.is_signed or has_negative(self.mdp.get_layer(h).phi):
            mu = to_dense(outcomes.mu).T
            directions = np.sign(mu) * normalize_rows(np.abs(mu))
            return "group", _cluster_farthest_points(directions, outcomes.terminated, min(max_count, 2 * dynamics.rank))
        return "latent", None

    def build_edges(self, h: int, sources: Nodes, targets: Nodes) -> Edges:
        """The transition probabilities of step h, from `sources` of step h - 1 to `targets` of step h."""
        from scipy.sparse import csr_array

        phi, tried_fractions, by_action = self.mdp.get_layer(h).phi, self.get_tried_fractions(h), []
        max_probability = csr_array((len(tried_fractions), len(targets)))
        for action in range(phi.shape[1]):
            probability = csr_array(
                csr_array(to_matrix(phi[:, action]) @ targets.entry_weights).multiply(tried_fractions[:, [action]])
            )
            max_probability = max_probability.maximum(probability)
            by_action.append(sources.emissions @ probability)
        mean_probability = sum(by_action[1:], by_action[0]) / len(by_action)
        return Edges(
            (sources.emissions @ max_probability).toarray().clip(0, 1), mean_probability.toarray().clip(0, 1), by_action
        )


def _cluster_farthest_points(
    points: Float[Array, "m k"], terminated: Bool[Array, "m"], max_count: int
) -> Int[Array, "m"]:
    """Farthest-point clustering, which isolates rare outcomes. No cluster mixes terminal and other outcomes."""
    columns = np.vstack([points.T, terminated * 2 * (1 + np.ptp(points, axis=0).sum())])
    labels, distance = np.zeros(len(points), int), np.full(len(points), np.inf)
    for label in range(max_count):
        if distance.max() < 1e-6:
            break
        new_distance = ((columns - columns[:, [distance.argmax()]]) ** 2).sum(0)
        labels[new_distance < distance], distance = label, np.minimum(new_distance, distance)
    return labels

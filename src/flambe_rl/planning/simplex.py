"""Algorithm 3, the simplex planner."""

from dataclasses import dataclass

import numpy as np

from flambe_rl.learning.coverage import CoverageStatistics
from flambe_rl.models.mdp import LowRankMDP
from flambe_rl.numerics.sparse import SparseArray, to_dense
from flambe_rl.planning.planner import Mixture, MixtureMember, NeedFunction, Planner, solve_reachability


@dataclass(frozen=True)
class Simplex(Planner):
    """For features that are distributions over latents: one policy for each latent z, maximizing E φ[z]."""

    supports_signed_features = False

    def cover(self, mdp: LowRankMDP, h: int, seed: int = 0) -> Mixture:
        """Guarantee: E_π φ_h[z] ≤ d · E_ρ φ_h[z] for every policy π and latent z."""
        d = mdp.steps[h].rank
        policies = solve_reachability(mdp, h, to_dense, d)
        return Mixture(tuple(MixtureMember(policies, z) for z in range(d)))

    def need(self, statistics: CoverageStatistics) -> NeedFunction:
        weights = (1 / (1 + statistics.counts)).astype(np.float32)
        return lambda code: (code if isinstance(code, SparseArray) else np.abs(code)) @ weights

"""Exact analysis on finite MDPs, the paper's bounds, and the audit of a model in any env."""

from flambe_rl.analysis.bounds import Settings, elliptical_rounds, lower_bound_error, mle_bound, theorem_2, theorem_3
from flambe_rl.analysis.exact import (
    backup_error,
    coverage,
    kernel,
    model_error,
    occupancy,
    optimal_value,
    regret,
    value,
)
from flambe_rl.analysis.ranks import bellman_rank, block_size, linear_q_functions, nonnegative_rank, rank

__all__ = [
    "Settings",
    "backup_error",
    "bellman_rank",
    "block_size",
    "coverage",
    "elliptical_rounds",
    "kernel",
    "linear_q_functions",
    "lower_bound_error",
    "mle_bound",
    "model_error",
    "nonnegative_rank",
    "occupancy",
    "optimal_value",
    "rank",
    "regret",
    "theorem_2",
    "theorem_3",
    "value",
]

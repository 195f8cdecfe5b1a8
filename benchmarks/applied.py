"""Default settings on the problems of applied_problems.py, against their targets."""

from functools import partial
from typing import NamedTuple

import numpy as np
from applied_problems import run_case
from common import MIN_SUCCESS_FRACTION, Table, filter_names, get_process_cost, list_seeds, map_in_new_processes
from generated import get_diagnostic_codes, score_interval


class Target(NamedTuple):
    min_score: float = -np.inf  # 0 for uniformly random actions and 1 for the reference policy
    max_error: float = np.inf  # of `policy.value`, on the same scale
    max_cpu_seconds: float = 30  # of learning and planning
    diagnostic_code: str | None = None  # must be reported, with an interval that contains the achieved return


TARGETS = {
    "maintenance-low-noise": Target(0.99, 0.02),
    "maintenance-high-noise": Target(0.99, 0.02),
    "clinical-log": Target(0.95, 0.10),
    "clinical-log-partial-support": Target(0.95, 0.10),
    "tabular-survival-log": Target(0.68, 0.08),
    "noise-bit-lock": Target(0.95, 0.20),
    "shaped-chain": Target(0.95, 0.05),
    "quadrant-reward": Target(0.95, 0.05),
    "random-truncation": Target(0.95, 0.05),
    "unobserved-key": Target(diagnostic_code="non_markov"),
    "inventory": Target(0.96, 0.05, 60),
    "inventory-box": Target(0.96, 0.05, 60),
    "inventory-stockout-fee": Target(0.95, 0.05, 60),
    "thin-wall-maze": Target(0.95, 0.05, 60),
}


def measure_seed(name, seed):
    """Return (meets the target, interval coverage, score, error, interval width, CPU seconds, peak megabytes)."""
    result, target = run_case(name, seed), TARGETS[name]
    scale = result["reference"] - result["random"]
    plans = zip(result["policies"], result["returns"], result["standard_errors"], strict=True)
    intervals = [score_interval(policy, achieved, scale, 2 * error) for policy, achieved, error in plans]
    coverage, width = np.mean(intervals, 0)
    score, error, cpu_seconds = result["score"], result["prediction_error"], result["seconds"]
    is_met = score >= target.min_score and error <= target.max_error and cpu_seconds <= target.max_cpu_seconds
    if target.diagnostic_code:
        is_met &= target.diagnostic_code in get_diagnostic_codes(result["model"]) and coverage == 1
    return is_met, coverage, score, error, width, cpu_seconds, get_process_cost()[1]


def main(options):
    headings = "seeds that meet it", "interval coverage", "score", "error", "interval width", "CPU s", "peak MB"
    table = Table("problem", "target: score, error", *headings)
    for name in filter_names(options, TARGETS):
        results, target = (
            np.array(map_in_new_processes(options, partial(measure_seed, name), list_seeds(options, 10))),
            TARGETS[name],
        )
        met_count, description = int(results[:, 0].sum()), f"{target.min_score}, {target.max_error}"
        figures = results[:, 1].mean(), *np.median(results[:, 2:], 0)
        table.print_row(name, target.diagnostic_code or description, f"{met_count}/{len(results)}", *figures)
        table.has_missed_target |= met_count < MIN_SUCCESS_FRACTION * len(results)
    return table.has_missed_target

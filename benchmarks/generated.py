"""Default settings on generated MDPs: regret, prediction error, value intervals and diagnostics."""

import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from common import Table, list_seeds
from generated_problems import generate_problem

import flambe_rl as fl

PROBLEM_COUNT = 200
MAX_REGRET, MAX_PREDICTION_ERROR = 0.05, 0.10  # on the scale from the worst policy to the best
MIN_SOLVED_FRACTION, MIN_COVERAGE, MAX_MEDIAN_WIDTH, MAX_DIAGNOSED_FRACTION = 0.99, 0.90, 0.15, 0.02
ROUNDING_TOLERANCE = 1e-4  # on the same scale; a deterministic problem may have an interval of width 0


class Result(NamedTuple):
    """`regret`, `prediction_error` and `interval_width` are fractions of the problem's `value_range`."""

    regret: float
    prediction_error: float
    is_covered: bool
    interval_width: float
    diagnostic_codes: tuple[str, ...]
    cpu_seconds: float

    @property
    def is_solved(self):
        return self.regret <= MAX_REGRET and abs(self.prediction_error) < MAX_PREDICTION_ERROR


def score_interval(policy, true_return, scale, tolerance=0.0):
    """Return whether `policy.value_interval` contains `true_return`, and its width divided by `scale`."""
    low, high = getattr(policy, "value_interval", None) or (np.nan, np.nan)
    margin = tolerance + ROUNDING_TOLERANCE * scale
    return bool(low - margin <= true_return <= high + margin), (high - low) / scale


def get_diagnostic_codes(model):
    return tuple(diagnostic.code for diagnostic in getattr(model, "diagnostics", ()))


def measure_problem(seed, **options):
    """Explore, plan and evaluate the problem of `seed`. `options` are keyword arguments of `fl.explore`."""
    problem, start_time = generate_problem(seed), time.process_time()
    model = fl.explore(
        problem.make_env, horizon=problem.horizon, steps=problem.traits.step_budget, seed=seed, **options
    )
    policy = model.plan()
    predicted, cpu_seconds = policy.value, time.process_time() - start_time
    achieved, scale = problem.compute_return(policy), problem.value_range
    errors = (problem.best_value - achieved) / scale, (predicted - achieved) / scale
    return Result(*errors, *score_interval(policy, achieved, scale), get_diagnostic_codes(model), cpu_seconds)


def main(options):
    traits = {seed: str(generate_problem(seed).traits) for seed in list_seeds(options, PROBLEM_COUNT)}
    selected = [seed for seed in traits if all(text in traits[seed] for text in options.only or ())]
    results, failures = [], Table("failed problem", "seed", "regret", "prediction error", "diagnostics")
    with ProcessPoolExecutor(options.jobs) as pool:  # the processes are reused, so each compiles once
        for seed, result in zip(selected, pool.map(measure_problem, selected), strict=True):
            results.append(result)
            if not result.is_solved:
                failures.print_row(traits[seed], str(seed), *result[:2], ", ".join(result.diagnostic_codes))
    solved, coverage = np.mean([(result.is_solved, result.is_covered) for result in results], 0)
    width = np.median([result.interval_width for result in results])
    diagnosed = np.mean([bool(result.diagnostic_codes) for result in results])
    cpu_seconds = [result.cpu_seconds for result in results]
    table = Table(f"over {len(results)} problems", "measured", "target")
    table.print_row(f"regret ≤ {MAX_REGRET} and prediction error < {MAX_PREDICTION_ERROR}", solved, MIN_SOLVED_FRACTION)
    table.print_row("the interval contains the true return", coverage, MIN_COVERAGE)
    table.print_row("median width of the interval", width, MAX_MEDIAN_WIDTH)
    table.print_row("models with diagnostics", diagnosed, MAX_DIAGNOSED_FRACTION)
    table.print_row("median CPU s", np.median(cpu_seconds), "")
    table.print_row("worst CPU s", max(cpu_seconds), "")
    is_calibrated = coverage >= MIN_COVERAGE and width < MAX_MEDIAN_WIDTH
    return not (solved >= MIN_SOLVED_FRACTION and is_calibrated and diagnosed < MAX_DIAGNOSED_FRACTION)

"""The minimum budget that opens the lock, by horizon, for FLAMBE and the baselines. Writes docs/horizons.svg."""

import itertools

from common import Table, filter_names, list_seeds, save_figure
from matplotlib.figure import Figure
from tasks import measure_opening_rate

from flambe_rl.comparison.algorithms import resolve_algorithm

# name: (algorithm, horizons, the first budget index to try). Budget k is 25 · 2^(k/2) episodes for each step.
ALGORITHMS = {
    "FLAMBE": ("flambe", (6, 12, 25, 50, 100), 2),
    "Rep-UCB": ("rep-ucb", (6, 12, 25), 3),
    "HOMER": ("homer", (6, 12, 25), 6),
    "LSVI-UCB, true features": ("lsvi-ucb", (6, 12, 25), 0),
}
BUDGET_COUNT = 12
# With their authors' code. docs/benchmarks.md gives the sources.
REFERENCE_BUDGETS = {
    "HOMER": {6: 12_100, 25: 200_000, 100: 3_700_000},
    "BRIEE": {6: 1750, 25: 132_000, 100: 3_200_000},
    "MusIK": {25: 73_000, 100: 1_210_000},
}


def is_lock_solved(algorithm, horizon, episodes, seed):
    env, env_args = "flambe_rl/Lock-v0", {"horizon": horizon, "combination_seed": seed}
    policy = resolve_algorithm(algorithm)(env, env_args=env_args, episodes=episodes, seed=seed)
    return measure_opening_rate(policy, env, seed, 500, env_args) >= 0.95


def find_min_budget(algorithm, horizon, first_index, seeds):
    """The first budget from `first_index` on with which all `seeds` open the lock, or NaN."""
    budgets = (int(horizon * 25 * 2 ** (k / 2)) for k in range(first_index, BUDGET_COUNT))
    return next(
        (n for n in budgets if all(is_lock_solved(algorithm, horizon, n, seed) for seed in seeds)), float("nan")
    )


def plot_budgets(min_budgets):
    figure = Figure((7.2, 3.9), layout="constrained")
    axes, color_cycle = figure.subplots(), (f"C{i}" for i in itertools.count(1))
    colors = {name: next(color_cycle) for name in dict.fromkeys([*REFERENCE_BUDGETS, *ALGORITHMS])} | {"FLAMBE": "C0"}
    for name, points in REFERENCE_BUDGETS.items():
        axes.loglog(*zip(*points.items(), strict=True), "s--", color=colors[name], label=f"{name}, its authors' code")
    for name, points in min_budgets.items():
        style = {"linewidth": 3, "label": "FLAMBE"} if name == "FLAMBE" else {"linewidth": 1, "label": f"{name} (ours)"}
        axes.loglog(*zip(*points.items(), strict=True), "o-", color=colors[name], markersize=4, **style)
    axes.set(xlabel="horizon", ylabel="episodes to open the lock")
    ticks = ALGORITHMS["FLAMBE"][1]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    save_figure(figure, "horizons.svg")


def main(options):
    horizons, min_budgets = ALGORITHMS["FLAMBE"][1], {}
    table = Table("algorithm", *(f"H={horizon}" for horizon in horizons))
    for name in filter_names(options, ALGORITHMS):
        algorithm, measured_horizons, first_index = ALGORITHMS[name]
        min_budgets[name] = {
            horizon: find_min_budget(algorithm, horizon, first_index, list_seeds(options, 3))
            for horizon in measured_horizons
        }
        table.print_row(name, *(min_budgets[name].get(horizon, "") for horizon in horizons))
    if not options.only:
        plot_budgets(min_budgets)

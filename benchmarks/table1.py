"""The measured columns that docs/comparison.md sets beside the paper's Table 1."""

from common import Table, filter_names, list_seeds

import flambe_rl as fl
from flambe_rl.comparison import ALGORITHM_NAMES
from flambe_rl.comparison.plot import MEASURES
from flambe_rl.comparison.results import format_measure

# name: (id, env arguments, the argument that draws the env, budgets in episodes). The smallest budget is too little
# for FLAMBE, so that it shows what knowing the features, the classes or the reward is worth.
TASKS = {
    "lock": ("Lock-v0", {"horizon": 6}, "combination_seed", (300, 1000, 5000)),
    "separable": ("SeparableLock-v0", {"horizon": 6}, "combination_seed", (300, 1000, 5000)),
    "simplex": ("SimplexLock-v0", {"horizon": 6}, "combination_seed", (300, 1000, 5000)),
    "low-rank": ("LowRankLock-v0", {"horizon": 8}, "seed", (300, 1000, 5000)),
    "random": ("RandomSimplex-v0", {"horizon": 4}, "seed", (200, 600, 2000)),
}


def print_task_table(name, options):
    """Prints one task's table, and returns the cells that crashed."""
    env, env_args, seed_argument, budgets = TASKS[name]
    env, env_args = f"flambe_rl/{env}", env_args | {seed_argument: options.first_seed}
    common_arguments = {
        "env_args": env_args,
        "seeds": list_seeds(options, 3),
        "workers": options.jobs,
        "evaluation_episodes": 4000,
    }
    comparisons = [fl.compare(env, ALGORITHM_NAMES, episodes=n, **common_arguments) for n in budgets]
    columns = [*((i, "mean_return") for i in range(len(budgets))), (-1, "steps"), (-1, "cpu_seconds")]
    print(f"\n`{env}`, {', '.join(f'{key}={value}' for key, value in env_args.items())}")
    table = Table("algorithm", *(f"{MEASURES[measure]} at {budgets[i]:,}" for i, measure in columns))
    for rows in zip(*(comparison.results for comparison in comparisons), strict=True):
        if any(row["seeds"] for row in rows):
            table.print_row(rows[0]["algorithm"], *(format_measure(rows[i], measure) for i, measure in columns))
    return [cell for comparison in comparisons for cell in comparison.failed]


def main(options):
    return bool([cell for name in filter_names(options, TASKS) for cell in print_task_table(name, options)])

"""Criterion (1) against the number of episodes, on MDPs that need features of both signs. Writes docs/scaling.svg."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
from common import Table, list_seeds, save_figure

import flambe_rl as fl

EPISODE_BUDGETS = (2000, 6000, 20_000, 60_000, 200_000)
MDPS = {
    "Proposition 2 (n=6, rank 10)": (fl.envs.proposition_2, 10),
    "random signed (rank 3)": (fl.envs.random_signed, 3),
}
LEARNERS = {
    "defaults": lambda rank: {},
    "signed": lambda rank: {"classes": fl.Signed(), "rank": rank},
    "simplex": lambda rank: {"classes": fl.Factored(), "rank": rank},
}


def measure_model_error(mdp, learner, episodes, seed):
    make_env, rank = MDPS[mdp]
    unbounded_schedule = fl.Adaptive(visits=10**9)  # so that each run spends its whole budget
    model = fl.explore(
        lambda: make_env(seed=seed),
        episodes=episodes,
        seed=seed,
        schedule=unbounded_schedule,
        **LEARNERS[learner](rank),
    )
    return fl.analysis.model_error(make_env(seed=seed), model).max()


def compute_best_simplex_error(seed, restart_count=50):
    """On Proposition 2's MDP at d=10 with no sampling error: the best of many runs of EM on the true kernel."""
    env, rng = fl.envs.proposition_2(seed=seed), np.random.default_rng(seed)
    phi, mu = rng.dirichlet(np.ones(10), (restart_count, 3, 45)), rng.dirichlet(np.ones(15), (restart_count, 3, 10))
    for _ in range(2000):
        ratio = env.kernel.reshape(3, 45, 15) / (phi @ mu + 1e-30)
        phi, mu = phi * (ratio @ mu.mT), mu * (phi.mT @ ratio)
        mu /= mu.sum(-1, keepdims=True)
    return np.min([fl.analysis.model_error(env, fit.reshape(env.kernel.shape)) for fit in phi @ mu], 0).max()


def main(options):
    grid_axes = MDPS, LEARNERS, EPISODE_BUDGETS, list_seeds(options, 1)
    with ProcessPoolExecutor(options.jobs) as pool:
        errors = np.reshape(
            list(pool.map(measure_model_error, *zip(*product(*grid_axes), strict=True))),
            [len(axis) for axis in grid_axes],
        )

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    table = Table("MDP", "class", *(f"{n:,}" for n in EPISODE_BUDGETS), "slope")
    for mdp, panel, curves in zip(MDPS, panels, errors.mean(-1), strict=True):
        for learner, curve in zip(LEARNERS, curves, strict=True):
            slope = np.polyfit(np.log(EPISODE_BUDGETS), np.log(curve), 1)[0]
            table.print_row(mdp, learner, *curve, f"{slope:.2f}")
            panel.loglog(EPISODE_BUDGETS, curve, "o-", label=learner)
        panel.loglog(
            EPISODE_BUDGETS,
            0.7 * curves[1, 0] * np.sqrt(EPISODE_BUDGETS[0] / np.array(EPISODE_BUDGETS)),
            "k:",
            label="1/√n",
        )
        panel.set(title=mdp, xlabel="episodes")
    best_error = np.mean([compute_best_simplex_error(seed) for seed in grid_axes[-1]])
    print(f"\nThe best simplex fit to Proposition 2's true kernel: {best_error:.3f}")
    panels[0].set_ylabel("worst-policy TV error")
    panels[0].legend()
    save_figure(figure, "scaling.svg")

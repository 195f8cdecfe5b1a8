"""The benchmarks patch library internals, so a rename in the library must not disable them unnoticed."""

from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import ablations
import numpy as np
import pytest
from chain_envs import Chain

import flambe_rl as fl


@pytest.mark.parametrize("name", sorted(path.stem for path in Path(ablations.__file__).parent.glob("*.py")))
def test_benchmark_module_imports(name):
    import_module(name)


def compute_run_signature(env, **arguments):
    """The actions taken, the model's μ, and the plan's value and actions."""
    model = fl.explore(env, **arguments)
    mu_sums = [(dynamics.outcomes.mu @ dynamics.outcomes.x.astype(float)).sum() for dynamics in model.mdp.steps]
    policy = model.plan()
    planned_actions = [int(policy(cell, 0)) for cell in range(48)] if env == "CliffWalking-v1" else None
    return np.ravel(model.transitions.action).tolist(), mu_sums, policy.value, planned_actions


LOCK_RUN = {"env": "flambe_rl/DistractorLock-v0", "env_args": {"horizon": 4, "actions": 3}, "episodes": 300}
LOCK_RUN |= {"classes": fl.Gaussian(), "seed": 1}  # a seed with enough rounds for every patch to take effect
RUNS_BY_ABLATION = {
    "no episodes that avoid termination": {"env": ablations.TerminationSwitchEnv, "episodes": 100},
    "no distrust of untried actions": {"env": "CliffWalking-v1", "horizon": 20, "steps": 60},
    "coverage in arriving latents only": {"env": Chain, "episodes": 200, "stationary": False},
}


# This one has an effect only after a fit has missed a latent. "coverage in arriving latents only" tests its patch.
UNTESTED_ABLATIONS = {"coverage in φ's own states only"}
PATCHED_ABLATIONS = {name for name, (_, patchers, _) in ablations.ABLATIONS.items() if patchers}


@pytest.mark.parametrize("name", sorted(PATCHED_ABLATIONS - UNTESTED_ABLATIONS))
def test_ablation_changes_run(name):
    arguments = RUNS_BY_ABLATION.get(name, LOCK_RUN)
    baseline_signature = compute_run_signature(**arguments)
    with ExitStack() as stack:
        for patcher in ablations.ABLATIONS[name][1]:
            stack.enter_context(patcher)
        assert compute_run_signature(**arguments) != baseline_signature

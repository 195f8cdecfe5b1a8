"""The algorithms that can be compared, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

from flambe_rl import baselines
from flambe_rl.baselines.base import Options
from flambe_rl.comparison import ALGORITHM_NAMES
from flambe_rl.runs.launch import explore
from flambe_rl.simulation.opening import EnvLike

# (env, **Options) -> a policy with the `episodes` and `steps` that it took, as `baselines.Learned` has
Algorithm = Callable[..., Any]

NUMPY_ONLY_ALGORITHMS = ("olive", "witness", "lsvi-ucb")  # these run without importing JAX


def run_flambe(env: EnvLike, **options: Unpack[Options]) -> Any:
    """Explore without the reward, then plan for it."""
    model = explore(env, **options)
    policy: Any = model.plan()
    policy.episodes, policy.steps = model.summary.episodes, model.summary.steps
    return policy


def resolve_algorithm(algorithm: str | Algorithm) -> Algorithm:
    if callable(algorithm):
        return algorithm
    return run_flambe if algorithm == "flambe" else getattr(baselines, algorithm.replace("-", "_"))


def label_algorithms(algorithms: str | Iterable[str] | Mapping[str, str | Algorithm]) -> dict[str, str | Algorithm]:
    """Validate `algorithms`, and map the label of each in the results to its name or function."""
    if isinstance(algorithms, Mapping):
        pairs = list(algorithms.items())
    else:
        names = [name.strip() for name in algorithms.split(",")] if isinstance(algorithms, str) else algorithms
        pairs = [(name, name) for name in names]
    if not pairs:
        raise ValueError(f"name at least one algorithm of {', '.join(ALGORITHM_NAMES)}")
    for index, (label, algorithm) in enumerate(pairs):
        if not isinstance(label, str):
            raise TypeError(f"give algorithms by name, or as {{label: function}}, but got {label!r}")
        if not (callable(algorithm) or algorithm in ALGORITHM_NAMES):
            raise ValueError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHM_NAMES)}")
        if label in dict(pairs[:index]):
            raise ValueError(f"the algorithm {label!r} is named twice")
    return dict(pairs)

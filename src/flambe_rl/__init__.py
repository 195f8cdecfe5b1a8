"""FLAMBE: explore without rewards, learn a low rank model, then plan for any reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flambe_rl import analysis, envs
from flambe_rl.analysis.audit import Audit, audit
from flambe_rl.data.table import Batch
from flambe_rl.data.transitions import Transitions
from flambe_rl.diagnostics.findings import Diagnostic
from flambe_rl.envs.finite import FiniteMDP
from flambe_rl.evaluate import Evaluation, evaluate
from flambe_rl.fit import fit
from flambe_rl.model import Model, load
from flambe_rl.models.base import Context, Dynamics, FunctionClass, Outcomes, Sampler
from flambe_rl.models.factored import Factored
from flambe_rl.models.finite import Finite
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.interpolated import Interpolated
from flambe_rl.models.neural import Neural
from flambe_rl.models.prototypes import Prototypes
from flambe_rl.models.signed import Signed
from flambe_rl.models.survey import Survey
from flambe_rl.models.tabular import Tabular
from flambe_rl.planning.elliptical import Elliptical
from flambe_rl.planning.lsvi import lsvi_ucb
from flambe_rl.planning.planner import Planner
from flambe_rl.planning.policy import Policy
from flambe_rl.planning.simplex import Simplex
from flambe_rl.runs.launch import explore
from flambe_rl.schedules.adaptive import Adaptive
from flambe_rl.schedules.levels import LevelByLevel
from flambe_rl.schedules.paper import Paper
from flambe_rl.summary import Progress, Summary
from flambe_rl.wrappers import FeatureObservation

if TYPE_CHECKING:
    from flambe_rl import baselines, report
    from flambe_rl.comparison.grid import compare
    from flambe_rl.comparison.results import Comparison

__version__ = "0.1.0"

__all__ = [
    "Adaptive",
    "Audit",
    "Batch",
    "Comparison",
    "Context",
    "Diagnostic",
    "Dynamics",
    "Elliptical",
    "Evaluation",
    "Factored",
    "FeatureObservation",
    "Finite",
    "FiniteMDP",
    "FunctionClass",
    "Gaussian",
    "Interpolated",
    "LevelByLevel",
    "Model",
    "Neural",
    "Outcomes",
    "Paper",
    "Planner",
    "Policy",
    "Progress",
    "Prototypes",
    "Sampler",
    "Signed",
    "Simplex",
    "Summary",
    "Survey",
    "Tabular",
    "Transitions",
    "analysis",
    "audit",
    "baselines",
    "compare",
    "envs",
    "evaluate",
    "explore",
    "fit",
    "load",
    "lsvi_ucb",
    "report",
]


def __getattr__(name: str) -> Any:
    """Imports what most runs do not need on first use, so that commands start sooner."""
    if name in ("baselines", "report"):
        return import_module(f"flambe_rl.{name}")
    if name in ("compare", "Comparison"):
        return getattr(import_module("flambe_rl.comparison.grid"), name)
    raise AttributeError(f"module 'flambe_rl' has no attribute {name!r}")

"""The names under which run.json stores built-in function classes, schedules and planners.

The keys are part of the file format: a resume compares them, so they stay the same when a class is renamed.
"""

from flambe_rl.models.factored import Factored
from flambe_rl.models.finite import Finite
from flambe_rl.models.gaussian import Gaussian
from flambe_rl.models.interpolated import Interpolated
from flambe_rl.models.neural import Neural
from flambe_rl.models.prototypes import Prototypes
from flambe_rl.models.signed import Signed
from flambe_rl.models.tabular import Tabular
from flambe_rl.planning.elliptical import Elliptical
from flambe_rl.planning.planner import Planner
from flambe_rl.planning.simplex import Simplex
from flambe_rl.schedules.adaptive import Adaptive
from flambe_rl.schedules.levels import LevelByLevel
from flambe_rl.schedules.paper import Paper

STORED_TYPES: dict[str, type] = {
    "Factored": Factored,
    "Finite": Finite,
    "Gaussian": Gaussian,
    "Interpolated": Interpolated,
    "Neural": Neural,
    "Prototypes": Prototypes,
    "Signed": Signed,
    "Tabular": Tabular,
    "Adaptive": Adaptive,
    "LevelByLevel": LevelByLevel,
    "Paper": Paper,
    "Elliptical": Elliptical,
    "Simplex": Simplex,
}
# Planners with default arguments are stored under these names, which are also the choices of `--planner`.
PLANNERS: dict[str, Planner] = {"elliptical": Elliptical(), "simplex": Simplex()}


def get_stored_name(value_type: type) -> str:
    """The declared name of a built-in type, and the Python name of any other type."""
    return next((name for name, stored_type in STORED_TYPES.items() if stored_type is value_type), value_type.__name__)

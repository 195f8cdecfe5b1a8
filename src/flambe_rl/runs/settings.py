"""A run's settings: their defaults, their form in JSON, and whether a resume agrees with them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flambe_rl.credentials import redact_value
from flambe_rl.device import get_device_name
from flambe_rl.explore import Exploration
from flambe_rl.learning.selection import DEFAULT_CLASSES, validate_classes
from flambe_rl.model import Model
from flambe_rl.models.base import FunctionClass
from flambe_rl.planning.elliptical import Elliptical
from flambe_rl.planning.planner import Planner
from flambe_rl.runs.description import describe_value
from flambe_rl.runs.env_args import (
    find_changed_keys,
    format_env_args,
    has_env_id,
    is_literal,
    parse_env_args,
    restore_env_args,
)
from flambe_rl.runs.stored_names import PLANNERS, STORED_TYPES
from flambe_rl.schedules.adaptive import Adaptive
from flambe_rl.schedules.base import Schedule
from flambe_rl.schedules.levels import LevelByLevel
from flambe_rl.simulation.budget import Budget
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.simulation.simulator import Simulator
from flambe_rl.validation import validate_instance, validate_integer

DEFAULT_VISITS = 256  # with no budget given: a moderate accuracy
VERSIONED_PACKAGES = ("flambe-rl", "gymnasium", "jax", "numpy", "scipy")
_SCALAR_OPTIONS = ("horizon", "episodes", "steps", "seed", "rank", "stationary", "num_envs")


def restore_classes(stored_settings: Mapping[str, Any]) -> list[FunctionClass] | None:
    """The function classes in the settings of a run. None unless all are built in and have literal arguments."""
    default_types = set(map(type, DEFAULT_CLASSES))
    class_types = {name: class_type for name, class_type in STORED_TYPES.items() if class_type in default_types}
    try:
        calls: list[Any] = [ast.parse(text, mode="eval").body for text in stored_settings["classes"]]
        return [
            class_types[call.func.id](**{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})
            for call in calls
        ]
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Settings:
    """The arguments of `explore` that decide the model. None is a value that `fill_defaults` fills in."""

    env: EnvLike
    env_args: Mapping[str, Any] | None
    horizon: int | None
    episodes: int | None
    steps: int | None
    seed: Any
    rank: int | None
    stationary: bool | None
    planner: Any
    schedule: Any
    classes: Any
    memory: int
    num_envs: int | None

    def matches_stored(self, stored_settings: dict[str, Any]) -> bool:
        """Whether the env and the scalar options that were given have the values in the settings of a run."""
        requested_pairs = format_env_args(self.env_args or {})
        return (
            (not isinstance(self.env, str) or has_env_id(stored_settings, self.env))
            and all(getattr(self, name) in (None, stored_settings.get(name)) for name in _SCALAR_OPTIONS)
            and not set(self.env_args or {}) & set(find_changed_keys(stored_settings["env_args"], requested_pairs))
        )

    def fill_defaults(self, stored_settings: dict[str, Any], start: Model | None) -> Settings:
        """Replace each None from `stored_settings` of the run to resume, else from `start`, else by its default."""
        stored_values = {name: stored_settings.get(name) for name in _SCALAR_OPTIONS}
        stored_values["planner"] = PLANNERS.get(stored_settings.get("planner", ""))
        stored_values["classes"] = restore_classes(stored_settings) or DEFAULT_CLASSES
        settings = self._replace_unset(**stored_values)
        if has_env_id(stored_settings, self.env):
            settings = replace(settings, env_args=restore_env_args(stored_settings, self.env_args))
        if start:
            settings = settings._replace_unset(horizon=start.horizon, rank=start.fixed_rank)
        schedule = Adaptive(DEFAULT_VISITS) if settings.episodes is None and settings.steps is None else Adaptive()
        settings = settings._replace_unset(seed=0, planner=Elliptical(), schedule=schedule)
        if validate_instance(settings.schedule, Schedule).refits_all_steps:
            settings = settings._replace_unset(stationary=False)  # as in the paper
        if not stored_settings:  # a run that has begun keeps its planner
            _validate_planner_arguments(settings.planner, settings.schedule)
        return replace(
            settings,
            classes=validate_classes(settings.classes),
            memory=validate_integer("memory", settings.memory, 2**16),
        )

    def _replace_unset(self, **values: Any) -> Settings:
        return replace(self, **{name: item for name, item in values.items() if getattr(self, name) is None})

    def get_usable_classes(self) -> list[FunctionClass]:
        supports_signed = validate_instance(self.planner, Planner).supports_signed_features
        usable = [function_class for function_class in self.classes if supports_signed or not function_class.is_signed]
        if not usable:
            raise ValueError("features of both signs need the elliptical planner")
        return usable

    def to_json_dict(self, run: Exploration, simulator: Simulator) -> dict[str, Any]:
        """As in run.json, for a run that is about to begin."""
        learner = run.learner
        episodes, steps = Budget.from_limits(self.episodes, self.steps).limits
        return {
            **describe_env(self.env, self.env_args),
            "lanes": simulator.count_envs(sys.maxsize),
            "num_envs": self.num_envs and int(self.num_envs),
            "horizon": learner.store.horizon,
            "episodes": episodes,
            "steps": steps,
            "seed": learner.seed,
            "start": len(learner.store) or None,
            "rank": learner.rank,
            "stationary": None if self.stationary is None else bool(self.stationary),
            "planner": next(
                (name for name in PLANNERS if PLANNERS[name] == self.planner), describe_value(self.planner)
            ),
            "schedule": describe_value(self.schedule),
            "classes": list(map(describe_value, self.classes)),
            "memory": self.memory,
            **describe_platform(),
        }


def describe_env(env: EnvLike, env_args: Mapping[str, Any] | None) -> dict[str, Any]:
    """As in run.json. `env` is None unless the commands can build the env again from its id and `env_args`."""
    pairs = format_env_args(env_args or {})
    if isinstance(env, str):
        return {"env": env if all(map(is_literal, pairs)) else None, "env_args": pairs, "form": env}
    return {"env": None, "env_args": pairs, "form": "a factory" if callable(env) else "an env object"}


def describe_platform() -> dict[str, Any]:
    """What a model's last bits depend on besides the settings."""
    from importlib.metadata import version

    python = ".".join(map(str, sys.version_info[:3]))
    return {
        "device": get_device_name(),
        "versions": {"python": python, **{name: version(name) for name in VERSIONED_PACKAGES}},
    }


def validate_same_settings(stored_settings: dict[str, Any], current_settings: dict[str, Any], path: Path) -> None:
    """Raise unless `current_settings` equals `stored_settings` in every setting that both have."""
    old, new = (
        {
            **settings,
            "env": settings.get("form", settings["env"]),
            "env_args": redact_value(parse_env_args(settings["env_args"])),
        }
        for settings in (stored_settings, current_settings)
    )
    if classes := restore_classes(stored_settings):  # with the defaults of any arguments that were added since
        old["classes"] = list(map(describe_value, classes))
    new["start"] = new["start"] or old.get("start")  # it need not be given again: the checkpoints hold it
    old["horizon"] = old["horizon"] or new["horizon"]  # None is the env's own
    ignored_keys = ("form", "device", "versions")
    if keys := [key for key in new if key in old and key not in ignored_keys and old[key] != new[key]]:
        differences = "; ".join(f"{key} was {old[key]}, but is now {new[key]}" for key in keys)
        advice = f"; for another budget, begin a new run with --start {path}" if {"episodes", "steps"} & {*keys} else ""
        raise ValueError(f"cannot resume {path} with other settings: {differences}{advice}")


def _validate_planner_arguments(planner: Planner, schedule: Schedule) -> None:
    """Raise ValueError if `planner` has arguments for `cover`, which `schedule` never calls."""
    has_arguments = type(planner) is Elliptical and planner != Elliptical()
    if has_arguments and type(schedule) in (Adaptive, LevelByLevel):
        raise ValueError(
            f"beta and samples of {planner} have no effect under {type(schedule).__name__}; "
            "pass schedule=Paper(n, rounds), or planner=Elliptical()"
        )

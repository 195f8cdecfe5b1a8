"""The data that `explore(start=)` and `fit` begin with: a model, transitions, a run directory or a data file."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from flambe_rl.data.spaces import Codec
from flambe_rl.data.transitions import Transitions
from flambe_rl.model import Model
from flambe_rl.runs.directory import RunDirectory
from flambe_rl.runs.env_args import find_changed_keys, format_env_args, get_env_id, has_env_id, restore_env_args
from flambe_rl.validation import validate_instance

StartLike = Model | Transitions | str | PathLike[str]


@dataclass(frozen=True)
class Start:
    source: Transitions | Path  # a path is a data file, which is read once the env's spaces are known
    model: Model | None = None  # whose budget usage, horizon and fixed rank carry over
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, if the data come from one

    @classmethod
    def read(cls, start: StartLike, load_model: bool = True) -> Start:
        if isinstance(start, Model):
            if start.transitions is None:
                raise ValueError(
                    "the model was saved without its data; to continue from it, use save(path, transitions=True)"
                )
            return cls(start.transitions, start)
        if not isinstance(start, str | PathLike):
            return cls(validate_instance(start, Transitions))
        directory = RunDirectory(Path(start))
        if not directory.has_run:
            return cls(directory.path)
        model = directory.load_model() if load_model and directory.has_model else None
        return cls(directory.load_transitions(), model, directory.read_settings(missing_ok=True))

    def get_env_args(self, env: object, overrides: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """The run's env arguments updated with `overrides` if `env` is the run's id, and otherwise `overrides`."""
        return restore_env_args(self.settings, overrides) if has_env_id(self.settings, env) else overrides

    def load_transitions(self, codec: Codec | None = None) -> Transitions:
        """The data. With the `codec` of an env, a `ValueError` reports data of other spaces."""
        if isinstance(self.source, Path):
            return Transitions.load(
                self.source, *((codec.observation.to_space(), codec.action.to_space()) if codec else ())
            )
        if codec:
            codec.validate_compatible(self.source.log.codec)
        return self.source

    def warn_if_env_differs(self, env: object, env_args: Mapping[str, Any] | None) -> None:
        """The data stay in the model, which is right only if the dynamics and rewards are unchanged."""
        stored_id = get_env_id(self.settings)
        if not (stored_id and isinstance(env, str)):
            return
        if not has_env_id(self.settings, env):
            change = f"are from {stored_id}, not {env}"
        elif keys := find_changed_keys(self.settings["env_args"], format_env_args(env_args or {})):
            change = f"were collected with another value of {', '.join(keys)}"
        else:
            return
        warnings.warn(
            f"the run's transitions {change}; the model is fitted to them, so it is wrong if this changes the env's "
            "dynamics or rewards",
            stacklevel=3,
        )

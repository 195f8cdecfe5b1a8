"""Env arguments as KEY=VALUE text: on the command line, and in run.json, where credentials are redacted."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping
from typing import Any

from flambe_rl.credentials import REDACTED, redact_value
from flambe_rl.runs.description import describe_value

_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_value(text: str) -> Any:
    """A Python literal if `text` is one, and `text` otherwise."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the parser's warnings quote parts of the text
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _KEYWORDS.get(text.lower(), text)


def describe_malformed_pair(pair: str) -> str:
    """For an error message. It omits all but the key, since the rest may be a credential."""
    match = re.match(r"\s*([\w.-]+)\s*[=:\s]", pair)
    return f"a malformed argument for the key {match[1]!r}" if match else "an argument with no key or no '='"


def parse_env_args(pairs: list[str]) -> dict[str, Any]:
    """Env arguments from KEY=VALUE pairs."""
    env_args: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not (separator and key.isidentifier()):
            raise ValueError(f"--env-arg takes KEY=VALUE, as in horizon=10, but got {describe_malformed_pair(pair)}")
        env_args[key] = parse_value(text)
    return env_args


def format_env_args(env_args: Mapping[str, Any]) -> list[str]:
    """KEY=VALUE pairs, with credentials redacted."""
    return [f"{key}={describe_value(value)}" for key, value in redact_value(env_args).items()]


def redact_pairs(pairs: list[str]) -> list[str]:
    """Stored KEY=VALUE pairs without the credentials that an earlier release wrote into them."""
    parsed = (parse_env_args([pair]) for pair in pairs)
    return [
        pair if redact_value(entry) is entry else format_env_args(entry)[0]
        for pair, entry in zip(pairs, parsed, strict=True)
    ]


def is_literal(pair: str) -> bool:
    """Whether `parse_env_args` restores the value that `format_env_args` wrote as `pair`."""
    text = pair.partition("=")[2]
    return describe_value(parse_value(text), exact=True) == text


def get_env_id(stored_settings: Mapping[str, Any]) -> str | None:
    """The env id in the settings of a run, also if its arguments are not literals."""
    form = stored_settings.get("form")
    return stored_settings.get("env") or (None if form in ("a factory", "an env object") else form)


def has_env_id(stored_settings: Mapping[str, Any], env: object) -> bool:
    """Whether `env` is the id in the settings of a run, with or without its `module:` prefix."""
    stored_id = get_env_id(stored_settings)
    return bool(stored_id and isinstance(env, str) and stored_id.rpartition(":")[2] == env.rpartition(":")[2])


def restore_env_args(stored_settings: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The env arguments in the settings of a run, updated key by key with `overrides`.

    Raises:
        ValueError: `overrides` lacks an argument that the run did not store: a credential or a non-literal value.
    """
    overrides = overrides or {}
    omitted = {
        key: pair for pair in stored_settings["env_args"] for key in parse_env_args([pair]) if key not in overrides
    }
    if keys := [key for key, pair in omitted.items() if REDACTED in pair]:
        options = " ".join(f"--env-arg {key}=VALUE" for key in keys)
        raise ValueError(f"the run does not store the credentials in {', '.join(keys)}; pass {options} (or env_args)")
    if stored_settings["env"] is None and (keys := [key for key, pair in omitted.items() if not is_literal(pair)]):
        raise ValueError(
            f"the run does not store {', '.join(keys)}, since the value is no literal; pass it in env_args"
        )
    return parse_env_args(stored_settings["env_args"]) | dict(overrides)


def find_changed_keys(old_pairs: list[str], new_pairs: list[str]) -> list[str]:
    """The keys whose values differ in more than their credentials."""
    old, new = (redact_value(parse_env_args(pairs)) for pairs in (old_pairs, new_pairs))
    return [key for key in old | new if key not in old or key not in new or old[key] != new[key]]

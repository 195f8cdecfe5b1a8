"""Settings as text that is equal in every process: readable for run.json, or exact for the comparison cache."""

from __future__ import annotations

import hashlib
import io
import re
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import cloudpickle
import numpy as np

from flambe_rl.credentials import find_secrets, get_attributes, redact_text, redact_value
from flambe_rl.planning.snapshot import LIBRARY_DIRECTORIES
from flambe_rl.runs.stored_names import get_stored_name

MAX_DESCRIPTION_DEPTH = 8  # nesting levels; the limit also terminates reference cycles
_SCALAR_TYPES = (type(None), bool, int, float, str)
# Installed packages and this library: the imports of their modules are not followed.
_UNFOLLOWED_DIRECTORIES = (*LIBRARY_DIRECTORIES, str(Path(__file__).parents[1]))


def describe_value(item: Any, exact: bool = False, depth: int = MAX_DESCRIPTION_DEPTH) -> str:
    """Like `repr`, with a digest for an array, the name for a function or class, and credentials redacted.

    With `exact`, credentials are kept, and any object other than a literal is a digest of its state and its code.
    Such a description must not be stored, except as a salted, slow digest.
    """
    describe = partial(describe_value, exact=exact, depth=depth - 1)
    name = get_stored_name(type(item))
    item = item if exact else redact_value(item)
    if type(item) in _SCALAR_TYPES:
        return repr(item)
    if exact and not (depth and type(item) in (list, tuple, dict, set)):
        return _digest_object(item)
    if not depth or hasattr(item, "__qualname__"):
        return getattr(item, "__qualname__", name)
    if isinstance(item, np.generic):
        return describe(item.item())
    if isinstance(item, list | tuple):
        elements = ", ".join(map(describe, item))
        return f"[{elements}]" if isinstance(item, list) else f"({elements}{',' * (len(item) == 1)})"
    if isinstance(item, dict):
        return f"{{{', '.join(f'{describe(key)}: {describe(item[key])}' for key in item)}}}"
    if isinstance(item, set | frozenset):
        return f"{{{', '.join(sorted(map(describe, item)))}}}"
    if hasattr(item, "__array__"):
        array = np.asarray(item)
        content = describe(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return f"<{array.dtype} array of shape {array.shape}, {hashlib.sha256(content).hexdigest()[:16]}>"
    if is_dataclass(item) or type(item).__repr__ is object.__repr__:
        attributes: Mapping[str, Any] = redact_value(get_attributes(item))
        return f"{name}({', '.join(f'{key}={describe(attribute)}' for key, attribute in attributes.items())})"
    return redact_text(redact_value(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(item))), find_secrets(item))


def _digest_object(item: Any) -> str:
    content = io.BytesIO()
    try:
        _CodePickler(content).dump(item)
    except Exception:  # it cannot be distinguished from another object, so it must never match one
        return f"<unique {uuid4().hex}>"
    return f"<sha256 {hashlib.sha256(content.getvalue()).hexdigest()}>"


def _get_source_path(module_name: Any) -> str | None:
    """None for the main script, whose other lines, such as the seeds of a comparison, must not count as code."""
    path = getattr(sys.modules.get(module_name), "__file__", None) if isinstance(module_name, str) else None
    return path if module_name != "__main__" and isinstance(path, str) and Path(path).is_file() else None


def _digest_sources(module_name: str) -> str:
    """A digest of the module's file and, for a user's module, of the user's modules that it imports."""
    digests, pending = dict[str, str](), [module_name]
    while pending:
        name = pending.pop()
        path = _get_source_path(name)
        if name in digests or not path or not path.endswith(".py"):
            continue
        is_library = path.startswith(_UNFOLLOWED_DIRECTORIES)
        if name == module_name or not is_library:
            digests[name] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        for value in () if is_library else list(vars(sys.modules[name]).values()):
            if isinstance(value, ModuleType | type | FunctionType):
                pending.append(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return " ".join(sorted(digests.values()))


class _CodePickler(cloudpickle.Pickler):
    """Writes the code of functions, classes and modules where pickle writes a name. The output is never loaded."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):  # without file name and line numbers
            return str, (item.co_name,), (item.co_code, item.co_consts, item.co_names, item.co_varnames)
        if isinstance(item, ModuleType):
            return str, (f"{item.__name__} {_digest_sources(item.__name__)}",)
        if not isinstance(item, type | FunctionType) or item.__module__ == "builtins":
            return super().reducer_override(item)
        name, module = f"{item.__module__}:{item.__qualname__}", sys.modules.get(item.__module__)
        is_script = item.__module__ == "__main__" or "<" in item.__qualname__ or module is None
        if isinstance(item, FunctionType):
            # The bytecode counts besides the file, which may have been edited since it was imported.
            state = module, item.__code__, item.__defaults__, item.__kwdefaults__
            return super().reducer_override(item) if is_script else (str, (name,), state)
        members = {
            key: member
            for key, member in vars(item).items()
            if isinstance(member, FunctionType)
            or (not key.startswith(("__", "_abc_")) and (is_script or type(member) in _SCALAR_TYPES))
        }
        return str, (name,), (module, item.__bases__, members)

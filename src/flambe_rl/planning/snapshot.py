"""Copies of a user's function that later changes to its variables do not reach."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterator
from copy import copy
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

MAX_DEPTH = 16  # of references that are followed; deeper objects stay shared
LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A class that defines one of these manages a resource or an identity, which a copy of its attributes would break.
_LIFECYCLE_METHODS = ("__del__", "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__deepcopy__", "close")


def snapshot_value(value: Any, memo: dict[int, Any] | None = None, depth: int = MAX_DEPTH) -> Any:
    """Copy `value` with all that it refers to: closure cells, globals, defaults, containers, arrays and attributes.

    Unlike `copy.deepcopy`, this copies functions, and never reconstructs an object. Modules, classes and objects
    that manage a resource stay shared with the original.
    """
    memo = {} if memo is None else memo
    if id(value) in memo or not depth:
        return memo.get(id(value), value)
    copy_child = partial(snapshot_value, memo=memo, depth=depth - 1)
    result: Any = value
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        result = value.copy(order="K")
    elif isinstance(value, FunctionType):
        result = _snapshot_function(value, memo, copy_child)
    elif isinstance(value, MethodType):
        result = MethodType(copy_child(value.__func__), copy_child(value.__self__))
    elif type(value) is partial:
        keywords = {name: copy_child(item) for name, item in value.keywords.items()}
        result = partial(copy_child(value.func), *map(copy_child, value.args), **keywords)
    elif type(value) in (list, tuple, set):
        result = type(value)(map(copy_child, value))
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make(map(copy_child, value))
    elif isinstance(value, dict):
        result = memo[id(value)] = copy(value)
        result.clear()
        for key, item in value.items():
            result[copy_child(key)] = copy_child(item)
    elif _is_plain_object(value):
        result = memo[id(value)] = copy(value)
        vars(result).update({name: copy_child(item) for name, item in vars(value).items()})
    if result is not value:
        memo[id(value)] = result
    return result


def _is_plain_object(value: Any) -> bool:
    """Whether the attributes of `value` are all of its state. This library's own objects are immutable."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if isinstance(value, type | ModuleType) or kind.__module__.startswith("flambe_rl."):
        return False
    has_lifecycle = any(getattr(kind, name, None) is not getattr(object, name, None) for name in _LIFECYCLE_METHODS)
    return hasattr(value, "__dict__") and not has_lifecycle


def _snapshot_function(function: FunctionType, memo: dict[int, Any], copy_child: Any) -> FunctionType:
    """The globals of an installed library stay shared, since they hold its caches and registries."""
    code, cells = function.__code__, function.__closure__ or ()
    is_library = code.co_filename.startswith(LIBRARY_DIRECTORIES)
    if is_library and not cells:
        return function
    namespace = function.__globals__ if is_library else dict(function.__globals__)
    new_cells = tuple(CellType() for _ in cells)
    result = memo[id(function)] = FunctionType(code, namespace, function.__name__, None, new_cells)
    result.__defaults__, result.__kwdefaults__ = copy_child(function.__defaults__), copy_child(function.__kwdefaults__)
    vars(result).update(copy_child(vars(function)))
    for cell, new_cell in zip(cells, new_cells, strict=True):
        try:
            contents = cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
        new_cell.cell_contents = copy_child(contents)
    for name in () if is_library else namespace.keys() & _list_names(code):
        namespace[name] = copy_child(namespace[name])
    return result


def _list_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names that `code` uses, with those of its nested functions and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)

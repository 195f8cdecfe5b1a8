"""A cache keyed by object identity."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class LastCallCache(Generic[Result]):
    """`function`, not recomputed while its arguments stay the same objects, as where steps share a model."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._last_call: tuple[tuple, Any] = (), None  # one attribute, so that threads see a matching pair

    def __call__(self, *arguments: Any) -> Result:
        last_arguments, result = self._last_call
        if not (last_arguments and all(map(operator.is_, last_arguments, arguments))):
            result = self._function(*arguments)
            self._last_call = arguments, result
        return result

    def __reduce__(self) -> tuple:
        return LastCallCache, (self._function,)

"""The stored name of each type and field, declared apart from its Python name.

A tag or key never changes once it is released. `tests/data/schema.json` pins them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

StoredType = TypeVar("StoredType", bound=type)
Migration = Callable[[dict[str, Any]], dict[str, Any]]  # the values of an older file by key -> those of this release

USER_PREFIX = "user:"  # of the tags of users' types, so that they never collide with built-in ones
# Metadata of dataclass fields. No file holds a transient field; only checkpoints hold the other kind.
TRANSIENT, CHECKPOINT_ONLY = {"stored_in": "nothing"}, {"stored_in": "checkpoints"}


@dataclass(frozen=True)
class TypeSchema:
    """How one dataclass or named tuple is stored."""

    python_type: Any
    tag: str
    keys: dict[str, str]  # by attribute, in the order of storage
    checkpoint_only: frozenset[str]  # attributes that model files leave out
    migrate_version_1: Migration | None = None

    def construct(self, values: dict[str, Any]) -> Any:
        """Build an instance from `values` by key, without `__init__`. An absent key gets its field's default.

        Raises:
            ValueError: A key is unknown, or one without a default is absent.
        """
        name = self.python_type.__name__
        if unknown_keys := values.keys() - self.keys.values():
            raise ValueError(f"it has the unknown field '{min(unknown_keys)}' for the class {name}")
        attributes = _get_defaults(self.python_type)
        attributes |= {attribute: values[key] for attribute, key in self.keys.items() if key in values}
        if absent_attributes := self.keys.keys() - attributes.keys():
            raise ValueError(f"it has no field '{self.keys[min(absent_attributes)]}' for the class {name}")
        if issubclass(self.python_type, tuple):
            return self.python_type(**attributes)
        instance = object.__new__(self.python_type)
        for attribute, value in attributes.items():
            object.__setattr__(instance, attribute, value)
        return instance


BUILT_IN_SCHEMAS: dict[str, TypeSchema] = {}  # by tag
_schemas_by_type: dict[type, TypeSchema] = {}


def stored(
    tag: str, keys: str = "", *, migrate_version_1: Migration | None = None
) -> Callable[[StoredType], StoredType]:
    """Class decorator that declares how a built-in dataclass is stored.

    Args:
        tag: The name of the type in files.
        keys: One entry for each field that is neither inherited nor transient, separated by spaces: `attribute=key`,
            or `key` if the attribute has that name.
        migrate_version_1: Converts the values of a file of format version 1.

    Raises:
        TypeError: `tag` is taken, or `keys` does not match the fields, as after renaming one.
    """

    def declare_type(python_type: StoredType) -> StoredType:
        declared_keys = _get_inherited_keys(python_type)
        declared_keys |= {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in keys.split()}
        if mismatches := declared_keys.keys() ^ set(_list_attributes(python_type)):
            raise TypeError(f"the stored keys of {python_type.__name__} do not match its fields: {sorted(mismatches)}")
        if tag in BUILT_IN_SCHEMAS:
            raise TypeError(f"the tag {tag!r} already belongs to {BUILT_IN_SCHEMAS[tag].python_type.__name__}")
        schema = TypeSchema(python_type, tag, declared_keys, _find_checkpoint_only(python_type), migrate_version_1)
        BUILT_IN_SCHEMAS[tag] = _schemas_by_type[python_type] = schema
        return python_type

    return declare_type


def is_record_type(python_type: Any) -> bool:
    """Whether `python_type` is a dataclass or a named tuple."""
    is_class = isinstance(python_type, type)
    return is_class and (
        is_dataclass(python_type) or (issubclass(python_type, tuple) and hasattr(python_type, "_fields"))
    )


@cache
def get_schema(python_type: type) -> TypeSchema:
    """The declared schema of a built-in type. A user's type is stored under its own Python names."""
    if python_type in _schemas_by_type:
        return _schemas_by_type[python_type]
    if python_type.__module__.startswith("flambe_rl."):
        raise TypeError(f"cannot save a {python_type.__name__}: it declares no stored schema")
    inherited_keys = _get_inherited_keys(python_type)
    keys = {attribute: inherited_keys.get(attribute, attribute) for attribute in _list_attributes(python_type)}
    return TypeSchema(python_type, USER_PREFIX + python_type.__name__, keys, _find_checkpoint_only(python_type))


def find_schema(tag: str, keys: Iterable[str], user_types: Iterable[type]) -> TypeSchema:
    """The schema of a stored node. Among `user_types` with one name, that with the node's `keys` is chosen."""
    if tag in BUILT_IN_SCHEMAS:
        return BUILT_IN_SCHEMAS[tag]
    if not tag.startswith(USER_PREFIX):
        raise ValueError(f"it has the unknown type '{tag}'")
    name = tag.removeprefix(USER_PREFIX)
    candidates = [
        get_schema(python_type)
        for python_type in user_types
        if python_type.__name__ == name and not python_type.__module__.startswith("flambe_rl.")
    ]
    if not candidates:
        raise ValueError(f"it holds your own class {name}; pass it as load(path, like={name})")
    return min(candidates, key=lambda schema: len(set(schema.keys.values()) ^ set(keys)))


def _list_attributes(python_type: Any) -> list[str]:
    if issubclass(python_type, tuple):
        return list(python_type._fields)
    return [field.name for field in fields(python_type) if field.metadata != TRANSIENT]


def _find_checkpoint_only(python_type: Any) -> frozenset[str]:
    all_fields = fields(python_type) if is_dataclass(python_type) else ()
    return frozenset(field.name for field in all_fields if field.metadata == CHECKPOINT_ONLY)


def _get_inherited_keys(python_type: type) -> dict[str, str]:
    return next((dict(_schemas_by_type[base].keys) for base in python_type.__mro__[1:] if base in _schemas_by_type), {})


def _get_defaults(python_type: Any) -> dict[str, Any]:
    if not is_dataclass(python_type):
        return dict(python_type._field_defaults)
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(python_type)
    }
    return {name: value for name, value in defaults.items() if value is not MISSING}

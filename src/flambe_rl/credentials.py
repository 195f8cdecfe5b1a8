"""Recognising credentials in env arguments, and redacting them in values, exceptions and warnings."""

from __future__ import annotations

import json
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Integral
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import gymnasium as gym
import numpy as np

REDACTED = "<redacted>"
MAX_SEARCH_DEPTH = 16  # nesting levels; the limit also terminates reference cycles
MIN_PIN_VALUE = 1000  # a PIN has at least four digits, so `pin=13` and `token=2` are ordinary arguments
MIN_SUBSTRING_LENGTH = 6  # a shorter secret also occurs inside unrelated words, so it is matched as a whole word

# These patterns match a key's lower-case words, joined by "_".
_CREDENTIAL_KEY = re.compile(
    r"pass_?(word|phrase|code)|passwd|(db|user|admin|root)_?pass$|secret_id$"
    r"|credential|authori[sz]ation|(^|_)(pwd|creds|jwt|bearer)(_|$)"
    r"|(api|access|auth|client|private|secret|licen[sc]e|refresh|session|signing|encryption|subscription|account|app)"
    r"_?(key|token|secret)s?(_|$)"
)
_AMBIGUOUS_KEY = re.compile(r"(token|secret)$|(^|_)(secrets|auth|cookies?|pin|pin_code|pass|pw|sig|signature)$")
_ORDINARY_PREFIX = re.compile(r"^(num|n|max|min|has|use|is|[be]os|pad|unk|sep|mask|start|stop|end)_")
_ORDINARY_SUFFIX = re.compile(
    r"_(file|path|dir|name|type|mode|method|count|length|size|position|timeout|url|uri|endpoint)$"
)
_KEY_SUFFIX = re.compile(
    r"(_(\d+|value|str|string|header|json|b64|prod|production|staging|dev|test|old|new|read|write))+$"
)
# A key that ends in "key" names an entry of a dict if it says of which, or if its value is a short name.
_LOOKUP_KEY = re.compile(
    r"(^|_)(obs|observation|state|action|reward|info|goal|image|mask|sort|target|feature|column)_key$"
)
_LOOKUP_NAME = re.compile(r"[A-Za-z]?[a-z_./#]{0,15}\d?")

_URL_PASSWORD = re.compile(r"(?:://|^)[^\s/:'\"]*:(?!//|\d+[/?])(\S+)@|://([\w-]{20,})@")
# KEY=VALUE or KEY: VALUE inside text: a query string, a connection string, a header, JSON or a repr.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=([\w-]+)["']?\s*[=:]\s*"""
    r"""(?:"((?:\\.|[^"\\])*)|'((?:\\.|[^'\\])*)|((?:(?:Bearer|Basic|Token) )?[^\s&;,)}'"]+)))"""
)


def _normalize_key(key: object, is_text: bool) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", key) if isinstance(key, str) else []
    name = _KEY_SUFFIX.sub("", "_".join(words).lower())
    is_ordinary = _ORDINARY_SUFFIX.search(name) or _LOOKUP_KEY.search(name) or _ORDINARY_PREFIX.search(name)
    if is_text and _CREDENTIAL_KEY.search(name):  # such as use_auth_token="..."
        is_ordinary = _ORDINARY_SUFFIX.search(name)
    return "" if is_ordinary else name


def is_credential(key: object, value: Any) -> bool:
    """Whether `value`, as the argument or entry `key`, is a credential or a container of credentials."""
    name = _normalize_key(key, isinstance(value, str | bytes))
    if value is None or isinstance(value, bool | np.bool_) or (isinstance(value, str | bytes) and not value):
        return False
    if _CREDENTIAL_KEY.search(name):
        return True
    if _AMBIGUOUS_KEY.search(name):
        if isinstance(value, Mapping | list | tuple):
            return any(is_credential(key, item) for item in (value.values() if isinstance(value, Mapping) else value))
        if isinstance(value, str | bytes):
            return len(value) > 1  # a single character is a symbol, as in agent_token="X"
        return isinstance(value, Integral) and int(value) >= MIN_PIN_VALUE
    return name.split("_")[-1] == "key" and isinstance(value, str) and not _LOOKUP_NAME.fullmatch(value)


def get_attributes(item: Any) -> dict[str, Any]:
    """The fields of a dataclass, or the instance attributes of another object."""
    if is_dataclass(item):
        return {field.name: getattr(item, field.name, None) for field in fields(item)}
    return getattr(item, "__dict__", {})


def _redact_embedded(text: str, secrets: set[str]) -> str:
    """`text` without its URL passwords and the values of its credential assignments, which go into `secrets`."""
    spans = [match.span(match.lastindex or 0) for match in _URL_PASSWORD.finditer(text)]
    for match in _ASSIGNMENT.finditer(text):
        value = match[match.lastindex or 0]
        if value not in ("None", "True", "False") and is_credential(match[1], int(value) if _is_int(value) else value):
            spans.append(match.span(match.lastindex or 0))
    parts, position = [], 0
    for start, end in sorted(spans):
        secrets.add(text[start:end])
        if start >= position:
            parts += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _is_int(text: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,18}", text))


def redact_value(value: Any, key: object = None) -> Any:
    """`value` with `REDACTED` for each credential in its text, mappings, lists and tuples. `key` is its own name."""
    return _redact(value, key, set(), MAX_SEARCH_DEPTH)


def _redact(value: Any, key: object, secrets: set[str], depth: int, is_secret: bool = False) -> Any:
    """Implements `redact_value`, and adds the text of each credential to `secrets`. Unchanged parts are not copied."""
    if not depth or value is None or isinstance(value, bool | type):
        return value
    if isinstance(value, int | float) and not (is_secret or isinstance(key, str)):  # keeps large tables fast
        return value
    is_secret = is_secret or is_credential(key, value)
    redact_item = partial(_redact, secrets=secrets, depth=depth - 1, is_secret=is_secret)
    if isinstance(value, Mapping):
        entries = dict(value.items())
        redacted = {name: redact_item(item, name) for name, item in entries.items()}
        return value if all(redacted[name] is entries[name] for name in entries) else redacted
    if isinstance(value, list | tuple):
        # An item is the key of the next one in ("Authorization", VALUE) and in ["--password", VALUE].
        keys = [None, *(item if _is_header_or_flag(item) else None for item in value)]
        items = list(map(redact_item, value, keys))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)
    if is_secret:
        secrets.add(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        return REDACTED
    if isinstance(value, str):
        text = _redact_embedded(value, secrets)
        return value if text == value else text
    if isinstance(value, partial):
        redact_item([value.args, value.keywords], None)
    elif (
        not callable(value) and depth > MAX_SEARCH_DEPTH // 2
    ):  # a configuration object; `describe_value` redacts its text
        _redact(get_attributes(value), None, secrets, depth - MAX_SEARCH_DEPTH // 4)
    return value


def _is_header_or_flag(item: Any) -> bool:
    if not (isinstance(item, str) and re.fullmatch(r"[\w-]+", item)):
        return False
    return "-" in item or bool(_CREDENTIAL_KEY.search(_normalize_key(item, is_text=True)))


def find_secrets(value: Any) -> set[str]:
    """The text of each credential in `value`, in the encodings in which a message may contain it."""
    secrets: set[str] = set()
    _redact(value, None, secrets, MAX_SEARCH_DEPTH)
    secrets |= {re.sub(r"(?i)^(bearer|basic|token) ", "", secret).strip() for secret in secrets}
    secrets |= set(map(unquote, secrets))
    for secret in list(secrets):
        escaped = [repr(secret)[1:-1], repr(f'"{secret}')[2:-1], json.dumps(secret)[1:-1]]
        secrets.update(escaped, (encode(secret, safe="", errors="replace") for encode in (quote, quote_plus)))
    return secrets - {"", REDACTED}


def redact_text(text: str, secrets: set[str]) -> str:
    """`text` with `REDACTED` for each occurrence of one of `secrets`."""
    patterns = [
        re.escape(secret) if len(secret) >= MIN_SUBSTRING_LENGTH else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(secrets, key=len, reverse=True)
    ]
    return re.sub("|".join([REDACTED, *patterns]), REDACTED, text)


def find_env_secrets(env: Any, env_args: Any) -> set[str]:
    """The secrets in `env_args`, and in the registration of an id or the keywords of a `functools.partial`."""
    if isinstance(env, str):
        env = getattr(gym.registry.get(env.rpartition(":")[2]), "kwargs", None)
    return find_secrets([env_args, env if isinstance(env, dict | partial) else None])


def redact_exception(error: BaseException, secrets: set[str], visited: set[int] | None = None) -> BaseException:
    """Redact `error` and its chain in place. If its message cannot be changed, the result is a `RuntimeError`."""
    visited = set() if visited is None else visited
    if id(error) in visited:
        return error
    visited.add(id(error))

    def redact_attribute(value: Any) -> Any:
        if isinstance(value, BaseException):
            return redact_exception(value, secrets, visited)
        if type(value) in (list, tuple):
            return type(value)(map(redact_attribute, value))
        text = value if isinstance(value, str) else repr(value)
        redacted = redact_text(text, secrets)
        return value if redacted == text else redacted

    builtin_names = ("args", "strerror", "filename", "filename2", "msg", "text", "code", "exceptions")
    for name in (*builtin_names, *vars(error), "__cause__", "__context__"):
        if (value := getattr(error, name, None)) is not None and name != "transitions":
            with suppress(Exception):  # the attribute is read-only, or its repr fails
                setattr(error, name, redact_attribute(value))
    message = redact_text(str(error), secrets)
    if message == str(error):
        return error
    replacement = RuntimeError(f"{type(error).__name__}: {message}").with_traceback(error.__traceback__)
    vars(replacement).update(vars(error))
    replacement.__cause__ = error.__cause__
    return replacement


class _WarningRedactor:
    """Replaces `warnings.showwarning` while any scope is active. Scopes may overlap in any order, also in threads."""

    def __init__(self) -> None:
        self._scopes: list[set[str]] = []
        self._lock = threading.Lock()

    def _show_warning(self, show_warning: Any, message: Any, *args: Any, **kwargs: Any) -> None:
        text = redact_text(str(message), set().union(*self._scopes))
        show_warning(message if text == str(message) else text, *args, **kwargs)

    def _is_installed(self) -> bool:
        return getattr(warnings.showwarning, "func", None) == self._show_warning

    @contextmanager
    def activate(self, secrets: set[str]) -> Iterator[None]:
        with self._lock:
            self._scopes.append(secrets)
            if secrets and not self._is_installed():
                warnings.showwarning = partial(self._show_warning, warnings.showwarning)
        try:
            yield
        finally:
            with self._lock:
                self._scopes.remove(secrets)
                if not any(self._scopes) and self._is_installed():
                    warnings.showwarning = warnings.showwarning.args[0]  # type: ignore[attr-defined]


_warning_redactor = _WarningRedactor()


@contextmanager
def redact_errors(env: Any, env_args: Any) -> Iterator[None]:
    """Redact the secrets of `env` and `env_args` in the warnings and the exception that the block raises."""
    try:
        with _warning_redactor.activate(find_env_secrets(env, env_args)):
            yield
    except BaseException as error:
        secrets = find_env_secrets(env, env_args)  # again, since `module:Id` is registered only inside the block
        if secrets and (replacement := redact_exception(error, secrets)) is not error:
            raise replacement from replacement.__cause__
        raise

"""The fingerprint under which a cell is stored: it covers the env, its code and its credentials, and reveals none."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from flambe_rl.runs.description import describe_value
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.storage.atomic import write_atomically

SALT_FILE = ".salt"
SALT_BYTES = 16
SCRYPT_COST = {"n": 2**14, "r": 8, "p": 1}  # 16 MiB for each guess at a credential; the usual cost for logins


def load_salt(directory: Path) -> bytes:
    """The random salt of a results directory. It is created on first use."""
    path = directory / SALT_FILE
    if not (path.is_file() and path.stat().st_size):
        write_atomically(path, secrets.token_hex(SALT_BYTES).encode())
    return path.read_bytes()


def compute_fingerprint(description: str, salt: bytes) -> str:
    return hashlib.scrypt(description.encode(), salt=salt, dklen=32, **SCRYPT_COST).hex()


def describe_built_env(env: EnvLike, env_args: Mapping[str, Any]) -> str:
    """An exact description of what an id or a factory builds: its spec, its entry point, its class and its wrappers."""
    if not (isinstance(env, str) or callable(env)):
        return ""
    with closing(gym.make(env, **env_args) if isinstance(env, str) else env()) as instance:
        layers: list[Any] = [instance]
        while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
            layers.append(layers[-1].env)
        spec = vars(instance.spec) if instance.spec else {}
        entry_points = (spec.get(name) for name in ("entry_point", "vector_entry_point"))
        creators = [load_env_creator(entry_point) for entry_point in entry_points if isinstance(entry_point, str)]
        return describe_value([spec, creators, list(map(type, layers))], exact=True)

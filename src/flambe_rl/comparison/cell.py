"""One algorithm on one env with one seed: running it, timing it, and caching its outcome."""

from __future__ import annotations

import hashlib
import importlib
import json
import sys
import threading
import time
import traceback
import warnings
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from flambe_rl.baselines.base import NotApplicable, Options
from flambe_rl.comparison.algorithms import NUMPY_ONLY_ALGORITHMS, Algorithm, resolve_algorithm
from flambe_rl.credentials import find_env_secrets, redact_errors, redact_text
from flambe_rl.evaluate import evaluate
from flambe_rl.simulation.opening import EnvLike
from flambe_rl.storage.atomic import write_atomically

# The algorithms import these lazily. Preloading keeps the import time out of the first cell's CPU time.
PRELOADED_MODULES = (
    "equinox",
    "jax",
    "optax",
    "scipy.cluster.hierarchy",
    "scipy.optimize",
    "scipy.sparse",
    "scipy.special",
)
# The CPU clock, the compilation cache and the limit on BLAS threads belong to the whole process.
_CELL_LOCK = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    """The measurements are None unless the status is "ok"; otherwise `reason` says why."""

    status: Literal["ok", "not applicable", "failed"]
    reason: str | None = None
    mean_return: float | None = None
    episodes: int | None = None
    steps: int | None = None
    cpu_seconds: float | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class Cell:
    algorithm: str | Algorithm
    env: EnvLike
    options: Options
    evaluation_episodes: int
    settings: str  # JSON with no credentials; its `fingerprint` stands for all that decides the outcome
    directory: Path | None

    @property
    def path(self) -> Path | None:
        return (
            self.directory and self.directory / f"cell-{hashlib.sha256(self.settings.encode()).hexdigest()[:24]}.json"
        )

    def load_outcome(self) -> Outcome | None:
        """The cached outcome. None unless an intact file contains one for exactly these settings."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self.path.read_bytes()) if self.path else {}
            outcome = Outcome(**record["outcome"])
            if record == self._build_record(outcome):
                return outcome
        return None

    def save_outcome(self, outcome: Outcome) -> None:
        if self.path and outcome.status != "failed" and self.load_outcome() != outcome:
            write_atomically(self.path, json.dumps(self._build_record(outcome), indent=2).encode() + b"\n")

    def _build_record(self, outcome: Outcome) -> dict[str, Any]:
        checksum = hashlib.sha256(f"{self.settings}{json.dumps(asdict(outcome))}".encode()).hexdigest()
        return {
            "settings": json.loads(self.settings, parse_constant=str),
            "outcome": asdict(outcome),
            "sha256": checksum,
        }

    def compute_outcome(self) -> Outcome:
        """Results reach the caller in order, so a worker with access to the directory saves its outcome itself."""
        with (
            _CELL_LOCK,
            redirect_stdout(sys.stderr),
            warnings.catch_warnings(),
            redact_errors(self.env, self.options["env_args"]),
        ):
            warnings.filterwarnings("ignore", "the reward is .* everywhere")  # the return will show it
            outcome = self.load_outcome() or self.redact_outcome(self._measure_outcome())
        with suppress(OSError):
            self.save_outcome(outcome)
        return outcome

    def redact_outcome(self, outcome: Outcome) -> Outcome:
        secrets = find_env_secrets(self.env, [self.options["env_args"], self.algorithm])
        reason, traceback_text = (text and redact_text(text, secrets) for text in (outcome.reason, outcome.traceback))
        return replace(outcome, reason=reason, traceback=traceback_text)

    def _measure_outcome(self) -> Outcome:
        if self.algorithm not in NUMPY_ONLY_ALGORITHMS:
            modules = {name: importlib.import_module(name) for name in PRELOADED_MODULES}
            modules["jax"].clear_caches()  # each cell compiles what it needs, whatever ran before it
        try:
            start_time = time.process_time()
            policy = resolve_algorithm(self.algorithm)(self.env, **self.options)
            cpu_seconds = time.process_time() - start_time
            seed, env_args = self.options["seed"], self.options["env_args"]
            evaluation = evaluate(policy, self.env, episodes=self.evaluation_episodes, seed=seed, env_args=env_args)
            return Outcome("ok", None, evaluation.mean_return, int(policy.episodes), int(policy.steps), cpu_seconds)
        except NotApplicable as error:
            return Outcome("not applicable", str(error))
        except (Exception, SystemExit) as error:
            return Outcome("failed", f"{type(error).__name__}: {error}", traceback=traceback.format_exc())

"""The `flambe-rl` command: argument parsing and printing only."""

import logging
import os
import re
import sys
import warnings

import typer

from flambe_rl.cli import compare, report  # noqa: F401  (they add their commands to the app)
from flambe_rl.cli.commands import app
from flambe_rl.cli.parsing import collect_argument_values
from flambe_rl.credentials import redact_errors
from flambe_rl.simulation.pool import WorkerTraceback

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as shells report it


def _format_message(severity: str, message: object) -> str:
    uncolored = re.sub(r"\x1b\[[\d;]*m", "", str(message))  # Gymnasium colours its warnings
    return f"{severity}: {' '.join(uncolored.split())}\n"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # not cached: the progress bar replaces sys.stderr


def main(arguments: list[str] | None = None) -> int:
    """Run the command line `arguments` and return the exit status.

    Without `arguments`, it reads `sys.argv` and also configures the process's environment and standard output.
    """
    if arguments is not None:
        return _run_command(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes three quarters of a GPU's memory
    # Results go to a copy of standard output. What native code or a worker prints then goes to standard error.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    status = _run_command(sys.argv[1:])
    sys.stdout.flush()
    if status == INTERRUPTED_EXIT_STATUS:  # JAX may be compiling in another thread, which a normal exit would crash
        os._exit(status)
    return status


def _run_command(arguments: list[str]) -> int:
    """Errors take one line, unless a worker raised them or FLAMBE_RL_TRACEBACK is set."""
    warnings.formatwarning = lambda message, *_, **__: _format_message("warning", message)
    logger = logging.getLogger("flambe_rl")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with redact_errors(None, collect_argument_values(arguments)):
            return typer.main.get_command(app).main(arguments, "flambe-rl", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED_EXIT_STATUS
    except (Exception, SystemExit) as error:  # an env may call sys.exit
        if os.environ.get("FLAMBE_RL_TRACEBACK"):
            raise
        if hasattr(error, "format_message"):  # a usage error
            sys.stderr.write(_format_message("error", f"{error.format_message().rstrip('.')}. See --help."))
            return 2
        if isinstance(error.__cause__, WorkerTraceback):
            sys.stderr.write(str(error.__cause__))
        is_user_error = isinstance(error, ValueError | OSError | ImportError) or type(error).__module__.startswith(
            "gymnasium"
        )
        message = str(error) if is_user_error else f"{type(error).__name__}: {error}"
        sys.stderr.write(_format_message("error", ". ".join([message, *getattr(error, "__notes__", [])])))
        return 1

"""From the text of an argument to its value."""

import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flambe_rl.credentials import is_credential
from flambe_rl.planning.rewards import RewardFunction
from flambe_rl.runs.env_args import parse_value

WorkersOption = Annotated[int | None, Option(metavar="N", help="Local processes to run in. The result stays the same.")]
SchedulerOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers to run in, such as tcp://HOST:8786.")
]


def collect_argument_values(arguments: list[str]) -> list[Any]:
    """The command line as values in which `find_secrets` sees the credentials, also those of malformed options."""
    values: list[Any] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, _, text = re.sub(r"^--(env-arg|sweep|scheduler)=", "", argument).partition("=")
        values += [argument, key, {key: parse_value(text)}]
        # As in `--env-arg api_key VALUE`, where the error quotes VALUE as an unexpected argument.
        if (
            re.fullmatch(r"[\w-]+[=:]?", previous)
            and not argument.startswith("-")
            and is_credential(previous, argument)
        ):
            values.append({previous: argument})
    return values


@contextmanager
def open_executor(scheduler: str | None, workers: int | None) -> Iterator[dict[str, Any]]:
    """The library's `workers` and `executor` arguments."""
    if scheduler is None:
        yield {"workers": workers}
        return
    try:
        from distributed import Client
    except ImportError:
        raise ImportError('--scheduler needs Dask; in a clone of flambe-rl, run pip install ".[dask]"') from None
    with Client(scheduler, set_as_default=False) as client:
        thread_count = sum(client.nthreads().values()) or None
        yield {"workers": thread_count if workers is None else workers, "executor": client.get_executor(pure=False)}


def prepare_env_id(text: str) -> str:
    """Lets `module:Id` find a module in the current directory, as it would under `python`."""
    if ":" in text:
        sys.path.append(str(Path.cwd()))
    return text


def load_reward_function(text: str | None) -> RewardFunction | None:
    """Run FILE.py and return its FUNCTION, for a `text` of the form FILE.py:FUNCTION."""
    if text is None:
        return None
    file_name, _, function_name = text.rpartition(":")
    if not (file_name and function_name.isidentifier()):
        raise ValueError(f"--reward takes FILE.py:FUNCTION, but got {text!r}")
    path = Path(file_name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"the reward file {path} does not exist")
    sys.path.append(str(path.resolve().parent))
    function = runpy.run_path(str(path)).get(function_name)
    if not callable(function):
        raise ValueError(f"{path} defines no function named {function_name}")
    return function

"""Progress on standard error, and results on standard output."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from flambe_rl.summary import Progress

PROGRESS_LOG_INTERVAL = 5  # seconds between progress lines when standard error is not a terminal


class Table(list[dict[str, Any]]):
    """Rows that are also printed in the text output, unlike other lists."""

    def __str__(self) -> str:
        cells = [
            [key.replace("_", " ") for key in self[0]],
            *([str(_format_value(value)) for value in row.values()] for row in self),
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


@contextmanager
def collect_result(as_json: bool) -> Iterator[dict[str, Any]]:
    """Collects a command's result and prints it. What an env or a reward function prints goes to standard error."""
    values: dict[str, Any] = {}
    with redirect_stdout(sys.stderr):
        yield values
    if as_json:
        print(json.dumps(values, allow_nan=False, default=asdict))
        return
    for key, value in values.items():
        if isinstance(value, Table):
            print(value)
        elif key == "diagnostics":
            for diagnostic in value:
                print(f"{diagnostic.code:20} {diagnostic.message}")
        elif (text := _format_value(value)) is not None:
            print(f"{key.replace('_', ' '):20} {text}")


def _format_value(value: Any) -> str | None:
    """The text for a result value. None for the long lists that only the JSON output contains."""
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.4g}"
        case {"mean": mean, "low": low, "high": high}:
            return f"{mean:.3f} ± {(high - low) / 2:.3f}"
        case (low, high) if isinstance(value, tuple):
            return f"{low:.4g} to {high:.4g}"
        case [str(), *_]:
            return ", ".join(dict.fromkeys(value))
        case list() | None:
            return None
    return str(value)


@contextmanager
def open_progress_display(episodes: int | None, steps: int | None) -> Iterator[Callable[[Progress], None]]:
    """A live bar on a terminal, and otherwise a line every few seconds."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    last_log_time = -float("inf")
    columns = progress.BarColumn(12), progress.TextColumn("{task.description}")
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=1 if episodes or steps else None)

        def show_progress(round_progress: Progress) -> None:
            nonlocal last_log_time
            text = (
                f"episodes {round_progress.episodes:,}  steps {round_progress.steps:,}  "
                f"depth {round_progress.depth}/{round_progress.horizon}  "
                f"likelihood {round_progress.likelihood:.2f}"
            )
            budget_fraction = max(
                round_progress.episodes / (episodes or float("inf")), round_progress.steps / (steps or float("inf"))
            )
            bar.update(task, description=text, completed=budget_fraction)
            if not console.is_terminal and time.monotonic() > last_log_time + PROGRESS_LOG_INTERVAL:
                print(text, file=sys.stderr)
                last_log_time = time.monotonic()

        yield show_progress

"""A comparison's results: means over seeds with their intervals, as text, JSON and CSV."""

from __future__ import annotations

import csv
import io
import itertools
import json
import math
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from flambe_rl.comparison.plot import MEASURES, render_png
from flambe_rl.numerics.statistics import compute_confidence_interval
from flambe_rl.runs.description import describe_value
from flambe_rl.storage.atomic import write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet runs a cell that begins with one


def to_json_value(value: Any) -> Any:
    """`value` as strict JSON types. A value that JSON cannot represent becomes its description."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    is_json_scalar = (
        value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_json_scalar else describe_value(value)


@dataclass(frozen=True, repr=False)
class Comparison:
    """`cells` has a record for each algorithm, swept value and seed, and `results` one for all the seeds together."""

    settings: dict[str, Any]
    cells: list[dict[str, Any]]

    @cached_property
    def results(self) -> list[dict[str, Any]]:
        """Means over the seeds that finished. An interval is Student's 95%, and None for fewer than two seeds."""
        rows = []
        for (sweep, algorithm), group in itertools.groupby(self.cells, lambda cell: (cell["sweep"], cell["algorithm"])):
            cells = list(group)
            successful_cells = [cell for cell in cells if cell["status"] == "ok"]
            worst_cell = min(cells, key=lambda cell: ("failed", "not applicable", "ok").index(cell["status"]))
            row = {
                "algorithm": algorithm,
                "sweep": sweep,
                "status": worst_cell["status"],
                "seeds": len(successful_cells),
            }
            for measure in MEASURES:
                values = np.array([cell[measure] for cell in successful_cells], float)
                row[measure] = float(values.mean()) if successful_cells else None
                row[f"{measure}_interval"] = (
                    list(compute_confidence_interval(values)) if len(successful_cells) > 1 else None
                )
            rows.append(row | {"reason": worst_cell["reason"]})
        return rows

    @property
    def failed(self) -> list[dict[str, Any]]:
        """The cells that crashed, each with its `reason` and `traceback`."""
        return [cell for cell in self.cells if cell["status"] == "failed"]

    def to_dict(self) -> dict[str, Any]:
        """The content of results.json: the settings, `results` and `cells`."""
        return {**self.settings, "results": self.results, "cells": self.cells}

    def save(self, directory: str | PathLike[str]) -> None:
        """Write results.json, results.csv and results.png to `directory`, which is created if it is missing."""
        directory = Path(directory).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        contents = {  # all are rendered first, so that a failure leaves the earlier results as they were
            "results.json": json.dumps(self.to_dict(), indent=2, allow_nan=False).encode() + b"\n",
            "results.csv": self._format_csv().encode(errors="backslashreplace"),
            "results.png": render_png(self.settings["env"], self.results),
        }
        for file_name, content in contents.items():
            write_atomically(directory / file_name, content)

    def _format_csv(self) -> str:
        lines = []
        for row in self.results:
            line = {"algorithm": row["algorithm"], **{f"sweep_{key}": value for key, value in row["sweep"].items()}}
            line |= {"status": row["status"], "seeds": row["seeds"]}
            for measure in MEASURES:
                low, high = row[f"{measure}_interval"] or (None, None)
                line |= {measure: row[measure], f"{measure}_low": low, f"{measure}_high": high}
            lines.append(line | {"reason": row["reason"]})
        text = io.StringIO()
        csv.writer(text).writerows([lines[0], *(map(_escape_formula, line.values()) for line in lines)])
        return text.getvalue()

    def __repr__(self) -> str:
        table = [["algorithm", *self.results[0]["sweep"], "seeds", *MEASURES.values()]]
        notes: dict[str, None] = {}
        for row in self.results:
            measurements = [format_measure(row, measure) for measure in MEASURES]
            table.append([row["algorithm"], *map(str, row["sweep"].values()), str(row["seeds"]), *measurements])
            if row["reason"] is not None:
                notes[f"{row['algorithm']}: {row['status']}: {row['reason']}"] = None
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join([*("  ".join(map(str.rjust, line, widths)) for line in table), *notes])


def format_measure(row: dict[str, Any], measure: str) -> str:
    """One measure of a row of `results`, with the half-width of its interval."""
    if row[measure] is None:
        return "-"
    format_spec = {"mean_return": ".3f", "cpu_seconds": ".2f"}.get(measure, ",.0f")
    low, high = row[f"{measure}_interval"] or (0, 0)
    return f"{row[measure]:{format_spec}}" + (f" ± {(high - low) / 2:{format_spec}}" if high > low else "")


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value

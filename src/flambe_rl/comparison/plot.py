"""A comparison as a figure: one panel for each measure, with confidence intervals."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

MEASURES = {"mean_return": "return", "episodes": "episodes", "steps": "env steps", "cpu_seconds": "CPU seconds"}
MARKERS = "os^vDPX*"  # so that algorithms differ by more than colour
MAX_LABEL_LENGTH = 40  # characters; longer labels would leave the panels no room


def render_png(title: str, rows: list[dict[str, Any]]) -> bytes:
    """A PNG of a comparison's `results`. Swept values are evenly spaced, in the order in which they were given."""
    from matplotlib.figure import Figure

    algorithms = list(dict.fromkeys(row["algorithm"] for row in rows))
    sweep_key = next(iter(rows[0]["sweep"]), None)
    ticks = algorithms if sweep_key is None else [row["sweep"][sweep_key] for row in rows[:: len(algorithms)]]
    figure = Figure((11, 7), layout="constrained")
    literal_style = {"parse_math": False, "usetex": False}
    for axes, (measure, axis_label) in zip(figure.subplots(2, 2).ravel(), MEASURES.items(), strict=True):
        handles = []
        for i in range(len(algorithms)):
            algorithm_rows = rows[i :: len(algorithms)]
            mean = np.array([row[measure] for row in algorithm_rows], float)
            bounds = np.array([row[f"{measure}_interval"] or (None, None) for row in algorithm_rows], float)
            # Algorithms are offset horizontally, so that equal results do not overlap.
            x = [i] if sweep_key is None else np.arange(len(algorithm_rows)) + 0.3 * ((i + 0.5) / len(algorithms) - 0.5)
            handles.append(axes.errorbar(x, mean, np.abs(bounds.T - mean), marker=MARKERS[i % len(MARKERS)], capsize=3))
        axes.set_xticks(
            range(len(ticks)), map(_truncate_label, ticks), rotation=0 if sweep_key else 30, **literal_style
        )
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        axes.set_xlabel(sweep_key or "", **literal_style)
        axes.set_ylabel(axis_label)
        axes.grid(axis="y", alpha=0.3)
        if measure != "mean_return":
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    statuses = [{row["status"] for row in rows[i :: len(algorithms)]} - {"ok"} for i in range(len(algorithms))]
    legend = figure.legend(handles, ["-"] * len(algorithms), loc="outside right center")
    for text, algorithm, status in zip(legend.get_texts(), algorithms, statuses, strict=True):
        text.set(
            text=_truncate_label(algorithm) + (f" ({', '.join(sorted(status))})" if status else ""), **literal_style
        )
    figure.suptitle(f"{title}: means over seeds, with 95% intervals", **literal_style)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()


def _truncate_label(label: object) -> str:
    text = str(label)
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"

"""Figures of `model.summary`: coverage and likelihood by round, and class and rank by step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flambe_rl.model import Model
from flambe_rl.report import canvas
from flambe_rl.report.canvas import BLUE, GRAY, ORANGE
from flambe_rl.validation import validate_instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_COVERAGE_COLUMNS = 400  # steps drawn in the coverage map, about one for each pixel
MIN_LIKELIHOOD_SPAN = 0.05  # nats on the likelihood's axis, so that rounding errors do not look like progress
NO_ROUNDS_CAPTION = "The model was fitted to logged data, so it has no rounds."


def coverage(model: Model) -> Figure:
    """Plot the coverage of each step after each round; for a `model` without rounds, its transitions per step.

    Returns a figure with its caption in `get_label()`. Raises `TypeError` if `model` is not a `Model`.
    """
    history, is_stationary = validate_instance(model, Model).summary.history, model.summary.stationary
    if not history:
        return _plot_transition_counts(model)
    horizon, rounds = max(progress.horizon for progress in history), np.arange(1, len(history) + 1)
    line_description = (
        "how far episodes got" if is_stationary else "the depth up to which every known latent was explored"
    )
    if not any(progress.coverage for progress in history):
        caption = f"The line is {line_description}. This file holds no coverage by step."
    elif is_stationary:
        caption = f"Transitions for each action at each step. The line is {line_description}. "
        caption += "The steps share one model, so a step with few data borrows from the others."
    else:
        caption = "Transitions for each action in the rarest latent that leads to each step; grey means about none. "
        caption += f"The line is {line_description}. In a good run it reaches the right edge; past it, "
        caption += "the colours are faded, since states may be missing there."
    figure, axes = canvas.create_plot("Coverage by step and round", caption, "step", "round")
    steps = np.arange(min(horizon, MAX_COVERAGE_COLUMNS)) * horizon // min(horizon, MAX_COVERAGE_COLUMNS)
    coverage_map = np.zeros((len(history), len(steps)))
    for row, progress in zip(coverage_map, history, strict=True):
        if progress.coverage:
            within_horizon = steps < progress.horizon
            row[within_horizon] = np.array(progress.coverage)[
                ((steps[within_horizon] + 1) * len(progress.coverage) - 1) // progress.horizon
            ]
    extent = (-0.5, horizon - 0.5, 0.5, len(history) + 0.5)
    if any(progress.coverage for progress in history):
        axes.set_facecolor("#e9ecef")
        image = axes.imshow(
            np.ma.masked_equal(coverage_map, 0),
            norm=canvas.build_log_norm(coverage_map),
            extent=extent,
            origin="lower",
            aspect="auto",
            interpolation="nearest",
        )
        canvas.add_colorbar(figure, image, "transitions for each action")
    depth = np.array([progress.depth for progress in history]) - 0.5
    frontier, heights = depth.repeat(2), np.add.outer(rounds, [-0.5, 0.5]).ravel()
    axes.fill_betweenx(heights, frontier, horizon, color="white", alpha=0.65, linewidth=0)
    axes.plot(frontier, heights, color=ORANGE, clip_on=False, zorder=3)
    axes.axis(extent)
    canvas.set_integer_ticks(axes.xaxis, axes.yaxis)
    return figure


def _plot_transition_counts(model: Model) -> Figure:
    if model.transitions is None:
        return canvas.create_placeholder(
            "Coverage by step", f"{NO_ROUNDS_CAPTION} It was saved without its transitions."
        )
    steps = model.transitions.step
    counts = np.bincount(steps[steps < model.horizon], minlength=model.horizon)
    caption = f"{NO_ROUNDS_CAPTION} These are its data."
    if beyond_count := len(steps) - counts.sum():
        caption += f" Another {beyond_count:,} transitions lie beyond the horizon."
    figure, axes = canvas.create_plot("Coverage by step", caption, "step", "transitions")
    axes.stairs(counts, np.arange(len(counts) + 1) - 0.5, fill=True, color=BLUE)
    canvas.set_integer_ticks(axes.xaxis, axes.yaxis)
    return figure


def likelihood(model: Model) -> Figure:
    """Plot the held-out likelihood of `model` after each round, against the env steps.

    Returns a figure with its caption in `get_label()`. Raises `TypeError` if `model` is not a `Model`.
    """
    history = validate_instance(model, Model).summary.history
    if not history:
        return canvas.create_placeholder("Held-out likelihood", NO_ROUNDS_CAPTION)
    caption = (
        "Each fit is scored on data that came after it, and the scores are averaged over steps. A model that ignores "
        "the observation and action scores 0. The best possible score depends on the env and on the data."
    )
    figure, axes = canvas.create_plot("Held-out likelihood", caption, "env steps", "nats for each transition")
    axes.plot(
        [progress.steps for progress in history],
        [progress.likelihood for progress in history],
        ".-",
        color=BLUE,
        markersize=4,
    )
    axes.axhline(0, color=GRAY, linestyle="--", linewidth=1)
    axes.set_xlim(left=0)
    axes.set_ylim(top=max(axes.get_ylim()[1], MIN_LIKELIHOOD_SPAN))
    axes.locator_params("x", nbins=5, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def ranks(model: Model) -> Figure:
    """Plot the function class and rank of each step; for a stationary `model`, its rank after each round.

    Returns a figure with its caption in `get_label()`. Raises `TypeError` if `model` is not a `Model`.
    """
    summary = validate_instance(model, Model).summary
    if summary.stationary and summary.history:
        caption = "All steps share one model. A rank that still grows at the end means that new states were still "
        caption += "being found, or, for the interpolated class, that the final fit is finer than those before it."
        figure, axes = canvas.create_plot("Class and rank", caption, "round", "rank")
        round_ranks = [progress.rank for progress in summary.history]
        handles = axes.plot(range(1, len(round_ranks) + 1), round_ranks, color=GRAY, label="while exploring")
        label = f"final: {canvas.escape_unprintable(summary.classes[0], 24)}, {summary.ranks[0]:,}"
        handles += axes.plot(len(round_ranks), summary.ranks[0], "o", color=BLUE, label=label)
    else:
        caption = "The rank at each step, coloured by the function class that won there on held-out likelihood."
        caption += " “none” marks steps without data." * ("none" in summary.classes)
        figure, axes = canvas.create_plot("Class and rank", caption, "step", "rank")
        edges, handles = np.arange(model.horizon + 1) - 0.5, []
        for index, name in enumerate(dict.fromkeys(summary.classes)):
            heights = np.where(np.array(summary.classes) == name, summary.ranks, 0)
            color, label = "#d0d7de" if name == "none" else f"C{index}", canvas.escape_unprintable(name, 24)
            handles.append(axes.stairs(heights, edges, fill=True, color=color, alpha=0.7, label=label))  # type: ignore[arg-type]
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    canvas.set_integer_ticks(axes.xaxis, axes.yaxis)
    canvas.add_legend(figure, handles, 3)
    return figure

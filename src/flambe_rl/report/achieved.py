"""Predicted against achieved return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flambe_rl.data.layouts import get_batch_length
from flambe_rl.evaluate import Evaluation
from flambe_rl.model import Model
from flambe_rl.report import canvas
from flambe_rl.report.canvas import BLUE, GRAY, ORANGE
from flambe_rl.validation import validate_instance, validate_integer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HISTOGRAM_BINS = 40
MAX_BASELINE_DISTANCE = 5  # in ranges of the returns; including a more distant baseline would leave them few bins


class RandomPolicy:
    """A uniformly random policy, whose evaluation is the baseline for a plan.

    Args:
        model: Provides the spaces and the horizon.
        seed: A non-negative seed for the actions.
    """

    value = float("nan")

    def __init__(self, model: Model, seed: int = 0) -> None:
        self._codec, self.horizon = validate_instance(model, Model).codec, model.horizon
        self._rng = np.random.default_rng(validate_integer("seed", seed, 0))

    def batch(self, obs: Any, step: int) -> Any:
        """One random action for each observation in the batch `obs`, in the env's format. `step` is ignored."""
        row_count = get_batch_length(self._codec.to_batch(obs))
        return self._codec.decode_actions(self._rng.integers(self._codec.num_actions, size=row_count))


def describe_interval(interval: tuple[float, float] | None) -> str:
    """Return a sentence about a prediction's interval, with a trailing space, or "" if `interval` is None."""
    return f"Its 95% interval is {interval[0]:.4g} to {interval[1]:.4g}. " if interval else ""


def returns(evaluation: Evaluation, baseline: Evaluation | None = None) -> Figure:
    """Plot a histogram of the returns in `evaluation`, with their mean and the predicted return.

    `baseline` is the evaluation of `RandomPolicy`. Returns a figure with its caption in `get_label()`.
    Raises `TypeError` if an argument is not an `Evaluation`.
    """
    values, mean = validate_instance(evaluation, Evaluation).returns, evaluation.mean_return
    caption = f"The plan's returns in the env, over {len(values):,} episodes. The band is the 95% interval of their "
    caption += f"mean. The dashed line is the prediction. {describe_interval(evaluation.predicted_interval)}".strip()
    figure, axes = canvas.create_plot("Predicted and achieved return", caption, "return", "episodes")
    markers = [("achieved", mean, BLUE, "-"), ("predicted", evaluation.predicted_return, ORANGE, "--")]
    markers = [marker for marker in markers if np.isfinite(marker[1])]
    axis_values = np.append(values, [marker[1] for marker in markers])
    if baseline is not None:
        baseline_return = validate_instance(baseline, Evaluation).mean_return
        is_off_axis = np.ptp(values) > 0 and abs(baseline_return - mean) > MAX_BASELINE_DISTANCE * np.ptp(axis_values)
        markers.append(("random, off the axis" if is_off_axis else "random actions", baseline_return, GRAY, ":"))
        axis_values = axis_values if is_off_axis else np.append(axis_values, baseline_return)
    bin_width = max(np.ptp(axis_values), 0.01 * np.abs(axis_values).max()) / HISTOGRAM_BINS or 1 / HISTOGRAM_BINS
    if (values == values.round()).all() and bin_width > 0.2:  # so that all bins span equally many integers
        bin_width = np.ceil(bin_width)
    bins, counts = np.unique(np.floor((values - values.min()) / bin_width + 0.5), return_counts=True)
    axes.bar(values.min() + bins * bin_width, counts, bin_width, color="#a9c9e6")
    if len(values) > 1:
        axes.axvspan(*evaluation.confidence_interval, color=BLUE, alpha=0.2, linewidth=0)
    if evaluation.predicted_interval:  # as a bar along the top edge
        axes.axvspan(*evaluation.predicted_interval, ymin=0.96, color=ORANGE, alpha=0.6, linewidth=0)
    handles = [
        axes.axvline(value, color=color, linestyle=style, linewidth=2, label=f"{name}\n{value:.4g}")
        for name, value, color, style in markers
    ]
    axes.set_xlim(axis_values.min() - 3 * bin_width, axis_values.max() + 3 * bin_width)
    canvas.set_integer_ticks(axes.yaxis)
    canvas.add_legend(figure, handles)
    return figure

"""What the figures share: sizes, colours and captions. Matplotlib is imported when the first is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flambe_rl.array_types import Array, Float

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

HALF_WIDTH, FULL_WIDTH = 4.8, 9.6  # inches: half of the page, and all of it
DEFAULT_HEIGHT = 3.1
BLUE, ORANGE, GRAY = "#1f6fb2", "#e06c00", "#8b949e"  # distinct under the common kinds of colour blindness
LITERAL_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False}  # for user-supplied text
MIN_LOG_SCALE_VALUE = 1e-12  # the lower limit of a logarithmic colour scale


def create_figure(title: str, caption: str, width: float = HALF_WIDTH, height: float = DEFAULT_HEIGHT) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold", **LITERAL_TEXT_STYLE)
    figure.set_label(caption)
    return figure


def create_plot(
    title: str, caption: str, x_label: str, y_label: str, width: float = HALF_WIDTH, height: float = DEFAULT_HEIGHT
) -> tuple[Figure, Axes]:
    figure = create_figure(title, caption, width, height)
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.set_xlabel(x_label, **LITERAL_TEXT_STYLE)
    axes.set_ylabel(y_label, **LITERAL_TEXT_STYLE)
    return figure, axes


def create_placeholder(title: str, reason: str) -> Figure:
    """A placeholder for a figure whose data the model does not contain, with `reason` as its caption."""
    figure = create_figure(title, reason, height=1.2)
    figure.text(0.5, 0.4, "not recorded", ha="center", color=GRAY)
    return figure


def set_integer_ticks(*axes: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axis.set_major_formatter("{x:,.0f}")


def build_log_norm(values: Float[Array, "..."]) -> LogNorm:
    """Spans the positive values, and at least a factor of 10. Zero takes the lowest colour."""
    from matplotlib.colors import LogNorm

    max_value = max(values.max(initial=0) or 10, 10 * MIN_LOG_SCALE_VALUE)
    return LogNorm(
        np.clip(values[values > 0].min(initial=max_value), MIN_LOG_SCALE_VALUE, max_value / 10), max_value, clip=True
    )


def draw_points(axes: Axes, points: Float[Array, "n 2"], **style: Any) -> Any:
    return axes.scatter(points[:, 0], points[:, 1], **style)


def add_colorbar(figure: Figure, artist: Any, label: str) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import LogLocator, StrMethodFormatter

    colorbar = figure.colorbar(artist, ax=figure.axes, aspect=30, pad=0.02)
    colorbar.set_label(label, fontsize=9)
    colorbar.ax.tick_params(labelsize=8)
    if isinstance(norm := artist.norm, LogNorm):
        if np.log10(np.divide(norm.vmax, norm.vmin)) < 2.5:  # type: ignore[arg-type]
            colorbar.locator = LogLocator(subs=(1, 2, 5))
        colorbar.formatter = StrMethodFormatter("{x:,g}")
    colorbar.ax.minorticks_off()


def add_legend(figure: Figure, handles: list[Any], column_count: int = 4) -> None:
    """Below the axes, where it hides no data."""
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=column_count, frameon=False, fontsize=9, columnspacing=1.2
    )
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT_STYLE)


def escape_unprintable(text: object, max_length: int | None = None) -> str:
    """With control characters and lone surrogates written as escapes, since neither XML nor UTF-8 can hold them."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))
    return escaped if max_length is None or len(escaped) <= max_length else escaped[: max_length - 1] + "…"

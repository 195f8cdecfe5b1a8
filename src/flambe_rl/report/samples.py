"""Sample observations of each latent: as images, points in a plane, text or rows of numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flambe_rl.array_types import Array, Float, Int, Num
from flambe_rl.data.spaces import Codec
from flambe_rl.model import Model
from flambe_rl.models.base import resample_systematic
from flambe_rl.report import canvas, geometry
from flambe_rl.report.nodes import NODE_KIND_CAPTIONS, LatentGraph, Nodes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# What fits legibly across the page.
MAX_PANELS = 24  # one for each latent
MAX_PANEL_COLUMNS = 6
MAX_HEATMAP_ROWS = 12  # observations in a panel, as a heat map
MAX_IMAGES = 3  # observations in a panel, as images
MAX_TEXT_LINES = 4  # observations in a panel, as text
MAX_TEXT_VALUES = 6  # the size of the largest observation that is shown as text
MAX_PIXELS = 128  # along a side of an image; it is drawn no larger than that
MAX_SCATTER_POINTS = 20_000  # bounds the drawing time


class NodeEmission(NamedTuple):
    """One node, and its distribution over observations."""

    title: str
    x: Num[Array, "m D"]  # all the outcomes of its step
    rows: Int[Array, "k"]
    weight: Float[Array, "k"]

    def sample_observations(self, count: int) -> Num[Array, "n D"]:
        return self.x[self.rows[resample_systematic(self.weight, min(count, len(self.rows)))]]


def observations(model: Model, step: int | None = None) -> Figure:
    """Plot sample observations of each latent of `model` that `step` leads to; by default, for a few steps.

    Returns a figure with its caption in `get_label()`. Raises `ValueError` unless 0 <= `step` < horizon.
    """
    latent_graph = LatentGraph(model)
    h = latent_graph.resolve_step(step)
    reference_nodes = latent_graph.build_nodes(h)
    if reference_nodes.kind == "region" or (model.codec.observation.width == 2 and model.codec.dtype.kind == "f"):
        return _plot_scatter(reference_nodes, "" if latent_graph.is_stationary else f" at step {h + 1}")
    steps = (
        [h]
        if latent_graph.is_stationary or step is not None
        else _select_evenly(latent_graph.visited_steps, MAX_PANEL_COLUMNS)
    )
    columns = [reference_nodes if h == other else latent_graph.build_nodes(other) for other in steps]
    emissions = [
        [
            _get_emission(nodes, i, "" if latent_graph.is_stationary else f"step {h + 1}, ")
            for i in _select_evenly(range(len(nodes)), MAX_PANELS // len(steps))
        ]
        for h, nodes in zip(steps, columns, strict=True)
    ]
    if len(steps) == 1:
        emissions = [emissions[0][i::MAX_PANEL_COLUMNS] for i in range(min(MAX_PANEL_COLUMNS, len(emissions[0])))]
    shown_count, total_count = sum(map(len, emissions)), sum(nodes.total_count for nodes in columns)
    title = f"Observations of each {reference_nodes.kind}"
    if shown_count < total_count:
        title = f"Observations of {shown_count} of {total_count:,} {reference_nodes.kind}s, from common to rare"
    title += f", at {len(steps)} of {model.horizon:,} steps" * (
        not latent_graph.is_stationary and len(steps) < model.horizon
    )
    figure = _plot_panels(model.codec, title, emissions)
    figure.set_label(
        str(figure.get_label()) + "".join(dict.fromkeys(NODE_KIND_CAPTIONS[nodes.kind] for nodes in columns))
    )
    return figure


def _select_evenly(items: Any, max_count: int) -> list[int]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)]


def _get_emission(nodes: Nodes, i: int, prefix: str) -> NodeEmission:
    row = nodes.emissions[[i]]
    title = f"{prefix}{nodes.kind} {nodes.node_ids[i]}{' (end)' * int(nodes.terminal_mask[i])}"
    return NodeEmission(title, nodes.outcomes.x, row.indices, row.data)


def _iterate_leaves(batch: Any, path: str = "") -> Iterator[tuple[str, Array]]:
    """The arrays in a batch of observations, with the keys that lead to them."""
    if isinstance(batch, dict):
        for key, part in batch.items():
            yield from _iterate_leaves(part, f"{path}.{key}" if path else str(key))
    elif isinstance(batch, tuple):
        for part in batch:
            yield from _iterate_leaves(part, path)
    else:
        yield path, batch


def _to_images(batch: Array) -> Num[Array, "n height width channels"] | None:
    """None if the observations are no images. Of a stack of frames, the last."""
    while batch.ndim > 4:
        batch = batch[:, -1]
    if batch.ndim == 4 and batch.shape[3] not in (1, 3) and batch.shape[1] < batch.shape[3]:
        batch = np.moveaxis(batch, 1, 3)  # the channels came first
    batch = batch[..., None] if batch.ndim == 3 else batch
    if batch.ndim < 4 or min(batch.shape[1:3]) < 3:
        return None
    stride = math.ceil(max(batch.shape[1:3]) / MAX_PIXELS)
    if batch.shape[3] != 3:
        batch = batch.mean(3, keepdims=True)
    return batch[:, ::stride, ::stride].astype(np.float64)


def _plot_panels(codec: Codec, title: str, columns: list[list[NodeEmission]]) -> Figure:
    emissions, row_count = [emission for column in columns for emission in column], max(map(len, columns))
    leaves = list(_iterate_leaves(codec.decode(emissions[0].x[:1])))
    image_indices = [i for i, (_, leaf) in enumerate(leaves) if _to_images(leaf) is not None]
    is_text = not image_indices and sum(leaf.size for _, leaf in leaves) <= MAX_TEXT_VALUES
    max_support_size = max(len(emission.rows) for emission in emissions)
    height = (
        0.3 + 0.16 * min(max_support_size, MAX_TEXT_LINES)
        if is_text
        else 1.6
        if image_indices and max_support_size == 1
        else 1.0
    )
    figure = canvas.create_figure(title, "", canvas.FULL_WIDTH, 0.5 + height * row_count)
    grid = figure.add_gridspec(row_count, len(columns))
    panels = [figure.add_subplot(grid[i, j]) for j, column in enumerate(columns) for i in range(len(column))]
    for axes, emission in zip(panels, emissions, strict=True):
        axes.set_axis_off()
        axes.set_title(emission.title, fontsize=8.5, pad=3, loc="left", color=canvas.BLUE)
    if is_text:
        figure.set_label("The likeliest observations of each, with their chances where there are several.")
        for axes, emission in zip(panels, emissions, strict=True):
            text = _format_observations(codec, emission, 130 // len(columns))
            axes.text(0, 1, text, va="top", fontsize=8.5, in_layout=False, **canvas.LITERAL_TEXT_STYLE)
    elif image_indices:
        largest = max(image_indices, key=lambda i: leaves[i][1].size)
        key = leaves[largest][0]
        batches = [
            list(_iterate_leaves(codec.decode(emission.sample_observations(MAX_IMAGES))))[largest][1]
            for emission in emissions
        ]
        _draw_images(panels, [images for images in map(_to_images, batches) if images is not None])
        caption = (
            f"Up to {MAX_IMAGES} observations of each"
            if max_support_size > 1
            else "The one observation that stands for each"
        )
        figure.set_label(f"{caption}, scaled to the range of those shown." + f" This is the part “{key}”." * bool(key))
    else:
        _draw_heatmaps(figure, panels, emissions)
    return figure


def _format_observations(codec: Codec, emission: NodeEmission, max_length: int) -> str:
    x, inverse_indices = np.unique(emission.x[emission.rows], axis=0, return_inverse=True)
    weight, leaves, lines = (
        np.bincount(inverse_indices.ravel(), emission.weight),
        list(_iterate_leaves(codec.decode(x))),
        [],
    )
    for i in np.argsort(-weight, kind="stable")[:MAX_TEXT_LINES]:
        parts = []
        for key, leaf in leaves:
            numbers = " ".join(
                f"{value:.3g}" if isinstance(value, float) else str(value) for value in leaf[i].ravel().tolist()
            )
            parts.append(
                f"{canvas.escape_unprintable(key, max(max_length // len(leaves) - 4, 4))}={numbers}" if key else numbers
            )
        probability_text = f"  ({weight[i]:.0%})" * (len(x) > 1)
        lines.append(canvas.escape_unprintable(", ".join(parts), max_length - len(probability_text)) + probability_text)
    return "\n".join(lines)


def _draw_images(panels: list[Axes], batches: list[Float[Array, "n height width channels"]]) -> None:
    low, high = min(batch.min() for batch in batches), max(batch.max() for batch in batches)
    for axes, batch in zip(panels, batches, strict=True):
        scaled = np.pad((batch - low) / (high - low or 1), ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=1)
        strip = np.hstack(list(scaled))[:, :-1]
        axes.imshow(np.broadcast_to(strip, (*strip.shape[:2], 3)), interpolation="none")
        axes.set_anchor("NW")


def _draw_heatmaps(figure: Figure, panels: list[Axes], emissions: list[NodeEmission]) -> None:
    batches = [emission.sample_observations(MAX_HEATMAP_ROWS).astype(np.float64) for emission in emissions]
    steps = np.repeat([id(emission.x) for emission in emissions], list(map(len, batches)))
    all_rows = np.concatenate(batches)
    batches = [
        batch - all_rows[steps == id(emission.x)].mean(0) for emission, batch in zip(emissions, batches, strict=True)
    ]
    scale = np.concatenate(batches).std(0)
    selection = np.sort(np.argsort(-scale, kind="stable")[:MAX_PIXELS])
    for axes, batch in zip(panels, batches, strict=True):
        rows = (batch / np.where(scale > 0, scale, 1))[:, selection]
        image = axes.imshow(rows, cmap="RdBu_r", vmin=-2.5, vmax=2.5, aspect="auto", interpolation="none")
    canvas.add_colorbar(figure, image, "standardised value")
    figure.set_label(
        "In each panel a row is one observation and a column one coordinate, less its mean over the step's panels. "
        "Vertical stripes that differ between panels are what tells the latents apart."
        + f" These are the {MAX_PIXELS} coordinates that vary most."
        * (len(selection) < len(scale))
    )


def _plot_scatter(nodes: Nodes, title_suffix: str) -> Figure:
    caption = f"Each point is an observation that the model can emit, coloured by its {nodes.kind}; crosses end the "
    caption += "episode. The model knows nothing of the blank areas." + NODE_KIND_CAPTIONS[nodes.kind]
    points, axis_labels = geometry.project_observations(nodes.outcomes.x)
    title = f"Observations of each {nodes.kind}{title_suffix}"
    title += f": the {len(nodes)} most visited of {nodes.total_count:,}" * (len(nodes) < nodes.total_count)
    figure, axes = canvas.create_plot(title, caption, axis_labels[0], axis_labels[1], canvas.FULL_WIDTH, 5.2)
    node, row = (index[:: nodes.emissions.nnz // MAX_SCATTER_POINTS + 1] for index in nodes.emissions.nonzero())
    terminal_mask, size = nodes.outcomes.terminated[row], float(np.clip(60_000 / len(row), 4, 30))
    for selection, marker in ((~terminal_mask, "."), (terminal_mask, "x")):
        style: dict[str, Any] = {"cmap": "tab20", "vmin": 0, "vmax": 20, "linewidths": 0.8 * (marker == "x")}
        colors = (2 * node[selection] + node[selection] // 10) % 20 + 0.5  # the strong colours first
        canvas.draw_points(axes, points[row[selection]], s=3 * size, c=colors, marker=marker, rasterized=True, **style)
    for (x, y), node_id in zip(nodes.emissions @ points, nodes.node_ids, strict=True) if len(nodes) <= 150 else ():
        axes.text(x, y, str(node_id), ha="center", va="center", fontsize=7, fontweight="bold")
    return figure

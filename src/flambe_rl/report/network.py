"""The latent transition graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flambe_rl.array_types import Array, Bool, Float
from flambe_rl.model import Model
from flambe_rl.report import canvas, geometry
from flambe_rl.report.canvas import GRAY, ORANGE
from flambe_rl.report.nodes import NODE_KIND_CAPTIONS, Edges, LatentGraph, Nodes
from flambe_rl.validation import validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_GRAPH_STEPS = 25  # columns that fit across the page
MIN_EDGE_PROBABILITY = 0.05  # edges of lower probability are omitted
MAX_ARROWS = 3000  # more are illegible
MAX_LINE_WIDTH = 3.0  # in points, for an edge of probability 1
MAX_LABELED_NODES = 130  # with more nodes, their ids would overlap
MAX_LABELED_EDGES = 4  # with more action-dependent edges in a step, their action labels would overlap
# A label lists each action with this fraction of the best action's probability: a latent may contain several states.
MIN_ACTION_LABEL_RATIO = 0.4
# An edge is action-dependent below this ratio of mean to maximum probability. One of two actions gives 0.5.
MAX_RANDOM_ACTION_RATIO = 0.55


def graph(model: Model, start: int = 0) -> Figure:
    """Plot the transition probabilities between the latents of `model`.

    A non-stationary model is drawn with one column per step, for 25 steps from step `start`.
    Returns a figure with its caption in `get_label()`. Raises `ValueError` unless 0 <= `start` < horizon.
    """
    latent_graph = LatentGraph(model)
    start = validate_integer("start", start, 0, model.horizon - 1)
    return (
        _plot_stationary_graph(latent_graph)
        if latent_graph.is_stationary
        else _plot_layered_graph(model, latent_graph, start)
    )


def _find_action_dependent_edges(edges: Edges) -> Bool[Array, "G G2"]:
    return edges.mean_probability < MAX_RANDOM_ACTION_RATIO * edges.max_probability


def _plot_layered_graph(model: Model, latent_graph: LatentGraph, start: int) -> Figure:
    from matplotlib.collections import LineCollection

    steps = range(start, max(min(start + MAX_GRAPH_STEPS, latent_graph.visited_steps[-1] + 1), start + 1))
    columns = [latent_graph.build_nodes(h) for h in range(start - 1, steps.stop)]
    max_drawn_count, max_total_count = max(map(len, columns)), max(nodes.total_count for nodes in columns)
    title = "Latent transition graph"
    title += f", steps {start} to {steps[-1]} of {model.horizon:,}" * (len(steps) < model.horizon)
    title += f": the {max_drawn_count} most visited of up to {max_total_count:,} latents" * (
        max_total_count > max_drawn_count
    )
    caption = (
        "Each column holds the latents that the observation at that step comes from, the commonest at the bottom. A "
        "line's width is the chance of that move if each observation gets the best action for it; those below "
        f"{MIN_EDGE_PROBABILITY:g} and actions without data are left out. Where few moves need a certain action, "
        "it is written above their source; two actions mean that the latent holds states which need "
        "different ones."
    )
    caption += "".join(dict.fromkeys(NODE_KIND_CAPTIONS[nodes.kind] for nodes in columns))
    caption += f" No data lie beyond step {steps[-1]}." * (
        latent_graph.visited_steps[-1] == steps[-1] < model.horizon - 1
    )
    figure, axes = canvas.create_plot(
        title, caption, "step", "", canvas.FULL_WIDTH, max(1.7 + 0.36 * max_drawn_count, 2.9)
    )
    for h, sources, targets in zip(steps, columns, columns[1:], strict=False):
        edges = latent_graph.build_edges(h, sources, targets)
        drawn_mask, action_dependent_mask = (
            edges.max_probability >= MIN_EDGE_PROBABILITY,
            _find_action_dependent_edges(edges),
        )
        for mask, color, z_order in (
            (drawn_mask & ~action_dependent_mask, "#c5ccd3", 1),
            (drawn_mask & action_dependent_mask, ORANGE, 2),
        ):
            lines = [[(h, i), (h + 1, j)] for i, j in np.argwhere(mask)]
            widths = MAX_LINE_WIDTH * edges.max_probability[mask]
            axes.add_collection(LineCollection(lines, linewidths=widths, colors=color, zorder=z_order))
        labeled_mask = drawn_mask & action_dependent_mask
        if labeled_mask.sum() <= MAX_LABELED_EDGES:
            for i in np.flatnonzero(labeled_mask.any(1)):
                probability = np.stack([matrix.toarray()[i, labeled_mask[i]] for matrix in edges.by_action])
                actions = np.flatnonzero((probability > MIN_ACTION_LABEL_RATIO * probability.max(0)).any(1))
                text = ",".join(str(model.codec.decode_action(action)) for action in actions[:2]) + "…" * (
                    len(actions) > 2
                )
                style: dict[str, Any] = {"ha": "center", "fontsize": 8, "color": "#9c4a00", "fontweight": "bold"}
                axes.annotate(text, (h, i), (-7 * (h == 0), 8), textcoords="offset points", **style)
    positions = [np.c_[np.full(len(nodes), start + i), np.arange(len(nodes))] for i, nodes in enumerate(columns)]
    _draw_nodes(figure, axes, np.concatenate(positions), columns, 150, True, "model's chance, random actions")
    axes.axis((start - 0.6, steps.stop + 0.6, -0.5, max_drawn_count - 0.3))
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    canvas.set_integer_ticks(axes.xaxis)
    return figure


def _plot_stationary_graph(latent_graph: LatentGraph) -> Figure:
    from matplotlib.colors import to_rgba_array

    nodes = latent_graph.build_nodes(0)
    edges = latent_graph.build_edges(1, nodes, nodes)
    probability = edges.max_probability * ~np.eye(len(nodes), dtype=bool)
    drawn_mask = probability >= MIN_EDGE_PROBABILITY
    drawn_mask.flat[np.argsort(-probability, axis=None, kind="stable")[MAX_ARROWS:]] = False
    title, axis_labels = (
        f"Latent transition graph: {nodes.total_count:,} {nodes.kind}{'s' * (nodes.total_count > 1)}",
        ["", ""],
    )
    title += f", of which the {len(nodes)} most visited are drawn" * (len(nodes) < nodes.total_count)
    caption = (
        "All steps share this graph. An arrow is darker the likelier its move is under the best action for it; "
        f"those below {MIN_EDGE_PROBABILITY:g}, moves that stay in place and actions without data are left out."
    )
    caption += f" Only the {MAX_ARROWS:,} likeliest are drawn." * int(
        (probability >= MIN_EDGE_PROBABILITY).sum() > MAX_ARROWS
    )
    caption += NODE_KIND_CAPTIONS[nodes.kind]
    if nodes.kind == "region":
        points, axis_labels = geometry.project_observations(nodes.outcomes.x)
        positions = nodes.emissions @ points
    else:
        positions = geometry.compute_graph_layout(drawn_mask)
        caption += " Nodes lie close together if few moves part them."
    figure, axes = canvas.create_plot(
        title, caption, axis_labels[0], axis_labels[1], canvas.FULL_WIDTH, 4.2 if len(nodes) < 20 else 6.2
    )
    source, target = np.nonzero(drawn_mask)
    colors = to_rgba_array(["#57606a", ORANGE])[_find_action_dependent_edges(edges)[drawn_mask] * 1]
    colors[:, 3] = 0.15 + 0.75 * probability[drawn_mask] / probability.max(initial=MIN_EDGE_PROBABILITY)
    displacement, show_ids = positions[target] - positions[source], len(nodes) <= MAX_LABELED_NODES
    if len(displacement):
        style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "headwidth": 5, "rasterized": True}
        axes.quiver(
            *(positions[source] + 0.1 * displacement).T,
            *(0.68 * displacement).T,
            color=colors,
            width=0.002 if show_ids else 0.001,
            **style,
        )
    _draw_nodes(
        figure, axes, positions, [nodes], 170 if show_ids else 16, show_ids, "visits in an episode of random actions"
    )
    if nodes.kind != "region":
        axes.set_axis_off()
        axes.set_aspect("equal", "datalim")
    return figure


def _draw_nodes(
    figure: Figure,
    axes: Axes,
    positions: Float[Array, "G 2"],
    node_sets: list[Nodes],
    size: float,
    show_ids: bool,
    colorbar_label: str,
) -> None:
    """Draw the nodes, coloured by their visits under random actions, and the legend."""
    from matplotlib.lines import Line2D

    visits = np.concatenate([nodes.visits for nodes in node_sets])
    terminal_mask = np.concatenate([nodes.terminal_mask for nodes in node_sets])
    node_ids = np.concatenate([nodes.node_ids for nodes in node_sets])
    norm = canvas.build_log_norm(visits)
    for mask, marker in ((~terminal_mask, "o"), (terminal_mask, "s")):
        markers = canvas.draw_points(
            axes, positions[mask], s=size, c=visits[mask], norm=norm, marker=marker, zorder=3, linewidths=0
        )
    for (x, y), node_id, shade in (
        zip(positions, node_ids, norm(visits.clip(canvas.MIN_LOG_SCALE_VALUE)), strict=True) if show_ids else ()
    ):
        axes.text(
            x, y, str(node_id), ha="center", va="center_baseline", fontsize=6.5, color="k" if shade > 0.6 else "w"
        )
    canvas.add_colorbar(figure, markers, colorbar_label)
    handles = [
        Line2D([], [], color=ORANGE, label="needs a certain action"),
        Line2D([], [], color=GRAY, label="most actions"),
    ]
    if terminal_mask.any():
        handles.append(Line2D([], [], color=GRAY, marker="s", linestyle="", label="ends the episode"))
    canvas.add_legend(figure, handles)

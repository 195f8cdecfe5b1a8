"""The features φ(x, a), projected on a plane."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.model import Model
from flambe_rl.models.base import resample_systematic
from flambe_rl.numerics.arrays import normalize_rows
from flambe_rl.numerics.sparse import SparseArray, to_dense, to_matrix
from flambe_rl.report import canvas, geometry
from flambe_rl.report.nodes import LatentGraph

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FEATURE_POINTS = 4000  # pairs (x, a)
MAX_DIRECT_RANK = 32  # beyond it features are nearly orthogonal, and two principal axes explain little variance
SUCCESSOR_DISCOUNT = 0.95  # an effective horizon of 20 steps
JITTER_FRACTION = 0.012  # of the figure's span, so that equal features show as a cloud
MAX_ACTION_COLORS = 10  # the size of Matplotlib's tab10 colour map
MIN_VARIANCE_FRACTION = 1e-3  # if the second principal axis explains less, the y axis shows the action instead


def features(model: Model, step: int | None = None) -> Figure:
    """Plot φ(x, a) of `model` on its first two principal axes, for the observations of `step`.

    By default `step` is a middle step. Returns a figure with its caption in `get_label()`.
    Raises `ValueError` unless 0 <= `step` < horizon.
    """
    latent_graph = LatentGraph(model)
    h = latent_graph.resolve_step(step)
    arrivals, phi = latent_graph.mdp.get_layer(h)
    tried_mask = latent_graph.get_tried_fractions(h) > 0.5
    nodes = latent_graph.build_nodes(h)
    title = "Features" if latent_graph.is_stationary and h else f"Features at step {h}"
    if not tried_mask.any():
        return canvas.create_placeholder(
            title, "No action was tried in the observations that this step can begin with."
        )
    rng = np.random.default_rng(0)
    weight = (tried_mask * np.asarray(abs(to_matrix(arrivals.mu)).sum(0))[:, None]).ravel()
    pairs = (
        np.unique(resample_systematic(weight, MAX_FEATURE_POINTS))
        if tried_mask.sum() > MAX_FEATURE_POINTS
        else np.flatnonzero(tried_mask)
    )
    row, action = np.divmod(rng.permutation(pairs), tried_mask.shape[1])
    phi, rank = phi[row, action], phi.shape[-1]
    caption = "Each point is one observation with one action that was tried there, slightly jittered."
    if is_direct := rank <= MAX_DIRECT_RANK:
        vectors = to_dense(phi)
        caption += " Pairs with the same features have the same future in the model."
    else:
        vectors = node_probabilities = (SparseArray.from_array(phi).csr @ nodes.entry_weights).toarray()
        caption += f" The {rank:,} features are nearly orthogonal, so they are first mapped linearly to "
        if latent_graph.is_stationary:
            transition_matrix = normalize_rows(latent_graph.build_edges(1, nodes, nodes).mean_probability)
            vectors = node_probabilities @ np.linalg.inv(np.eye(len(nodes)) - SUCCESSOR_DISCOUNT * transition_matrix)
            caption += "the discounted visits that random actions then pay to each node of the graph. Pairs with "
            caption += "similar futures lie close together."
        else:
            caption += "the chance of each node of the graph."
    vertices = np.eye(rank)[nodes.node_ids] if is_direct and nodes.kind == "latent" else vectors[:0]
    project, variance_fractions = geometry.fit_principal_projection(vectors)
    axis_labels = [
        f"principal axis {i + 1} ({fraction:.0%} of the variance)" for i, fraction in enumerate(variance_fractions)
    ]
    caption += " All features are equal here: the model predicts one future for every pair." * (
        not variance_fractions.any()
    )
    caption += " A numbered ring is the feature that is certain of that latent." * bool(len(vertices))
    figure, axes = canvas.create_plot(
        f"{title}, rank {rank:,}", caption, axis_labels[0], axis_labels[1], canvas.FULL_WIDTH, 4
    )
    points, vertices = project(vectors), project(vertices)
    span = np.ptp(np.concatenate([points, vertices]), axis=0)
    span = np.maximum(span, span.max() / 4 if span.max() > 1e-4 else 1)
    points = points + JITTER_FRACTION * span * rng.standard_normal(points.shape) / (1 if is_direct else 3)
    if has_action_axis := is_direct and variance_fractions[1] < MIN_VARIANCE_FRACTION:  # the second axis is free
        points[:, 1], vertices = action + rng.uniform(-0.25, 0.25, len(action)), vertices * [1, 0] - [0, 1]
        axes.set_ylabel("index of the action")
        axes.set_yticks(range(0, tried_mask.shape[1], tried_mask.shape[1] // 16 + 1))
    axes.update_datalim(points.mean(0) + np.outer([-1, 1], span) / 4)
    style: dict[str, Any] = {"s": 24 if len(points) < 500 else 9, "linewidths": 0, "alpha": 0.7, "rasterized": True}
    if not is_direct:
        visits: Float[Array, "n"] = nodes.visits[node_probabilities.argmax(1)] * node_probabilities.any(1)
        markers = canvas.draw_points(axes, points, c=visits, norm=canvas.build_log_norm(visits), **style)
        canvas.add_colorbar(figure, markers, "visits of random actions to the next node")
    elif has_action_axis:
        canvas.draw_points(axes, points, color=canvas.BLUE, **style)
    elif tried_mask.shape[1] > MAX_ACTION_COLORS:
        canvas.add_colorbar(
            figure, canvas.draw_points(axes, points, c=action, cmap="turbo", **style), "index of the action"
        )
    else:
        canvas.draw_points(axes, points, c=action, cmap="tab10", vmin=-0.5, vmax=MAX_ACTION_COLORS - 0.5, **style)
        canvas.add_legend(
            figure, [_build_legend_handle(a, f"action {model.codec.decode_action(a)}") for a in np.unique(action)], 5
        )
    canvas.draw_points(axes, vertices, s=260, facecolors="none", edgecolors="#24292f", linewidths=0.8)
    for position, node_id in zip(vertices, nodes.node_ids, strict=False):
        axes.annotate(str(node_id), position, (9, 5), textcoords="offset points", fontsize=9)
    axes.margins(0.07)
    return figure


def _build_legend_handle(action: int, label: str) -> Any:
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    return Line2D([], [], color=colormaps["tab10"](action), marker="o", linestyle="", label=label)

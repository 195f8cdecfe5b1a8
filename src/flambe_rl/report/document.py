"""The HTML page: the findings, the figures and the settings in one file that needs no network and no scripts."""

from __future__ import annotations

import base64
import html
import io
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from flambe_rl.credentials import redact_value
from flambe_rl.evaluate import Evaluation
from flambe_rl.model import Model
from flambe_rl.report import achieved, canvas, history, network, projection, samples, verdict
from flambe_rl.report.verdict import Finding
from flambe_rl.storage.atomic import write_atomically
from flambe_rl.validation import validate_instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RASTER_DPI = 150  # for scatter plots; all else is vector graphics
STATUS_SYMBOLS = {"good": "✓", "bad": "✗", "unknown": "?"}
STYLESHEET = """
body{font:16px/1.45 system-ui,sans-serif;color:#1f2328;background:#fff;max-width:64rem;margin:0 auto;padding:1rem;
overflow-wrap:anywhere}
h1{font-size:1.6rem;margin:.5rem 0}h2{font-size:1.2rem;margin:2rem 0 .8rem;border-bottom:1px solid #d0d7de}
.good{--ink:#116329;--tint:#e6f6ea}.bad{--ink:#b3261e;--tint:#fdecea}.unknown{--ink:#57606a;--tint:#f2f4f6}
.verdict{background:var(--tint);border-left:5px solid var(--ink);padding:.7rem 1rem}
.verdict strong{color:var(--ink);font-size:1.2rem;display:block}
.findings,.figures{display:grid;gap:.8rem;grid-template-columns:repeat(auto-fit,minmax(min(13rem,100%),1fr))}
.findings div{border:1px solid #d0d7de;border-radius:6px;padding:.6rem .8rem;font-size:.9rem}
.findings h3{margin:0;font-size:.9rem;color:var(--ink)}.findings b{display:block;font-size:1.3rem}
.figures{gap:1.6rem;grid-template-columns:repeat(auto-fit,minmax(min(24rem,100%),1fr))}
figure{margin:0;min-width:0}figure div{overflow-x:auto}img{width:100%;display:block}
.wide{grid-column:1/-1}.wide img{min-width:46rem}figcaption,th{color:#57606a;font-size:.9rem}
th{text-align:left;font-weight:400;padding:.1rem 1.5rem .1rem 0;vertical-align:baseline;min-width:7rem}
"""


def page(
    model: Model,
    path: str | PathLike[str],
    evaluation: Evaluation | None = None,
    *,
    baseline: Evaluation | None = None,
    predicted: float | None = None,
    predicted_interval: tuple[float, float] | None = None,
    missing: str = "No evaluation was given.",
    settings: Mapping[str, Any] | None = None,
    title: str = "FLAMBE run",
) -> list[Finding]:
    """Write the report to `path`, and return the findings that head it.

    Args:
        model: The model to describe.
        path: The HTML file. One that exists is replaced.
        evaluation: Of a plan in this model.
        baseline: The evaluation of `RandomPolicy(model)` under the same reward.
        predicted: Without an evaluation, the return to show. By default, that of `model.plan()`.
        predicted_interval: The 95% interval of `predicted`.
        missing: Without an evaluation, the reason that the page gives.
        settings: Shown as a table, with credentials redacted.
        title: The page's heading.

    Returns:
        The findings on coverage, held-out likelihood, prediction and return, then one for each diagnostic that refutes
        the model.

    Raises:
        TypeError: `model` is not a `Model`, or `evaluation` or `baseline` is not an `Evaluation`.
        OSError: `path` cannot be written.
    """
    findings = [verdict.assess_coverage(validate_instance(model, Model)), verdict.assess_likelihood(model)]
    if evaluation is None:
        if predicted is None:
            policy = model.plan()
            predicted, predicted_interval = policy.value, policy.value_interval
        detail = f"{achieved.describe_interval(predicted_interval)}There is no achieved return to compare it with."
        findings.append(Finding("Prediction", "unknown", f"{predicted:.4g} predicted", detail))
        findings.append(Finding("Return", "unknown", "not measured", missing))
        run_figures = []
    else:
        run_figures = [achieved.returns(evaluation, baseline)]
        findings += [
            verdict.assess_prediction(evaluation, model.is_refuted),
            verdict.assess_return(evaluation, baseline),
        ]
    findings += verdict.list_refutations(model)
    with threadpool_limits(1, "blas"):  # the matrices are small, and more threads would only spin
        run_figures += [plot(model) for plot in (history.coverage, history.likelihood, history.ranks)]
        model_figures = [plot(model) for plot in (network.graph, samples.observations, projection.features)]
    summary = model.summary
    status, headline = verdict.summarize_findings(findings)
    stopped = f"It stopped because {summary.stopped}. {verdict.STOP_REASON_ADVICE.get(summary.stopped, '')}"
    cards = (
        f'<div class="{finding.status}"><h3>{STATUS_SYMBOLS[finding.status]} {finding.topic}</h3>'
        f"<b>{_escape_html(finding.value)}</b>{_escape_html(finding.detail)}</div>"
        for finding in findings
    )
    document = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';img-src data:;style-src 'unsafe-inline'">
<title>{_escape_html(title)}</title><link rel="icon" href="data:,"><style>{STYLESHEET}</style></head><body>
<h1>{_escape_html(title)}</h1>
<p class="verdict {status}"><strong>{STATUS_SYMBOLS[status]} {headline}</strong>{_escape_html(stopped)}</p>
<div class="findings">{"".join(cards)}</div>
<h2>The run</h2><div class="figures">{"".join(map(_render_figure, run_figures))}</div>
<h2>The model</h2><div class="figures">{"".join(map(_render_figure, model_figures))}</div>
<h2>Summary</h2>{_render_table(_collect_statistics(model))}
{f"<h2>Settings</h2>{_render_table(redact_value(settings))}" if settings else ""}
</body></html>
"""
    write_atomically(Path(path).expanduser(), document.encode())
    return findings


def _escape_html(value: object) -> str:
    return html.escape(canvas.escape_unprintable(value))


def _collect_statistics(model: Model) -> dict[str, Any]:
    summary = model.summary
    counts = {"episodes": summary.episodes, "env steps": summary.steps, "rounds": len(summary.history)}
    counts |= {"transitions fitted": summary.transitions, "horizon": model.horizon, "actions": model.codec.num_actions}
    return {name: f"{count:,}" for name, count in counts.items()} | {
        "classes": list(dict.fromkeys(summary.classes)),
        "rank": " to ".join(f"{rank:,}" for rank in sorted({min(summary.ranks), max(summary.ranks)})),
        "one model for all steps": "yes" if summary.stationary else "no",
        "seed": summary.seed,
    }


def _render_table(rows: Mapping[str, Any]) -> str:
    cells = {key: ", ".join(map(str, value)) if isinstance(value, list) else value for key, value in rows.items()}
    lines = (
        f"<tr><th>{_escape_html(key)}</th><td>{_escape_html(value)}</td></tr>"
        for key, value in cells.items()
        if value is not None and value != ""
    )
    return f"<table>{''.join(lines)}</table>"


def _render_figure(figure: Figure) -> str:
    from matplotlib import rc_context

    # The browser draws the text, with its own fonts for what Matplotlib's lack. The salt makes the SVG deterministic.
    options: Any = {"svg.fonttype": "none", "svg.hashsalt": "flambe-rl", "svg.image_inline": True}
    with rc_context(options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", dpi=RASTER_DPI, metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    css_class, caption = (
        "wide" if figure.get_figwidth() > canvas.HALF_WIDTH else "half",
        _escape_html(figure.get_label()),
    )
    image = f'<img alt="Figure: {_escape_html(figure.get_suptitle())}" src="{source}">'
    return f'\n<figure class="{css_class}"><div>{image}</div><figcaption>{caption}</figcaption></figure>'

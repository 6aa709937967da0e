"""A log as one page, which has no scripts and fetches nothing."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import astuple
from html import escape
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from fusetune.core.device import Device, Rates
from fusetune.records.index import RecordIndex
from fusetune.records.overview import Overview, overviews_on, search_histories

_CURVES, _SEARCHES, _LONGEST_LABEL = 6, 6, 60
_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>fusetune report</title>
<style>
body { font: 15px system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
img { width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; min-width: 60rem }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #ddd; text-align: left }
@media (max-width: 48rem) {
  table { min-width: 0 }
  tr { display: flex; flex-wrap: wrap; padding: .3rem 0; border-bottom: 1px solid #ddd }
  th { display: none }
  td { padding: 0 .6rem 0 0; border: 0; overflow-wrap: anywhere }
  td:nth-child(-n+2) { font-weight: bold }
  td:nth-child(3), td:last-child { width: 100% }
  td:nth-child(4)::after { content: " trials," }
  td:nth-child(5)::after { content: " failed," }
  td:nth-child(6)::before { content: "best ms: " }
}
</style>
<h1>fusetune report</h1>
<p>A kernel lies above the roofline if it computes in fewer bits, or if Winograd saves it some of
the operations that are counted. The roofline is measured for the CPU that made this page, and
nominal for any other device.</p>
"""


def render(index: RecordIndex, rates_of: Callable[[Device], Rates] = Rates.nominal) -> str:
    parts = [_START]
    for device in index.devices:
        rows, histories = overviews_on(index, device), search_histories(index, device)
        plots = [_plot("The model's latency over each search", _latency, histories)] * bool(
            histories
        )
        plots += [_plot("Tuning curves of the slowest workloads", _curves, rows)]
        plots += [_plot("Roofline", _roofline, rows, rates_of(device))]
        parts += [f"<h2>{escape(str(device))}</h2>", f'<div class="plots">{"".join(plots)}</div>']
        parts += [f'<div class="table">{_table(rows)}</div>']
    return "\n".join([*parts, "</html>\n"])


def _plot(title: str, draw: Callable[..., None], *data: Any) -> str:
    """A log's text is drawn as it is, and never read as a formula."""
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(4.4, 4.8), layout="constrained")
        draw(axes := figure.subplots(), *data)
        axes.set_title(title)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower left", fontsize=8, frameon=False)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<img alt="{escape(title)}" src="{source}">'


def _label(text: str) -> str:
    plain = "".join(each if each.isprintable() else " " for each in text)
    return plain if len(plain) <= _LONGEST_LABEL else f"{plain[: _LONGEST_LABEL - 1]}…"


def _latency(axes: Any, histories: dict[str, list[tuple[float, float]]]) -> None:
    for started, points in list(histories.items())[-_SEARCHES:]:
        axes.step(*zip(*points, strict=True), where="post", label=_label(f"from {started}"))
    axes.set(xlabel="seconds of search", ylabel="ms, as the sum of the kernels' best times")


def _curves(axes: Any, rows: Sequence[Overview]) -> None:
    for number, row in enumerate(rows[:_CURVES], start=1):
        if row.curve:
            best = np.minimum.accumulate(row.curve)
            label = f"{number}. " + "\n".join(map(_label, filter(None, [row.layer, row.workload])))
            axes.step(range(1, len(best) + 1), best[-1] / best, ".-", where="post", label=label)
    axes.set(xlabel="trials", ylabel="speed so far, over the best")
    axes.locator_params(axis="x", integer=True)


def _roofline(axes: Any, rows: Sequence[Overview], rates: Rates) -> None:
    """The slowest workloads have their numbers in the table."""
    peak, bandwidth, cached = (each / 1e9 for each in astuple(rates))
    ridge = peak / bandwidth if min(peak, bandwidth) > 0 else 1
    points = [
        (number, row.flops / row.traffic_bytes, row.flops / row.time_ms / 1e6)
        for number, row in enumerate(rows, start=1)
        if row.time_ms and min(row.flops, row.traffic_bytes) > 0
    ]
    across = np.sort(
        [ridge / 8, ridge * bandwidth / (cached or 1), ridge, ridge * 8, *(x for _, x, _ in points)]
    )
    axes.plot(across, np.minimum(peak, across * bandwidth), "k", label="main memory, and float32")
    axes.plot(across, np.minimum(peak, across * cached), "k:", label="a cache, and float32")
    for number, x, y in points:
        axes.plot(x, y, "o", color=f"C{number - 1}" if number <= _CURVES else "silver", ms=4)
        if number <= _CURVES:
            axes.annotate(str(number), (x, y), xytext=(3, 3), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlabel="operations a byte", ylabel="GFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def _table(rows: Sequence[Overview]) -> str:
    def line(tag: str, *cells: object) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    lines = [line("th", "#", "layer", "workload", "trials", "failed", "best ms", "schedule")]
    for number, row in enumerate(rows, start=1):
        lines.append(
            line("td", number, row.layer, row.workload, row.trials, row.failures, *row.best)
        )
    return "\n".join(["<table>", *lines, "</table>"])

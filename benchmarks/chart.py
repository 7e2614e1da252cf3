"""Bars of speed-up, from the JSON that benchmark runs write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.interface import OURS
from benchmarks.runner import PASSES
from benchmarks.tables import Record, baseline_name, distinct, rivals, select, speedup

# Label: whether the bar is ours, its precision, and its colour.
_SERIES = {
    "warpgather, 16-bit": (True, "16-bit", "#0b4f9e"),
    "best rival, 16-bit": (False, "16-bit", "#7d7d7d"),
    "warpgather, float32": (True, "float32", "#5fb0f2"),
    "best rival, float32": (False, "float32", "#c8c8c8"),
}


def _best(operator: Record, records: list[Record], ours: bool) -> float:
    chosen = select(records, peer=OURS) if ours else rivals(records)
    return max((speedup(operator, record) or 0 for record in chosen), default=0)


def _draw_pass(axes: Any, operator: Record, pass_name: str) -> None:
    records = select(operator["records"], pass_=pass_name)
    workloads = distinct(records, "workload")
    series = {
        label: [_best(operator, select(records, workload=w, precision=p), ours) for w in workloads]
        for label, (ours, p, _) in _SERIES.items()
    }
    series = {label: ratios for label, ratios in series.items() if any(ratios)}
    thickness = 0.86 / max(len(series), 1)
    for index, (label, ratios) in enumerate(series.items()):
        places = [row + (index + 0.5) * thickness - 0.43 for row in range(len(workloads))]
        bars = axes.barh(places, ratios, thickness, label=label, color=_SERIES[label][2])
        axes.bar_label(
            bars, [f"{ratio:.1f}" if ratio else "" for ratio in ratios], size=6, padding=2
        )
    axes.axvline(1, color="black", lw=0.6)
    axes.set(yticks=range(len(workloads)), yticklabels=workloads, ylim=(len(workloads) - 0.5, -0.5))
    axes.tick_params(labelsize=8)
    axes.set_title(pass_name, size=8, pad=2)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)


def _height(operator: Record) -> float:
    return 0.75 + 0.36 * len(distinct(operator["records"], "workload"))


def _draw_column(column: Any, operators: Sequence[tuple[str, Record]]) -> None:
    heights = [_height(operator) for _, operator in operators]
    rows = column.subfigures(len(operators), squeeze=False, height_ratios=heights)[:, 0]
    for row, (name, operator) in zip(rows, operators, strict=True):
        row.suptitle(f"{name}, over {baseline_name(operator).strip('`')} in float32", size=10)
        for axes, pass_name in zip(row.subplots(1, 2, sharey=True), PASSES, strict=True):
            _draw_pass(axes, operator, pass_name)


def draw(run: Record, path: Path) -> None:
    """A pair of panels for each operator, in two columns of about the same height."""
    operators = list(run["operators"].items())
    heights = [_height(operator) for _, operator in operators]
    cut = min(range(1, len(heights) + 1), key=lambda n: max(sum(heights[:n]), sum(heights[n:])))
    parts = [part for part in (operators[:cut], operators[cut:]) if part]
    height = max(sum(heights[:cut]), sum(heights[cut:])) + 0.8
    figure = Figure(figsize=(6.5 * len(parts), height), layout="constrained")
    figure.suptitle(f"Speed-up on {run['hardware']}")
    for column, part in zip(figure.subfigures(1, len(parts), squeeze=False)[0], parts, strict=True):
        _draw_column(column, part)
    series = {bars.get_label(): bars for axes in figure.axes for bars in axes.containers}
    figure.legend(handles=list(series.values()), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)

"""Bars of speed-up, from the JSON that benchmark runs write."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.interface import OURS
from benchmarks.runner import PASSES
from benchmarks.tables import Record, distinct, select, speedup

# Label: whether the bar is ours, its precision, and its colour.
_SERIES = {
    "warpgather, 16-bit": (True, "16-bit", "#0b4f9e"),
    "warpgather, float32": (True, "float32", "#3d9be9"),
    "best other peer, float32": (False, "float32", "#b5b5b5"),
}


def _best(operator: Record, records: list[Record], ours: bool) -> float:
    chosen = [
        record
        for record in records
        if (record["peer"] == OURS) == ours and record["peer"] != operator["baseline"]
    ]
    return max((speedup(operator, record) or 0 for record in chosen), default=0)


def _draw_pass(axes: Any, operator: Record, pass_name: str) -> None:
    records = select(operator["records"], pass_=pass_name)
    workloads = distinct(records, "workload")
    series = {
        label: [_best(operator, select(records, workload=w, precision=p), ours) for w in workloads]
        for label, (ours, p, _) in _SERIES.items()
    }
    series = {label: ratios for label, ratios in series.items() if any(ratios)}
    thickness = 0.84 / max(len(series), 1)
    for index, (label, ratios) in enumerate(series.items()):
        places = [row + (index + 0.5) * thickness - 0.42 for row in range(len(workloads))]
        bars = axes.barh(places, ratios, thickness, label=label, color=_SERIES[label][2])
        axes.bar_label(bars, fmt="%.1fx", size=7, padding=2)
    axes.axvline(1, color="black", lw=0.6)
    axes.set(yticks=range(len(workloads)), yticklabels=workloads, ylim=(len(workloads) - 0.5, -0.5))
    axes.set_title(pass_name, size=10)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)


def draw(runs: Sequence[Record], path: Path, operator_name: str = "ms_deform_attn") -> None:
    """A row of panels for each run."""
    records = [run["operators"][operator_name]["records"] for run in runs]
    heights = [2.1 + 0.22 * len(distinct(some, "workload")) for some in records]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(runs), squeeze=False, height_ratios=heights)[:, 0]
    for row, run in zip(rows, runs, strict=True):
        operator = run["operators"][operator_name]
        row.suptitle(f"Speed-up over {operator['baseline']} in float32: {run['hardware']}", size=11)
        for axes, pass_name in zip(row.subplots(1, 2, sharey=True), PASSES, strict=True):
            _draw_pass(axes, operator, pass_name)
        row.legend(
            *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
        )
    figure.savefig(path, dpi=110)

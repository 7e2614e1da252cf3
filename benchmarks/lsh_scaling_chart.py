"""Curves of time, memory and error, from the JSON that `lsh_scaling` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.lsh_attention import EXACT
from benchmarks.tables import Record, distinct, select

_COLOURS = {"32 hashes": "#3d9be9", "64 hashes": "#0b4f9e", EXACT: "#e07b1a"}
_LINES = {"inference": "--", "training": "-"}
_INPUTS = {"yoso_4k": ("random", "#666666"), "yoso_4k_clustered": ("clustered", "#2a9d5c")}


def _finish(axes: Any, ticks: list[int], x: str, y: str) -> None:
    labels = [f"{tick // 1024}k" if tick % 1024 == 0 else str(tick) for tick in ticks]
    axes.set(xscale="log", yscale="log", xlabel=x, ylabel=y)
    axes.set_xticks(ticks, labels)
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params("y", which="minor", labelleft=False)
    axes.grid(lw=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_cost(axes: Any, costs: list[Record], field: str, unit: float, label: str) -> None:
    for method in distinct(costs, "method"):
        for mode, line in _LINES.items():
            records = select(costs, method=method, mode=mode)
            points = [r["tokens"] for r in records], [r[field] / unit for r in records]
            axes.plot(*points, line, marker=".", color=_COLOURS[method], label=f"{method}, {mode}")
    _finish(axes, distinct(costs, "tokens"), "tokens", label)


def _draw_errors(axes: Any, errors: list[Record]) -> None:
    for workload, (label, colour) in _INPUTS.items():
        records = select(errors, workload=workload)
        points = [r["hashes"] for r in records], [r["error"] for r in records]
        axes.plot(*points, marker=".", color=colour, label=f"{label} vectors")
    _finish(axes, distinct(errors, "hashes"), "hashes", "relative error against the expectation")
    axes.set(yscale="linear", ylim=(0, None))
    axes.legend(frameon=False)


def draw(runs: Sequence[Record], path: Path) -> None:
    """A row of panels for each run."""
    figure = Figure(figsize=(12, 4.1 * len(runs)), layout="constrained")
    for row, run in zip(figure.subfigures(len(runs), squeeze=False)[:, 0], runs, strict=True):
        shape = f"{run['heads']} heads of {run['channels']} channels, {run['dtype']}"
        row.suptitle(f"{shape}: {run['hardware']}", size=11)
        time, memory, error = row.subplots(1, 3)
        _draw_cost(time, run["costs"], "time", 1e3, "milliseconds")
        _draw_cost(memory, run["costs"], "bytes", 2**20, "peak MiB beyond the inputs")
        _draw_errors(error, run["errors"])
        row.legend(
            *time.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
        )
    figure.savefig(path, dpi=100)

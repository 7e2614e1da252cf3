"""Times deformable attention on the GPU while one size at a time changes, so that a cliff shows.

The backward pass is also timed with each scatter forced. From those times it fits the cost model
that chooses among them, and prints the table for src/sampling/attention/cuda/scatter/cost.cpp.
"""

import argparse
import ctypes
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

import warpgather as wg
from benchmarks import timing, workloads
from benchmarks.interface import PRECISIONS
from benchmarks.tables import Record, markdown
from benchmarks.workloads import Sizes
from warpgather._backend.libraries import core

# In the order of ScatterKind, in which 0 leaves the choice to the model.
SCATTERS = ["atomic", "ordered atomic", "bands", "binned bands", "patches", "ordered patches"]
_WORK_TERMS = 9


def _pyramid(height: int, width: int, levels: int) -> list[tuple[int, int]]:
    return [(-(-height >> level), -(-width >> level)) for level in range(levels)]


_BASES = {
    "decoder": Sizes(8, _pyramid(80, 80, 3), 500, 4, "boxes", 8, 32),
    "encoder": Sizes(2, _pyramid(64, 96, 4), None, 4, "near", 8, 32),
    "one large map": Sizes(4, [(128, 128)], 4000, 4, "boxes", 8, 32),
    "anywhere": Sizes(8, _pyramid(64, 64, 4), 900, 4, "uniform", 8, 32),
    "small maps": Sizes(16, _pyramid(32, 32, 2), 1000, 4, "boxes", 8, 16),
    "cameras": Sizes(6, _pyramid(58, 100, 2), 4000, 8, "pillars", 8, 32),
}
_AXES: dict[str, Sequence[Any]] = {
    "batch": [1, 4, 32],
    "queries": [100, 300, 1000, 2000, 4000, 8000, 16000],
    "heads": [4, 6, 12, 24],
    "channels": [8, 12, 14, 16, 24, 28, 32, 48, 64, 128],
    "points": [2, 3, 6, 9],
    "levels": [1, 2, 3, 5],
    "scale": [0.25, 0.5, 2],
}


def cases() -> Iterator[tuple[str, Sizes]]:
    for name, base in _BASES.items():
        height, width = base.levels[0]
        for axis, numbers in _AXES.items():
            for number in numbers if axis != "queries" or base.queries else ():
                change: dict[str, Any] = {axis: number}
                if axis == "levels":
                    change = {"levels": _pyramid(height, width, number)}
                elif axis == "scale":
                    sides = int(height * number), int(width * number)
                    change = {"levels": _pyramid(*sides, len(base.levels))}
                yield f"{name}, {axis} {number}", base._replace(**change)
    for name in (*workloads.MSDA, *workloads.MODELS):
        yield name, workloads.msda_sizes(name)


def _measure(sizes: Sizes, dtype: torch.dtype, runs: int) -> Record:
    device = torch.device("cuda")
    with device:
        value, shapes, _, locations, weights = workloads.msda_of(sizes).values()
    leaves = [tensor.requires_grad_() for tensor in (value.to(dtype), locations, weights)]
    forward = partial(wg.ms_deform_attn, leaves[0], shapes, *leaves[1:])
    output = forward()
    grad_output = torch.randn_like(output)

    def backward(scatter: int) -> None:
        core.warpgather_host_override_cuda(scatter, 0)
        torch.autograd.grad(output, leaves, grad_output, retain_graph=True)

    tasks: dict[str, timing.Task] = {"forward": forward, "backward": partial(backward, 0)}
    work = {}
    for number, name in enumerate(SCATTERS, 1):
        backward(number)
        terms = (ctypes.c_double * _WORK_TERMS)()
        core.warpgather_host_cuda_work(terms)
        if any(terms):  # Otherwise it cannot take these sizes.
            tasks[name], work[name] = partial(backward, number), list(terms)
    backward(0)
    times = timing.median_times(list(tasks.values()), device, runs)
    core.warpgather_host_override_cuda(0, 0)
    return {"samples": weights.numel(), "times": dict(zip(tasks, times, strict=True)), "work": work}


def fit(records: Sequence[Record]) -> dict[str, list[float]]:
    """Each scatter's microseconds for a unit of each term of its work, by relative error."""
    table = {}
    for name in SCATTERS:
        rows = [np.divide(r["work"][name], r["times"][name]) for r in records if name in r["work"]]
        table[name] = nnls(np.array(rows), np.ones(len(rows)))[0].tolist() if rows else []
    return table


def regrets(records: Sequence[Record], table: dict[str, list[float]]) -> list[float]:
    """The time of the scatter that this table would choose, over that of the fastest."""

    def regret(record: Record) -> float:
        work, times = record["work"], record["times"]
        chosen = min(work, key=lambda name: np.dot(work[name], table[name]))
        return times[chosen] / min(times[name] for name in work)

    return [regret(record) for record in records]


def _row(record: Record) -> list[str]:
    times = record["times"]
    best = min(times[name] for name in record["work"])
    return [
        f"{record['case']}, {record['precision']}",
        *(
            f"{times[name]:.0f}" if name in times else "-"
            for name in ["forward", "backward", *SCATTERS]
        ),
        *(f"{1e6 * times[name] / record['samples']:.0f}" for name in ("forward", "backward")),
        f"{times['backward'] / best:.2f}",
    ]


def _spread(ratios: Sequence[float]) -> str:
    usual = np.quantile(ratios, 0.9)
    return f"mean {np.mean(ratios):.3f}, nine in ten under {usual:.2f}, worst {max(ratios):.2f}"


def report(records: Sequence[Record]) -> str:
    header = ["microseconds", "forward", "backward", *SCATTERS]
    header += ["forward, ps a sample", "backward, ps a sample", "backward over the fastest"]
    rows = [_row(record) for record in records]
    table = fit(records)
    lines = [
        f"    {{{', '.join(f'{n:.3g}' for n in row)}}},  // {name}" for name, row in table.items()
    ]
    return "\n".join(
        [
            markdown(header, rows),
            f"The choice over the fastest: {_spread([float(row[-1]) for row in rows])}.",
            f"With this table it would be: {_spread(regrets(records, table))}.\n",
            *lines,
        ]
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names have this in them")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for sweep.json")
    options = parser.parse_args(arguments)
    chosen = [(name, sizes) for name, sizes in cases() if options.only in name]
    if not chosen:
        parser.error(f"--only must be part of a name such as 'channels', but is {options.only!r}")
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, but is {options.runs}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, but PyTorch sees none")
    options.out.mkdir(parents=True, exist_ok=True)
    records = [
        {"case": name, "precision": precision} | _measure(sizes, dtype, options.runs)
        for precision, dtype in PRECISIONS.items()
        for name, sizes in chosen
    ]
    (options.out / "sweep.json").write_text(json.dumps(records))
    print(f"{torch.cuda.get_device_name()}; medians of {options.runs}\n\n{report(records)}")


if __name__ == "__main__":
    main()

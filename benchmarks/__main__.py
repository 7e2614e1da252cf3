"""Times warpgather beside every peer that can be imported, after checking all their results."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    deformable_aggregation,
    geometric_kernel_attn,
    lsh_attention,
    machine,
    max_pool2d,
    ms_deform_attn,
    runner,
    tables,
    timing,
)
from benchmarks.interface import OURS, PRECISIONS, Operator, Prepare, Truth

OPERATORS = {
    "ms_deform_attn": ms_deform_attn.OPERATOR,
    "geometric_kernel_attn": geometric_kernel_attn.OPERATOR,
    "deformable_aggregation": deformable_aggregation.OPERATOR,
    "lsh_attention": lsh_attention.OPERATOR,
    "max_pool2d": max_pool2d.OPERATOR,
}


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    workloads = [name for operator in OPERATORS.values() for name in operator.workloads]
    peers = sorted({peer.name for operator in OPERATORS.values() for peer in operator.peers})
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--runs", type=int, help="fewest runs (default: 30 on cuda, 5 on cpu)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for DEVICE.json/.md")
    options = machine.parse_with_device(parser, arguments)
    if options.runs is not None and options.runs < 1:
        parser.error(f"--runs must be at least 1, but is {options.runs}")
    options.runs = options.runs or (30 if options.device == "cuda" else 5)
    return options


def _load_peers(
    operator: Operator, options: argparse.Namespace
) -> tuple[dict[str, Prepare], dict[str, str]]:
    present, absent = {}, {}
    for peer in operator.peers:
        if options.device in peer.devices and (peer.name == OURS or peer.name in options.peers):
            try:
                present[peer.name] = peer.load()
            except ImportError as error:
                absent[peer.name] = str(error)
    return present, absent


@cache
def _cpu_bandwidths() -> tuple[float, float]:
    return timing.copy_bandwidth(torch.device("cpu")), timing.allocation_bandwidth()


def _floor(truth: Truth, pass_name: str, gpu_bandwidth: float) -> float | None:
    if gpu_bandwidth:
        return truth.floor_bytes[pass_name] / gpu_bandwidth
    if truth.result_bytes is None:
        return None
    copy, allocation = _cpu_bandwidths()
    return truth.floor_bytes[pass_name] / copy + truth.result_bytes[pass_name] / allocation


def _run(
    operator: Operator, options: argparse.Namespace, bandwidth: float
) -> Iterator[dict[str, Any]]:
    """Yields the operator's results so far, after each case."""
    peers, absent = _load_peers(operator, options)
    workloads = [name for name in operator.workloads if name in options.workloads]
    cases = [(workload, precision) for workload in workloads for precision in options.precisions]
    records = []
    for number, (workload, precision) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {workload}, {precision}", end=" ", flush=True)
        start = time.perf_counter()
        case = operator.case(workload, torch.device(options.device), PRECISIONS[precision])
        truth = operator.truth(case)
        for record in runner.measure(peers, case, truth, options.runs):
            if record["peer"] == OURS and (floor := _floor(truth, record["pass"], bandwidth)):
                record["floor"] = round(floor, 1)
            records.append({"workload": workload, "precision": precision} | record)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)
        yield {"baseline": operator.baselines[options.device], "absent": absent, "records": records}


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    device = torch.device(options.device)
    bandwidth = timing.copy_bandwidth(device) if device.type == "cuda" else 0.0
    results: dict[str, Any] = {
        **machine.describe(device),
        "runs": options.runs,
        "copy_gb_per_second": round(bandwidth / 1e3) or None,
        "operators": {},
    }
    stem = options.out / device.type
    try:
        for name, operator in OPERATORS.items():
            # Written as they come: a peer may abort the process, or exhaust its memory.
            for so_far in _run(operator, options, bandwidth):
                results["operators"][name] = so_far
                stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
                stem.with_suffix(".md").write_text(tables.full(results))
    except runner.WrongResultError as error:
        sys.exit(f"\nwarpgather is wrong, so the run stops: {error}")
    print(f"\n{tables.full(results)}\nWrote {stem}.json and {stem}.md")


if __name__ == "__main__":
    main()

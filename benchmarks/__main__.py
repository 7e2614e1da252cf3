"""Times warpgather beside every peer that can be imported, after checking all their results."""

import argparse
import sys
import time
from functools import cache
from itertools import product
from pathlib import Path

import torch

from benchmarks import (
    dcn,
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
from benchmarks.report import OtherRunError, Report

OPERATORS = {
    "ms_deform_attn": ms_deform_attn.OPERATOR,
    "dcn": dcn.OPERATOR,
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
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--runs", type=int, help="fewest runs (default: 30 on cuda, 5 on cpu)")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for DEVICE.json/.md")
    parser.add_argument("--resume", action="store_true", help="add the cases that --out lacks")
    options = machine.parse_with_device(parser, arguments)
    if options.runs is not None and options.runs < 1:
        parser.error(f"--runs must be at least 1, but is {options.runs}")
    options.runs = options.runs or (30 if options.device == "cuda" else 5)
    return options


def _load_peers(
    operator: Operator, options: argparse.Namespace, stored: list[str]
) -> tuple[dict[str, Prepare], dict[str, str]]:
    present: dict[str, Prepare] = {}
    absent = {}
    for peer in operator.peers:
        if options.device in peer.devices and (peer.name == OURS or peer.name in options.peers):
            try:
                present[peer.name] = peer.load()
            except ImportError as error:
                absent[peer.name] = str(error)
        elif peer.name in stored:
            present[peer.name] = lambda _: []  # Keeps its column, without a time.
    return present, absent


@cache
def _cpu_bandwidths() -> tuple[float, float]:
    return timing.copy_bandwidth(torch.device("cpu")), timing.allocation_bandwidth()


def _floor(truth: Truth, pass_name: str, gpu_gb_per_second: int | None) -> float | None:
    if gpu_gb_per_second:
        return truth.floor_bytes[pass_name] / (gpu_gb_per_second * 1e3)
    if truth.result_bytes is None:
        return None
    copy, allocation = _cpu_bandwidths()
    return truth.floor_bytes[pass_name] / copy + truth.result_bytes[pass_name] / allocation


def _run(name: str, options: argparse.Namespace, report: Report) -> None:
    operator = OPERATORS[name]
    cases = [
        (workload, precision)
        for workload, precision in product(operator.workloads, PRECISIONS)
        if workload in options.workloads and precision in options.precisions
        if not report.has(name, workload, precision)
    ]
    if not cases:
        return
    peers, absent = _load_peers(operator, options, report.peers(name))
    report.require_peers(name, peers)
    heading = {"baseline": operator.baselines[options.device], "absent": absent}
    for number, (workload, precision) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {workload}, {precision}", end=" ", flush=True)
        start = time.perf_counter()
        case = operator.case(workload, torch.device(options.device), PRECISIONS[precision])
        truth = operator.truth(case)
        records = runner.measure(peers, case, truth, options.runs)
        for record in tables.select(records, peer=OURS):
            if floor := _floor(truth, record["pass"], report.results["copy_gb_per_second"]):
                record["floor"] = round(floor, 1)
        records = [{"workload": workload, "precision": precision} | record for record in records]
        report.add(name, heading, records)
        print(f"({time.perf_counter() - start:.0f} s)", flush=True)


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    device = torch.device(options.device)
    conditions = {**machine.describe(device), "runs": options.runs}
    try:
        report = Report(options.out / device.type, conditions, OPERATORS, options.resume)
        if device.type == "cuda" and not report.results["copy_gb_per_second"]:
            report.results["copy_gb_per_second"] = round(timing.copy_bandwidth(device) / 1e3)
        for name in OPERATORS:
            _run(name, options, report)
    except OtherRunError as error:
        sys.exit(f"--resume: {error}")
    except runner.WrongResultError as error:
        sys.exit(f"\nwarpgather is wrong, so the run stops: {error}")
    print(f"\n{tables.full(report.results)}\nWrote {report.json} and {report.markdown}")


if __name__ == "__main__":
    main()

"""Checks every peer's results on a case, and times the ones that are right."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.interface import OURS, SEED, Call, Case, Prepare, Truth
from warpgather._accuracy import TOLERANCES, relative_error

PASSES = ("forward", "backward")
_REPEATABLE = "repeatable backward"
# Peers are held to less than we are. In 16 bits they round coordinates by design, so there the
# error is only shown.
_PEER_FLOAT32_TOLERANCE = 1e-3


class WrongResultError(Exception):
    """warpgather's own result is out of tolerance, so it must not be timed."""


@dataclass
class _Entry:
    peer: str
    form: str
    pass_name: str
    task: timing.Task
    error: float | None
    is_right: bool


def _check(peer: str, call: Call, case: Case, truth: Truth) -> Iterator[_Entry]:
    leaves = [tensor.detach().requires_grad_() for tensor in call.inputs]
    torch.manual_seed(SEED)
    output = call.function(*leaves)
    grad_output = case.grad_output.to(output.dtype)

    def forward() -> Tensor:
        return call.function(*call.inputs)

    def backward() -> Sequence[Tensor]:
        return torch.autograd.grad(output, leaves, grad_output, retain_graph=True)

    def repeatable_backward() -> Sequence[Tensor]:
        torch.use_deterministic_algorithms(True)
        try:
            return backward()
        finally:
            torch.use_deterministic_algorithms(False)

    def beside_the_truth(found: Any) -> list[tuple[Tensor, Tensor]]:
        if isinstance(found, Tensor):
            return [(found, truth.output)]
        return [
            (got, want) if mask is None else (got * mask, want * mask)
            for got, want, mask in zip(
                call.gradients(found), truth.gradients, truth.masks, strict=True
            )
            if got is not None
        ]

    tasks: dict[str, timing.Task] = {"forward": forward, "backward": backward}
    if peer == OURS and grad_output.is_cuda:
        tasks[_REPEATABLE] = repeatable_backward
    torch.manual_seed(SEED)
    with torch.no_grad():
        results = {pass_name: beside_the_truth(task()) for pass_name, task in tasks.items()}
    for pass_name, task in tasks.items():
        if not call.is_comparable:
            yield _Entry(peer, call.form, pass_name, task, None, is_right=True)
            continue
        errors = [(relative_error(got, want), got.dtype) for got, want in results[pass_name]]
        worst = max(error for error, _ in errors)
        if peer == OURS and any(error > TOLERANCES[dtype] for error, dtype in errors):
            raise WrongResultError(f"the {pass_name} pass has errors of {errors}")
        limit = _PEER_FLOAT32_TOLERANCE if case.grad_output.dtype == torch.float32 else torch.inf
        yield _Entry(peer, call.form, pass_name, task, worst, is_right=worst < limit)


def _plain_sum(size: int, device: torch.device) -> timing.Task:
    """Reads `size` bytes once, in order."""
    row = 1024
    numbers = torch.randn(size // (4 * row) + 1, row, device=device)
    return lambda: numbers.sum(1)


def measure(
    peers: Mapping[str, Prepare], case: Case, truth: Truth, runs: int
) -> list[dict[str, Any]]:
    """A record for each peer and pass: its best time, or a `problem` that says why it has none."""
    device = case.grad_output.device
    entries: list[_Entry] = []
    problems = dict.fromkeys(peers, "left out")
    for peer, prepare in peers.items():
        for call in prepare(case):
            try:
                entries += _check(peer, call, case, truth)
            except Exception as error:
                if peer == OURS:
                    raise
                problems[peer] = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    problems |= {
        entry.peer: f"wrong: error {entry.error:.1e}" for entry in entries if not entry.is_right
    }

    right = [entry for entry in entries if entry.is_right]
    tasks = [entry.task for entry in right]
    if device.type == "cuda":
        tasks.append(_plain_sum(truth.floor_bytes["forward"], device))
    with torch.no_grad():
        each = timing.all_times(tasks, device, runs, seconds=20)
        # On a shared CPU, other work can delay most runs, so only the fastest one repeats.
        times = [statistics.median(some) if device.type == "cuda" else min(some) for some in each]
        bound = {"plain_sum": round(times.pop(), 1)} if device.type == "cuda" else {}
        records: dict[tuple[str, str], dict[str, Any]] = {}
        for time, entry in sorted(zip(times, right, strict=True), key=lambda pair: pair[0]):
            if (entry.peer, entry.pass_name) in records:
                continue
            record = {"form": entry.form, "time": round(time, 1)}
            if entry.error is not None:
                record["error"] = float(f"{entry.error:.2g}")
            if device.type == "cuda" and entry.pass_name == "forward":
                record["host_time"] = round(timing.host_time(entry.task), 1)
            records[entry.peer, entry.pass_name] = record
    records[OURS, "forward"] |= bound
    if repeatable := records.get((OURS, _REPEATABLE)):
        records[OURS, "backward"]["repeatable_time"] = repeatable["time"]
    return [
        {"peer": peer, "pass": name} | (records.get((peer, name)) or {"problem": problems[peer]})
        for name in PASSES
        for peer in peers
    ]

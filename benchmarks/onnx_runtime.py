"""Deformable attention in ONNX Runtime on the CPU: our node against standard operators."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from torch import Tensor

import warpgather as wg
from benchmarks import machine, timing, workloads
from benchmarks.ms_deform_attn_peers import grid_sample_form
from warpgather._accuracy import TOLERANCES, relative_error

_QUERIES_AT_ONCE = 2048
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Attention(torch.nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return self.attend(value, locations, weights)


def _session(attend: Attend, inputs: tuple[Tensor, ...], fused: bool, threads: int) -> Any:
    dynamic = torch.export.Dim.DYNAMIC
    program = torch.onnx.export(
        _Attention(attend).eval(),
        inputs,
        dynamic_shapes=({0: dynamic}, {0: dynamic, 1: dynamic}, {0: dynamic, 1: dynamic}),
        custom_translation_table=wg.onnx.translations("fused") if fused else None,
        verbose=False,
    )
    assert program is not None
    return open_session(program.model_proto.SerializeToString(), threads)


def open_session(model: str | bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or the threads of the session that ran last would spin on the next one's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(wg.onnx.runtime_library())
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _truth(shapes: list[list[int]], value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    parts = zip(
        locations.split(_QUERIES_AT_ONCE, 1), weights.split(_QUERIES_AT_ONCE, 1), strict=True
    )
    wide = value.double()
    return torch.cat(
        [wg.reference.ms_deform_attn(wide, shapes, at.double(), by.double()) for at, by in parts], 1
    )


def measure(workload: str, threads: int, runs: int) -> str:
    """A table in Markdown. Raises if a graph's result is wrong."""
    tensors = workloads.msda(workload)
    shapes = tensors["spatial_shapes"].tolist()
    inputs = (tensors["value"], tensors["sampling_locations"], tensors["attention_weights"])
    feed = dict(zip(("value", "locations", "weights"), map(Tensor.numpy, inputs), strict=True))
    truth = _truth(shapes, *inputs)

    def ours(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return wg.ms_deform_attn(value, shapes, locations, weights)

    sessions = {
        "fused": _session(ours, inputs, True, threads),
        "standard": _session(ours, inputs, False, threads),
        "without warpgather": _session(partial(grid_sample_form, shapes), inputs, False, threads),
    }
    errors = {}
    for name, session in sessions.items():
        session.run(None, feed)  # The second run is the first with a plan for its memory.
        errors[name] = relative_error(torch.from_numpy(session.run(None, feed)[0]), truth)
        if errors[name] > TOLERANCES[torch.float32]:
            raise RuntimeError(f"the {name} graph is wrong: its error is {errors[name]:.1e}")

    processor_times: dict[str, list[float]] = {name: [] for name in sessions}

    def run(name: str) -> None:
        start = time.process_time()
        sessions[name].run(None, feed)
        processor_times[name].append(time.process_time() - start)

    times = timing.median_times(
        [partial(run, name) for name in sessions], torch.device("cpu"), runs
    )
    lines = ["| graph | ms | against fused | processor ms | error |", "| --- " * 5 + "|"]
    for name, wall in zip(sessions, times, strict=True):
        processor = statistics.median(processor_times[name])
        lines.append(
            f"| {name} | {wall / 1e3:.1f} | {wall / times[0]:.1f}x | {processor * 1e3:.1f} "
            f"| {errors[name]:.0e} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=list(workloads.MSDA), default="dino_encoder")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    place = machine.describe(torch.device("cpu"))
    print(f"{place['hardware']}; {place['software']}, ONNX Runtime {onnxruntime.__version__}")
    print(measure(arguments.workload, arguments.threads, arguments.runs))


if __name__ == "__main__":
    main()

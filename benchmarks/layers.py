"""Times an attention layer and Sparse4D's head, with and without the fusion around the kernels.

On a GPU a time is that for which any kernel runs, and the launches are counted too.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import warpgather as wg
from benchmarks import machine, tables, timing, workloads
from benchmarks.tables import Record
from warpgather._accuracy import relative_error
from warpgather._ops import projections

_HEAD_LAYERS, _ATTENTION_DROP = 6, 0.15
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


class _Form(NamedTuple):
    """One way to compute a layer. It is told whether it is training."""

    run: Callable[[bool], list[Tensor]]
    leaves: Sequence[Tensor]


def _attention(workload: str, device: torch.device) -> list[_Form]:
    """On float32 inputs of which a tenth are padding; on a GPU under bfloat16 autocast."""
    value, shapes, starts, locations, _ = (x.to(device) for x in workloads.msda(workload).values())
    fused = wg.nn.MSDeformAttn().to(device)
    for linear in (fused.sampling_offsets, fused.attention_weights):
        torch.nn.init.normal_(linear.weight, std=1.5 / 16)
    # A layer calls a projection that has a hook, and then masks its result with PyTorch.
    unfused = copy.deepcopy(fused)
    for name in (*projections.NAMES, projections.OUTPUT):
        getattr(unfused, name).register_forward_hook(lambda *_: None)
    pixels, points = value.flatten(2).requires_grad_(), locations.mean((2, 4))
    queries = torch.randn(*points.shape[:2], 256, device=device, requires_grad=True)
    columns = [(torch.arange(w) >= 0.9 * w).repeat(h) for h, w in shapes.tolist()]
    mask = torch.cat(columns).to(device).repeat(len(value), 1)

    def run(layer: torch.nn.Module, _: bool) -> list[Tensor]:
        # Views, which are no leaves, as in a model, since autocast keeps its casts of those.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            own_queries, own_pixels = queries.view_as(queries), pixels.view_as(pixels)
            return [layer(own_queries, points, own_pixels, shapes, starts, mask)]

    return [_Form(partial(run, x), [queries, pixels, *x.parameters()]) for x in (unfused, fused)]


def _head(workload: str, device: torch.device) -> list[_Form]:
    """`feature_maps_format`, and six aggregations of logits in Sparse4D's order, in float32."""
    *given, weights = (x.to(device) for x in workloads.aggregation(workload).values())
    features, shapes, starts, locations = given
    [maps] = wg.feature_maps_format([features, shapes, starts], inverse=True)
    maps = [one.contiguous().requires_grad_() for one in maps]
    batch, anchors, points, cameras, scales, groups = weights.shape
    own_order = (batch, anchors, cameras, scales, points, groups)
    layers = range(_HEAD_LAYERS)
    logits = [torch.randn(own_order, device=device, requires_grad=True) for _ in layers]
    places = [locations.roll(i, 1).requires_grad_() for i in layers]
    drawn = torch.rand(batch, anchors, cameras, 1, points, 1, device=device)

    def unfused(trains: bool) -> list[Tensor]:
        table = torch.cat([one.flatten(3).transpose(2, 3) for one in maps], 2).flatten(1, 2)
        outputs = []
        for own_logits, own_places in zip(logits, places, strict=True):
            shares = own_logits.flatten(2, 4).softmax(2).view(own_order)
            if trains:
                shares = (drawn > _ATTENTION_DROP) * shares / (1 - _ATTENTION_DROP)
            shares = shares.permute(0, 1, 4, 2, 3, 5).contiguous()
            outputs.append(wg.deformable_aggregation(table, shapes, own_places, shares))
        return outputs

    def fused(trains: bool) -> list[Tensor]:
        table, table_shapes, _ = wg.feature_maps_format(maps)
        kept = drawn.view(batch, anchors, cameras, points).transpose(2, 3)
        return [
            wg.deformable_aggregation(
                table,
                table_shapes,
                own_places,
                own_logits.permute(0, 1, 4, 2, 3, 5),
                softmax=True,
                factors=(kept > _ATTENTION_DROP) / (1 - _ATTENTION_DROP) if trains else None,
            )
            for own_logits, own_places in zip(logits, places, strict=True)
        ]

    return [_Form(run, [*maps, *logits, *places]) for run in (unfused, fused)]


LAYERS = {
    "dino_encoder": ("`wg.nn.MSDeformAttn`", _attention),
    "dino_decoder": ("`wg.nn.MSDeformAttn`", _attention),
    "sparse4d_train": ("Sparse4D's head", _head),
}


def _step(form: _Form, gradient: Tensor | None) -> list[Tensor]:
    with torch.set_grad_enabled(gradient is not None):
        outputs = form.run(gradient is not None)
    if gradient is None:
        return outputs
    gradients = torch.autograd.grad(outputs, form.leaves, [gradient] * len(outputs))
    return [*map(Tensor.detach, outputs), *gradients]


def _busy_time(task: timing.Task) -> tuple[float, int]:
    """Microseconds, in which kernels that overlap count once; and the launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        task()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    busy = end = 0.0
    for span in sorted((event.time_range for event in events), key=lambda span: span.start):
        busy, end = busy + max(span.end - max(span.start, end), 0), max(span.end, end)
    return busy, len(events)


def _rows(workload: str, device: torch.device, runs: int) -> Iterator[Record]:
    name, build = LAYERS[workload]
    forms = build(workload, device)
    output = _step(forms[0], None)[0]
    for step, gradient in (("inference", None), ("with backward", torch.randn_like(output))):
        tasks = [partial(_step, form, gradient) for form in forms]
        before, after = (task() for task in tasks)
        error = max(relative_error(b, a.double()) for a, b in zip(before, after, strict=True))
        if not error <= _TOLERANCES[output.dtype]:
            raise RuntimeError(f"fusing changes the results of {workload} by {error:.1e}")
        row: Record = {"layer": f"{name}, `{workload}`", "step": step, "error": error}
        if device.type == "cpu":
            yield row | {"times": [min(x) for x in timing.all_times(tasks, device, runs)]}
            continue
        each = list(zip(*([_busy_time(task) for task in tasks] for _ in range(runs)), strict=True))
        yield row | {
            "times": [statistics.median(time for time, _ in some) for some in each],
            "launches": [max(count for _, count in some) for some in each],
            "host_times": [timing.host_time(task, burst=1) for task in tasks],
        }


def table(results: Record) -> str:
    def pair(numbers: Sequence[float]) -> str:
        return " / ".join(f"{number:.0f}" for number in numbers)

    columns = {"times": "microseconds", "launches": "launches", "host_times": "host time"}
    columns = {key: name for key, name in columns.items() if key in results["layers"][0]}
    rows = (
        [
            f"{row['layer']}, {row['step']}",
            *(pair(row[key]) for key in columns),
            f"{row['times'][0] / row['times'][1]:.2f}x",
        ]
        for row in results["layers"]
    )
    header = ["unfused / fused", *columns.values(), "speed-up"]
    return f"{results['hardware']}; {results['software']}.\n\n{tables.markdown(header, rows)}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(LAYERS), default=list(LAYERS))
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the JSON")
    options = machine.parse_with_device(parser, arguments)
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, but is {options.runs}")
    device = torch.device(options.device)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [row for name in options.workloads for row in _rows(name, device, options.runs)]
    results: Record = {**machine.describe(device), "layers": rows}
    path = options.out / f"layers_{device.type}.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{table(results)}\nWrote {path}")


if __name__ == "__main__":
    main()

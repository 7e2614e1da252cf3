"""Times the operators on the GPU beyond their workloads: patterns, variants, the layer and sizes.

It prints tables for docs/reference/results/variations.md. The tests check these results.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import warpgather as wg
from benchmarks import deformable_aggregation, ms_deform_attn, timing
from benchmarks.interface import OURS, PRECISIONS, Case, Operator
from benchmarks.tables import markdown
from warpgather._ops.ms_deform_attn import around_reference_points

_GPU = torch.device("cuda")
_RUNS = 11
_PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": torch.rand_like,
    "all on one pixel": lambda locations: torch.full_like(locations, 0.4),
    "all outside": lambda locations: torch.full_like(locations, 3),
}


def _times(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[float]:
    """Of the forward and the backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    backward = partial(
        torch.autograd.grad, output, leaves, torch.randn_like(output), True, allow_unused=True
    )
    with torch.no_grad():
        return timing.median_times([partial(function, *inputs), backward], _GPU, _RUNS)


def _cell(times: Sequence[float]) -> str:
    return " / ".join(f"{time:.0f}" for time in times)


def _case(workload: str, dtype: torch.dtype = torch.float32) -> Case:
    return ms_deform_attn.OPERATOR.case(workload, _GPU, dtype)


def _pattern_rows(operator: Operator) -> Iterator[list[str]]:
    peers = {peer.name: peer for peer in operator.peers}
    prepares = [peers[name].load() for name in (OURS, "original")]
    for workload in operator.workloads:
        if workload.endswith("scattered"):
            continue
        case, row = operator.case(workload, _GPU, torch.float32), [workload]
        for pattern in _PATTERNS.values():
            case.inputs = (case.inputs[0], pattern(case.inputs[1]), case.inputs[2])
            calls = [prepare(case)[0] for prepare in prepares]
            ours, theirs = (_times(call.function, call.inputs) for call in calls)
            row.append(" / ".join(f"{b / a:.1f}x" for a, b in zip(ours, theirs, strict=True)))
        yield row


def _variant_times(case: Case) -> dict[str, list[float]]:
    value, locations, weights = case.inputs
    shapes = case.constants["spatial_shapes"]

    def attend(*inputs: Tensor, **options: object) -> list[float]:
        def run(value: Tensor, *samples: Tensor) -> Tensor:
            return wg.ms_deform_attn(value, shapes, *samples, **options)  # type: ignore[arg-type]

        return _times(run, inputs)

    # The same samples in all, with one more on the second level and one fewer on the first.
    points = [weights.shape[4] + {0: -1, 1: 1}.get(level, 0) for level in range(len(shapes))]
    flat = locations.flatten(3, 4), weights.flatten(3)
    channel_first = value.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return {
        "as it is": attend(*case.inputs),
        "`points_per_level`": attend(value, *flat, points_per_level=points),
        '`mode="discrete"`': attend(*case.inputs, mode="discrete"),
        "`softmax=True`": attend(value, locations, weights.log(), softmax=True),
        "a channel-first value": attend(channel_first, locations, weights),
        **_layer_times(case),
        "ten times the batch": attend(*(torch.cat([tensor] * 10) for tensor in case.inputs)),
        "ten times the queries": attend(value, *(torch.cat([t] * 10, 1) for t in case.inputs[1:])),
    }


def _layer_times(case: Case) -> dict[str, list[float]]:
    """What lies between the layer's projections, whose results have the value's dtype."""
    value, locations, weights = case.inputs
    shapes = case.constants["spatial_shapes"]
    sides = shapes.flip(1)[:, None]
    points = locations.mean((2, 4))
    offsets = (locations - points[:, :, None, :, None]) * sides
    inputs = value, offsets.to(value.dtype), weights.log().to(value.dtype)

    def unfused(value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        weights = logits.flatten(3).softmax(-1, dtype=torch.float32).view(logits.shape)
        locations = points[:, :, None, :, None] + offsets / sides
        return wg.ms_deform_attn(value, shapes, locations, weights)

    def fused(value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        return around_reference_points(value, shapes, points, offsets, logits)

    return {
        "the layer's middle, fused": _times(fused, inputs),
        "the same, unfused": _times(unfused, inputs),
    }


def _aggregation_size_rows() -> Iterator[list[str]]:
    operator = deformable_aggregation.OPERATOR
    for workload in operator.workloads:
        case = operator.case(workload, _GPU, torch.float32)
        [call] = operator.peers[0].load()(case)
        features, *samples = case.inputs
        sizes = (
            case.inputs,
            [tensor[:1] for tensor in case.inputs],
            [torch.cat([tensor] * 10) for tensor in case.inputs],
            [features, *(torch.cat([tensor] * 10, 1) for tensor in samples)],
        )
        yield [workload, *(_cell(_times(call.function, inputs)) for inputs in sizes)]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; medians of at least {_RUNS}; forward / backward\n")
    columns = {
        f"{workload}, {name}": _variant_times(_case(workload, dtype))
        for workload in ("dino_encoder", "rtdetr_decoder")
        for name, dtype in PRECISIONS.items()
    }
    labels = next(iter(columns.values()))
    rows = ([label, *(_cell(column[label]) for column in columns.values())] for label in labels)
    print(markdown(["microseconds", *columns], rows), flush=True)
    print(markdown(["against the original", *_PATTERNS], _pattern_rows(ms_deform_attn.OPERATOR)))
    print(
        markdown(
            ["against the original", *_PATTERNS], _pattern_rows(deformable_aggregation.OPERATOR)
        )
    )
    sizes = ["as it is", "one image", "ten times the batch", "ten times the anchors"]
    print(markdown(["microseconds", *sizes], _aggregation_size_rows()))


if __name__ == "__main__":
    main()

"""DCN as deformable attention on one level, at locations that the graph computes."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from warpgather._ops import dcn_window
from warpgather.onnx._calls import Attention
from warpgather.onnx._graph import (
    Size,
    Value,
    cast,
    constant,
    counting,
    describe,
    op,
    product,
    real_dtype_for,
    reshape,
    size,
    vector,
)


def through(attend: Callable[[Attention], Value]) -> Callable[..., Value]:
    def dcn(input: Value, offsets: Value, weights: Value, *options: Any, **named: Any) -> Value:
        window = dcn_window.Window(*options, **named)
        if not all(isinstance(axis, int) for axis in (input.shape[3], weights.shape[3])):
            raise ValueError(
                "dcn: export to ONNX needs fixed numbers of groups and channels, but input and "
                f"weights have shapes {describe(input.shape)} and {describe(weights.shape)}"
            )
        groups, channels = dcn_window.group_count(weights.shape, window), input.shape[3]
        batch, lines, columns = (size(weights, axis) for axis in range(3))
        height, width = size(input, 1), size(input, 2)
        samples = (batch, product(lines, columns), groups, 1, dcn_window.point_count(window))

        real = real_dtype_for(input)
        offsets = reshape(cast(offsets, real), batch, lines, columns, groups, 2 * samples[4])
        locations = _locations(offsets, window, real, (lines, columns), (height, width))
        attention = Attention(
            "dcn",
            reshape(input, batch, product(height, width), groups, channels // groups),
            reshape(locations, *samples, 2),
            reshape(weights, *samples),
            None,
            None,
            [height, width],
            None,
            softmax=window.softmax,
        )
        return reshape(attend(attention), batch, lines, columns, channels)

    return dcn


def _locations(
    offsets: Value, window: Any, real: torch.dtype, outputs: Sequence[Size], sides: Sequence[Size]
) -> Value:
    """Both are `[B, Ho, Wo, G, 2 * K]`."""
    points = dcn_window.kernel_points(window)
    x, y = (dcn_window.radius(window, axis) - window.padding[axis] + 0.5 for axis in (1, 0))
    scale = window.offset_scale
    first = constant([at for dx, dy in points for at in (x + dx * scale, y + dy * scale)], real)

    def steps(axis: int, step: Sequence[int]) -> Value:
        counts = reshape(cast(counting(outputs[axis]), real), outputs[axis], *[1] * (3 - axis))
        return op.Mul(counts, constant([*step] * len(points), real))

    grid = op.Add(op.Add(first, steps(1, (window.stride[1], 0))), steps(0, (0, window.stride[0])))
    pixels = op.Add(op.Mul(offsets, constant(scale, real)), grid)
    return op.Div(pixels, cast(vector(*[sides[1], sides[0]] * len(points)), real))

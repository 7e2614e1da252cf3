"""Max pooling as ONNX's MaxPool."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from warpgather.onnx._graph import FLOAT, Value, cast, constant, op, product, size, total, vector


def max_pool2d(
    input: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    channels_last: bool,
    wants_indices: bool,
    *_: Any,
) -> tuple[Value, Value | None, None]:
    """Nothing but the backward pass reads the last result."""
    # As more padding, because before opset 22 ONNX's ceil_mode lets a window start past the input.
    ends = [
        min(pad + step - 1, spacing * (side - 1)) if ceil_mode else pad
        for side, step, pad, spacing in zip(kernel_size, stride, padding, dilation)
    ]
    dtype: Any = FLOAT if input.dtype == torch.bfloat16 else input.dtype
    planes = cast(input, dtype)
    # ONNX Runtime takes only pads below the kernel's size, which dilation can exceed.
    extra = [max(end - side + 1, 0) for end, side in zip(ends, kernel_size)]
    if any(extra):
        planes = op.Pad(planes, vector(0, 0, 0, 0, 0, 0, *extra), constant(-math.inf, dtype))
    found = op.MaxPool(
        planes,
        outputs=2 if wants_indices else 1,
        kernel_shape=list(kernel_size),
        strides=list(stride),
        dilations=list(dilation),
        pads=[*padding, ends[0] - extra[0], ends[1] - extra[1]],
    )
    maxima, indices = found if wants_indices else (found, None)
    if dtype != input.dtype:
        maxima = cast(maxima, input.dtype)
    if indices is None:
        return maxima, None, None

    # ONNX counts through all planes, and through what Pad added.
    height, width = total(size(input, 2), extra[0]), total(size(input, 3), extra[1])
    indices = op.Mod(indices, vector(product(height, width)))
    if extra[1]:
        indices = op.Sub(indices, op.Mul(op.Div(indices, vector(width)), vector(extra[1])))
    return maxima, indices, None

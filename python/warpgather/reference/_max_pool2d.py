"""Max pooling, one position of the window at a time."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops import checks, pool_window
from warpgather._ops.checks import IntOrPair


def max_pool2d(
    input: Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """See `warpgather.max_pool2d`."""
    checks.reject_non_tensors(pool_window.OP, input=input)
    pool_window.check_input(input)
    window = pool_window.window_of(kernel_size, stride, padding, dilation, ceil_mode)
    if input.dtype in pool_window.INTEGER_DTYPES:
        output, indices = pool_window.of_integers(max_pool2d, input, window)
        return (output, indices) if return_indices else output
    height, width = input.shape[-2:]
    size = pool_window.output_size((height, width), window)
    shape = (*input.shape[:-2], *size)
    tops, lefts = (
        torch.arange(size[axis], device=input.device) * window.stride[axis] - window.padding[axis]
        for axis in (0, 1)
    )

    planes, data = input.flatten(-2), input.detach()
    maxima = data.new_full(shape, -math.inf)
    indices = torch.full(shape, -1, device=input.device)
    for i, j in itertools.product(*map(range, window.kernel_size)):
        y, x = tops[:, None] + i * window.dilation[0], lefts + j * window.dilation[1]
        is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        values = data[..., y.clamp(0, height - 1), x.clamp(0, width - 1)]
        wins = is_inside & ((indices < 0) | (values > maxima) | values.isnan())
        maxima = _torch.where(wins, values, maxima)
        indices = _torch.where(wins, y * width + x, indices)

    # Dilation can leave a window with no position inside.
    is_empty, indices = indices < 0, indices.clamp(min=0)
    winners = planes.gather(-1, indices.flatten(-2)).view(shape)
    output = _torch.where(is_empty, -math.inf, winners)
    if pool_window.has_channels_last(input):
        # torch.vmap has no `contiguous` with a memory format.
        output, indices = (
            one.movedim(1, 3).contiguous().movedim(3, 1) for one in (output, indices)
        )
    return (output, indices) if return_indices else output

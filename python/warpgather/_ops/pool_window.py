"""A pooling window from the forms that PyTorch takes, and the shapes that follow from it."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, NoReturn, Sequence

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._ops.checks import IntOrPair, Pair, pair

OP = "max_pool2d"
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Window(NamedTuple):
    kernel_size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    ceil_mode: bool


def window_of(
    kernel_size: IntOrPair,
    stride: IntOrPair | None,
    padding: IntOrPair,
    dilation: IntOrPair,
    ceil_mode: bool,
) -> Window:
    """Checks only the types. The kernels check the numbers, and so does `output_size`."""
    if type(ceil_mode) is not bool:
        raise TypeError(f"{OP}: ceil_mode must be a bool, but got {type(ceil_mode).__name__}")
    kernel = pair(OP, "kernel_size", kernel_size)
    has_no_stride = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    return Window(
        kernel,
        kernel if has_no_stride else pair(OP, "stride", stride),
        pair(OP, "padding", padding),
        pair(OP, "dilation", dilation),
        ceil_mode,
    )


def _fail(complaint: str) -> NoReturn:
    raise RuntimeError(f"{OP}: {complaint}")


def check_input(input: Tensor) -> None:
    if input.dim() not in (3, 4):
        _fail(
            "input must have shape [batch, channels, height, width] or [channels, height, width], "
            f"but got {[*input.shape]}"
        )
    if input.dtype not in _backend.FLOATS and input.dtype not in INTEGER_DTYPES:
        _fail(
            "input must be float16, bfloat16, float32, float64, uint8 or a signed integer, "
            f"but got {input.dtype}"
        )


def of_integers(pool: Callable[..., Any], input: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Maxima and indices, by pooling floats that are in the same order."""
    check_input(input)
    planes = input.flatten(-2)
    if input.dtype == torch.int64:
        # No float holds them all, so each stands for its rank in its plane.
        planes = planes.contiguous()
        ranks = torch.searchsorted(planes.sort().values.contiguous(), planes).view(input.shape)
        floats = torch.empty_like(input, dtype=torch.float64).copy_(ranks)
    else:
        floats = input.to(torch.float64 if input.dtype == torch.int32 else torch.float32)
    maxima, indices = pool(floats, *window, True)
    picked = planes.gather(-1, indices.flatten(-2)).view(indices.shape)
    return _torch.where(maxima > -math.inf, picked, torch.iinfo(input.dtype).min), indices


def has_channels_last(input: Tensor) -> bool:
    """By the order of the strides, as in PyTorch, so that slices of such a tensor count."""
    if input.dim() != 4:
        return False
    image, channel, row, column = input.stride()
    return 0 < channel < column <= row <= image


def check_window(window: Window) -> None:
    """For where no kernel runs."""
    kernel_size, _, padding, _, _ = window
    for name, least in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
        if min(getattr(window, name)) < least:
            _fail(f"{name} must be at least {least}, but got {tuple(getattr(window, name))}")
    if padding[0] > kernel_size[0] // 2 or padding[1] > kernel_size[1] // 2:
        _fail(
            f"padding must be at most half of kernel_size {tuple(kernel_size)}, "
            f"but got {tuple(padding)}"
        )


def output_size(size: Sequence[int], window: Window) -> Pair:
    """`size` is the input's height and width."""
    check_window(window)
    kernel_size, stride, padding, dilation, ceil_mode = window

    def windows(axis: int) -> int:
        if size[axis] < 1:
            _fail(f"the input's height and width must be at least 1, but got {tuple(size)}")
        extent = dilation[axis] * (kernel_size[axis] - 1) + 1
        room = size[axis] + 2 * padding[axis] - extent + (stride[axis] - 1 if ceil_mode else 0)
        if room < 0:
            _fail(
                f"the input must hold a window of kernel_size {tuple(kernel_size)} and dilation "
                f"{tuple(dilation)}, but its height and width are {tuple(size)} with padding "
                f"{tuple(padding)}"
            )
        if ceil_mode:
            # No window starts past the input. The size has no say in which bound is the lesser.
            room -= max(stride[axis] + padding[axis] - extent, 0)
        return room // stride[axis] + 1

    return windows(0), windows(1)


def position_dtype(kernel_size: Sequence[int]) -> torch.dtype:
    fits = sum((side - 1).bit_length() for side in kernel_size) <= 8
    return torch.uint8 if fits else torch.int32

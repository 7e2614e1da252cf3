"""DCN's window from the forms that users give, and the shapes and the grid that follow from it."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple, NoReturn, Sequence

import torch
from torch import Tensor

from warpgather._ops.checks import IntOrPair, Pair, pair
from warpgather._ops.geometry import integers

OP = "dcn"


class Window(NamedTuple):
    kernel_size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    offset_scale: float
    softmax: bool
    remove_center: bool


class Grid(NamedTuple):
    """A sample is at `center + (point + offset) * scale`, in pixels. Pairs are `(x, y)`."""

    centers: Tensor  # [Q, 1, 1, 2]
    points: Tensor  # [K, 2]
    scale: float


def window_of(
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    offset_scale: float,
    softmax: bool,
    remove_center: bool,
) -> Window:
    """Checks only the types. The kernels check the numbers, and so does `checked_groups`."""
    if type(offset_scale) is not float:
        if isinstance(offset_scale, bool) or not isinstance(offset_scale, Real):
            found = type(offset_scale).__name__
            raise TypeError(f"{OP}: offset_scale must be a number, but got {found}")
        offset_scale = float(offset_scale)
    if type(softmax) is not bool or type(remove_center) is not bool:
        name, flag = (
            ("remove_center", remove_center) if type(softmax) is bool else ("softmax", softmax)
        )
        raise TypeError(f"{OP}: {name} must be True or False, but got {flag!r}")
    return Window(
        pair(OP, "kernel_size", kernel_size),
        pair(OP, "stride", stride),
        pair(OP, "padding", padding),
        pair(OP, "dilation", dilation),
        offset_scale,
        softmax,
        remove_center,
    )


def point_count(window: Any) -> int:
    return window.kernel_size[0] * window.kernel_size[1] - window.remove_center


def group_count(weights: Sequence[int], window: Any) -> int:
    """From the shape of the weights."""
    return weights[3] if len(weights) == 5 else weights[3] // point_count(window)


def output_pixels(shape: Sequence[int], window: Any) -> tuple[int, ...]:
    """The output's first three axes, from the input's shape. Unchecked."""
    sides = zip(shape[1:3], window.kernel_size, window.stride, window.padding, window.dilation)
    return (shape[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides))


def checked_groups(
    input: Sequence[int], offsets: Sequence[int], weights: Sequence[int], window: Any
) -> int:
    """Checks the three shapes, for where no kernel runs."""
    for name, least in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
        if min(getattr(window, name)) < least:
            _fail(f"{name} must be at least {least}, but got {tuple(getattr(window, name))}")
    if not math.isfinite(window.offset_scale):
        _fail(f"offset_scale must be finite, but got {window.offset_scale}")
    points = point_count(window)
    if points < 1:
        _fail(f"kernel_size must leave a point, but {tuple(window.kernel_size)} leaves none")
    if len(input) != 4:
        _fail(f"input must have shape [batch, height, width, groups*channels], but got {[*input]}")
    pixels = output_pixels(input, window)
    if any(side < 1 for side in (*input[1:3], *pixels[1:])):
        _fail(
            f"the input must hold a window of kernel_size {tuple(window.kernel_size)} and dilation "
            f"{tuple(window.dilation)}, but its height and width are {tuple(input[1:3])} with "
            f"padding {tuple(window.padding)}"
        )
    if len(weights) > 2 and tuple(weights[1:3]) != pixels[1:]:
        _fail(
            f"weights must have the output's height and width {pixels[1:]}, but has "
            f"{tuple(weights[1:3])}; input is [batch, height, width, channels], so its sides are "
            f"{tuple(input[1:3])}"
        )
    groups = group_count(weights, window) if len(weights) in (4, 5) else 0
    if tuple(weights) not in ((*pixels, groups * points), (*pixels, groups, points)):
        _fail(f"weights must have shape {[*pixels]} + [groups*{points}], but got {[*weights]}")
    if groups == 0 or input[3] % groups != 0:
        _fail(
            f"weights must have a number of groups that divides the {input[3]} channels of input, "
            f"but has {groups} groups of {points} points"
        )
    if tuple(offsets) not in ((*pixels, groups * points * 2), (*pixels, groups, points, 2)):
        _fail(f"offsets must have shape {[*pixels, groups * points * 2]}, but got {[*offsets]}")
    return groups


def _fail(complaint: str) -> NoReturn:
    raise RuntimeError(f"{OP}: {complaint}")


def radius(window: Any, axis: int) -> int:
    return window.dilation[axis] * (window.kernel_size[axis] - 1) // 2


def kernel_points(window: Any) -> list[Pair]:
    """Column by column, as `(x, y)` from the center."""
    height, width = window.kernel_size
    return [
        (x * window.dilation[1] - radius(window, 1), y * window.dilation[0] - radius(window, 0))
        for x in range(width)
        for y in range(height)
        if not (window.remove_center and (x, y) == (width // 2, height // 2))
    ]


def grid_of(weights: Tensor, window: Any) -> Grid:
    def centers(axis: int) -> Tensor:
        outputs = torch.arange(weights.shape[1 + axis], device=weights.device)
        return outputs * window.stride[axis] + (radius(window, axis) - window.padding[axis])

    pairs = torch.stack(torch.broadcast_tensors(centers(1), centers(0)[:, None]), -1)
    points = integers([at for point in kernel_points(window) for at in point], weights.device)
    return Grid(pairs.view(-1, 1, 1, 2), points.view(-1, 2), window.offset_scale)

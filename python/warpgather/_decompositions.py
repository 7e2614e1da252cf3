"""Our operators in PyTorch's own, for the converters that take an exported program.

Each takes the arguments of its operator's schema. No tensor gets more than five axes, which is all
that Core ML has. None uses `grid_sample`, which coremltools cannot convert in its core form, and
which OpenVINO runs no faster than a gather of rows.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NoReturn, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _torch
from warpgather._backend.libraries import ops
from warpgather._ops import (
    checks,
    dcn,
    dcn_window,
    deformable_aggregation,
    geometric_kernel_attn,
    ms_deform_attn,
)
from warpgather._ops.geometry import integers
from warpgather.reference._sampling import Terms, clamped, corners_at, levels_of_samples, terms_at

# A location that is more than a pixel away from a map of any size.
_OFF_THE_MAP = -1.5


@checks.public
def decompositions() -> Any:
    """A table for `ExportedProgram.run_decompositions`, which then leaves only core ATen.

    It is PyTorch's default table, and has our operators too. LSH attention raises an error.
    """
    if not _torch.HAS_STABLE_ABI:
        raise _torch.too_old("decompositions", "2.10")
    ours: dict[str, Callable[..., Any]] = {
        "ms_deform_attn": _ms_deform_attn,
        "geometric_kernel_attn": _geometric_kernel_attn,
        "deformable_aggregation": _deformable_aggregation,
        "dcn": _dcn,
        "max_pool2d": _max_pool2d,
        **dict.fromkeys(("lsh_attention", "lsh_hash", "lsh_cumulation"), _refuse_lsh),
    }
    table = torch.export.default_decompositions()
    table.update({getattr(ops, name).default: function for name, function in ours.items()})
    # coremltools lacks the first, and takes a later rounding_mode="floor" for the second's node.
    table[torch.ops.aten.alias.default] = torch.clone
    table[torch.ops.aten.floor.default] = lambda tensor: -(-tensor).ceil()
    return table


def _ms_deform_attn(*arguments: Any, **options: Any) -> Tensor:
    call = ms_deform_attn.Call(*arguments, **options)
    counts = call.points_per_level or [call.weights.shape[4]] * call.weights.shape[3]
    levels = _levels(call, counts)
    u, v = call.locations.flatten(3, -2).unbind(4)
    weights = _widened(call.weights.flatten(3), call.value)
    if (points := call.reference_points) is not None:
        repeats = sum(counts) // points.shape[2]
        points = points[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)[:, :, None]
        x, y, *sides = points.unbind(4)
        if sides:
            u, v = x + u * (sides[0] * (0.5 / counts[0])), y + v * (sides[1] * (0.5 / counts[0]))
        else:
            u, v = x + u.to(x.dtype) / levels.width, y + v.to(x.dtype) / levels.height
    weights = weights.softmax(3) if call.softmax else weights
    return _sum(call.value, terms_at(u, v, weights, levels, call.discrete), levels.fits)


def _geometric_kernel_attn(*arguments: Any, **options: Any) -> Tensor:
    call = geometric_kernel_attn.Call(*arguments, **options)
    height, width, start, fits = _levels(call, [call.weights.shape[4]] * call.weights.shape[3])
    x, y = call.locations.flatten(3, 4).unbind(4)
    rows = start + clamped(y, height) * width + clamped(x, width)
    return _sum(call.value, [(rows, _widened(call.weights.flatten(3), call.value), fits)], fits)


def _deformable_aggregation(*arguments: Any, **options: Any) -> Tensor:
    """As attention with a head for each group, and a level for each scale of each camera."""
    call = deformable_aggregation.Call(*arguments, **options)
    _, _, points, cameras, scales, groups = call.weights.shape
    levels = _levels(call, [points] * (cameras * scales))
    locations = call.locations.transpose(2, 3).repeat(1, 1, 1, scales, 1).flatten(2, 3)
    u, v = _widened(locations, call.features)[:, :, None].unbind(4)
    u = torch.where((u > 0) & (u < 1) & (v > 0) & (v < 1), u, _OFF_THE_MAP)
    weights = _widened(call.weights.flatten(3, 4).transpose(2, 4).flatten(3), call.features)
    value = call.features.unflatten(2, (groups, -1))
    return _sum(value, terms_at(u, v, weights, levels, False), levels.fits)


def _dcn(*arguments: Any, **options: Any) -> Tensor:
    call = dcn.Call(*arguments, **options)
    batch, height, width, channels = call.input.shape
    groups, points = dcn_window.group_count(call.weights.shape, call), dcn_window.point_count(call)
    samples = (batch, call.weights.shape[1] * call.weights.shape[2], groups, points)
    value = call.input.reshape(batch, height * width, groups, channels // groups)
    level = levels_of_samples(value, integers([height, width], value.device), None, [1])
    grid = dcn_window.grid_of(call.weights, call)
    offsets = _widened(call.offsets.reshape(*samples, 2), value)
    x, y = (grid.centers + (grid.points + offsets) * grid.scale).unbind(4)
    weights = _widened(call.weights.reshape(samples), value)
    corners = corners_at(x, y, weights.softmax(3) if call.softmax else weights, level)
    return _sum(value, corners, level.fits).reshape(*call.weights.shape[:3], channels)


def _max_pool2d(input: Tensor, *rest: Any, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Nothing but our own backward pass reads the last result."""
    maxima, indices = torch.ops.aten.max_pool2d_with_indices(input, *rest[:5])
    return maxima, indices, indices.new_empty(0)


def _refuse_lsh(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "decompositions: warpgather's LSH attention and its primitives have none. Leave those "
        "layers out of warpgather.accelerate, or deploy with AOTInductor"
    )


def _widened(tensor: Tensor, table: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(table.dtype, torch.float32))


def _levels(call: Any, counts: Sequence[int]) -> Any:
    table, _, _, shapes, starts, shape_list, start_list = call[:7]
    if shape_list is not None:
        shapes = integers(shape_list, table.device)
    if start_list is not None:
        starts = integers(start_list, table.device)
    return levels_of_samples(table, shapes, None if starts is None else starts.flatten(), counts)


def _sum(value: Tensor, terms: Terms, fits: Tensor) -> Tensor:
    """As the reference's, which picks single elements and takes five times as long in OpenVINO."""
    batch, pixels, heads, channels = value.shape
    count = batch * pixels * heads
    # Terms that do not count read an extra row of zeros, so that no other pixel can leak in.
    table = F.pad(_widened(value, value).reshape(count, channels), (0, 0, 0, 1))
    images = torch.arange(batch, device=value.device).view(batch, 1, 1, 1)
    first_rows = images * (pixels * heads) + torch.arange(heads, device=value.device)[:, None]
    sums = []
    for pixel, factors, counts in terms:
        rows = torch.where(counts, pixel * heads + first_rows, count)
        picked = table.index_select(0, rows.flatten()).view(*rows.shape, channels)
        sums.append(torch.where(counts, factors, 0.0)[:, :, :, None] @ picked)
    return torch.where(fits, sum(sums[1:], sums[0]), math.nan).flatten(2).to(value.dtype)

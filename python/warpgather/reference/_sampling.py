"""The operators that sample maps.

They never read the geometry on the host: levels that do not fit `value` make the output NaN.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops.geometry import CameraShapes, CameraStarts, Shapes, Starts

# Each is `[B, Q, M, T]` of rows, of their factors, and of whether they count.
Terms = Sequence[Tuple[Tensor, Tensor, Tensor]]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    level_start_index: Starts | None = None,
    points_per_level: Sequence[int] | None = None,
    mode: Literal["bilinear", "discrete"] = "bilinear",
    softmax: bool = False,
) -> Tensor:
    """What `warpgather.ms_deform_attn` computes, with the same arguments."""
    if mode not in ("bilinear", "discrete"):
        raise ValueError(f"ms_deform_attn: mode must be 'bilinear' or 'discrete', but got {mode!r}")
    u, v, weight, levels = _samples(
        "ms_deform_attn",
        value,
        spatial_shapes,
        locations,
        weights,
        level_start_index,
        points_per_level,
    )
    weight = weight.softmax(-1) if softmax else weight
    return weighted_sum(value, terms_at(u, v, weight, levels, mode == "discrete"), levels.fits)


def terms_at(u: Tensor, v: Tensor, weight: Tensor, levels: _Levels, is_discrete: bool) -> Terms:
    """For samples `[B, Q, M, T]`, whose coordinates are from 0 to 1."""
    height, width, start, fits = levels
    # The locations' own precision picks the pixels, even beside a wider value.
    real = torch.promote_types(u.dtype, torch.float32)
    if is_discrete:
        column = clamped(u.detach().to(real) * width + 0.5, width)
        line = clamped(v.detach().to(real) * height + 0.5, height)
        return [(start + line * width + column, weight, fits)]

    x, y = u.to(weight.dtype) * width - 0.5, v.to(weight.dtype) * height - 0.5
    return corners_at(x, y, weight, levels)


def corners_at(x: Tensor, y: Tensor, weight: Tensor, levels: _Levels) -> Terms:
    """Likewise, with coordinates in pixels."""
    height, width, start, fits = levels
    counts = fits & (x > -1) & (x < width) & (y > -1) & (y < height)
    x, y, weight = (_torch.where(counts, tensor, 0) for tensor in (x, y, weight))
    left, top = x.detach().floor(), y.detach().floor()
    return [
        (
            start + line * width + column,
            weight * share_y * share_x,
            counts & (column >= 0) & (column < width) & (line >= 0) & (line < height),
        )
        for line, share_y in ((top.long(), 1 - (y - top)), (top.long() + 1, y - top))
        for column, share_x in ((left.long(), 1 - (x - left)), (left.long() + 1, x - left))
    ]


def geometric_kernel_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    level_start_index: Starts | None = None,
) -> Tensor:
    """What `warpgather.geometric_kernel_attn` computes, with the same arguments."""
    x, y, weight, (height, width, start, fits) = _samples(
        "geometric_kernel_attn", value, spatial_shapes, locations, weights, level_start_index, None
    )
    row = start + clamped(y.detach(), height) * width + clamped(x.detach(), width)
    return weighted_sum(value, [(row, weight, fits)], fits)


def deformable_aggregation(
    features: Tensor,
    spatial_shapes: CameraShapes,
    locations: Tensor,
    weights: Tensor,
    *,
    start_index: CameraStarts | None = None,
    softmax: bool = False,
    factors: Tensor | None = None,
) -> Tensor:
    """What `warpgather.deformable_aggregation` computes, with the same arguments.

    It is deformable attention with a head for each group and a level for each scale of each camera,
    in which a point that a camera does not see is skipped.
    """
    shapes = torch.as_tensor(spatial_shapes, dtype=torch.int64, device=features.device)
    found = (features.dim(), locations.shape, shapes.shape)
    if weights.dim() != 6 or found != (3, (*weights.shape[:4], 2), (*weights.shape[3:5], 2)):
        raise RuntimeError(
            "deformable_aggregation: features, spatial_shapes, locations and weights must have "
            "shapes [B, S, C], [N, L, 2], [B, A, P, N, 2] and [B, A, P, N, L, G], but got "
            f"{[*features.shape]}, {[*shapes.shape]}, {[*locations.shape]} and {[*weights.shape]}"
        )
    groups = weights.shape[-1]
    if groups == 0 or features.shape[2] % groups:
        raise RuntimeError(
            "deformable_aggregation: weights must have a number of groups that divides the "
            f"{features.shape[2]} channels of features, but has {groups}"
        )
    if start_index is not None:
        start_index = torch.as_tensor(start_index, device=features.device).flatten()
    if softmax or factors is not None:
        weights = anchor_weights(weights, softmax, factors)

    value, *samples = by_group(weights.shape, features, in_view_or_nan(locations), weights)
    return ms_deform_attn(value, shapes.flatten(0, 1), *samples, level_start_index=start_index)


def in_view_or_nan(locations: Tensor) -> Tensor:
    in_view = ((locations > 0) & (locations < 1)).all(-1, keepdim=True)
    locations = locations.to(torch.promote_types(locations.dtype, torch.float32))
    return _torch.where(in_view, locations, math.nan)


def by_group(
    shape: Sequence[int], features: Tensor | None, locations: Tensor | None, weights: Tensor | None
) -> tuple[Any, Any, Any]:
    """An aggregation's tensors as those of an attention. `shape` is that of the weights."""
    if features is not None:
        features = features.reshape(*features.shape[:2], shape[5], features.shape[2] // shape[5])
    if locations is not None:
        locations = flattened(locations[..., None, None, :].expand(*shape, 2), 3, 4).transpose(2, 4)
    return (
        features,
        locations,
        None if weights is None else flattened(weights, 3, 4).transpose(2, 4),
    )


def flattened(tensor: Tensor, first: int, last: int = -1) -> Tensor:
    """`Tensor.flatten`, which the gradients of `is_grads_batched=True` do not have."""
    end = last % tensor.dim() + 1
    return tensor.reshape(
        *tensor.shape[:first], math.prod(tensor.shape[first:end]), *tensor.shape[end:]
    )


def locations_around(spatial_shapes: Shapes, reference_points: Tensor, offsets: Tensor) -> Tensor:
    """Where Deformable DETR's layer samples: offsets are in pixels, or in parts of a box."""
    reference_points = reference_points[:, :, None, :, None]
    offsets = offsets.to(reference_points.dtype)
    if reference_points.shape[-1] == 4:
        centres, sides = reference_points.split(2, -1)
        return centres + offsets / offsets.shape[-2] * sides / 2
    shapes = torch.as_tensor(spatial_shapes, device=offsets.device)
    return reference_points + offsets / shapes.flip(-1)[:, None]


def anchor_weights(weights: Tensor, softmax: bool, factors: Tensor | None) -> Tensor:
    """Those that deformable aggregation sums with, in 32 bits or more."""
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if softmax:
        weights = flattened(weights, 2, 4).softmax(2).reshape(weights.shape)
    return weights if factors is None else weights * factors[..., None, None].to(weights.dtype)


class _Levels(NamedTuple):
    """`[T]`, for each of a query's samples; and whether all levels fit the value."""

    height: Tensor
    width: Tensor
    start: Tensor
    fits: Tensor


def _samples(
    op: str,
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    level_start_index: Starts | None,
    points_per_level: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor, _Levels]:
    """The two coordinates and the widened weight as `[B, Q, M, T]`, and the samples' levels."""
    shapes = torch.as_tensor(spatial_shapes, dtype=torch.int64, device=value.device).view(-1, 2)
    starts = shapes[:, 0] if level_start_index is None else torch.as_tensor(level_start_index)
    if points_per_level is None:
        points_per_level = [locations.shape[-2]] * len(shapes)
        axes = [len(shapes), locations.shape[-2]]
    else:
        axes = [sum(points_per_level)]
    samples = (value.shape[0], locations.shape[1], value.shape[2], *axes)
    found = (locations.shape, weights.shape, starts.shape, len(points_per_level))
    if found != ((*samples, 2), samples, shapes.shape[:1], len(shapes)):
        raise RuntimeError(
            f"{op}: locations, weights and level_start_index must have shapes "
            f"{[*samples, 2]}, {[*samples]} and {[len(shapes)]}, but got "
            f"{[*locations.shape]}, {[*weights.shape]} and {[*starts.shape]}, "
            f"with points for {len(points_per_level)} levels"
        )
    return (
        locations[..., 0].flatten(3),
        locations[..., 1].flatten(3),
        weights.flatten(3).to(torch.promote_types(value.dtype, torch.float32)),
        levels_of_samples(value, shapes, level_start_index, points_per_level),
    )


def levels_of_samples(
    value: Tensor, spatial_shapes: Any, level_start_index: Any, points_per_level: Sequence[int]
) -> _Levels:
    """The shapes may be flat."""
    as_indices = partial(torch.as_tensor, dtype=torch.int64, device=value.device)
    shapes = as_indices(spatial_shapes).reshape(-1, 2)
    height, width = shapes[:, 0], shapes[:, 1]
    if level_start_index is None:
        start = (height * width).cumsum(0) - height * width
    else:
        start = as_indices(level_start_index)
    fits = (height > 0) & (width > 0) & (start >= 0) & (start + height * width <= value.shape[1])
    owners = [shapes.new_full((count,), level) for level, count in enumerate(points_per_level)]
    owner = torch.cat([shapes.new_empty(0), *owners])
    height, width, start = (field.index_select(0, owner) for field in (height, width, start))
    return _Levels(height, width, start, fits.all())


def clamped(coordinate: Tensor, side: Tensor) -> Tensor:
    """Truncated toward zero, and moved onto the map. NaN counts as 0."""
    if coordinate.is_floating_point():
        wide = coordinate.to(torch.promote_types(coordinate.dtype, torch.float32))
        # With `nan_to_num` here, OpenVINO 2026.5 picks wrong pixels on processors without AVX-512.
        coordinate = _torch.where(wide > 0, wide, 0).clamp(max=2**31 - 128)
    # Core ML has only 32-bit integers, and its converter's clamp would make them floats.
    whole = coordinate.long()
    return _torch.where(whole > 0, whole, 0).minimum(side - 1)


def weighted_sum(value: Tensor, terms: Terms, fits: Tensor) -> Tensor:
    _, pixels, _, channels = value.shape
    # Those that do not count read an extra row of zeros, so that no other pixel can leak in.
    table = torch.nn.functional.pad(value.to(terms[0][1].dtype).transpose(1, 2), (0, 0, 0, 1))
    sums = []
    for row, factor, counts in terms:
        index = _torch.where(counts, row, pixels).transpose(1, 2)
        picked = table.gather(2, index.flatten(2)[..., None].expand(-1, -1, -1, channels))
        picked = picked.unflatten(2, index.shape[2:]).transpose(1, 2)
        sums.append((_torch.where(counts, factor, 0)[..., None] * picked).sum(3))
    return _torch.where(fits, sum(sums[1:], sums[0]), math.nan).flatten(2).to(value.dtype)

"""Multi-scale deformable attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from warpgather import _dispatch, _native, _sampling, _sharding, reference
from warpgather._geometry import Shapes, Starts, point_counts, split_shapes, split_starts
from warpgather.reference._sampling import locations_around

_OP = "ms_deform_attn"
# Positions in the schema. PyTorch leaves out trailing arguments that have their defaults.
_LOCATIONS, _POINTS, _DISCRETE = 1, 7, 8


def _ranks(*inputs: Any) -> tuple[int, int]:
    return 4, 5 if len(inputs) > _POINTS and inputs[_POINTS] is not None else 6


def _has_gradient(slot: int, *inputs: Any) -> bool:
    return not (slot == _LOCATIONS and len(inputs) > _DISCRETE and inputs[_DISCRETE])


_call = _sampling.register(
    _OP,
    {
        "wants_value": 0,
        "wants_locations": _LOCATIONS,
        "wants_weights": 2,
        "wants_reference_points": _sampling.LAST_TENSOR,
    },
    _ranks,
    _has_gradient,
)


def _plain_backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    flags = ("wants_value", "wants_locations", "wants_weights", "repeatable")
    wanted = dict(zip(flags, arguments[_POINTS:], strict=False))
    return _native.ops._ms_deform_attn_gradients(grad_output, *arguments[:_POINTS], **wanted)[:3]


# Backward graphs in torch.compile's caches on disk may call this; those caches outlive an upgrade.
_native.library.define(
    "_ms_deform_attn_backward(Tensor grad_output, Tensor value, Tensor locations, Tensor weights, "
    "Tensor? spatial_shapes, Tensor? level_start_index, SymInt[]? shape_list, "
    "SymInt[]? start_list, bool wants_value, bool wants_locations, bool wants_weights, "
    "bool repeatable=False) -> (Tensor, Tensor, Tensor)"
)
_native.library.impl("_ms_deform_attn_backward", _plain_backward, "CompositeImplicitAutograd")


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
    """Samples feature maps, and returns a weighted sum for each query and head.

    `value`, `locations` and `weights` are each float32, float16 or bfloat16, or all float64, with
    any strides, and each may require a gradient. Sums are never kept in 16 bits.

    Args:
        value: `[B, S, M, D]`: the S pixels of all levels, for M heads of D channels.
        spatial_shapes: `[L, 2]`: each level's `(height, width)`. A sequence, or an int32 or int64
            tensor on the CPU or on the value's device.
        locations: `[B, Q, M, L, P, 2]`: `(x, y)`, with 0 and 1 at a map's outer edges. A map is
            zero beyond them, and a location that is not finite adds nothing.
        weights: `[B, Q, M, L, P]`.
        level_start_index: `[L]`: each level's first pixel in `value`, in the same forms as the
            shapes. By default each level follows the one before.
        points_per_level: how many samples each level has. Locations are then `[B, Q, M, T, 2]` and
            weights `[B, Q, M, T]`, where T is the sum.
        mode: `"discrete"` takes the one pixel at `trunc(location * side + 0.5)`, clamped to the
            map, as RT-DETRv2 can. The locations then get no gradient.
        softmax: the weights are logits, normalised over all samples of a query and head.

    Returns:
        `[B, Q, M * D]`, contiguous, in the value's dtype.
    """
    if not (type(value) is Tensor and type(locations) is Tensor and type(weights) is Tensor):
        tensors = {"value": value, "locations": locations, "weights": weights}
        _dispatch.reject_non_tensors(_OP, **tensors)
        if _sharding.has_dtensor(value, locations, weights):
            local = partial(
                ms_deform_attn, points_per_level=points_per_level, mode=mode, softmax=softmax
            )
            return _sharding.attention(_OP, local, spatial_shapes, level_start_index, tensors)
    options: tuple[Any, ...] = ()
    if points_per_level is not None or mode != "bilinear" or softmax is not False:
        options = _checked_options(points_per_level, mode, softmax)
        if mode == "discrete" and locations.requires_grad:
            locations = locations.detach()
    if not _dispatch.has_kernels(value):
        _dispatch.warn_once_of_reference(_OP, value.device)
        return reference.ms_deform_attn(
            value,
            spatial_shapes,
            locations,
            weights,
            level_start_index=level_start_index,
            points_per_level=points_per_level,
            mode=mode,
            softmax=softmax,
        )

    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    return _call(value, locations, weights, shapes, starts, shape_list, start_list, *options)


def _checked_options(points_per_level: Any, mode: Any, softmax: Any) -> tuple[Any, ...]:
    if mode not in ("bilinear", "discrete"):
        raise ValueError(f"{_OP}: mode must be 'bilinear' or 'discrete', but got {mode!r}")
    if not isinstance(softmax, bool):
        raise TypeError(f"{_OP}: softmax must be True or False, but got {softmax!r}")
    return point_counts(_OP, points_per_level), mode == "discrete", softmax


def around_reference_points(
    value: Tensor,
    spatial_shapes: Shapes,
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    level_start_index: Starts | None = None,
) -> Tensor:
    """The middle of Deformable DETR's layer, with no locations or weights in memory.

    `reference_points` is `[B, Q, L or 1, 2 or 4]`; offsets and logits are shaped like locations and
    weights.
    """
    if type(value) is not Tensor and _sharding.has_dtensor(value):
        tensors = {"value": value, "offsets": offsets, "logits": logits}
        tensors["reference_points"] = reference_points
        return _sharding.attention(_OP, _points_last, spatial_shapes, level_start_index, tensors)

    reference_points = reference_points.to(torch.promote_types(value.dtype, torch.float32))
    if not _dispatch.has_kernels(value):
        locations = locations_around(spatial_shapes, reference_points, offsets)
        return ms_deform_attn(
            value,
            spatial_shapes,
            locations,
            logits,
            level_start_index=level_start_index,
            softmax=True,
        )

    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    geometry = (shapes, starts, shape_list, start_list)
    return _call(value, offsets, logits, *geometry, None, False, True, reference_points)


def _points_last(
    value: Tensor, shapes: Shapes, offsets: Tensor, logits: Tensor, points: Tensor, **starts: Any
) -> Tensor:
    return around_reference_points(value, shapes, points, offsets, logits, **starts)

"""Multi-scale deformable attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Collection, Literal, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _backend, reference
from warpgather._backend.operator import ByName, Gradients, Operator
from warpgather._ops import attention_derivatives, checks, sampling, sharding
from warpgather._ops.geometry import Shapes, Starts, point_counts, split_shapes, split_starts
from warpgather._ops.gradients import register_passes
from warpgather.reference._sampling import locations_around

_OP = "ms_deform_attn"
_GEOMETRY = ("spatial_shapes", "level_start_index")


class Call(NamedTuple):
    value: Tensor
    locations: Tensor
    weights: Tensor
    spatial_shapes: Tensor | None
    level_start_index: Tensor | None
    shape_list: list[int] | None
    start_list: list[int] | None
    points_per_level: list[int] | None = None
    discrete: bool = False
    softmax: bool = False
    reference_points: Tensor | None = None


@checks.public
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
        variant: dict[str, Any] = {
            "points_per_level": points_per_level,
            "mode": mode,
            "softmax": softmax,
        }
        if checks.has_proxy(value, locations, weights):
            inputs = (value, spatial_shapes, locations, weights)
            return checks.as_node(
                ms_deform_attn, *inputs, level_start_index=level_start_index, **variant
            )
        tensors = {"value": value, "locations": locations, "weights": weights}
        checks.reject_non_tensors(_OP, **tensors)
        if sharding.has_dtensor(value, locations, weights):
            local = partial(ms_deform_attn, **variant)
            return sharding.attention(_OP, local, spatial_shapes, level_start_index, tensors)
    options: tuple[Any, ...] = ()
    if points_per_level is not None or mode != "bilinear" or softmax is not False:
        options = _checked_options(points_per_level, mode, softmax)
        if mode == "discrete" and locations.requires_grad:
            locations = locations.detach()
    if not _backend.has_kernels(value):
        checks.warn_once_of_reference(_OP, value.device)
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
    return passes.forward(
        value, locations, weights, shapes, starts, shape_list, start_list, *options
    )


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
    weights: Tensor,
    level_start_index: Starts | None = None,
    softmax: bool = True,
) -> Tensor:
    """The middle of Deformable DETR's layer, with no locations in memory.

    `reference_points` is `[B, Q, L or 1, 2 or 4]`, and offsets are shaped like locations.
    """
    if type(value) is not Tensor and sharding.has_dtensor(value):
        tensors = {"value": value, "offsets": offsets, "logits": weights}
        tensors["reference_points"] = reference_points
        local = partial(_points_last, softmax=softmax)
        return sharding.attention(_OP, local, spatial_shapes, level_start_index, tensors)

    reference_points = points_for(value, reference_points)
    if not _backend.has_kernels(value):
        locations = locations_around(spatial_shapes, reference_points, offsets)
        return ms_deform_attn(
            value,
            spatial_shapes,
            locations,
            weights,
            level_start_index=level_start_index,
            softmax=softmax,
        )

    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    geometry = (shapes, starts, shape_list, start_list)
    return passes.forward(
        value, offsets, weights, *geometry, None, False, softmax, reference_points
    )


def points_for(value: Tensor, points: Tensor) -> Tensor:
    """In the kernel's dtype. Layers that add offsets to points save no points for their backward
    pass, so callers may change theirs, or have made them in inference mode."""
    wide = points.to(torch.promote_types(value.dtype, torch.float32))
    would_be_saved = wide is points and torch.is_grad_enabled() and _backend.in_memory(points)
    if would_be_saved and points.shape[-1:] == (2,):
        return points.clone(memory_format=torch.contiguous_format)
    return wide


def _points_last(
    value: Tensor, shapes: Shapes, offsets: Tensor, weights: Tensor, points: Tensor, **options: Any
) -> Tensor:
    return around_reference_points(value, shapes, points, offsets, weights, **options)


def _backward(call: Call, gradients: Gradients, wanted: Collection[str]) -> ByName:
    if call.discrete:
        wanted = [name for name in wanted if name != "locations"]
    return passes.gradients(call, *gradients, wanted)


def _fake(call: Call) -> Tensor:
    ranks = (4, 6 if call.points_per_level is None else 5)
    return sampling.fake_output(_OP, call, ranks, _GEOMETRY)


def _multiply_adds(shapes: Any) -> int:
    return math.prod(shapes.weights) * shapes.value[3] * (1 if shapes.discrete else 4)


passes = register_passes(
    Operator(
        _OP,
        Call,
        _fake,
        bare_name=f"_{_OP}_forward",
        backward=_backward,
        geometry=_GEOMETRY,
        shared_table=lambda call: "value",
        multiply_adds=_multiply_adds,
    ),
    {name: f"wants_{name}" for name in ("value", "locations", "weights", "reference_points")},
    attention_derivatives.tangent,
    attention_derivatives.hessian,
    sampling.backward_multiply_adds(_multiply_adds),
    defaults=(True, True, True, False, False),
)

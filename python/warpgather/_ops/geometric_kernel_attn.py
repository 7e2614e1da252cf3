"""Geometric kernel attention."""

from __future__ import annotations

import math
from typing import Any, Collection, NamedTuple

from torch import Tensor

from warpgather import _backend, reference
from warpgather._backend.operator import ByName, Operator
from warpgather._ops import checks, sampling, sharding
from warpgather._ops.geometry import Shapes, Starts, split_shapes, split_starts
from warpgather._ops.gradients import register_passes, total

_OP = "geometric_kernel_attn"
_GEOMETRY = ("spatial_shapes", "level_start_index")


class Call(NamedTuple):
    value: Tensor
    locations: Tensor
    weights: Tensor
    spatial_shapes: Tensor | None
    level_start_index: Tensor | None
    shape_list: list[int] | None
    start_list: list[int] | None


@checks.public
def geometric_kernel_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    level_start_index: Starts | None = None,
) -> Tensor:
    """Picks pixels of feature maps, and returns a weighted sum for each query and head.

    `value` and `weights` are each float32, float16 or bfloat16, or both float64, with any strides,
    and each may require a gradient. Sums are never kept in 16 bits.

    Args:
        value: `[B, S, M, D]`: the S pixels of all levels, for M heads of D channels.
        spatial_shapes: `[L, 2]`: each level's `(height, width)`. A sequence, or an int32 or int64
            tensor on the CPU or on the value's device.
        locations: `[B, Q, M, L, P, 2]`: `(x, y)` in pixels; one off the map takes the nearest edge.
            int64, int32, or floats, which are truncated toward zero. They get no gradient.
        weights: `[B, Q, M, L, P]`, used as given, without a softmax.
        level_start_index: `[L]`: each level's first pixel in `value`, in the same forms as the
            shapes. By default each level follows the one before.

    Returns:
        `[B, Q, M * D]`, contiguous, in the value's dtype.
    """
    if not (type(value) is Tensor and type(locations) is Tensor and type(weights) is Tensor):
        if checks.has_proxy(value, locations, weights):
            inputs = (value, spatial_shapes, locations, weights)
            return checks.as_node(
                geometric_kernel_attn, *inputs, level_start_index=level_start_index
            )
        tensors = {"value": value, "locations": locations, "weights": weights}
        checks.reject_non_tensors(_OP, **tensors)
        if sharding.has_dtensor(value, locations, weights):
            geometry = (spatial_shapes, level_start_index)
            return sharding.attention(_OP, geometric_kernel_attn, *geometry, tensors)
    if not _backend.has_kernels(value):
        checks.warn_once_of_reference(_OP, value.device)
        return reference.geometric_kernel_attn(
            value, spatial_shapes, locations, weights, level_start_index=level_start_index
        )

    if locations.requires_grad:
        locations = locations.detach()
    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    return passes.forward(value, locations, weights, shapes, starts, shape_list, start_list)


# The output is linear in the value, and in the weights.
def _tangent(call: Call, tangents: ByName) -> Tensor:
    names = [name for name in ("value", "weights") if name in tangents]
    terms = [passes.forward(*_along(call, name, tangents)) for name in names]
    return total(terms, call.value) if terms else _fake(call).zero_()


def _hessian(call: Call, grad_output: Tensor, tangents: ByName, wanted: Collection[str]) -> ByName:
    return {
        name: passes.gradients(_along(call, other, tangents), grad_output, [name])[name]
        for name, other in (("value", "weights"), ("weights", "value"))
        if name in wanted and other in tangents
    }


def _along(call: Call, name: str, tangents: ByName) -> Call:
    tangent = tangents[name].to(getattr(call, name).dtype)
    return call._replace(value=tangent) if name == "value" else call._replace(weights=tangent)


def _fake(call: Call) -> Tensor:
    return sampling.fake_output(_OP, call, (4, 6), _GEOMETRY)


def _multiply_adds(shapes: Any) -> int:
    return math.prod(shapes.weights) * shapes.value[3]


passes = register_passes(
    Operator(
        _OP,
        Call,
        _fake,
        bare_name=f"_{_OP}_forward",
        geometry=_GEOMETRY,
        shared_table=lambda call: "value",
        multiply_adds=_multiply_adds,
    ),
    {"value": "wants_value", "weights": "wants_weights"},
    _tangent,
    _hessian,
    sampling.backward_multiply_adds(_multiply_adds),
)

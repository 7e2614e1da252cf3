"""Geometric kernel attention."""

from torch import Tensor

from warpgather import _dispatch, _sampling, _sharding, reference
from warpgather._geometry import Shapes, Starts, split_shapes, split_starts

_OP = "geometric_kernel_attn"
_call = _sampling.register(_OP, {"wants_value": 0, "wants_weights": 2}, lambda *inputs: (4, 6))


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
        tensors = {"value": value, "locations": locations, "weights": weights}
        _dispatch.reject_non_tensors(_OP, **tensors)
        if _sharding.has_dtensor(value, locations, weights):
            geometry = (spatial_shapes, level_start_index)
            return _sharding.attention(_OP, geometric_kernel_attn, *geometry, tensors)
    if not _dispatch.has_kernels(value):
        _dispatch.warn_once_of_reference(_OP, value.device)
        return reference.geometric_kernel_attn(
            value, spatial_shapes, locations, weights, level_start_index=level_start_index
        )

    if locations.requires_grad:
        locations = locations.detach()
    shapes, shape_list = split_shapes(_OP, spatial_shapes)
    starts, start_list = split_starts(_OP, level_start_index)
    return _call(value, locations, weights, shapes, starts, shape_list, start_list)

"""Deformable aggregation."""

from torch import Tensor

from warpgather import _dispatch, _sampling, _sharding, reference
from warpgather._geometry import (
    CameraShapes,
    CameraStarts,
    split_camera_shapes,
    split_camera_starts,
)

_OP = "deformable_aggregation"
_call = _sampling.register(
    _OP, {"wants_features": 0, "wants_locations": 1, "wants_weights": 2}, lambda *inputs: (3, 5)
)


def deformable_aggregation(
    features: Tensor,
    spatial_shapes: CameraShapes,
    locations: Tensor,
    weights: Tensor,
    *,
    start_index: CameraStarts | None = None,
) -> Tensor:
    """Samples the cameras that see an anchor's points, and returns a weighted sum for each anchor.

        features, shapes, starts = feature_maps_format(maps)
        output = deformable_aggregation(features, shapes, locations, weights, start_index=starts)

    `features`, `locations` and `weights` are each float32, float16 or bfloat16, or all float64,
    with any strides, and each may require a gradient. Sums are never kept in 16 bits, and all
    results have the same bits on every run.

    Args:
        features: `[B, S, C]`: the S pixels of all cameras and scales, as `feature_maps_format`
            gives them.
        spatial_shapes: `[N, L, 2]`: the `(height, width)` of each camera's scales. Nested
            sequences, or an int32 or int64 tensor on the CPU or on the features' device.
        locations: `[B, A, P, N, 2]`: where each anchor's points are in each camera, as `(x, y)`.
            It counts only if both are strictly between 0 and 1, an image's outer edges.
        weights: `[B, A, P, N, L, G]`, for G equal groups of adjacent channels. Used as given.
        start_index: `[N, L]`: each map's first pixel in `features`, in the same forms as the
            shapes. By default each map follows the one before.

    Returns:
        `[B, A, C]`, contiguous, in the features' dtype.
    """
    if not (type(features) is Tensor and type(locations) is Tensor and type(weights) is Tensor):
        tensors = {"features": features, "locations": locations, "weights": weights}
        _dispatch.reject_non_tensors(_OP, **tensors)
        if _sharding.has_dtensor(features, locations, weights):
            return _sharded(tensors, _sharding.whole(spatial_shapes), _sharding.whole(start_index))
    if not _dispatch.has_kernels(features):
        _dispatch.warn_once_of_reference(_OP, features.device)
        return reference.deformable_aggregation(
            features, spatial_shapes, locations, weights, start_index=start_index
        )

    shapes, shape_list = split_camera_shapes(_OP, spatial_shapes, locations)
    starts, start_list = split_camera_starts(_OP, start_index, locations)
    return _call(features, locations, weights, shapes, starts, shape_list, start_list)


def _sharded(
    tensors: dict[str, Tensor], shapes: CameraShapes, starts: CameraStarts | None
) -> Tensor:
    def local(features: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return deformable_aggregation(features, shapes, locations, weights, start_index=starts)

    batch, anchors = _sharding.Split((0, 0, 0), 0), _sharding.Split((None, 1, 1), 1)
    groups = _sharding.Split((2, None, 5), 2, _sharding.size(tensors["weights"], 5))
    return _sharding.run(_OP, local, [batch, groups, anchors], tensors)

"""Deformable aggregation."""

from __future__ import annotations

import math
from typing import Any, Collection, NamedTuple

from torch import Tensor

from warpgather import _backend, _torch, reference
from warpgather._backend.operator import ByName, Operator
from warpgather._ops import (
    attention_derivatives,
    checks,
    ms_deform_attn,
    sampling,
    sharding,
    shared_gradient,
)
from warpgather._ops.anchor_softmax import weights_of
from warpgather._ops.geometry import (
    CameraShapes,
    CameraStarts,
    split_camera_shapes,
    split_camera_starts,
)
from warpgather._ops.gradients import register_passes
from warpgather.reference._sampling import by_group, in_view_or_nan

_OP = "deformable_aggregation"
_GEOMETRY = ("spatial_shapes", "start_index")
_MOST_SAMPLES = 2**28 - 1  # Of an image.


class Call(NamedTuple):
    features: Tensor
    locations: Tensor
    weights: Tensor
    spatial_shapes: Tensor | None
    start_index: Tensor | None
    shape_list: list[int] | None
    start_list: list[int] | None


@checks.public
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
        weights: `[B, A, P, N, L, G]`, for G equal groups of adjacent channels.
        start_index: `[N, L]`: each map's first pixel in `features`, in the same forms as the
            shapes. By default each map follows the one before.
        softmax: the weights are logits, normalised over all samples of an anchor and group,
            whether they are in view or not.
        factors: `[B, A, P, N]`: multiplies the weights of each pair of point and camera, after any
            softmax, as Sparse4D's `attn_drop` does. It may require a gradient.

    Returns:
        `[B, A, C]`, contiguous, in the features' dtype.
    """
    if not (type(features) is Tensor and type(locations) is Tensor and type(weights) is Tensor):
        if checks.has_proxy(features, locations, weights):
            inputs = (features, spatial_shapes, locations, weights)
            options: Any = {"start_index": start_index, "softmax": softmax, "factors": factors}
            return checks.as_node(deformable_aggregation, *inputs, **options)
        tensors = {"features": features, "locations": locations, "weights": weights}
        checks.reject_non_tensors(_OP, **tensors)
        if sharding.has_dtensor(features, locations, weights):
            geometry = sharding.whole(spatial_shapes), sharding.whole(start_index)
            if factors is not None:
                checks.reject_non_tensors(_OP, factors=factors)
                tensors["factors"] = factors
            return _sharded(tensors, *geometry, softmax)
    if softmax is not False or factors is not None:
        _check_options(weights, softmax, factors)
        weights = weights_of(weights, factors, softmax)
    if not _backend.has_kernels(features):
        checks.warn_once_of_reference(_OP, features.device)
        return reference.deformable_aggregation(
            features, spatial_shapes, locations, weights, start_index=start_index
        )

    shapes, shape_list = split_camera_shapes(_OP, spatial_shapes, locations)
    starts, start_list = split_camera_starts(_OP, start_index, locations)
    call = (features, locations, weights, shapes, starts, shape_list, start_list)
    is_shared = features.requires_grad and not _torch.is_compiling()
    shared = shared_gradient.aggregate(passes, Call(*call)) if is_shared else None
    return passes.forward(*call) if shared is None else shared


def _check_options(weights: Tensor, softmax: Any, factors: Any) -> None:
    if not isinstance(softmax, bool):
        raise TypeError(f"{_OP}: softmax must be True or False, but got {softmax!r}")
    given = {"weights": weights} if factors is None else {"weights": weights, "factors": factors}
    checks.reject_non_tensors(_OP, **given)
    checks.check_devices(_OP, **given)
    for name, tensor in given.items():
        if not tensor.is_floating_point():
            raise RuntimeError(f"{_OP}: {name} must hold floats, but got {tensor.dtype}")
    if weights.dim() != 6:
        raise RuntimeError(
            f"{_OP}: weights must have shape [batch, anchors, points, cameras, scales, groups], "
            f"but got {[*weights.shape]}"
        )
    if not checks.can_read_sizes():
        return
    if factors is not None and factors.shape != weights.shape[:4]:
        raise RuntimeError(
            f"{_OP}: factors must have the batch, anchors, points and cameras of weights, "
            f"{[*weights.shape[:4]]}, but got {[*factors.shape]}"
        )
    if not _torch.is_compiling() and math.prod(weights.shape[1:5]) > _MOST_SAMPLES:
        raise RuntimeError(
            f"{_OP}: weights must have at most {_MOST_SAMPLES} anchors * points * cameras * "
            f"scales, but has {[*weights.shape[1:5]]}"
        )


def _sharded(
    tensors: dict[str, Tensor], shapes: CameraShapes, starts: CameraStarts | None, softmax: bool
) -> Tensor:
    def local(features: Tensor, locations: Tensor, weights: Tensor, factors: Any = None) -> Tensor:
        return deformable_aggregation(
            features,
            shapes,
            locations,
            weights,
            start_index=starts,
            softmax=softmax,
            factors=factors,
        )

    count = len(tensors)
    batch, anchors = sharding.Split((0,) * count, 0), sharding.Split((None, 1, 1, 1)[:count], 1)
    groups = sharding.Split((2, None, 5, None)[:count], 2, sharding.size(tensors["weights"], 5))
    return sharding.run(_OP, local, [batch, groups, anchors], tensors)


def _as_attention(call: Call, tangents: ByName) -> tuple[ms_deform_attn.Call, ByName]:
    """As in the reference: a head for each group, and a level for each scale of each camera."""
    given = (tangents.get(name) for name in ("features", "locations", "weights"))
    pairs = zip(("value", "locations", "weights"), by_group(call.weights.shape, *given))
    inputs = by_group(
        call.weights.shape, call.features, in_view_or_nan(call.locations), call.weights
    )
    starts = None if call.start_index is None else call.start_index.flatten()
    attention = ms_deform_attn.Call(
        *inputs, call.spatial_shapes, starts, call.shape_list, call.start_list
    )
    return attention, {name: tangent for name, tangent in pairs if tangent is not None}


def _tangent(call: Call, tangents: ByName) -> Tensor:
    return attention_derivatives.tangent(*_as_attention(call, tangents))


def _hessian(call: Call, grad_output: Tensor, tangents: ByName, wanted: Collection[str]) -> ByName:
    attention, tangents = _as_attention(call, tangents)
    names = ["value" if name == "features" else name for name in wanted]
    found = dict(attention_derivatives.hessian(attention, grad_output, tangents, names))
    if "value" in found:
        found["features"] = found.pop("value").reshape(call.features.shape)
    if "weights" in found:
        found["weights"] = found["weights"].transpose(2, 4).reshape(call.weights.shape)
    if "locations" in found:
        terms = found["locations"].transpose(2, 4).reshape(*call.weights.shape, 2)
        found["locations"] = terms.sum((4, 5)).to(call.locations.dtype)
    return found


def _multiply_adds(shapes: Any) -> int:
    return 4 * math.prod(shapes.weights[:5]) * shapes.features[2]


passes = register_passes(
    Operator(
        _OP,
        Call,
        lambda call: sampling.fake_output(_OP, call, (3, 5), _GEOMETRY),
        bare_name=f"_{_OP}_forward",
        geometry=_GEOMETRY,
        shared_table=lambda call: "features",
        multiply_adds=_multiply_adds,
    ),
    {name: f"wants_{name}" for name in ("features", "locations", "weights")},
    _tangent,
    _hessian,
    sampling.backward_multiply_adds(_multiply_adds),
)

"""Our own domain, which docs/reference/onnx.md defines and bindings/onnxruntime runs."""

from __future__ import annotations

from warpgather.onnx._calls import Aggregation, Attention
from warpgather.onnx._graph import Value, custom_node

_DOMAIN = "warpgather"


def ms_deform_attn(call: Attention) -> Value:
    attributes = {
        "mode": "discrete" if call.discrete else "bilinear",
        "softmax": int(call.softmax),
        "points_per_level": None if call.points_per_level is None else call.counts,
    }
    inputs = [*_inputs(call, len(call.counts)), call.reference_points]
    return custom_node(_DOMAIN, "MSDeformAttn", inputs, attributes, call.output_shape())


def geometric_kernel_attn(call: Attention) -> Value:
    inputs = _inputs(call, len(call.counts))
    return custom_node(_DOMAIN, "GeometricKernelAttn", inputs, {}, call.output_shape())


def deformable_aggregation(call: Aggregation) -> Value:
    inputs = _inputs(call, call.cameras, call.scales)
    return custom_node(_DOMAIN, "DeformableAggregation", inputs, {}, call.output_shape())


def _inputs(call: Attention | Aggregation, *levels: int) -> list[Value | None]:
    shapes, starts = call.shapes_tensor(*levels), call.starts_tensor(*levels)
    return [call.table, shapes, call.locations, call.weights, starts]

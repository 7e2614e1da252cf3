"""The sampling of DCNv3 and DCNv4."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Collection, NamedTuple, Sequence

from torch import Tensor

from warpgather import _backend, reference
from warpgather._backend.operator import ByName, Operator
from warpgather._ops import (
    attention_derivatives,
    checks,
    dcn_window,
    ms_deform_attn,
    sampling,
    sharding,
)
from warpgather._ops.checks import IntOrPair
from warpgather._ops.dcn_window import OP, Window
from warpgather._ops.gradients import register_passes

_IN_ATTENTION = {"input": "value", "offsets": "locations", "weights": "weights"}


class Call(NamedTuple):
    input: Tensor
    offsets: Tensor
    weights: Tensor
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    offset_scale: float
    softmax: bool
    remove_center: bool


@checks.public
def dcn(
    input: Tensor,
    offsets: Tensor,
    weights: Tensor,
    kernel_size: IntOrPair = 3,
    *,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """Samples an image around a convolution's grid, and returns a weighted sum for each group.

    This is the core of DCNv3 and DCNv4. The three tensors are each float32, float16 or bfloat16, or
    all float64, with any strides, and each may require a gradient. Sums are never kept in 16 bits.

    Args:
        input: `[B, H, W, G * C]`: G groups of C channels. It is zero beyond its edges.
        offsets: `[B, Ho, Wo, G * K * 2]` or `[B, Ho, Wo, G, K, 2]`: `(x, y)` in pixels, from each
            of the kernel's K points, which go column by column. Ho and Wo are as for `conv2d`.
        weights: `[B, Ho, Wo, G * K]` or `[B, Ho, Wo, G, K]`.
        kernel_size: an int, or `(height, width)`, as are the next three.
        stride: the step between the windows of adjacent outputs.
        padding: how far before the image the first window starts.
        dilation: the step between the kernel's points.
        offset_scale: multiplies both the offsets and the points' distances from the center.
        softmax: the weights are logits, normalised over the K points of a group.
        remove_center: the kernel's center is no point, so K is one less.

    Returns:
        `[B, Ho, Wo, G * C]`, contiguous, in the input's dtype.
    """
    options = (kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center)
    is_plain = type(input) is Tensor and type(offsets) is Tensor and type(weights) is Tensor
    if not is_plain and checks.has_proxy(input, offsets, weights):
        return checks.as_node(dcn, input, offsets, weights, **dict(zip(Window._fields, options)))
    window = dcn_window.window_of(*options)
    if not is_plain:
        tensors = {"input": input, "offsets": offsets, "weights": weights}
        checks.reject_non_tensors(OP, **tensors)
        if sharding.has_dtensor(input, offsets, weights):
            groups = dcn_window.checked_groups(input.shape, offsets.shape, weights.shape, window)
            splits = [sharding.Split((0, 0, 0), 0), sharding.Split((3, 3, 3), 3, groups)]
            return sharding.run(OP, partial(dcn, **window._asdict()), splits, tensors)
    if not checks.can_read_sizes():
        input = checks.pinned(input, *options[:4])
    if not _backend.has_kernels(input):
        checks.warn_once_of_reference(OP, input.device)
        return reference.dcn(input, offsets, weights, **window._asdict())
    return passes.forward(input, offsets, weights, *window)


def _as_attention(call: Call, tangents: ByName) -> tuple[ms_deform_attn.Call, ByName]:
    """On one level, with the offsets in place of locations."""
    batch, height, width, channels = call.input.shape
    groups = dcn_window.group_count(call.weights.shape, call)
    queries = call.weights.shape[1] * call.weights.shape[2]
    samples = (batch, queries, groups, 1, dcn_window.point_count(call))
    shapes = {
        "input": (batch, height * width, groups, channels // groups),
        "offsets": (*samples, 2),
        "weights": samples,
    }
    value, locations, weights = (getattr(call, name).reshape(shapes[name]) for name in shapes)
    geometry = (None, None, [height, width], None)
    return (
        ms_deform_attn.Call(value, locations, weights, *geometry, softmax=call.softmax),
        {_IN_ATTENTION[name]: one.reshape(shapes[name]) for name, one in tangents.items()},
    )


def _tangent(call: Call, tangents: ByName) -> Tensor:
    attention, given = _as_attention(call, tangents)
    found = attention_derivatives.tangent(attention, given, dcn_window.grid_of(call.weights, call))
    return found.reshape(*call.weights.shape[:3], call.input.shape[3])


def _hessian(call: Call, grad_output: Tensor, tangents: ByName, wanted: Collection[str]) -> ByName:
    attention, given = _as_attention(call, tangents)
    found = attention_derivatives.hessian(
        attention,
        grad_output.reshape(*attention.weights.shape[:2], call.input.shape[3]),
        given,
        [_IN_ATTENTION[name] for name in wanted],
        dcn_window.grid_of(call.weights, call),
    )
    return {name: found[_IN_ATTENTION[name]].reshape(getattr(call, name).shape) for name in wanted}


def _fake(call: Call) -> Tensor:
    dcn_window.checked_groups(call.input.shape, call.offsets.shape, call.weights.shape, call)
    checks.check_devices(OP, input=call.input, offsets=call.offsets, weights=call.weights)
    return call.input.new_empty(*call.weights.shape[:3], call.input.shape[3])


def _multiply_adds(shapes: Any) -> int:
    return 4 * math.prod(shapes.weights[:3]) * dcn_window.point_count(shapes) * shapes.input[3]


passes = register_passes(
    Operator(OP, Call, _fake, bare_name=f"_{OP}_forward", multiply_adds=_multiply_adds),
    {name: f"wants_{name}" for name in _IN_ATTENTION},
    _tangent,
    _hessian,
    sampling.backward_multiply_adds(_multiply_adds),
)

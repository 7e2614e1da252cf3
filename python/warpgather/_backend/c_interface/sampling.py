"""The operators that sample maps."""

from __future__ import annotations

from functools import partial
from struct import Struct
from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather._backend.c_interface.call import ABSENT, REST, TENSOR, Call, on_its_device
from warpgather._backend.libraries import core

# The struct's size, a table, its shapes and starts, locations and weights.
_INPUTS = "N" + 5 * TENSOR
_DEFORMABLE = Struct(f"{_INPUTS}PiiP{TENSOR}3P{TENSOR}P")
_GEOMETRIC = Struct(f"{_INPUTS}P{TENSOR}2P")
_AGGREGATION = Struct(f"{_INPUTS}P{TENSOR}3Pq")
# Of deformable attention's four options, and then of its gradients' flags.
_DEFAULTS: tuple[Any, ...] = (None, False, False, None, True, True, True, False, False)
_LACKS_SHAPES = "spatial_shapes must be a tensor or a list, but got None"


def _attention_inputs(
    call: Call,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    starts: Tensor | None,
    shape_list: Sequence[int] | None,
    start_list: Sequence[int] | None,
    are_packed: bool = False,
) -> tuple[bytes, ...]:
    if shapes is None and shape_list is None:
        call.fail(_LACKS_SHAPES)
    samples = call.view if are_packed else call.dense
    return (
        call.view("value", value),
        call.view("spatial_shapes", shapes)
        if shape_list is None
        else call.listed("spatial_shapes", shapes, shape_list, (REST, 2)),
        call.view("level_start_index", starts)
        if start_list is None
        else call.listed("level_start_index", starts, start_list, (REST,)),
        samples("locations", locations),
        samples("weights", weights),
    )


def _attention_output(call: Call, value: Tensor, locations: Tensor) -> Tensor:
    batch, _, heads, channels = value.shape
    return call.empty((batch, locations.shape[1], heads * channels), value.dtype)


def _deformable_inputs(
    call: Call, inputs: tuple[Any, ...], are_packed: bool = False
) -> tuple[tuple[Any, ...], bytes]:
    """The fields before the output, and the reference points."""
    views = _attention_inputs(call, *inputs[:7], are_packed)  # type: ignore[call-arg]
    if len(inputs) == 7:
        return (_DEFORMABLE.size, *views, 0, 0, 0), ABSENT
    counts, discrete, softmax, points = inputs[7:] + _DEFAULTS[len(inputs) - 7 : 4]
    address = 0
    if counts is not None:
        # The C interface trusts that there is a count for each level.
        shapes, shape_list = inputs[3], inputs[5]
        levels = len(shape_list) // 2 if shapes is None else (*shapes.shape, 0)[0]
        if len(counts) != levels:
            call.fail(
                f"points_per_level must have a count for each of the {levels} levels, "
                f"but has {len(counts)}"
            )
        address = call.integers("points_per_level", counts)
    before = (_DEFORMABLE.size, *views, address, discrete, softmax)
    return before, call.dense("reference_points", points)


def ms_deform_attn(*inputs: Any, are_packed: bool = False) -> Tensor:
    call = Call("ms_deform_attn", "value", inputs[0])
    before, points = _deformable_inputs(call, inputs, are_packed)
    after = (ABSENT, 0, 0, 0, points, 0)
    call.plan(core.warpgather_ms_deform_attn_forward, _DEFORMABLE.pack(*before, 0, *after))
    output = _attention_output(call, inputs[0], inputs[1])
    call.run(_DEFORMABLE.pack(*before, output.data_ptr(), *after))
    return output


def ms_deform_attn_gradients(grad_output: Tensor, *given: Any) -> tuple[Tensor, ...]:
    complete = given + _DEFAULTS[len(given) - 7 :]
    inputs, wanted, repeatable = complete[:11], complete[11:15], complete[15]
    call = Call("ms_deform_attn", "value", inputs[0], repeatable)
    before, points = _deformable_inputs(call, inputs)
    before += (0, call.dense("grad_output", grad_output))
    return call.gradients(
        core.warpgather_ms_deform_attn_backward,
        lambda *found: _DEFORMABLE.pack(*before, *found[:3], points, found[3]),
        (*inputs[:3], inputs[0] if inputs[10] is None else inputs[10]),
        wanted,
    )


packed_attention = on_its_device(partial(ms_deform_attn, are_packed=True))
"""For offsets and logits that are views of one projection, as c_api.h describes."""


@on_its_device
def packed_attention_gradients(
    grad_output: Tensor, wanted: Sequence[bool], *inputs: Any
) -> list[Tensor | None]:
    """Those of the value, of that projection and of the reference points."""
    value, _, logits, *_, points = inputs
    call = Call("ms_deform_attn", "value", value, torch.are_deterministic_algorithms_enabled())
    before, point_view = _deformable_inputs(call, inputs, are_packed=True)
    before += (0, call.dense("grad_output", grad_output))
    width = logits.shape[2] * logits.shape[3] * logits.shape[4]

    def arguments(of_value: int, packed: int, of_points: int) -> bytes:
        of_logits = packed and packed + 2 * width * logits.element_size()
        return _DEFORMABLE.pack(*before, of_value, packed, of_logits, point_view, of_points)

    flags = wanted[0], wanted[1], wanted[3]
    like_packed = logits.as_strided((*logits.shape[:2], 3 * width), (0, 0, 0))
    function = core.warpgather_ms_deform_attn_backward
    found = call.gradients(function, arguments, (value, like_packed, points), flags)
    return [one if flag else None for one, flag in zip(found, flags)]


def geometric_kernel_attn(*inputs: Any) -> Tensor:
    call = Call("geometric_kernel_attn", "value", inputs[0])
    arguments = partial(_GEOMETRIC.pack, _GEOMETRIC.size, *_attention_inputs(call, *inputs))
    call.plan(core.warpgather_geometric_kernel_attn_forward, arguments(0, ABSENT, 0, 0))
    output = _attention_output(call, inputs[0], inputs[1])
    call.run(arguments(output.data_ptr(), ABSENT, 0, 0))
    return output


def geometric_kernel_attn_gradients(grad_output: Tensor, *given: Any) -> tuple[Tensor, ...]:
    inputs, wanted, repeatable = given[:7], given[7:9], given[9]
    call = Call("geometric_kernel_attn", "value", inputs[0], repeatable)
    before = (*_attention_inputs(call, *inputs), 0, call.dense("grad_output", grad_output))
    return call.gradients(
        core.warpgather_geometric_kernel_attn_backward,
        partial(_GEOMETRIC.pack, _GEOMETRIC.size, *before),
        (inputs[0], inputs[2]),
        wanted,
    )


def _aggregation_inputs(
    call: Call,
    features: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    starts: Tensor | None,
    shape_list: Sequence[int] | None,
    start_list: Sequence[int] | None,
) -> tuple[bytes, ...]:
    if shapes is None and shape_list is None:
        call.fail(_LACKS_SHAPES)
    # Flat lists take their number of cameras from the locations, whose rank the core checks.
    cameras = locations.shape[3] if locations.dim() == 5 else 1
    return (
        call.dense("features", features),
        call.dense("spatial_shapes", shapes)
        if shape_list is None
        else call.listed("spatial_shapes", shapes, shape_list, (cameras, REST, 2)),
        call.dense("start_index", starts)
        if start_list is None
        else call.listed("start_index", starts, start_list, (cameras, REST)),
        call.dense("locations", locations),
        (call.view if _has_points_last(weights) else call.dense)("weights", weights),
    )


def _has_points_last(weights: Tensor) -> bool:
    """Whether they are dense in Sparse4D's order."""
    if weights.dim() != 6 or weights.is_contiguous():
        return False
    return weights.permute(0, 1, 3, 4, 2, 5).is_contiguous()


def deformable_aggregation(*inputs: Any) -> Tensor:
    features, locations = inputs[:2]
    call = Call("deformable_aggregation", "features", features)
    arguments = partial(_AGGREGATION.pack, _AGGREGATION.size, *_aggregation_inputs(call, *inputs))
    call.plan(core.warpgather_deformable_aggregation_forward, arguments(0, ABSENT, 0, 0, 0, 0))
    batch, _, channels = features.shape
    output = call.empty((batch, locations.shape[1], channels), features.dtype)
    call.run(arguments(output.data_ptr(), ABSENT, 0, 0, 0, 0))
    return output


def deformable_aggregation_gradients(grad_output: Tensor, *given: Any) -> tuple[Tensor, ...]:
    inputs, wanted, repeatable = given[:7], given[7:10], given[10]
    call = Call("deformable_aggregation", "features", inputs[0], repeatable)
    before = (*_aggregation_inputs(call, *inputs), 0, call.dense("grad_output", grad_output))
    return call.gradients(
        core.warpgather_deformable_aggregation_backward,
        lambda *found: _AGGREGATION.pack(_AGGREGATION.size, *before, *found, 0),
        inputs[:3],
        wanted,
    )


@on_its_device
def write_feature_gradient(grad_output: Tensor, adds: bool, *inputs: Any) -> None:
    """Into the contiguous tensor that stands for the features, which this pass does not read."""
    call = Call("deformable_aggregation", "features", inputs[0])
    before = (*_aggregation_inputs(call, *inputs), 0, call.dense("grad_output", grad_output))
    arguments = _AGGREGATION.pack(_AGGREGATION.size, *before, inputs[0].data_ptr(), 0, 0, adds)
    call.plan(core.warpgather_deformable_aggregation_backward, arguments)
    call.run(arguments)

"""Deformable DETR's extension, which DINO, Mask2Former and many others copy."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from warpgather._ops.ms_deform_attn import Call, ms_deform_attn, passes
from warpgather._patching import extensions, probe
from warpgather._patching.rules import Provide

_NAMES = ("value", "locations", "weights")


def attend(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: Any = None,
) -> Tensor:
    samples = _as_read(value, value_spatial_shapes, sampling_locations, attention_weights)
    return ms_deform_attn(
        value, value_spatial_shapes, *samples, level_start_index=value_level_start_index
    )


def gradients(
    value: Tensor,
    shapes: Tensor,
    starts: Any,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
) -> list[Tensor]:
    def kernels() -> list[Tensor]:
        call = Call(value, *_as_read(value, shapes, locations, weights), shapes, starts, None, None)
        found = passes.gradients(call, grad_output, _NAMES)
        return [extensions.padded(found[name], like) for name, like in zip(_NAMES, inputs)]

    inputs = (value, locations, weights)
    return extensions.gradients(
        lambda value, *samples: attend(value, shapes, starts, *samples),
        kernels,
        inputs,
        grad_output,
    )


def _as_read(value: Any, shapes: Any, locations: Any, weights: Any) -> tuple[Tensor, Tensor]:
    """The extension takes the number of levels from the shapes, and reads flat buffers. UniAD's map
    head has samples for four levels and one map, and was trained on what that gives."""
    if not (torch.is_tensor(value) and torch.is_tensor(locations) and torch.is_tensor(weights)):
        return locations, weights
    if torch.float64 in (value.dtype, locations.dtype, weights.dtype):
        # mmcv's autograd function takes any mix of dtypes.
        real = torch.promote_types(value.dtype, torch.float32)
        locations, weights = locations.to(real), weights.to(real)
    if locations.dim() != 6:
        return locations, weights
    levels = shapes.shape[0] if torch.is_tensor(shapes) else len(shapes)
    if levels < locations.shape[3] or weights.dim() == 4:
        batch, queries, heads, _, points, _ = locations.shape
        count, shape = (
            batch * queries * heads * levels * points,
            (batch, queries, heads, levels, points),
        )
        return locations.flatten()[: 2 * count].view(*shape, 2), weights.flatten()[:count].view(
            shape
        )
    return locations, weights


def _starts_may_be_absent(function: Callable[..., Any]) -> Callable[..., Any]:
    """The first version of the extension, which TrackFormer and TransTrack have, takes none."""
    count = function.__code__.co_argcount

    @functools.wraps(function)
    def either(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) >= 4 and len(arguments) + len(keywords) == count - 1:
            arguments = (*arguments[:2], None, *arguments[2:])
        return function(*arguments, **keywords)

    return either


@_starts_may_be_absent
def _forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor | None,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, spatial_shapes, level_start_index, sampling_loc, attn_weight)


@_starts_may_be_absent
def _backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor | None,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    return gradients(
        value, spatial_shapes, level_start_index, sampling_loc, attn_weight, grad_output
    )


def trial(count: int) -> list[Any]:
    geometry = [torch.tensor([(3, 5), (4, 2)]), torch.tensor([0, 15])][: count - 4]
    samples = (2, 5, 3, 2, 4)
    locations = 0.5 + 0.7 * probe.numbers(*samples, 2)
    return [probe.numbers(2, 23, 3, 8), *geometry, locations, probe.numbers(*samples), 64]


KERNELS = [
    extensions.Kernel(
        "ms_deform_attn_forward", "ms_deform_attn_backward", _forward, _backward, trial
    )
]
EXTENSION = KERNELS[0].exports()
RULES = [Provide("MultiScaleDeformableAttention", EXTENSION)]

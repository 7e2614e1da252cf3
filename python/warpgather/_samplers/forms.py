"""A function for each layout that sampling functions take, under the names of their parameters.

Each returns None for a call that it cannot answer as the original would. Pickled models refer to
them, and to `answer`, by module and name.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch
from warpgather._geometry import miscounts
from warpgather._ms_deform_attn import ms_deform_attn
from warpgather._samplers.levels import joined

Form = Callable[..., Tensor | None]
_MODES = {"default": "bilinear", "discrete": "discrete"}


def answer(form: Form, original: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    result = form(*arguments, **keywords)
    if result is not None:
        return result
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"warpgather has no kernel for a call of {original.__qualname__}, because of its "
            "device, its shapes or an option. Such calls run the original function",
            stacklevel=1,  # Always this line, so that each message is shown once.
        )
    return original(*arguments, **keywords)


def by_level(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """Deformable DETR's own layout. Like the originals, it takes weights in any shape that fits."""
    if more or options or sampling_locations.dim() != 6:
        return None
    if attention_weights.dim() == 4:
        attention_weights = attention_weights.unflatten(3, sampling_locations.shape[3:5])
    return _attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def merged_levels(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """Levels and points share one axis."""
    if more or options or sampling_locations.dim() != 5:
        return None
    locations = sampling_locations.unflatten(3, (len(value_spatial_shapes), -1))
    return by_level(value, value_spatial_shapes, locations, attention_weights)


def channels_first(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Any = None,
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """The value is `[B, M, D, S]`."""
    if more or options or value.dim() != 4:
        return None
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return by_level(value.permute(0, 3, 1, 2), shapes, sampling_locations, attention_weights)


def counted_points(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """Each level has its own number of points."""
    if more or options or sampling_locations.dim() != 5 or method not in _MODES:
        return None
    variant = {"points_per_level": num_points_list, "mode": _MODES[method]}
    return _attend(value, value_spatial_shapes, sampling_locations, attention_weights, **variant)


def split_levels(
    value: Sequence[Tensor],
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """Likewise, and the value is a `[B, M, D, H * W]` tensor for each level."""
    if more or options or isinstance(value, Tensor) or not _dispatch.has_kernels(value[0]):
        return None
    samples = (sampling_locations, attention_weights, num_points_list, method)
    return counted_points(joined(value), value_spatial_shapes, *samples)


def transformers_layer(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Any,
    value_spatial_shapes_list: Any,
    level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
    *more: Any,
    **options: Any,
) -> Tensor | None:
    """The `forward` of `MultiScaleDeformableAttention`, which ignores the starts."""
    if more or options:
        return None
    return by_level(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _attend(
    value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, **variant: Any
) -> Tensor | None:
    if not _dispatch.has_kernels(value) or miscounts(shapes, value.shape[1]):
        return None
    if torch.float64 in (value.dtype, weights.dtype):
        # Some layers keep their softmax in float32, and leave it to the product to widen it.
        value, locations, weights = value.double(), locations.double(), weights.double()
    return ms_deform_attn(value, shapes, locations, weights, **variant)

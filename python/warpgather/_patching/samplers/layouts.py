"""The layouts and formulas that samplers have, each as a call of `ms_deform_attn`."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops.geometry import miscounts
from warpgather._ops.ms_deform_attn import ms_deform_attn
from warpgather._patching.samplers.levels import joined

# The value is [B, S, M, D], or [B, M, D, S], or a [B, M, D, H * W] for each level.
PIXELS_FIRST, CHANNELS_FIRST, BY_LEVEL = "pixels first", "channels first", "by level"
# RT-DETRv2 and D-FINE clamp a discrete x to the height, and checkpoints were trained on that.
BILINEAR, DISCRETE, DISCRETE_TO_HEIGHT = "bilinear", "discrete", "discrete to the height"


class Inputs(NamedTuple):
    value: Any
    shapes: Any
    locations: Tensor
    weights: Tensor
    starts: Any
    counts: Any


class Layout(NamedTuple):
    value: str
    formula: str
    uses_starts: bool
    # What the original does to the dtype of its result, beyond PyTorch's rules.
    keeps_value_dtype: bool = False
    widens: bool = False
    # Of value, locations and weights, for which it gives something else.
    other_dtypes: Sequence[tuple[torch.dtype, ...]] = ()

    def serves(self, *dtypes: torch.dtype) -> bool:
        # The original finds a discrete sample's pixel in 16 bits, and so picks other ones.
        is_narrow = dtypes[1] in (torch.float16, torch.bfloat16)
        return dtypes not in self.other_dtypes and not (is_narrow and self.formula != BILINEAR)


def attend(layout: Layout, inputs: Inputs) -> Tensor | None:
    """None if the shapes do not fit each other. The original then broadcasts, or raises."""
    value, shapes, locations, weights, starts, counts = inputs
    if layout.value == BY_LEVEL:
        if not _are_levels(value, shapes):
            return None
        value = joined(value)
    elif layout.value == CHANNELS_FIRST and value.dim() == 4:
        value = value.permute(0, 3, 1, 2)
    starts = starts if layout.uses_starts else None
    axes = _sample_axes(locations, len(shapes), counts)
    if value.dim() != 4 or axes is None or (starts is None and miscounts(shapes, value.shape[1])):
        return None
    rows = (value.shape[0], locations.shape[1], value.shape[2])
    expected = (*rows, *locations.shape[3:-1])
    if locations.shape != (*expected, 2) or (
        weights.shape != expected
        and (len(axes) != 2 or weights.shape != (*rows, axes[0] * axes[1]))
    ):
        return None
    if locations.dim() != len(axes) + 4:
        locations = _torch.unflatten(locations, 3, axes)
    if weights.dim() != len(axes) + 3:
        weights = _torch.unflatten(weights, 3, axes)

    dtype = _result_dtype(layout, value, locations, weights)
    if torch.float64 in (value.dtype, locations.dtype, weights.dtype):
        value, locations, weights = value.double(), locations.double(), weights.double()
    elif value.dtype != dtype:
        # The kernel rounds its sums to the value's dtype, which the original does not.
        value = value.to(dtype)
    if layout.formula == DISCRETE_TO_HEIGHT:
        locations = _clamped_to_height(locations, shapes, counts)
    output = ms_deform_attn(
        value,
        shapes,
        locations,
        weights,
        level_start_index=starts,
        points_per_level=counts,
        mode="bilinear" if layout.formula == BILINEAR else "discrete",
    )
    return output if output.dtype == dtype else output.to(dtype)


def _are_levels(maps: Sequence[Tensor], shapes: Any) -> bool:
    if len(maps) != len(shapes) or any(one.shape[:-1] != maps[0].shape[:3] for one in maps):
        return False
    return isinstance(shapes, Tensor) or not any(
        miscounts([shape], one.shape[3]) for shape, one in zip(shapes, maps)
    )


def _sample_axes(locations: Tensor, levels: int, counts: Any) -> tuple[int, ...] | None:
    """Those that the kernel takes."""
    samples = locations.shape[3]
    if counts is not None:
        is_list = isinstance(counts, (list, tuple)) and not any(map(torch.is_tensor, counts))
        return (samples,) if is_list and (len(counts), sum(counts)) == (levels, samples) else None
    if locations.dim() == 6:
        return (levels, locations.shape[4]) if samples == levels else None
    return (levels, samples // levels) if levels > 0 and samples % levels == 0 else None


def _result_dtype(layout: Layout, value: Tensor, locations: Tensor, weights: Tensor) -> torch.dtype:
    if layout.keeps_value_dtype:
        return value.dtype
    dtype = torch.promote_types(value.dtype, weights.dtype)
    if layout.formula == BILINEAR:
        dtype = torch.promote_types(dtype, locations.dtype)
    # Autocast widens a sum on a GPU, and grid_sample on the CPU.
    is_autocast = _torch.is_autocast_enabled(value.device.type)
    if layout.widens or (is_autocast and (value.is_cuda or layout.formula == BILINEAR)):
        dtype = torch.promote_types(dtype, torch.float32)
    return dtype


def _clamped_to_height(locations: Tensor, shapes: Any, counts: Any) -> Tensor:
    """`(height - 1) / width` is the middle of the locations that pick the column `height - 1`."""
    real = torch.promote_types(locations.dtype, torch.float32)
    x, y = locations.detach().to(real).unbind(-1)
    parts = x.split(counts or 1, 3)
    limited = [part.clamp(max=(height - 1) / width) for part, (height, width) in zip(parts, shapes)]
    return torch.stack([torch.cat(limited, 3), y], -1)

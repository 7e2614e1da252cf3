"""The sampling of DCNv3 and DCNv4."""

from __future__ import annotations

import torch
from torch import Tensor

from warpgather._ops import dcn_window
from warpgather._ops.checks import IntOrPair
from warpgather.reference._sampling import corners_at, levels_of_samples, weighted_sum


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
    """What `warpgather.dcn` computes, with the same arguments."""
    window = dcn_window.window_of(
        kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
    )
    groups = dcn_window.checked_groups(input.shape, offsets.shape, weights.shape, window)
    batch, height, width, channels = input.shape
    samples = (batch, weights.shape[1] * weights.shape[2], groups, dcn_window.point_count(window))
    real = torch.promote_types(input.dtype, torch.float32)

    grid = dcn_window.grid_of(weights, window)
    pixels = grid.centers + (grid.points + offsets.reshape(*samples, 2).to(real)) * grid.scale
    factors = weights.reshape(samples).to(real)
    value = input.reshape(batch, height * width, groups, channels // groups)
    level = levels_of_samples(value, [height, width], None, [1])
    factors = factors.softmax(-1) if softmax else factors
    corners = corners_at(pixels[..., 0], pixels[..., 1], factors, level)
    output = weighted_sum(value, corners, level.fits)
    return output.reshape(*weights.shape[:3], channels)

"""The operators in plain PyTorch: their specification, and the oracle of the tests. Slow."""

import torch
from torch import Tensor

from warpgather._geometry import Shapes, Starts

__all__ = ["ms_deform_attn"]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    *,
    level_start_index: Starts | None = None,
) -> Tensor:
    """What `warpgather.ms_deform_attn` computes, with the same arguments.

    It never reads the geometry on the host: levels that do not fit `value` make the output NaN.
    """
    batch, pixels, heads, channels = value.shape
    queries, points = locations.shape[1], locations.shape[4]
    real = torch.promote_types(value.dtype, torch.float32)
    shapes = torch.as_tensor(spatial_shapes, dtype=torch.int64, device=value.device).view(-1, 2)
    height, width = shapes[:, :1], shapes[:, 1:]
    if level_start_index is None:
        start = (height * width).cumsum(0) - height * width
    else:
        start = torch.as_tensor(level_start_index, dtype=torch.int64, device=value.device)[:, None]

    samples = (batch, queries, heads, len(shapes), points)
    if (locations.shape, weights.shape, start.shape) != ((*samples, 2), samples, height.shape):
        raise RuntimeError(
            f"ms_deform_attn: locations, weights and level_start_index must have shapes "
            f"{[*samples, 2]}, {[*samples]} and {[len(shapes)]}, but got "
            f"{[*locations.shape]}, {[*weights.shape]} and {[*start.shape[:-1]]}"
        )
    fits = ((height > 0) & (width > 0) & (start >= 0) & (start + height * width <= pixels)).all()

    x = locations[..., 0].to(real) * width - 0.5
    y = locations[..., 1].to(real) * height - 0.5
    counts = fits & (x > -1) & (x < width) & (y > -1) & (y < height)
    x, y, weight = (torch.where(counts, tensor, 0) for tensor in (x, y, weights.to(real)))
    left, top = x.detach().floor(), y.detach().floor()

    # Corners off the map read an extra row of zeros, so that no other pixel can leak in.
    table = torch.nn.functional.pad(value.to(real).transpose(1, 2), (0, 0, 0, 1))
    output = table.new_zeros(batch, queries, heads, channels)
    for line, share_y in ((top.long(), 1 - (y - top)), (top.long() + 1, y - top)):
        for column, share_x in ((left.long(), 1 - (x - left)), (left.long() + 1, x - left)):
            inside = counts & (column >= 0) & (column < width) & (line >= 0) & (line < height)
            row = torch.where(inside, start + line * width + column, pixels)
            index = row.transpose(1, 2).flatten(2)[..., None].expand(-1, -1, -1, channels)
            corner = table.gather(2, index).unflatten(2, (queries, len(shapes), points))
            factor = torch.where(inside, weight * share_y * share_x, 0)
            output = output + (factor[..., None] * corner.transpose(1, 2)).sum((3, 4))
    return torch.where(fits, output, torch.nan).flatten(2).to(value.dtype)

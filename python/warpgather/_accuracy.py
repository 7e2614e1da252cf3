"""How results are judged, by `warpgather check`, the tests and the benchmarks alike."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor

from warpgather._ops.geometry import CameraShapes

# For `relative_error`, by the dtype of the result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def relative_error(got: Tensor, want: Tensor) -> float:
    """`norm(got - want) / norm(want)`, and infinity where that is not a number."""
    difference = (got.to(want.device).double() - want).norm()
    if difference == 0:
        return 0.0
    return float((difference / want.norm()).nan_to_num(nan=math.inf, posinf=math.inf))


def output_and_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output))]


def away_from_borders(locations: Tensor, shapes: Sequence[Sequence[int]] | Tensor) -> Tensor:
    """Marks the samples whose cell, and so whose location gradient, does not depend on rounding.

    `locations` is `[..., L, P, 2]`, and the mask `[..., L, P, 1]`.
    """
    sides = torch.as_tensor(shapes, device=locations.device).view(-1, 1, 2).flip(-1)
    pixels = locations.double() * sides - 0.5
    margin = 2 * torch.finfo(torch.promote_types(locations.dtype, torch.float32)).eps * (sides + 1)
    return ~((pixels - pixels.round()).abs() <= margin).any(-1, keepdim=True)


def away_from_camera_borders(locations: Tensor, shapes: CameraShapes) -> Tensor:
    """Likewise for `[..., N, 2]` on all scales of N cameras. The mask is `[..., N, 1]`."""
    scales = torch.as_tensor(shapes).unbind(1)
    masks = [away_from_borders(locations[..., None, :], scale)[..., 0, :] for scale in scales]
    return torch.stack(masks).all(0)

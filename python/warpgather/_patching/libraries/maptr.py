"""MapTR's extension for geometric kernel attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from warpgather._ops.geometric_kernel_attn import Call, geometric_kernel_attn, passes
from warpgather._patching import extensions
from warpgather._patching.libraries import deformable_detr
from warpgather._patching.rules import Provide


def _forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    return geometric_kernel_attn(
        value, spatial_shapes, sampling_loc, attn_weight, level_start_index=level_start_index
    )


def _backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    geometry = (spatial_shapes, level_start_index)
    call = Call(value, sampling_loc, attn_weight, *geometry, None, None)
    return extensions.gradients(
        lambda value, weights: _forward(value, *geometry, sampling_loc, weights, im2col_step),
        lambda: passes.gradients(call, grad_output, ("value", "weights")).values(),
        (value, attn_weight),
        grad_output,
    )


def _trial(count: int) -> list[Any]:
    arguments = deformable_detr.trial(6)
    arguments[3] = (5 * arguments[3]).long()
    return arguments


_NAMES = ("geometric_kernel_attn_cuda_forward", "geometric_kernel_attn_cuda_backward")
KERNELS = [extensions.Kernel(*_NAMES, _forward, _backward, _trial)]
RULES = [Provide("GeometricKernelAttention", KERNELS[0].exports())]

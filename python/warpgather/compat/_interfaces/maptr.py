"""MapTR's extension for geometric kernel attention."""

import torch
from torch import Tensor

from warpgather._geometric_kernel_attn import geometric_kernel_attn
from warpgather.compat._extension import gradients
from warpgather.compat._rules import Provide


def geometric_kernel_attn_cuda_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    with torch.no_grad():
        return geometric_kernel_attn(
            value, spatial_shapes, sampling_loc, attn_weight, level_start_index=level_start_index
        )


def geometric_kernel_attn_cuda_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    inputs = (value, spatial_shapes, level_start_index, sampling_loc, attn_weight)
    return gradients("geometric_kernel_attn", *inputs, grad_output)


RULES = [
    Provide(
        "GeometricKernelAttention",
        {
            "geometric_kernel_attn_cuda_forward": geometric_kernel_attn_cuda_forward,
            "geometric_kernel_attn_cuda_backward": geometric_kernel_attn_cuda_backward,
        },
    )
]

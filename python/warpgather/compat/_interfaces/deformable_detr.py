"""Deformable DETR's extension and sampling function, which DINO, Mask2Former and others copy."""

import torch
from torch import Tensor

from warpgather._samplers.wrappers import attend
from warpgather.compat._extension import gradients
from warpgather.compat._rules import Provide, Samplers


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    with torch.no_grad():
        return attend(value, spatial_shapes, level_start_index, sampling_loc, attn_weight)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    inputs = (value, spatial_shapes, level_start_index, sampling_loc, attn_weight)
    return gradients("ms_deform_attn", *inputs, grad_output)


EXTENSION = {
    "ms_deform_attn_forward": ms_deform_attn_forward,
    "ms_deform_attn_backward": ms_deform_attn_backward,
}
RULES = [
    Provide("MultiScaleDeformableAttention", EXTENSION),
    # LW-DETR and rfdetr have this name too, with the channels first.
    Samplers("*.functions.ms_deform_attn_func", ["ms_deform_attn_core_pytorch"]),
]

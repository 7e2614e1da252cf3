"""mmcv's extension."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from warpgather._patching.extensions import Kernel, check_buffers
from warpgather._patching.libraries import mmcv_focal_loss
from warpgather._patching.libraries.deformable_detr import attend, gradients, trial
from warpgather._patching.rules import Provide


def _backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    """Adds to `grad_value`, and overwrites the other two."""
    geometry = (value_spatial_shapes, value_level_start_index)
    found = gradients(value, *geometry, sampling_locations, attention_weights, grad_output)
    check_buffers(
        "ms_deform_attn_backward",
        found,
        grad_value=grad_value,
        grad_sampling_loc=grad_sampling_loc,
        grad_attn_weight=grad_attn_weight,
    )
    with torch.no_grad():
        grad_value.add_(found[0])
        grad_sampling_loc.copy_(found[1])
        grad_attn_weight.copy_(found[2])


KERNELS = [Kernel("ms_deform_attn_forward", "ms_deform_attn_backward", attend, _backward, trial)]
RULES = [
    Provide(
        "mmcv._ext",
        KERNELS[0].exports(),
        # They run no kernel of ours, and as partials they are not reported as if they did.
        {
            "sigmoid_focal_loss_forward": partial(mmcv_focal_loss.sigmoid_focal_loss_forward),
            "sigmoid_focal_loss_backward": partial(mmcv_focal_loss.sigmoid_focal_loss_backward),
            # Training scripts log these.
            "get_compiler_version": partial(str, "not available"),
            "get_compiling_cuda_version": partial(str, "not available"),
        },
        has_other_operators=True,
    ),
]

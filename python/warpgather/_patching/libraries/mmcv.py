"""mmcv's extension."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from warpgather._patching import ledger
from warpgather._patching.extensions import Kernel, check_buffers
from warpgather._patching.libraries import mmcv_focal_loss, mmcv_torchvision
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


def _running_in(library: str, *functions: Callable[..., Any]) -> dict[str, Any]:
    """They run no kernel of ours, and as partials they are not reported as if they did."""
    return {function.__name__: partial(_hand_to, library, function) for function in functions}


def _hand_to(library: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    reason = f"there is no extension to take it, so it runs in {library}"
    ledger.handed_back(f"mmcv._ext.{function.__name__}", reason, False)
    return function(*arguments, **keywords)


KERNELS = [Kernel("ms_deform_attn_forward", "ms_deform_attn_backward", attend, _backward, trial)]
RULES = [
    Provide(
        "mmcv._ext",
        KERNELS[0].exports(),
        {
            **_running_in(
                "torchvision",
                mmcv_torchvision.modulated_deform_conv_forward,
                mmcv_torchvision.modulated_deform_conv_backward,
                mmcv_torchvision.deform_conv_forward,
                mmcv_torchvision.deform_conv_backward_input,
                mmcv_torchvision.deform_conv_backward_parameters,
                mmcv_torchvision.nms,
                mmcv_torchvision.roi_align_forward,
                mmcv_torchvision.roi_align_backward,
            ),
            **_running_in(
                "plain PyTorch",
                mmcv_focal_loss.sigmoid_focal_loss_forward,
                mmcv_focal_loss.sigmoid_focal_loss_backward,
            ),
            # Training scripts log these.
            "get_compiler_version": partial(str, "not available"),
            "get_compiling_cuda_version": partial(str, "not available"),
        },
        has_other_operators=True,
    ),
]

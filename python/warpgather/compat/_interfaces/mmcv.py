"""mmcv's extension, its autograd function, and the function that it runs on the CPU."""

from types import ModuleType

import torch
from torch import Tensor

from warpgather._samplers.wrappers import Wrapper, attend, wraps_attention
from warpgather.compat import _focal_loss
from warpgather.compat._extension import check_buffers, gradients
from warpgather.compat._rules import Edit, Provide, Samplers, export


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    geometry = (value_spatial_shapes, value_level_start_index)
    with torch.no_grad():
        return attend(value, *geometry, sampling_locations, attention_weights)


def ms_deform_attn_backward(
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
    found = gradients(
        "ms_deform_attn", value, *geometry, sampling_locations, attention_weights, grad_output
    )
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


def _no_version() -> str:
    return "not available"


def _replace_wrapper(module: ModuleType) -> None:
    """mmcv's rounds the locations to the value's dtype, and fills three buffers with zeros."""
    if wraps_attention(vars(module).get("MultiScaleDeformableAttnFunction")):
        export(module, {"MultiScaleDeformableAttnFunction": Wrapper(attend)})


RULES = [
    Provide(
        "mmcv._ext",
        {
            "ms_deform_attn_forward": ms_deform_attn_forward,
            "ms_deform_attn_backward": ms_deform_attn_backward,
        },
        {
            "sigmoid_focal_loss_forward": _focal_loss.sigmoid_focal_loss_forward,
            "sigmoid_focal_loss_backward": _focal_loss.sigmoid_focal_loss_backward,
            # Training scripts log these.
            "get_compiler_version": _no_version,
            "get_compiling_cuda_version": _no_version,
        },
        has_other_operators=True,
    ),
    Samplers("mmcv.ops.multi_scale_deform_attn", ["multi_scale_deformable_attn_pytorch"]),
    Edit("mmcv.ops.multi_scale_deform_attn", _replace_wrapper),
]

"""The operators of `mx_driving`, a library for Ascend NPUs."""

from __future__ import annotations

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops.geometric_kernel_attn import geometric_kernel_attn
from warpgather._patching.libraries.deformable_detr import attend
from warpgather._patching.libraries.sparse4d import aggregate
from warpgather._patching.rules import Provide
from warpgather._patching.wrapper import Wrapper


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    if _torch.is_autocast_enabled(value.device.type) and value.dtype != torch.float64:
        value = value.float()
    geometry = (value_spatial_shapes, value_level_start_index)
    return attend(value, *geometry, sampling_locations, attention_weights)


def geometric_kernel_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    return geometric_kernel_attn(
        value,
        spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index=level_start_index,
    )


_FUSED = {
    "multi_scale_deformable_attn": multi_scale_deformable_attn,
    "npu_multi_scale_deformable_attn_function": multi_scale_deformable_attn,
    "MultiScaleDeformableAttnFunction": Wrapper(multi_scale_deformable_attn),
    "npu_deformable_aggregation": aggregate,
}
_OTHERS = {
    "deformable_aggregation": aggregate,
    "geometric_kernel_attention": geometric_kernel_attention,
}
RULES = [
    Provide("mx_driving", {**_FUSED, **_OTHERS}, children=["fused"], is_partial=True),
    Provide("mx_driving.fused", _FUSED, is_partial=True),
]

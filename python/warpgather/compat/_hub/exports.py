"""What the kernel folders import. Users keep those, so these names stay."""

from typing import Any

from torch import Tensor, nn

from warpgather._samplers.wrappers import Wrapper, attend
from warpgather.compat._interfaces.deformable_detr import (
    ms_deform_attn_backward,
    ms_deform_attn_forward,
)
from warpgather.compat._interfaces.yoso import fast_hash, lsh_cumulation, lsh_weighted_cumulation

__all__ = [
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttentionFunction",
    "fast_hash",
    "lsh_cumulation",
    "lsh_weighted_cumulation",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
]

MultiScaleDeformableAttentionFunction = Wrapper(attend).named(
    __name__, "MultiScaleDeformableAttentionFunction"
)


# `kernels` refuses a layer that has any other member.
class MultiScaleDeformableAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Any,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return attend(
            value, value_spatial_shapes, level_start_index, sampling_locations, attention_weights
        )

"""What the kernel folders import. Users keep those, so these names stay."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from warpgather._patching.functions import copy_of
from warpgather._patching.libraries.deformable_detr import EXTENSION, attend
from warpgather._patching.libraries.yoso import fast_hash, lsh_cumulation, lsh_weighted_cumulation
from warpgather._patching.wrapper import Wrapper

__all__ = [
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttentionFunction",
    "fast_hash",
    "lsh_cumulation",
    "lsh_weighted_cumulation",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
]


def _named(name: str) -> Any:
    function = copy_of(EXTENSION[name])
    function.__module__, function.__name__, function.__qualname__ = __name__, name, name
    return function


ms_deform_attn_forward = _named("ms_deform_attn_forward")
ms_deform_attn_backward = _named("ms_deform_attn_backward")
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

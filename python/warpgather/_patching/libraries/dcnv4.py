"""DCNv4's FlashDeformAttn, whose locations and logits come packed in one tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpgather import _torch, nn
from warpgather._ops import checks
from warpgather._ops.ms_deform_attn import Call, ms_deform_attn, passes
from warpgather._patching import extensions, ledger
from warpgather._patching.rules import Provide
from warpgather._patching.wrapper import Wrapper

_OP = "flash_deform_attn"


def _unpacked(sampling_loc_attn: Tensor, levels: int, points: int) -> tuple[Tensor, Tensor]:
    checks.reject_non_tensors(_OP, sampling_loc_attn=sampling_loc_attn)
    samples = levels * points
    if sampling_loc_attn.dim() != 4 or sampling_loc_attn.shape[3] != 3 * samples:
        raise RuntimeError(
            f"{_OP}: sampling_loc_attn must have shape [batch, queries, heads, {3 * samples}] for "
            f"{levels} levels and K={points}, but got {[*sampling_loc_attn.shape]}"
        )
    locations, logits = sampling_loc_attn.split([2 * samples, samples], 3)
    return locations.unflatten(3, (levels, points, 2)), logits.unflatten(3, (levels, points))


def _attend(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int = 8,
) -> Tensor:
    samples = _unpacked(sampling_loc_attn, len(value_spatial_shapes), K)
    return ms_deform_attn(
        value,
        value_spatial_shapes,
        *samples,
        level_start_index=value_level_start_index,
        softmax=True,
    )


def flash_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> Tensor:
    with torch.no_grad():
        return _attend(value, spatial_shapes, level_start_index, sampling_loc_attn, im2col_step, K)


def flash_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    K: int,
    d_stride: int,
    block_thread: int,
) -> list[Tensor]:
    geometry = (spatial_shapes, level_start_index)

    def kernels() -> list[Tensor]:
        samples = _unpacked(sampling_loc_attn, len(spatial_shapes), K)
        call = Call(value, *samples, *geometry, None, None, softmax=True)
        names = ("value", "locations", "weights")
        of_value, *of_samples = passes.gradients(call, grad_output, names).values()
        with _torch.without_autocast(value.device.type):
            return [of_value, torch.cat([gradient.flatten(3) for gradient in of_samples], 3)]

    return extensions.gradients(
        lambda value, packed: _attend(value, *geometry, packed, im2col_step, K),
        kernels,
        (value, sampling_loc_attn),
        grad_output,
    )


class FlashDeformAttn(nn.MSDeformAttn):
    """For where DCNv4 is not installed. Unlike its layer, this does not round the locations."""

    __module__ = "DCNv4.modules.flash_deform_attn"

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__(d_model, n_levels, n_heads, n_points)
        self.im2col_step = 64  # Which the real layer reads, if it unpickles this one.

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        ledger.ran("DCNv4.FlashDeformAttn")
        return super().forward(*arguments, **keywords)


_FUNCTION = {"FlashDeformAttnFunction": Wrapper(_attend)}
_LAYER = {"FlashDeformAttn": FlashDeformAttn}
RULES = [
    Provide("DCNv4", _FUNCTION, _LAYER, children=["ext", "functions", "modules"]),
    Provide(
        "DCNv4.ext",
        {
            "flash_deform_attn_forward": flash_deform_attn_forward,
            "flash_deform_attn_backward": flash_deform_attn_backward,
        },
        has_other_operators=True,
    ),
    Provide("DCNv4.functions", _FUNCTION, children=["flash_deform_attn_func"]),
    # The real one refuses to load without one of the GPUs that it lists.
    Provide("DCNv4.functions.flash_deform_attn_func", _FUNCTION),
    Provide("DCNv4.modules", {}, _LAYER, children=["flash_deform_attn"]),
    Provide("DCNv4.modules.flash_deform_attn", _FUNCTION, _LAYER),
]

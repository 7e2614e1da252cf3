"""Puts transformers' models on Deformable DETR's CUDA extension, as its own layer calls it."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import peer_calls


class _Sampler(nn.Module):
    """In the place of the inner layer. The extension computes in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.extension = import_module("MultiScaleDeformableAttention")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, value: Tensor, shapes: Tensor, _: Any, starts: Tensor, *rest: Any) -> Tensor:
        module, step = self.extension, peer_calls.BATCH_STEP
        run = peer_calls.differentiable(
            lambda value, *others: module.ms_deform_attn_forward(
                value, shapes, starts, *others, step
            ),
            lambda value, *others: module.ms_deform_attn_backward(
                value, shapes, starts, *others, step
            ),
        )
        return run(*(tensor.float().contiguous() for tensor in (value, *rest[:2])))


def move(model: nn.Module) -> bool:
    """Returns whether it has any layer that can be moved. Raises ImportError if none is built."""
    layers = [x for x in model.modules() if hasattr(x, "sampling_offsets") and hasattr(x, "attn")]
    for layer in layers:
        layer.attn = _Sampler()
    return bool(layers)

"""What the old extensions' functions share: passes that autograd does not record."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch, _native

_FLAGS = {
    "ms_deform_attn": ("wants_value", "wants_locations", "wants_weights"),
    "geometric_kernel_attn": ("wants_value", "wants_weights"),
    "deformable_aggregation": ("wants_features", "wants_locations", "wants_weights"),
}


def gradients(
    op: str,
    table: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    **options: Any,
) -> list[Tensor]:
    """All that the operator has, from arguments in the extensions' order."""
    kernel = getattr(_native.ops, f"_{op}_gradients").default
    options |= dict.fromkeys(_FLAGS[op], True)
    options["repeatable"] = torch.are_deterministic_algorithms_enabled()
    with torch.no_grad():
        found = kernel(
            grad_output, table, locations, weights, shapes, starts, None, None, **options
        )
    return list(found[: len(_FLAGS[op])])


def check_buffers(op: str, inputs: Sequence[Tensor], **buffers: Tensor) -> None:
    """Before anything is written, since `add_` and `copy_` would broadcast."""
    _dispatch.reject_non_tensors(op, **buffers)
    for like, (name, buffer) in zip(inputs, buffers.items(), strict=True):
        if (buffer.shape, buffer.dtype, buffer.device) != (like.shape, like.dtype, like.device):
            raise RuntimeError(
                f"{op}: {name} must be {like.dtype} {[*like.shape]} on {like.device}, "
                f"but got {buffer.dtype} {[*buffer.shape]} on {buffer.device}"
            )

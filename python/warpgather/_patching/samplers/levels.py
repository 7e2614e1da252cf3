"""Puts a value that was split into its levels together again."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather import _torch


def joined(levels: Sequence[Tensor]) -> Tensor:
    """`[B, S, M, D]` from `[B, M, D, H * W]` each; without a copy if they are views of one."""
    if _torch.is_compiling() or _torch.is_intercepted() or not _follow_each_other(levels):
        return torch.cat([level.permute(0, 3, 1, 2) for level in levels], 1)
    return _Whole.apply(*levels)


def _follow_each_other(levels: Sequence[Tensor]) -> bool:
    first = levels[0]
    offset, storage = first.storage_offset(), type(first) is Tensor and _torch.storage_of(first)
    for level in levels:
        if (
            type(level) is not Tensor
            or _torch.storage_of(level) != storage
            or (level.dtype, level.shape[:-1]) != (first.dtype, first.shape[:-1])
            or (level.storage_offset(), level.stride()) != (offset, first.stride())
        ):
            return False
        offset += level.shape[-1] * level.stride(-1)
    return True


class _Whole(torch.autograd.Function):
    """Autograd alone would not see that the view reaches into the other levels."""

    @staticmethod
    def forward(ctx: Any, *levels: Tensor) -> Tensor:
        ctx.pixels = [level.shape[3] for level in levels]
        first = levels[0].permute(0, 3, 1, 2)
        return first.as_strided((len(first), sum(ctx.pixels), *first.shape[2:]), first.stride())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.permute(0, 2, 3, 1).split(ctx.pixels, 3)

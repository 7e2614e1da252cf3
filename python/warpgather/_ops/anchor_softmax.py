"""The weights of deformable aggregation, from logits and factors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._backend.c_interface import glue
from warpgather._ops.gradients import widened
from warpgather.reference._sampling import anchor_weights


def weights_of(logits: Tensor, factors: Tensor | None, softmax: bool = True) -> Tensor:
    """`[B, A, P, N, L, G]` with any strides, and `[B, A, P, N]`. The result has 32 bits or more."""
    tensors = (logits,) if factors is None else (logits, factors)
    if not _backend.in_memory(*tensors):
        return anchor_weights(logits, softmax, factors)
    records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not softmax:
        if records:
            logits, factors = _torch.saveable(logits), _torch.saveable(factors)
        return anchor_weights(logits, False, factors)
    if factors is not None:
        factors = factors.to(torch.promote_types(logits.dtype, torch.float32))
    return (_AnchorSoftmax.apply if records else _softmax)(logits, factors)


def _softmax(logits: Tensor, factors: Tensor | None) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    weights = glue.on_huge_pages(logits.new_empty(logits.shape, dtype=dtype))
    glue.anchor_softmax(logits, factors, weights)
    return weights


class _AnchorSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, factors: Tensor | None) -> Tensor:
        _torch.save_for_backward(ctx, (logits, factors))
        ctx.set_materialize_grads(False)
        return _softmax(logits, factors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if gradient is None:
            return None, None
        logits, factors = ctx.saved_tensors
        of_logits = of_factors = None
        if ctx.needs_input_grad[1]:
            of_factors = (weights_of(logits, None) * gradient).sum((4, 5))
        if not ctx.needs_input_grad[0]:
            return None, of_factors
        if not torch.is_grad_enabled() and _backend.in_memory(gradient, logits):
            # In the logits' order, which the projection before them then need not restore.
            of_logits = glue.on_huge_pages(torch.empty_like(logits))
            glue.anchor_softmax(logits, factors, gradient.contiguous(), of_logits)
        else:
            shares = weights_of(widened(logits), None)
            terms = shares * anchor_weights(gradient, False, factors)
            of_logits = (terms - shares * terms.sum((2, 3, 4), keepdim=True)).to(logits.dtype)
        return of_logits, of_factors

"""The projections before an attention layer's kernel, with as few launches as they allow.

Only a plain `nn.Linear` is looked into. One that is wrapped, quantised or hooked is called.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from warpgather import _backend, _torch

NAMES = ("value_proj", "sampling_offsets", "attention_weights")
# Without casts to replace, stacking the parameters costs a launch. So many queries repay it.
_MANY_QUERIES = 16384
_LINEAR = (nn.Linear.forward, F.linear)


class Projected(NamedTuple):
    """The first three are in the order of NAMES."""

    value: Any
    offsets: Any
    logits: Any
    packed: Tensor | None = None
    """The one product that has both offsets and logits, if there was one."""
    owns_value: bool = False
    """Whether no one else has seen the value, so that it may be overwritten."""


def project(
    layer: Any, queries: Any, pixels: Any, order: Sequence[str] = NAMES, packs: bool = True
) -> Projected:
    """Projections are called in that order, since a wrapped one may draw random numbers."""
    parts = {name: getattr(layer, name) for name in NAMES}
    of_value, of_offsets, of_logits = parts.values()
    is_direct = _backend.in_memory(queries, pixels) and (nn.Linear.forward, F.linear) == _LINEAR
    owns_value, packed = is_direct and _is_plain(of_value), None
    found: dict[str, Any] = {}
    dtype = _torch.autocast_dtype(queries.device.type) if is_direct else None
    if (
        packs
        and is_direct
        and (dtype is not None or queries.numel() >= _MANY_QUERIES * queries.shape[-1])
        and _is_plain(of_offsets)
        and _is_plain(of_logits)
        and _can_stack(of_offsets, of_logits)
    ):
        linears = [of_offsets, of_logits]
        if dtype is None or of_offsets.weight.dtype == torch.float64:
            dtype = of_offsets.weight.dtype
        elif owns_value and _can_stack(of_offsets, of_value):
            linears.append(of_value)
        parameters = [one for linear in linears for one in (linear.weight, linear.bias)]
        stacked = (_Stacked.apply if torch.is_grad_enabled() else _stacked)(dtype, *parameters)
        packed = F.linear(queries, *stacked[:2])
        widths = of_offsets.weight.shape[0], of_logits.weight.shape[0]
        found.update(zip(NAMES[1:], packed.split_with_sizes(widths, -1)))
        if len(stacked) > 2:
            found[NAMES[0]] = F.linear(pixels, *stacked[2:])
    for name in order:
        if name not in found:
            found[name] = parts[name](pixels if name == NAMES[0] else queries)
    return Projected(found[NAMES[0]], found[NAMES[1]], found[NAMES[2]], packed, owns_value)


def _is_plain(linear: Any) -> bool:
    if type(linear) is not nn.Linear or "forward" in vars(linear) or _torch.has_hooks(linear):
        return False
    tensors = (linear.weight,) if linear.bias is None else (linear.weight, linear.bias)
    return not has_torch_function(tensors) and _backend.in_memory(*tensors)


def _can_stack(*linears: Any) -> bool:
    """For two plain ones."""
    if any(linear.bias is None for linear in linears):
        return False
    first, second = (linear.weight for linear in linears)
    return (first.shape[1:], first.dtype, first.device) == (
        second.shape[1:],
        second.dtype,
        second.device,
    ) and all(linear.bias.dtype == first.dtype for linear in linears)


def _parts_of(stacked: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
    """Views, in the order of the parameters."""
    weights, biases = (one.split_with_sizes(rows) for one in stacked[:2])
    return [weights[0], biases[0], weights[1], biases[1], *stacked[2:]]


def _stacked(dtype: torch.dtype, *parameters: Tensor) -> tuple[Tensor, ...]:
    """From each layer's weight and bias: those of the first two together, and those of a third."""
    first, rows = parameters[0], (parameters[0].shape[0], parameters[2].shape[0])
    shapes = (sum(rows), first.shape[1]), (sum(rows),), *(one.shape for one in parameters[4:])
    stacked = tuple(first.new_empty(shape, dtype=dtype) for shape in shapes)
    _torch.copy_each(_parts_of(stacked, rows), parameters)
    return stacked


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype, ctx.rows = parameters[0].dtype, (len(parameters[0]), len(parameters[2]))
        ctx.set_materialize_grads(False)
        stacked, needs = _stacked(dtype, *parameters), ctx.needs_input_grad[1:]
        are_needed = needs[0] or needs[2], needs[1] or needs[3], *needs[4:]
        ctx.mark_non_differentiable(*(one for one, flag in zip(stacked, are_needed) if not flag))
        return stacked

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        given = [one for one in gradients if one is not None]
        if not given or given[0].dtype == ctx.dtype:
            wide = given
        elif torch.is_grad_enabled() or not _backend.in_memory(*given):
            wide = [one.to(ctx.dtype) for one in given]
        else:
            wide = [torch.empty_like(one, dtype=ctx.dtype) for one in given]
            _torch.copy_each(wide, given)
        each = iter(wide)
        weight, bias, *rest = (None if one is None else next(each) for one in gradients)
        weights, biases = (
            (None, None) if one is None else one.split_with_sizes(ctx.rows)
            for one in (weight, bias)
        )
        return (None, weights[0], biases[0], weights[1], biases[1], *rest)

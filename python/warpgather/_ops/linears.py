"""Linear layers in few launches: one casts all operands, and no gradient needs a cast."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._backend.c_interface import glue


class Stack(NamedTuple):
    """Layers of one input, as one layer."""

    parameters: Sequence[Tensor]
    """The weight and the bias of each."""
    widths: Sequence[int]
    weight: Tensor
    bias: Tensor


class Copies:
    """Collects the copies of operands, which have no numbers until `run`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def of(self, tensor: Tensor) -> Tensor:
        """It is contiguous. So, as with `nn.Linear`, one that is not may change afterwards."""
        if not tensor.is_contiguous():  # Among the others, it would cost each its own launch.
            return tensor.new_empty(tensor.shape, dtype=self._dtype).copy_(tensor.detach())
        if tensor.dtype == self._dtype:
            return tensor
        self._sources.append(tensor)
        self._targets.append(torch.empty_like(tensor, dtype=self._dtype))
        return self._targets[-1]

    def stack(self, parameters: Sequence[Tensor]) -> Stack:
        weights = parameters[::2]
        widths = [weight.shape[0] for weight in weights]
        if len(widths) == 1:
            return Stack(parameters, widths, self.of(parameters[0]), self.of(parameters[1]))
        weight = weights[0].new_empty((sum(widths), weights[0].shape[1]), dtype=self._dtype)
        bias = weight.new_empty(sum(widths))
        self._sources += (*weights, *parameters[1::2])
        self._targets += (*weight.split_with_sizes(widths), *bias.split_with_sizes(widths))
        return Stack(parameters, widths, weight, bias)

    def run(self) -> None:
        if self._targets:
            with torch.no_grad():
                _torch.copy_each(self._targets, self._sources)


def product(stack: Stack, input: Tensor, operand: Tensor) -> Tensor:
    """The layers' outputs, side by side. `operand` is what `Copies.of` made of the input."""
    if torch.is_grad_enabled():
        return _Product.apply((stack, operand), input, *stack.parameters)[0]
    return F.linear(operand, stack.weight, stack.bias)


class _Product(torch.autograd.Function):
    """Only the copies are saved. They are its last two results, which second derivatives reach."""

    @staticmethod
    def forward(ctx: Any, copies: Any, input: Tensor, *parameters: Tensor) -> tuple[Any, ...]:
        stack, operand = copies
        operand = input if operand is input else operand.detach()  # Another product may have it.
        needs_input, needs_weight = ctx.needs_input_grad[1], any(ctx.needs_input_grad[2::2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            operand if needs_weight else None, stack.weight if needs_input else None
        )
        ctx.widths, ctx.shape = stack.widths, input.shape
        ctx.input_dtype, ctx.parameter_dtype = input.dtype, parameters[0].dtype
        return (
            # A function's result that is a view could not be changed in place.
            F.linear(operand, stack.weight, stack.bias).detach(),
            operand if needs_input and operand is not input else None,
            stack.weight if needs_weight and stack.weight is not parameters[0] else None,
        )

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_operand: Any, of_stacked: Any) -> tuple[Any, ...]:
        (operand, weight), widths = ctx.saved_tensors, ctx.widths
        of_input = of_weight = of_bias = None
        if gradient is not None:
            gradient = gradient.contiguous().view(-1, gradient.shape[-1])
            is_direct = not torch.is_grad_enabled() and _backend.in_memory(gradient)
            multiply = _torch.product_in if is_direct else _cast_product
            if any(ctx.needs_input_grad[3::2]):  # First, while the gradient is in the cache.
                of_bias = _column_sums(gradient, ctx.parameter_dtype, is_direct)
            if operand is not None:
                rows = operand.reshape(-1, ctx.shape[-1])
                of_weight = multiply(ctx.parameter_dtype, gradient.t(), rows)
            if weight is not None:
                of_input = multiply(ctx.input_dtype, gradient, weight).view(ctx.shape)
        pairs = zip(_split(_sum(of_weight, of_stacked), widths), _split(of_bias, widths))
        return (None, _sum(of_input, of_operand), *(one for pair in pairs for one in pair))


def _cast_product(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    return left.mm(right).to(dtype)


def _column_sums(matrix: Tensor, dtype: torch.dtype, is_direct: bool) -> Tensor:
    if is_direct and matrix.is_cuda and matrix.dtype != torch.float64:
        return glue.column_sums(matrix).to(dtype)
    return matrix.sum(0).to(dtype)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _split(stacked: Tensor | None, widths: Sequence[int]) -> Sequence[Tensor | None]:
    if stacked is None or len(widths) == 1:
        return [stacked] * len(widths)
    return stacked.split_with_sizes(widths)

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
    """Collects the casts of operands, which have no numbers until `run`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self._dtype:
            return tensor
        if not tensor.is_contiguous():  # Then PyTorch would launch all copies one by one.
            return tensor.detach().to(self._dtype, memory_format=torch.contiguous_format)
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


def products(stack: Stack, input: Tensor, operand: Tensor, packs: bool = True) -> Sequence[Tensor]:
    """The layers' outputs, or all in one tensor. `operand` is the input in the stack's dtype."""
    if torch.is_grad_enabled():
        return _Products.apply((stack, operand, packs), input, *stack.parameters)[2:]
    return _products(stack, operand, packs)


def _products(stack: Stack, operand: Tensor, packs: bool) -> list[Tensor]:
    if packs:
        return [F.linear(operand, stack.weight, stack.bias)]
    weights, biases = (one.split_with_sizes(stack.widths) for one in (stack.weight, stack.bias))
    return [F.linear(operand, weight, bias) for weight, bias in zip(weights, biases)]


class _Products(torch.autograd.Function):
    """Only the casts are saved. They are its first two results, which second derivatives reach."""

    @staticmethod
    def forward(ctx: Any, call: Any, input: Tensor, *parameters: Tensor) -> tuple[Any, ...]:
        stack, operand, packs = call
        needs = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            operand if any(needs[2::2]) else None, stack.weight if needs[1] else None
        )
        ctx.widths, ctx.shape = stack.widths, input.shape
        ctx.input_dtype, ctx.parameter_dtype = input.dtype, parameters[0].dtype
        return (
            None if operand is input or not needs[1] else operand,
            None if stack.weight is parameters[0] or not any(needs[2::2]) else stack.weight,
            # A function's result that is a view could not be changed in place.
            *(one.detach() for one in _products(stack, operand, packs)),
        )

    @staticmethod
    def backward(ctx: Any, of_operand: Any, of_stacked: Any, *of_outputs: Any) -> tuple[Any, ...]:
        (operand, weight), needs, widths = ctx.saved_tensors, ctx.needs_input_grad, ctx.widths
        of_input = of_weight = of_bias = None
        gradient = _side_by_side(of_outputs, widths)
        if gradient is not None:
            is_direct = not torch.is_grad_enabled() and _backend.in_memory(gradient)
            multiply = _torch.product_in if is_direct else _cast_product
            if any(needs[3::2]):  # First, while the gradient is in the cache.
                of_bias = _column_sums(gradient, ctx.parameter_dtype, is_direct)
            if operand is not None:
                rows = operand.reshape(-1, ctx.shape[-1])
                of_weight = multiply(ctx.parameter_dtype, gradient.t(), rows)
            if weight is not None:
                of_input = multiply(ctx.input_dtype, gradient, weight).view(ctx.shape)
        of_input, of_weight = _sum(of_input, of_operand), _sum(of_weight, of_stacked)
        found: list[Any] = [None, of_input]
        for index, pair in enumerate(zip(_split(of_weight, widths), _split(of_bias, widths))):
            is_unused = len(of_outputs) > 1 and of_outputs[index] is None and of_stacked is None
            found += (None, None) if is_unused else pair
        return tuple(found)


def _side_by_side(gradients: Sequence[Any], widths: Sequence[int]) -> Tensor | None:
    """As one dense matrix."""
    given = next((one for one in gradients if one is not None), None)
    if given is None:
        return None
    if len(gradients) > 1:
        parts = [
            given.new_zeros((*given.shape[:-1], width)) if one is None else one
            for one, width in zip(gradients, widths)
        ]
        with _torch.without_autocast("cpu"):
            given = torch.cat(parts, -1)
    return given.reshape(-1, given.shape[-1]).contiguous()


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

"""What the sampling operators share between Python and their kernels: dispatch, derivative, shapes.

Their schemas start alike: a table, locations, weights, two tensors of geometry and two lists of it.
Options may follow, and then one more tensor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch, _native
from warpgather.onnx._defaults import offer_translations

_FIRST_GEOMETRY = 3
_FIRST_LIST = 5
LAST_TENSOR = 10


def register(
    name: str,
    gradient_slots: Mapping[str, int],
    ranks: Callable[..., tuple[int, int]],
    has_gradient: Callable[..., bool] = lambda slot, *inputs: True,
) -> Callable[..., Tensor]:
    """Gives an operator its derivative, and its shapes for tracing.

    Args:
        name: of the operator.
        gradient_slots: for each result of the backward kernel, in order, the flag that asks for it
            and the position of its input.
        ranks: from the inputs, the numbers of axes that the table and the locations must have.
        has_gradient: from a position and the inputs, whether that input has a gradient.

    Returns:
        A function of the schema's arguments. Only tracers go through the registered derivative,
        which costs more host time than a decoder's kernel runs for.
    """
    traced = getattr(_native.ops, name).default
    forward = getattr(_native.ops, f"_{name}_forward").default
    backward = getattr(_native.ops, f"_{name}_gradients").default
    bare = _dispatch.without_python_wrapper(forward)

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
        ctx.save_for_backward(*inputs[:_FIRST_LIST], *inputs[LAST_TENSOR:])
        ctx.options = inputs[_FIRST_LIST:LAST_TENSOR]

    def gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        inputs = (*saved[:_FIRST_LIST], *ctx.options, *saved[_FIRST_LIST:])
        wanted = {
            flag: slot < len(needed) and needed[slot] and has_gradient(slot, *inputs)
            for flag, slot in gradient_slots.items()
        }
        repeatable = torch.are_deterministic_algorithms_enabled()
        run = _dispatch.without_second_derivative(
            name, partial(backward, **wanted, repeatable=repeatable)
        )
        results: list[Tensor | None] = [None] * len(needed)
        for (flag, slot), found in zip(
            gradient_slots.items(), run(grad_output, *inputs), strict=True
        ):
            if wanted[flag]:
                results[slot] = found
        return tuple(results)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            save_inputs(ctx, inputs)
            return bare(*inputs)

        backward = staticmethod(gradients)

    def call(*inputs: Any) -> Tensor:
        if torch.compiler.is_compiling() or _dispatch.is_jit_tracing():
            return traced(*inputs)
        if torch.is_grad_enabled() and (
            inputs[0].requires_grad
            or inputs[1].requires_grad
            or inputs[2].requires_grad
            or (len(inputs) > LAST_TENSOR and inputs[LAST_TENSOR].requires_grad)
        ):
            return Eager.apply(*inputs)
        if _dispatch.in_forward_mode():
            return Eager.apply(*inputs)
        return bare(*inputs)

    def fake_forward(*inputs: Any) -> Tensor:
        offer_translations()
        names = [argument.name for argument in forward._schema.arguments]
        return _fake_output(name, ranks(*inputs), names, inputs)

    def fake_backward(*given: Any, **flags: bool) -> tuple[Tensor, ...]:
        schema = backward._schema.arguments
        arguments = {argument.name: argument.default_value for argument in schema}
        arguments |= dict(zip(arguments, given, strict=False)) | flags
        inputs = list(arguments.values())[1:]
        return tuple(
            inputs[slot].new_empty(inputs[slot].shape)
            if arguments[flag]
            else (inputs[0] if inputs[slot] is None else inputs[slot]).new_empty(0)
            for flag, slot in gradient_slots.items()
        )

    torch.library.register_fake(traced, fake_forward)
    torch.library.register_fake(forward, fake_forward)
    torch.library.register_fake(backward, fake_backward)
    torch.library.register_autograd(traced, gradients, setup_context=save_inputs)
    _native.explain_missing_cuda(traced, forward, backward)
    return call


def _fake_output(
    op: str, ranks: Sequence[int], names: Sequence[str], inputs: Sequence[Any]
) -> Tensor:
    # Only what decides the output is checked here; the kernel checks the rest when it runs.
    for name, tensor, rank in zip(names, inputs, ranks, strict=False):
        if tensor.dim() != rank:
            raise RuntimeError(f"{op}: {name} must have {rank} axes, but has {tensor.dim()}")
    tensors = {
        name: tensor
        for slot, (name, tensor) in enumerate(zip(names, inputs, strict=False))
        if isinstance(tensor, Tensor)
        and not (_FIRST_GEOMETRY <= slot < _FIRST_LIST and tensor.device.type == "cpu")
    }
    _dispatch.check_devices(op, **tensors)
    table, locations = inputs[:2]
    return table.new_empty(table.shape[0], locations.shape[1], math.prod(table.shape[2:]))

"""What the attention operators share between Python and their kernels: derivative and shapes.

Their schemas start alike: value, locations, weights, two tensors of geometry and two lists of it.
Options may follow, and then one more tensor.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch, _native

_FIRST_LIST = 5
LAST_TENSOR = 10


def register(
    name: str,
    gradient_slots: Mapping[str, int],
    sample_rank: Callable[..., int],
    has_gradient: Callable[..., bool] = lambda slot, *inputs: True,
) -> tuple[Any, Any, Any]:
    """Gives an operator its derivative, and its shapes for tracing.

    Args:
        name: of the operator.
        gradient_slots: for each result of the backward kernel, in order, the flag that asks for it
            and the position of its input.
        sample_rank: from the inputs, the number of axes that the locations must have.
        has_gradient: from a position and the inputs, whether that input has a gradient.

    Returns:
        Three ways to call it: for tracers, for eager calls with a derivative, and for the rest.
        The registered derivative costs more host time than a decoder's kernel runs for.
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
        run = partial(backward, **wanted, repeatable=torch.are_deterministic_algorithms_enabled())
        # Gradients are recorded only under create_graph=True, that is, for a second derivative.
        if torch.is_grad_enabled():
            run = partial(_RecordedBackward.apply, name, run)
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

    def fake_forward(*inputs: Any) -> Tensor:
        return _fake_output(name, sample_rank(*inputs), *inputs)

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
    return traced, Eager, bare


class _RecordedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.operator_name = name
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        _dispatch.refuse_second_derivative(ctx.operator_name)


def _fake_output(
    op: str, sample_rank: int, value: Tensor, locations: Tensor, weights: Tensor, *rest: Any
) -> Tensor:
    # Only what decides the output is checked here; the kernel checks the rest when it runs.
    for name, tensor, rank in (("value", value, 4), ("locations", locations, sample_rank)):
        if tensor.dim() != rank:
            raise RuntimeError(f"{op}: {name} must have {rank} axes, but has {tensor.dim()}")
    others = {"locations": locations, "weights": weights}
    for name, tensor in zip(("spatial_shapes", "level_start_index"), rest, strict=False):
        if tensor is not None and tensor.device.type != "cpu":
            others[name] = tensor
    if isinstance(rest[-1], Tensor):
        others["reference_points"] = rest[-1]
    for name, tensor in others.items():
        if tensor.device != value.device:
            raise RuntimeError(
                f"{op}: {name} must be on {value.device} like value, but is on {tensor.device}"
            )
    batch, _, heads, channels = value.shape
    return value.new_empty(batch, locations.shape[1], heads * channels)

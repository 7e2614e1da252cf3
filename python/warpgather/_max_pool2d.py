"""Max pooling: the function, its derivative, and its shapes for tracing."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from warpgather import _dispatch, _native, _pool_window, _sharding, reference
from warpgather._pool_window import OP, IntOrPair, Window
from warpgather.onnx._defaults import offer_translations

_traced = _native.ops.max_pool2d.default
_forward = _native.ops._max_pool2d_forward.default
_backward = _native.ops._max_pool2d_gradient.default
_bare = _dispatch.without_python_wrapper(_forward)
_FORM = slice(1, 7)  # Of the operator's arguments: the window and the layout.


@overload
def max_pool2d(
    input: Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Tensor: ...


@overload
def max_pool2d(
    input: Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any: ...


def max_pool2d(
    input: Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.max_pool2d`: the same arguments, values and indices.

    For the backward pass it keeps one byte for each output, and not the input.

    Args:
        input: `[N, C, H, W]` or `[C, H, W]`, in float32, float16, bfloat16 or float64.
        kernel_size: the window's height and width, or one number for both, as for the next three.
        stride: the distance between windows. By default, `kernel_size`.
        padding: positions around the input, which never win. At most half of `kernel_size`.
        dilation: the distance between a window's positions.
        ceil_mode: whether a last window may hang over the end.
        return_indices: whether each winner's `y * W + x` is returned too, in int64. Of equal
            maxima the first wins, and of several NaN the last.

    Returns:
        The maxima, or the maxima and the indices; channels-last if the input is.
    """
    _dispatch.reject_non_tensors(OP, input=input)
    window = _pool_window.window_of(kernel_size, stride, padding, dilation, ceil_mode)
    if type(input) is not Tensor and _sharding.has_dtensor(input):
        # No window spans images or channels. Only even cuts, which keep a layout known.
        splits = [
            _sharding.Split([axis], axis, input.shape[axis]) for axis in range(input.dim() - 2)
        ]
        return _sharding.run(
            OP, lambda part: max_pool2d(part, *window, return_indices), splits, {"input": input}
        )
    if not _dispatch.has_kernels(input):
        _dispatch.warn_once_of_reference(OP, input.device)
        return reference.max_pool2d(input, *window, return_indices)
    return run_kernels(input, window, bool(return_indices))


def run_kernels(
    input: Tensor, window: Window, return_indices: bool, threads: int = 0, tile_bytes: int = 0
) -> Any:
    """The last two choose a CUDA launch, if they are not 0."""
    _pool_window.check_input(input)
    is_batched = input.dim() == 4
    channels_last = _pool_window.has_channels_last(input)
    records = torch.is_grad_enabled() and input.requires_grad
    if torch.compiler.is_compiling():
        run = _traced
    elif _dispatch.is_jit_tracing():
        # torch.jit.trace traces again without gradients, and expects the same arguments.
        run, records = _traced, True
    else:
        run = _Eager.apply if records or _dispatch.in_forward_mode() else _bare
    batch = input if is_batched else input[None]
    output, indices, _ = run(
        batch, *window, channels_last, return_indices, records, threads, tile_bytes
    )
    if not return_indices:
        return output if is_batched else output.squeeze(0)
    return (output, indices) if is_batched else (output.squeeze(0), indices.squeeze(0))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    input, (_, indices, positions) = inputs[0], output
    ctx.size, ctx.form = input.shape[2:], inputs[_FORM]
    # There are no positions when a program that was traced without gradients is being trained.
    ctx.has_positions = positions.dim() == 4
    ctx.save_for_backward(positions if ctx.has_positions else input)
    ctx.mark_non_differentiable(indices, positions)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    others = [None] * (len(ctx.needs_input_grad) - 1)
    if grad_output is None:
        return None, *others
    [saved] = ctx.saved_tensors
    positions = saved if ctx.has_positions else _forward(saved.detach(), *ctx.form, False, True)[2]
    run = _dispatch.without_second_derivative(OP, _backward)
    return run(grad_output, positions, *ctx.size, *ctx.form), *others


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        outputs = _bare(*inputs)
        _save(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_gradient)


def _empty(like: Tensor, size: Sequence[int], channels_last: bool, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shape = (*like.shape[:2], *size)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    offer_translations()
    window = Window(*arguments[:5])
    channels_last, wants_indices, keeps_positions = arguments[5:8]
    size = _pool_window.output_size(input.shape[2:], window)
    return tuple(
        _empty(input, size, channels_last, dtype) if wanted else input.new_empty(0, dtype=dtype)
        for dtype, wanted in (
            (input.dtype, True),
            (torch.int64, wants_indices),
            (_pool_window.position_dtype(window.kernel_size), wants_indices or keeps_positions),
        )
    )


def _fake_backward(
    grad_output: Tensor, positions: Tensor, height: int, width: int, *form: Any
) -> Tensor:
    return _empty(grad_output, (height, width), form[-1], grad_output.dtype)


torch.library.register_fake(_traced, _fake_forward)
torch.library.register_fake(_forward, _fake_forward)
torch.library.register_fake(_backward, _fake_backward)
torch.library.register_autograd(_traced, _gradient, setup_context=_save)
_native.explain_missing_cuda(_traced, _forward, _backward)

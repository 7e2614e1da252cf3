"""Max pooling."""

from __future__ import annotations

from typing import Any, Collection, Literal, NamedTuple, Sequence, overload

import torch
from torch import Tensor

from warpgather import _backend, _torch, reference
from warpgather._backend.operator import ByName, Gradients, Operator
from warpgather._ops import checks, pool_window, sharding
from warpgather._ops.checks import IntOrPair
from warpgather._ops.pool_window import OP, Window
from warpgather.reference._sampling import flattened


class _Call(NamedTuple):
    input: Tensor
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool
    channels_last: bool
    wants_indices: bool
    keeps_positions: bool
    threads: int = 0
    tile_bytes: int = 0


class _Backward(NamedTuple):
    grad_output: Tensor
    positions: Tensor
    height: int
    width: int
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool
    channels_last: bool


class _Kept(NamedTuple):
    """The positions; or the input, if the forward pass could not know that they are needed."""

    positions: Tensor | None
    input: Tensor | None
    shape: Sequence[int]
    window: Sequence[Any]
    channels_last: bool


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


@checks.public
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
        input: `[N, C, H, W]` or `[C, H, W]`, in float32, float16, bfloat16, float64 or integers.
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
    if type(input) is not Tensor:
        if checks.has_proxy(input):
            arguments = (kernel_size, stride, padding, dilation, ceil_mode, return_indices)
            return checks.as_node(max_pool2d, input, *arguments)
        checks.reject_non_tensors(OP, input=input)
    window = pool_window.window_of(kernel_size, stride, padding, dilation, ceil_mode)
    if not checks.can_read_sizes():
        input = checks.pinned(input, kernel_size, stride, padding, dilation)
    if type(input) is not Tensor and sharding.has_dtensor(input):
        # No window spans images or channels. Only even cuts, which keep a layout known.
        splits = [
            sharding.Split([axis], axis, input.shape[axis]) for axis in range(input.dim() - 2)
        ]
        return sharding.run(
            OP, lambda part: max_pool2d(part, *window, return_indices), splits, {"input": input}
        )
    if input.dtype in pool_window.INTEGER_DTYPES:
        output, indices = pool_window.of_integers(max_pool2d, input, window)
        return (output, indices) if return_indices else output
    if not _backend.has_kernels(input):
        checks.warn_once_of_reference(OP, input.device)
        return reference.max_pool2d(input, *window, return_indices)
    return run_kernels(input, window, bool(return_indices))


def run_kernels(
    input: Tensor, window: Window, return_indices: bool, threads: int = 0, tile_bytes: int = 0
) -> Any:
    """The last two choose a CUDA launch, if they are not 0."""
    is_batched = input.dim() == 4
    if not is_batched or input.dtype not in _backend.FLOATS:
        pool_window.check_input(input)
    channels_last = pool_window.has_channels_last(input)
    # torch.jit.trace traces again without gradients, and expects the same arguments.
    records = (input.requires_grad and torch.is_grad_enabled()) or not checks.can_read_sizes()
    batch = input if is_batched else input[None]
    output, indices, _ = _forward(
        batch, *window, channels_last, return_indices, records, threads, tile_bytes
    )
    if not return_indices:
        return output if is_batched else output.squeeze(0)
    return (output, indices) if is_batched else (output.squeeze(0), indices.squeeze(0))


def _window_of(call: _Call | _Backward) -> Window:
    pairs: Any = (call.kernel_size, call.stride, call.padding, call.dilation)
    return Window._make((*pairs, call.ceil_mode))


def _keep(call: _Call, results: Sequence[Tensor]) -> tuple[Any, ...]:
    if call.wants_indices or call.keeps_positions:
        return results[2], None, call.input.shape, call[1:6], call.channels_last
    return None, call.input, call.input.shape, call[1:6], call.channels_last


def _positions(kept: _Kept) -> Tensor:
    if kept.positions is not None:
        return kept.positions
    assert kept.input is not None
    return _forward(kept.input.detach(), *kept.window, kept.channels_last, False, True)[2]


def _first_backward(kept: _Kept, gradients: Gradients, wanted: Collection[str]) -> ByName:
    _, _, (_, _, height, width), window, channels_last = kept
    return {
        "input": _backward(gradients[0], _positions(kept), height, width, *window, channels_last)
    }


def _first_tangent(kept: _Kept, tangents: ByName) -> Gradients:
    return _at_maxima(tangents["input"], _positions(kept), Window(*kept.window)), None, None


def _second_backward(call: _Backward, gradients: Any, wanted: Collection[str]) -> ByName:
    return {"grad_output": _at_maxima(gradients[0], call.positions, _window_of(call))}


def _second_tangent(call: _Backward, tangents: ByName) -> Tensor:
    return _backward(*call._replace(grad_output=tangents["grad_output"]))


def _at_maxima(images: Tensor, positions: Tensor, window: Window) -> Tensor:
    """The transpose of the backward pass. A position is `row tap << bits | column tap`."""
    columns = 1 << (window.kernel_size[1] - 1).bit_length()
    taps = (positions.long().div(columns, rounding_mode="floor"), positions.long() % columns)
    tops, lefts = (
        torch.arange(count, device=images.device) * step - padding
        for count, step, padding in zip(positions.shape[2:], window.stride, window.padding)
    )
    y, x = tops[:, None] + taps[0] * window.dilation[0], lefts + taps[1] * window.dilation[1]
    height, width = images.shape[2:]
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    indices = _torch.where(is_inside, y * width + x, 0)
    picked = flattened(images, 2).gather(2, indices.flatten(2)).view(indices.shape)
    return _torch.where(is_inside, picked, 0)


def _empty(like: Tensor, size: Sequence[int], channels_last: bool, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shape = (*like.shape[:2], *size)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _fake_forward(call: _Call) -> tuple[Tensor, ...]:
    input, size = call.input, pool_window.output_size(call.input.shape[2:], _window_of(call))
    return tuple(
        _empty(input, size, call.channels_last, dtype)
        if wanted
        else input.new_empty(0, dtype=dtype)
        for dtype, wanted in (
            (input.dtype, True),
            (torch.int64, call.wants_indices),
            (
                pool_window.position_dtype(call.kernel_size),
                call.wants_indices or call.keeps_positions,
            ),
        )
    )


def _fake_backward(call: _Backward) -> Tensor:
    size = (call.height, call.width)
    return _empty(call.grad_output, size, call.channels_last, call.grad_output.dtype)


_forward = _backend.register(
    Operator(
        OP,
        _Call,
        _fake_forward,
        results=3,
        bare_name=f"_{OP}_forward",
        backward=_first_backward,
        tangent=_first_tangent,
        keep=_keep,
        kept=_Kept,
    )
)
_backward = _backend.register(
    Operator(
        f"_{OP}_gradient",
        _Backward,
        _fake_backward,
        backward=_second_backward,
        tangent=_second_tangent,
    )
)

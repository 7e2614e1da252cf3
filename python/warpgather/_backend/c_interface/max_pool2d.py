"""Max pooling."""

from __future__ import annotations

import ctypes
from struct import Struct
from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather._backend import libraries
from warpgather._backend.c_interface.call import ABSENT, TENSOR, Call
from warpgather._backend.libraries import core

_OP = "max_pool2d"
_POOLING = Struct(f"N{TENSOR}8q2i3P{TENSOR}P2q")
_NO_RESULTS = (0, 0, 0, ABSENT, 0)
_LAYOUTS = (torch.contiguous_format, torch.channels_last)
_Sizes = ctypes.c_int64 * 4


def _window(call: Call, given: Sequence[Any]) -> list[Any]:
    """From the four pairs, `ceil_mode` and `channels_last`."""
    return [*call.window(given), *given[4:6]]


def _results(input: bytes, window: Sequence[Any]) -> tuple[list[int], torch.dtype]:
    """The output's shape, and the positions' dtype. It checks the input, but not its strides."""
    sizes, position_bytes = _Sizes(), ctypes.c_size_t()
    arguments = _POOLING.pack(_POOLING.size, input, *window, *_NO_RESULTS, 0, 0)
    if core.warpgather_max_pool2d_output_sizes(arguments, sizes, ctypes.byref(position_bytes)):
        raise libraries.last_error()
    return sizes[:], torch.uint8 if position_bytes.value == 1 else torch.int32


def forward(input: Tensor, *given: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, layout = Call(_OP, "input", input), _LAYOUTS[given[5]]
    window, launch = _window(call, given), (*given[8:], 0, 0)[:2]
    wants_indices, has_positions = given[6], given[6] or given[7]
    view = call.pack("input", input, call.address("input", input), 0)
    shape, position_type = _results(view, window)
    if not input.is_contiguous(memory_format=layout):
        view = call.pack("input", input, call.copy(input, layout), 0)
    before = (_POOLING.size, view, *window)
    call.plan(core.warpgather_max_pool2d_forward, _POOLING.pack(*before, *_NO_RESULTS, *launch))

    def result(dtype: torch.dtype, is_wanted: bool) -> Tensor:
        return call.empty(shape, dtype, layout) if is_wanted else call.empty((0,), dtype)

    output = result(input.dtype, True)
    indices, positions = result(torch.int64, wants_indices), result(position_type, has_positions)
    extras = (indices.data_ptr() * wants_indices, positions.data_ptr() * has_positions)
    call.run(_POOLING.pack(*before, output.data_ptr(), *extras, ABSENT, 0, *launch))
    return output, indices, positions


def gradient(
    grad_output: Tensor, positions: Tensor, height: int, width: int, *given: Any
) -> Tensor:
    call, layout = Call(_OP, "grad_output", grad_output), _LAYOUTS[given[5]]
    call.address("grad_output", grad_output)
    call.address("positions", positions)
    if grad_output.dim() != 4:
        call.fail(f"grad_output must have 4 axes, but has shape {[*grad_output.shape]}")
    window, shape = _window(call, given), (*grad_output.shape[:2], height, width)
    input = call.pack("grad_output", grad_output, 0, 0, shape)
    position_type = _results(input, window)[1]
    expected = (position_type, grad_output.shape, call.device)
    if (positions.dtype, positions.shape, positions.device) != expected:
        call.fail(
            f"positions must be those that the forward pass kept: of type {position_type}, "
            "with the shape and device of grad_output"
        )
    view = call.pack("grad_output", grad_output, call.copy(grad_output, layout), 0)
    before = (_POOLING.size, input, *window, 0, 0, call.copy(positions, layout), view)
    call.plan(core.warpgather_max_pool2d_backward, _POOLING.pack(*before, 0, 0, 0))
    grad_input = call.empty(shape, grad_output.dtype, layout)
    call.run(_POOLING.pack(*before, grad_input.data_ptr(), 0, 0))
    return grad_input

"""The sampling of DCNv3 and DCNv4."""

from __future__ import annotations

import ctypes
from functools import partial
from struct import Struct
from typing import Any, Callable

from torch import Tensor

from warpgather._backend.c_interface.call import ABSENT, TENSOR, Call
from warpgather._backend.libraries import core

_DCN = Struct(f"N{3 * TENSOR}8qP2iP{TENSOR}3P")


def _are_one_axis(tensor: Tensor, first: int, end: int, step: int | None = None) -> bool:
    """Whether those axes could be viewed as one, with that stride if it is given."""
    for size, stride in reversed([*zip(tensor.shape, tensor.stride())][first:end]):
        if size != 1:
            if step not in (None, stride):
                return False
            step = size * stride
    return True


def _view(call: Call, name: str, tensor: Tensor) -> bytes:
    """In place if the core can read it there: see `can_read_input` and `can_read_samples`."""
    rank = tensor.dim()
    if tensor.is_contiguous() or name == "input":
        is_readable = tensor.is_contiguous() or _are_one_axis(tensor, 1, 3)
    else:
        first = 3 if rank == 4 else 4
        is_readable = _are_one_axis(tensor, 0, 3) and _are_one_axis(tensor, first, rank, 1)
    return call.view(name, tensor) if is_readable else call.dense(name, tensor)


def _arguments(call: Call, given: tuple[Any, ...], scale: ctypes.c_double) -> Callable[..., bytes]:
    views = map(partial(_view, call), ("input", "offsets", "weights"), given)
    window = (*call.window(given[3:7]), ctypes.addressof(scale), *given[8:10])
    return partial(_DCN.pack, _DCN.size, *views, *window)


def forward(*given: Any) -> Tensor:
    input, _, weights = given[:3]
    call, scale = Call("dcn", "input", input), ctypes.c_double(given[7])
    arguments = _arguments(call, given, scale)
    call.plan(core.warpgather_dcn_forward, arguments(0, ABSENT, 0, 0, 0))
    output = call.empty((*weights.shape[:3], input.shape[3]), input.dtype)
    call.run(arguments(output.data_ptr(), ABSENT, 0, 0, 0))
    return output


def gradients(grad_output: Tensor, *given: Any) -> tuple[Tensor, ...]:
    call, scale = Call("dcn", "input", given[0], given[13]), ctypes.c_double(given[7])
    arguments = partial(_arguments(call, given, scale), 0, call.dense("grad_output", grad_output))
    return call.gradients(core.warpgather_dcn_backward, arguments, given[:3], given[10:13])

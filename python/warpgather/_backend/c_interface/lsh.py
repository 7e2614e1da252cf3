"""LSH attention and its primitives."""

from __future__ import annotations

from functools import partial
from struct import Struct
from typing import Any, Callable

import torch
from torch import Tensor

from warpgather._backend.c_interface.call import ABSENT, TENSOR, Call
from warpgather._backend.libraries import core

_ATTENTION = Struct(f"N{6 * TENSOR}qii2P{TENSOR}3P")
_HASH = Struct(f"N{5 * TENSOR}2q2P")
_CUMULATION = Struct(f"N{7 * TENSOR}qP")
_NO_GRADIENTS = (ABSENT, 0, 0, 0)
_MASKS = ("query_mask", "key_mask")


def _attention_inputs(call: Call, inputs: tuple[Any, ...]) -> Callable[..., bytes]:
    """It takes the fields from the output on."""
    views = map(call.view, ("query", "key", "value", *_MASKS), inputs)
    signs, num_hashes, code_bits, normalize = inputs[5:9]
    if not -(2**31) <= code_bits < 2**31:
        call.fail(f"code_bits must be from 1 to 30, but got {code_bits}")
    hashing = (call.dense("signs", signs), num_hashes, code_bits, normalize)
    return partial(_ATTENTION.pack, _ATTENTION.size, *views, *hashing)


def _dtype_of_sums(value: Tensor) -> torch.dtype:
    return torch.float64 if value.dtype == torch.float64 else torch.float32


def attention(*inputs: Any) -> tuple[Tensor, Tensor]:
    query, value, keeps_sums = inputs[0], inputs[2], inputs[9]
    call = Call("lsh_attention", "query", query)
    arguments = _attention_inputs(call, inputs)
    call.plan(core.warpgather_lsh_attention_forward, arguments(0, 0, *_NO_GRADIENTS))
    shape = (*query.shape[:-1], value.shape[-1])
    output = call.empty(shape, value.dtype)
    sums = call.empty(shape if keeps_sums else (0,), _dtype_of_sums(value))
    call.run(arguments(output.data_ptr(), sums.data_ptr() * keeps_sums, *_NO_GRADIENTS))
    return output, sums


def attention_gradients(grad_output: Tensor, sums: Tensor, *given: Any) -> tuple[Tensor, ...]:
    query, value, normalize = given[0], given[2], given[8]
    call = Call("lsh_attention", "query", query, given[12])
    arguments, address = _attention_inputs(call, given), 0
    if normalize:
        # The C interface has only their address.
        expected = (_dtype_of_sums(value), [*query.shape[:-1], *value.shape[-1:]], call.device)
        found = (sums.dtype, [*sums.shape], sums.device)
        if found != expected:
            call.fail(
                "sums must be {} of shape {} on {}, but got {} {} on {}".format(*expected, *found)
            )
        call.address("sums", sums)
        address = call.copy(sums, torch.contiguous_format)
    return call.gradients(
        core.warpgather_lsh_attention_backward,
        partial(arguments, 0, address, call.dense("grad_output", grad_output)),
        given[:3],
        given[9:12],
    )


def hash_codes(*inputs: Any) -> tuple[Tensor, ...]:
    call = Call("fast_hash", "query", inputs[0])
    views = map(call.view, ("query", "key", *_MASKS), inputs)
    signs, num_hashes, code_bits = inputs[4:]
    hashing = (call.dense("signs", signs), num_hashes, code_bits)
    arguments = partial(_HASH.pack, _HASH.size, *views, *hashing)
    call.plan(core.warpgather_lsh_hash, arguments(0, 0))
    codes = tuple(call.empty((*side.shape[:2], num_hashes), torch.int32) for side in inputs[:2])
    call.run(arguments(*(side.data_ptr() for side in codes)))
    return codes


def cumulation(*inputs: Any) -> Tensor:
    query_codes, _, value, query_weight = inputs[:4]
    call = Call("cumulation" if query_weight is None else "weighted_cumulation", "value", value)
    names = ("query_codes", "key_codes", "value", "query_weight", "key_weight", *_MASKS)
    views = map(call.view, names, inputs)
    arguments = partial(_CUMULATION.pack, _CUMULATION.size, *views, inputs[7])
    call.plan(core.warpgather_lsh_cumulation, arguments(0))
    output = call.empty((*query_codes.shape[:2], value.shape[2]), value.dtype)
    call.run(arguments(output.data_ptr()))
    return output

"""The operators behind `warpgather.lsh`. They have no derivatives."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpgather import _backend
from warpgather._backend.operator import Operator
from warpgather._ops import checks, lsh_arguments


class _Hash(NamedTuple):
    query: Tensor
    key: Tensor
    query_mask: Tensor | None
    key_mask: Tensor | None
    signs: Tensor
    num_hashes: int
    code_bits: int


class _Cumulation(NamedTuple):
    query_codes: Tensor
    key_codes: Tensor
    value: Tensor
    query_weight: Tensor | None
    key_weight: Tensor | None
    query_mask: Tensor | None
    key_mask: Tensor | None
    capacity: int


def _tensors(call: Any) -> dict[str, Tensor]:
    return {name: item for name, item in call._asdict().items() if isinstance(item, Tensor)}


def _fake_hash(call: _Hash) -> tuple[Tensor, ...]:
    lsh_arguments.check_axes("fast_hash", "key", call.key)
    checks.check_devices("fast_hash", **_tensors(call))
    return tuple(
        side.new_empty(*side.shape[:2], call.num_hashes, dtype=torch.int32)
        for side in (call.query, call.key)
    )


def _fake_cumulation(call: _Cumulation) -> Tensor:
    op = "cumulation" if call.query_weight is None else "weighted_cumulation"
    lsh_arguments.check_axes(op, "value", call.value)
    lsh_arguments.check_axes(op, "query_codes", call.query_codes)
    checks.check_devices(op, **{"value": call.value, **_tensors(call)})
    return call.value.new_empty(*call.query_codes.shape[:2], call.value.shape[2])


def _multiply_adds(shapes: Any) -> int:
    width = 1 if shapes.query_weight is None else shapes.query_weight[2]
    return (math.prod(shapes.query_codes) + math.prod(shapes.key_codes)) * shapes.value[2] * width


hash_codes = _backend.register(Operator("lsh_hash", _Hash, _fake_hash))
cumulate = _backend.register(
    Operator("lsh_cumulation", _Cumulation, _fake_cumulation, multiply_adds=_multiply_adds)
)

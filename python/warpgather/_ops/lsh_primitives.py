"""The operators behind `warpgather.lsh`."""

from __future__ import annotations

import math
from typing import Any, Collection, NamedTuple

import torch
from torch import Tensor

from warpgather import _backend
from warpgather._backend.operator import ByName, Gradients, Operator
from warpgather._ops import checks, lsh_arguments
from warpgather._ops.gradients import total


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


def _transposed(call: Any) -> Any:
    """Queries and keys change places."""
    return call._replace(
        query_codes=call.key_codes,
        key_codes=call.query_codes,
        query_weight=call.key_weight,
        key_weight=call.query_weight,
        query_mask=call.key_mask,
        key_mask=call.query_mask,
    )


def _backward(call: Any, gradients: Gradients, wanted: Collection[str]) -> ByName:
    """The sum is linear in each of its tensors, so each gradient is another such sum."""
    [gradient], found = gradients, {}
    if "value" in wanted:
        found["value"] = cumulate(*_transposed(call)._replace(value=gradient))
    pulls = call._replace(query_weight=gradient, key_weight=call.value)
    for name, sums, rows in (
        ("query_weight", pulls, call.key_weight),
        ("key_weight", _transposed(pulls), call.query_weight),
    ):
        if name in wanted:
            # A result has the dtype of the rows.
            dtype = torch.promote_types(call.query_weight.dtype, call.key_weight.dtype)
            found[name] = cumulate(*sums._replace(value=rows.to(dtype)))
    return found


def _tangent(call: Any, tangents: ByName) -> Tensor:
    terms = [cumulate(*call._replace(**{name: one})) for name, one in tangents.items()]
    return total(terms, call.value)


hash_codes = _backend.register(Operator("lsh_hash", _Hash, _fake_hash, results=2))
cumulate = _backend.register(
    Operator(
        "lsh_cumulation",
        _Cumulation,
        _fake_cumulation,
        backward=_backward,
        tangent=_tangent,
        multiply_adds=_multiply_adds,
    )
)

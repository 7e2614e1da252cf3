"""LSH attention."""

from __future__ import annotations

import math
from typing import Any, Collection, NamedTuple

import torch
from torch import Tensor

from warpgather import _backend, _torch, reference
from warpgather._backend.operator import ByName, Gradients, Operator
from warpgather._ops import checks, lsh_arguments, sharding
from warpgather._ops.gradients import record, register_passes, widened

_OP = "lsh_attention"
_LEAST_LENGTH = 1e-12  # As in torch.nn.functional.normalize.


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    query_mask: Tensor | None
    key_mask: Tensor | None
    signs: Tensor
    num_hashes: int
    code_bits: int
    normalize: bool


_Forward = record({**_Call.__annotations__, "keeps_sums": bool})
# The backward pass hashes again: the codes would take as much memory as query and key.
_Kept = record({**_Forward.__annotations__, "sums": Tensor})


@checks.public
def lsh_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    num_hashes: int = 64,
    code_bits: int = 9,
    normalize: bool = True,
    signs: Tensor | None = None,
) -> Tensor:
    """YOSO attention: each query sums the values of the keys whose hash codes collide with its own.

    It estimates, in time linear in the tokens, attention with the weights
    `(1 - angle(query, key) / pi) ** code_bits`. That is not softmax attention: a model has to be
    trained for it. The gradients of query and key are surrogates.

    `query`, `key` and `value` are each float32, float16 or bfloat16, or all float64, with any
    strides. Sums are never kept in 16 bits.

    Args:
        query: `[B, Nq, D]` or `[B, heads, Nq, D]`.
        key: `[B, Nk, D]` or `[B, heads, Nk, D]`.
        value: `[B, Nk, Dv]` or `[B, heads, Nk, Dv]`.
        query_mask: `[B, Nq]` or `[B, heads, Nq]`, of any dtype. Where it is 0 the token is absent:
            its data are never used, and its output and gradients are 0.
        key_mask: likewise, for keys and values.
        num_hashes: the estimate's error falls with its square root; the time grows with it.
        code_bits: more bits make the weights sharper. From 1 to 30.
        normalize: whether query, key and output are scaled to unit length.
        signs: what makes the hash random, as for `lsh.fast_hash`, with `B * heads` for its batch
            and D padded to a power of two of at least 32. By default each call draws its own.

    Returns:
        `[B, Nq, Dv]` or `[B, heads, Nq, Dv]`, contiguous, in the value's dtype.
    """
    if not (type(query) is Tensor and type(key) is Tensor and type(value) is Tensor):
        if checks.has_proxy(query, key, value):
            given = {"query_mask": query_mask, "key_mask": key_mask, "signs": signs}
            hashing = {"num_hashes": num_hashes, "code_bits": code_bits, "normalize": normalize}
            return checks.as_node(lsh_attention, query, key, value, **given, **hashing)
        checks.reject_non_tensors(_OP, query=query, key=key, value=value)
    num_hashes, code_bits = lsh_arguments.hashing(_OP, num_hashes, code_bits)
    if not isinstance(normalize, bool):
        raise TypeError(f"{_OP}: normalize must be a bool, but got {type(normalize).__name__}")
    lsh_arguments.check_axes(_OP, "query", query, may_have_heads=True)
    masks = lsh_arguments.int_masks(_OP, query_mask, key_mask)
    if signs is None:
        entries, width = math.prod(query.shape[:-2]), lsh_arguments.hash_width(query.shape[-1])
        signs = lsh_arguments.draw_signs(entries, width, num_hashes, code_bits, query.device)
    signs = lsh_arguments.int_signs(_OP, signs)
    if sharding.has_dtensor(query, key, value):
        options = {"num_hashes": num_hashes, "code_bits": code_bits, "normalize": normalize}
        return _sharded({"query": query, "key": key, "value": value}, masks, signs, options)
    if not _backend.has_kernels(query):
        checks.warn_once_of_reference(_OP, query.device)
        return reference.lsh_attention(
            query,
            key,
            value,
            query_mask=query_mask,
            key_mask=key_mask,
            num_hashes=num_hashes,
            code_bits=code_bits,
            normalize=normalize,
            signs=signs,
        )

    inputs = (query, key, value, *masks, signs, num_hashes, code_bits, normalize)
    records = torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad
    )
    return _passes.forward(*inputs, records and normalize)[0]


def _sharded(
    vectors: dict[str, Tensor], masks: tuple[Any, Any], signs: Tensor, options: dict[str, Any]
) -> Tensor:
    """By batch or heads. Masks and signs are small, so each process takes its part of the whole."""
    sharding.require_dtensor(_OP)
    query = vectors["query"]
    like = next(tensor for tensor in vectors.values() if sharding.has_dtensor(tensor))
    entries = query.shape[:-2]
    if signs.dim() != 4 or signs.shape[0] != math.prod(entries):
        raise RuntimeError(
            f"{_OP}: signs must have shape [{math.prod(entries)}, 3, parts, width], "
            f"but got {[*signs.shape]}"
        )
    extras = {"signs": sharding.whole(signs).unflatten(0, entries)}
    for name, mask in zip(("query_mask", "key_mask"), masks):
        if mask is not None:
            mask = sharding.whole(mask)
            lacks_heads = mask.dim() == len(entries) == 2
            extras[name] = mask[:, None].repeat(1, entries[1], 1) if lacks_heads else mask
    tensors = {**vectors, **{n: sharding.replicated(item, like) for n, item in extras.items()}}

    def local(*parts: Tensor) -> Tensor:
        named: dict[str, Any] = dict(zip(tensors, parts))
        named["signs"] = named["signs"].flatten(0, -4)
        return lsh_attention(**named, **options)

    splits = [sharding.Split([axis] * len(tensors), axis) for axis in range(len(entries))]
    return sharding.run(_OP, local, splits, tensors)


def _call_in(kept: Any) -> _Call:
    return _Call(*kept[: len(_Call._fields)])


def _backward(kept: Any, gradients: Gradients, wanted: Collection[str]) -> ByName:
    call, sums = _call_in(kept), kept.sums
    if call.normalize and not kept.keeps_sums:
        # The forward pass could not know that gradients would be wanted.
        detached = (tensor.detach() for tensor in call[:3])
        sums = _passes.forward(*detached, *call[3:], True)[1]
    return _passes.gradients(call, gradients[0], wanted, sums)


def _tangent(call: _Call, tangents: ByName) -> Tensor:
    _refuse_surrogates(tangents)
    change = _sums_for_queries(call, tangents["value"])
    if call.normalize:
        direction, length = _polar(_sums_for_queries(call, call.value))
        change = _across(direction, change) / length
    return change.to(call.value.dtype)


def _hessian(call: _Call, grad_output: Tensor, tangents: ByName, wanted: Collection[str]) -> ByName:
    """The sums are linear in the value, so only their normalisation has one."""
    _refuse_surrogates([*tangents, *wanted])
    if not call.normalize:
        return {"value": torch.zeros_like(call.value)}
    direction, length = _polar(_sums_for_queries(call, call.value))
    change, gradient = _sums_for_queries(call, tangents["value"]) / length, widened(grad_output)
    turn = _across(direction, change)
    bend = (
        turn * _dot(direction, gradient)
        + direction * _dot(turn, gradient)
        + _across(direction, gradient) * _dot(direction, change)
    )
    return {"value": _sums_for_keys(call, -bend / length).to(call.value.dtype)}


def _refuse_surrogates(names: Collection[str]) -> None:
    for name in ("query", "key"):
        if name in names:
            raise RuntimeError(
                f"{_OP}: the gradient of {name} is a surrogate, so forward mode and second "
                f"derivatives exist only for value, but one involves {name}. Detach query and key"
            )


def _sums_for_keys(call: _Call, rows: Tensor) -> Tensor:
    """Through the backward operator, which refuses derivatives for query and key."""
    rows = widened(rows)
    like = rows.new_zeros(()).expand(*call.key.shape[:-1], rows.shape[-1])
    plain = call._replace(value=like, normalize=False)
    return _passes.gradients(plain, rows, ["value"], rows.new_zeros(0))["value"]


def _sums_for_queries(call: _Call, rows: Tensor) -> Tensor:
    masks: dict[str, Any] = {"query_mask": call.key_mask, "key_mask": call.query_mask}
    return _sums_for_keys(call._replace(query=call.key, key=call.query, **masks), rows)


def _polar(sums: Tensor) -> tuple[Tensor, Tensor]:
    squares = _dot(sums, sums)
    length = squares.clamp(min=_LEAST_LENGTH**2).sqrt()
    return _torch.where(squares > _LEAST_LENGTH**2, sums / length, 0), length


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _across(direction: Tensor, vectors: Tensor) -> Tensor:
    return vectors - direction * _dot(direction, vectors)


def _fake(call: Any) -> tuple[Tensor, Tensor]:
    lsh_arguments.check_axes(_OP, "value", call.value, may_have_heads=True)
    checks.check_devices(_OP, **{n: t for n, t in call._asdict().items() if isinstance(t, Tensor)})
    shape = (*call.query.shape[:-1], call.value.shape[-1])
    real = torch.promote_types(call.value.dtype, torch.float32)
    sums = call.value.new_empty(shape if call.keeps_sums else 0, dtype=real)
    return call.value.new_empty(shape), sums


def _multiply_adds(shapes: Any) -> int:
    """Each hash adds each key's value to a bucket, and gives each query one bucket."""
    tokens = math.prod(shapes.query[:-1]) + math.prod(shapes.key[:-1])
    return shapes.num_hashes * tokens * shapes.value[-1]


def _backward_multiply_adds(shapes: Any, wanted: Collection[str]) -> int:
    widths = (1 if name == "value" else shapes.query[-1] for name in wanted)
    return _multiply_adds(shapes) * sum(widths)


_passes = register_passes(
    Operator(
        _OP,
        _Forward,
        _fake,
        results=2,
        bare_name=f"_{_OP}_forward",
        backward=_backward,
        tangent=lambda kept, tangents: (_tangent(_call_in(kept), tangents), None),
        keep=lambda call, results: (*call, results[1]),
        kept=_Kept,
        constants=lambda call, results: results[1:],
        multiply_adds=_multiply_adds,
    ),
    {name: f"wants_{name}" for name in ("query", "key", "value")},
    _tangent,
    _hessian,
    _backward_multiply_adds,
    call_type=_Call,
    extras=["sums"],
)

"""LSH attention: the function, its derivative, and its shapes for tracing."""

import math
from typing import Any

import torch
from torch import Tensor

from warpgather import _dispatch, _lsh_arguments, _native, _sharding, reference
from warpgather.onnx._defaults import offer_translations

_OP = "lsh_attention"
_TENSORS = ("query", "key", "value", "query_mask", "key_mask", "signs")
_traced = _native.ops.lsh_attention.default
_forward = _native.ops._lsh_attention_forward.default
_backward = _native.ops._lsh_attention_gradients.default
_bare = _dispatch.without_python_wrapper(_forward)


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
    _dispatch.reject_non_tensors(_OP, query=query, key=key, value=value)
    _lsh_arguments.check_integers(_OP, num_hashes=num_hashes, code_bits=code_bits)
    if not isinstance(normalize, bool):
        raise TypeError(f"{_OP}: normalize must be a bool, but got {type(normalize).__name__}")
    _lsh_arguments.check_axes(_OP, "query", query, may_have_heads=True)
    masks = _lsh_arguments.int_masks(_OP, query_mask, key_mask)
    if signs is None:
        entries, width = math.prod(query.shape[:-2]), _lsh_arguments.hash_width(query.shape[-1])
        signs = _lsh_arguments.draw_signs(entries, width, num_hashes, code_bits, query.device)
    signs = _lsh_arguments.int_signs(_OP, signs)
    if _sharding.has_dtensor(query, key, value):
        options = {"num_hashes": num_hashes, "code_bits": code_bits, "normalize": normalize}
        return _sharded({"query": query, "key": key, "value": value}, masks, signs, options)
    if not _dispatch.has_kernels(query):
        _dispatch.warn_once_of_reference(_OP, query.device)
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
    if torch.compiler.is_compiling() or _dispatch.is_jit_tracing():
        return _traced(*inputs, records and normalize)[0]
    if records or _dispatch.in_forward_mode():
        return _Eager.apply(*inputs, normalize)[0]
    return _bare(*inputs, False)[0]


def _sharded(
    vectors: dict[str, Tensor], masks: tuple[Any, Any], signs: Tensor, options: dict[str, Any]
) -> Tensor:
    """By batch or heads. Masks and signs are small, so each process takes its part of the whole."""
    query = vectors["query"]
    like = next(tensor for tensor in vectors.values() if _sharding.has_dtensor(tensor))
    entries = query.shape[:-2]
    if signs.dim() != 4 or signs.shape[0] != math.prod(entries):
        raise RuntimeError(
            f"{_OP}: signs must have shape [{math.prod(entries)}, 3, parts, width], "
            f"but got {[*signs.shape]}"
        )
    extras = {"signs": _sharding.whole(signs).unflatten(0, entries)}
    for name, mask in zip(("query_mask", "key_mask"), masks, strict=True):
        if mask is not None:
            mask = _sharding.whole(mask)
            lacks_heads = mask.dim() == len(entries) == 2
            extras[name] = mask[:, None].repeat(1, entries[1], 1) if lacks_heads else mask
    tensors = vectors | {name: _sharding.replicated(item, like) for name, item in extras.items()}

    def local(*parts: Tensor) -> Tensor:
        named: dict[str, Any] = dict(zip(tensors, parts, strict=True))
        return lsh_attention(**named | {"signs": named["signs"].flatten(0, -4)}, **options)

    splits = [_sharding.Split([axis] * len(tensors), axis) for axis in range(len(entries))]
    return _sharding.run(_OP, local, splits, tensors)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The backward pass hashes again: the codes would take as much memory as query and key.
    sums = output[1]
    ctx.save_for_backward(sums, *inputs[: len(_TENSORS)])
    *ctx.options, ctx.kept_sums = inputs[len(_TENSORS) :]
    ctx.mark_non_differentiable(sums)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad_output is None:
        return tuple(results)
    sums, *tensors = ctx.saved_tensors
    if ctx.options[-1] and not ctx.kept_sums:
        # A program that was traced without gradients is being trained.
        with torch.no_grad():
            sums = _forward(*tensors, *ctx.options, True)[1]
    wanted = ctx.needs_input_grad[:3]
    repeatable = torch.are_deterministic_algorithms_enabled()
    run = _dispatch.without_second_derivative(_OP, _backward)
    for slot, found in enumerate(
        run(grad_output, sums, *tensors, *ctx.options, *wanted, repeatable)
    ):
        results[slot] = found if wanted[slot] else None
    return tuple(results)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        outputs = _bare(*inputs)
        _save(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_gradients)


def _fake_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    offer_translations()
    # Only what decides the outputs is checked here; the kernel checks the rest when it runs.
    query, _, value, *_, keeps_sums = inputs
    _lsh_arguments.check_axes(_OP, "value", value, may_have_heads=True)
    _dispatch.check_devices(_OP, **dict(zip(_TENSORS, inputs, strict=False)))
    shape = (*query.shape[:-1], value.shape[-1])
    real = torch.promote_types(value.dtype, torch.float32)
    return value.new_empty(shape), value.new_empty(shape if keeps_sums else 0, dtype=real)


def _fake_backward(grad_output: Tensor, sums: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(
        tensor.new_empty(tensor.shape if wanted else 0)
        for tensor, wanted in zip(inputs[:3], inputs[-4:-1], strict=True)
    )


torch.library.register_fake(_traced, _fake_forward)
torch.library.register_fake(_forward, _fake_forward)
torch.library.register_fake(_backward, _fake_backward)
torch.library.register_autograd(_traced, _gradients, setup_context=_save)
_native.explain_missing_cuda(_traced, _forward, _backward)

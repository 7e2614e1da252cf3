"""The three primitives of LSH attention. They are bitwise repeatable.

A mask is `[B, N]`, of any dtype, and 0 marks a token as absent: its codes and data are never used.
Data may be float32, float16 and bfloat16 in any mix, or all float64, and have any strides.
"""

from __future__ import annotations

from torch import Tensor

from warpgather import _backend, reference
from warpgather._ops import checks, lsh_arguments, lsh_primitives

__all__ = ["cumulation", "fast_hash", "weighted_cumulation"]

_ANY_CODE = 2**31


def fast_hash(
    query: Tensor,
    key: Tensor,
    *,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    num_hashes: int = 64,
    code_bits: int = 9,
    signs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives each vector codes, which two vectors share the more often the smaller their angle is.

    Args:
        query: `[B, Nq, d]`, where d is a power of two. Lengths do not matter.
        key: `[B, Nk, d]`.
        query_mask: `[B, Nq]`. Absent tokens get the code 0.
        key_mask: `[B, Nk]`.
        num_hashes: F, the number of codes for each token.
        code_bits: from 1 to `min(d, 30)`.
        signs: `[B, 3, ceil(F / (d // code_bits)), d]`; positive counts as +1, and the rest as -1.
            By default they are drawn, with one call of `torch.randint` on the inputs' device.

    Returns:
        The codes of the queries and of the keys: int32 `[B, Nq, F]` and `[B, Nk, F]`.
    """
    op = "fast_hash"
    if type(query) is not Tensor and checks.has_proxy(query):
        given = {"query_mask": query_mask, "key_mask": key_mask, "signs": signs}
        return checks.as_node(
            fast_hash, query, key, **given, num_hashes=num_hashes, code_bits=code_bits
        )
    checks.reject_non_tensors(op, query=query, key=key)
    num_hashes, code_bits = lsh_arguments.hashing(op, num_hashes, code_bits)
    lsh_arguments.check_axes(op, "query", query)
    masks = lsh_arguments.int_masks(op, query_mask, key_mask)
    if signs is None:
        batch, _, width = query.shape
        signs = lsh_arguments.draw_signs(batch, width, num_hashes, code_bits, query.device)
    signs = lsh_arguments.int_signs(op, signs)
    if _backend.has_kernels(query):
        return lsh_primitives.hash_codes(
            query.detach(), key.detach(), *masks, signs, num_hashes, code_bits
        )
    checks.warn_once_of_reference(f"lsh.{op}", query.device)
    return reference.lsh.fast_hash(
        query,
        key,
        query_mask=query_mask,
        key_mask=key_mask,
        num_hashes=num_hashes,
        code_bits=code_bits,
        signs=signs,
    )


def cumulation(
    query_codes: Tensor,
    key_codes: Tensor,
    value: Tensor,
    *,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    capacity: int | None = None,
) -> Tensor:
    """`out[i] = sum_j c(i, j) * value[j]`, where c is the share of hashes in which i and j collide.

    Args:
        query_codes: int32 `[B, Nq, F]`.
        key_codes: int32 `[B, Nk, F]`.
        value: `[B, Nk, Dv]`.
        query_mask: `[B, Nq]`. Absent queries get a row of zeros.
        key_mask: `[B, Nk]`.
        capacity: a code that is negative, or not below this, collides with nothing. By default
            there is no upper limit; `2**code_bits` gives the same sums sooner.

    Returns:
        `[B, Nq, Dv]`, contiguous, in the value's dtype.
    """
    return _sum("cumulation", query_codes, key_codes, {}, value, query_mask, key_mask, capacity)


def weighted_cumulation(
    query_codes: Tensor,
    key_codes: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value: Tensor,
    *,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    capacity: int | None = None,
) -> Tensor:
    """`out[i] = sum_j c(i, j) * dot(query_weight[i], key_weight[j]) * value[j]`.

    The weights are `[B, Nq, Dw]` and `[B, Nk, Dw]`, and the rest is as for `cumulation`. The time
    is linear in the tokens, however many of them share a bucket.
    """
    weights = {"query_weight": query_weight, "key_weight": key_weight}
    return _sum(
        "weighted_cumulation",
        query_codes,
        key_codes,
        weights,
        value,
        query_mask,
        key_mask,
        capacity,
    )


def _sum(
    op: str,
    query_codes: Tensor,
    key_codes: Tensor,
    weights: dict[str, Tensor],
    value: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    capacity: int | None,
) -> Tensor:
    options = {"query_mask": query_mask, "key_mask": key_mask}
    if type(value) is not Tensor and checks.has_proxy(value):
        inputs = (query_codes, key_codes, *weights.values(), value)
        function = weighted_cumulation if weights else cumulation
        return checks.as_node(function, *inputs, **options, capacity=capacity)
    checks.reject_non_tensors(
        op, query_codes=query_codes, key_codes=key_codes, **weights, value=value
    )
    capacity = _ANY_CODE if capacity is None else lsh_arguments.integer(op, "capacity", capacity)
    masks = lsh_arguments.int_masks(op, query_mask, key_mask)
    pair = tuple(weights.values())
    if _backend.has_kernels(value):
        return lsh_primitives.cumulate(
            query_codes, key_codes, value, *(pair or (None, None)), *masks, capacity
        )
    checks.warn_once_of_reference(f"lsh.{op}", value.device, stacklevel=4)
    return getattr(reference.lsh, op)(
        query_codes, key_codes, *pair, value, **options, capacity=capacity
    )

"""The primitives of LSH attention, through a dense `[Nq, Nk]` matrix for each batch entry.

Where a sum is infinite, they may give NaN.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from warpgather import _torch

__all__ = ["cumulation", "fast_hash", "weighted_cumulation"]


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
    """What `warpgather.lsh.fast_hash` computes, with the same arguments."""
    batch, _, width = query.shape
    if width & (width - 1) or not 1 <= code_bits <= min(width, 30) or num_hashes < 1:
        raise RuntimeError(
            "fast_hash: the channels must be a power of two, code_bits from 1 to the lesser of "
            f"them and 30, and num_hashes positive, but got {width}, {code_bits} and {num_hashes}"
        )
    per_part = width // code_bits
    shape = (batch, 3, -(-num_hashes // per_part), width)
    if signs is None:
        signs = torch.randint(0, 2, shape, dtype=torch.int32, device=query.device)
    _require_shape("fast_hash", "signs", signs, shape)
    _require_shape("fast_hash", "key", key, (batch, key.shape[1], width))
    factors = 2 * (signs[:, :, None] > 0).float() - 1
    places = torch.tensor([1 << bit for bit in range(code_bits)], device=query.device)

    def codes(vectors: Tensor, present: Tensor) -> Tensor:
        rotated = vectors.detach().float()[:, :, None]
        for step in range(3):
            rotated = _hadamard(rotated * factors[:, step])
        bits = (rotated[..., : per_part * code_bits] > 0).flatten(2)[..., : num_hashes * code_bits]
        numbers = (bits.unflatten(2, (num_hashes, code_bits)) * places).sum(3)
        return _torch.where(present, numbers, 0).int()

    return (
        codes(query, _present("fast_hash", "query_mask", query_mask, query)),
        codes(key, _present("fast_hash", "key_mask", key_mask, key)),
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
    """What `warpgather.lsh.cumulation` computes, with the same arguments."""
    rows = _widened(value)
    shares = _collisions("cumulation", query_codes, key_codes, rows, query_mask, key_mask, capacity)
    return _sum_of_rows(shares, shares != 0, rows).to(value.dtype)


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
    """What `warpgather.lsh.weighted_cumulation` computes, with the same arguments."""
    op = "weighted_cumulation"
    rows = _widened(value)
    shares = _collisions(op, query_codes, key_codes, rows, query_mask, key_mask, capacity)
    channels = query_weight.shape[-1]
    _require_shape(op, "query_weight", query_weight, (*query_codes.shape[:2], channels))
    _require_shape(op, "key_weight", key_weight, (*key_codes.shape[:2], channels))
    # The weights of an absent token must not reach a gradient, even if they are NaN.
    asks = _torch.where(_present(op, "query_mask", query_mask, query_codes), query_weight, 0)
    answers = _torch.where(_present(op, "key_mask", key_mask, key_codes), key_weight, 0)
    dots = _product(asks.to(rows.dtype), answers.to(rows.dtype).transpose(-1, -2))
    linked = shares != 0
    return _sum_of_rows(_torch.where(linked, shares * dots, 0), linked, rows).to(value.dtype)


def _hadamard(vectors: Tensor) -> Tensor:
    """Unnormalised. The order of the stages decides the rounding, and so some bits of the codes."""
    width = vectors.shape[-1]
    half = width // 2
    while half:
        pairs = vectors.unflatten(-1, (width // half // 2, 2, half))
        low, high = pairs[..., 0, :], pairs[..., 1, :]
        vectors = torch.stack([low + high, low - high], -2).flatten(-3)
        half //= 2
    return vectors


def _collisions(
    op: str,
    query_codes: Tensor,
    key_codes: Tensor,
    value: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    capacity: int | None,
) -> Tensor:
    """`[B, Nq, Nk]`, in the value's dtype: the share of the hashes on which a pair agrees."""
    batch, queries, hashes = query_codes.shape
    _require_shape(op, "key_codes", key_codes, (batch, key_codes.shape[1], hashes))
    _require_shape(op, "value", value, (*key_codes.shape[:2], value.shape[-1]))
    largest = (2**31 if capacity is None else capacity) - 1

    def by_hash(codes: Tensor, present: Tensor, unmatched: int) -> Tensor:
        counts = present & (codes >= 0) & (codes <= largest)
        return _torch.where(counts, codes, unmatched).permute(2, 0, 1).contiguous()

    rows = by_hash(query_codes, _present(op, "query_mask", query_mask, query_codes), -1)
    columns = by_hash(key_codes, _present(op, "key_mask", key_mask, key_codes), -2)
    narrowest = torch.uint8 if hashes < 256 else torch.int32
    matches = value.new_zeros(batch, queries, value.shape[1], dtype=narrowest)
    for index in range(hashes):
        matches += rows[index, :, :, None] == columns[index, :, None]
    return matches.to(value.dtype) / max(hashes, 1)


def _sum_of_rows(factors: Tensor, linked: Tensor, rows: Tensor) -> Tensor:
    """`factors @ rows`, but an element that is not finite reaches only the sums linked to it."""
    finite = rows.isfinite()
    spoilt = _product(linked.float(), (~finite).float()) > 0
    return _torch.where(spoilt, math.nan, _product(factors, _torch.where(finite, rows, 0)))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In the operands' own dtype, even under autocast."""
    with _torch.without_autocast(left.device.type):
        return left @ right


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _present(op: str, name: str, mask: Tensor | None, tokens: Tensor) -> Tensor:
    """`[..., N, 1]` for tokens of `[..., N, D]`. Heads may share a mask of `[B, N]`."""
    if mask is None:
        return tokens.new_ones(*tokens.shape[:-1], 1, dtype=torch.bool)
    if (mask.dim(), tokens.dim()) == (2, 4):
        mask = mask[:, None].expand(-1, tokens.shape[1], -1)
    _require_shape(op, name, mask, tokens.shape[:-1])
    return mask[..., None] != 0


def _require_shape(op: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"{op}: {name} must have shape {[*shape]}, but got {[*tensor.shape]}")

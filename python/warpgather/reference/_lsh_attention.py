"""LSH attention and its expectation, through a dense `[Nq, Nk]` matrix for each head."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _torch
from warpgather.reference import lsh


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
    """What `warpgather.lsh_attention` computes, with the same arguments."""

    def collisions(queries: Tensor, keys: Tensor) -> Tensor:
        channels = query.shape[-1]
        padding = (0, max(32, 1 << (channels - 1).bit_length()) - channels)
        # The hash sees the vectors as given: normalising would round them.
        given = (F.pad(tensor, padding).flatten(0, -3) for tensor in (query, key))
        codes = lsh.fast_hash(*given, num_hashes=num_hashes, code_bits=code_bits, signs=signs)
        shares = lsh._collisions("lsh_attention", *codes, keys.flatten(0, -3), None, None, None)
        return shares.view(*queries.shape[:-1], keys.shape[-2])

    masks = (query_mask, key_mask)
    return _attend("lsh_attention", collisions, query, key, value, masks, code_bits, normalize)


def lsh_expectation(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    code_bits: int = 9,
    normalize: bool = True,
) -> Tensor:
    """What `lsh_attention` tends to as its hashes grow, gradients included.

    A pair counts with the chance that all bits of its codes agree, `(1 - angle / pi) ** code_bits`.
    Without `normalize`, query and key are taken to be of unit length.
    """

    def chances(queries: Tensor, keys: Tensor) -> Tensor:
        angles = lsh._product(queries, keys.transpose(-1, -2)).clamp(-1, 1).acos()
        return (1 - angles / math.pi) ** code_bits

    masks = (query_mask, key_mask)
    return _attend("lsh_expectation", chances, query, key, value, masks, code_bits, normalize)


def _attend(
    op: str,
    affinity: Callable[[Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: tuple[Tensor | None, Tensor | None],
    code_bits: int,
    normalize: bool,
) -> Tensor:
    if query.dim() not in (3, 4):
        raise RuntimeError(f"{op}: query must have 3 or 4 axes, but has {query.dim()}")
    lsh._require_shape(op, "key", key, (*query.shape[:-2], key.shape[-2], query.shape[-1]))
    lsh._require_shape(op, "value", value, (*key.shape[:-1], value.shape[-1]))
    asks = lsh._present(op, "query_mask", masks[0], query)
    answers = lsh._present(op, "key_mask", masks[1], key)
    queries = _torch.where(asks, lsh._widened(query), 0)
    keys, values = (_torch.where(answers, lsh._widened(tensor), 0) for tensor in (key, value))
    if normalize:
        queries, keys = F.normalize(queries, dim=-1), F.normalize(keys, dim=-1)
    matrix = _torch.where(
        asks & answers.transpose(-1, -2), affinity(queries.detach(), keys.detach()), 0
    )
    output = _Surrogate.apply(matrix, queries, keys, values, code_bits / 2)
    output = F.normalize(output, dim=-1) if normalize else output
    return _torch.where(asks, output, 0).to(value.dtype)


class _Surrogate(torch.autograd.Function):
    """`matrix @ value`, as if an element changed by `slope` times itself with its dot product."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, query: Tensor, key: Tensor, value: Tensor, slope: float
    ) -> Tensor:
        ctx.save_for_backward(matrix, query, key, value)
        ctx.slope = slope
        return lsh._sum_of_rows(matrix, matrix != 0, value)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        matrix, query, key, value = ctx.saved_tensors
        linked = matrix != 0
        pulls = _torch.where(linked, matrix * lsh._product(grad_output, value.transpose(-1, -2)), 0)
        return (
            None,
            ctx.slope * lsh._sum_of_rows(pulls, linked, key),
            ctx.slope * lsh._sum_of_rows(pulls.transpose(-1, -2), linked.transpose(-1, -2), query),
            lsh._sum_of_rows(matrix.transpose(-1, -2), linked.transpose(-1, -2), grad_output),
            None,
        )

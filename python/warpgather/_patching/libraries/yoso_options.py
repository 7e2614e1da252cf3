"""What YOSO models can ask for beyond `lsh_attention`: a Gaussian hash, and a dense backward."""

from __future__ import annotations

from typing import Any, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import lsh, reference
from warpgather._ops.lsh_arguments import hash_width

_LEAST_WIDTH = 32  # The model pads narrower heads with zeros.


def attend(
    query: Tensor, key: Tensor, value: Tensor, present: Tensor, config: Mapping[str, Any]
) -> Tensor:
    """The sums, not normalised, of `[B, heads, N, D]` under a mask of `[B, N]`."""
    mask = present.repeat_interleave(query.shape[1], 0)
    inputs = (tensor.flatten(0, 1) for tensor in (query, key, value))
    return _Sums.apply(*inputs, mask, config).view(value.shape)


def _codes(query: Tensor, key: Tensor, config: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    entries, _, channels = query.shape
    hashes, bits = config["num_hash"], config["hash_code_len"]
    if config["use_fast_hash"]:
        padded = (F.pad(tensor, (0, hash_width(channels) - channels)) for tensor in (query, key))
        return lsh.fast_hash(*padded, num_hashes=hashes, code_bits=bits)

    planes = torch.randn(entries, max(channels, _LEAST_WIDTH), hashes * bits, device=query.device)
    places = 2 ** torch.arange(bits, dtype=torch.int32, device=query.device)

    def codes(vectors: Tensor) -> Tensor:
        sides = vectors @ planes[:, :channels].to(vectors.dtype) > 0
        return (sides.unflatten(2, (hashes, bits)) * places).sum(3, dtype=torch.int32)

    return codes(query), codes(key)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, config: Mapping[str, Any]
    ) -> Tensor:
        codes = _codes(query, key, config)
        ctx.save_for_backward(query, key, value, mask, *codes)
        ctx.bits, ctx.hashed_backward = config["hash_code_len"], config["lsh_backward"]
        return lsh.cumulation(*codes, value, query_mask=mask, key_mask=mask, capacity=2**ctx.bits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("YOSO's gradients are surrogates, so there is no second derivative")
        query, key, value, mask, of_query, of_key = ctx.saved_tensors
        masks = {"query_mask": mask, "key_mask": mask}
        if not ctx.hashed_backward:
            leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
            with torch.enable_grad():
                dense = reference.lsh_expectation(
                    *leaves, **masks, code_bits=ctx.bits, normalize=False
                )
            return *torch.autograd.grad(dense, leaves, grad), None, None

        options, slope = {**masks, "capacity": 2**ctx.bits}, ctx.bits / 2
        sums = [
            lambda: slope * lsh.weighted_cumulation(of_query, of_key, grad, value, key, **options),
            lambda: (
                slope * lsh.weighted_cumulation(of_key, of_query, value, grad, query, **options)
            ),
            lambda: lsh.cumulation(of_key, of_query, grad, **options),
        ]
        wanted = zip(sums, ctx.needs_input_grad)
        return *(compute() if needed else None for compute, needed in wanted), None, None

"""Brings the arguments of LSH attention and its primitives into the forms that the kernels take."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops import checks

_ROUNDS = 3
_LEAST_WIDTH = 32
_MOST_HASHES = 2**16
_MOST_ELEMENTS = 2**48


def hash_width(channels: int) -> int:
    width = _LEAST_WIDTH
    while width < channels:
        width *= 2
    return width


def draw_signs(
    batch: int, width: int, num_hashes: int, code_bits: int, device: torch.device
) -> Tensor:
    """0 for -1 and 1 for +1. Nothing is drawn for numbers that the kernel is going to refuse."""
    is_valid = 1 <= code_bits <= width and 1 <= num_hashes <= _MOST_HASHES
    parts = -(-num_hashes // (width // code_bits)) if is_valid else 0
    return torch.randint(0, 2, (batch, _ROUNDS, parts, width), dtype=torch.int32, device=device)


def integer(op: str, name: str, argument: Any) -> Any:
    """NumPy's count too."""
    if type(argument) is not int and not isinstance(argument, _torch.SymInt):
        if isinstance(argument, (bool, Tensor)) or not hasattr(argument, "__index__"):
            raise TypeError(f"{op}: {name} must be an int, but got {type(argument).__name__}")
        argument = operator.index(argument)
    if not -(2**63) <= argument < 2**63:
        raise RuntimeError(f"{op}: {name} must fit in 64 bits, but got {argument}")
    return argument


def hashing(op: str, num_hashes: Any, code_bits: Any) -> tuple[int, int]:
    return integer(op, "num_hashes", num_hashes), integer(op, "code_bits", code_bits)


def check_axes(op: str, name: str, tensor: Tensor, may_have_heads: bool = False) -> None:
    """For what must be known before the kernel's own checks: the shapes of signs and results."""
    if tensor.dim() != 3 and not (may_have_heads and tensor.dim() == 4):
        expected = "3 axes, or 4 with heads" if may_have_heads else "3 axes"
        raise RuntimeError(f"{op}: {name} must have {expected}, but has {tensor.dim()}")
    # Drawing signs for such a batch could take minutes. Traced sizes must not gain a guard.
    elements = 0 if _torch.is_compiling() else tensor.numel()
    if isinstance(elements, int) and elements > _MOST_ELEMENTS:
        raise RuntimeError(
            f"{op}: {name} must have at most 2^48 elements, but has shape {[*tensor.shape]}"
        )


def int_masks(op: str, query_mask: Any, key_mask: Any) -> tuple[Tensor | None, Tensor | None]:
    def converted(name: str, mask: Any) -> Tensor | None:
        if mask is None:
            return None
        checks.reject_non_tensors(op, **{name: mask})
        return mask if mask.dtype == torch.int32 else mask.bool().int()

    queries = converted("query_mask", query_mask)
    return queries, queries if key_mask is query_mask else converted("key_mask", key_mask)


def int_signs(op: str, signs: Any) -> Tensor:
    checks.reject_non_tensors(op, signs=signs)
    return signs if signs.dtype == torch.int32 else (signs > 0).int()

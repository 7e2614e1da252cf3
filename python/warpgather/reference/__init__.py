"""The operators in plain PyTorch: their specification, and the oracle of the tests. Slow."""

from warpgather.reference import lsh
from warpgather.reference._dcn import dcn
from warpgather.reference._lsh_attention import lsh_attention, lsh_expectation
from warpgather.reference._max_pool2d import max_pool2d
from warpgather.reference._sampling import (
    deformable_aggregation,
    geometric_kernel_attn,
    ms_deform_attn,
)

__all__ = [
    "dcn",
    "deformable_aggregation",
    "geometric_kernel_attn",
    "lsh",
    "lsh_attention",
    "lsh_expectation",
    "max_pool2d",
    "ms_deform_attn",
]

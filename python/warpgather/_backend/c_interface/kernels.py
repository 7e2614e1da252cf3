"""The kernel of each schema, by its name."""

from __future__ import annotations

from typing import Any, Callable

from warpgather._backend.c_interface import dcn, lsh, max_pool2d, sampling
from warpgather._backend.c_interface.call import on_its_device

_KERNELS: dict[str, Callable[..., Any]] = {
    "ms_deform_attn": sampling.ms_deform_attn,
    "_ms_deform_attn_gradients": sampling.ms_deform_attn_gradients,
    "geometric_kernel_attn": sampling.geometric_kernel_attn,
    "_geometric_kernel_attn_gradients": sampling.geometric_kernel_attn_gradients,
    "dcn": dcn.forward,
    "_dcn_gradients": dcn.gradients,
    "deformable_aggregation": sampling.deformable_aggregation,
    "_deformable_aggregation_gradients": sampling.deformable_aggregation_gradients,
    "lsh_attention": lsh.attention,
    "_lsh_attention_gradients": lsh.attention_gradients,
    "lsh_hash": lsh.hash_codes,
    "lsh_cumulation": lsh.cumulation,
    "max_pool2d": max_pool2d.forward,
    "_max_pool2d_gradient": max_pool2d.gradient,
}
KERNELS = {name: on_its_device(kernel) for name, kernel in _KERNELS.items()}

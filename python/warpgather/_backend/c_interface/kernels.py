"""The kernel of each schema, by its name."""

from __future__ import annotations

from typing import Any, Callable

import torch

from warpgather._backend.c_interface import dcn, lsh, max_pool2d, sampling


def _on_its_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(first: torch.Tensor, *others: Any) -> Any:
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device_of(first):
                return kernel(first, *others)
        return kernel(first, *others)

    return run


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
KERNELS = {name: _on_its_device(kernel) for name, kernel in _KERNELS.items()}

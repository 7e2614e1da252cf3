"""What peers have in common: their geometry, torch.compile, and bare extensions."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.interface import Call, Case, Peer, Prepare

BATCH_STEP = 64


def geometry(case: Case) -> tuple[Tensor, Tensor]:
    return case.constants["spatial_shapes"], case.constants["level_start_index"]


def with_geometry(function: Callable[..., Tensor], case: Case) -> Callable[..., Tensor]:
    """For the usual argument order: value, shapes, starts, and the rest."""
    shapes, starts = geometry(case)
    return lambda value, *rest: function(value, shapes, starts, *rest)


def form(case: Case, in_16_bits: str) -> str:
    return "" if case.inputs[0].dtype == torch.float32 else in_16_bits


def eager_and_compiled(name: str, prepare: Prepare, compiled_name: str = "") -> list[Peer]:
    """Two peers, from one that is written in plain PyTorch."""

    def prepare_compiled(case: Case) -> list[Call]:
        return [replace(call, function=_compiled(call.function)) for call in prepare(case)]

    compiled_name = compiled_name or f"{name} compiled"
    return [Peer(name, lambda: prepare), Peer(compiled_name, lambda: prepare_compiled)]


def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # Or dynamo would give up after a few shapes.
    # The backward pass is timed by running it again, which donated buffers forbid.
    import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    return torch.compile(function, fullgraph=True, dynamic=False)


class _Extension(torch.autograd.Function):
    """Autograd for a bare pair of kernels, whose backward gives a gradient for each input."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.backward_kernel = backward
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_kernel(*ctx.saved_tensors, grad_output.contiguous())


def differentiable(forward: Callable[..., Tensor], backward: Any) -> Callable[..., Tensor]:
    """`backward` takes the inputs, and then the output's gradient."""

    def run(*inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(*inputs)
        return _Extension.apply(forward, backward, *inputs)

    return run


def extension(
    case: Case, forward: Any, backward: Any, forward_tail: Any, backward_tail: Any
) -> Callable[..., Tensor]:
    return differentiable(
        with_geometry(lambda *inputs: forward(*inputs, *forward_tail), case),
        with_geometry(lambda *inputs: backward(*inputs, *backward_tail), case),
    )


def queries_for_a_block(queries: int, most: int) -> int:
    """For the kernels of DCNv4, whose blocks must divide the `queries` of one image.

    A block that spans two images samples the wrong one, and a partial block aborts the process.
    """
    return max(count for count in range(1, max(most, 1) + 1) if queries % count == 0)

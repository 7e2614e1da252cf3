"""One gradient for a table that several aggregations read, in place of one each and their sum.

Each aggregation adds a link to a chain of autograd nodes that ends at the table. In the backward
pass the gradient travels along that chain, where no one else sees it, and each link adds its
aggregation's terms in place. A link saves nothing. It has a stub for each tensor that it needs,
and its aggregation sends those as the stubs' gradients. So nothing outlasts a backward pass, and a
pass through one aggregation touches the graph of no other.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._backend.c_interface import glue, sampling
from warpgather._ops.gradients import Passes

_MOST_LINKS = 64  # Or a table that is kept for many steps would make each slower than the last.
_NAMES = ("features", "locations", "weights")


class _Chain:
    def __init__(self, table: Tensor) -> None:
        key, chains = id(table), _chains
        self.table = weakref.ref(table, lambda _: chains.pop(key, None))
        self.node = table.grad_fn  # A change in place, or `detach_`, gives it another.
        self.last: Tensor | None = None
        self.links = 0


_chains: dict[int, _Chain] = {}


def offer(table: Tensor) -> None:
    """For one that several layers are likely to read. For a single one, a chain is slower."""
    if table.requires_grad:
        _chains[id(table)] = _Chain(table)


def aggregate(passes: Passes, call: Any) -> Tensor | None:
    """None, unless the call records a gradient of a table that was offered."""
    table, locations, weights = call[:3]
    chain = _chains.get(id(table))
    if (
        chain is None
        or not torch.is_grad_enabled()
        or not _backend.in_memory(table, locations, weights)
        or chain.node is not table.grad_fn
        or locations.dim() != 5
    ):
        return None
    before = table if chain.links % _MOST_LINKS == 0 else chain.last
    # Copies, since a link has no saved tensors whose versions autograd would check.
    copies = (one.clone() if isinstance(one, Tensor) else one for one in call[3:])
    geometry = type(call)(None, None, None, *copies)
    shapes = (*locations.shape[:2], table.shape[2]), locations.shape, weights.shape
    dtypes = table.dtype, locations.dtype, weights.dtype
    chain.last, *stubs = _Link.apply(before, geometry, tuple(zip(shapes, dtypes)))
    chain.links += 1
    output = _Aggregation.apply(table, locations, weights, passes, geometry, *stubs)
    return output.view_as(output)  # So that a hook on its node sees no stubs.


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, before: Tensor, geometry: Any, stubs: Any) -> tuple[Tensor, ...]:
        ctx.geometry, ctx.shape = geometry, before.shape
        ctx.set_materialize_grads(False)
        return tuple(
            torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=before.device)
            for shape, dtype in ((before.shape, before.dtype), *stubs)
        )

    @staticmethod
    def backward(ctx: Any, total: Any, grad_output: Any, locations: Any, weights: Any) -> Any:
        if grad_output is not None:
            adds = total is not None
            total = total if adds else glue.on_huge_pages(grad_output.new_empty(ctx.shape))
            call = ctx.geometry._replace(features=total, locations=locations, weights=weights)
            sampling.write_feature_gradient(grad_output, adds, *call)
        return total, None, None


class _Aggregation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.passes, ctx.geometry = inputs[3:5]
        _torch.save_for_backward(ctx, inputs[:3])
        ctx.may_change = [_torch.is_view_of_leaf(one) for one in inputs[1:3]]
        ctx.set_materialize_grads(False)
        return ctx.passes.forward(*inputs[:3], *ctx.geometry[3:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        call = ctx.geometry._replace(**dict(zip(_NAMES, ctx.saved_tensors)))
        wanted = [name for name, flag in zip(_NAMES, ctx.needs_input_grad) if flag]
        # A gradient that is recorded or transformed goes straight to the table.
        is_chained = not torch.is_grad_enabled() and _backend.in_memory(grad_output, *call[:3])
        wanted = wanted[1:] if is_chained else wanted
        found = ctx.passes.gradients(call, grad_output, wanted) if wanted else {}
        gradients = (*map(found.get, _NAMES), None, None)
        if not is_chained:
            return (*gradients, None, None, None)
        # An optimizer in a hook may update a leaf before the link has run.
        samples = (one.clone() if flag else one for one, flag in zip(call[1:3], ctx.may_change))
        return (*gradients, grad_output, *samples)

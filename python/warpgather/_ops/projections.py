"""The projections around an attention layer's kernel, with as few launches as they allow.

Only a plain `nn.Linear` is looked into. One that is wrapped, quantised or hooked is called.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from warpgather import _backend, _torch
from warpgather._ops import linears
from warpgather._ops.linears import Stack

NAMES = ("value_proj", "sampling_offsets", "attention_weights")
OUTPUT = "output_proj"
# Recording a product in Python takes the host longer, and so does stacking parameters that need no
# cast. So many rows repay that on the device.
_MANY_ROWS = 16384
_PLAIN = (Tensor, nn.Parameter)
_LINEAR = (nn.Linear.forward, F.linear)


class Projected(NamedTuple):
    """The first three are in the order of NAMES."""

    value: Any
    offsets: Any
    logits: Any
    packed: Tensor | None = None
    """The one product that has both offsets and logits, if there was one."""
    owns_value: bool = False
    """Whether no one else has seen the value, so that it may be overwritten."""
    of_output: Stack | None = None
    """For `project_output`, if its parameters have been cast with the others."""


def project(
    layer: Any, queries: Any, pixels: Any, order: Sequence[str] = NAMES, packs: bool = True
) -> Projected:
    """Projections are called in that order, since a wrapped one may draw random numbers.

    The value of a layer that has no projection for it is the pixels.
    """
    parts = {name: getattr(layer, name) for name in order}
    found: dict[str, Any] = {}
    packed = of_output = None
    is_direct = _backend.in_memory(queries, pixels) and (nn.Linear.forward, F.linear) == _LINEAR
    of_value = _parameters(parts.get(NAMES[0])) if is_direct else ()
    if is_direct:
        narrow = _torch.autocast_dtype("cuda" if queries.is_cuda else "cpu")
        fewest_rows = _MANY_ROWS if narrow is None or torch.is_grad_enabled() else 0
        copies = linears.Copies(narrow or queries.dtype)
        of_pixels = of_queries = None
        if _has_rows(pixels, fewest_rows) and _fit(pixels, of_value, narrow, queries.dtype):
            of_pixels = copies.stack(of_value), pixels, copies.of(pixels)
        if _has_rows(queries, fewest_rows):
            both = (*_parameters(parts[NAMES[1]]), *_parameters(parts[NAMES[2]]))
            if len(both) == 4 and _fit(queries, both, narrow, queries.dtype):
                of_queries = copies.stack(both), queries, copies.of(queries)
                # A projection that is not plain might change this one before it is used.
                last = _parameters(getattr(layer, OUTPUT, None)) if of_value else ()
                of_output = (
                    copies.stack(last) if _fit(queries, last, narrow, queries.dtype) else None
                )
        copies.run()
        if of_queries:
            samples = linears.products(*of_queries, packs)
            if packs:
                packed = samples[0]
                samples = packed.split_with_sizes(of_queries[0].widths, -1)
            found.update(zip(NAMES[1:], samples))
        if of_pixels:
            [found[NAMES[0]]] = linears.products(*of_pixels)
    for name in order:
        if name not in found:
            found[name] = parts[name](pixels if name == NAMES[0] else queries)
    value = found.get(NAMES[0], pixels)
    return Projected(value, found[NAMES[1]], found[NAMES[2]], packed, bool(of_value), of_output)


def project_output(layer: Any, projected: Projected, attended: Tensor) -> Tensor:
    stack = projected.of_output
    if stack is None or type(attended) is not Tensor or attended.dtype == torch.float64:
        return layer.output_proj(attended)
    operand = attended
    if attended.dtype != stack.weight.dtype:
        operand = attended.detach().to(stack.weight.dtype)
    return linears.products(stack, attended, operand)[0]


def _parameters(part: Any) -> Sequence[Tensor]:
    """The weight and the bias of one that need not be called, or else nothing."""
    if type(part) is not nn.Linear or "forward" in vars(part) or _torch.has_hooks(part):
        return ()
    both = part.weight, part.bias
    is_plain = type(both[0]) in _PLAIN and type(both[1]) in _PLAIN
    return both if is_plain and not has_torch_function(both) else ()


def _has_rows(input: Tensor, count: int) -> bool:
    return input.numel() >= count * input.shape[-1]


def _fit(
    input: Tensor, parameters: Sequence[Tensor], narrow: torch.dtype | None, own: torch.dtype
) -> bool:
    """Whether their layers would compute in autocast's dtype, or without one in `own`."""
    if not parameters or not _backend.in_memory(input, *parameters):
        return False
    dtype = parameters[0].dtype
    for weight, bias in zip(parameters[::2], parameters[1::2]):
        if (
            weight.shape != (*bias.shape, input.shape[-1])
            or not weight.dtype == bias.dtype == dtype
        ):
            return False
    if narrow is None:
        return dtype == input.dtype == own
    return torch.float64 not in (dtype, input.dtype)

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
_PACKED = "both"
# Recording a product in Python takes the host longer, and so does stacking parameters that need no
# cast. So many rows repay that on the device.
_MANY_ROWS = 16384
_CAST = (torch.float32, torch.bfloat16, torch.float16)  # By autocast.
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

    `packs` is for callers in which offsets and logits get a gradient together or not at all. The
    value of a layer that has no projection for it is the pixels.
    """
    parts = {name: getattr(layer, name) for name in order}
    found: dict[str, Any] = {}
    owns_value = False
    if _backend.in_memory(queries, pixels) and (nn.Linear.forward, F.linear) == _LINEAR:
        of_value = _parameters(parts.get(NAMES[0]))
        found, owns_value = _products(layer, queries, pixels, of_value, packs), bool(of_value)
    for name in order:
        if name not in found:
            found[name] = parts[name](pixels if name == NAMES[0] else queries)
    value, samples = found.get(NAMES[0], pixels), (found[NAMES[1]], found[NAMES[2]])
    return Projected(value, *samples, found.get(_PACKED), owns_value, found.get(OUTPUT))


def _products(
    layer: Any, queries: Tensor, pixels: Tensor, of_value: Sequence[Tensor], packs: bool
) -> dict[str, Any]:
    """Those that are better not called, by name; and for the output, its `Stack`."""
    narrow, own = _torch.autocast_dtype("cuda" if queries.is_cuda else "cpu"), queries.dtype
    fewest_rows = 0 if packs and narrow is not None else _MANY_ROWS
    copies = linears.Copies(narrow or own)
    calls: dict[str, tuple[Stack, Tensor, Tensor]] = {}
    found: dict[str, Any] = {}
    if _has_rows(pixels, fewest_rows) and _fit(pixels, of_value, narrow, own):
        calls[NAMES[0]] = copies.stack(of_value), pixels, copies.of(pixels)
    if _has_rows(queries, fewest_rows):
        of_offsets, of_logits = (_parameters(getattr(layer, name)) for name in NAMES[1:])
        both = (*of_offsets, *of_logits)
        if len(both) == 4 and _fit(queries, both, narrow, own):
            stacks = {_PACKED: both} if packs else {NAMES[1]: of_offsets, NAMES[2]: of_logits}
            operand = copies.of(queries)
            calls.update({n: (copies.stack(one), queries, operand) for n, one in stacks.items()})
            # A projection that is not plain might change this one before it is used.
            of_output = _parameters(getattr(layer, OUTPUT, None)) if of_value else ()
            if _fit(queries, of_output, narrow, own):
                found[OUTPUT] = copies.stack(of_output)
    copies.run()
    found.update({name: linears.product(*call) for name, call in calls.items()})
    if _PACKED in found:
        found.update(zip(NAMES[1:], found[_PACKED].split_with_sizes(calls[_PACKED][0].widths, -1)))
    return found


def project_output(layer: Any, projected: Projected, attended: Tensor) -> Tensor:
    stack = projected.of_output
    if stack is None or type(attended) is not Tensor or attended.dtype == torch.float64:
        return layer.output_proj(attended)
    operand = attended
    if attended.dtype != stack.weight.dtype:
        operand = attended.detach().to(stack.weight.dtype)
    return linears.product(stack, attended, operand)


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
    if not parameters:
        return False
    dtype, device = parameters[0].dtype, input.device
    for one in parameters:
        if one.dtype != dtype or one.device != device or one.layout != torch.strided:
            return False
    for weight, bias in zip(parameters[::2], parameters[1::2]):
        if weight.shape != (*bias.shape, input.shape[-1]) or bias.numel() == 0:
            return False
    if narrow is None:
        return dtype == input.dtype == own
    return dtype in _CAST and input.dtype in _CAST

"""torch.jit.trace freezes sizes that pass through `torch.as_tensor` or `int`.

Frozen shapes or starts would fit in the table of a larger image too, and give wrong numbers there.
A graph does not show reliably what is frozen. So if the example's levels fill its table, the trace
checks in each run that they still do.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._backend.operator import Operator


class Filling(NamedTuple):
    """How the example's levels fill its table."""

    pixels: int
    order: list[int] | None  # That of the levels in the table, if their starts are given.


def geometry_of(operator: Operator, inputs: Sequence[Any]) -> tuple[Any, Any]:
    """A sampler's shapes and starts. Each is a tensor, a flat list or None."""
    call = operator.arguments(*inputs)
    shapes, starts = (getattr(call, name) for name in operator.geometry)
    return (
        call.shape_list if shapes is None else shapes,
        call.start_list if starts is None else starts,
    )


def filling_of(operator: Operator, inputs: Sequence[Any]) -> Filling | None:
    """For the forward pass of a sampler, whose first input is its table."""
    if not operator.geometry or "grad_output" in operator.arguments._fields:
        return None
    with _torch.without_jit_tracing():
        sides, starts = map(_numbers, geometry_of(operator, inputs))
        areas = [height * width for height, width in zip(sides[::2], sides[1::2])]
        pixels = sum(areas)
        if not areas or len(sides) % 2 or inputs[0].shape[1:2] != (pixels,):
            return None
    if len(starts) != len(areas):
        return Filling(pixels, None)
    order = sorted(range(len(starts)), key=starts.__getitem__)
    packed = list(itertools.accumulate((areas[level] for level in order[:-1]), initial=0))
    return Filling(pixels, order if sorted(starts) == packed else None)


def _numbers(given: Any) -> list[Any]:
    if isinstance(given, Tensor):
        return [] if given.is_meta else given.flatten().tolist()
    return list(given or ())


def held(operator: Operator, inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs of a call under torch.jit.trace. An export to ONNX has nodes of its own."""
    filling = filling_of(operator, inputs)
    if filling is None:
        return inputs
    table, (shapes, starts) = inputs[0], geometry_of(operator, inputs)
    if not isinstance(shapes, Tensor):
        return table.view(table.shape[0], filling.pixels, *table.shape[2:]), *inputs[1:]
    if _torch.is_input_of_trace(shapes) or shapes.dtype not in (torch.int32, torch.int64):
        return inputs
    areas = shapes.reshape(-1, 2).prod(1)
    fits = areas.sum() == table.shape[1]
    if filling.order is not None:
        with _torch.without_jit_tracing():
            order = torch.tensor(filling.order, device=shapes.device)
            if not isinstance(starts, Tensor):
                starts = torch.tensor(starts, device=shapes.device)
        if starts.device == shapes.device and not _torch.is_input_of_trace(starts):
            areas, starts = (one.flatten().index_select(0, order) for one in (areas, starts))
            fits = fits & (areas.cumsum(0) - areas == starts).all()
    # The kernels refuse sides of 0. Raising here would have to wait for a GPU.
    checked, slot = list(inputs), operator.arguments._fields.index("spatial_shapes")
    checked[slot] = shapes * fits.to(shapes.dtype)
    return checked

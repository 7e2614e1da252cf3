"""torch.jit.trace freezes sizes that pass through `torch.as_tensor` or `int`.

Frozen levels would fit in the table of a larger image too, and give wrong numbers there. So a trace
whose frozen levels fill the example's table is made to fail on any other number of pixels.
"""

from __future__ import annotations

from typing import Any, Sequence

from warpgather import _torch
from warpgather._backend.operator import Operator


def filled_pixels(operator: Operator, inputs: Sequence[Any]) -> int | None:
    """Those of a sampler's table, which is its first input, if the levels have just as many."""
    if not operator.geometry or "grad_output" in operator.arguments._fields:
        return None
    call = operator.arguments(*inputs)
    sides, tensor = call.shape_list, call.spatial_shapes
    with _torch.without_jit_tracing():
        if tensor is not None:
            sides = [] if tensor.is_meta else tensor.flatten().tolist()
        pixels = sum(height * width for height, width in zip(sides[::2], sides[1::2]))
        return pixels if call[0].shape[1:2] == (pixels,) else None


def is_constant(handle: Any) -> bool:
    """Whether a value of a TorchScript graph depends on none of its inputs."""
    waiting = [handle]
    seen: set[int] = set()
    while waiting:
        node = waiting.pop().node()
        if node.kind() == "prim::Param" or list(node.blocks()):
            return False
        sources = {one.unique(): one for one in node.inputs() if one.unique() not in seen}
        seen.update(sources)
        waiting += sources.values()
    return True


def held(operator: Operator, inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs of a call under torch.jit.trace. An export to ONNX has a check of its own."""
    pixels = filled_pixels(operator, inputs)
    if pixels is None:
        return inputs
    table, shapes = inputs[0], operator.arguments(*inputs).spatial_shapes
    if shapes is not None and not is_constant(_torch.traced_value(shapes)):
        return inputs
    return (table.view(table.shape[0], pixels, *table.shape[2:]), *inputs[1:])

"""Runs an operator on DTensors: each process computes its own part, by the operator's rules.

PyTorch's `register_sharding` would do if its cache told calls apart by their flags and lists, and
if it could refuse to cut between heads unevenly.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from warpgather import _torch


class Split(NamedTuple):
    """One way in which an operator's work can be shared."""

    inputs: Sequence[int | None]
    """The axis along which each is cut. None: all need the whole, and its gradient is their sum."""
    output: int
    units: int | None = None
    """How many heads or the like there are, if all processes must get equally many."""


def has_dtensor(*arguments: Any) -> bool:
    """Without importing torch.distributed, which some builds lack."""
    for item in arguments:
        is_subclass = type(item) is not Tensor and isinstance(item, Tensor)
        if is_subclass and hasattr(type(item), "device_mesh"):
            return True
    return False


def require_dtensor(op: str) -> None:
    if not _torch.HAS_DTENSOR:
        raise _torch.too_old(f"{op}: a DTensor", "2.5")


def whole(geometry: Any) -> Any:
    return geometry.full_tensor() if has_dtensor(geometry) else geometry


def replicated(tensor: Tensor, like: Any) -> Tensor:
    """A DTensor that has the first process's numbers everywhere."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh = like.device_mesh
    return distribute_tensor(tensor.clone(), mesh, [Replicate()] * mesh.ndim)


def run(
    op: str, local: Callable[..., Any], splits: Sequence[Split], tensors: Mapping[str, Any]
) -> Any:
    """`local` takes this process's parts of the tensors, and returns a tensor or a tuple."""
    require_dtensor(op)
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = _common_mesh(op, tensors)
    inputs = list(tensors.values())
    chosen = _choose(splits, inputs, mesh)
    parts = []
    for slot, tensor in enumerate(inputs):
        axes = [split and split.inputs[slot] for split in chosen]
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        of_gradient = [
            Partial() if split and axis is None else placement
            for split, axis, placement in zip(chosen, axes, placements)
        ]
        parts.append(tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient))

    def assembled(part: Tensor) -> Tensor:
        placements = [Shard(split.output) if split else Replicate() for split in chosen]
        if all(split is None or split.units is not None for split in chosen):
            return DTensor.from_local(part, mesh, placements)
        shape = _whole_shape(part, chosen, inputs, mesh)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)

    result = local(*parts)
    return tuple(map(assembled, result)) if isinstance(result, tuple) else assembled(result)


def _common_mesh(op: str, tensors: Mapping[str, Any]) -> Any:
    first = next(name for name, tensor in tensors.items() if has_dtensor(tensor))
    mesh = tensors[first].device_mesh
    for name, tensor in tensors.items():
        if not has_dtensor(tensor) or tensor.device_mesh != mesh:
            found = f"one on {tensor.device_mesh}" if has_dtensor(tensor) else "a plain tensor"
            raise RuntimeError(
                f"{op}: {name} must be a DTensor on {mesh} like {first}, but got {found}"
            )
    return mesh


def _choose(splits: Sequence[Split], inputs: Sequence[Any], mesh: Any) -> list[Split | None]:
    """For each axis of the mesh, the split that leaves the most data where it is, if any does."""
    from torch.distributed.tensor import Shard

    chosen: list[Split | None] = []
    for dimension in range(mesh.ndim):
        best, most = None, 0
        for split in splits:
            cuts = [(t, axis) for t, axis in zip(inputs, split.inputs) if axis is not None]
            sharing = [mesh.size(index) for index, one in enumerate(chosen) if one is split]
            is_even = (split.units or 0) % math.prod([*sharing, mesh.size(dimension)]) == 0
            # Parts of inputs that disagree could agree, and hide the error from the kernel.
            if is_even and _agree(cuts, split):
                kept = sum(t.numel() for t, axis in cuts if t.placements[dimension] == Shard(axis))
                best, most = (split, kept) if kept > most else (best, most)
        chosen.append(best)
    return chosen


def _agree(cuts: Sequence[tuple[Tensor, int]], split: Split) -> bool:
    if any(axis >= tensor.dim() for tensor, axis in cuts):
        return False
    sizes = [tensor.shape[axis] for tensor, axis in cuts]
    if split.units:
        return all(size % split.units == 0 for size in sizes)
    return all(size == sizes[0] for size in sizes)


def _whole_shape(
    part: Tensor, chosen: Sequence[Split | None], inputs: Sequence[Tensor], mesh: Any
) -> list[int]:
    shape = list(part.shape)
    for dimension, split in enumerate(chosen):
        if split and split.units is not None:
            shape[split.output] *= mesh.size(dimension)
        elif split:
            pairs = zip(inputs, split.inputs)
            shape[split.output] = next(t.shape[axis] for t, axis in pairs if axis is not None)
    return shape


def size(tensor: Tensor, axis: int) -> int:
    """1 for an axis that is missing, which the kernel is going to report."""
    return tensor.shape[axis] if axis < tensor.dim() else 1


def attention(
    op: str,
    function: Callable[..., Tensor],
    shapes: Any,
    starts: Any,
    tensors: Mapping[str, Tensor],
) -> Tensor:
    """The tensors are a value, locations, weights and perhaps reference points."""
    shapes, starts = whole(shapes), whole(starts)

    def local(value: Tensor, *samples: Tensor) -> Tensor:
        return function(value, shapes, *samples, level_start_index=starts)

    count = len(tensors)
    batch, queries = Split((0, 0, 0, 0)[:count], 0), Split((None, 1, 1, 1)[:count], 1)
    heads = Split((2, 2, 2, None)[:count], 2, size(tensors["value"], 2))
    return run(op, local, [batch, heads, queries], tensors)

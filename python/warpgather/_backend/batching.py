"""`torch.vmap`: the mapped axis is folded into one that the kernel has."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from warpgather._backend.operator import Operator


def run_mapped(
    operator: Operator, run: Callable[..., Any], call: Any, axes: Mapping[str, int], size: int
) -> tuple[Any, Any]:
    """`axes` has the mapped axis of each tensor that has one. Returns results and their axes."""
    if any(name in axes for name in operator.geometry):
        return _one_by_one(run, call, axes, size)

    # Folding into the queries saves a copy of the table for each element.
    table = operator.shared_table(call) if operator.shared_table else None
    axis, whole = (1, [table]) if table is not None and table not in axes else (0, [])
    stacked = {
        name: _stacked(tensor, axes.get(name), size, axis)
        for name, tensor in call._asdict().items()
        if name not in (*operator.geometry, *whole) and _has_batch(tensor, name in axes)
    }
    results = run(*call._replace(**{n: t.flatten(axis, axis + 1) for n, t in stacked.items()}))
    sizes = next(iter(stacked.values())).shape[axis : axis + 2]

    def unfolded(result: Tensor) -> tuple[Tensor, int | None]:
        return (result.unflatten(axis, sizes), axis) if _has_batch(result) else (result, None)

    if isinstance(results, Tensor):
        return unfolded(results)
    tensors, result_axes = zip(*map(unfolded, results))
    return tensors, result_axes


def _has_batch(item: Any, is_mapped: bool = False) -> bool:
    """A result that was not asked for has one empty axis."""
    return isinstance(item, Tensor) and item.dim() - is_mapped > 1


def _stacked(tensor: Tensor, source: int | None, size: int, target: int) -> Tensor:
    if source is None:
        return tensor.expand(size, *tensor.shape).movedim(0, target)
    return tensor.movedim(source, target)


def _one_by_one(
    run: Callable[..., Any], call: Any, axes: Mapping[str, int], size: int
) -> tuple[Any, Any]:
    results = [
        run(*call._replace(**{n: getattr(call, n).select(axis, index) for n, axis in axes.items()}))
        for index in range(size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results))), (0,) * len(results[0])

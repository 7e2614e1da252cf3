"""What the sampling operators share. Their calls start with a table, locations and weights."""

from __future__ import annotations

import math
from typing import Any, Callable, Collection, Sequence

from torch import Tensor

from warpgather._ops import checks


def fake_output(op: str, call: Any, ranks: Sequence[int], geometry: Collection[str]) -> Tensor:
    """`ranks` are the numbers of axes of the table and the locations."""
    for name, tensor, rank in zip(call._fields, call, ranks):
        if tensor.dim() != rank:
            raise RuntimeError(f"{op}: {name} must have {rank} axes, but has {tensor.dim()}")
    tensors = {
        name: tensor
        for name, tensor in call._asdict().items()
        if isinstance(tensor, Tensor) and not (name in geometry and tensor.device.type == "cpu")
    }
    checks.check_devices(op, **tensors)
    table = call[0]
    return table.new_empty(table.shape[0], call.locations.shape[1], math.prod(table.shape[2:]))


def backward_multiply_adds(forward: Callable[[Any], int]) -> Callable[..., int]:
    """The scatter into the table is as much work as the forward pass, and so is all the rest."""

    def count(call: Any, wanted: Collection[str]) -> int:
        return forward(call) * len({name == call._fields[0] for name in wanted})

    return count

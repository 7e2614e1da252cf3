"""A case's float64 results, computed in parts: the references keep every corner of every sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.interface import Case
from warpgather._accuracy import output_and_gradients


def in_parts(
    reference: Callable[..., Tensor], case: Case, queries_at_once: int
) -> tuple[Tensor, list[Tensor]]:
    """The output and the three gradients. An anchor counts as a query."""
    table, locations, weights = case.inputs
    shapes = case.constants["spatial_shapes"]
    output = torch.zeros_like(case.grad_output, dtype=torch.float64)
    gradients = [torch.zeros_like(tensor, dtype=torch.float64) for tensor in case.inputs]
    for index in range(len(table)):
        image = slice(index, index + 1)
        for first in range(0, locations.shape[1], queries_at_once):
            part = image, slice(first, first + queries_at_once)
            output[part], grad_table, gradients[1][part], gradients[2][part] = output_and_gradients(
                lambda table, *samples: reference(table, shapes, *samples),
                (table[image].double(), locations[part].double(), weights[part].double()),
                case.grad_output[part],
            )
            gradients[0][image] += grad_table
    return output, gradients

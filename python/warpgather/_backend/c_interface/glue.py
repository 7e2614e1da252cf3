"""The kernels around the operators, which eager calls reach through C on any PyTorch.

They check nothing. Their tensors are `in_memory`, on one device, and not empty.
"""

from __future__ import annotations

from struct import Struct
from typing import Sequence

import torch
from torch import Tensor

from warpgather._backend.c_interface.call import TYPES, Call, on_its_device
from warpgather._backend.libraries import core

# The structs of src/glue.
_MAP_COPY = Struct("P4qP4q4q").pack
_ANCHOR_SOFTMAX = Struct("P6qP6qP6qP6qB7x").pack
_MASKED_ROWS = Struct("PPqq?7x").pack
_COLUMN_SUMS = Struct("PPPqqiB3x").pack
_NO_SAMPLES = (0,) * 7
# A part of a column's sum is one round of loads for a block. With 128 the GPU is full.
_PART_ROWS, _MOST_PARTS = 256, 128


def _view(tensor: Tensor) -> tuple[int, ...]:
    """The stride of an axis of one element is arbitrary, and must not disturb alignment."""
    return tensor.data_ptr(), *[s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride())]


@on_its_device
def copy_maps(table: Tensor, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Each is `[B, N, C, pixels]`, in the table's dtype."""
    copies = b"".join(_MAP_COPY(*_view(a), *_view(b), *a.shape) for a, b in zip(sources, targets))
    call = Call("feature_maps_format", "features", table)
    call.run_glue(core.warpgather_host_copy_maps, copies, len(sources), table.element_size())


@on_its_device
def anchor_softmax(
    logits: Tensor, factors: Tensor | None, weights: Tensor, grad_logits: Tensor | None = None
) -> None:
    """Writes the dense `weights`; or, with their gradient in their place, that of the logits."""
    softmax = _ANCHOR_SOFTMAX(
        *_view(logits),
        *(_NO_SAMPLES if factors is None else (*_view(factors), 0, 0)),
        *(_NO_SAMPLES if grad_logits is None else _view(grad_logits)),
        weights.data_ptr(),
        *logits.shape,
        TYPES.index(logits.dtype),
    )
    call = Call("deformable_aggregation", "weights", logits)
    call.run_glue(core.warpgather_host_anchor_softmax, softmax)


@on_its_device
def mask_rows(table: Tensor, mask: Tensor, marks_padding: bool) -> None:
    """In place. Both are contiguous, and the mask has the table's first axes."""
    count = mask.numel()
    row_bytes = table.numel() // count * table.element_size()
    rows = _MASKED_ROWS(table.data_ptr(), mask.data_ptr(), count, row_bytes, marks_padding)
    Call("MSDeformAttn", "value", table).run_glue(core.warpgather_host_mask_rows, rows)


@on_its_device
def column_sums(matrix: Tensor) -> Tensor:
    """In float32, of a contiguous matrix on a GPU, in float32 or 16 bits."""
    rows, columns = matrix.shape
    parts = min(-(-rows // _PART_ROWS), _MOST_PARTS)
    call = Call("MSDeformAttn", "grad_output", matrix)
    sums = call.empty((columns,), torch.float32)
    partial_sums = sums if parts == 1 else call.empty((parts, columns), torch.float32)
    addresses = matrix.data_ptr(), sums.data_ptr(), partial_sums.data_ptr()
    arguments = _COLUMN_SUMS(*addresses, rows, columns, parts, TYPES.index(matrix.dtype))
    call.run_glue(core.warpgather_host_column_sums, arguments)
    return sums


def on_huge_pages(tensor: Tensor) -> Tensor:
    """For a result that has just been allocated."""
    if not tensor.is_cuda:
        size = tensor.numel() * tensor.element_size()
        core.warpgather_host_ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor

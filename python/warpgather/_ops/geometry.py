"""Level shapes and starts, which may come as tensors or as Python sequences."""

from __future__ import annotations

import operator
from typing import Any, List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops.checks import can_read_sizes

Shapes = Union[Tensor, Sequence[Sequence[int]]]
Starts = Union[Tensor, Sequence[int]]
CameraShapes = Union[Tensor, Sequence[Shapes]]
CameraStarts = Union[Tensor, Sequence[Starts]]
# An operator's two arguments for one of them: the tensor, or else the flat list.
TensorOrList = Tuple[Optional[Tensor], Optional[List[int]]]


def split_shapes(op: str, shapes: Any) -> TensorOrList:
    if isinstance(shapes, Tensor):
        return shapes, None
    try:
        flat = [side for height, width in shapes for side in (height, width)]
    except (TypeError, ValueError):
        raise TypeError(
            f"{op}: spatial_shapes must be a tensor or a sequence of (height, width) pairs, "
            f"but got {shapes!r}"
        ) from None
    tensor, numbers = _split(op, "spatial_shapes", flat)
    return None if tensor is None else tensor.view(-1, 2), numbers


def split_starts(op: str, starts: Any) -> TensorOrList:
    if starts is None or isinstance(starts, Tensor):
        return starts, None
    try:
        flat = list(starts)
    except TypeError:
        raise TypeError(
            f"{op}: level_start_index must be a tensor or a sequence of integers, "
            f"but got {starts!r}"
        ) from None
    return _split(op, "level_start_index", flat)


def split_camera_shapes(op: str, shapes: Any, locations: Tensor) -> TensorOrList:
    if isinstance(shapes, Tensor):
        return shapes, None
    try:
        _check_nesting(op, "spatial_shapes", shapes, locations)
        flat = [side for scales in shapes for height, width in scales for side in (height, width)]
    except (TypeError, ValueError):
        raise TypeError(
            f"{op}: spatial_shapes must be a tensor, or a sequence of (height, width) pairs for "
            f"each camera, but got {shapes!r}"
        ) from None
    tensor, numbers = _split(op, "spatial_shapes", flat)
    return None if tensor is None else tensor.view(len(shapes), -1, 2), numbers


def split_camera_starts(op: str, starts: Any, locations: Tensor) -> TensorOrList:
    if starts is None or isinstance(starts, Tensor):
        return starts, None
    try:
        _check_nesting(op, "start_index", starts, locations)
    except TypeError:
        raise TypeError(
            f"{op}: start_index must be a tensor, or a sequence of integers for each camera, "
            f"but got {starts!r}"
        ) from None
    tensor, numbers = _split(op, "start_index", [start for scales in starts for start in scales])
    return None if tensor is None else tensor.view(len(starts), -1), numbers


def _check_nesting(op: str, name: str, cameras: Any, locations: Tensor) -> None:
    """The kernel gets a flat list, and so cannot."""
    if can_read_sizes() and locations.dim() == 5 and locations.shape[3] != len(cameras):
        raise RuntimeError(
            f"{op}: {name} must have the {locations.shape[3]} cameras of locations, "
            f"but has {len(cameras)}"
        )
    counts = [len(cameras[camera]) for camera in range(len(cameras))]
    if len(set(counts)) > 1:
        raise RuntimeError(
            f"{op}: {name} must have as many scales in each camera, but has {counts}"
        )


def integers(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """As `torch.tensor`, but without a copy from the host, which would wait for the device. Nor
    does it leave a constant in a graph that is being traced, so sizes may be symbolic."""
    return torch.stack([torch.full((), one, dtype=torch.int64, device=device) for one in numbers])


def miscounts(shapes: Any, pixels: Any) -> bool:
    """Whether the levels have another number of pixels, as far as the host can tell."""
    if isinstance(shapes, Tensor) or isinstance(pixels, Tensor):
        return False
    total = 0
    for height, width in shapes:
        if isinstance(height, Tensor) or isinstance(width, Tensor):
            return False
        total += height * width
    # Some versions of torch.compile can branch on a symbolic size, but not call `bool` on it.
    return True if total != pixels else False  # noqa: SIM210


def point_counts(op: str, counts: Any) -> list[int] | None:
    if counts is None:
        return None
    # They decide the shapes of other arguments, so reading a tensor would mean waiting for it.
    # Under torch.jit.trace they may be sizes, whose sum the weights pin.
    if not isinstance(counts, Sequence) or (
        any(isinstance(count, Tensor) for count in counts) and can_read_sizes()
    ):
        raise TypeError(
            f"{op}: points_per_level must be a sequence of Python integers, but got {counts!r}"
        )
    return [_as_integer(op, "points_per_level", count) for count in counts]


def _split(op: str, name: str, numbers: list[Any]) -> TensorOrList:
    for number in numbers:
        if type(number) is not int:
            break
    else:
        return None, numbers

    # Sizes are tensors under torch.jit.trace, and so are the items of an iterated tensor. Reading
    # them would freeze the trace, or wait for the device.
    devices = [number.device for number in numbers if isinstance(number, Tensor)]
    if devices:
        tensors = [
            number.to(devices[0], non_blocking=devices[0].type != "cpu")
            if isinstance(number, Tensor)
            else torch.full((), _as_integer(op, name, number), device=devices[0])
            for number in numbers
        ]
        return torch.stack(tensors), None
    return None, [_as_integer(op, name, number) for number in numbers]


def _as_integer(op: str, name: str, number: Any) -> Any:
    if isinstance(number, (int, _torch.SymInt)):
        return number
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{op}: {name} must hold integers, but holds {number!r}") from None

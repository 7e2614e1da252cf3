"""The sampling operators' arguments, as the exporter passes them in the order of their schemas."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

from warpgather.onnx import _graph
from warpgather.onnx._graph import INT64, Size, Value, describe

Numbers = Sequence[Size]  # A tensor has no axes.


class Level(NamedTuple):
    height: Size
    width: Size
    start: Size


@dataclass
class _Sampling:
    name: str
    table: Value
    locations: Value
    weights: Value
    spatial_shapes: Value | None
    start_index: Value | None
    shape_list: Numbers | None
    start_list: Numbers | None

    def shapes_tensor(self, *axes: int) -> Value:
        return _as_tensor(self.spatial_shapes, self.shape_list, *axes, 2)

    def starts_tensor(self, *axes: int) -> Value | None:
        return None if self._is_packed() else _as_tensor(self.start_index, self.start_list, *axes)

    def output_shape(self) -> list[int | None]:
        channels = self.table.shape[2:]
        return [
            self.table.shape[0],
            self.locations.shape[1],
            None if None in channels else math.prod(channels),
        ]

    def _is_packed(self) -> bool:
        return self.start_index is None and self.start_list is None

    def _levels(self, count: int) -> list[Level]:
        sides = _as_sizes(self.spatial_shapes, self.shape_list, 2 * count)
        heights, widths = sides[::2], sides[1::2]
        if self._is_packed():
            starts: list[Size] = [0]
            for height, width in zip(heights[:-1], widths[:-1]):
                starts.append(_graph.total(starts[-1], _graph.product(height, width)))
        else:
            starts = _as_sizes(self.start_index, self.start_list, count)
        levels = [Level(*level) for level in zip(heights, widths, starts)]
        for level in levels:
            self._check_fit(level)
        return levels

    def _check_fit(self, level: Any) -> None:
        (height, width, start), pixels = level, self.table.shape[1]
        if not all(isinstance(number, int) for number in (*level, pixels)):
            return
        if min(height, width) < 1 or not 0 <= start <= pixels - height * width:
            raise ValueError(
                f"{self.name}: spatial_shapes and the starts must describe maps within the "
                f"{pixels} pixels, but one is {height}x{width} from pixel {start}"
            )

    def _fixed_axes(self, first: int, last: int, meaning: str) -> list[int]:
        axes = list(self.weights.shape[first:last])
        if not all(isinstance(axis, int) for axis in axes):
            raise ValueError(
                f"{self.name}: export to ONNX needs fixed numbers of {meaning}, "
                f"but weights has shape {describe(self.weights.shape)}"
            )
        return axes

    # The kernels check the arguments of eager calls. A Reshape would accept too much.
    def _check_shape(self, name: str, tensor: Value, expected: Sequence[Any]) -> None:
        if len(tensor.shape) != len(expected) or any(
            isinstance(found, int) and isinstance(wanted, int) and found != wanted
            for found, wanted in zip(tensor.shape, expected)
        ):
            raise ValueError(
                f"{self.name}: {name} must have shape {describe(expected)}, "
                f"but got {describe(tensor.shape)}"
            )

    def _check_geometry(self, starts_name: str, *axes: int) -> None:
        for name, tensor, numbers, expected in (
            ("spatial_shapes", self.spatial_shapes, self.shape_list, (*axes, 2)),
            (starts_name, self.start_index, self.start_list, axes),
        ):
            if tensor is not None:
                self._check_shape(name, tensor, expected)
            elif numbers is not None and len(numbers) != math.prod(expected):
                raise ValueError(
                    f"{self.name}: {name} must have shape {[*expected]} to suit weights, "
                    f"but has {len(numbers)} numbers"
                )


@dataclass
class Attention(_Sampling):
    """Deformable attention, or geometric kernel attention."""

    points_per_level: Sequence[int] | None = None
    discrete: bool = False
    softmax: bool = False
    reference_points: Value | None = None

    def __post_init__(self) -> None:
        rows = (self.table.shape[0], self.locations.shape[1], self.table.shape[2])
        if self.points_per_level is None:
            self._check_shape("weights", self.weights, (*rows, *self.locations.shape[3:5]))
            levels, points = self._fixed_axes(3, 5, "levels and points")
            self.counts = [points] * levels
        else:
            self.counts = list(self.points_per_level)
            self._check_shape("weights", self.weights, (*rows, sum(self.counts)))
        self._check_shape("locations", self.locations, (*self.weights.shape, 2))
        self._check_geometry("level_start_index", len(self.counts))
        if (references := self.reference_points) is not None:
            forms = [(count, numbers) for count in (1, len(self.counts)) for numbers in (2, 4)]
            if tuple(references.shape[2:]) not in forms:
                raise ValueError(
                    f"{self.name}: reference_points must have shape [batch, queries, 1 or "
                    f"{len(self.counts)}, 2 or 4], but got {describe(references.shape)}"
                )

    def levels(self) -> list[Level]:
        return self._levels(len(self.counts))

    def owners(self) -> list[int]:
        """The level of each sample."""
        return [level for level, points in enumerate(self.counts) for _ in range(points)]

    def rows(self) -> list[Size]:
        """Batch, queries and heads."""
        return [_graph.size(self.weights, axis) for axis in range(3)]


@dataclass
class Aggregation(_Sampling):
    def __post_init__(self) -> None:
        points = (self.table.shape[0], *self.locations.shape[1:4])
        self._check_shape("locations", self.locations, (*points, 2))
        self._check_shape("weights", self.weights, (*points, "scales", "groups"))
        self.cameras, self.scales, self.groups = self._fixed_axes(
            3, 6, "cameras, scales and groups"
        )
        self._check_geometry("start_index", self.cameras, self.scales)

    def levels(self) -> list[Level]:
        return self._levels(self.cameras * self.scales)


def _as_sizes(tensor: Any, numbers: Numbers | None, count: int) -> list[Size]:
    if numbers is not None:
        return [one if isinstance(one, int) else _graph.reshape(one, 1) for one in numbers]
    flat = _graph.reshape(_graph.cast(tensor, INT64), count)
    return [_graph.select(flat, 0, [index]) for index in range(count)]


def _as_tensor(tensor: Any, numbers: Numbers | None, *axes: int) -> Value:
    if numbers is None:
        return tensor
    return _graph.reshape(_graph.vector(*_as_sizes(None, numbers, len(numbers))), *axes)

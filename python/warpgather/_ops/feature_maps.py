"""Between a backbone's feature maps and the flat table that deformable aggregation reads."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._ops import checks
from warpgather._ops.geometry import integers

_OP = "feature_maps_format"


@checks.public
def feature_maps_format(feature_maps: Sequence[Any], inverse: bool = False) -> list[Any]:
    """Flattens the feature maps of several cameras, or takes them apart again. Differentiable.

    Args:
        feature_maps: a `[B, N, C, H, W]` tensor for each of L scales. Cameras of different sizes
            come as a sequence of such sequences, one for each group of cameras.
        inverse: takes what this function returns, and ignores the starts in it. It reads the
            shapes on the host, and so waits for the GPU if they are there.

    Returns:
        `[features, spatial_shapes, start_index]`: `[B, S, C]` with rows in the order of camera,
        scale, y and x, and int64 `[N, L, 2]` and `[N, L]` on the same device. With `inverse`, a
        list of groups of consecutive cameras with equal sizes, each a list of L views.
    """
    if checks.has_proxy(feature_maps):
        return checks.as_node(feature_maps_format, feature_maps, inverse)
    if not isinstance(feature_maps, (list, tuple)) or not feature_maps:
        raise TypeError(
            f"{_OP}: feature_maps must be a list or tuple that is not empty, but got "
            f"{_describe(feature_maps)}"
        )
    if inverse:
        return _taken_apart(*_checked_triple(feature_maps))

    is_nested = isinstance(feature_maps[0], (list, tuple))
    groups = feature_maps if is_nested else [feature_maps]
    _check_groups(groups, is_nested)
    # On the CPU, autocast would refuse to join tensors of the other 16-bit dtype.
    with _torch.without_autocast("cpu"):
        tables = [
            torch.cat([maps.flatten(3).transpose(2, 3) for maps in group], 2).flatten(1, 2)
            for group in groups
        ]
        features = tables[0] if len(tables) == 1 else torch.cat(tables, 1)
    shapes = torch.cat([_shapes_of(group) for group in groups])
    areas = shapes[..., 0] * shapes[..., 1]
    starts = areas.flatten().cumsum(0).view_as(areas) - areas
    return [features.contiguous(), shapes, starts]


def _shapes_of(group: Sequence[Tensor]) -> Tensor:
    sides = integers([side for maps in group for side in maps.shape[3:]], group[0].device)
    return sides.view(1, -1, 2).expand(group[0].shape[1], -1, -1)


def _describe(argument: Any) -> str:
    if isinstance(argument, Tensor):
        return f"{argument.dtype} {[*argument.shape]} on {argument.device}"
    if isinstance(argument, (list, tuple)):
        return f"a {type(argument).__name__} of {len(argument)}"
    return type(argument).__name__


def _check_groups(groups: Sequence[Any], is_nested: bool) -> None:
    scales = max(len(groups[0]), 1)
    for number, group in enumerate(groups):
        name = f"feature_maps[{number}]" if is_nested else "feature_maps"
        if not isinstance(group, (list, tuple)) or len(group) != scales:
            raise TypeError(
                f"{_OP}: {name} must be a list or tuple of {scales} scales, but got "
                f"{_describe(group)}"
            )
        for scale, maps in enumerate(group):
            if not isinstance(maps, Tensor) or maps.dim() != 5:
                raise (RuntimeError if isinstance(maps, Tensor) else TypeError)(
                    f"{_OP}: {name}[{scale}] must be a tensor of shape [batch, cameras, channels, "
                    f"height, width], but got {_describe(maps)}"
                )
            first = groups[0][0]
            sizes = (first.shape[0], group[0].shape[1], first.shape[2])
            if maps.device != first.device or (checks.can_read_sizes() and maps.shape[:3] != sizes):
                raise RuntimeError(
                    f"{_OP}: {name}[{scale}] must have the batch, cameras and channels {[*sizes]} "
                    f"on {first.device}, but got {_describe(maps)}"
                )


def _checked_triple(triple: Sequence[Any]) -> tuple[Tensor, list[list[list[int]]]]:
    features, shapes = triple[0], triple[1] if len(triple) == 3 else None
    if not (
        isinstance(features, Tensor)
        and isinstance(shapes, Tensor)
        and (features.dim(), shapes.shape[2:]) == (3, (2,))
        and shapes.dtype in (torch.int32, torch.int64)
    ):
        raise TypeError(
            f"{_OP}: with inverse=True, feature_maps must be features [batch, pixels, channels], "
            "int32 or int64 spatial_shapes [cameras, scales, 2] and start_index, but got "
            + ", ".join(map(_describe, triple))
        )
    cameras = shapes.tolist()
    sides = [shape for scales in cameras for shape in scales]
    pixels = sum(height * width for height, width in sides)
    if pixels != features.shape[1] or any(min(shape) < 1 for shape in sides):
        raise RuntimeError(
            f"{_OP}: spatial_shapes must describe the {features.shape[1]} pixels of features with "
            f"sides from 1, but describes {pixels}: {cameras}"
        )
    return features, cameras


def _taken_apart(features: Tensor, cameras: list[list[list[int]]]) -> list[list[Tensor]]:
    runs = [(shapes, len(list(run))) for shapes, run in itertools.groupby(cameras)]
    areas = [[height * width for height, width in shapes] for shapes, _ in runs]
    tables = features.split([count * sum(a) for (_, count), a in zip(runs, areas)], 1)
    return [
        [
            scale.unflatten(2, shape).movedim(4, 2)
            for scale, shape in zip(table.unflatten(1, (count, sum(area))).split(area, 2), shapes)
        ]
        for table, (shapes, count), area in zip(tables, runs, areas)
    ]

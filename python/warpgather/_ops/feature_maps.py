"""Between a backbone's feature maps and the flat table that deformable aggregation reads."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._backend.c_interface import glue
from warpgather._ops import checks, shared_gradient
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
    every = [maps for group in groups for maps in group]
    if _backend.in_memory(*every) and all(maps.dtype == every[0].dtype for maps in every):
        features = _Table.apply(len(groups[0]), *every)
        shared_gradient.offer(features)
        # A CUDA graph would copy from the host's memory again at each replay.
        if not (features.is_cuda and _torch.is_capturing()):
            return [features, *_geometry_from_the_host(groups)]
    else:
        features = _concatenated(groups)
    shapes = torch.cat([_shapes_of(group) for group in groups])
    areas = shapes[..., 0] * shapes[..., 1]
    starts = areas.flatten().cumsum(0).view_as(areas) - areas
    return [features, shapes, starts]


def _concatenated(groups: Sequence[Sequence[Tensor]]) -> Tensor:
    """For tracers and transforms, and for what is no map of floats in one dtype."""
    # On the CPU, autocast would refuse to join tensors of the other 16-bit dtype.
    with _torch.without_autocast("cpu"):
        tables = [
            torch.cat([maps.flatten(3).transpose(2, 3) for maps in group], 2).flatten(1, 2)
            for group in groups
        ]
        return (tables[0] if len(tables) == 1 else torch.cat(tables, 1)).contiguous()


def _places(table: Tensor, shapes: Sequence[Sequence[int]], scales: int) -> list[Tensor]:
    """The part of the table for each tensor of maps, as `[B, N, C, pixels]`."""
    (batch, _, channels), first = table.shape, 0
    places: list[Tensor] = []
    for index in range(0, len(shapes), scales):
        cameras, areas = shapes[index][1], [h * w for *_, h, w in shapes[index : index + scales]]
        group = table.narrow(1, first, cameras * sum(areas)).view(batch, cameras, -1, channels)
        places += group.transpose(2, 3).split_with_sizes(areas, 3)
        first += cameras * sum(areas)
    return places


class _Table(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: int, *every: Tensor) -> Tensor:
        ctx.scales, ctx.shapes = scales, [maps.shape for maps in every]
        ctx.are_channels_last = [maps.stride(2) == 1 for maps in every]
        batch, _, channels = every[0].shape[:3]
        pixels = sum(maps.numel() for maps in every) // (batch * channels)
        table = glue.on_huge_pages(every[0].new_empty(batch, pixels, channels))
        sources = [maps.flatten(3) for maps in every]
        glue.copy_maps(table, sources, _places(table, ctx.shapes, scales))
        return table

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        places = _places(gradient, ctx.shapes, ctx.scales)
        found = {index: one for index, one in enumerate(places) if ctx.needs_input_grad[1 + index]}
        if not torch.is_grad_enabled() and _backend.in_memory(gradient):
            sources = list(found.values())
            found = {i: _empty_maps(one, ctx.are_channels_last[i]) for i, one in found.items()}
            glue.copy_maps(gradient, sources, list(found.values()))
        return None, *(found[i].view(s) if i in found else None for i, s in enumerate(ctx.shapes))


def _empty_maps(like: Tensor, is_channels_last: bool) -> Tensor:
    """In the layout of the maps themselves, which is what the layer before them wants."""
    if not is_channels_last:
        return glue.on_huge_pages(like.new_empty(like.shape))
    return glue.on_huge_pages(like.new_empty(like.transpose(2, 3).shape)).transpose(2, 3)


def _geometry_from_the_host(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Two small copies, which do not wait for the device, in place of a dozen launches."""
    cameras = [[m.shape[3:] for m in group] for group in groups for _ in range(group[0].shape[1])]
    areas = [height * width for scales in cameras for height, width in scales]
    shapes = torch.tensor(cameras, device="cpu")
    starts = torch.tensor([0, *itertools.accumulate(areas[:-1])], device="cpu")
    device = groups[0][0].device
    return [one.to(device, non_blocking=True) for one in (shapes, starts.view(len(cameras), -1))]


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
    return features if checks.can_read_sizes() else checks.pinned(features, shapes), cameras


def _taken_apart(features: Tensor, cameras: list[list[list[int]]]) -> list[list[Tensor]]:
    runs = [(shapes, len(list(run))) for shapes, run in itertools.groupby(cameras)]
    areas = [[height * width for height, width in shapes] for shapes, _ in runs]
    tables = features.split([count * sum(a) for (_, count), a in zip(runs, areas)], 1)
    groups = []
    for table, (shapes, count), area in zip(tables, runs, areas):
        scales = _torch.unflatten(table, 1, (count, sum(area))).split(area, 2)
        maps = [_torch.unflatten(scale, 2, shape) for scale, shape in zip(scales, shapes)]
        groups.append([one.permute(0, 1, 4, 2, 3) for one in maps])
    return groups

"""The deformable aggregation of Sparse4D, SparseDrive and SparseDriveV2."""

from __future__ import annotations

import functools
import inspect
from functools import partial
from types import FunctionType
from typing import Any, Sequence

import torch
from torch import Tensor

from warpgather._ops.deformable_aggregation import Call, deformable_aggregation, passes
from warpgather._ops.feature_maps import feature_maps_format
from warpgather._patching import extensions, functions, ledger, obstacles, probe
from warpgather._patching.reading import Reading, is_trusted
from warpgather._patching.rules import Provide

_NAMES = ("features", "locations", "weights")


def aggregate(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    call = _call(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    return deformable_aggregation(
        call.features,
        call.spatial_shapes,
        call.locations,
        call.weights,
        start_index=call.start_index,
    )


def _call(features: Any, shapes: Any, starts: Any, locations: Any, weights: Any) -> Any:
    """Sparse4D v2 and SparseDriveV2 have a table for each camera, and a result for each point."""
    if torch.is_tensor(features) and (features.dim(), shapes.dim(), locations.dim()) == (4, 2, 4):
        _, cameras, pixels, _ = features.shape
        tables = torch.arange(cameras, device=starts.device)[:, None] * pixels
        features, shapes, starts = (
            features.flatten(1, 2),
            shapes.expand(cameras, -1, 2),
            tables + starts,
        )
        locations, weights = locations[:, :, None], weights[:, :, None]
    return Call(features, locations, weights, shapes, starts, None, None)


def _backward(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_mc_ms_feat: Tensor,
    grad_sampling_location: Tensor,
    grad_weights: Tensor,
) -> None:
    """Adds to the last three."""
    geometry, inputs = (spatial_shape, scale_start_index), (mc_ms_feat, sampling_location, weights)
    call = _call(mc_ms_feat, *geometry, sampling_location, weights)
    found = extensions.gradients(
        lambda features, *samples: aggregate(features, *geometry, *samples),
        lambda: passes.gradients(call, grad_output, _NAMES).values(),
        inputs,
        grad_output,
    )
    buffers = {
        "grad_mc_ms_feat": grad_mc_ms_feat,
        "grad_sampling_location": grad_sampling_location,
        "grad_weights": grad_weights,
    }
    extensions.check_buffers("deformable_aggregation_backward", inputs, **buffers)
    with torch.no_grad():
        for buffer, gradient in zip(buffers.values(), found):
            buffer.add_(gradient.reshape(buffer.shape))


def _maps() -> list[Tensor]:
    return [probe.numbers(2, 3, 4, 5, 6), probe.numbers(2, 3, 4, 3, 2)]


def _trial(count: int) -> list[Tensor]:
    locations = 0.5 + 0.7 * probe.numbers(2, 5, 4, 3, 2)
    return [*feature_maps_format(_maps()), locations, probe.numbers(2, 5, 4, 3, 2, 2)]


def _is_named_format(item: Any) -> bool:
    return type(item) is FunctionType and item.__qualname__ == "feature_maps_format"


@functools.lru_cache(maxsize=None)
def _obstacle_to_format(theirs: Any) -> str | None:
    def outcome(function: Any) -> Any:
        table = probe.outcome(lambda *maps: function(list(maps))[0], _maps())
        both_ways = [(_maps(), False), (feature_maps_format(_maps()), True)]
        return [table, *(probe.attempt(function, *arguments) for arguments in both_ways)]

    reading = Reading(theirs)
    is_alike = [*inspect.signature(theirs).parameters] == ["feature_maps", "inverse"]
    if is_alike and not theirs.__closure__ and not reading.obstacle:
        with probe.undisturbed():
            if probe.agree(outcome(feature_maps_format), outcome(theirs)):
                return None
    return reading.obstacle or "it differs from the one that is known"


def _replace_format(theirs: Any) -> None:
    if not _is_named_format(theirs):
        return
    place = functions.name_of(theirs)
    if reason := _obstacle_to_format(theirs):
        ledger.left_alone(place, reason)
    else:
        functions.redirect(theirs, lambda original: partial(_format, place, original))
        ledger.replaced(place)


def _format_for(item: Any) -> Any:
    is_theirs = _is_named_format(item) and not is_trusted(item.__module__)
    if not is_theirs or functions.target_of(item) or _obstacle_to_format(item):
        return None
    return partial(_format, functions.name_of(item), item)


def _format(place: str, original: Any, feature_maps: Any, inverse: bool = False) -> Any:
    # Theirs calls this again for each group of cameras, and starts each group at row 0.
    if inverse or not _are_scales(feature_maps) or obstacles.of_context(exports_ours=False):
        return original(feature_maps, inverse)
    ledger.ran(place)
    return feature_maps_format(feature_maps)


def _are_scales(maps: Sequence[Any]) -> bool:
    return isinstance(maps, (list, tuple)) and all(
        torch.is_tensor(x) and x.dim() == 5 for x in maps
    )


_FUNCTIONS = ("deformable_aggregation_forward", "deformable_aggregation_backward")
KERNELS = [extensions.Kernel(*_FUNCTIONS, aggregate, _backward, _trial)]
FUNCTIONS = [_replace_format]
CALLEES = [_format_for]
RULES = [
    Provide("*.deformable_aggregation_ext", KERNELS[0].exports()),
    # SparseDriveV2 imports this beside the other, and none of its configurations calls it.
    Provide("*.deformable_aggregation_with_depth_ext", has_other_operators=True),
]

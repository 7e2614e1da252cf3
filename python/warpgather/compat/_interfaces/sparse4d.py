"""The deformable aggregation of Sparse4D and SparseDrive."""

import inspect
from types import ModuleType

import torch
from torch import Tensor

from warpgather._deformable_aggregation import deformable_aggregation
from warpgather._feature_maps import feature_maps_format
from warpgather._samplers import probe
from warpgather._samplers.functions import is_redirected, redirect
from warpgather._samplers.wrappers import Wrapper, wraps
from warpgather.compat._extension import check_buffers, gradients
from warpgather.compat._log import say
from warpgather.compat._rules import Edit, Provide, export, leave_alone


def aggregate(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    return deformable_aggregation(
        mc_ms_feat, spatial_shape, sampling_location, weights, start_index=scale_start_index
    )


def _in_float32(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    return aggregate(features.float(), shapes, starts, locations.float(), weights.float())


def deformable_aggregation_forward(*inputs: Tensor) -> Tensor:
    with torch.no_grad():
        return aggregate(*inputs)


def deformable_aggregation_backward(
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
    inputs = (mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)
    found = gradients("deformable_aggregation", *inputs, grad_output)
    buffers = {
        "grad_mc_ms_feat": grad_mc_ms_feat,
        "grad_sampling_location": grad_sampling_location,
        "grad_weights": grad_weights,
    }
    check_buffers("deformable_aggregation_backward", found, **buffers)
    with torch.no_grad():
        for buffer, gradient in zip(buffers.values(), found, strict=True):
            buffer.add_(gradient)


def _replace_wrapper(module: ModuleType) -> None:
    """To fill the features' gradient with zeros and add to it costs more than our backward pass."""
    name, parameters = "DeformableAggregationFunction", [*inspect.signature(aggregate).parameters]
    if wraps(vars(module).get(name), "deformable_aggregation_forward", parameters):
        export(module, {name: Wrapper(_in_float32)})


def _replace_format(module: ModuleType) -> None:
    theirs = vars(module).get("feature_maps_format")
    if not inspect.isfunction(theirs) or is_redirected(theirs):
        return
    maps = [probe.numbers(2, 3, 4, 5, 6), probe.numbers(2, 3, 4, 3, 2)]
    calls = [(maps, False), (feature_maps_format(maps), True)]
    if (
        not theirs.__closure__
        and [*inspect.signature(theirs).parameters] == ["feature_maps", "inverse"]
        and all(probe.agree(feature_maps_format, theirs, *call) for call in calls)
    ):
        redirect(theirs, lambda original: feature_maps_format)
        say(f"replaced {module.__name__}.feature_maps_format")
    else:
        leave_alone(module, "feature_maps_format")


RULES = [
    Provide(
        "*.deformable_aggregation_ext",
        {
            "deformable_aggregation_forward": deformable_aggregation_forward,
            "deformable_aggregation_backward": deformable_aggregation_backward,
        },
    ),
    Edit("*.ops.deformable_aggregation", _replace_wrapper),
    Edit("*.mmdet3d_plugin.ops", _replace_format),
]

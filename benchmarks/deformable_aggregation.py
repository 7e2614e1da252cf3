"""Deformable aggregation: its cases, their right results, and its peers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgather as wg
from benchmarks import peer_calls, reference_results, workloads
from benchmarks.interface import OURS, Call, Case, Operator, Peer, Prepare, Truth
from warpgather._accuracy import away_from_camera_borders

ORIGINAL = "deformable_aggregation_ext"
_POINTS_AT_ONCE = 1500  # The reference keeps every corner of every sample, in view or not.


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    tensors = {name: tensor.to(device) for name, tensor in workloads.aggregation(workload).items()}
    features = tensors["features"].to(dtype)
    locations, weights = tensors["sampling_location"], tensors["weights"]
    geometry = {
        "spatial_shapes": tensors["spatial_shape"],
        "level_start_index": tensors["scale_start_index"],
    }
    grad_output = torch.randn(*locations.shape[:2], features.shape[2]).to(features)
    return Case((features, locations, weights), geometry, grad_output)


def _in_view(locations: Tensor) -> Tensor:
    return ((locations > 0) & (locations < 1)).all(-1)


def _truth(case: Case) -> Truth:
    features, locations, weights = case.inputs
    shapes = case.constants["spatial_shapes"]
    step = max(_POINTS_AT_ONCE // locations.shape[2], 1)
    output, gradients = reference_results.in_parts(wg.reference.deformable_aggregation, case, step)
    touched_bytes = int(gradients[0].any(-1).sum()) * features[0, 0].nbytes
    weight_bytes = int(_in_view(locations).sum()) * weights[0, 0, 0, 0].nbytes
    forward_bytes = touched_bytes + weight_bytes + locations.nbytes + case.grad_output.nbytes
    backward_bytes = forward_bytes + sum(tensor.nbytes for tensor in case.inputs)
    return Truth(
        output,
        gradients,
        masks=[None, away_from_camera_borders(locations, shapes), None],
        floor_bytes={"forward": forward_bytes, "backward": backward_bytes},
    )


def _prepare_ours(case: Case) -> list[Call]:
    shapes, starts = peer_calls.geometry(case)

    def run(features: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return wg.deformable_aggregation(features, shapes, locations, weights, start_index=starts)

    return [Call(run, case.inputs)]


def extension(module: ModuleType, case: Case) -> Callable[..., Tensor]:
    def backward(features: Tensor, *rest: Tensor) -> list[Tensor]:
        gradients = [torch.zeros_like(tensor) for tensor in (features, *rest[2:4])]
        module.deformable_aggregation_backward(features, *rest, *gradients)
        return gradients

    return peer_calls.extension(case, module.deformable_aggregation_forward, backward, [], [])


def _load_original() -> Prepare:
    module = import_module(ORIGINAL)

    def prepare(case: Case) -> list[Call]:
        run = extension(module, case)
        form = peer_calls.form(case, "computes in float32")
        return [Call(lambda features, *rest: run(features.float(), *rest), case.inputs, form)]

    return prepare


def _load_sparse_drive_v2() -> Prepare:
    module = import_module("sparsedrive_v2_aggregation_ext")

    def prepare(case: Case) -> list[Call]:
        # It takes the scales of one camera for all, and gives a row for each point.
        one_camera = {name: tensor[0] for name, tensor in case.constants.items()}
        sample = extension(module, replace(case, constants=one_camera))

        def run(features: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
            _, anchors, points, cameras, _ = locations.shape
            images = features.float().unflatten(1, (cameras, -1))
            rows = sample(images, locations.flatten(1, 2), weights.flatten(1, 2))
            return rows.unflatten(1, (anchors, points)).sum(2)

        return [Call(run, case.inputs, peer_calls.form(case, "computes in float32"))]

    return prepare


def grid_sample_form(
    shapes: Sequence[Sequence[int]], features: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """What a model without the extension does, for cameras that all have these scales.

    It samples every camera, and gives the points that one does not see a weight of 0.
    """
    batch, anchors, points, cameras, _, groups = weights.shape
    images = features.reshape(batch * cameras, -1, features.shape[2]).transpose(1, 2)
    grid = (2 * locations - 1).permute(0, 3, 1, 2, 4).flatten(0, 1)
    factors = (weights * _in_view(locations)[..., None, None]).permute(4, 0, 3, 5, 1, 2)
    sums = []
    scales = images.split([height * width for height, width in shapes], 2)
    for image, shape, factor in zip(scales, shapes, factors, strict=True):
        samples = F.grid_sample(image.unflatten(2, shape), grid, align_corners=False)
        samples = samples.view(batch, cameras, groups, -1, anchors, points)
        sums.append((samples * factor[:, :, :, None]).sum((1, 5)))
    return torch.stack(sums).sum(0).flatten(1, 2).transpose(1, 2).contiguous()


def _prepare_grid_sample(case: Case) -> list[Call]:
    shapes = case.constants["spatial_shapes"][0].tolist()

    def run(features: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return grid_sample_form(shapes, features.float(), locations, weights)

    form = peer_calls.form(case, "computes in float32, as under autocast")
    return [Call(run, case.inputs, form)]


OPERATOR = Operator(
    workloads=list(workloads.AGGREGATION),
    case=_case,
    truth=_truth,
    peers=[
        Peer(OURS, lambda: _prepare_ours),
        Peer("original", _load_original, devices=("cuda",)),
        Peer("SparseDriveV2", _load_sparse_drive_v2, devices=("cuda",)),
        *peer_calls.eager_and_compiled("grid_sample", _prepare_grid_sample),
    ],
    baselines={"cuda": "original", "cpu": "grid_sample"},
)

"""Geometric kernel attention: its cases, their right results, and its peers."""

from importlib import import_module

import torch
from torch import Tensor

import warpgather as wg
from benchmarks import peer_calls, workloads
from benchmarks.interface import OURS, Call, Case, Operator, Peer, Prepare, Truth
from warpgather._accuracy import output_and_gradients


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    tensors = {name: tensor.to(device) for name, tensor in workloads.geometric(workload).items()}
    value, weights = tensors.pop("value").to(dtype), tensors.pop("attention_weights")
    grad_output = torch.randn(*weights.shape[:2], value.shape[2] * value.shape[3]).to(value)
    return Case((value, weights), tensors, grad_output)


def _truth(case: Case) -> Truth:
    shapes, locations = case.constants["spatial_shapes"], case.constants["sampling_locations"]

    def for_image(image: int) -> list[Tensor]:
        return output_and_gradients(
            lambda value, weights: wg.reference.geometric_kernel_attn(
                value, shapes, locations[image, None], weights
            ),
            [tensor[image, None].double() for tensor in case.inputs],
            case.grad_output[image, None],
        )

    output, *gradients = map(torch.cat, zip(*map(for_image, range(len(locations))), strict=True))
    input_bytes = sum(tensor.nbytes for tensor in case.inputs)
    forward_bytes = input_bytes + locations.nbytes + case.grad_output.nbytes
    floor_bytes = {"forward": forward_bytes, "backward": forward_bytes + input_bytes}
    return Truth(output, gradients, masks=[None, None], floor_bytes=floor_bytes)


def _prepare_ours(case: Case) -> list[Call]:
    shapes, starts = peer_calls.geometry(case)
    locations = case.constants["sampling_locations"]

    def run(value: Tensor, weights: Tensor) -> Tensor:
        return wg.geometric_kernel_attn(value, shapes, locations, weights, level_start_index=starts)

    return [Call(run, case.inputs)]


def _load_original() -> Prepare:
    module = import_module("GeometricKernelAttention")

    def prepare(case: Case) -> list[Call]:
        locations = case.constants["sampling_locations"]
        # It needs a step that divides the batch, and is fastest with all of it at once.
        step = [len(locations)]

        def kernel(name: str) -> object:
            function = getattr(module, f"geometric_kernel_attn_cuda_{name}")
            return lambda value, shapes, starts, *rest: function(
                value, shapes, starts, locations, *rest
            )

        run = peer_calls.extension(case, kernel("forward"), kernel("backward"), step, step)
        form = peer_calls.form(case, "computes in float32")
        return [Call(lambda value, weights: run(value.float(), weights), case.inputs, form)]

    return prepare


def gather_form(
    shapes: Tensor, starts: Tensor, locations: Tensor, value: Tensor, weights: Tensor
) -> Tensor:
    """What a model without the extension does: it picks every sample's row, then sums."""
    batch, _, heads, channels = value.shape
    x, y = locations.clamp(min=0).minimum(shapes.flip(1)[:, None] - 1).unbind(-1)
    rows = (starts[:, None] + y * shapes[:, 1:] + x).transpose(1, 2)
    index = rows.reshape(batch, heads, -1, 1).expand(-1, -1, -1, channels)
    picked = value.transpose(1, 2).gather(2, index).unflatten(2, (rows.shape[2], -1))
    factors = weights.transpose(1, 2).flatten(3)[..., None]
    return (picked * factors).sum(3).transpose(1, 2).flatten(2)


def _prepare_gather(case: Case) -> list[Call]:
    constants = *peer_calls.geometry(case), case.constants["sampling_locations"]

    def run(value: Tensor, weights: Tensor) -> Tensor:
        return gather_form(*constants, value.float(), weights)

    return [Call(run, case.inputs, peer_calls.form(case, "computes in float32"))]


OPERATOR = Operator(
    workloads=list(workloads.GEOMETRIC),
    case=_case,
    truth=_truth,
    peers=[
        Peer(OURS, lambda: _prepare_ours),
        Peer("original", _load_original, devices=("cuda",)),
        *peer_calls.eager_and_compiled("gather", _prepare_gather),
    ],
    baselines={"cuda": "original", "cpu": "gather"},
)

"""Deformable convolution as in DCNv3: its cases and their right results."""

import torch
from torch import Tensor

import warpgather as wg
from benchmarks import workloads
from benchmarks.dcn_peers import PEERS
from benchmarks.interface import Case, Operator, Truth
from warpgather._accuracy import output_and_gradients


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    tensors = {name: tensor.to(device) for name, tensor in workloads.dcn(workload).items()}
    input = tensors["input"].to(dtype)
    grad_output = torch.randn(input.shape).to(input)
    return Case((input, tensors["offsets"], tensors["weights"]), {}, grad_output)


def _away_from_whole_pixels(offsets: Tensor) -> Tensor:
    """Marks the offsets whose cell, and so whose gradient, does not depend on rounding."""
    margin = 4 * torch.finfo(offsets.dtype).eps * (max(offsets.shape[1:3]) + 1)
    return (offsets - offsets.round()).abs() > margin


def _truth(case: Case) -> Truth:
    def for_image(image: int) -> list[Tensor]:
        return output_and_gradients(
            lambda input, offsets, weights: wg.reference.dcn(input, offsets, weights, padding=1),
            [tensor[image, None].double() for tensor in case.inputs],
            case.grad_output[image, None],
        )

    images = range(len(case.grad_output))
    output, *gradients = map(torch.cat, zip(*map(for_image, images), strict=True))
    input_bytes = sum(tensor.nbytes for tensor in case.inputs)
    forward_bytes = input_bytes + case.grad_output.nbytes
    return Truth(
        output,
        gradients,
        masks=[None, _away_from_whole_pixels(case.inputs[1]), None],
        floor_bytes={"forward": forward_bytes, "backward": forward_bytes + input_bytes},
    )


OPERATOR = Operator(
    workloads=list(workloads.DCN),
    case=_case,
    truth=_truth,
    peers=PEERS,
    baselines={"cuda": "original", "cpu": "grid_sample"},
)

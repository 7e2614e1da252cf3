"""Multi-scale deformable attention: its cases and their right results."""

import torch

import warpgather as wg
from benchmarks import reference_results, workloads
from benchmarks.interface import Case, Operator, Truth
from benchmarks.ms_deform_attn_peers import PEERS
from warpgather._accuracy import away_from_borders

_QUERIES_AT_ONCE = 2048


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    tensors = {name: tensor.to(device) for name, tensor in workloads.msda(workload).items()}
    value = tensors.pop("value").to(dtype)
    locations, weights = tensors.pop("sampling_locations"), tensors.pop("attention_weights")
    grad_output = torch.randn(*locations.shape[:2], value.shape[2] * value.shape[3]).to(value)
    return Case((value, locations, weights), tensors, grad_output)


def _truth(case: Case) -> Truth:
    value, locations, weights = case.inputs
    shapes = case.constants["spatial_shapes"]
    output, gradients = reference_results.in_parts(
        wg.reference.ms_deform_attn, case, _QUERIES_AT_ONCE
    )
    touched_bytes = int(gradients[0].any(-1).sum()) * value.shape[3] * value.element_size()
    forward_bytes = touched_bytes + locations.nbytes + weights.nbytes + case.grad_output.nbytes
    backward_bytes = forward_bytes + sum(tensor.nbytes for tensor in case.inputs)
    return Truth(
        output,
        gradients,
        masks=[None, away_from_borders(locations, shapes), None],
        floor_bytes={"forward": forward_bytes, "backward": backward_bytes},
    )


OPERATOR = Operator(
    workloads=[*workloads.MSDA, *workloads.MODELS],
    case=_case,
    truth=_truth,
    peers=PEERS,
    baselines={"cuda": "original", "cpu": "grid_sample"},
)

"""LSH attention: its cases, their right results, and its peers."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpgather as wg
from benchmarks import peer_calls, workloads
from benchmarks.interface import OURS, SEED, Call, Case, Operator, Peer, Prepare, Truth
from warpgather._accuracy import output_and_gradients
from warpgather._ops.lsh_arguments import draw_signs

EXACT = "scaled_dot_product_attention"
_QUERIES_AT_ONCE = {"cpu": 512, "cuda": 4096}  # The reference has a matrix of queries by keys.
_WEIGHTED_VERSION = 4  # Of the original's four weighted sums, the one that transformers calls.


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    given = workloads.lsh(workload)
    inputs = tuple(given[name].to(device, dtype) for name in ("query", "key", "value"))
    constants = {
        "mask": given["mask"].to(device),
        "hashing": torch.tensor([given["num_hash_f"], given["hash_code_len"]]),
    }
    return Case(inputs, constants, torch.randn(inputs[2].shape).to(inputs[2]))


def _hashing(case: Case) -> dict[str, Any]:
    return dict(zip(("num_hashes", "code_bits"), case.constants["hashing"].tolist(), strict=True))


def _truth(case: Case) -> Truth:
    """Every token of the workloads is present."""
    query, key, value = case.inputs
    hashing, step = _hashing(case), _QUERIES_AT_ONCE[query.device.type]
    torch.manual_seed(SEED)
    signs = draw_signs(len(query), query.shape[2], device=query.device, **hashing)
    output = torch.zeros_like(case.grad_output, dtype=torch.float64)
    gradients = [torch.zeros_like(tensor, dtype=torch.float64) for tensor in case.inputs]
    for index in range(len(query)):
        entry = slice(index, index + 1)
        for first in range(0, query.shape[1], step):
            part = entry, slice(first, first + step)
            output[part], gradients[0][part], grad_key, grad_value = output_and_gradients(
                partial(wg.reference.lsh_attention, signs=signs[entry], **hashing),
                (query[part].double(), key[entry].double(), value[entry].double()),
                case.grad_output[part],
            )
            gradients[1][entry] += grad_key
            gradients[2][entry] += grad_value
    input_bytes = sum(tensor.nbytes for tensor in case.inputs)
    forward_bytes = input_bytes + case.grad_output.nbytes
    floor_bytes = {"forward": forward_bytes, "backward": forward_bytes + input_bytes}
    return Truth(output, gradients, [None] * 3, floor_bytes)


def _prepare_ours(case: Case) -> list[Call]:
    mask = case.constants["mask"]
    run = partial(wg.lsh_attention, query_mask=mask, key_mask=mask, **_hashing(case))
    return [Call(run, case.inputs)]


class _Original(torch.autograd.Function):
    """Autograd over the extension. A side is its mask and its codes."""

    @staticmethod
    def forward(ctx: Any, module: Any, sides: Any, bits: int, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.constants = module, sides, bits
        return module.lsh_cumulation(*sides[0], *sides[1], inputs[2], 2**bits, True, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), grad = ctx.saved_tensors, grad.contiguous()
        module, (queries, keys), bits = ctx.constants
        weighted, tail = module.lsh_weighted_cumulation, (2**bits, True, _WEIGHTED_VERSION)
        return (
            *[None] * 3,
            weighted(*queries, grad, *keys, value, bits / 2 * key, *tail),
            weighted(*keys, value, *queries, grad, bits / 2 * query, *tail),
            module.lsh_cumulation(*keys, *queries, grad, *tail),
        )


def _load_original() -> Prepare:
    module = import_module("fast_lsh_cumulation")

    def prepare(case: Case) -> list[Call]:
        mask, (hashes, bits) = case.constants["mask"], _hashing(case).values()

        def run(*inputs: Tensor) -> Tensor:
            query, key, value = (tensor.float() for tensor in inputs)
            # Of the vectors as given, like ours: normalising them again would flip rare bits.
            codes = module.fast_hash(mask, query, mask, key, hashes, bits, True, 1)
            sides = [(mask, side) for side in codes]
            units = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
            return F.normalize(_Original.apply(module, sides, bits, *units, value), dim=-1)

        return [Call(run, case.inputs, peer_calls.form(case, "computes in float32"))]

    return prepare


def exact_attention(like: Tensor) -> dict[str, Callable[..., Tensor]]:
    """Softmax attention on `[B, N, D]`, by the name of each fused backend that suits the tensor."""
    if not like.is_cuda:
        backends = [SDPBackend.FLASH_ATTENTION]
    elif like.dtype == torch.float32:
        backends = [SDPBackend.EFFICIENT_ATTENTION]
    else:
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]

    def run(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            # The fused kernels take only four axes.
            return F.scaled_dot_product_attention(query[None], key[None], value[None]).squeeze(0)

    return {backend.name.lower(): partial(run, backend) for backend in backends}


def _prepare_exact(case: Case) -> list[Call]:
    return [
        Call(run, case.inputs, f"exact softmax attention, by {name}", is_comparable=False)
        for name, run in exact_attention(case.inputs[0]).items()
    ]


OPERATOR = Operator(
    workloads=list(workloads.LSH),
    case=_case,
    truth=_truth,
    peers=[
        Peer(OURS, lambda: _prepare_ours),
        Peer("original", _load_original, devices=("cuda",)),
        Peer(EXACT, lambda: _prepare_exact),
    ],
    baselines={"cuda": "original", "cpu": EXACT},
)

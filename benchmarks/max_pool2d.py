"""Max pooling: its cases, their right results, and its peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgather as wg
from benchmarks import peer_calls, workloads
from benchmarks.interface import OURS, Call, Case, Operator, Peer, Truth
from warpgather._accuracy import output_and_gradients

LAYOUTS = {"": torch.contiguous_format, "_nhwc": torch.channels_last}
_ELEMENTS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 26}  # The reference has several copies.


def _case(workload: str, device: torch.device, dtype: torch.dtype) -> Case:
    name = workload.removesuffix("_nhwc")
    given = workloads.pool(name)
    input = given.pop("input").to(device).to(dtype, memory_format=LAYOUTS[workload[len(name) :]])
    constants = {name: torch.tensor(setting) for name, setting in given.items()}
    return Case((input,), constants, torch.randn_like(F.max_pool2d(input, **given)))


def _window(case: Case) -> dict[str, Any]:
    return {name: setting.item() for name, setting in case.constants.items()}


def _truth(case: Case) -> Truth:
    [input], grad_output = case.inputs, case.grad_output
    output, gradient = (torch.empty_like(x, dtype=torch.float64) for x in (grad_output, input))
    step = max(_ELEMENTS_AT_ONCE[input.device.type] // input[0].numel(), 1)
    pool = partial(wg.reference.max_pool2d, **_window(case))
    for first in range(0, len(input), step):
        part = slice(first, first + step)
        output[part], gradient[part] = output_and_gradients(
            pool, [input[part].double()], grad_output[part]
        )
    both = input.nbytes + grad_output.nbytes
    # The backward pass must learn who won, which takes a byte for each output.
    floor_bytes = {"forward": both, "backward": both + grad_output.numel()}
    result_bytes = {"forward": grad_output.nbytes, "backward": input.nbytes}
    return Truth(output, [gradient], [None], floor_bytes, result_bytes)


def _prepare(pool: Callable[..., Tensor], case: Case) -> list[Call]:
    window = _window(case)

    def run(input: Tensor) -> Tensor:
        return pool(input, **window)

    return [Call(run, case.inputs)]


OPERATOR = Operator(
    workloads=[name + suffix for suffix in LAYOUTS for name in workloads.POOL],
    case=_case,
    truth=_truth,
    peers=[
        Peer(OURS, lambda: partial(_prepare, wg.max_pool2d)),
        *peer_calls.eager_and_compiled("eager", partial(_prepare, F.max_pool2d), "compiled"),
    ],
    baselines={"cuda": "eager", "cpu": "eager"},
)

"""What an operator and its peers tell the runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

OURS = "warpgather"
PRECISIONS = {"float32": torch.float32, "16-bit": torch.bfloat16}
SEED = 0  # Set before each checked call, so that an operator's random draws are the truth's.


@dataclass
class Case:
    """One workload, on one device and in one precision."""

    inputs: tuple[Tensor, ...]  # Those that get a gradient.
    constants: dict[str, Tensor]
    grad_output: Tensor


@dataclass
class Call:
    """One way for a peer to compute a case: `function(*inputs)`, with autograd."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    form: str = ""  # How the inputs differ from the case's, and any launch setting.
    # From the gradients of `inputs` to those of the case's inputs; None where there is none.
    gradients: Callable[[Sequence[Tensor]], Sequence[Tensor | None]] = tuple
    is_comparable: bool = True  # False for another function altogether, which is only timed.


# Gives one call, or one for each of the peer's settings, of which the fastest right one counts.
Prepare = Callable[[Case], Sequence[Call]]


@dataclass
class Peer:
    name: str
    load: Callable[[], Prepare]  # Raises ImportError if the peer is not installed.
    devices: tuple[str, ...] = ("cpu", "cuda")


@dataclass
class Truth:
    """The float64 results of a case, and the fewest bytes that each pass must move."""

    output: Tensor
    gradients: Sequence[Tensor]
    masks: Sequence[Tensor | None]  # The elements of each gradient that are compared, if not all.
    floor_bytes: Mapping[str, int]
    # What each pass allocates. Given this, there is a floor on the CPU too.
    result_bytes: Mapping[str, int] | None = None


@dataclass
class Operator:
    workloads: Sequence[str]
    case: Callable[[str, torch.device, torch.dtype], Case]
    truth: Callable[[Case], Truth]
    peers: Sequence[Peer]
    baselines: Mapping[str, str]  # For each device, the peer whose float32 time is "1x".

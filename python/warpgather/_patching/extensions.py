"""What the functions that stand in for compiled extensions share."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgather import _backend
from warpgather._ops import checks
from warpgather._patching import ledger, obstacles, probe
from warpgather._patching.confirmation import Confirmation


@dataclass(frozen=True)
class Kernel:
    """An extension's two functions for one operator."""

    forward_name: str
    backward_name: str
    differentiable: Callable[..., Tensor]
    """Takes the arguments of the forward function, but has derivatives of its own."""
    backward: Callable[..., Any]
    trial: Callable[[int], Sequence[Any]]
    """Arguments for an autograd function around it, from the number of its parameters."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Globals by which such a function suits a build or a launch, and what does as well for us."""
    attributes: Sequence[str] = ()
    """Those that it takes for the same purpose."""
    convolves: bool = False

    def exports(self) -> dict[str, Any]:
        @functools.wraps(self.differentiable)
        def forward(*arguments: Any, **keywords: Any) -> Tensor:
            with torch.no_grad():
                return self.differentiable(*arguments, **keywords)

        return {self.forward_name: forward, self.backward_name: self.backward}


def gradients(
    function: Callable[..., Tensor],
    kernels: Callable[[], Iterable[Tensor]],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
) -> list[Tensor]:
    """From `kernels`, unrecorded; on other devices, through the function of these inputs."""
    if _backend.has_kernels(inputs[0]):
        with torch.no_grad():
            return list(kernels())
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return list(torch.autograd.grad(function(*leaves), leaves, grad_output))


def padded(gradient: Tensor, like: Tensor) -> Tensor:
    """For an input of which only the start was read, as a flat buffer."""
    if gradient.shape != like.shape:
        gradient = F.pad(gradient.flatten(), (0, like.numel() - gradient.numel())).view(like.shape)
    return gradient.to(like.dtype)


def check_buffers(op: str, inputs: Sequence[Tensor], **buffers: Tensor) -> None:
    """Before anything is written, since `add_` and `copy_` would broadcast."""
    checks.reject_non_tensors(op, **buffers)
    for like, (name, buffer) in zip(inputs, buffers.items()):
        if (buffer.shape, buffer.dtype, buffer.device) != (like.shape, like.dtype, like.device):
            raise RuntimeError(
                f"{op}: {name} must be {like.dtype} {[*like.shape]} on {like.device}, "
                f"but got {buffer.dtype} {[*buffer.shape]} on {buffer.device}"
            )


def guarded(place: str, ours: Callable[..., Any], real: Any, confirms: bool) -> Callable[..., Any]:
    """Ours, unless there is a real function that has to have the call."""
    has_real = callable(real)
    confirmation = Confirmation(_with_buffers(ours), _with_buffers(real))

    @functools.wraps(ours)
    def function(*arguments: Any, **keywords: Any) -> Any:
        reason = obstacle_of_call(arguments, keywords)
        if has_real and confirms and reason is None:
            reason = confirmation.obstacle(arguments, keywords)
        if reason is None:
            ledger.ran(place)
        elif has_real:
            obstacles.hand_back(place, reason)
            return real(*arguments, **keywords)
        else:
            ledger.handed_back(place, f"{reason}, and there is no extension to take it", False)
        return ours(*arguments, **keywords)

    vars(function)["has_real"] = has_real
    return function


def obstacle_of_call(arguments: Sequence[Any], keywords: Any) -> str | None:
    for item in (*arguments, *keywords.values()):
        if isinstance(item, Tensor):
            return obstacles.of_device(item)
    return "it got no tensor"


def is_built(function: Any) -> bool:
    """Whether it is a real extension's, or hands calls back to one."""
    return callable(function) and getattr(function, "has_real", True)


def _with_buffers(function: Any) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> list[Any]:
        result = function(*arguments, **keywords)
        buffers = [item for item in (*arguments, *keywords.values()) if probe.is_data(item)]
        return buffers if result is None else [result]

    return run

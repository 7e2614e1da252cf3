"""What every operator decides before its kernel runs."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

# PyTorch is removing torch.jit piece by piece.
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)
_warned_devices: set[tuple[str, str]] = set()


def without_python_wrapper(operator: Any) -> Any:
    """What an operator's `__call__` passes its arguments on to; a twentieth of a call is saved."""
    return getattr(operator, "_op", operator)


def can_read_sizes() -> bool:
    """Under torch.jit.trace they are tensors. Some versions of torch.compile cannot ask that."""
    return torch.compiler.is_compiling() or not is_jit_tracing()


def reject_non_tensors(op: str, **arguments: Any) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, but got {type(argument).__name__}")


def check_devices(op: str, **tensors: Tensor | None) -> None:
    """For tracing, and for meta tensors, which no kernel sees."""
    (first_name, first), *others = ((n, t) for n, t in tensors.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise RuntimeError(
                f"{op}: {name} must be on {first.device} like {first_name}, "
                f"but is on {tensor.device}"
            )


def warn_once_of_reference(op: str, device: torch.device, stacklevel: int = 3) -> None:
    if not torch.compiler.is_compiling() and (op, device.type) not in _warned_devices:
        _warned_devices.add((op, device.type))
        warnings.warn(
            f"warpgather has no {op} kernel for {device.type} tensors, and runs the slow "
            f"warpgather.reference.{op} on them",
            stacklevel=stacklevel,
        )


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or tensor.is_cpu or tensor.is_meta


def in_forward_mode() -> bool:
    """It has no formula. A call must reach autograd, which says so, not lose its tangents."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def without_second_derivative(op: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    # Gradients are recorded only under create_graph=True, that is, for a second derivative.
    return partial(_RecordedBackward.apply, op, backward) if torch.is_grad_enabled() else backward


class _RecordedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, run: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.op = op
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        op = ctx.op
        raise RuntimeError(f"{op} has no second derivative; warpgather.reference.{op} has one")

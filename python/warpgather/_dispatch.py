"""What every operator decides before its kernel runs."""

import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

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


def warn_once_of_reference(op: str, device: torch.device) -> None:
    if not torch.compiler.is_compiling() and (op, device.type) not in _warned_devices:
        _warned_devices.add((op, device.type))
        warnings.warn(
            f"warpgather has no {op} kernel for {device.type} tensors, and runs the slow "
            f"warpgather.reference.{op} on them",
            stacklevel=3,
        )


def refuse_second_derivative(op: str) -> NoReturn:
    raise RuntimeError(f"{op} has no second derivative; warpgather.reference.{op} has one")

"""What the public functions do with their arguments before a kernel runs."""

from __future__ import annotations

import operator
import warnings
from typing import Any, Callable, Sequence, Tuple, TypeVar, Union

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from warpgather import _torch

Pair = Tuple[int, int]
IntOrPair = Union[int, Sequence[int]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_warned_devices: set[tuple[str, str]] = set()


def public(function: _Function) -> _Function:
    """Pickles and FX graphs then store the name that users know, which does not move."""
    function.__module__ = "warpgather"
    return function


def has_proxy(*arguments: Any) -> bool:
    """Whether torch.fx.symbolic_trace is running."""
    return bool(_proxies(arguments))


def as_node(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Makes a call on proxies one node of their graph."""
    return handle_torch_function(function, _proxies(arguments), *arguments, **keywords)


def _proxies(item: Any) -> list[Proxy]:
    if isinstance(item, (list, tuple)):
        return [proxy for part in item for proxy in _proxies(part)]
    return [item] if isinstance(item, Proxy) else []


def can_read_sizes() -> bool:
    """Under torch.jit.trace they are tensors. Some versions of torch.compile cannot ask that."""
    return _torch.is_compiling() or not _torch.is_jit_tracing()


def reject_non_tensors(op: str, **arguments: Any) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, but got {type(argument).__name__}")


def pair(op: str, name: str, given: Any) -> Pair:
    """A height and a width, from the forms that PyTorch's windows take."""
    if type(given) is int and 0 <= given < 2**63:
        return given, given
    if not isinstance(given, (tuple, list)):
        number = _integer(op, name, given)
        return number, number
    if len(given) not in (1, 2):
        raise RuntimeError(f"{op}: {name} must have 1 or 2 numbers, but got {given}")
    return _integer(op, name, given[0]), _integer(op, name, given[-1])


def _integer(op: str, name: str, given: Any) -> int:
    if type(given) is not int:
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"{op}: {name} must be one or two ints, but has {type(given).__name__}")
        given = operator.index(given)
    if not -(2**63) <= given < 2**63:
        raise RuntimeError(f"{op}: {name} must fit in 64 bits, but has {given}")
    return given


def pinned(tensor: Tensor, *sizes: Any) -> Tensor:
    """For torch.jit.trace, in which sizes are tensors, and reading them freezes them. The trace of
    the result fails at other sizes than the example's, as `onnx/_frozen_levels.py` explains."""
    sides = [one for s in sizes for one in (s if isinstance(s, (tuple, list)) else [s])]
    for side in filter(torch.is_tensor, sides):
        with _torch.without_jit_tracing():
            frozen = side.to("cpu", torch.int64, copy=True).flatten()
        gaps = torch.cat([side.cpu().long().reshape(-1) - frozen, frozen.new_zeros(1)])
        index = (gaps.max() - gaps.min()).view(1)
        one: Any = index[0] + 1
        zero = torch.zeros_like(index).view(one, one).index_select(0, index).sum()
        tensor = tensor[zero:]
    return tensor


def check_devices(op: str, **tensors: Tensor | None) -> None:
    """For tracing, and for meta tensors, which no kernel sees."""
    (first_name, first), *others = ((n, t) for n, t in tensors.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise RuntimeError(
                f"{op}: {name} must be on {first.device} like {first_name}, "
                f"but is on {tensor.device}"
            )


def kind_of(device: torch.device) -> str:
    return "ROCm" if device.type == "cuda" and torch.version.hip is not None else device.type


def warn_once_of_reference(op: str, device: torch.device, stacklevel: int = 3) -> None:
    if not _torch.is_compiling() and (op, device.type) not in _warned_devices:
        _warned_devices.add((op, device.type))
        warnings.warn(
            f"warpgather has no {op} kernel for {kind_of(device)} tensors, and runs the slow "
            f"warpgather.reference.{op} on them",
            stacklevel=stacklevel,
        )

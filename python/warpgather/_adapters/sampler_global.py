"""Layers whose `forward` finds a sampling function, or an extension's wrapper, in its module.

Such a layer gets a copy of that `forward` which looks for another name, and the module gets ours
under that name. Other models, and all else that the copy finds in the module, stay as they are.
"""

import dis
import functools
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any

import torch
from torch import nn

from warpgather._adapters import instance
from warpgather._samplers import forms, probe, wrappers
from warpgather._samplers.functions import copy_of, is_redirected

KIND = "deformable"


class _Forward(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return bind, self.args


# Pickled models refer to this function and the next by their module and names.
def bind(layer: nn.Module) -> Callable[..., Any]:
    """Goes by the class alone, since a layer that is being unpickled has no attributes yet."""
    forward = type(layer).forward
    if reason := _unknown(forward):
        warnings.warn(f"warpgather left a {type(layer).__name__} alone: {reason}", stacklevel=2)
        return _Forward(forward, layer)
    return _Forward(_rebound(forward), layer)


def replicate(layer: Any) -> nn.Module:
    return instance.replica(layer, attributes)


def attributes(layer: nn.Module) -> dict[str, Any]:
    return {"forward": bind(layer), "_replicate_for_data_parallel": partial(replicate, layer)}


def recognises(layer: nn.Module) -> bool:
    return bool(_samplers(type(layer).forward))


def is_replaced(layer: nn.Module) -> bool:
    samplers = _samplers(type(layer).forward).values()
    return isinstance(vars(layer).get("forward"), _Forward) or all(map(_is_ours, samplers))


def obstacle(layer: nn.Module) -> str | None:
    if "forward" in vars(layer):
        return "another library has set its forward"
    return _unknown(type(layer).forward)


def _samplers(forward: Any) -> dict[str, Any]:
    """By their global names."""
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner):
        return {}
    found = {name: inner.__globals__.get(name) for name in inner.__code__.co_names}
    return {name: item for name, item in found.items() if _is_sampler(name, item)}


def _is_sampler(name: str, item: Any) -> bool:
    is_wrapper = isinstance(item, wrappers.Wrapper) or (
        isinstance(item, type) and issubclass(item, torch.autograd.Function)
    )
    return "DeformAtt" in name.replace("able", "") if is_wrapper else probe.resembles_sampler(item)


def _is_ours(sampler: Any) -> bool:
    return isinstance(sampler, wrappers.Wrapper) or is_redirected(sampler)


def _replacement(sampler: Any) -> Any:
    if _is_ours(sampler):
        return sampler
    if isinstance(sampler, type):
        return wrappers.Wrapper(wrappers.attend) if wrappers.wraps_attention(sampler) else None
    form = probe.form_of(sampler)
    return form and partial(forms.answer, form, sampler)


def _unknown(forward: Any) -> str | None:
    samplers = _samplers(forward)
    if not samplers:
        return "its forward calls no sampling function that is known"
    for name, sampler in samplers.items():
        if _replacement(sampler) is None:
            return f"its {name} does not compute any form of deformable attention that is known"
    while hasattr(forward, "__wrapped__"):
        if not any(_holds(cell, forward.__wrapped__) for cell in _cells(forward)):
            return "its forward has a decorator that cannot be copied"
        forward = forward.__wrapped__
    for step in dis.get_instructions(forward):
        # Globals and attributes share one table of names.
        if step.opcode in dis.hasname and step.argval in samplers and step.opname != "LOAD_GLOBAL":
            return f"its forward has another use for the name {step.argval}"
    return None


def _cells(function: Any) -> tuple[CellType, ...]:
    return getattr(function, "__closure__", None) or ()


def _holds(cell: CellType, function: Any) -> bool:
    return cell != CellType() and cell.cell_contents is function


def _rebound(forward: Any) -> Any:
    return _copy_with(forward, *_samplers(forward).items())


@functools.cache  # So that the layers of a class share a function, and torch.compile its graph.
def _copy_with(forward: Any, *samplers: tuple[str, Any]) -> Any:
    if hasattr(forward, "__wrapped__"):
        inner = CellType(_copy_with(forward.__wrapped__, *samplers))
        cells = (inner if _holds(cell, forward.__wrapped__) else cell for cell in _cells(forward))
        return copy_of(forward, closure=tuple(cells))
    renamed = {name: f"_warpgather_{name}_{id(sampler):x}" for name, sampler in samplers}
    forward.__globals__.update({renamed[name]: _replacement(one) for name, one in samplers})
    copy, code = copy_of(forward), forward.__code__
    copy.__code__ = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
    return copy

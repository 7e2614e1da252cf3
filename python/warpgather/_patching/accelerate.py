"""Swaps warpgather's kernels into a model that is already built."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Mapping

from torch import nn

from warpgather import _stored
from warpgather._ops import checks
from warpgather._patching import functions, instance, ledger, methods
from warpgather._patching.methods import FUSED, POOLING, Method
from warpgather._patching.report import Report, Swap
from warpgather.nn import MaxPool2d, MSDeformAttn


@checks.public
def accelerate(model: nn.Module) -> Report:
    """Moves a model's deformable attention, DCNv3, DCNv4, YOSO and max pooling to warpgather.

    It works in place. Other models, the classes and the `state_dict` stay as they are, and a second
    call changes nothing. Warns if no layer is found, or if one is left alone.

    Returns:
        A report with the names of the layers, which prints as a summary and has `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"accelerate: model must be a torch.nn.Module, but got {type(model).__name__}"
        )
    report, known = Report(), set()
    methods_of: Any = functools.lru_cache(maxsize=None)(_methods_of)
    for name, layer in model.named_modules():
        _stored.migrate(layer)
        held = {key: instance.recognise_held(item) for key, item in vars(layer).items()}
        found = {**methods_of(type(layer)), **{key: one for key, one in held.items() if one}}
        if _patch(report, name, layer, found):
            known.add(layer)
        elif kind := getattr(type(layer), "_warpgather_kind", None):  # A stand-in's layer.
            _enter(report, name, kind, is_new=False)
        report._earlier_pooling += isinstance(layer, MaxPool2d)
    for name, layer in model.named_modules():
        if _is_attention(layer) and known.isdisjoint(layer.modules()):
            report.skipped[name] = "it has sampling_offsets, but samples in an unknown way"
        if name in report.skipped:
            ledger.left_alone(functions.name_of(type(layer)), report.skipped[name], warns=False)
    if report.skipped or not report._counts():
        warnings.warn(str(report), stacklevel=2)
    return report


def _methods_of(kind: type) -> dict[str, Method | str]:
    found = {name: methods.replacement(kind, name) for name in methods.functions_of(kind)}
    return {name: method for name, method in found.items() if method}


def _patch(report: Report, name: str, layer: nn.Module, found: Mapping[str, Any]) -> bool:
    """Returns whether the report has the layer as one that samples."""
    is_known = False
    for attribute, ours in found.items():
        kind = methods.DEFORMABLE if isinstance(ours, str) else methods.kind_of(ours)
        own = vars(layer).get(attribute)
        is_new = instance.kind_of(own) is None
        reason = _obstacle(layer, attribute, ours) if is_new else None
        # A layer that is not fused, or that pools in its own way, is nothing to warn about.
        if reason and kind in (FUSED, POOLING):
            continue
        is_known |= kind not in (FUSED, POOLING)
        if reason:
            report.skipped[name] = reason
            continue
        if is_new and isinstance(ours, Method):
            instance.patch_method(layer, attribute, ours)
        elif is_new:
            instance.patch_held(layer, attribute, own, ours)
        if is_new:
            report._swaps.append(Swap(layer, attribute, name))
        _enter(report, name, kind, is_new)
        if isinstance(ours, Method) and ours.is_fused:
            _enter(report, name, FUSED, is_new)
    return is_known


def _obstacle(layer: nn.Module, attribute: str, ours: Any) -> str | None:
    if isinstance(ours, str):
        return ours if attribute == "forward" else f"as for its {attribute}, {ours}"
    if not isinstance(ours, Method):
        return None
    if attribute in vars(layer):
        return f"another library has set its {attribute}"
    return ours.obstacle(layer)


def _enter(report: Report, name: str, kind: str, is_new: bool) -> None:
    if kind == POOLING:
        report.pooling += [name] if is_new else []
        report._earlier_pooling += not is_new
    elif kind == FUSED:
        report.fused += [name] if is_new else []
    else:
        names = report.replaced if is_new else report.already_replaced
        names += [] if name in names[-1:] else [name]
        report._kinds.add(kind)


def _is_attention(layer: nn.Module) -> bool:
    has_offsets = any(name == "sampling_offsets" for name, _ in layer.named_children())
    return has_offsets and not isinstance(layer, MSDeformAttn)

"""Swaps warpgather's kernels into a model that is already built."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from warpgather._adapters import (
    sampler_attribute,
    sampler_global,
    torch_pooling,
    transformers,
    transformers_layer,
    transformers_yoso,
)
from warpgather.nn import MSDeformAttn

# Each has KIND, recognises, is_replaced, obstacle and attributes. The first to recognise a layer
# gets it: mmcv's has the name of transformers'.
_ADAPTERS = (sampler_attribute, sampler_global, transformers, transformers_yoso)


@dataclass
class _Swap:
    layer: nn.Module
    name: str
    ours: Any
    before: Any  # The instance's own attribute of that name, if it had one.


@dataclass
class Report:
    """What one call of `accelerate` did. Layers go by their names in `model.named_modules()`."""

    replaced: list[str] = field(default_factory=list)
    already_replaced: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Layers that resemble a known one but were left alone, with the reason."""
    fused: list[str] = field(default_factory=list, kw_only=True)
    """Layers around replaced ones, whose softmax and locations this call moved into the kernel."""
    pooling: list[str] = field(default_factory=list, kw_only=True)
    """The `torch.nn.MaxPool2d` layers that this call replaced. The other lists hold attention."""
    _earlier_pooling: int = field(default=0, repr=False, compare=False, kw_only=True)
    _swaps: list[_Swap] = field(default_factory=list, repr=False)
    _kinds: set[str] = field(default_factory=set, repr=False, compare=False)

    def undo(self) -> None:
        """Restores the layers that this call replaced."""
        while self._swaps:
            swap = self._swaps.pop()
            if vars(swap.layer).get(swap.name) is not swap.ours:
                continue
            if swap.before is None:
                delattr(swap.layer, swap.name)
            else:
                setattr(swap.layer, swap.name, swap.before)

    def _set(self, layer: nn.Module, attributes: Mapping[str, Any]) -> None:
        # On the instance, so that its class, hooks and place in the model all stay.
        for name, ours in attributes.items():
            self._swaps.append(_Swap(layer, name, ours, vars(layer).get(name)))
            setattr(layer, name, ours)

    def _counts(self) -> list[str]:
        """One for each sort of layer that was found."""
        counts = []
        if self.replaced or self.already_replaced:
            kinds = " or ".join(sorted(self._kinds))
            counts.append(f"{len(self.replaced)} {kinds} attention layer(s)")
        if self.pooling or self._earlier_pooling:
            counts.append(f"{len(self.pooling)} max pooling layer(s)")
        return counts

    def __str__(self) -> str:
        if counts := self._counts():
            summary = f"warpgather replaced {' and '.join(counts)}"
            if earlier := len(self.already_replaced) + self._earlier_pooling:
                summary += f"; {earlier} already ran on it"
        else:
            summary = (
                "warpgather found no layer to replace, and the model is unchanged. It knows the "
                "deformable attention of transformers, ultralytics, rfdetr, mmcv, RT-DETR, D-FINE "
                "and their copies, YosoSelfAttention and torch.nn.MaxPool2d"
            )
        reasons = (f"  left {name} alone: {reason}" for name, reason in self.skipped.items())
        return "\n".join([f"{summary}.", *reasons])


def accelerate(model: nn.Module) -> Report:
    """Moves a model's deformable attention, YOSO attention and max pooling to warpgather, in place.

    Other models, the classes and the `state_dict` stay as they are, and a second call changes
    nothing. Warns if no layer is found, or if one is left alone.

    Returns:
        A report with the names of the layers, which prints as a summary and has `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"accelerate: model must be a torch.nn.Module, but got {type(model).__name__}"
        )
    report = Report()
    for name, layer in model.named_modules():
        adapter = next((adapter for adapter in _ADAPTERS if adapter.recognises(layer)), None)
        if adapter is None:
            if _is_unknown_attention(layer):
                report.skipped[name] = "it has sampling_offsets, but samples in an unknown way"
            continue
        if adapter.is_replaced(layer):
            report.already_replaced.append(name)
        elif reason := adapter.obstacle(layer):
            report.skipped[name] = reason
            continue
        else:
            report._set(layer, adapter.attributes(layer))
            report.replaced.append(name)
        report._kinds.add(adapter.KIND)
    for name, layer in model.named_modules():
        inner = layer._modules.get("attn")
        if transformers.is_replaced(inner) and transformers_layer.can_fuse(layer):
            report._set(layer, transformers_layer.attributes(layer))
            report.fused.append(name)
        if torch_pooling.is_replaced(layer):
            report._earlier_pooling += 1
        elif torch_pooling.is_plain(layer):
            report._set(layer, torch_pooling.attributes(layer))
            report.pooling.append(name)
    if report.skipped or not report._counts():
        warnings.warn(str(report), stacklevel=2)
    return report


def _is_unknown_attention(layer: nn.Module) -> bool:
    if "sampling_offsets" not in layer._modules or isinstance(layer, MSDeformAttn):
        return False
    return not any(adapter.recognises(part) for part in layer.modules() for adapter in _ADAPTERS)

"""Swaps warpgather's kernels into a model that is already built."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from warpgather._adapters import transformers, transformers_layer, transformers_yoso

# Each has KIND, recognises, is_replaced, obstacle and attributes.
_ADAPTERS = (transformers, transformers_yoso)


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

    def __str__(self) -> str:
        if self.replaced or self.already_replaced:
            kinds = " or ".join(sorted(self._kinds))
            summary = f"warpgather replaced {len(self.replaced)} {kinds} attention layer(s)"
            if self.already_replaced:
                summary += f"; {len(self.already_replaced)} already ran on it"
        else:
            summary = (
                "warpgather found no layer to replace, and the model is unchanged. It knows "
                "MultiScaleDeformableAttention and YosoSelfAttention, of transformers models"
            )
        reasons = (f"  left {name} alone: {reason}" for name, reason in self.skipped.items())
        return "\n".join([f"{summary}.", *reasons])


def accelerate(model: nn.Module) -> Report:
    """Makes the deformable and YOSO attention layers of `model` run on warpgather, in place.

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
    if report.skipped or not (report.replaced or report.already_replaced):
        warnings.warn(str(report), stacklevel=2)
    return report

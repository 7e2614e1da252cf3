"""What one call of `accelerate` did."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from warpgather._patching import instance
from warpgather._patching.methods import CONVOLUTION


# Pickled reports refer to both classes by module and name.
class Swap:
    """One patch. It does not keep its layer alive."""

    def __init__(self, layer: nn.Module, name: str, place: str) -> None:
        self.__setstate__({"layer": layer, "name": name, "place": place})
        self.reasons = instance.reasons_of(layer)

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.layer(), "name": self.name, "place": self.place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layer, self.name, self.place = state["layer"], state["name"], state.get("place", "")
        self.layer: Any = (lambda: None) if layer is None else weakref.ref(layer)
        self.reasons = set()


@dataclass
class Report:
    """What one call of `accelerate` did. Layers go by their names in `model.named_modules()`."""

    replaced: list[str] = field(default_factory=list)
    already_replaced: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Layers that resemble a known one but were left alone, with the reason."""
    fused: list[str] = field(default_factory=list)
    """Layers in which this call also fused what surrounds the sampling."""
    pooling: list[str] = field(default_factory=list)
    """The `torch.nn.MaxPool2d` layers that this call replaced. The other lists hold the rest."""
    _earlier_pooling: int = field(default=0, repr=False, compare=False)
    _swaps: list[Swap] = field(default_factory=list, repr=False, compare=False)
    _kinds: set[str] = field(default_factory=set, repr=False, compare=False)

    @property
    def handed_back(self) -> dict[str, list[str]]:
        """The layers that have handed a call back to their own code so far, with the reasons."""
        return {swap.place: sorted(swap.reasons) for swap in self._swaps if swap.reasons}

    def undo(self) -> None:
        """Restores the layers that this call replaced."""
        from warpgather import _stored

        while self._swaps:
            swap = self._swaps.pop()
            if (layer := swap.layer()) is not None:
                _stored.migrate(layer)
                instance.unpatch(layer, swap.name)

    def _counts(self) -> list[str]:
        """One for each sort of layer that was found."""
        counts = []
        if self.replaced or self.already_replaced:
            attention = " or ".join(sorted(self._kinds - {CONVOLUTION}))
            kinds = [f"{attention} attention"] if attention else []
            kinds += self._kinds & {CONVOLUTION}
            counts.append(f"{len(self.replaced)} {' or '.join(kinds)} layer(s)")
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
                "warpgather found no layer to replace, and the model is unchanged. It knows "
                "deformable attention, DCNv3, the autograd functions of the extensions that it "
                "stands in for, YosoSelfAttention and torch.nn.MaxPool2d"
            )
        lines = [f"  left {name or 'it'} alone: {reason}" for name, reason in self.skipped.items()]
        for name, reasons in self.handed_back.items():
            lines += [f"  {name or 'it'} handed calls back: {reason}" for reason in reasons]
        return "\n".join([f"{summary}.", *lines])

"""Gives the newer exporter our translations, without a table from the user.

PyTorch has no public way to do that, and its registry imports onnxscript, which `import warpgather`
must not. But the exporter always traces an operator before it looks for its translation.
"""

from __future__ import annotations

import functools
from typing import Any

from warpgather import _torch
from warpgather.onnx import _target


def offer_translations() -> None:
    registry_class = _torch.onnx_registry_class()
    if hasattr(registry_class, "get_decomps"):
        _fill_gaps_in(registry_class)


# On the class, because the registry of the export in progress has been filled already.
@functools.lru_cache(maxsize=None)
def _fill_gaps_in(registry_class: Any) -> None:
    look_up = registry_class.get_decomps

    @functools.wraps(look_up)
    def get_decomps(registry: Any, target: Any) -> Any:
        if getattr(target, "namespace", None) == "warpgather" and not look_up(registry, target):
            from warpgather.onnx._dynamo import table

            if translation := table(_target.chosen() or "standard").get(target):
                registry.register_op(target, translation)
        return look_up(registry, target)

    registry_class.get_decomps = get_decomps

"""Enters the standard translations among the exporter's own, once something exports.

PyTorch has no public way to do that, and its registry imports onnxscript, which `import warpgather`
must not. So this waits for the import with which the exporter fills the registry.
"""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_BUILT_IN_TRANSLATIONS = "torch.onnx._internal.exporter._torchlib.ops"
_REGISTRY = "torch.onnx._internal.exporter._torchlib._torchlib_registry"


def register_with_the_exporter() -> None:
    if _BUILT_IN_TRANSLATIONS in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    try:
        from warpgather.onnx import _tables

        registry = importlib.import_module(_REGISTRY)
        for operator, translation in _tables.STANDARD.items():
            registry.onnx_impl(operator, no_compile=True)(translation)
    except (ImportError, AttributeError, TypeError) as error:
        # Models without our operators must still export.
        warnings.warn(
            f"warpgather could not give torch.onnx.export its standard translations: {error!r}",
            stacklevel=1,
        )


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _BUILT_IN_TRANSLATIONS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._real.exec_module(module)
        _register()

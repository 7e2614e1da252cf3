"""Patches one layer through its own attributes, so that its class, hooks and parameters all stay.

A patch holds its layer only weakly, so a model is freed as soon as it is deleted. Copies and
pickles leave the patches out, and make their own.
"""

from __future__ import annotations

import warnings
import weakref
from functools import partial
from types import MethodType
from typing import Any, Mapping, Sequence

from torch import nn

from warpgather import _torch
from warpgather._patching import functions, ledger, methods, obstacles
from warpgather._patching.methods import Method
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler

_PATCHED_CLASS = "its class has got another method since it was accelerated"
_COPIERS = ("__reduce_ex__", _torch.REPLICATE)


class Handle:
    """The `self` of a layer's patched methods."""

    def __init__(self, layer: nn.Module) -> None:
        self.reference = weakref.ref(layer)
        self.reasons: set[str] = set()  # Why it has handed calls back.

    def layer(self) -> Any:
        layer = self.reference()
        if layer is None:
            raise ReferenceError("a method of an accelerated layer was called after its deletion")
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.layer(),)

    def __getattr__(self, name: str) -> Any:
        """A method that another library has kept is unpickled this way."""
        if name.startswith("__") or name in ("reference", "reasons"):
            raise AttributeError(name)
        if name in methods.functions_of(type(self.layer())):
            return method_of(self, name)
        return getattr(self.layer(), name)


class _Dispatch:
    """Behind a patched method."""

    def __init__(self, kind: type, name: str, method: Method) -> None:
        self.name, self.original, self.method = name, getattr(kind, name), method
        self.place = f"{functions.name_of(kind)}.{name}"
        self.is_current = _torch.constant_when_compiled(
            lambda: getattr(kind, name) is self.original
        )

    def __call__(self, handle: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if type(handle) is Handle:
            layer = handle.layer()
        elif _torch.is_compiling() or _COPIERS[0] not in vars(handle):
            return self._run(handle, *arguments, **keywords)
        else:  # The function is bound to a layer.
            layer, handle = handle, _handle(handle)
        return ledger.noting_in(handle.reasons, self._run, layer, *arguments, **keywords)

    def _run(self, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _torch.COMPILES_ONLY_OWN_METHODS and self.is_current():
            return self.method.run(self.original, layer, *arguments, **keywords)
        current = getattr(type(layer), self.name)
        if current is not self.original:
            obstacles.hand_back(self.place, _PATCHED_CLASS)
            return current(layer, *arguments, **keywords)
        return self.method.run(current, layer, *arguments, **keywords)


class _Held:
    """Behind a sampler that a layer keeps in an attribute."""

    def __init__(self, original: Any, found: Sampler, reasons: set[str]) -> None:
        self.original, self.sampler, self.reasons = original, found, reasons

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        answer = self.sampler.answer
        return ledger.noting_in(self.reasons, answer, self.original, True, *arguments, **keywords)


_dispatchers: dict[Any, Any] = {}


def _bound(handle: Handle, name: str, method: Method) -> MethodType:
    kind = type(handle.layer())
    key = (kind, name, getattr(kind, name), method.kind, getattr(method.run, "args", method.run))
    if key not in _dispatchers:
        target = functions.relay(_Dispatch(kind, name, method))
        function = functions.lookalike(getattr(kind, name), target)
        function.__name__ = name
        _dispatchers[key] = function
    return _bind(_dispatchers[key], handle)


def _bind(function: Any, handle: Handle) -> MethodType:
    return MethodType(function, handle.layer() if _torch.COMPILES_ONLY_OWN_METHODS else handle)


def method_of(handle: Handle, name: str) -> MethodType:
    """For a copy or a pickle, whose library may have changed since."""
    layer = handle.layer()
    method = methods.replacement(type(layer), name)
    if isinstance(method, Method):
        return _bound(handle, name, method)
    reason = method or f"its {name} is no longer one that is known"
    warnings.warn(f"warpgather left a {type(layer).__name__} alone: {reason}", stacklevel=2)
    return MethodType(getattr(type(layer), name), layer)


def _handle(layer: nn.Module) -> Handle:
    copier = vars(layer).get(_COPIERS[0])
    if copier is None or copier.__self__.reference() is not layer:
        handle = Handle(layer)
        copiers = (MethodType(_reduce, handle), MethodType(_replicate, handle))
        vars(layer).update(zip(_COPIERS, copiers))
    return vars(layer)[_COPIERS[0]].__self__


def reasons_of(layer: nn.Module) -> set[str]:
    return _handle(layer).reasons


def patch_method(layer: nn.Module, name: str, method: Method) -> None:
    vars(layer)[name] = _bound(_handle(layer), name, method)


def recognise_held(item: Any) -> Sampler | str | None:
    """For an attribute's value, which may be a partial."""
    is_partial = type(item) is partial
    found = sampler.recognise(item.func if is_partial else item)
    if is_partial and isinstance(found, Sampler) and not found.serves(item.keywords):
        return f"it computes something else with the options {item.keywords}"
    return found


def patch_held(layer: nn.Module, name: str, item: Any, found: Sampler) -> None:
    original = item.func if type(item) is partial else item
    ours = functions.lookalike(original, _Held(original, found, reasons_of(layer)))
    vars(ours)["__prepare_scriptable__"] = lambda: original
    vars(layer)[name] = _with_function(item, ours)


def _with_function(item: Any, function: Any) -> Any:
    return partial(function, *item.args, **item.keywords) if type(item) is partial else function


def _held_original(item: Any) -> Any:
    target = functions.target_of(item.func if type(item) is partial else item)
    return _with_function(item, target.original) if type(target) is _Held else None


def _dispatch_of(item: Any) -> _Dispatch | None:
    target = functions.target_of(item.__func__) if type(item) is MethodType else None
    return functions.relayed(target)


def kind_of(item: Any) -> str | None:
    """Of the patch that an attribute's value is, if it is one."""
    if dispatch := _dispatch_of(item):
        return dispatch.method.kind
    return None if _held_original(item) is None else methods.DEFORMABLE


def runs_patch(layer: nn.Module) -> bool:
    """Whether a call of the layer reaches a patched `forward`, and nothing else."""
    forward = layer.__dict__.get("forward")
    if type(forward) is not MethodType or functions.target_of(forward.__func__) is None:
        return False
    return forward.__func__.__wrapped__ is type(layer).forward  # type: ignore[attr-defined]


def unpatch(layer: nn.Module, name: str) -> None:
    attributes = vars(layer)
    if _dispatch_of(attributes.get(name)):
        del attributes[name]
    elif (original := _held_original(attributes.get(name))) is not None:
        attributes[name] = original
    if not any(map(kind_of, attributes.values())):
        for copier in _COPIERS:
            if type(getattr(attributes.get(copier), "__self__", None)) is Handle:
                del attributes[copier]


def _patches_in(attributes: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    names = [name for name, item in attributes.items() if _dispatch_of(item)]
    held = {name: _held_original(item) for name, item in attributes.items()}
    return names, {name: original for name, original in held.items() if original is not None}


def patch_again(layer: nn.Module, names: Sequence[str], held: Mapping[str, Any]) -> None:
    for name in names:
        method = method_of(_handle(layer), name)
        if _dispatch_of(method):
            vars(layer)[name] = method
    for name, item in held.items():
        found = recognise_held(item)
        if isinstance(found, Sampler):
            patch_held(layer, name, item, found)
        else:
            warnings.warn(f"warpgather left a {type(layer).__name__} alone: {found}", stacklevel=2)
            vars(layer)[name] = item


def _reduce(handle: Handle, protocol: int) -> Any:
    layer = handle.layer()
    kind: Any = type(layer)
    create, arguments, *rest = kind.__reduce_ex__(layer, protocol)
    if not rest or not isinstance(rest[0], dict):
        return (create, arguments, *rest)
    names, held = _patches_in(rest[0])
    left_out = (*names, *held, *_COPIERS)
    state = {name: item for name, item in rest[0].items() if name not in left_out}
    return (restore, (create, arguments, names, held), state, *rest[1:])


# Pickled models refer to this function, and to Handle, by module and name.
def restore(
    create: Any, arguments: Any, names: Sequence[str], held: Mapping[str, Any]
) -> nn.Module:
    layer = create(*arguments)
    patch_again(layer, names, held)
    return layer


def _replicate(handle: Handle) -> nn.Module:
    """For `DataParallel`, whose shallow copy would keep calling the first GPU's layer."""
    layer = handle.layer()
    replica = getattr(type(layer), _torch.REPLICATE)(layer)
    for name in _patches_in(vars(replica))[0]:
        vars(replica)[name] = _bind(vars(layer)[name].__func__, _handle(replica))
    _handle(replica).reasons = handle.reasons
    return replica

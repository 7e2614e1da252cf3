"""Replaces the samplers and autograd functions in a module, whatever its name is."""

from __future__ import annotations

import inspect
import weakref
from functools import partial
from types import FunctionType
from typing import Any, MutableMapping

from torch import nn

from warpgather import _torch
from warpgather._patching import autograd_functions, functions, ledger, libraries, reading
from warpgather._patching.layers import fusion
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler
from warpgather._patching.wrapper import Wrapper

_scanned_classes: weakref.WeakSet[type] = weakref.WeakSet()


def scan(namespace: MutableMapping[str, Any]) -> None:
    module = namespace.get("__name__")
    if reading.is_trusted(module):
        return
    for name, item in list(namespace.items()):
        if type(item) is FunctionType:
            _replace_function(item)
        elif autograd_functions.is_function(item):
            _replace_autograd_function(namespace, name, item)
    # Layers come last, since they are tried with the globals that they will have.
    for item in list(namespace.values()):
        is_own = issubclass(type(item), type) and vars(item).get("__module__") == module
        if is_own and not autograd_functions.is_function(item):
            for member in list(vars(item).values()):
                _replace_function(member.__func__ if type(member) is staticmethod else member)


def scan_around(parent: nn.Module, name: str, child: Any) -> None:
    """A hook for each layer or parameter that joins a model. It reaches the code that no import
    hook sees: scripts, notebooks, and files that are loaded by their path."""
    if _torch.is_compiling():
        return
    for kind in (*type(parent).__mro__, *type(child).__mro__):
        if not reading.is_trusted(kind.__module__) and kind not in _scanned_classes:
            _scanned_classes.add(kind)
            methods = (inspect.unwrap(f) for f in vars(kind).values() if type(f) is FunctionType)
            found = (method.__globals__ for method in methods if type(method) is FunctionType)
            for namespace in {id(one): one for one in found}.values():
                scan(namespace)


def _replace_function(function: Any) -> None:
    # Decorators stay, around the function that they wrap.
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        if functions.target_of(function) is not None:
            return
        function = function.__wrapped__
    if type(function) is not FunctionType or reading.is_trusted(
        function.__globals__.get("__name__")
    ):
        return
    for replace in (*libraries.collect("FUNCTIONS"), fusion.replace):
        replace(function)
    found, place = sampler.recognise(function), functions.name_of(function)
    if isinstance(found, Sampler) and function.__closure__:
        found = "it is a closure, which only warpgather.accelerate can replace"
    if isinstance(found, Sampler):
        functions.redirect(function, lambda original: partial(found.answer, original, False))
        sampler.remember(function, found)
        ledger.replaced(place)
    elif found:
        ledger.left_alone(place, found)


def _replace_autograd_function(namespace: MutableMapping[str, Any], name: str, item: Any) -> None:
    if type(item) is Wrapper:
        return
    found = autograd_functions.recognise(item, exports_ours=False)
    if isinstance(found, Wrapper):
        namespace[name] = found
        ledger.replaced(functions.name_of(item))
    elif found:
        # Its extension's functions are replaced all the same.
        ledger.left_alone(functions.name_of(item), found, warns=False)

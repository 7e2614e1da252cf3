"""A file for each library of which we need to know more than its samplers. It may have the lists:

RULES      what `install` does to modules of known names
KERNELS    an extension's operators, by which the autograd functions around them are known
SAMPLERS   subclasses of Sampler, for functions in PyTorch that are not deformable attention
FORMULAS   subclasses of Formula, for attention layers that differ from Deformable DETR's
FUNCTIONS  each gets every function that `install` finds, and replaces it if it knows it
LAYERS     each gets a class and its `forward`, and returns a Method for `accelerate`, or None
METHODS    likewise, for any other method, without its class
CALLEES    each gets a global of a method, and returns what `accelerate` calls instead, or None
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any


@functools.lru_cache(maxsize=None)
def collect(name: str) -> list[Any]:
    names = (found.name for found in pkgutil.iter_modules(__path__))
    files = (importlib.import_module(f"{__name__}.{file}") for file in names)
    return [item for file in files for item in getattr(file, name, ())]

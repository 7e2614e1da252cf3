"""The one table from the names in older pickles to today's, and what their layers need to run."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any, Callable

from torch import nn

from warpgather import _torch
from warpgather._ops.ms_deform_attn import ms_deform_attn
from warpgather._patching import instance, methods
from warpgather._patching.samplers import sampler
from warpgather._patching.samplers.sampler import Sampler

_FORMS = "by_level merged_levels channels_first counted_points split_levels transformers_layer"
_LAYER = {"forward": "_stored:_forward", "replicate": "_stored:_replicate"}
# Modules within the package. A string is a whole module; in a dict, "module:name" is one name.
_MOVED: dict[str, str | dict[str, str]] = {
    "_accelerate": {
        "accelerate": "_patching.accelerate:accelerate",
        "Report": "_patching.report:Report",
        "_Swap": "_patching.report:Swap",
    },
    "_adapters": {},
    "_adapters.sampler_global": {"bind": "_stored:_bind", "replicate": "_stored:_replicate"},
    "_adapters.torch_pooling": _LAYER,
    "_adapters.transformers": {"forward": "_stored:_inner_forward"},
    "_adapters.transformers_layer": _LAYER,
    "_adapters.transformers_yoso": _LAYER,
    "_deformable_aggregation": "_ops.deformable_aggregation",
    "_feature_maps": "_ops.feature_maps",
    "_geometric_kernel_attn": "_ops.geometric_kernel_attn",
    "_lsh_attention": "_ops.lsh_attention",
    "_max_pool2d": "_ops.max_pool2d",
    "_ms_deform_attn": "_ops.ms_deform_attn",
    "_pool_window": "_ops.pool_window",
    "_samplers": {},
    "_samplers.forms": dict.fromkeys(["answer", *_FORMS.split()], "_stored:_answer"),
    "compat._interfaces": {},
    "compat._interfaces.deformable_detr": "compat._hub.exports",
    "compat._interfaces.yoso": "compat._hub.exports",
}


def _look_up(target: str | dict[str, str], name: str) -> Any:
    if name.startswith("__") or (isinstance(target, dict) and name not in target):
        raise AttributeError(name)
    module, _, name = (f"{target}:{name}" if isinstance(target, str) else target[name]).partition(
        ":"
    )
    return getattr(importlib.import_module(f"warpgather.{module}"), name)


for _name, _target in _MOVED.items():
    _module = sys.modules[f"warpgather.{_name}"] = ModuleType(f"warpgather.{_name}")
    vars(_module).update(__getattr__=partial(_look_up, _target), __path__=[])


def migrate(layer: nn.Module) -> None:
    """Gives a layer of format 1 today's patches. A pickle has no step at which that could be done,
    so it happens at the layer's first call."""
    attributes, names, held = vars(layer), [], {}
    for name, item in list(attributes.items()):
        function = item.func if type(item) is partial else item
        if function is _forward or function is _inner_forward:
            names.append(name)
            del attributes[name]
        elif function is _replicate:
            del attributes[name]
        elif function is _answer:
            original = item.args[1]
            held[name] = partial(original, **item.keywords) if item.keywords else original
    instance.patch_again(layer, names, held)


@_torch.constant_when_compiled
def _prepare(kind: type) -> None:
    _methods[kind] = methods.replacement(kind, "forward")


_methods: dict[type, Any] = {}


def _forward(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not _torch.is_compiling():
        for part in (layer, *layer.children()):
            migrate(part)
    kind = type(layer)
    _prepare(kind)
    if isinstance(_methods[kind], methods.Method):
        return _methods[kind].run(kind.forward, layer, *arguments, **keywords)
    return kind.forward(layer, *arguments, **keywords)


def _bind(layer: Any) -> Callable[..., Any]:
    return partial(_forward, layer)


def _replicate(layer: Any) -> nn.Module:
    migrate(layer)
    return getattr(layer, _torch.REPLICATE)()


def _inner_forward(
    value: Any,
    value_spatial_shapes: Any,
    value_spatial_shapes_list: Any,
    level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    im2col_step: int,
) -> Any:
    """It was stored without its layer."""
    return ms_deform_attn(value, value_spatial_shapes_list, sampling_locations, attention_weights)


@_torch.constant_when_compiled
def _try(original: Any) -> None:
    _samplers[original] = sampler.recognise(original)


_samplers: dict[Any, Any] = {}


def _answer(form: Any, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if original not in _samplers:
        _try(original)
    if isinstance(_samplers[original], Sampler):
        return _samplers[original].answer(original, True, *arguments, **keywords)
    return original(*arguments, **keywords)

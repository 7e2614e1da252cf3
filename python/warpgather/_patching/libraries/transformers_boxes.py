"""transformers' layers for RT-DETRv2, D-FINE and DEIMv2, which are not fused.

Each checks the sizes of its maps in a tensor. That waits for the GPU, and breaks the graph of
torch.compile in every layer. It also gets those sizes in a list, which the host can check.
"""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

from warpgather._ops.geometry import miscounts
from warpgather._patching import functions, instance, methods
from warpgather._patching.libraries import transformers
from warpgather._patching.methods import Method
from warpgather._patching.samplers.sampler import Sampler

_CHECK, _HELD = "torch_compilable_check", "ms_deformable_attn_core"


def _pass(*_: Any) -> None:
    pass


@functools.lru_cache(maxsize=None)
def _unchecked(function: Any) -> Any:
    names = function.__code__.co_names
    has_boxes = {_CHECK, "offset_scale"} <= set(names) and "spatial_shapes_list" in (
        transformers.parameters_of(function)
    )
    if not has_boxes or functions.obstacle_to_substitution(function, [_CHECK]):
        return None
    return functions.with_globals(function, {_CHECK: _pass})


def _recognise(kind: type, function: Any) -> Method | str | None:
    own = functions.unredirected(function)
    copy = _unchecked(own) if transformers.is_attention(own) else None
    if copy is None:
        return None
    parameters = tuple(transformers.parameters_of(own))
    if _HELD in own.__code__.co_names:
        return Method(methods.DEFORMABLE, partial(_run, parameters, copy), _obstacle)
    found = methods.calling_samplers(copy)
    if not isinstance(found, Method):
        return found
    return Method(found.kind, partial(_run, parameters, _with_original(found.run, own)))


@functools.lru_cache(maxsize=None)
def _with_original(run: Any, original: Any) -> Any:
    """One object, so that the layers of a class share a function, and torch.compile its graph."""
    return partial(run, original)


def _run(
    parameters: Any, unchecked: Any, original: Any, layer: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    given = {**dict(zip(parameters, arguments)), **keywords}
    shapes, pixels = given.get("spatial_shapes_list"), given.get("encoder_hidden_states")
    is_unchecked = (
        shapes is not None and pixels is not None and not miscounts(shapes, pixels.shape[1])
    )
    return (unchecked if is_unchecked else original)(layer, *arguments, **keywords)


def _obstacle(layer: Any) -> str | None:
    held = getattr(layer, _HELD, None)
    is_ours = instance.kind_of(held) or isinstance(instance.recognise_held(held), Sampler)
    return None if is_ours else f"its {_HELD} is no known sampler"


def _replace(function: Any) -> None:
    is_new = transformers.is_attention(function) and functions.target_of(function) is None
    if is_new and not function.__closure__ and (copy := _unchecked(function)):
        parameters = transformers.parameters_of(function)
        functions.redirect(function, lambda original: partial(_run, parameters, copy, original))


LAYERS = [_recognise]
FUNCTIONS = [_replace]

"""Layers that keep their sampling function in an attribute: RT-DETR, D-FINE and their kin."""

from functools import partial
from typing import Any

from torch import nn

from warpgather._samplers import forms, probe
from warpgather._samplers.functions import is_redirected

KIND = "deformable"
_NAME = "ms_deformable_attn_core"


def _sampler(layer: nn.Module) -> Any:
    held = vars(layer)[_NAME]
    return held if isinstance(held, partial) else partial(held)


def recognises(layer: nn.Module) -> bool:
    return callable(vars(layer).get(_NAME))


def is_replaced(layer: nn.Module) -> bool:
    function = _sampler(layer).func
    return function is forms.answer or is_redirected(function)


def obstacle(layer: nn.Module) -> str | None:
    sampler = _sampler(layer)
    if sampler.args or not probe.resembles_sampler(sampler.func) or not probe.form_of(sampler.func):
        return f"its {_NAME} does not compute any form of deformable attention that is known"
    return None


def attributes(layer: nn.Module) -> dict[str, Any]:
    sampler = _sampler(layer)
    form: Any = probe.form_of(sampler.func)
    return {_NAME: partial(forms.answer, form, sampler.func, **sampler.keywords)}

"""Gives one layer a `forward` that reads its weights, in a form that copies and pickles."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def attributes(
    layer: nn.Module, forward: Callable[..., Any], replicate: Callable[[Any], nn.Module]
) -> dict[str, Any]:
    return {
        "forward": partial(forward, layer),
        "_replicate_for_data_parallel": partial(replicate, layer),
    }


def runs(layer: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether the layer has got that `forward` from `attributes`."""
    return getattr(vars(layer).get("forward"), "func", None) is forward


def forward_owner(layer: nn.Module) -> type[nn.Module]:
    """The class from which a layer inherits its `forward`."""
    return next(base for base in type(layer).__mro__ if "forward" in vars(base))


def replica(layer: Any, attributes_of: Callable[[nn.Module], dict[str, Any]]) -> nn.Module:
    """For `DataParallel`, whose shallow copy would keep calling the first GPU's layer."""
    copy = type(layer)._replicate_for_data_parallel(layer)
    vars(copy).update(attributes_of(copy))
    return copy

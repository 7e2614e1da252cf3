"""transformers' `MultiScaleDeformableAttention`, of which each model family has its own copy."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from warpgather._adapters import instance
from warpgather._ms_deform_attn import ms_deform_attn

KIND = "deformable"


# Pickled models refer to this function by its module and name.
def forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Sequence[Sequence[int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # Like the layer that this replaces, it goes by the list and takes the levels as packed.
    return ms_deform_attn(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def attributes(layer: nn.Module) -> dict[str, Any]:
    """What to set on a layer to replace it."""
    return {"forward": forward}


def recognises(layer: nn.Module) -> bool:
    return derives_from(layer, "MultiScaleDeformableAttention")


def is_replaced(layer: nn.Module | None) -> bool:
    return layer is not None and vars(layer).get("forward") is forward


def derives_from(layer: nn.Module, class_name: str) -> bool:
    """By name, so that transformers need not be imported."""
    return any(base.__name__ == class_name for base in type(layer).__mro__)


def forward_parameters(owner: type[nn.Module]) -> list[str]:
    """The names after `self`."""
    return list(inspect.signature(owner.forward).parameters)[1:]


def obstacle(layer: nn.Module) -> str | None:
    """Why `forward` might not compute what this layer does, if there is a reason."""
    return foreign_forward(layer, list(inspect.signature(forward).parameters))


def foreign_forward(layer: nn.Module, expected: list[str]) -> str | None:
    """How the class's `forward` differs from one of transformers with these parameters."""
    owner = instance.forward_owner(layer)
    if not owner.__module__.startswith("transformers.models."):
        return f"its forward comes from {owner.__module__}, not from transformers"
    found = forward_parameters(owner)
    if found != expected:
        return f"its forward takes ({', '.join(found)}), not ({', '.join(expected)})"
    return None

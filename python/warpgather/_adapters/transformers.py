"""transformers' `MultiScaleDeformableAttention`, of which each model family has its own copy."""

import inspect
from collections.abc import Sequence

from torch import Tensor, nn

from warpgather._ms_deform_attn import ms_deform_attn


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


def is_sampling_layer(layer: nn.Module) -> bool:
    return any(base.__name__ == "MultiScaleDeformableAttention" for base in type(layer).__mro__)


def forward_owner(layer: nn.Module) -> type[nn.Module]:
    """The class from which a layer inherits its `forward`."""
    return next(base for base in type(layer).__mro__ if "forward" in vars(base))


def forward_parameters(owner: type[nn.Module]) -> list[str]:
    """The names after `self`."""
    return list(inspect.signature(owner.forward).parameters)[1:]


def obstacle(layer: nn.Module) -> str | None:
    """Why `forward` might not compute what this layer does, if there is a reason."""
    owner = forward_owner(layer)
    if not owner.__module__.startswith("transformers.models."):
        return f"its forward comes from {owner.__module__}, not from transformers"
    expected = list(inspect.signature(forward).parameters)
    found = forward_parameters(owner)
    if found != expected:
        return f"its forward takes ({', '.join(found)}), not ({', '.join(expected)})"
    return None

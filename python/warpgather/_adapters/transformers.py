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


def obstacle(layer: nn.Module) -> str | None:
    """Why `forward` might not compute what this layer does, if there is a reason."""
    owner = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    if not owner.__module__.startswith("transformers.models."):
        return f"its forward comes from {owner.__module__}, not from transformers"
    expected = list(inspect.signature(forward).parameters)
    found = list(inspect.signature(owner.forward).parameters)[1:]  # type: ignore[attr-defined]
    if found != expected:
        return f"its forward takes ({', '.join(found)}), not ({', '.join(expected)})"
    return None

"""The layer around transformers' `MultiScaleDeformableAttention`, with its projections.

Replacing its `forward` moves the softmax and the step from offsets to locations into the kernel.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from warpgather._adapters import instance, transformers
from warpgather._geometry import miscounts
from warpgather._ms_deform_attn import around_reference_points

# Those whose layer is known to compute what `forward` does.
_MODULES = {
    f"transformers.models.{family}.modeling_{family}"
    for family in (
        "deformable_detr",
        "grounding_dino",
        "lw_detr",
        "mm_grounding_dino",
        "omdet_turbo",
        "pp_doclayout_v2",
        "pp_doclayout_v3",
        "pp_doclayout_v4",
        "rf_detr",
        "rt_detr",
    )
}


# Pickled models refer to this function and the next by their module and names.
def forward(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Tensor | None = None,
    position_embeddings: Tensor | None = None,
    reference_points: Any = None,
    spatial_shapes: Tensor | None = None,
    spatial_shapes_list: Any = None,
    level_start_index: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    if _is_watched(layer.attn) or miscounts(spatial_shapes_list, encoder_hidden_states.shape[1]):
        return type(layer).forward(
            layer,
            hidden_states,
            attention_mask,
            encoder_hidden_states,
            encoder_attention_mask,
            position_embeddings,
            reference_points,
            spatial_shapes,
            spatial_shapes_list,
            level_start_index,
            *rest,
            **keywords,
        )

    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    value = layer.value_proj(encoder_hidden_states)
    if attention_mask is not None:
        value = torch.where(attention_mask[..., None], value, 0)
    samples = (layer.n_heads, layer.n_levels, layer.n_points)
    logits = layer.attention_weights(query).unflatten(2, samples)
    attended = around_reference_points(
        value.unflatten(2, (layer.n_heads, layer.d_model // layer.n_heads)),
        spatial_shapes_list,
        reference_points.expand(*query.shape[:2], -1, -1),
        layer.sampling_offsets(query).unflatten(2, (*samples, 2)),
        logits,
    )
    # The weights are only for the caller. If it drops them, nothing of them is kept.
    return layer.output_proj(attended), logits.flatten(3).softmax(-1).view_as(logits)


def replicate(layer: Any) -> nn.Module:
    return instance.replica(layer, attributes)


def attributes(layer: nn.Module) -> dict[str, Any]:
    """What to set on a layer to fuse it."""
    return instance.attributes(layer, forward, replicate)


def can_fuse(layer: nn.Module) -> bool:
    """For a layer whose `attn` has been replaced."""
    if "forward" in vars(layer):
        return False
    owner = instance.forward_owner(layer)
    if owner.__module__ not in _MODULES:
        return False
    expected = list(inspect.signature(forward).parameters)[1:-2]
    found = transformers.forward_parameters(owner)
    return found in ([*expected, "kwargs"], [*expected, "output_attentions"])


def _is_watched(sampler: nn.Module) -> bool:
    """Whether someone expects the inner layer to be called, with locations and weights."""
    return sampler.forward is not transformers.forward or bool(
        sampler._forward_hooks
        or sampler._forward_pre_hooks
        or sampler._backward_hooks
        or sampler._backward_pre_hooks
    )

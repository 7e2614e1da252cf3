"""The sampling functions of transformers, of which each model family has its own copy."""

from warpgather.compat._rules import Samplers

_NAMES = [
    "MultiScaleDeformableAttention.forward",
    "multi_scale_deformable_attention",
    "multi_scale_deformable_attention_v2",
]
RULES = [Samplers("transformers.models.*.modeling_*", _NAMES)]

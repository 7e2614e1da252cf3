"""Grounding DINO's extension, and the function that it runs on the CPU."""

from warpgather.compat._interfaces.deformable_detr import EXTENSION
from warpgather.compat._rules import Provide, Samplers

RULES = [
    Provide("*.groundingdino._C", EXTENSION),
    Samplers("*.GroundingDINO.ms_deform_attn", ["multi_scale_deformable_attn_pytorch"]),
]

"""The sampling function of ultralytics' RT-DETR."""

from warpgather.compat._rules import Samplers

RULES = [Samplers("ultralytics.nn.modules.utils", ["multi_scale_deformable_attn_pytorch"])]

"""The sampling functions of the RT-DETR and RT-DETRv2 repository, and of D-FINE's, its fork."""

from warpgather.compat._rules import Samplers

_NAMES = ["deformable_attention_core_func", "deformable_attention_core_func_v2"]
RULES = [Samplers("*.zoo.rtdetr.utils", _NAMES), Samplers("*.zoo.dfine.utils", _NAMES)]

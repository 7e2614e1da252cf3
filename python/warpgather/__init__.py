"""Fast operators that read memory at computed positions, for PyTorch on CUDA and CPU."""

from importlib.metadata import version as _version

# First, because `warpgather run` imports parts of this package as soon as PyTorch is there.
import torch as _  # noqa: F401

from warpgather import compat, lsh, nn, onnx, reference
from warpgather._decompositions import decompositions
from warpgather._ops.dcn import dcn
from warpgather._ops.deformable_aggregation import deformable_aggregation
from warpgather._ops.feature_maps import feature_maps_format
from warpgather._ops.geometric_kernel_attn import geometric_kernel_attn
from warpgather._ops.lsh_attention import lsh_attention
from warpgather._ops.max_pool2d import max_pool2d
from warpgather._ops.ms_deform_attn import ms_deform_attn
from warpgather._patching.accelerate import accelerate

__all__ = [
    "accelerate",
    "compat",
    "dcn",
    "decompositions",
    "deformable_aggregation",
    "feature_maps_format",
    "geometric_kernel_attn",
    "lsh",
    "lsh_attention",
    "max_pool2d",
    "ms_deform_attn",
    "nn",
    "onnx",
    "reference",
]
__version__ = _version("warpgather")

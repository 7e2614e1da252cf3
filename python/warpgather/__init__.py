"""Fast operators that read memory at computed positions, for PyTorch on CUDA and CPU."""

from importlib.metadata import version as _version

from warpgather import compat, lsh, nn, onnx, reference
from warpgather._accelerate import accelerate
from warpgather._deformable_aggregation import deformable_aggregation
from warpgather._feature_maps import feature_maps_format
from warpgather._geometric_kernel_attn import geometric_kernel_attn
from warpgather._lsh_attention import lsh_attention
from warpgather._max_pool2d import max_pool2d
from warpgather._ms_deform_attn import ms_deform_attn

__all__ = [
    "accelerate",
    "compat",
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

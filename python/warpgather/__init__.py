"""Fast operators that read memory at computed positions, for PyTorch on CUDA and CPU."""

from importlib.metadata import version as _version

from warpgather import reference
from warpgather._accelerate import accelerate
from warpgather._ms_deform_attn import ms_deform_attn

__all__ = ["accelerate", "ms_deform_attn", "reference"]
__version__ = _version("warpgather")

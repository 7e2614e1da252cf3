"""How a call reaches the core: through the stable ABI from PyTorch 2.10, and before that in C.

An operator describes itself with an `Operator`, and `register` returns the function that runs it.
"""

from warpgather import _torch
from warpgather._backend.devices import FLOATS, cuda_problem_on, has_kernels, in_memory
from warpgather._backend.libraries import (
    CUDA_PROBLEM,
    REINSTALL,
    USES_STABLE_ABI,
    cpu_isa,
    cuda_build,
    find,
)
from warpgather._backend.operator import Operator, exporters

if _torch.HAS_CUSTOM_OPERATORS:
    from warpgather._backend.registration import register
else:
    from warpgather._backend.eager import register

__all__ = [
    "CUDA_PROBLEM",
    "FLOATS",
    "REINSTALL",
    "USES_STABLE_ABI",
    "Operator",
    "cpu_isa",
    "cuda_build",
    "cuda_problem_on",
    "exporters",
    "find",
    "has_kernels",
    "in_memory",
    "register",
]

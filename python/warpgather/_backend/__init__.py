"""How a call reaches the core: today through PyTorch's dispatcher and its stable ABI.

An operator describes itself with an `Operator`, and `register` returns the function that runs it.
"""

from warpgather._backend.devices import cuda_problem_on, has_kernels
from warpgather._backend.libraries import CUDA_PROBLEM, REINSTALL, cpu_isa, cuda_build, find
from warpgather._backend.operator import Operator
from warpgather._backend.registration import TRACE_LISTENERS, register

__all__ = [
    "CUDA_PROBLEM",
    "REINSTALL",
    "TRACE_LISTENERS",
    "Operator",
    "cpu_isa",
    "cuda_build",
    "cuda_problem_on",
    "find",
    "has_kernels",
    "register",
]

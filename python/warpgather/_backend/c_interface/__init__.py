"""The route for PyTorch before 2.10: ctypes and `c_api.h`. It mirrors `bindings/torch/`."""

from warpgather._backend.c_interface.call import NotInMemory
from warpgather._backend.c_interface.kernels import KERNELS

__all__ = ["KERNELS", "NotInMemory"]

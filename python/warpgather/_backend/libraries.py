"""Loads the compiled libraries, and chooses the route to the kernels."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import Any, Callable, NoReturn

import torch

from warpgather import _torch

REINSTALL = (
    "`pip install --force-reinstall --no-deps --no-cache-dir .` in warpgather's source folder"
)


def find(library: str) -> Path | None:
    # An editable install keeps the libraries apart from the sources; the package's path has both.
    candidates = (Path(folder) / library for folder in sys.modules["warpgather"].__path__)
    return next((path for path in candidates if path.exists()), None)


def _load(load: Callable[[str], Any], library: Path | None) -> Any:
    if library is None:
        raise ImportError(f"warpgather's compiled library is missing. Run {REINSTALL}.")
    try:
        return load(str(library))
    except OSError as error:
        raise ImportError(
            f"warpgather could not load {library} beside PyTorch {torch.__version__}: "
            f"{error.__cause__ or error}. Run {REINSTALL}."
        ) from error


def _load_core() -> Any:
    core = _load(ctypes.CDLL, find("libwarpgather_kernels.so"))
    core.warpgather_last_error.restype = core.warpgather_cuda_build.restype = ctypes.c_char_p
    core.warpgather_host_ask_for_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return core


def _load_binding() -> bool:
    """Returns whether there is one for this PyTorch. A build beside an older one has none."""
    route = os.environ.get("WARPGATHER_ROUTE", "")
    if route not in ("", "c"):
        raise ImportError(f"WARPGATHER_ROUTE must be unset or 'c', but is {route!r}")
    library = find("libwarpgather_torch.so")
    if route or library is None or not _torch.HAS_STABLE_ABI:
        return False
    _load(torch.ops.load_library, library)
    return True


def _load_cuda() -> str | None:
    """Returns why there are no CUDA kernels and what to do about it, or None if there are."""
    if torch.version.hip is not None:
        return "warpgather has no kernels for ROCm."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it."
    library = find("libwarpgather_torch_cuda.so")
    if core.warpgather_cuda_build() is None or (USES_STABLE_ABI and library is None):
        return (
            "this warpgather was built without CUDA. Install the CUDA toolkit, put its nvcc on "
            f"PATH (or set CUDACXX to it), set WARPGATHER_CUDA=ON and run {REINSTALL}."
        )
    try:
        if USES_STABLE_ABI:
            _load(torch.ops.load_library, library)
    except ImportError as error:
        return str(error)
    return None


core = _load_core()
USES_STABLE_ABI = _load_binding()
CUDA_PROBLEM = _load_cuda()
ops = torch.ops.warpgather


def last_error() -> RuntimeError:
    return RuntimeError(core.warpgather_last_error().decode(errors="replace"))


def refuse_cuda(*_: Any) -> NoReturn:
    raise RuntimeError(f"warpgather got a CUDA tensor, but {CUDA_PROBLEM}")


def cpu_isa() -> str:
    name = ctypes.c_char_p()
    if core.warpgather_cpu_isa(ctypes.byref(name)):
        raise last_error()
    return (name.value or b"").decode()


def cuda_build() -> str:
    return core.warpgather_cuda_build().decode()

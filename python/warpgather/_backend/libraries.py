"""Loads the compiled libraries, which register their operators under `torch.ops.warpgather`."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

REINSTALL = (
    "`pip install --force-reinstall --no-deps --no-cache-dir .` in warpgather's source folder"
)


def find(library: str) -> Path | None:
    # An editable install keeps the libraries apart from the sources; the package's path has both.
    candidates = (Path(folder) / library for folder in sys.modules["warpgather"].__path__)
    return next((path for path in candidates if path.exists()), None)


def _load_cpu() -> None:
    library = find("libwarpgather_torch.so")
    if library is None:
        raise ImportError(f"warpgather's compiled library is missing. Run {REINSTALL}.")
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise ImportError(
            f"warpgather could not load {library} beside PyTorch {torch.__version__}: "
            f"{error.__cause__ or error}. It needs PyTorch 2.10 or later; with that, "
            f"run {REINSTALL}."
        ) from error


def _load_cuda() -> str | None:
    """Returns why there are no CUDA kernels and what to do about it, or None if there are."""
    if torch.version.hip is not None:
        return "warpgather has no kernels for ROCm."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it."
    library = find("libwarpgather_torch_cuda.so")
    if library is None:
        return (
            "this warpgather was built without CUDA. Install the CUDA toolkit, put its nvcc on "
            f"PATH (or set CUDACXX to it), set WARPGATHER_CUDA=ON and run {REINSTALL}."
        )
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        return f"{library} did not load: {error.__cause__ or error}. Run {REINSTALL}."
    return None


_load_cpu()
CUDA_PROBLEM = _load_cuda()
ops = torch.ops.warpgather


def cpu_isa() -> str:
    return ops._cpu_isa()


def cuda_build() -> str:
    return ops._cuda_build()

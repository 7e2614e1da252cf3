"""The builds of the kernels that a test can run on."""

import pytest
import torch

from warpgather import _backend

CPU_BACKENDS = ["baseline", "avx2", "avx512"]


def select_backend(request, monkeypatch, name):
    if name.startswith("cuda"):
        monkeypatch.setenv("WARPGATHER_CUDA_SCATTER", name.partition("-")[2])
        if not torch.cuda.is_available():
            (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("no GPU")
        return torch.device("cuda", 0)
    if name != "cpu":
        monkeypatch.setenv("WARPGATHER_CPU_ISA", name)
        try:
            _backend.cpu_isa()
        except RuntimeError:
            pytest.skip(f"the processor has no {name}")
    return torch.device("cpu")

"""The builds of the kernels that a test can run on."""

import pytest
import torch

from warpgather import _backend
from warpgather._backend.libraries import core

CPU_BACKENDS = ["baseline", "avx2", "avx512"]
# In the order of ScatterKind.
_SCATTERS = [
    "",
    "atomic",
    "ordered",
    "bands",
    "bins",
    "patches",
    "ordered_patches",
    "sorted",
    "global",
]


def override_cuda(request, scatter="", lsh_shared_bytes=0):
    """Until the test ends. See src/cuda/overrides.h."""
    core.warpgather_host_override_cuda(_SCATTERS.index(scatter), lsh_shared_bytes)
    request.addfinalizer(lambda: core.warpgather_host_override_cuda(0, 0))


def launched_kernels(task):
    """Their names, in one string."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        task()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


def select_backend(request, monkeypatch, name):
    if name.startswith("cuda"):
        override_cuda(request, name.partition("-")[2])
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

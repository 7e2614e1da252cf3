import os

import pytest
import torch
import torch._functorch.config
from hypothesis import HealthCheck, settings

from warpgather._native import ops

# The same examples on every run. The fixtures that a test shares among them hold no state.
settings.register_profile(
    "warpgather",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("warpgather")

# Some versions of PyTorch refuse matrix products in deterministic mode without this.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

# The cache on disk would answer with the backward graphs of whichever build ran before.
torch._functorch.config.enable_autograd_cache = False

CPU_BACKENDS = ["baseline", "avx2", "avx512"]
# Left alone, small inputs would all take the atomic scatter.
GPU_BACKENDS = ["cuda", "cuda-sorted", "cuda-global"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")


def select_backend(request, monkeypatch, name):
    if name in GPU_BACKENDS:
        monkeypatch.setenv("WARPGATHER_CUDA_SCATTER", name.partition("-")[2])
        if not torch.cuda.is_available():
            (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("no GPU")
        return torch.device("cuda", 0)
    if name != "cpu":
        monkeypatch.setenv("WARPGATHER_CPU_ISA", name)
        try:
            ops._cpu_isa()
        except RuntimeError:
            pytest.skip(f"the processor has no {name}")
    return torch.device("cpu")


@pytest.fixture(params=[*CPU_BACKENDS, *GPU_BACKENDS])
def backend(request, monkeypatch):
    """A device for each build of the kernels."""
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=CPU_BACKENDS)
def cpu_backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=["cuda"])
def gpu(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(scope="session")
def lazy_device():
    """One that has no kernels of ours. It can be started only once."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@pytest.fixture(autouse=True)
def restore_torch_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)

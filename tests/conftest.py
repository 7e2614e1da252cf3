import pytest
import torch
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

CPU_BACKENDS = ["baseline", "avx2", "avx512"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")


def select_backend(request, monkeypatch, name):
    if name == "cuda":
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


@pytest.fixture(params=[*CPU_BACKENDS, "cuda"])
def backend(request, monkeypatch):
    """A device for each build of the kernels."""
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=CPU_BACKENDS)
def cpu_backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=["cuda"])
def gpu(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(autouse=True)
def restore_torch_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)

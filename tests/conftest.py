import importlib
import os

import pytest
import torch
from backends import CPU_BACKENDS, select_backend
from hypothesis import HealthCheck, settings
from installing import undoing_install
from versions import is_at_least, reason_to_skip, skip_before

import warpgather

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
if is_at_least("2.5"):
    importlib.import_module("torch._functorch.config").enable_autograd_cache = False

# Left alone, small inputs would miss most scatters. The sanitizers reach the last three through
# other tests.
GPU_BACKENDS = ["cuda-atomic", "cuda-bands", "cuda-sorted", "cuda-global"] + [
    pytest.param(name, marks=pytest.mark.unsanitized)
    for name in ("cuda", "cuda-bins", "cuda-patches")
]


# What these need of PyTorch, or of the packages that need it.
_NEEDS = {
    "1.13": "export/older patching/test_chosen_onnx_nodes.py",
    "2.4": "ops/test_flops.py",
    "2.10": "export/newer ops/distributed stored test_benchmarks.py test_docs.py "
    "test_examples.py test_package.py patching/test_accelerate.py patching/test_accelerate_yoso.py",
}
collect_ignore = " ".join(v for k, v in _NEEDS.items() if not is_at_least(k)).split()


def _skipping_what_pytorch_lacks():
    try:
        return (yield)
    except Exception as error:
        if reason := reason_to_skip(pytest.ExceptionInfo.from_exception(error)):
            pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(
    _skipping_what_pytorch_lacks
)


def pytest_collection_modifyitems(items):
    def repeats_the_atomic_scatter(item):
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        has_patches = "cuda-patches" in (chosen.get("backend"), chosen.get("gpu_backend"))
        is_drawn = hasattr(getattr(item, "obj", None), "hypothesis")
        return (
            has_patches
            and not is_drawn
            and chosen.get("dtype") not in (torch.float16, torch.bfloat16)
        )

    items[:] = [item for item in items if not repeats_the_atomic_scatter(item)]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")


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
    skip_before("2.4")
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@pytest.fixture(autouse=True)
def restore_torch_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`compat.install`, undone after the test. Modules can be imported from `tmp_path`."""
    monkeypatch.syspath_prepend(tmp_path)
    with undoing_install(tmp_path):
        yield warpgather.compat.install


@pytest.fixture(scope="session")
def onnx_library():
    """The path of the ONNX Runtime library. WARPGATHER_ONNXRUNTIME=ON makes its absence fail."""
    try:
        return warpgather.onnx.runtime_library()
    except RuntimeError as error:
        is_required = os.environ.get("WARPGATHER_ONNXRUNTIME") == "ON"
        (pytest.fail if is_required else pytest.skip)(str(error))

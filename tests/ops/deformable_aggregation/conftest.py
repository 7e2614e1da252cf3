import pytest
from backends import CPU_BACKENDS, select_backend

# This operator has one scatter, with two sorts.
GPU_BACKENDS = ["cuda", "cuda-global"]


@pytest.fixture(params=[*CPU_BACKENDS, *GPU_BACKENDS])
def backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)

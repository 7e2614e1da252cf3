import pytest
from backends import CPU_BACKENDS, select_backend


@pytest.fixture(params=[*CPU_BACKENDS, "cuda"])
def backend(request, monkeypatch):
    return select_backend(request, monkeypatch, request.param)

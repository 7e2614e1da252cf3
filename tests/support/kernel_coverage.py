"""A pytest plugin: the run fails unless its tests launch every compiled CUDA kernel."""

import re
import subprocess

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from warpgather import _backend

launched = set()


def compiled_kernels():
    library = _backend.find("libwarpgather_kernels.so")
    if library is None:
        raise pytest.UsageError(f"kernel_coverage needs CUDA kernels, but {_backend.CUDA_PROBLEM}")
    symbols = subprocess.check_output(["cuobjdump", "--dump-elf-symbols", library], text=True)
    names = re.findall(r"STO_ENTRY\s+(\S+)", symbols)
    # CUB only asks the driver about its empty kernel.
    return {torch._C._demangle(name) for name in names if "EmptyKernel" not in name}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        result = yield
        torch.cuda.synchronize()
    # The profiler leaves long names mangled.
    names = {
        torch._C._demangle(event.name()) for event in profiler.profiler.kineto_results.events()
    }
    # Through the report, which also reaches this process from the workers of pytest-xdist.
    item.user_properties.append(("kernels", sorted(names)))
    return result


def pytest_runtest_logreport(report):
    launched.update(dict(report.user_properties).get("kernels", ()))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    compiled = compiled_kernels()
    missed = sorted(compiled - launched)
    terminal = session.config.get_terminal_writer()
    terminal.line(f"\nLaunched {len(compiled) - len(missed)} of {len(compiled)} kernels.")
    for kernel in missed:
        terminal.line(f"never launched: {kernel}")
    if missed or not compiled:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

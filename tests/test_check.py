"""`warpgather check`, and what a broken or partial install says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import warpgather as wg
from warpgather import _backend
from warpgather._cli import main


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_a_good_install_passes(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    for fact in (wg.__version__, torch.__version__, f"{_backend.cpu_isa()} kernels"):
        assert fact in output
    assert output.count(" ok\n") == 24 * (1 + torch.cuda.device_count())


@pytest.mark.parametrize("operator", ["ms_deform_attn", "lsh_attention", "max_pool2d"])
def test_a_wrong_result_fails_with_a_remedy(capsys, monkeypatch, operator):
    right = getattr(wg, operator)
    monkeypatch.setattr(wg, operator, lambda *a, **k: right(*a, **k) * 1.0001)
    assert main(["check"]) == 1
    problem = f"{operator} is wrong on cpu in torch.float32. Do not use this build: run"
    assert problem in capsys.readouterr().out


def test_a_bad_instruction_set_fails_the_process():
    result = python("-m", "warpgather", "check", WARPGATHER_CPU_ISA="neon9")
    assert result.returncode == 1
    assert "Problem: WARPGATHER_CPU_ISA must be unset or name" in result.stdout


@pytest.fixture
def install_without(tmp_path):
    """Runs code on a copy of the package that lacks one library."""

    def run(library, code):
        for folder in wg.__path__:
            ignore = shutil.ignore_patterns(library, "__pycache__")
            shutil.copytree(folder, tmp_path / "warpgather", dirs_exist_ok=True, ignore=ignore)
        # Without `site`, so that an editable install cannot redirect the import.
        paths = [str(tmp_path), *(path for path in sys.path if Path(path).is_dir())]
        return python("-S", "-c", code, PYTHONPATH=os.pathsep.join(paths))

    return run


def test_a_build_without_onnx_runtimes_header_says_so(capsys, monkeypatch):
    monkeypatch.setattr(_backend, "find", lambda library: None)
    assert main(["check"]) == 0
    assert re.search(
        r"ONNX Runtime library +none.*headers.*ONNXRUNTIME_ROOT", capsys.readouterr().out
    )


stable_abi = pytest.mark.skipif(not _backend.USES_STABLE_ABI, reason="it has no binding for CUDA")


@stable_abi
@pytest.mark.skipif(torch.version.cuda is None, reason="PyTorch has no CUDA")
def test_a_build_without_cuda_says_how_to_rebuild(install_without):
    result = install_without(
        "libwarpgather_torch_cuda.so",
        "import torch, warpgather\n"
        "cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)\n"
        "tensors = [torch.zeros(1)] * 3\n"
        "torch.ops.warpgather.ms_deform_attn.default.redispatch(cuda, *tensors, *[None] * 4)",
    )
    assert "got a CUDA tensor, but this warpgather was built without CUDA" in result.stderr
    assert "nvcc" in result.stderr
    assert "pip install" in result.stderr


@stable_abi
def test_a_build_without_cuda_on_a_gpu(gpu, install_without):
    result = install_without(
        "libwarpgather_torch_cuda.so",
        "import torch, warpgather._cli\n"
        "print('exit', warpgather._cli.main(['check']))\n"
        "value, locations = torch.zeros(1, 1, 1, 1).cuda(), torch.zeros(1, 1, 1, 1, 1, 2).cuda()\n"
        "warpgather.ms_deform_attn(value, [(1, 1)], locations, locations[..., 0])",
    )
    assert "Problem: There is a GPU, but this warpgather was built without CUDA" in result.stdout
    assert "exit 1" in result.stdout
    assert "got a CUDA tensor, but this warpgather was built without CUDA" in result.stderr


def test_a_build_beside_an_older_pytorch_uses_the_c_interface(install_without):
    program = "import warpgather._cli; warpgather._cli.main(['check'])"
    output = install_without("libwarpgather_torch.so", program).stdout
    assert "the C interface" in output
    assert "All checks passed" in output


def test_a_missing_library_says_how_to_rebuild(install_without):
    result = install_without("libwarpgather_kernels.so", "import warpgather")
    assert (
        "ImportError: warpgather's compiled library is missing. Run `pip install" in result.stderr
    )

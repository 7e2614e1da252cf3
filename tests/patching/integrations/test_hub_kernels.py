"""The folders of `warpgather kernels`, through the real `kernels` package."""

import contextlib
import io
import json
import logging
import re
import shlex

import kernels
import pytest
import torch
from installing import python
from kernel_calls import KernelCalls
from small_models import scores, small_model
from swapping import assert_same, check_compile, observe
from transformers.models.yoso import modeling_yoso

import warpgather as wg
from warpgather import _cli


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder, and the value of LOCAL_KERNELS that the command suggests."""
    folder = tmp_path_factory.mktemp("hub") / "new folder"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert _cli.main(["kernels", str(folder)]) == 0
    return folder, shlex.split(re.search("LOCAL_KERNELS=(.*)", output.getvalue())[1])[0]


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_get_local_kernel(written, device, backend, caplog):
    with caplog.at_level(logging.WARNING):
        kernel = kernels.get_local_kernel(written[0] / "deformable-detr", backend=backend)
    assert caplog.messages == []
    value = torch.randn(2, 12, 2, 4, device=device, requires_grad=True)
    geometry = (torch.tensor([[3, 4]], device=device), torch.tensor([0], device=device))
    samples = [torch.rand(2, 5, 2, 1, 3, *last, device=device) for last in ([2], [])]
    want = wg.reference.ms_deform_attn(value, [(3, 4)], *samples)
    inputs = (value, *geometry, *samples)
    torch.testing.assert_close(kernel.ms_deform_attn_forward(*inputs, im2col_step=64), want)
    output = kernel.layers.MultiScaleDeformableAttentionFunction.apply(*inputs, 64)
    gradients = [torch.autograd.grad(result, value, want)[0] for result in (output, want)]
    torch.testing.assert_close(gradients[0], gradients[1])
    torch.testing.assert_close(kernel.ms_deform_attn_backward(*inputs, want, 64)[0], gradients[1])


def test_kernelize(written, device):
    model, inputs = small_model("DeformableDetr", device, torch.float64)

    def run(model):
        return scores(model(**inputs))

    want, _ = observe(model, run)
    name = "MultiScaleDeformableAttention"
    layer = kernels.LocalLayerRepository(written[0] / "deformable-detr", layer_name=name)
    with kernels.use_kernel_mapping({name: {device.type: layer}}, inherit_mapping=False):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(model, mode=mode, device=device.type)
    got, calls = observe(model, run)
    assert (calls.ours, calls.theirs) == (3, 0)
    assert_same(got, want)
    check_compile(model, run)


@pytest.mark.parametrize("version", [1, 2])
def test_local_kernels_answers_for_each_version_that_transformers_asks_for(
    written, monkeypatch, version
):
    monkeypatch.setenv("LOCAL_KERNELS", written[1])
    name = "MultiScaleDeformableAttention"
    layer = kernels.LayerRepository(
        "kernels-community/deformable-detr", layer_name=name, version=version
    )
    assert layer.load().__module__.startswith("warpgather.")


def test_transformers_yoso_loads_its_kernel_from_local_kernels(written, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", written[1])
    monkeypatch.setattr(modeling_yoso, "lsh_cumulation", None)
    modeling_yoso.load_cuda_kernels()
    mask, vectors = torch.ones(2, 9).int(), torch.randn(3, 2, 9, 32, requires_grad=True)
    config = {"hash_code_len": 3, "num_hash": 8, "use_fast_hash": True, "lsh_backward": True}
    torch.manual_seed(1)
    with KernelCalls() as calls:
        got = modeling_yoso.YosoLSHCumulation.apply(mask, mask, *vectors, config)
        gradient = torch.autograd.grad(got, vectors, got)
    assert calls.counts["lsh_cumulation"] == 4
    torch.manual_seed(1)
    want = wg.reference.lsh_attention(*vectors, num_hashes=8, code_bits=3, normalize=False)
    torch.testing.assert_close([got, gradient], [want, torch.autograd.grad(want, vectors, got)])


@pytest.mark.parametrize("name", ["deformable-detr", "yoso"])
def test_kernels_benchmark(written, tmp_path, name):
    # It takes a CUDA build of PyTorch to mean that there is a GPU.
    program = """if True:
        import importlib.metadata, torch
        if not torch.cuda.is_available():
            torch.version.cuda = None
        importlib.metadata.entry_points(group="console_scripts")["kernels"].load()()
    """
    options = ["--iterations", 2, "--warmup", 0, "--output", "times.json"]
    python("-c", program, "benchmark", written[0] / name, *options, cwd=tmp_path)
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert [result["verified"] for result in results] == [True, True]


def test_it_writes_over_its_own_folders_only(tmp_path, capsys):
    for _ in range(2):
        assert _cli.main(["kernels", str(tmp_path / "ours")]) == 0
    theirs = tmp_path / "yoso" / "build" / "torch-cpu" / "__init__.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    for folder, message in [(tmp_path, "yoso holds something else"), (theirs, "Not a directory")]:
        with pytest.raises(SystemExit, match="2"):
            _cli.main(["kernels", str(folder)])
        assert message in capsys.readouterr().err
    assert theirs.read_text() == "theirs"
    assert not (tmp_path / "deformable-detr").exists()

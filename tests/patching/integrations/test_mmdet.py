import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from installing import python, warpgather
from kernel_calls import KernelCalls
from swapping import check_accelerate, check_compile, check_install

import warpgather as wg
from warpgather._patching.libraries import mmcv_focal_loss

SCRIPT = Path(__file__).with_name("small_dino.py")


class CompiledExtension(ModuleType):
    """With this, mmcv-lite is as the full mmcv on a machine without a GPU."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*arguments, **keywords):
            raise RuntimeError(f"mmcv._ext.{name} is not compiled for this device")

        return refuse


@pytest.fixture(scope="module")
def dino():
    sys.modules.setdefault("mmcv._ext", CompiledExtension("mmcv._ext"))
    importlib.import_module("mmcv.ops")
    return importlib.import_module("small_dino")


def detector(dino):
    images, samples = dino.batch()

    def run(model):
        # It makes float32 reference points and position embeddings, unless told otherwise.
        torch.set_default_dtype(torch.float64)
        try:
            return model(images.double(), samples, mode="tensor")[0]
        finally:
            torch.set_default_dtype(torch.float32)

    model = dino.small_dino().double().eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(in_float64)
    return model, run


def in_float64(layer, inputs):
    return inputs[0].double()


def test_accelerate(dino):
    report, calls = check_accelerate(*detector(dino))
    assert len(report.replaced) == 4
    assert (report.fused, calls.fused) == (report.replaced, 4)


def test_install(dino, install):
    assert check_install(*detector(dino), install).fused == 4


def layer(device):
    attention = sys.modules["mmcv.ops"].MultiScaleDeformableAttention(16, 2, 2, batch_first=True)
    torch.nn.init.normal_(attention.sampling_offsets.weight)
    inputs = {
        "query": torch.randn(2, 41, 16).double(),
        "reference_points": torch.rand(2, 41, 2, 2).double(),
        "spatial_shapes": torch.tensor([(5, 7), (3, 2)]),
        "level_start_index": torch.tensor([0, 35]),
    }
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    return attention.to(device, torch.float64).eval(), lambda model: model(**inputs)


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_the_layer_on_each_device(dino, install, device, how):
    """On a GPU it calls the extension's wrapper, and the sampling function elsewhere."""
    model, run = layer("cpu")
    want = run(model)
    torch.manual_seed(0)
    model, run = layer(device)
    wg.accelerate(model) if how == "accelerate" else install()
    with KernelCalls() as calls:
        torch.testing.assert_close(run(model).cpu(), want)
    assert calls.ours == 1
    check_compile(model, run)


def in_plain_pytorch(monkeypatch):
    """Keeps mmcv and mmdet from their extension on a GPU too."""
    monkeypatch.setattr("mmcv.ops.multi_scale_deform_attn.IS_CUDA_AVAILABLE", False)
    monkeypatch.setattr("mmdet.models.losses.focal_loss.sigmoid_focal_loss", plain_focal_loss)


def plain_focal_loss(logits, target, *arguments, **keywords):
    one_hot = torch.nn.functional.one_hot(target, logits.shape[1] + 1)[:, :-1]
    module = importlib.import_module("mmdet.models.losses.focal_loss")
    return module.py_sigmoid_focal_loss(logits, one_hot, *arguments, **keywords)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_focal_loss_that_stands_in_is_mmdets(dino, device, monkeypatch, is_weighted):
    monkeypatch.setattr("mmcv.ops.focal_loss.ext_module", mmcv_focal_loss)
    logits = (torch.randn(9, 4, dtype=torch.float64, device=device) * 8).requires_grad_()
    target = torch.arange(9, device=device) % 5
    weights = torch.tensor([0.5, 2, 3, 4, 1]).to(logits)
    got = sys.modules["mmcv.ops"].sigmoid_focal_loss(
        logits, target, 1.5, 0.3, weights[:4] if is_weighted else None, "none"
    )
    want = plain_focal_loss(
        logits, target, weights[target] if is_weighted else None, 1.5, 0.3, "none"
    )
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, want) for one in (got, want)))


def test_a_training_step_on_mmcv_lite_under_warpgather_run(dino, device, tmp_path, monkeypatch):
    assert "No module named 'mmcv._ext'" in python(SCRIPT, device, cwd=tmp_path, status=1).stderr
    finished = warpgather("run", SCRIPT, device, cwd=tmp_path)
    assert "warpgather: replaced mmcv._ext" in finished.stderr
    losses, operators = finished.stdout.splitlines()[-2:]
    assert "warpgather::_ms_deform_attn_gradients" in operators
    assert "grid_sampler" not in operators
    before, after = map(float, losses.split())
    in_plain_pytorch(monkeypatch)
    assert [before, after] == pytest.approx(dino.training_step(dino.small_dino(), device), rel=1e-3)
    assert after < before

import pytest
import torch
from detectors import randomise
from swapping import check_accelerate, check_compile, check_install, observe

import warpgather as wg

with pytest.MonkeyPatch.context() as patch:
    if not hasattr(torch.jit, "script"):  # rfdetr scripts its loss functions at import.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from rfdetr import RFDETRNano  # noqa: F401
    from rfdetr.config import RFDETRNanoConfig
    from rfdetr.models.lwdetr import build_model_from_config
    from rfdetr.models.ops.modules import MSDeformAttn

SMALL = {
    "pretrain_weights": None,
    "device": "cpu",
    "resolution": 128,
    "positional_encoding_size": 8,
    "out_feature_indexes": [1, 2],
    "projector_scale": ["P4", "P5"],
    "hidden_dim": 64,
    "num_queries": 10,
    "num_select": 10,
    "group_detr": 1,
}


def shortened(model):
    """Only the first blocks of its backbone are used, so only they are kept."""
    for blocks in (part.layer for part in model.backbone.modules() if hasattr(part, "layer")):
        del blocks[2:]
    randomise(model)
    return model


def detector(device):
    """It has two levels."""
    model = shortened(build_model_from_config(RFDETRNanoConfig(**SMALL)))
    images = torch.randn(2, 3, 128, 128, dtype=torch.float64, device=device)
    return model.to(device, torch.float64).eval(), lambda model: model(images)["pred_logits"]


def test_accelerate(device):
    report, calls = check_accelerate(*detector(device))
    assert len(report.replaced) == 2
    assert (report.fused, calls.fused) == (report.replaced, 2)


def test_install(device, install):
    assert check_install(*detector(device), install).fused == 2


def layer():
    attention = MSDeformAttn(d_model=16, n_levels=2, n_heads=2)
    randomise(attention)
    shapes = [(5, 7), (3, 2)]
    inputs = [torch.randn(2, 9, 16), torch.rand(2, 9, 2, 4), torch.randn(2, 41, 16)]
    inputs += [torch.tensor(shapes), torch.tensor([0, 35])]
    return attention, lambda model: model(*inputs, input_spatial_shapes_hw=shapes)


def test_compile():
    model, run = layer()
    wg.accelerate(model)
    check_compile(model, run)


def test_the_export_mode_gives_the_same(install):
    model, run = layer()
    want, _ = observe(model, run)
    install()
    model.export()
    got, calls = observe(model, run)
    assert (calls.ours, calls.theirs) == (1, 0)
    torch.testing.assert_close(got, want)

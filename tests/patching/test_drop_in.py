"""The rule as a property: whatever is done with a model, warpgather does not change the result."""

from typing import List, Tuple

import ordinary_uses
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from versions import is_at_least, later

import warpgather as wg
from warpgather import _torch

Scores = later("small_models", "Scores", "2.10")

pytestmark = pytest.mark.filterwarnings("ignore")


class Pool(nn.MaxPool2d):
    pass


def convolutional(_):
    layers = [nn.Conv2d(2, 3, 3), nn.Tanh(), nn.MaxPool2d(3, 2, 1), Pool(2), nn.Conv2d(3, 2, 1)]
    return nn.Sequential(*layers)


def typed_sampler(
    value: torch.Tensor,
    shapes: List[Tuple[int, int]],
    locations: torch.Tensor,
    weights: torch.Tensor,
):
    """One that TorchScript can compile."""
    batch, _, heads, channels = value.shape
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    maps = value.permute(0, 2, 3, 1).split([height * width for height, width in shapes], 3)
    samples = []
    for level, (height, width) in enumerate(shapes):
        images = maps[level].reshape(batch * heads, channels, height, width)
        samples.append(F.grid_sample(images, grids[:, :, level], align_corners=False))
    sums = (torch.stack(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum((3, 4))
    return sums.reshape(batch, heads * channels, -1).transpose(1, 2)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.core = nn.Linear(8, 44), typed_sampler

    def forward(self, pixels):
        features = self.projection(pixels)
        value = features[..., :8].reshape(2, 41, 2, 4)
        samples = features[..., 8:].reshape(2, 41, 2, 2, 3, 3).sigmoid()
        locations, weights, shapes = samples[..., :2], samples[..., 2], [(5, 7), (2, 3)]
        first = self.core(value, shapes, locations, weights)
        return first + typed_sampler(value.cos(), shapes, locations, weights)


PIXELS, IMAGES = (2, 41, 8), (2, 3, 96, 96)
# How to build it from a project's code, its input, and uses that must work without warpgather.
MODELS = {
    "pooling": (convolutional, (2, 2, 40, 42), ordinary_uses.USES),
    "global": (lambda code: code.CallsGlobal(), PIXELS, ["hook", "patch_classes"]),
    "decorated": (lambda code: code.Decorated(), PIXELS, []),
    "attribute": (lambda code: code.HoldsFunction(), PIXELS, ["trace", "export", "compile"]),
    "merged levels": (lambda code: code.MergesLevels(), PIXELS, []),
    "channels first": (lambda code: code.HasChannelsFirst(), PIXELS, []),
    "split levels": (lambda code: code.SplitsLevels(), PIXELS, ["compile", "count_flops"]),
    "discrete": (lambda code: code.SplitsLevels("discrete"), PIXELS, ["gradient_penalty"]),
    "reshape": (lambda code: code.Reshapes(), PIXELS, []),
    "scriptable": (lambda _: Scriptable(), PIXELS, ["script", "older_onnx_export"]),
    "DeformableDetr": (
        lambda _: Scores("DeformableDetr"),
        IMAGES,
        ["trace", "hook", "count_flops"],
    ),
}
# Other tests compile and export this model.
SLOW = {("DeformableDetr", use) for use in ("compile", "export", "older_onnx_export")}


def prepared(name, code, device):
    torch.manual_seed(0)
    return nn.Sequential(MODELS[name][0](code)).to(device, torch.float64)


def input_of(name, device):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(MODELS[name][1], generator=generator).to(device, torch.float64)


@pytest.mark.parametrize("name", MODELS)
def test_the_same_result(project, install, device, name):
    code, x = project().research_code, input_of(name, device)

    def build():
        return prepared(name, code, device)

    uses = [use for use in ordinary_uses.USES if (name, use) not in SLOW]
    wanted = {use: ordinary_uses.without(use, build, x) for use in uses}
    wanted = {use: want for use, want in wanted.items() if want is not None}
    assert wanted.keys() >= set(MODELS[name][2] if is_at_least("2.10") else ["train", "hook"])
    for use, want in wanted.items():
        model = build()
        assert not wg.accelerate(model).skipped
        ordinary_uses.check(use, model, x, want)
    if name != "pooling":
        install()
        for use, want in wanted.items():
            ordinary_uses.check(use, build(), x, want)


@pytest.mark.parametrize("name", MODELS)
def test_a_deleted_model_is_freed_at_once_even_while_its_report_is_kept(project, name):
    code = project().research_code

    def build():
        model = prepared(name, code, "cpu")
        return model, wg.accelerate(model)

    if _torch.COMPILES_ONLY_OWN_METHODS:
        pytest.skip("here the garbage collector frees it")
    assert ordinary_uses.is_freed_at_once(build, input_of(name, "cpu"))

"""The drop-in rule as a property, on the attention of each library as its own models call it."""

import copy
import functools
import importlib
import sys

import ordinary_uses
import pytest
import test_mmdet
import test_rfdetr
import test_ultralytics
import torch
import transformers
from small_models import FAMILIES, small_model
from torch import nn
from torch.utils._pytree import tree_map_only

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore")


class Replay(nn.Module):
    """A model's last attention layer, on the arguments that it got there, each times the input."""

    def __init__(self, model, run):
        super().__init__()
        *_, self.layer = (one for one in model.modules() if hasattr(one, "sampling_offsets"))

        def record(_, arguments, keywords):
            self.call = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords))

        with self.layer.register_forward_pre_hook(record, with_kwargs=True), torch.no_grad():
            run(model)
        self.layer = copy.deepcopy(self.layer)
        for layer in self.layer.modules():
            layer._forward_hooks.clear(), layer._forward_pre_hooks.clear()

    def forward(self, factor):
        def scaled(item):
            if not isinstance(item, torch.Tensor):
                return item
            item = item.to(factor.device)
            return item.to(factor.dtype) * factor if item.is_floating_point() else item

        arguments, keywords = self.call
        output = self.layer(*map(scaled, arguments), **{n: scaled(x) for n, x in keywords.items()})
        return output[0] if isinstance(output, tuple) else output


@functools.cache
def replay(library):
    if library == "ultralytics":
        return Replay(*test_ultralytics.detector("cpu"))
    if library == "rfdetr":
        return Replay(*test_rfdetr.detector("cpu"))
    if library == "mmdet":
        sys.modules.setdefault("mmcv._ext", test_mmdet.CompiledExtension("mmcv._ext"))
        return Replay(*test_mmdet.detector(importlib.import_module("small_dino")))
    if not hasattr(transformers, f"{library}Config"):
        pytest.skip(f"transformers {transformers.__version__} does not have it yet")
    model, inputs = small_model(library, dtype=torch.float64)
    return Replay(model, lambda model: model(**inputs))


LIBRARIES = [*FAMILIES, "ultralytics", "rfdetr", "mmdet"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_same_result(install, library):
    def build():
        return copy.deepcopy(replay(library)).double()

    def accelerated():
        model = build()
        return model, wg.accelerate(model)

    x = torch.tensor([0.97], dtype=torch.float64)
    # All before any swap, since `install` lasts.
    wanted = {use: ordinary_uses.without(use, build, x) for use in ordinary_uses.USES}
    wanted = {use: want for use, want in wanted.items() if want is not None}
    assert len(wanted) >= 14
    for use, want in wanted.items():
        ordinary_uses.check(use, accelerated()[0], x, want)
    assert ordinary_uses.is_freed_at_once(accelerated, x)
    install()
    for use, want in wanted.items():
        ordinary_uses.check(use, build(), x, want)
    assert ordinary_uses.is_freed_at_once(accelerated, x)

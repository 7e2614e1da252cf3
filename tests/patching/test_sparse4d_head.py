"""An unedited head like Sparse4D's gets the fused softmax and the shared gradient."""

import copy
import importlib
import pickle

import pytest
import torch
from installing import write_files
from kernel_calls import eager_kernels
from test_install import AGGREGATION
from versions import needs, skip_before

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore:warpgather left")

HEAD = """
    import torch
    from torch import nn
    from .ops.aggregation import Aggregate, feature_maps_format

    class Layer(nn.Module):
        num_cams, num_levels, num_pts, num_groups = 3, 2, 5, 4
        attn_drop, use_deformable_func = 0.15, True

        def __init__(self, has_cameras):
            super().__init__()
            self.camera_encoder = nn.Linear(12, 8) if has_cameras else None
            self.weights_fc = nn.Linear(8, 40 if has_cameras else 120)
            self.points = nn.Linear(8, 30)

        def _get_weights(self, instance_feature, anchor_embed, metas=None):
            x, rows = instance_feature + anchor_embed, instance_feature.shape[:2]
            if self.camera_encoder is not None:
                matrices = metas["projection_mat"][:, :, :3].reshape(rows[0], self.num_cams, -1)
                x = x[:, :, None] + self.camera_encoder(matrices)[:, None]
            shares = self.weights_fc(x).reshape(rows + (-1, self.num_groups)).softmax(2)
            cameras = rows + (self.num_cams,)
            shares = shares.reshape(cameras + (self.num_levels, self.num_pts, self.num_groups))
            if self.training and self.attn_drop > 0:
                drawn = torch.rand(cameras + (1, self.num_pts, 1)).to(shares.device, shares.dtype)
                return shares * (drawn > self.attn_drop) / (1 - self.attn_drop)
            return shares

        def forward(self, x, table, metas):
            weights = self._get_weights(x, 0.5 * x, metas).permute(0, 1, 4, 2, 3, 5).contiguous()
            points = self.points(x).sigmoid().reshape(x.shape[:2] + (5, 3, 2))
            return x + Aggregate.apply(*table, points, weights)

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(True), Layer(False)])

        def forward(self, x, matrices, *maps):
            table = feature_maps_format(list(maps))
            for layer in self.layers:
                x = layer(x, table, {"projection_mat": matrices})
            return x
"""
# It stands for one that is built.
EXTENSION = """
    import torch
    from warpgather import reference

    def deformable_aggregation_forward(features, shapes, starts, locations, weights):
        return reference.deformable_aggregation(
            features, shapes, locations, weights, start_index=starts
        )

    def deformable_aggregation_backward(features, shapes, starts, locations, weights, of, *buffers):
        leaves = [one.detach().requires_grad_() for one in (features, locations, weights)]
        with torch.enable_grad():
            output = deformable_aggregation_forward(leaves[0], shapes, starts, *leaves[1:])
        for buffer, gradient in zip(buffers, torch.autograd.grad(output, leaves, of)):
            buffer.add_(gradient)
"""
FUSED = {"copy_maps": 2, "anchor_softmax": 4, "write_feature_gradient": 2}


@pytest.fixture
def make_head(install, tmp_path):
    def make(device="cpu", edit=("", "")):
        assert edit[0] in HEAD
        files = {
            "driver/head.py": HEAD.replace(*edit),
            "driver/ops/aggregation.py": AGGREGATION,
            "driver/ops/deformable_aggregation_ext.py": EXTENSION,
            "driver/ops/deformable_aggregation_with_depth_ext.py": "",
        }
        write_files(tmp_path, files)
        return importlib.import_module("driver.head").Head().to(device)

    return make


def step(head):
    """With the random number that follows."""
    torch.manual_seed(0)
    sizes = [(2, 7, 8), (2, 3, 4, 4), (2, 3, 8, 4, 6), (2, 3, 8, 2, 3)]
    device = next(head.parameters()).device
    inputs = [torch.randn(size).to(device).requires_grad_() for size in sizes]
    output = head(*inputs)
    gradients = torch.autograd.grad(output.sin().sum(), [*inputs, *head.parameters()])
    return [output.detach(), *gradients, torch.rand(())]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("training", [False, True])
def test_the_same_numbers_on_our_kernels(make_head, install, device, how, training):
    head = make_head(device).train(training)
    want = step(head)
    if how == "install":
        install()
    else:
        assert wg.accelerate(head).fused == ["", "layers.0", "layers.1"]
    step(head)  # In which the extension is confirmed.
    with eager_kernels() as counts:
        assert_same(step(head), want)
    assert counts == FUSED


def test_copies_and_pickles_stay_fused(make_head):
    head = make_head()
    wg.accelerate(head)
    want = step(head)
    for other in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        with eager_kernels() as counts:
            assert_same(step(other), want)
        assert counts == FUSED


@pytest.mark.parametrize(
    "edit",
    [
        ("softmax(2)", "softmax(3)"),
        ("softmax(2)", "softmax(2).clamp(max=0.9)"),
        (" / (1 - self.attn_drop)", ""),
        ("drawn > self.attn_drop", "drawn >= self.attn_drop"),
        ("self.training and self.attn_drop > 0", "self.training and self.attn_drop > 0.1"),
        ("self.training and self.attn_drop > 0", "self.attn_drop > 0 and (self.training or 1)"),
        ("(1, self.num_pts, 1)", "(self.num_levels, self.num_pts, 1)"),
        ("metas).permute(0, 1, 4, 2, 3, 5)", "metas).view(2, 7, 5, 3, 2, 4)"),
        ("0.15, True", "0.15, False"),
    ],
    ids=lambda edit: edit[1],
)
def test_a_fork_keeps_its_own_weights(make_head, edit):
    head = make_head(edit=edit)
    want = step(head)
    wg.accelerate(head)
    with eager_kernels() as counts:
        assert_same(step(head), want)
    assert counts["anchor_softmax"] == 0


def test_16_bit_weights_are_handed_back_and_no_projection_runs_twice(make_head):
    skip_before("1.13")
    head, calls = make_head(), []
    head.layers[0].weights_fc.register_forward_hook(lambda *_: calls.append(1))
    with torch.autocast("cpu", torch.bfloat16):
        want = step(head)[0]
        report = wg.accelerate(head)
        assert_same(step(head)[0], want)
    assert (len(calls), [*report.handed_back]) == (2, ["layers.0", "layers.1"])


@needs("2.10")
def test_it_compiles_to_one_graph(make_head, device):
    head = make_head(device).eval()
    wg.accelerate(head)
    want = step(head)
    torch.compiler.reset()
    assert_same(step(torch.compile(head, fullgraph=True, backend="aot_eager")), want)

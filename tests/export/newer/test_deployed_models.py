"""An accelerated model, through `torch.export` to ONNX and to AOTInductor."""

import pytest
import torch
import transformers
from detectors import randomise
from exporting import custom_nodes, export, largest_inner_rank, open_session, run
from onnx_forms import CAMERAS, LEVELS
from transformers.models.deformable_detr import modeling_deformable_detr

import warpgather as wg
from warpgather._accuracy import relative_error

SIDES = (12, 16)
MAPS = [(6, 8), (3, 4)]


class Detector(torch.nn.Module):
    """Pooling and transformers' attention for `accelerate`, and then the other two samplers."""

    def __init__(self):
        super().__init__()
        self.pool = torch.nn.MaxPool2d(3, 2, 1)
        config = transformers.DeformableDetrConfig(
            d_model=8, num_feature_levels=2, backbone_config=transformers.ResNetConfig()
        )
        self.attention = modeling_deformable_detr.DeformableDetrMultiscaleDeformableAttention(
            config, num_heads=2, n_points=2
        )

    def forward(self, images, queries, boxes):
        fine = self.pool(images)
        pixels = torch.cat([fine.flatten(2), self.pool(fine).flatten(2)], 2).transpose(1, 2)
        attended, _ = self.attention(
            queries,
            encoder_hidden_states=pixels,
            reference_points=boxes[:, :, None],
            spatial_shapes=torch.tensor(MAPS, device=images.device),
            spatial_shapes_list=MAPS,
        )
        points, weights = boxes.unflatten(2, (1, 2, 2)), queries.unflatten(2, (1, 2, 2, 2))
        aggregated = wg.deformable_aggregation(pixels, CAMERAS, points, weights)
        picked = wg.geometric_kernel_attn(
            pixels[:, :, None],
            LEVELS,
            (boxes * 7).unflatten(2, (1, 2, 1, 2)),
            queries[..., :2].unflatten(2, (1, 2, 1)),
        )
        return attended + aggregated + picked


def make_inputs(device, batch, queries):
    shapes = [(batch, 8, *SIDES), (batch, queries, 8), (batch, queries, 4)]
    return tuple(torch.rand(shape, device=device) for shape in shapes)


@pytest.fixture
def detector(device):
    """Its exported program, inputs of other sizes, and what it gave before `accelerate`."""
    model = Detector().eval()
    randomise(model)
    inputs = make_inputs(device, 3, 7)
    with torch.no_grad():
        expected = model.to(device)(*inputs)
    report = wg.accelerate(model)
    assert (report.fused, report.pooling) == (["attention"], ["pool"])
    batch, queries = torch.export.Dim("batch", max=99), torch.export.Dim("queries", max=999)
    dynamic = ({0: batch}, {0: batch, 1: queries}, {0: batch, 1: queries})
    program = torch.export.export(model, make_inputs(device, 2, 5), dynamic_shapes=dynamic)
    return program, inputs, expected


def test_it_runs_in_plain_onnx_runtime(detector):
    program, inputs, expected = detector
    model = export(program, ())
    assert custom_nodes(model) == []
    assert largest_inner_rank(model) == 5
    assert relative_error(*run(open_session(model), inputs), expected) <= 2e-5


def test_it_runs_on_our_nodes(detector, onnx_library):
    program, inputs, expected = detector
    model = export(program, (), "fused")
    assert custom_nodes(model) == ["MSDeformAttn", "DeformableAggregation", "GeometricKernelAttn"]
    assert relative_error(*run(open_session(model, onnx_library), inputs), expected) <= 2e-5


def test_its_aotinductor_package_runs_our_kernels(detector, tmp_path):
    program, inputs, expected = detector
    quickly = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
    }
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "detector.pt2"), inductor_configs=quickly
    )
    package = torch._inductor.aoti_load_package(path)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        output = package(*inputs)
    assert relative_error(output, expected) <= 2e-5
    operators = ("ms_deform_attn", "deformable_aggregation", "geometric_kernel_attn", "max_pool2d")
    assert {f"warpgather::{name}" for name in operators} <= {one.name for one in profiler.events()}

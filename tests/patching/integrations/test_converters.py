"""Programs that `wg.decompositions()` has lowered, in OpenVINO and in Core ML's converter."""

import pytest
import torch
from converting import in_openvino
from onnx_forms import CAMERAS, LEVELS, STARTS
from torch import nn

import warpgather as wg
from warpgather._accuracy import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = [(2, 8, 12, 20), (2, 5, 8), (2, 5, 4), (2, 6, 10, 36)]


class EveryOperator(nn.Module):
    """Core ML takes no input of more than five axes."""

    def __init__(self, has_tensor_geometry):
        super().__init__()
        self.layer = wg.nn.MSDeformAttn(8, 2, 2, 2)
        nn.init.normal_(self.layer.sampling_offsets.weight)
        nn.init.normal_(self.layer.attention_weights.weight)
        self.has_tensor_geometry = has_tensor_geometry
        for name, numbers in {"levels": LEVELS, "cameras": CAMERAS, "starts": STARTS}.items():
            self.register_buffer(name, torch.tensor(numbers))

    def forward(self, images, queries, boxes, offsets):
        geometry = (self.levels, self.cameras, self.starts)
        levels, cameras, starts = (
            geometry if self.has_tensor_geometry else (LEVELS, CAMERAS, STARTS)
        )
        maps = wg.max_pool2d(images, 3, 2, 1).permute(0, 2, 3, 1)
        pixels = wg.dcn(maps, offsets, offsets[..., :18], padding=1, softmax=True).flatten(1, 2)
        value, points = pixels.unflatten(2, (2, 4)), queries.unflatten(2, (2, 2, 2))
        weights = points[..., 0]
        return (
            self.layer(queries, boxes[:, :, None], pixels, levels, starts),
            self.layer(queries, boxes[:, :, None, :2], pixels, levels),
            wg.ms_deform_attn(
                value, levels, points, weights, points_per_level=[1, 1], mode="discrete"
            ),
            wg.geometric_kernel_attn(
                value,
                levels,
                (7 * queries).view(2, 5, 2, 2, 1, 2),
                queries[..., :4].reshape(2, 5, 2, 2, 1),
            ),
            wg.deformable_aggregation(
                pixels, cameras, boxes.view(2, 5, 1, 2, 2), queries.view(2, 5, 1, 2, 2, 2)
            ),
            torch.div(9 * boxes, 2, rounding_mode="floor"),
        )


@pytest.fixture(params=["lists", "tensors"])
def lowered(request):
    """The program, inputs that it has not seen, and our results."""
    model = EveryOperator(request.param == "tensors").eval()
    first, other = (tuple(torch.rand(shape) for shape in SHAPES) for _ in range(2))
    program = torch.export.export(model, first).run_decompositions(wg.decompositions())
    with torch.no_grad():
        return program, other, model(*other)


def test_openvino_gives_our_numbers(lowered):
    program, inputs, wanted = lowered
    compiled = in_openvino(program)
    for got, want in zip(compiled([x.numpy() for x in inputs]).to_tuple(), wanted, strict=True):
        assert relative_error(torch.from_numpy(got), want) <= 2e-5


def test_core_ml_converts_it(lowered):
    """Running it takes macOS."""
    import coremltools

    program, _, wanted = lowered
    outputs = coremltools.convert(program).get_spec().description.output
    shapes = [tuple(one.type.multiArrayType.shape) for one in outputs]
    assert shapes == [tuple(want.shape) for want in wanted]


def test_core_mls_converter_folds_constant_inputs_to_our_numbers(monkeypatch):
    """It has NumPy code for each of these operators but pooling."""
    import coremltools

    class OnConstants(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = EveryOperator(has_tensor_geometry=True)
            self.inputs = nn.ParameterList(map(torch.rand, SHAPES))

        def forward(self, zero):
            return [output + zero for output in self.model(*self.inputs)]

    monkeypatch.setattr(wg, "max_pool2d", lambda images, *_: images[:, :, ::2, ::2])
    model, zero = OnConstants().eval(), torch.zeros(1)
    program = torch.export.export(model, (zero,)).run_decompositions(wg.decompositions())
    converted = coremltools.convert(
        program, convert_to="milinternal", pass_pipeline=coremltools.PassPipeline.EMPTY
    )
    for output, want in zip(converted.functions["main"].outputs, model(zero), strict=True):
        assert relative_error(torch.from_numpy(output.op.x.val), want) <= 2e-5

"""onnxslim, which ultralytics runs on each file, computes with the sizes that it knows as with
integers, even after a cast to floats."""

import onnxslim
import pytest
import torch
from exporting import export_by_tracing, export_function, open_session, run
from onnx_forms import assert_within_rounding

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore")
LAYER = wg.nn.MSDeformAttn(4, 2, 1, 2).requires_grad_(False)


def every_sampler(maps, samples):
    levels, batch = [maps, maps[:, :, ::2, ::2]], maps.shape[0]
    shapes = [one.shape[2:] for one in levels]
    pixels = torch.cat([one.flatten(2) for one in levels], 2).transpose(1, 2)
    value, locations, weights = pixels[:, :, None], samples[..., :2], samples[..., 2]
    queries = weights.flatten(2)
    by_camera = locations.reshape(batch, -1, 4, 1, 2), weights.reshape(batch, -1, 4, 1, 1, 1)
    image = maps.permute(0, 2, 3, 1)
    results = [
        wg.ms_deform_attn(value, shapes, locations, weights),
        wg.ms_deform_attn(value, shapes, locations, weights, mode="discrete"),
        wg.geometric_kernel_attn(value, shapes, locations * 9, weights),
        wg.deformable_aggregation(maps.flatten(2).transpose(1, 2), [shapes[:1]], *by_camera),
        wg.dcn(image, image[..., :2], image[..., :1], 1, offset_scale=1.5),
        LAYER(queries, locations[:, :, 0, :, 0], pixels, shapes),
        LAYER(queries, locations[:, :, 0].flatten(3), pixels, shapes),
        wg.max_pool2d(maps, 2, ceil_mode=True, return_indices=True)[1].float(),
    ]
    return torch.cat([one.flatten(1) for one in results], 1)


@pytest.mark.parametrize("axes", [[], [0], [0, 2], [0, 2, 3]], ids=str)
@pytest.mark.parametrize("opset", [11, 16, "the newer exporter"])
def test_odd_sides_and_edges_keep_their_numbers(opset, axes):
    inputs = [torch.randn(2, 4, 5, 13), torch.rand(2, 100, 1, 2, 2, 3) * 1.4 - 0.2]
    axes = [axes, axes[:1]]
    if isinstance(opset, int):
        model = export_by_tracing(every_sampler, inputs, None, axes, opset)
    else:
        model = export_function(every_sampler, inputs, dynamic_axes=axes)
    session = open_session(onnxslim.slim(model))
    assert_within_rounding(*run(session, inputs), every_sampler(*inputs))

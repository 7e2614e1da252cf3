"""DCN in ONNX, where it becomes deformable attention at locations that the graph computes."""

from functools import partial

import pytest
import torch
from dcn_cases import make_case
from exporting import custom_nodes, export_function, largest_inner_rank, open_session, run
from onnx_forms import DCN_FORMS, dcn_case

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error


@pytest.mark.parametrize("target", ["standard", "fused"])
@pytest.mark.parametrize("form", DCN_FORMS)
def test_any_batch_and_image_size_gives_our_numbers(request, form, target):
    case_of = partial(dcn_case, form)
    first = case_of(2, (17, 19))
    model = export_function(first.forward, first.inputs, target, [[0, 1, 2]] * 3)
    library = request.getfixturevalue("onnx_library") if target == "fused" else None
    assert custom_nodes(model) == (["MSDeformAttn"] if library else [])
    session = open_session(model, library)
    for case in (first, case_of(3, (30, 11)), case_of(1, (5, 5))):
        [got], want = run(session, [one.contiguous() for one in case.inputs]), case.forward()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert relative_error(got, want) <= TOLERANCES[want.dtype]


def test_the_standard_graph_has_at_most_five_axes():
    case = make_case("cpu").flat()
    model = export_function(case.forward, case.inputs, opset_version=18)
    assert largest_inner_rank(model) <= 5
    assert relative_error(*run(open_session(model), case.inputs), case.forward()) <= 2e-5


def test_tensorrt_gets_its_attention_plugin():
    case = make_case("cpu").flat()
    model = export_function(case.forward, case.inputs, "tensorrt")
    assert custom_nodes(model) == ["MultiscaleDeformableAttnPlugin_TRT"]


def test_the_groups_must_be_fixed():
    case = make_case("cpu").flat()
    with pytest.raises(torch.onnx.OnnxExporterError, match="fixed numbers of groups and channels"):
        export_function(lambda *x: wg.dcn(*x, padding=1), case.inputs, dynamic_axes=[[3], [], []])

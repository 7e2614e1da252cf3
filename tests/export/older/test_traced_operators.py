"""Our own functions under the exporter that is built on torch.jit.trace."""

import functools
import io

import onnxruntime
import pytest
import torch
from exporting import custom_nodes, export_by_tracing, open_session, run
from onnx_forms import (
    CALLS,
    DCN_FORMS,
    FORMS,
    LEVELS,
    assert_within_rounding,
    dcn_case,
    export_forms,
    make_inputs,
    pool_in_all_forms,
)
from tensorrt_plugin import VERSIONS, check_every_form
from versions import is_at_least, zip_equal

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HIGHEST = 20 if is_at_least("2.4") else 17
OPSETS = [opset for opset in (11, 12, 13, 14, 15, 16, 17, 20) if opset <= HIGHEST]
# This exporter's `flatten`, which some forms use, fails on empty tensors.
NOT_EMPTY = ("other sizes and geometry", "one query", "special values")


def forms_of(opset):
    """ONNX has bfloat16 from opset 13."""
    return {name: form for name, form in FORMS.items() if opset >= 13 or "bfloat" not in name}


@functools.lru_cache(maxsize=None)
def exported(target, opset, library=None):
    model = export_forms(forms_of(opset), target, is_traced=True, opset=opset)
    return model, open_session(model, library)


@pytest.mark.parametrize("opset", OPSETS)
def test_standard_operators_give_our_numbers(opset):
    model, session = exported(None, opset)
    assert (custom_nodes(model), model.opset_import[0].version) == ([], opset)
    assert ("GridSample" in {node.op_type for node in model.graph.node}) == (opset >= 16)
    for call in NOT_EMPTY:
        inputs = CALLS[call]()
        for (name, form), got in zip_equal(forms_of(opset).items(), run(session, inputs)):
            assert_within_rounding(got, form(inputs), (call, name))


@pytest.mark.parametrize("opset", [11, HIGHEST])
def test_fused_nodes_give_our_bits(onnx_library, opset):
    model, session = exported("fused", opset, onnx_library)
    assert len(custom_nodes(model)) == len(forms_of(opset))
    for call in NOT_EMPTY:
        inputs = CALLS[call]()
        for form, got in zip_equal(forms_of(opset).values(), run(session, inputs)):
            want = form(inputs).to(got.dtype)
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", VERSIONS)
def test_tensorrts_plugin(target):
    check_every_form(target, is_traced=True)


@pytest.mark.parametrize("opset", [11, HIGHEST])
@pytest.mark.parametrize("target", ["standard", "fused"])
@pytest.mark.parametrize("form", DCN_FORMS)
def test_dcn_with_any_batch_and_image_size(onnx_library, form, target, opset):
    first = dcn_case(form, 2, (17, 19))
    inputs = [one.contiguous() for one in first.inputs]
    model = export_by_tracing(first.forward, inputs, target, [[0, 1, 2]] * 3, opset)
    assert custom_nodes(model) == (["MSDeformAttn"] if target == "fused" else [])
    case = dcn_case(form, 3, (30, 11))
    [got] = run(open_session(model, onnx_library), [one.contiguous() for one in case.inputs])
    assert_within_rounding(got, case.forward())


def test_pooling_with_any_batch_and_image_size():
    model = export_by_tracing(pool_in_all_forms, [torch.zeros(2, 3, 20, 21)], None, [[0, 2, 3]])
    for shape in ((2, 3, 20, 21), (1, 3, 6, 7), (3, 3, 9, 8)):
        images = torch.randint(-9, 0, shape).float()
        got = run(open_session(model), [images])
        torch.testing.assert_close(got, pool_in_all_forms(images), rtol=0, atol=0)


@pytest.mark.parametrize("opset", [11, HIGHEST])
@pytest.mark.parametrize("target", ["standard", "fused"])
def test_sizes_that_are_read_after_our_layers_stay_dynamic(onnx_library, device, target, opset):
    layer, pool = wg.nn.MSDeformAttn(8, 2, 2, 3).to(device), wg.nn.MaxPool2d(2)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter.requires_grad_(False), std=0.5)

    def model(query, points, images, padding):
        maps = [images, pool(images)]
        pixels = torch.cat([one.flatten(2) for one in maps], 2).transpose(1, 2)
        output = layer(query, points, pixels, [one.shape[2:] for one in maps], None, padding)
        return output.reshape(output.shape[0] * output.shape[1], -1) * output.shape[1]

    def inputs(batch, queries, side):
        floats = [(batch, queries, 8), (batch, queries, 2, 4), (batch, 8, side, 6)]
        padding = torch.rand(batch, side * 6 + side // 2 * 3, device=device) > 0.8
        return [*(torch.rand(shape, device=device) for shape in floats), padding]

    axes = [[0, 1], [0, 1], [0, 2], [0, 1]]
    found = export_by_tracing(model, inputs(2, 5, 4), target, axes, opset)
    others = inputs(3, 7, 10)
    assert_within_rounding(*run(open_session(found, onnx_library), others), model(*others).cpu())


def attend(value, locations, weights):
    return wg.ms_deform_attn(value, LEVELS, locations, weights)


@pytest.mark.parametrize("opset", [11, HIGHEST])
def test_the_standard_graph_has_at_most_five_axes(opset):
    inputs = make_inputs()[:3]
    model = export_by_tracing(attend, inputs, opset=opset)
    for node in model.graph.node[:-1]:
        model.graph.output.add(name=node.output[0])
    assert max(tensor.dim() for tensor in run(open_session(model), inputs)) <= 5


@pytest.mark.parametrize("opset", [14, 16])
def test_from_opset_14_there_may_be_no_queries_or_images(opset):
    model = export_by_tracing(attend, make_inputs()[:3], None, [[0], [0, 1], [0, 1]], opset)
    for inputs in (make_inputs(2, 0)[:3], make_inputs(0, 4)[:3]):
        assert_within_rounding(*run(open_session(model), inputs), attend(*inputs))


@pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.19."), reason="its FusedMatMul refuses an empty batch"
)
def test_the_layer_may_have_no_queries_or_images():
    layer = wg.nn.MSDeformAttn(16, 1, 2, 3).requires_grad_(False)

    def model(query, points, pixels):
        return layer(query, points, pixels, [(4, 6)])

    def inputs(batch, queries):
        shapes = (batch, queries, 16), (batch, queries, 1, 2), (batch, 24, 16)
        return [torch.rand(shape) for shape in shapes]

    session = open_session(export_by_tracing(model, inputs(2, 5), None, [[0, 1], [0, 1], [0]]))
    for others in (inputs(2, 0), inputs(0, 5)):
        assert_within_rounding(*run(session, others), model(*others))


def test_a_module_that_is_already_traced_is_refused():
    inputs = make_inputs()[:3]
    traced = torch.jit._trace.trace(attend, inputs, check_trace=False)
    options = {"dynamo": False} if is_at_least("2.5") else {}
    with pytest.raises(RuntimeError, match=r"already traced|warpgather::ms_deform_attn"):
        torch.onnx.export(traced, inputs, io.BytesIO(), opset_version=16, **options)


def test_a_call_within_someones_autograd_function_is_no_constant():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            return 2 * attend(*inputs)

    model, others = export_by_tracing(Doubles.apply, make_inputs()[:3]), make_inputs()[:3]
    assert_within_rounding(*run(open_session(model), others), 2 * attend(*others))


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(ValueError, match="opset_version of at least 11, but got 10"):
        export_by_tracing(attend, make_inputs()[:3], opset=10)
    with pytest.raises(NotImplementedError, match=r"LSH attention .* cannot be exported"):
        export_by_tracing(wg.lsh_attention, torch.randn(3, 2, 8, 32).unbind())
    with pytest.raises(ValueError, match="plugin needs mode='bilinear', but got 'discrete'"):
        export_forms({"": FORMS["discrete"]}, "tensorrt", is_traced=True)
    with pytest.raises(ValueError, match=r"target must be one of .*, but got 'trt'"):
        export_by_tracing(attend, make_inputs()[:3], "trt")

"""The sampling operators, as standard operators and as our own nodes, against eager results."""

import functools

import pytest
import torch
from exporting import custom_nodes, export_function, largest_inner_rank, open_session, run
from onnx_forms import (
    AGGREGATION,
    ATTENTION,
    CALLS,
    FORMS,
    GEOMETRIC,
    LEVELS,
    assert_within_rounding,
    export_forms,
    make_inputs,
)

import warpgather as wg
from warpgather._accuracy import relative_error

# The exporter's optimiser takes time in the square of a graph's size.
GROUPS = {
    "standard": [dict(list(FORMS.items())[first::4]) for first in range(4)],
    "fused": [FORMS],
}


@functools.cache
def exported(target):
    return [export_forms(forms, target) for forms in GROUPS[target]]


@functools.cache
def sessions(target, library):
    return [open_session(model, library) for model in exported(target)]


@functools.cache
def results(target, library, call):
    torch.manual_seed(0)
    inputs, outputs = CALLS[call](), {}
    for forms, session in zip(GROUPS[target], sessions(target, library), strict=True):
        outputs.update(zip(forms, run(session, inputs), strict=True))
    return inputs, outputs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_standard_operators_give_our_numbers(call, form):
    inputs, outputs = results("standard", None, call)
    assert_within_rounding(outputs[form], FORMS[form](inputs))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("call", CALLS)
def test_fused_nodes_give_our_bits(onnx_library, call, form):
    inputs, outputs = results("fused", onnx_library, call)
    want = FORMS[form](inputs)
    want = want.float() if want.dtype == torch.bfloat16 else want
    torch.testing.assert_close(outputs[form], want, rtol=0, atol=0, equal_nan=True)


def test_a_plain_export_has_only_standard_operators_of_five_axes():
    for model in exported("standard"):
        assert custom_nodes(model) == []
        assert largest_inner_rank(model) == 5


def test_a_fused_export_has_one_node_for_each_call():
    [model] = exported("fused")
    assert custom_nodes(model) == (
        ["MSDeformAttn"] * len(ATTENTION)
        + ["GeometricKernelAttn"] * len(GEOMETRIC)
        + ["DeformableAggregation"] * len(AGGREGATION)
    )
    assert {opset.domain: opset.version for opset in model.opset_import}["warpgather"] == 1


def attend(value, locations, weights):
    return wg.ms_deform_attn(value, LEVELS, locations, weights)


@pytest.mark.parametrize(
    "options", [{"opset_version": 18}, {"opset_version": 23, "optimize": False}]
)
def test_other_options_of_the_exporter(device, options):
    inputs = [tensor.to(device) for tensor in make_inputs()[:3]]
    model = export_function(attend, inputs, **options)
    assert model.opset_import[0].version == options["opset_version"]
    assert relative_error(*run(open_session(model), inputs), attend(*inputs)) <= 2e-5


def test_opset_12_is_reached():
    inputs = make_inputs()[:3]
    model = export_function(attend, inputs, opset_version=12)
    assert model.opset_import[0].version == 12
    assert relative_error(*run(open_session(model), inputs), attend(*inputs)) <= 2e-5


def test_opset_15_is_reached_without_grid_sample():
    forms = {name: FORMS[name] for name in ("reference boxes", "discrete", "aggregation")}
    model = export_forms(forms, "standard", opset=15)
    assert model.opset_import[0].version == 15
    assert "GridSample" not in {node.op_type for node in model.graph.node}
    inputs = CALLS["special values"]()
    for got, form in zip(run(open_session(model), inputs), forms.values(), strict=True):
        assert_within_rounding(got, form(inputs))


def test_the_nodes_can_be_chosen_without_a_table():
    inputs = make_inputs()[:3]
    with wg.onnx.exporting("fused"):
        assert custom_nodes(export_function(attend, inputs)) == ["MSDeformAttn"]
    assert custom_nodes(export_function(attend, inputs)) == []

"""A size that a trace has frozen makes the file fail at other sizes, and not give wrong numbers."""

import pytest
import torch
from exporting import export_by_tracing, open_session, run
from frozen_sizes import FREE, FROZEN, attend, taken_apart, two_levels
from onnx_forms import assert_within_rounding

import warpgather as wg

pytestmark = pytest.mark.filterwarnings("ignore")


def check_on_others(function, example, others, axes, opset=None):
    assert torch.equal(torch.jit._trace.trace(function, example)(*others), function(*others))
    session = open_session(export_by_tracing(function, example, None, [axes], opset))
    assert_within_rounding(*run(session, others), function(*others))


@pytest.mark.parametrize("target", ["standard", "fused"])
@pytest.mark.parametrize("opset", [11, 16])
@pytest.mark.parametrize("name", FROZEN)
def test_a_file_takes_other_batches_but_refuses_larger_maps(onnx_library, name, opset, target):
    function, other = FROZEN[name], torch.randn(3, 4, 4, 6)
    model = export_by_tracing(function, [torch.randn(2, 4, 4, 6)], target, [[0, 2, 3]], opset)
    session = open_session(model, onnx_library)
    assert_within_rounding(*run(session, [other]), function(other))
    with pytest.raises(Exception, match=r"running (Gather|Reshape) node"):
        run(session, [torch.randn(2, 4, 8, 12)])


@pytest.mark.parametrize("name", FROZEN)
def test_a_trace_takes_other_batches_but_refuses_larger_maps(name):
    traced = torch.jit._trace.trace(FROZEN[name], torch.randn(2, 4, 4, 6))
    other = torch.randn(3, 4, 4, 6)
    assert torch.equal(traced(other), FROZEN[name](other))
    with pytest.raises(RuntimeError, match=r"is invalid for input|spatial_shapes\["):
        traced(torch.randn(2, 4, 8, 12))


@pytest.mark.parametrize("opset", [11, 16])
@pytest.mark.parametrize("name", FREE)
def test_sizes_that_are_not_frozen_may_change(name, opset):
    example, larger = [torch.randn(2, 4, 4, 6)], [torch.randn(3, 4, 8, 12)]
    check_on_others(FREE[name], example, larger, [0, 2, 3], opset)


def test_maps_that_are_taken_apart_refuse_other_sides_with_as_many_pixels():
    example, turned = torch.randn(2, 4, 4, 6), torch.randn(2, 4, 6, 4)
    with pytest.raises(RuntimeError, match="is invalid for input"):
        torch.jit._trace.trace(taken_apart, example)(turned)
    with pytest.raises(Exception, match=r"running (Gather|Reshape) node"):
        run(open_session(export_by_tracing(taken_apart, [example], None, [[2, 3]])), [turned])


@pytest.mark.parametrize("target", ["standard", "fused"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_fixed_shapes_in_each_dtype(onnx_library, dtype, target):
    def function(value, *samples):
        if dtype == torch.float64:
            samples = [one.double() for one in samples]
        return wg.ms_deform_attn(value.to(dtype), [(2, 3)], *samples).float()

    inputs = [torch.randn(2, 6, 2, 4), torch.rand(2, 5, 2, 1, 3, 2), torch.rand(2, 5, 2, 1, 3)]
    model = export_by_tracing(function, inputs, target, [[0, 1]])
    [got] = run(open_session(model, onnx_library), inputs)
    torch.testing.assert_close(got, function(*inputs), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("cast", [lambda one: one, lambda one: one.to("cpu").int().view(-1, 2)])
def test_shapes_that_are_inputs_may_leave_pixels_over(cast):
    example = [torch.randn(2, 4, 4, 6), torch.tensor([(4, 6)])]
    others = [torch.randn(2, 4, 8, 12), torch.tensor([(5, 7)])]
    check_on_others(lambda maps, shapes: attend(maps, cast(shapes)), example, others, [2, 3])


def test_starts_that_are_inputs_may_change_their_order():
    def function(maps, starts):
        return two_levels(maps, torch.as_tensor, lambda _: starts)

    maps = torch.randn(2, 4, 4, 6)
    check_on_others(function, [maps, torch.tensor([0, 24])], [maps, torch.tensor([6, 0])], [0])


def test_an_example_with_spare_pixels_is_not_checked():
    def function(maps):
        return attend(maps, [(maps.shape[2] // 2 * 2, maps.shape[3])])

    check_on_others(function, [torch.randn(2, 4, 5, 6)], [torch.randn(2, 4, 7, 8)], [2, 3])


def test_points_per_level_may_be_sizes():
    def function(value, locations, weights):
        counts = [weights.shape[3] - 1, 1]
        return wg.ms_deform_attn(
            value, [(2, 3), (1, 2)], locations, weights, points_per_level=counts
        )

    inputs = [torch.randn(2, 8, 2, 4), torch.rand(2, 5, 2, 3, 2), torch.rand(2, 5, 2, 3)]
    session = open_session(export_by_tracing(function, inputs))
    assert_within_rounding(*run(session, inputs), function(*inputs))

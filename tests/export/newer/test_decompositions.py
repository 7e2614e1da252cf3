"""`wg.decompositions()`, against eager results."""

import pytest
import torch
from exporting import Function
from onnx_forms import (
    CALLS,
    DCN_FORMS,
    DYNAMIC_AXES,
    FORMS,
    Inputs,
    assert_within_rounding,
    dcn_case,
    make_inputs,
    pool_in_all_forms,
)

import warpgather as wg


def lowered(function, inputs, axes):
    dynamic = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes]
    program = torch.export.export(Function(function), (list(inputs),), dynamic_shapes=(dynamic,))
    program = program.run_decompositions(wg.decompositions())
    targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
    operators = {one for one in targets if isinstance(one, torch._ops.OpOverload)}
    others = {str(one) for one in operators if torch.Tag.core not in one.tags}
    assert others <= {"aten._assert_tensor_metadata.default", "aten._assert_scalar.default"}
    return lambda inputs: program.module()(list(inputs))


def test_every_form_of_the_sampling_operators():
    def all_forms(*inputs):
        return [form(Inputs(*inputs)) for form in FORMS.values()]

    program = lowered(all_forms, make_inputs(), DYNAMIC_AXES)
    for call in ("other sizes and geometry", "special values"):
        inputs = CALLS[call]()
        for name, got, want in zip(FORMS, program(inputs), all_forms(*inputs), strict=True):
            assert got.dtype == want.dtype
            assert_within_rounding(got.float() if got.dtype == torch.bfloat16 else got, want, name)


@pytest.mark.parametrize("form", DCN_FORMS)
def test_dcn(form):
    first, other = dcn_case(form, 2, (17, 19)), dcn_case(form, 3, (30, 11))
    program = lowered(first.forward, [x.contiguous() for x in first.inputs], [[0, 1, 2]] * 3)
    assert_within_rounding(program([x.contiguous() for x in other.inputs]), other.forward())


def test_pooling():
    program = lowered(pool_in_all_forms, [torch.zeros(2, 3, 20, 21)], [[0]])
    images = torch.randint(-9, 0, (3, 3, 20, 21)).float()
    torch.testing.assert_close(program([images]), pool_in_all_forms(images), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["reference boxes", "tensor starts", "aggregation"])
def test_a_lowered_program_has_our_gradients(form):
    program = lowered(lambda *x: FORMS[form](Inputs(*x)), make_inputs(), [[]] * len(Inputs._fields))
    # Away from the borders between pixels, where the locations' gradient jumps.
    inputs = [(x + 1e-3).requires_grad_() if x.is_floating_point() else x for x in make_inputs()]
    leaves = [x for x in inputs if x.requires_grad]
    got, want = (
        torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)
        for output in (program(inputs), FORMS[form](Inputs(*inputs)))
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_lsh_attention_is_refused():
    with pytest.raises(NotImplementedError, match="LSH attention and its primitives have none"):
        lowered(wg.lsh_attention, torch.randn(3, 2, 8, 32).unbind(), [[]] * 3)

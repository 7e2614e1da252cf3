"""The products of a fused layer, beside `nn.Linear` under autocast."""

import pytest
import torch
import torch.nn.functional as F
from tensors import gradients_or_zeros
from versions import needs, zip_equal

from warpgather import _torch
from warpgather._accuracy import relative_error
from warpgather._backend.c_interface import glue
from warpgather._ops import linears

pytestmark = needs("1.13")
WIDTHS = (16, 8)


def make_leaves(device):
    shapes = [(2, 300, 24), *(shape for width in WIDTHS for shape in ((width, 24), (width,)))]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def ours(dtype, packs, input, *parameters):
    copies = linears.Copies(dtype)
    stacks = [
        copies.stack(one) for one in ([parameters] if packs else (parameters[:2], parameters[2:]))
    ]
    operand = copies.of(input)
    copies.run()
    outputs = [linears.product(stack, input, operand) for stack in stacks]
    return outputs[0].split(WIDTHS, -1) if packs else outputs


def exact(dtype, input, *parameters):
    """Of the rounded operands, with the gradients of those that were not rounded."""
    input, *parameters = (
        one.double() + (one.to(dtype) - one).detach() for one in (input, *parameters)
    )
    return [F.linear(input, *pair) for pair in zip(parameters[::2], parameters[1::2])]


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_outputs_and_two_derivatives(device, dtype, is_transposed, packs):
    if dtype == torch.float16 and device.type == "cpu" and not _torch.HAS_CUSTOM_OPERATORS:
        pytest.skip("this PyTorch has no such product")
    leaves = make_leaves(device)
    inputs = [leaves[0].transpose(0, 1) if is_transposed else leaves[0], *leaves[1:]]

    def outcome(outputs):
        loss = sum(one.double().square().mean() for one in outputs)
        direct = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = gradients_or_zeros(sum(one.square().sum() for one in first), leaves)
        return [*outputs, *direct, *first, *second]

    got, want = outcome(ours(dtype, packs, *inputs)), outcome(exact(dtype, *inputs))
    assert [one.dtype for one in got] == [dtype] * 2 + [torch.float32] * 15
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    assert max(relative_error(a, b.double()) for a, b in zip_equal(got, want)) < tolerance


def test_an_unused_layer_gets_no_gradient():
    leaves, hooked = make_leaves("cpu"), []
    leaves[1].register_hook(hooked.append)
    ours(torch.bfloat16, False, *leaves)[1].sum().backward()
    assert [leaf.grad is None for leaf in leaves] == [False, True, True, False, False]
    assert not hooked


def test_an_input_that_is_not_contiguous_may_change_before_the_backward_pass():
    input, *parameters = make_leaves("cpu")
    residual = input.detach().clone()
    output = ours(torch.float32, True, residual.transpose(0, 1), *parameters)[0]
    residual += 1
    output.sum().backward()
    torch.testing.assert_close(parameters[0].grad[0], input.sum((0, 1)), rtol=1e-4, atol=1e-3)


def test_an_output_may_be_changed_in_place():
    leaves = make_leaves("cpu")
    ours(torch.bfloat16, False, *leaves)[0].mul_(2).sum().backward()
    torch.testing.assert_close(leaves[2].grad, torch.full((16,), 1200.0))


@pytest.mark.parametrize("frozen", [0, 1])
def test_only_the_casts_that_a_gradient_needs_are_saved(frozen):
    leaves, saved = make_leaves("cpu"), []
    for leaf in leaves[1::2] if frozen else leaves[:1]:
        leaf.requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(torch.bfloat16, True, *leaves)
    shape = (24, 24) if frozen else (2, 300, 24)
    assert [(one.shape, one.dtype) for one in saved] == [(shape, torch.bfloat16)]


@needs("2.10")
def test_products_that_are_summed_in_float16(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    left, right = torch.ones(2, 16, 16, device=gpu, dtype=torch.float16)
    want = torch.full((16, 16), 16.0, device=gpu)
    torch.testing.assert_close(_torch.product_in(torch.float32, left, right), want)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "columns", "skipped"),
    [(1, 1, 0), (256, 72, 0), (257, 256, 0), (700, 71, 0), (300, 64, 1), (40001, 24, 0)],
)
def test_column_sums(gpu, dtype, rows, columns, skipped):
    numbers = torch.randn(skipped + rows * columns, device=gpu).to(dtype)
    matrix = numbers[skipped:].view(rows, columns)
    sums = glue.column_sums(matrix)
    # On a GPU, initcheck objects to the scratch memory of PyTorch's own sum.
    assert relative_error(sums.cpu(), matrix.cpu().double().sum(0)) < 2e-6
    assert torch.equal(sums, glue.column_sums(matrix))

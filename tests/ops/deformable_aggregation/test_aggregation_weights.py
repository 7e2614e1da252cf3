"""Weights in Sparse4D's order, logits, and factors."""

import math

import pytest
import torch
from aggregation_cases import assert_matches_reference, make_case
from kernel_calls import eager_kernels
from tensors import (
    DTYPES,
    assert_same_bits,
    assert_within_tolerance,
    bytes_beyond_results,
    in_memory_order,
    misaligned,
)
from versions import needs

import warpgather as wg
from warpgather._accuracy import output_and_gradients
from warpgather._ops.anchor_softmax import weights_of

SPARSE4D = [0, 1, 3, 4, 2, 5]
LAYOUTS = {
    "dense": lambda weights: weights,
    "Sparse4D's": lambda weights: in_memory_order(weights, SPARSE4D),
    "groups first": lambda weights: in_memory_order(weights, [5, 1, 0, 4, 3, 2], padding=1),
    "misaligned": misaligned,
}


def results_in_place(case):
    """With the inputs' own strides."""
    leaves = [tensor.detach().requires_grad_() for tensor in case.inputs]
    output = case.aggregate(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, case.grad_output)]


def dropped(weights):
    return (torch.rand(weights.shape[:4]).to(weights.device) > 0.3) / 0.7


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [{"points": 41}, {"points": 1}, {"shapes": [[(4, 5)]]}], ids=str)
def test_sparse4ds_order_changes_no_bit(backend, dtype, sizes):
    case = make_case(backend, dtype, **sizes)
    reordered = case.but(weights=in_memory_order(case.weights, SPARSE4D))
    assert_same_bits(results_in_place(reordered), case.results())


def test_sparse4ds_order_is_not_copied(gpu):
    case = make_case(gpu, anchors=100)
    reordered = case.but(weights=in_memory_order(case.weights, SPARSE4D))
    assert bytes_beyond_results(lambda: [reordered.forward()]) == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("points", "groups"), [(13, 8), (1, 3), (700, 36)])
def test_the_softmax_and_its_gradient(backend, dtype, layout, points, groups):
    logits = LAYOUTS[layout]((3 * torch.randn(2, 3, points, 3, 2, groups) + 20).to(backend, dtype))
    factors = None if layout == "dense" else dropped(logits).transpose(2, 3).clone().transpose(2, 3)
    real = torch.promote_types(dtype, torch.float32)
    gradient = torch.randn(logits.shape).to(backend, real)
    with eager_kernels() as counts:
        weights = weights_of(logits.requires_grad_(), factors)
        [of_logits] = torch.autograd.grad(weights, logits, gradient)
    assert counts == {"anchor_softmax": 2}

    def formula(logits):
        shares = logits.flatten(2, 4).softmax(2).view(logits.shape)
        return shares if factors is None else shares * factors.cpu()[..., None, None]

    expected = output_and_gradients(formula, [logits.cpu().double()], gradient.cpu())
    assert_within_tolerance("weights", weights.detach(), expected[0], gradient)
    assert_within_tolerance("logits", of_logits, expected[1], logits)


@pytest.mark.parametrize("groups", [3, 8])
def test_logits_that_are_not_finite_count_as_in_pytorch(backend, groups):
    logits = torch.randn(1, 5, 13, 3, 2, groups, device=backend)
    logits[0, 0, :12, :, :, 0] = logits[0, 1, :, :, :, 1] = -math.inf
    logits[0, 2, 7, 1, 0, 2], logits[0, 3, 0, 0, 0, 0] = math.inf, math.nan
    logits[0, 4] = torch.finfo(logits.dtype).min
    want = logits.cpu().flatten(2, 4).softmax(2).view(logits.shape)
    torch.testing.assert_close(weights_of(logits, None).cpu(), want, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("softmax", "has_factors"), [(True, False), (True, True), (False, True)])
def test_the_options_match_the_reference(device, dtype, softmax, has_factors):
    case = make_case(device, dtype)
    options = {"softmax": softmax, "factors": dropped(case.weights) if has_factors else None}
    case = case.but(options=options, weights=in_memory_order(case.weights, SPARSE4D))
    assert_matches_reference(case, results_in_place(case), reference_device=device)


def test_the_reference_is_the_plain_operator_on_other_weights():
    case = make_case("cpu", torch.float64)
    factors = torch.randn(case.weights.shape[:4], dtype=torch.float64)
    weights = case.weights.exp() / case.weights.exp().sum((2, 3, 4), keepdim=True)
    want = case.but(weights=weights * factors[..., None, None]).forward()
    options = {"softmax": True, "factors": factors}
    torch.testing.assert_close(case.but(options=options).expected()[0], want)


@needs("2.4")
def test_all_derivatives_also_of_the_factors(device):
    sizes = {"batch": 1, "anchors": 2, "points": 2, "groups": 2, "group_channels": 1}
    case = make_case(device, torch.float64, shapes=[[(2, 3)], [(3, 2)]], **sizes)
    inputs = [one.requires_grad_() for one in (*case.inputs, case.locations[..., 0].clone())]

    def aggregate(features, locations, logits, factors):
        given = case.but(options={"softmax": True, "factors": factors})
        return given.aggregate(features, locations, logits)

    assert torch.autograd.gradcheck(
        aggregate, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(aggregate, inputs, fast_mode=True)


@pytest.mark.parametrize("size", ["batch", "anchors", "points"])
def test_nothing_to_normalise(device, size):
    case = make_case(device, **{size: 0})
    assert_same_bits(case.but(options={"softmax": True}).results(), case.results())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softmax": 1}, TypeError, "softmax must be True or False, but got 1"),
        ({"factors": 0.5}, TypeError, "factors must be a tensor, but got float"),
        ({"factors": torch.ones(2, 7, 3, 5)}, RuntimeError, r"factors .* \[2, 7, 5, 3\], but got"),
        ({"factors": torch.ones(2, 7, 5, 3) > 0}, RuntimeError, "factors must hold floats, .*bool"),
        ({"factors": torch.ones(1, device="meta")}, RuntimeError, "factors must be on cpu .* meta"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"^deformable_aggregation: {message}"):
        make_case("cpu").but(options=options).forward()


def test_too_many_logits_are_refused_before_they_are_read():
    case = make_case("cpu")
    logits = torch.zeros(()).expand(2, 2**20, 2**10, 3, 2, 4)
    with pytest.raises(RuntimeError, match="weights must have at most 268435455 anchors"):
        wg.deformable_aggregation(case.features, case.shapes, case.locations, logits, softmax=True)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("constant", ["weights", "factors"])
def test_a_constant_from_inference_mode_in_training(constant, softmax):
    others = torch.rand(1, 20, 8), [[(4, 5)]], torch.rand(1, 4, 2, 1, 2)
    given = {"weights": torch.rand(1, 4, 2, 1, 1, 2), "factors": torch.rand(1, 4, 2, 1)}
    [leaf] = (one.requires_grad_() for name, one in given.items() if name != constant)

    def gradient():
        output = wg.deformable_aggregation(*others, **given, softmax=softmax)
        return torch.autograd.grad(output.sum(), leaf)

    want = gradient()
    with torch.inference_mode():
        given[constant] = given[constant].clone()
    torch.testing.assert_close(gradient(), want)

"""The corners of the 16-bit backward pass on tensor cores."""

import math

import dcn_cases
import pytest
import torch
from backends import override_cuda
from msda_cases import assert_matches_reference, make_case
from tensors import misaligned
from test_reference_points import assert_matches_unfused, make_inputs
from versions import zip_equal

from warpgather._accuracy import TOLERANCES, relative_error

pytestmark = [pytest.mark.parametrize("gpu", ["cuda-patches"], indirect=True), pytest.mark.sanitize]
FORMS = {
    "plain": {},
    "softmax": {"softmax": True},
    "uneven": {"points": [3, 0, 7]},
}


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("channels", [2, 8, 12, 14, 16, 20, 24, 28, 32])
@pytest.mark.parametrize("form", FORMS)
def test_several_tiles_of_each_width(gpu, dtype, channels, form):
    sizes = {"queries": 700, "heads": 2, "channels": channels}
    assert_matches_reference(make_case(gpu, dtype, **sizes, **FORMS[form]))


@pytest.mark.parametrize("channels", [14, 16, 32])
@pytest.mark.parametrize("numbers", [2, 4])
def test_the_layer(gpu, dtype, channels, numbers):
    sizes = {"queries": 400, "heads": 2, "channels": channels}
    assert_matches_unfused(*make_inputs(gpu, dtype, numbers=numbers, **sizes))


@pytest.mark.parametrize("channels", [16, 32])
@pytest.mark.parametrize("is_packed", [False, True])
def test_dcn(gpu, dtype, channels, is_packed):
    case = dcn_cases.make_case(gpu, dtype, size=(23, 31), channels=channels, softmax=is_packed)
    dcn_cases.assert_matches_reference(case.packed() if is_packed else case)


def test_full_tiles(gpu):
    sizes = {"shapes": [(30, 41), (15, 21)], "queries": 1545, "batch": 10, "heads": 6, "points": 8}
    assert_matches_reference(make_case(gpu, torch.bfloat16, **sizes))


@pytest.mark.parametrize("points", [1, 5, 128])
def test_few_and_many_samples(gpu, points):
    sizes = {"shapes": [(17, 19)], "queries": 5000 // points, "heads": 2, "points": points}
    assert_matches_reference(make_case(gpu, torch.bfloat16, softmax=points > 1, **sizes))


@pytest.mark.parametrize(
    "shapes", [[(1, 1)], [(2, 2)], [(3, 3), (1, 1), (4, 4)], [(1, 50), (50, 1), (5, 6)]], ids=str
)
def test_maps_about_as_small_as_a_patch(gpu, shapes):
    assert_matches_reference(make_case(gpu, torch.bfloat16, shapes=shapes, queries=300))


@pytest.mark.parametrize(
    ("shapes", "starts"), [([(30, 30)] * 5, [0] * 5), ([(1, 60_000)], None), ([(350, 350)], None)]
)
@pytest.mark.parametrize("softmax", [False, True])
def test_as_many_patches_as_there_are_counters_and_more(gpu, shapes, starts, softmax):
    sizes = {"shapes": shapes, "pixels": math.prod(shapes[0]), "batch": 1, "heads": 1}
    case = make_case(gpu, torch.bfloat16, queries=500, channels=8, softmax=softmax, **sizes)
    case.locations.mul_(64).round_().add_(0.25).div_(64)  # So that float32 coordinates are exact.
    assert_matches_reference(case.but(starts=starts))


@pytest.mark.parametrize("location", [0.4, 3])
def test_all_samples_in_one_patch_or_in_none(gpu, dtype, location):
    case = make_case(gpu, dtype, queries=3000, batch=1, heads=1)
    case.locations.fill_(location)
    case.weights.abs_()
    case.grad_output.abs_()
    assert_matches_reference(case)


@pytest.mark.parametrize(("weight", "gradient"), [(1e-7, 1e4), (1e6, 1e-4)])
def test_weights_beyond_the_range_of_float16(gpu, weight, gradient):
    case = make_case(gpu, torch.float16, queries=300)
    case.value.mul_(1e-3 if weight > 1 else 1e4)
    case.weights.mul_(weight)
    case.grad_output.mul_(gradient)
    assert_matches_reference(case)


@pytest.mark.parametrize("field", ["value", "weights", "grad_output"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("channels", "softmax"), [(32, False), (14, False), (16, True)])
def test_what_is_not_finite_reaches_the_same_elements_as_on_the_cpu(
    gpu, dtype, field, poison, channels, softmax
):
    sizes = {"shapes": [(31, 40), (9, 8)], "queries": 600, "heads": 2, "channels": channels}
    case = make_case("cpu", dtype, softmax=softmax, **sizes)
    tensor = getattr(case, field).view(-1)
    tensor[torch.randperm(len(tensor) // 2)[:9]] = poison
    fields = ("value", "locations", "weights", "grad_output")
    results = case.but(**{name: getattr(case, name).to(gpu) for name in fields}).results()
    for got, want in zip_equal([result.cpu() for result in results], case.results()):
        finite = want.isfinite()
        assert torch.equal(got.isfinite(), finite)
        assert relative_error(got[finite], want[finite].double()) <= TOLERANCES[got.dtype]
    assert not all(result.isfinite().all() for result in results[1:])


@pytest.mark.parametrize("wanted", [(), ("locations",), ("weights",)], ids=str)
@pytest.mark.parametrize("softmax", [False, True])
def test_some_gradients_alone(gpu, wanted, softmax):
    case = make_case(gpu, torch.bfloat16, queries=400, softmax=softmax)
    expected = dict(zip_equal(["value", "locations", "weights"], case.expected()[1:]))
    leaves = {name: getattr(case, name).requires_grad_() for name in ("value", *wanted)}
    case.forward().backward(case.grad_output)
    for name, leaf in leaves.items():
        assert relative_error(leaf.grad, expected[name]) <= TOLERANCES[leaf.dtype]


@pytest.mark.parametrize("softmax", [False, True])
def test_ordered_queries_change_no_bit_of_the_samples_gradients(gpu, request, softmax):
    case = make_case(gpu, torch.bfloat16, queries=1500, softmax=softmax)
    unordered = case.results()
    override_cuda(request, "ordered_patches")
    results = case.results()
    assert_matches_reference(case, results)
    assert all(map(torch.equal, results[2:], unordered[2:]))


@pytest.mark.parametrize("queries", [11, 700])
def test_bad_geometry_gives_nan_and_stays_in_bounds(gpu, queries):
    case = make_case(gpu, torch.bfloat16, queries=queries, pixels=700)
    bad = case.but(shapes=torch.tensor([(9, 13), (5, 7), (2000, 3000)], device=gpu))
    assert all(result.isnan().all() for result in bad.results())


def test_a_gradient_off_alignment_takes_another_kernel(gpu):
    case = make_case(gpu, torch.bfloat16, queries=400)
    assert_matches_reference(case.but(grad_output=misaligned(case.grad_output)))

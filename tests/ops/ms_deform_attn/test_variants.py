"""Points per level, discrete sampling, the softmax, and values in other layouts."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msda_cases import assert_matches_reference, make_case
from tensors import DTYPES, NARROW, assert_same_bits, in_memory_order, misaligned
from versions import zip_equal

from warpgather._accuracy import TOLERANCES, relative_error

VARIANTS = {
    "points": {"points": [3, 6, 3]},
    "discrete": {"mode": "discrete"},
    "softmax": {"softmax": True},
    "all": {"points": [2, 0, 5], "mode": "discrete", "softmax": True},
}
CHANNEL_FIRST = [0, 2, 3, 1]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [3, 32, 136])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant(backend, dtype, channels, variant):
    assert_matches_reference(make_case(backend, dtype, channels=channels, **VARIANTS[variant]))


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(DTYPES),
    sample_dtypes=st.tuples(st.sampled_from(NARROW), st.sampled_from(NARROW)),
    levels=st.lists(
        st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(0, 9)), min_size=1, max_size=5
    ),
    as_list=st.booleans(),
    order=st.permutations(range(4)),
    shifted=st.sampled_from(["locations", "weights", "grad_output"]),
    sizes=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "queries": st.integers(8, 300),
            "heads": st.integers(1, 5),
            "channels": st.one_of(st.sampled_from([8, 16, 32, 64]), st.integers(1, 40)),
            "mode": st.sampled_from(["bilinear", "discrete"]),
            "softmax": st.booleans(),
        }
    ),
)
def test_drawn_variants(
    backend, seed, dtype, sample_dtypes, levels, as_list, order, shifted, sizes
):
    torch.manual_seed(seed)
    points = [count for _, _, count in levels]
    points[-1] += 2  # The softmax of one logit has a gradient of 0, and so no relative error.
    case = make_case(
        backend,
        dtype,
        shapes=[level[:2] for level in levels],
        points=points if as_list else points[-1],
        sample_dtypes=None if dtype == torch.float64 else sample_dtypes,
        **sizes,
    )
    # Samples that all take one pixel likewise give their logits no gradient.
    if sizes["softmax"] and levels[-1][0] * levels[-1][1] < 4:
        case.options["softmax"] = False
    case = case.but(value=in_memory_order(case.value, order))
    assert_matches_reference(case.but(**{shifted: misaligned(getattr(case, shifted))}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradcheck(backend, variant):
    sizes = {
        "shapes": [(3, 4), (2, 2), (2, 3)],
        "batch": 1,
        "queries": 2,
        "heads": 2,
        "channels": 3,
    }
    case = make_case(backend, torch.float64, **sizes, **VARIANTS[variant])
    inputs = [tensor.requires_grad_() for tensor in case.inputs]
    assert torch.autograd.gradcheck(case.attend, inputs, nondet_tol=1e-12)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_query_for_each_pixel(backend, dtype, variant):
    shapes = [(21, 37), (11, 19), (5, 9)]
    assert_matches_reference(
        make_case(backend, dtype, shapes=shapes, queries=1031, **VARIANTS[variant])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_enough_rows_to_fill_a_gpu(gpu, dtype, variant):
    sizes = {"shapes": [(70, 90), (35, 45), (9, 14)], "queries": 8001, "batch": 3, "heads": 8}
    assert_matches_reference(make_case(gpu, dtype, **sizes, **VARIANTS[variant]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_bits_repeat(device, variant):
    case = make_case(device, batch=1, heads=2, queries=2100, **VARIANTS[variant])
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    first = case.results()
    assert_matches_reference(case, first)
    for threads in (3, 8):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), first)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"channels": 0}], ids=str)
def test_empty_axes(device, variant, empty):
    assert not any(
        result.any() for result in make_case(device, **VARIANTS[variant], **empty).results()
    )


def test_equal_counts_are_the_plain_operator(device):
    case = make_case(device)
    listed = case.but(
        locations=case.locations.flatten(3, 4),
        weights=case.weights.flatten(3),
        options={"points_per_level": (4, 4, 4)},
    )
    assert_same_bits([listed.forward()], [case.forward()])


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
@pytest.mark.parametrize("points", [[0, 0, 1], [300, 1, 0], [*range(10)] * 4], ids=str)
def test_lopsided_counts(backend, mode, points):
    shapes = [(3 + level % 3, 4) for level in range(len(points))]
    assert_matches_reference(make_case(backend, shapes=shapes, points=points, mode=mode))


def test_no_points_at_all(device):
    case = make_case(device, points=[0, 0, 0], softmax=True)
    assert not any(result.any() for result in case.results())


def picked_pixels(device, shape, locations, dtype=torch.float32):
    """The (x, y) that the discrete mode takes for each location."""
    height, width = shape
    sizes = {"batch": 1, "heads": 1, "points": 1, "channels": 1, "queries": len(locations)}
    case = make_case(device, dtype, shapes=[shape], mode="discrete", **sizes)
    case.value.copy_(torch.arange(height * width).view_as(case.value))
    case.locations.copy_(torch.tensor(locations, dtype=dtype).view_as(case.locations))
    case.weights.fill_(1)
    return [(int(row) % width, int(row) // width) for row in case.forward().flatten()]


def test_discrete_adds_half_a_pixel_and_clamps_each_axis_to_its_own_side(backend):
    locations = [(0, 0), (0.06, 0.1), (0.0625, 0.125), (0.75, 0.5), (1, 1), (-5, 9), (3e38, -3e38)]
    expected = [(0, 0), (0, 0), (1, 1), (6, 2), (7, 3), (0, 3), (7, 0)]
    assert picked_pixels(backend, (4, 8), locations) == expected
    wild = [(math.nan, math.inf), (-math.inf, math.nan)]
    assert picked_pixels(backend, (4, 8), wild) == [(0, 3), (0, 0)]


def test_discrete_rounds_its_product_before_adding(backend):
    # Looks for a map on which a fused multiply-add would pick another pixel.
    for width in range(3, 200):
        nearby = torch.tensor(0.5 / width) + torch.arange(-4, 5) * 2.0 ** math.floor(
            math.log2(0.5 / width) - 23
        )
        unfused = (nearby * width + 0.5).long()
        if not torch.equal(unfused, (nearby.double() * width + 0.5).float().long()):
            break
    else:
        pytest.fail("no location tells the two apart")
    locations = [(u, 0) for u in nearby.tolist()]
    assert [x for x, _ in picked_pixels(backend, (1, width), locations)] == unfused.tolist()


def test_discrete_locations_get_no_gradient(device):
    case = make_case(device, mode="discrete")
    case.locations.requires_grad_()
    assert not case.forward().requires_grad
    case.weights.requires_grad_()
    case.forward().sum().backward()
    assert case.locations.grad is None
    assert case.weights.grad.any()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("points", [1, 21, 22, 700])
def test_softmax_over_any_number_of_samples(backend, dtype, points):
    assert_matches_reference(make_case(backend, dtype, points=points, channels=16, softmax=True))


@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
@pytest.mark.parametrize(("dtype", "channels"), [(torch.bfloat16, 16), (torch.float64, 4)], ids=str)
def test_the_longest_softmax_in_shared_memory_in_the_largest_blocks(gpu, mode, dtype, channels):
    sizes = {"shapes": [(100, 120)], "queries": 12_000, "heads": 5, "points": 64}
    case = make_case(gpu, dtype, channels=channels, mode=mode, softmax=True, **sizes)
    assert_matches_reference(case)


@pytest.mark.parametrize("shift", [0, 1e4, -1e4])
def test_softmax_of_large_and_masked_logits(backend, shift):
    case = make_case(backend, softmax=True)
    case.weights.mul_(8).add_(shift)
    case.weights[..., 1] = -math.inf
    results = case.results()
    assert not results[3][..., 1].any()
    assert_matches_reference(case, results)


def test_a_skipped_sample_keeps_its_share_of_the_softmax(backend):
    case = make_case(backend, shapes=[(1, 1)], points=4, softmax=True)
    case.weights.zero_()
    case.locations.fill_(0.5)[..., 1:, :] = math.nan
    output, _, _, grad_logits = case.results()
    torch.testing.assert_close(output, case.value.flatten(2).expand_as(output) / 4)
    torch.testing.assert_close(grad_logits[..., 1], -grad_logits[..., 0] / 3)


@pytest.mark.parametrize("logit", [math.nan, math.inf])
def test_a_bad_logit_spoils_its_own_head_alone(backend, logit):
    case = make_case(backend, softmax=True)
    case.weights[1, 5, 2, 0, 3] = logit
    spoiled = case.forward().view(2, 11, 3, 32).isnan().all(-1)
    assert spoiled.nonzero().tolist() == [[1, 5, 2]]


@pytest.mark.sanitize
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_some_gradients_under_a_softmax_of_a_channel_first_value(backend, wanted):
    case = make_case(backend, softmax=True)
    case = case.but(value=in_memory_order(case.value, CHANNEL_FIRST))
    expected = case.expected()[1:]
    inputs = [tensor.requires_grad_(flag) for tensor, flag in zip_equal(case.inputs, wanted)]
    case.forward().backward(case.grad_output)
    for tensor, want in zip_equal(inputs, expected):
        if tensor.requires_grad:
            assert relative_error(tensor.grad, want) <= TOLERANCES[tensor.dtype]


OTHER_LAYOUTS = {
    "channel-first": lambda value: in_memory_order(value, CHANNEL_FIRST, padding=1),
    "head-major": lambda value: in_memory_order(value, [0, 2, 1, 3]),
    "every other channel": lambda value: value.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_other_layouts_give_the_same_bits(device, dtype, channels, layout):
    case = make_case(device, dtype, channels=channels)
    other = case.but(value=OTHER_LAYOUTS[layout](case.value))
    assert_same_bits([other.forward()], [case.forward()])
    assert_matches_reference(other)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_other_layouts_need_no_copy_by_pytorch(device, dtype, channels, layout):
    case = make_case(device, dtype, channels=channels)
    case = case.but(value=OTHER_LAYOUTS[layout](case.value))
    with torch.autograd.profiler.profile() as profile:
        case.forward()
    assert "aten::copy_" not in [event.name for event in profile.function_events]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"mode": "nearest"},
            ValueError,
            "mode must be 'bilinear' or 'discrete', but got 'nearest'",
        ),
        ({"softmax": 1}, TypeError, "softmax must be True or False, but got 1"),
        ({"points_per_level": 4}, TypeError, "points_per_level must be a sequence .* but got 4"),
        ({"points_per_level": torch.ones(3)}, TypeError, "points_per_level must be .* got tensor"),
        (
            {"points_per_level": [3, 6.0, 3]},
            TypeError,
            "points_per_level must hold integers, but holds 6.0",
        ),
        ({"points_per_level": [6, 6]}, RuntimeError, "points_per_level .* the 3 levels, but has 2"),
        ({"points_per_level": [13, -1, 0]}, RuntimeError, "points_per_level .* from 0 .* holds -1"),
        (
            {"points_per_level": [4, 4, 5]},
            RuntimeError,
            r"locations .* sum\(points_per_level\)=13, xy=2\], but got \[2, 11, 3, 12, 2\]",
        ),
    ],
)
def test_bad_options(device, options, error, message):
    case = make_case(device, points=[3, 6, 3])
    with pytest.raises(error, match=f"^ms_deform_attn: {message}"):
        case.but(options={**case.options, **options}).forward()
    assert_matches_reference(case)

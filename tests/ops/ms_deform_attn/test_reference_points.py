"""The kernel path of the layer: offsets, logits and reference points in, their gradients out."""

import math

import pytest
import torch
from msda_cases import make_case
from tensors import DTYPES, assert_same_bits
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, away_from_borders, output_and_gradients, relative_error
from warpgather._backend.libraries import ops
from warpgather._ops.ms_deform_attn import around_reference_points
from warpgather.reference._sampling import locations_around

NAMES = ["output", "value", "reference_points", "offsets", "logits"]


def make_inputs(device, dtype=torch.float32, *, numbers=2, shared=False, **sizes):
    """The case, and the four inputs. No sample is near a pixel's border, where gradients jump."""
    case = make_case(device, dtype, sample_dtypes=(dtype, dtype), **sizes)
    batch, queries, _, levels = case.weights.shape[:4]
    real = torch.promote_types(dtype, torch.float32)
    points = torch.rand(batch, queries, 1 if shared else levels, numbers, dtype=real).to(device)
    offsets = 2 * torch.randn_like(case.locations)
    for _ in range(3):
        locations = locations_around(case.shapes, points.double(), offsets)
        is_far = away_from_borders(locations.float(), case.shapes)
        offsets = torch.where(is_far, offsets, 2 * torch.randn_like(offsets))
    return case, [case.value, points, offsets, case.weights]


def fused(case):
    return lambda value, *samples: around_reference_points(
        value, case.shapes, *samples, case.starts
    )


def expected(case, inputs):
    def unfused(value, points, offsets, logits):
        locations = locations_around(case.shapes, points, offsets)
        return wg.reference.ms_deform_attn(
            value, case.shapes, locations, logits, level_start_index=case.starts, softmax=True
        )

    wide = [tensor.detach().cpu().double() for tensor in inputs]
    return output_and_gradients(unfused, wide, case.grad_output)


def assert_matches_unfused(case, inputs):
    results = output_and_gradients(fused(case), inputs, case.grad_output)
    for name, got, want, like in zip_equal(
        NAMES, results, expected(case, inputs), [inputs[0], *inputs]
    ):
        assert (got.shape, got.dtype) == (want.shape, like.dtype), name
        assert relative_error(got, want) <= TOLERANCES[got.dtype], name


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("numbers", [2, 4])
@pytest.mark.parametrize(("shared", "channels", "points"), [(False, 32, 4), (True, 7, 3)])
def test_points_and_boxes(backend, dtype, numbers, shared, channels, points):
    sizes = {"channels": channels, "points": points}
    assert_matches_unfused(*make_inputs(backend, dtype, numbers=numbers, shared=shared, **sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_encoder(backend, dtype):
    sizes = {"shapes": [(40, 52), (20, 26), (10, 13)], "queries": 2730, "heads": 4}
    assert_matches_unfused(*make_inputs(backend, dtype, **sizes))


@pytest.mark.parametrize("gpu", ["cuda-ordered"], indirect=True)
def test_many_queries_that_are_no_pixels(gpu):
    assert_matches_unfused(*make_inputs(gpu, numbers=4, queries=11_001, heads=8, channels=4))


def test_strided_points_and_overlapping_levels(backend):
    case, inputs = make_inputs(backend, numbers=4)
    inputs[1] = inputs[1].transpose(0, 2).contiguous().transpose(0, 2)
    assert_matches_unfused(case.but(starts=[0, 3, 5]), inputs)


@pytest.mark.parametrize("numbers", [2, 4])
def test_gradcheck(backend, numbers):
    sizes = {"shapes": [(3, 4), (2, 2)], "queries": 2, "heads": 2, "points": 2, "channels": 3}
    case, inputs = make_inputs(backend, torch.float64, numbers=numbers, **sizes)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(fused(case), inputs, nondet_tol=1e-12)


@pytest.mark.sanitize
@pytest.mark.parametrize("index", range(4), ids=NAMES[1:])
def test_one_gradient_alone(backend, index):
    case, inputs = make_inputs(backend, numbers=4)
    inputs[index].requires_grad_()
    fused(case)(*inputs).backward(case.grad_output)
    assert relative_error(inputs[index].grad, expected(case, inputs)[1 + index]) <= 2e-5


@pytest.mark.parametrize("wild", [math.nan, math.inf])
def test_offsets_and_boxes_that_are_not_finite_are_skipped(backend, wild):
    case, inputs = make_inputs(backend, numbers=4)
    inputs[1][0, 3, 1, 2] = wild
    inputs[2][1, 4, :, :, 0] = wild
    results = output_and_gradients(fused(case), inputs, case.grad_output)
    assert all(result.isfinite().all() for result in results)
    assert not results[2][0, 3, 1].any()
    assert not results[3][0, 3, :, 1].any()
    assert not results[3][1, 4, :, :, 0].any()


def test_bits_repeat(device):
    case, inputs = make_inputs(device, numbers=4, batch=1, heads=2, queries=2100)
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    first = output_and_gradients(fused(case), inputs, case.grad_output)
    torch.set_num_threads(5)
    assert_same_bits(output_and_gradients(fused(case), inputs, case.grad_output), first)


@pytest.mark.parametrize("empty", [{"queries": 0}, {"heads": 0}, {"channels": 0}], ids=str)
def test_empty_axes(device, empty):
    case, inputs = make_inputs(device, **empty)
    assert not any(
        result.any() for result in output_and_gradients(fused(case), inputs, case.grad_output)
    )


def test_opcheck(device):
    case, inputs = make_inputs(device, torch.bfloat16)
    value, points, offsets, logits = (tensor.requires_grad_() for tensor in inputs)
    geometry = (torch.tensor(case.shapes), None, None, None)
    arguments = (value, offsets, logits, *geometry, None, False, True, points)
    assert set(torch.library.opcheck(ops.ms_deform_attn.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "message"),
    [(([4, 4, 4], False), "points_per_level"), ((None, True), "the discrete mode")],
)
def test_reference_points_exclude_the_other_variants(options, message):
    case, (value, points, offsets, logits) = make_inputs("cpu")
    samples = (offsets.flatten(3, 4), logits.flatten(3)) if options[0] else (offsets, logits)
    geometry = (torch.tensor(case.shapes), None, None, None)
    with pytest.raises(RuntimeError, match=f"reference_points needs bilinear .* but got {message}"):
        ops.ms_deform_attn(value, *samples, *geometry, *options, True, points)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bad_geometry_on_the_gpu_reaches_the_points_gradient(gpu_backend, dtype):
    shapes = [(1, 6, 2, 32), (1, 5, 1, 4), (1, 5, 2, 1, 4, 2), (1, 5, 2, 1, 4)]
    inputs = [torch.rand(shape, device=gpu_backend, dtype=dtype) for shape in shapes]
    too_large = torch.tensor([(3, 3)], device=gpu_backend)
    results = output_and_gradients(
        lambda value, *rest: around_reference_points(value, too_large, *rest),
        inputs,
        torch.ones(1, 5, 64),
    )
    assert all(result.isnan().all() for result in results)

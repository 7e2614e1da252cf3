"""The oracle itself, against two definitions that share no code with it."""

import itertools
import math

import pytest
import torch
from msda_cases import make_case
from versions import later

from warpgather._accuracy import output_and_gradients

grid_sample_form = later("benchmarks.ms_deform_attn_peers", "grid_sample_form", "2.10")


def test_equals_grid_sample():
    case = make_case("cpu", torch.float64)
    expected = output_and_gradients(
        lambda *inputs: grid_sample_form(case.shapes, *inputs), case.inputs, case.grad_output
    )
    torch.testing.assert_close(case.expected(), expected, rtol=1e-11, atol=1e-11)


def test_equals_a_scalar_loop_with_given_starts():
    case = make_case("cpu", torch.float64, shapes=[(3, 4), (2, 2)], channels=2, pixels=20)
    case = case.but(starts=[7, 1])
    expected = torch.zeros(2, 11, 3, 2, dtype=torch.float64)
    for sample in itertools.product(*map(range, case.weights.shape)):
        image, query, head, level, _ = sample
        height, width = case.shapes[level]
        u, v = case.locations[sample].tolist()
        x, y = u * width - 0.5, v * height - 0.5
        for line, column in itertools.product(range(height), range(width)):
            tent = max(0, 1 - math.fabs(x - column)) * max(0, 1 - math.fabs(y - line))
            pixel = case.value[image, case.starts[level] + line * width + column, head]
            expected[image, query, head] += case.weights[sample] * tent * pixel
    torch.testing.assert_close(case.expected()[0], expected.flatten(2), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("starts", [[0, 117, 153], [-1, 117, 152]])
def test_levels_that_do_not_fit_give_nan(starts):
    assert make_case("cpu").but(starts=starts).expected()[0].isnan().all()


def test_weights_that_would_broadcast_are_refused():
    case = make_case("cpu")
    with pytest.raises(RuntimeError, match=r"\[2, 11, 3, 3, 4\] and .* got .* \[1, 11, 3, 3, 4\]"):
        case.but(weights=case.weights[:1]).expected()

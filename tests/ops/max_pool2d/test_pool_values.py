"""Ties, infinities, NaN and empty windows, with the right results written out."""

import math

import pytest
import torch
import torch.nn.functional as F
from pool_cases import DTYPES, LAYOUTS, WALKED, assert_identical, name

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error

INF, NAN = math.inf, math.nan

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES, ids=name),
    pytest.mark.parametrize("layout", LAYOUTS, ids=name),
]


@pytest.fixture
def planes(backend, dtype, layout):
    """Copies of a plane, enough for any kernel."""

    def make(rows):
        plane = torch.as_tensor(rows, dtype=dtype, device=backend)
        return plane.expand(1, 32, -1, -1).clone(memory_format=layout)

    return make


@pytest.mark.parametrize(
    ("window", "value", "index"),
    [
        ([[1, 2], [2, 2]], 2, 1),
        ([[-INF, -INF], [-INF, -INF]], -INF, 0),
        ([[-1, -0.0], [0.0, 0.0]], -0.0, 1),
        ([[-1, 0.0], [-0.0, -0.0]], 0.0, 1),
        ([[NAN, INF], [NAN, 3]], NAN, 2),
        ([[NAN, 1], [2, 3]], NAN, 0),
        ([[1, INF], [INF, -NAN]], NAN, 3),
    ],
    ids=name,
)
def test_who_wins(planes, window, value, index):
    input = planes(window).requires_grad_()
    output, indices = wg.max_pool2d(input, 2, return_indices=True)
    assert_identical(output, planes([[value]]))
    assert_identical(wg.max_pool2d(input.detach(), 2), output)
    assert indices.flatten().tolist() == [index] * 32
    output.sum().backward()
    assert_identical(input.grad, planes(torch.eye(4)[index].view(2, 2)))


def test_padding_never_wins(planes):
    _, indices = wg.max_pool2d(planes([[-INF] * 3] * 3), 3, 1, 1, return_indices=True)
    assert indices[0, 5].tolist() == [[0, 0, 1], [0, 0, 1], [3, 3, 4]]


@pytest.mark.parametrize("axis", [0, 1])
def test_an_empty_window_gives_minus_infinity_and_no_gradient(planes, axis):
    def turned(*pair):
        return pair[::-1] if axis else pair

    def plane(*rows):
        return planes(torch.tensor(rows).T if axis else rows)

    # Along that axis its two taps lie just before and just past the input.
    input = plane([1, 2, 3], [4, 5, 6]).requires_grad_()
    window = turned(2, 1), 1, turned(1, 0), turned(3, 1)
    output, indices = wg.max_pool2d(input, *window, return_indices=True)
    assert_identical(output, plane([-INF] * 3))
    assert not indices.any()
    output.backward(torch.full_like(output, NAN))
    assert_identical(input.grad, torch.zeros_like(input))


def test_subnormals_and_the_largest_numbers_are_kept(planes, dtype):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    input = planes([[0, least, info.min, -INF, info.max, 1], [-least, 0, -INF, -INF, 0, 1]])
    assert_identical(wg.max_pool2d(input, 2), planes([[least, info.min, info.max]]))


@pytest.mark.parametrize("window", [*WALKED, (4, 2)], ids=name)
def test_a_gradient_that_is_not_finite_reaches_only_the_winner(planes, window):
    input = planes(torch.randperm(144).view(12, 12)).requires_grad_()
    output, indices = wg.max_pool2d(input, *window, 1, return_indices=True)
    grad_output = torch.ones_like(output)
    grad_output[0, 3, 2, 0], grad_output[0, 4, -1, -1] = INF, NAN
    output.backward(grad_output)
    found = (~input.grad[0].flatten(1).isfinite()).nonzero().tolist()
    assert found == [[3, indices[0, 3, 2, 0]], [4, indices[0, 4, -1, -1]]]


@pytest.mark.parametrize("window", [(3, 2, 1), (5, 1, 2), (9, 1, 4)], ids=name)
def test_gradients_are_rounded_once_and_repeat(planes, window, dtype):
    input = planes(torch.randn(30, 31)).requires_grad_()
    output = wg.max_pool2d(input, *window)
    grad_output = torch.rand_like(output)
    wide = input.detach().cpu().double().requires_grad_()
    [want] = torch.autograd.grad(F.max_pool2d(wide, *window), wide, grad_output.cpu().double())
    [got], [again] = (torch.autograd.grad(output, input, grad_output, True) for _ in range(2))
    assert relative_error(got, want) <= min(TOLERANCES[dtype], 8 * torch.finfo(dtype).eps)
    assert_identical(got, again)

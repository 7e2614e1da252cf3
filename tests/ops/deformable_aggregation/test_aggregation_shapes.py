"""Sizes, dtypes, strides and geometry."""

import itertools

import pytest
import torch
from aggregation_cases import CAMERAS, INPUTS, assert_matches_reference, make_case
from hypothesis import given, settings
from hypothesis import strategies as st
from tensors import DTYPES, NARROW, in_memory_order, misaligned
from versions import zip_equal


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("groups", "group_channels"),
    [(8, 32), (1, 1), (1, 3), (3, 10), (71, 1), (1, 1025), (5, 24), (40, 8), (1, 520), (9, 4)],
)
def test_groups_and_channels(backend, dtype, groups, group_channels):
    assert_matches_reference(
        make_case(backend, dtype, groups=groups, group_channels=group_channels)
    )


@pytest.mark.parametrize("dtypes", list(itertools.product(NARROW, repeat=3)), ids=str)
def test_any_mix_of_narrow_dtypes(backend, dtypes):
    assert_matches_reference(make_case(backend, dtypes[0], sample_dtypes=dtypes[1:]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("anchors", "points"), [(1, 1), (900, 13), (3, 300), (2, 11), (1, 4500), (2100, 9)]
)
def test_anchor_and_point_counts(backend, dtype, anchors, points):
    sizes = {"anchors": anchors, "points": points, "groups": 2, "group_channels": 8}
    assert_matches_reference(make_case(backend, dtype, batch=1, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize(("cameras", "scales"), [(1, 1), (6, 4), (8, 4), (7, 5), (1, 70), (40, 1)])
@pytest.mark.parametrize("on_device", [False, True])
def test_camera_and_scale_counts(backend, cameras, scales, on_device):
    shapes = [
        [(1 + (c + s) % 4, 1 + (2 * c + s) % 5) for s in range(scales)] for c in range(cameras)
    ]
    case = make_case(backend, shapes=shapes)
    if on_device:
        case = case.but(shapes=torch.tensor(shapes, device=backend))
    assert_matches_reference(case)


FORMS = {
    "list": lambda numbers, device: numbers,
    "int64 on the host": lambda numbers, device: torch.tensor(numbers),
    "int32": lambda numbers, device: torch.tensor(numbers, dtype=torch.int32, device=device),
    "strided": lambda numbers, device: (
        torch.tensor(numbers, device=device).transpose(-1, -2).contiguous().transpose(-1, -2)
    ),
    "tensors in a list": lambda numbers, device: list(torch.tensor(numbers, device=device)),
}


@pytest.mark.parametrize("starts_form", FORMS)
@pytest.mark.parametrize("shapes_form", FORMS)
def test_geometry_comes_in_any_form(device, shapes_form, starts_form):
    starts = [[200, 3], [100, 50], [330, 380]]
    case = make_case(device, pixels=400).but(starts=starts)
    given = case.but(
        shapes=FORMS[shapes_form](CAMERAS, device), starts=FORMS[starts_form](starts, device)
    )
    assert_matches_reference(case, given.results())


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("anchors", [7, 1700])
def test_maps_may_overlap_and_leave_gaps(backend, dtype, anchors):
    case = make_case(backend, dtype, batch=1, anchors=anchors, pixels=190)
    assert_matches_reference(case.but(starts=[[5, 5], [60, 5], [100, 170]]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("field", [*INPUTS, "grad_output"])
def test_a_misaligned_pointer(backend, dtype, field):
    case = make_case(backend, dtype, sample_dtypes=(dtype, dtype))
    assert_matches_reference(case.but(**{field: misaligned(getattr(case, field))}))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "empty",
    [{"batch": 0}, {"anchors": 0}, {"points": 0}, {"group_channels": 0}, {"shapes": [[], []]}],
    ids=str,
)
def test_empty_axes(backend, empty):
    case = make_case(backend, **empty)
    for got, like in zip_equal(case.results(), [case.grad_output, *case.inputs]):
        torch.testing.assert_close(got, torch.zeros_like(like), rtol=0, atol=0)


@st.composite
def camera_shapes(draw):
    side = st.integers(1, 30)
    scales = draw(st.integers(1, 4))
    camera = st.lists(st.tuples(side, side), min_size=scales, max_size=scales)
    return draw(st.lists(camera, min_size=1, max_size=6))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(DTYPES),
    orders=st.tuples(*(st.permutations(range(rank)) for rank in (3, 5, 6, 3))),
    padding=st.sampled_from([0, 0, 1]),
    sizes=st.fixed_dictionaries(
        {
            "shapes": camera_shapes(),
            "batch": st.integers(1, 3),
            "anchors": st.integers(4, 40),
            "points": st.integers(2, 30),
            "groups": st.integers(1, 9),
            "group_channels": st.one_of(st.sampled_from([8, 16, 32]), st.integers(1, 40)),
        }
    ),
)
def test_drawn_shapes_dtypes_and_strides(backend, seed, dtype, orders, padding, sizes):
    torch.manual_seed(seed)
    case = make_case(backend, dtype, **sizes)
    strided = {
        field: in_memory_order(getattr(case, field), order, padding)
        for field, order in zip_equal([*INPUTS, "grad_output"], orders)
    }
    assert_matches_reference(case.but(**strided))

"""The forms that shapes and starts take, and what happens when they are wrong."""

import re

import numpy as np
import pytest
import torch
from msda_cases import LEVELS, assert_matches_reference, make_case
from tensors import assert_same_bits, printed_by_gpu

FORMS = {
    "list": lambda numbers, device: numbers,
    "numpy": lambda numbers, device: np.array(numbers),
    "host int32": lambda numbers, device: torch.tensor(numbers, dtype=torch.int32),
    "int64": lambda numbers, device: torch.tensor(numbers, device=device),
    "strided int32": lambda numbers, device: (
        torch.tensor(numbers, dtype=torch.int32, device=device)[..., None]
        .repeat_interleave(3, -1)
        .select(-1, 1)
    ),
    "list of tensors": lambda numbers, device: list(torch.tensor(numbers, device=device)),
}


@pytest.mark.parametrize("shapes_form", FORMS)
@pytest.mark.parametrize("starts_form", [None, *FORMS])
def test_every_form_gives_the_same_bits(device, shapes_form, starts_form):
    case = make_case(device)
    starts = starts_form and FORMS[starts_form]([0, 117, 152], device)
    formed = case.but(shapes=FORMS[shapes_form](LEVELS, device), starts=starts)
    assert_same_bits([formed.forward()], [case.forward()])
    assert_matches_reference(case, formed.results())


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["list", "int64"])
@pytest.mark.parametrize(
    "starts", [[60, 20, 3], [5, 130, 190], [0, 100, 110], [0, 0, 0], None], ids=str
)
def test_levels_may_be_reordered_apart_or_overlapping(backend, form, starts):
    case = make_case(backend, pixels=200, queries=40)
    assert_matches_reference(case.but(starts=starts and FORMS[form](starts, backend)))


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["list", "int64", "strided int32"])
@pytest.mark.parametrize("count", [32, 33, 70])
@pytest.mark.parametrize("with_starts", [False, True])
def test_many_levels(backend, form, count, with_starts):
    shapes = [(1 + level % 3, 1 + level % 5) for level in range(count)]
    case = make_case(backend, shapes=shapes, points=2)
    starts = FORMS[form](list(range(count, 0, -1)), backend) if with_starts else None
    assert_matches_reference(case.but(shapes=FORMS[form](shapes, backend), starts=starts))


BAD_GEOMETRY = [
    ([(9, 13), (5, 7), (3, 3)], None, "describes 161 pixels, but value has only 158"),
    ([(9, 13), (0, 7), (2, 3)], None, r"spatial_shapes\[1\] must be .* from 1 .* got \(0, 7\)"),
    ([(9, 13), (-5, -7), (2, 3)], None, r"spatial_shapes\[1\] .* got \(-5, -7\)"),
    ([(2**32, 2**32), (5, 7), (2, 3)], None, r"spatial_shapes\[0\] .* got \(4294967296,"),
    ([(2**32 + 9, 13), (5, 7), (2, 3)], None, r"spatial_shapes\[0\] .* got \(4294967305,"),
    ([(2**16, 2**16), (5, 7), (2, 3)], [0, 0, 0], "describes 4294967296 pixels, but .* 158"),
    (LEVELS, [0, 117, 153], r"level_start_index\[2\] = 153 .* 159 pixels, but .* 158"),
    (LEVELS, [0, -1, 152], r"level_start_index\[1\] must be one of the 158 pixels .* got -1"),
    (LEVELS, [2**32, 117, 152], r"level_start_index\[0\] .* got 4294967296"),
    (LEVELS, [0, 2**63 - 1, 152], r"level_start_index\[1\] .* got 9223372036854775807"),
]


@pytest.mark.parametrize("form", [lambda numbers: numbers, torch.tensor], ids=["list", "tensor"])
@pytest.mark.parametrize(("shapes", "starts", "message"), BAD_GEOMETRY)
def test_bad_geometry_on_the_host_raises(device, form, shapes, starts, message):
    case = make_case(device)
    with pytest.raises(RuntimeError, match=message):
        case.but(shapes=form(shapes), starts=starts and form(starts)).forward()


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [11, 158])
@pytest.mark.parametrize(("shapes", "starts"), [bad[:2] for bad in BAD_GEOMETRY])
def test_bad_geometry_on_the_gpu_gives_nan_and_stays_in_bounds(
    gpu_backend, queries, shapes, starts, capfd
):
    case = make_case(gpu_backend, queries=queries)
    bad = case.but(
        shapes=torch.tensor(shapes, device=gpu_backend),
        starts=starts and torch.tensor(starts, device=gpu_backend),
    )
    assert all(result.isnan().all() for result in bad.results())
    assert re.search(r"spatial_shapes\[\d\] is \(.* the 158 pixels of value", printed_by_gpu(capfd))
    assert_matches_reference(case)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("levels", [3, 40])
def test_the_message_names_the_level_and_its_sizes_once(gpu_backend, dtype, levels, capfd):
    case = make_case(gpu_backend, dtype, shapes=[(2, 3)] * levels, points=2, softmax=True)
    shapes = torch.tensor([(2, 3)] * (levels - 1) + [(4, 5)], device=gpu_backend)
    assert all(result.isnan().all() for result in case.but(shapes=shapes).results())
    start, pixels = 6 * levels - 6, 6 * levels
    assert printed_by_gpu(capfd) == (
        f"warpgather: spatial_shapes[{levels - 1}] is (4, 5) and starts at pixel {start}, but must "
        f"be a map within the {pixels} pixels of value. The output and the gradients are NaN.\n"
    )


@pytest.mark.parametrize("form", FORMS)
def test_no_form_synchronises(gpu_backend, form):
    case = make_case(gpu_backend)
    case = case.but(
        shapes=FORMS[form](LEVELS, gpu_backend), starts=FORMS[form]([0, 117, 152], gpu_backend)
    )
    torch.cuda.synchronize()
    case.results()  # The first launch of a kernel may wait while it is loaded.
    torch.cuda._sleep(2_000_000_000)
    sleeping = torch.cuda.Event()
    sleeping.record()
    case.results()
    assert not sleeping.query()
    torch.cuda.synchronize()

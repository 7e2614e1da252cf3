"""Offsets past 2^31 elements. Each test compares a small part with the same part run alone."""

import pytest
import torch
from msda_cases import assert_matches_reference, make_case, make_geometric_case
from tensors import require_memory


@pytest.mark.parametrize(
    ("device", "deterministic"),
    [("cpu", False), ("cuda", False), ("cuda", True)],
    indirect=["device"],
)
def test_a_level_that_starts_past_2_to_the_31(device, deterministic):
    require_memory(device, 20 if device.type == "cuda" else 7)
    small = make_case(device, torch.bfloat16, batch=1, heads=32, channels=32)
    start = 2**21 + 3
    value = small.value.new_empty(1, start + 158, 32, 32)
    value[:, start:] = small.value
    torch.use_deterministic_algorithms(deterministic)
    results = small.but(value=value, starts=[start, start + 117, start + 152]).results()
    assert not any(part.view(torch.int16).max() for part in results[1][:, :start].split(2**17, 1))
    results[1] = results[1][:, start:]
    assert_matches_reference(small, results)


@pytest.mark.parametrize(
    "sizes",
    [
        {"shapes": [(64, 64)], "queries": 4, "heads": 8, "channels": 32, "points": 1},
        {"shapes": [(3, 3)], "queries": 4096, "heads": 8, "channels": 32, "points": 1},
        {"shapes": [(3, 3)] * 4, "queries": 4096, "heads": 8, "channels": 8, "points": 8},
    ],
    ids=["value", "output", "samples"],
)
@pytest.mark.parametrize("make", [make_case, make_geometric_case], ids=["bilinear", "pixels"])
def test_an_image_that_starts_past_2_to_the_31(gpu_backend, sizes, make):
    require_memory(gpu_backend, 36)
    dtypes = (torch.float16, torch.float16)
    small = make(gpu_backend, torch.bfloat16, batch=1, sample_dtypes=dtypes, **sizes)
    small = small.but(locations=small.locations.half())
    fields = {}
    for name in ("value", "locations", "weights", "grad_output"):
        fields[name] = getattr(small, name).new_zeros(2050, *getattr(small, name).shape[1:])
        fields[name][-1:] = getattr(small, name)
    assert max(tensor[:-1].numel() for tensor in fields.values()) > 2**31
    assert_matches_reference(small, [result[-1:] for result in small.but(**fields).results()])

"""Bad arguments name themselves, what was expected and what came, and the process goes on."""

import pytest
import torch
from msda_cases import assert_matches_reference, make_case

from warpgather._backend.libraries import cpu_isa, ops

BAD_ARGUMENTS = [
    (
        lambda c: c.but(value=c.value.flatten(2)),
        r"value must have shape \[batch, pixels, heads, channels\], but got \[2, 158, 96\]",
    ),
    (
        lambda c: c.but(locations=c.locations[:1]),
        r"locations must have shape \[batch=2, queries, heads=3, levels=3, points, xy=2\], "
        r"but got \[1, 11, 3, 3, 4, 2\]",
    ),
    (lambda c: c.but(locations=c.locations[..., :1]), r"locations .* got \[2, 11, 3, 3, 4, 1\]"),
    (lambda c: c.but(locations=c.locations[:, :, :2]), r"locations .*heads=3.* got \[2, 11, 2,"),
    (lambda c: c.but(shapes=c.shapes[:2]), r"locations .*levels=2.* got \[2, 11, 3, 3, 4, 2\]"),
    (
        lambda c: c.but(weights=c.weights.flatten(3)),
        r"weights must have shape \[batch=2, queries=11, heads=3, levels=3, points=4\], "
        r"but got \[2, 11, 3, 12\]",
    ),
    (lambda c: c.but(value=c.value.long()), "value must be float16, .* or float64, but got int64"),
    (lambda c: c.but(value=c.value.bool()), "value must be float16.* but got (Bool|torch.bool)"),
    (lambda c: c.but(value=c.value.double()), "locations must be float64 beside .* got float32"),
    (lambda c: c.but(weights=c.weights.double()), "weights must be .* or float32 .* got float64"),
    (
        lambda c: c.but(shapes=torch.tensor(c.shapes).float()),
        "spatial_shapes must be int32 or int64, but got float32",
    ),
    (
        lambda c: c.but(shapes=torch.tensor(c.shapes).flatten()),
        r"spatial_shapes must have shape \[levels, hw=2\], but got \[6\]",
    ),
    (
        lambda c: c.but(starts=[0, 117]),
        r"level_start_index must have shape \[levels=3\], but got \[2\]",
    ),
    (
        lambda c: c.but(locations=c.locations[:, :1, :, :, :0].expand(-1, 2**31, -1, -1, -1, -1)),
        r"locations must have sizes from 0 to 2147483647, but got \[2, 2147483648,",
    ),
]


@pytest.mark.parametrize(("spoil", "message"), BAD_ARGUMENTS)
def test_bad_arguments(device, spoil, message):
    case = make_case(device)
    with pytest.raises(RuntimeError, match=f"^ms_deform_attn: {message}"):
        spoil(case).forward()
    assert_matches_reference(case)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"value": None}, "value must be a tensor, but got NoneType"),
        ({"locations": [0.5, 0.5]}, "locations must be a tensor, but got list"),
        ({"weights": 1.0}, "weights must be a tensor, but got float"),
        ({"shapes": [9, 13]}, r"spatial_shapes must be .* pairs, but got \[9, 13\]"),
        ({"shapes": None}, "spatial_shapes must be .* pairs, but got None"),
        ({"shapes": [(9.0, 13)] * 3}, "spatial_shapes must hold integers, but holds 9.0"),
        ({"starts": 0}, "level_start_index must be .* integers, but got 0"),
    ],
)
def test_arguments_of_the_wrong_type(fields, message):
    with pytest.raises(TypeError, match=f"^ms_deform_attn: {message}"):
        make_case("cpu").but(**fields).forward()


def test_mixed_devices(gpu):
    on_gpu, on_cpu = make_case(gpu), make_case("cpu")
    with pytest.raises(RuntimeError, match="weights must be on cuda:0 like value, but is on cpu"):
        on_gpu.but(weights=on_cpu.weights).forward()
    with pytest.raises(RuntimeError, match="locations must be on cpu like value, but is on cuda:0"):
        on_gpu.but(value=on_cpu.value).forward()
    with pytest.raises(
        RuntimeError, match="spatial_shapes must be on cpu like value, but is on cuda"
    ):
        on_cpu.but(shapes=torch.tensor(on_cpu.shapes, device=gpu)).forward()


@pytest.mark.parametrize("field", ["value", "weights", "shapes"])
def test_a_meta_tensor_among_real_ones(field):
    case = make_case("cpu")
    meta = torch.as_tensor(getattr(case, field)).to("meta")
    with pytest.raises(RuntimeError, match=r"must be on .* like value, but is on"):
        case.but(**{field: meta}).forward()


def test_a_gradient_of_the_wrong_shape(device):
    case = make_case(device)
    inputs = (*case.inputs, torch.tensor(case.shapes), None, None, None)
    with pytest.raises(RuntimeError, match=r"grad_output .*queries=11.* got \[2, 10, 96\]"):
        ops._ms_deform_attn_gradients(case.grad_output[:, 1:], *inputs)


def test_an_output_too_large_for_memory(device):
    case = make_case(device, shapes=[(1, 1)], batch=1, heads=1, channels=2**18, points=0)
    weights = case.weights.new_empty(1, 2**30, 1, 1, 0)
    case = case.but(locations=weights.new_empty(*weights.shape, 2), weights=weights)
    with pytest.raises(RuntimeError, match=f"out of memory. Could not allocate {2**50} bytes"):
        case.forward()
    assert_matches_reference(make_case(device))


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("WARPGATHER_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"WARPGATHER_CPU_ISA must .*\(baseline.*but is 'mmx'"):
        make_case("cpu").forward()


def test_the_instruction_set_can_be_forced(cpu_backend, request):
    assert cpu_isa() == request.node.callspec.params["cpu_backend"]

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msda_cases import LEVELS, assert_matches_reference, make_geometric_case
from tensors import DTYPES, NARROW, assert_same_bits, in_memory_order, misaligned
from versions import zip_equal

import warpgather as wg
from warpgather._accuracy import relative_error
from warpgather._backend.libraries import ops

MAPTR = {"heads": 4, "channels": 64, "points": 15}


def test_the_reference_is_the_formula():
    case = make_geometric_case("cpu", torch.float64, queries=3, channels=2).but(starts=[40, 0, 7])
    expected = torch.zeros(2, 3, 3, 2, dtype=torch.float64)
    for image, query, head, level, point in torch.ones_like(case.weights).nonzero().tolist():
        (height, width), sample = LEVELS[level], (image, query, head, level, point)
        x, y = case.locations[sample].tolist()
        row = case.starts[level] + min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)
        expected[image, query, head] += case.weights[sample] * case.value[image, row, head]
    torch.testing.assert_close(case.attend(*case.inputs, package=wg.reference), expected.flatten(2))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 8, 16, 30, 32, 64, 71, 136, 1025])
def test_channel_counts(backend, dtype, channels):
    assert_matches_reference(make_geometric_case(backend, dtype, channels=channels))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("locations_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize(("shape", "channels"), [((1, 1), 4), ((15, 25), 36), ((16, 32), 64)])
def test_many_queries_on_a_small_map(device, dtype, locations_dtype, shape, channels):
    """On CUDA, a kernel of its own, whose blocks here take one to three tiles."""
    sizes = {"shapes": [shape], "queries": 701, "batch": 35, "points": 15, "channels": channels}
    if device.type == "cpu":
        sizes["batch"] = 2
    assert_matches_reference(
        make_geometric_case(device, dtype, locations_dtype=locations_dtype, **sizes)
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("locations_dtype", [torch.int64, torch.int32, *NARROW], ids=str)
@pytest.mark.parametrize("weights_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kinds_of_locations_at_any_alignment(backend, locations_dtype, weights_dtype):
    case = make_geometric_case(backend, locations_dtype=locations_dtype)
    case = case.but(weights=case.weights.to(weights_dtype))
    assert_matches_reference(case)
    assert_matches_reference(case.but(locations=misaligned(case.locations)))


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**31),
    dtype=st.sampled_from(DTYPES),
    as_floats=st.booleans(),
    order=st.permutations(range(4)),
    padding=st.sampled_from([0, 0, 1, 8]),
    sizes=st.fixed_dictionaries(
        {
            "shapes": st.lists(
                st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=3
            ),
            "batch": st.integers(1, 3),
            "queries": st.integers(8, 600),
            "heads": st.integers(1, 5),
            "channels": st.one_of(st.sampled_from([16, 32, 64]), st.integers(1, 80)),
            "points": st.integers(1, 16),
        }
    ),
)
def test_drawn_shapes_dtypes_and_strides(backend, seed, dtype, as_floats, order, padding, sizes):
    torch.manual_seed(seed)
    locations_dtype = dtype if as_floats else torch.int64
    case = make_geometric_case(backend, dtype, locations_dtype=locations_dtype, **sizes)
    assert_matches_reference(case.but(value=in_memory_order(case.value, order, padding)))


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 24, "queries": 7129, "shapes": [(15, 25)], **MAPTR},
        {"batch": 24, "queries": 7203, "shapes": [(15, 25)], **MAPTR},
        {"batch": 144, "queries": 1136, "shapes": [(6, 10)], **MAPTR},
        {"batch": 144, "queries": 1152, "shapes": [(6, 10)], **MAPTR},
        {"batch": 2, "queries": 4, "shapes": [(6, 10)] * 2, **MAPTR, "channels": 16},
    ],
    ids=lambda sizes: f"{sizes['batch']}x{sizes['queries']}",
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_sizes_of_maptr(device, sizes, deterministic):
    if deterministic and device.type == "cpu":
        pytest.skip("the CPU has one backward pass")
    case = make_geometric_case(device, locations_dtype=torch.float32, **sizes)
    case = case.but(shapes=torch.tensor(case.shapes, dtype=torch.int32, device=device))
    for tensor, most in ((case.value, 3), (case.weights, 1), (case.grad_output, 10)):
        tensor.uniform_(0, most)
    torch.use_deterministic_algorithms(deterministic)
    results = case.results()
    torch.use_deterministic_algorithms(False)
    # The reference needs gigabytes for a whole batch.
    batch = sizes["batch"]
    for image in range(batch) if device.type == "cuda" else (0, batch - 1):
        value, locations, weights = (tensor[image, None].double() for tensor in case.inputs)
        alone = case.but(
            value=value,
            locations=locations,
            weights=weights,
            grad_output=case.grad_output[image, None],
        )
        expected = alone.results(lambda *inputs: case.attend(*inputs, package=wg.reference))
        for got, want in zip_equal(results, expected):
            assert relative_error(got[image, None], want) <= 2e-5


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "points"), [(1, 1), (3, 37), (2, 1500), (700, 5)])
def test_point_counts(backend, queries, points):
    assert_matches_reference(
        make_geometric_case(backend, queries=queries, points=points, channels=8)
    )


@pytest.mark.parametrize(
    ("dtype", "pairs"),
    [
        (torch.float32, {-0.9: 0, 0.9: 0, 1.5: 1, 2.999: 2, 7.5: 6, 3e38: 6, -3e38: 0}),
        (torch.float16, {math.nan: 0, math.inf: 6, -math.inf: 0}),
        (torch.int32, {-(2**31): 0, 2**31 - 1: 6, 6: 6, 7: 6}),
        (torch.int64, {2**32 + 1: 6, -(2**32) + 1: 0, 2**63 - 1: 6, -(2**63): 0}),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_locations_are_truncated_and_clamped_in_both_passes(backend, dtype, pairs, axis):
    sizes = {"batch": 1, "heads": 1, "points": 1, "channels": 1, "queries": len(pairs)}
    shape = (7, 1) if axis else (1, 7)
    case = make_geometric_case(backend, locations_dtype=dtype, shapes=[shape], **sizes)
    case.locations.view(-1, 2)[:, axis] = torch.tensor(list(pairs), dtype=dtype)
    before = case.locations.clone()
    case.value.copy_(torch.arange(7).view_as(case.value))
    case.weights.fill_(1)
    case.grad_output.fill_(1)
    output, grad_value, grad_weights = (result.flatten().tolist() for result in case.results())
    assert output == grad_weights == list(pairs.values())
    assert grad_value == [output.count(pixel) for pixel in range(7)]
    assert_same_bits([case.locations], [before])


def test_a_coordinate_keeps_more_bits_than_float32_has(device):
    sizes = {"batch": 1, "heads": 1, "points": 1, "channels": 1, "queries": 1}
    case = make_geometric_case(device, torch.bfloat16, shapes=[(1, 2**24 + 2)], **sizes)
    case.locations.fill_(2**24 + 1)
    case.weights.fill_(1)
    case.value.zero_()[0, -1] = 3
    assert case.forward().item() == 3


@pytest.mark.parametrize("channels", [3, 64])
def test_an_infinity_reaches_only_what_it_touches(backend, channels):
    sizes = {"batch": 1, "heads": 1, "points": 5, "queries": 16, "channels": channels}
    case = make_geometric_case(backend, shapes=[(4, 4)], **sizes)
    pixels = torch.arange(16)
    case.locations.copy_(torch.stack([pixels % 4, pixels // 4], -1).view(1, 16, 1, 1, 1, 2))
    case.weights.fill_(1)
    case.value[0, 6] = math.inf
    case.grad_output.fill_(1)[0, 0] = math.inf
    output, grad_value, _ = case.results()
    torch.testing.assert_close(output, 5 * case.value.flatten(2))
    assert torch.equal(grad_value.flatten(2), 5 * case.grad_output)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_all_queries_on_one_pixel_are_not_rounded_at_each_addition(backend, dtype):
    case = make_geometric_case(backend, dtype, queries=3000, batch=1, heads=1)
    case.locations.fill_(2)
    case.weights.abs_()
    case.grad_output.abs_()
    assert_matches_reference(case)


def test_gradcheck(backend):
    case = make_geometric_case(backend, torch.float64, shapes=[(3, 4)], queries=2, channels=3)
    inputs = case.value.requires_grad_(), case.locations, case.weights.requires_grad_()
    assert torch.autograd.gradcheck(case.attend, inputs, nondet_tol=1e-12)


def test_the_gradient_of_a_sum(backend):
    case = make_geometric_case(backend, locations_dtype=torch.float32)
    expected = case.but(grad_output=torch.ones_like(case.grad_output)).expected()
    value, locations, weights = (tensor.requires_grad_() for tensor in case.inputs)
    case.forward().sum().backward()
    assert locations.grad is None
    assert max(map(relative_error, (value.grad, weights.grad), expected[1:])) <= 2e-5


@pytest.mark.sanitize
@pytest.mark.parametrize("field", ["value", "weights"])
def test_one_gradient_alone(backend, field):
    case = make_geometric_case(backend, torch.bfloat16, queries=100)
    expected = dict(zip_equal(case.result_names, case.expected()))
    tensor = getattr(case, field).requires_grad_()
    case.forward().backward(case.grad_output)
    assert relative_error(tensor.grad, expected[f"grad_{field}"]) <= 6e-3


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "empty", [{"batch": 0}, {"queries": 0}, {"channels": 0}, {"points": 0}, {"shapes": []}], ids=str
)
def test_empty_axes(backend, empty):
    case = make_geometric_case(backend, **empty)
    for got, like in zip_equal(case.results(), [case.grad_output, case.value, case.weights]):
        torch.testing.assert_close(got, torch.zeros_like(like), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bits_repeat(device, dtype):
    case = make_geometric_case(device, dtype, batch=1, queries=2000, **MAPTR)
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    first = case.results()
    assert_matches_reference(case, first)
    for threads in (3, 13):
        torch.set_num_threads(threads)
        assert_same_bits(case.results(), first)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [512, 1024, 1536, 2048])
def test_deterministic_mode_with_each_size_of_chunk(device, queries):
    torch.use_deterministic_algorithms(True)
    assert_matches_reference(make_geometric_case(device, heads=2, queries=queries))


@pytest.mark.sanitize
def test_bad_geometry_on_the_gpu_gives_nan_and_stays_in_bounds(gpu_backend):
    case = make_geometric_case(gpu_backend, queries=100)
    case = case.but(shapes=torch.tensor([(9, 13), (5, 7), (2000, 3000)], device=gpu_backend))
    case.locations.mul_(100)
    assert all(result.isnan().all() for result in case.results())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.but(shapes=[(9, 14), (5, 7), (2, 3)]), "spatial_shapes describes 167 .* 158"),
        (lambda c: c.but(locations=c.locations[..., 0]), r"locations .* got \[2, 11, 3, 3, 4\]"),
        (
            lambda c: c.but(locations=c.locations.double()),
            "locations must be int32, .* got float64",
        ),
        (
            lambda c: c.but(locations=c.locations.short()),
            "locations must be .* got (Short|torch.int16)",
        ),
        (lambda c: c.but(weights=c.weights.long()), "weights must be float16, .* got int64"),
    ],
)
def test_bad_arguments(device, spoil, message):
    case = make_geometric_case(device)
    with pytest.raises(RuntimeError, match=f"^geometric_kernel_attn: {message}"):
        spoil(case).forward()
    assert_matches_reference(case)


def test_autocast_and_inference_mode_change_nothing(device):
    case = make_geometric_case(device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        output = case.forward()
    assert_same_bits([output], [case.forward()])


@pytest.mark.parametrize("locations_dtype", [torch.int64, torch.float32], ids=str)
def test_opcheck(device, locations_dtype):
    case = make_geometric_case(device, torch.bfloat16, locations_dtype=locations_dtype)
    geometry = (torch.tensor(LEVELS, device=device), None, None, [0, 117, 152])
    value, weights = (tensor.clone().requires_grad_() for tensor in (case.value, case.weights))
    for operator, arguments in [
        (ops.geometric_kernel_attn, (value, case.locations, weights, *geometry)),
        (
            ops._geometric_kernel_attn_gradients,
            (case.grad_output, *case.inputs, *geometry, 0, 1, 0),
        ),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_the_schema_that_stored_programs_name_only_gains_defaults():
    assert str(ops.geometric_kernel_attn.default._schema) == (
        "warpgather::geometric_kernel_attn(Tensor value, Tensor locations, Tensor weights, "
        "Tensor? spatial_shapes, Tensor? level_start_index, SymInt[]? shape_list, "
        "SymInt[]? start_list) -> Tensor"
    )

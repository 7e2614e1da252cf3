"""Every operator under PyTorch's transforms and tracers, against its reference."""

import copy
import math
import pickle
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.utils.checkpoint
from torch import fx
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from versions import is_at_least, later, needs, skip_before, zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error
from warpgather._ops.ms_deform_attn import around_reference_points
from warpgather.reference._sampling import locations_around

make_fx = later("torch.fx.experimental.proxy_tensor", "make_fx", "2.0")
SHAPES = [(3, 4), (2, 2)]
CAMERAS = [SHAPES, [(2, 3), (1, 2)]]


class Case(NamedTuple):
    ours: object
    reference: object
    inputs: list


def _around(package, value, offsets, weights, points, softmax):
    if package is wg:
        return around_reference_points(value, SHAPES, points, offsets, weights, softmax=softmax)
    locations = locations_around(SHAPES, points, offsets)
    return package.ms_deform_attn(value, SHAPES, locations, weights, softmax=softmax)


def _lsh_reference(query, key, value, mask, signs, normalize):
    """The reference's own derivative is a surrogate, which no transform takes."""
    padded = (torch.nn.functional.pad(one, (0, 28)) for one in (query, key))
    codes = wg.reference.lsh.fast_hash(*padded, num_hashes=4, code_bits=2, signs=signs)
    shares = (codes[0][:, :, None] == codes[1][:, None]).to(value.dtype).mean(3) * mask[:, None]
    sums = shares @ value
    return torch.nn.functional.normalize(sums, dim=-1) if normalize else sums


def make_case(name, device):
    like = {"device": device, "dtype": torch.float64}
    normal, uniform = partial(torch.randn, **like), partial(torch.rand, **like)
    value, weights = normal(2, 17, 2, 2), normal(2, 2, 2, 2, 2)
    locations = 1.4 * uniform(2, 2, 2, 2, 2, 2) - 0.2
    shapes, starts = (torch.tensor(one, device=device) for one in (SHAPES, [5, 0]))
    pixels = (locations * 4).long()
    merged = [value, locations.flatten(3, 4), weights.flatten(3)]
    anchors = [normal(2, 24, 4), 1.2 * uniform(2, 2, 2, 2, 2) - 0.1, normal(2, 2, 2, 2, 2, 2)]

    if name.startswith("lsh"):
        query, key, signs = normal(2, 3, 4), normal(2, 5, 4), normal(2, 3, 1, 32)
        mask, normalize = torch.arange(10, device=device).view(2, 5) != 3, name == "lsh"
        options = {"key_mask": mask, "signs": signs, "normalize": normalize}
        return Case(
            lambda value: wg.lsh_attention(query, key, value, num_hashes=4, code_bits=2, **options),
            lambda value: _lsh_reference(query, key, value, mask, signs, normalize),
            [normal(2, 5, 3)],
        )
    codes = [torch.randint(3, (2, tokens, 4), device=device).int() for tokens in (3, 5)]
    present = torch.arange(10, device=device).view(2, 5) != 3
    call, inputs = {
        "cumulation": (
            lambda p, v: p.lsh.cumulation(*codes, v, key_mask=present),
            [normal(2, 5, 3)],
        ),
        "weighted cumulation": (
            lambda p, *s: p.lsh.weighted_cumulation(*codes, *s, key_mask=present, capacity=2),
            [normal(2, 3, 2), normal(2, 5, 2), normal(2, 5, 3)],
        ),
        "attention": (
            lambda p, v, *s: p.ms_deform_attn(v, SHAPES, *s),
            [value, locations, weights],
        ),
        "attention variants": (
            lambda p, v, *s: p.ms_deform_attn(
                v, shapes, *s, level_start_index=starts, points_per_level=[3, 1], softmax=True
            ),
            merged,
        ),
        "discrete": (
            lambda p, v, w: p.ms_deform_attn(
                v, SHAPES, locations, w, mode="discrete", softmax=True
            ),
            [value, weights],
        ),
        "around points": (
            partial(_around, softmax=True),
            [value, 2 * locations, weights, uniform(2, 2, 2, 2)],
        ),
        "around boxes": (
            partial(_around, softmax=False),
            [value, 2 * locations, weights, uniform(2, 2, 1, 4)],
        ),
        "geometric": (
            lambda p, v, w: p.geometric_kernel_attn(v, SHAPES, pixels, w),
            [value, weights],
        ),
        "dcn": (
            lambda p, *x: p.dcn(*x, 2, stride=(1, 2), padding=(0, 1), offset_scale=1.5),
            [normal(2, 2, 3, 4), normal(2, 1, 2, 16), normal(2, 1, 2, 8)],
        ),
        "dcn variants": (
            lambda p, *x: p.dcn(*x, (1, 3), dilation=2, softmax=True, remove_center=True),
            [normal(2, 2, 5, 2), normal(2, 2, 1, 2, 2, 2), normal(2, 2, 1, 2, 2)],
        ),
        "aggregation": (lambda p, f, *s: p.deformable_aggregation(f, CAMERAS, *s), anchors),
        "pooling": (lambda p, x: p.max_pool2d(x, 3, 2, 1), [normal(2, 2, 5, 4)]),
        "pooling channels last": (
            lambda p, x: p.max_pool2d(x.permute(0, 3, 1, 2), (2, 3), 1, 0, (2, 1), True, True)[0],
            [normal(2, 4, 5, 2)],
        ),
    }[name]
    return Case(partial(call, wg), partial(call, wg.reference), inputs)


NAMES = [
    "attention",
    "attention variants",
    "discrete",
    "around points",
    "around boxes",
    "geometric",
    "dcn",
    "dcn variants",
    "aggregation",
    "pooling",
    "pooling channels last",
    "lsh",
    "lsh sums",
    "cumulation",
    "weighted cumulation",
]


@pytest.fixture(params=NAMES)
def case(request, device):
    if is_at_least("2.1"):
        torch.compiler.reset()
    return make_case(request.param, device)


def leaves(inputs):
    return [tensor.clone().requires_grad_() for tensor in inputs]


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def trained(function, inputs):
    inputs = leaves(inputs)
    output = function(*inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)


def every(inputs):
    return tuple(range(len(inputs)))


def tangent(function, inputs):
    return torch.func.jvp(function, tuple(inputs), tuple(tensor.cos() for tensor in inputs))[1]


def stacked(tensor, axis=0):
    return torch.stack([tensor, 0.9 * tensor, 0.7 * tensor], axis)


def mapped_over(slot, function, inputs):
    axes = tuple(1 if index == slot else None for index in every(inputs))
    inputs = [stacked(one, 1) if index == slot else one for index, one in enumerate(inputs)]
    return trained(torch.vmap(function, axes), inputs)


def penalty(function, inputs):
    inputs = leaves(inputs)
    gradients = torch.autograd.grad(loss_of(function)(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)


def forward_over_backward(function, inputs):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(one, one.detach().cos()) for one in leaves(inputs)]
        gradients = torch.autograd.grad(loss_of(function)(*duals), duals)
        return [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]


def mapped_backward(function, inputs):
    inputs = leaves(inputs)
    output = function(*inputs)
    return torch.vmap(partial(torch.autograd.grad, output, inputs))(stacked(output.detach()))


def under_checkpoint(function, inputs):
    return penalty(
        partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False), inputs
    )


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs):
    return torch.export.export(Module(function), tuple(inputs)).module()


def graph_of(function, inputs, **options):
    return make_fx(lambda parts: function(*parts), _allow_non_fake_inputs=True, **options)(inputs)


def train_graph(function, inputs, **options):
    graph = graph_of(function, inputs, **options)
    return trained(lambda *parts: graph(list(parts)), inputs)


def compiled_dual(function, inputs):
    def run(*parts):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(part, part.cos()) for part in parts]
            return forward_ad.unpack_dual(function(*duals)).tangent

    return torch.compile(run, backend="eager")(*inputs)


ROUTES = {
    "vmap": lambda f, x: trained(torch.vmap(f), [stacked(one) for one in x]),
    "vmap of each": lambda f, x: [mapped_over(slot, f, x) for slot in every(x)],
    "vmap twice": lambda f, x: trained(torch.vmap(torch.vmap(f)), [stacked(stacked(t)) for t in x]),
    "grad": lambda f, x: torch.func.grad(loss_of(f), every(x))(*x),
    "per-sample grad": lambda f, x: torch.vmap(torch.func.grad(loss_of(f), every(x)))(
        *map(stacked, x)
    ),
    "grad of vmap": lambda f, x: torch.func.grad(loss_of(torch.vmap(f)), every(x))(
        *map(stacked, x)
    ),
    "vmap of a recorded backward": mapped_backward,
    "jacrev": lambda f, x: [torch.func.jacrev(f, slot)(*x) for slot in every(x)],
    "jacfwd": lambda f, x: [torch.func.jacfwd(f, slot)(*x) for slot in every(x)],
    "jvp": tangent,
    "jvp of vmap": lambda f, x: tangent(torch.vmap(f), [stacked(one) for one in x]),
    "jvp twice": lambda f, x: tangent(lambda *y: tangent(loss_of(f), y), x),
    "backward of jvp": lambda f, x: trained(lambda *y: tangent(f, y), x),
    "hessian": lambda f, x: torch.func.hessian(loss_of(f), every(x))(*x),
    "grad twice": lambda f, x: torch.func.grad(loss_of(torch.func.grad(loss_of(f))), every(x))(*x),
    "third derivative": lambda f, x: penalty(torch.func.grad(loss_of(f), len(x) - 1), x),
    "gradient penalty": penalty,
    "checkpointed penalty": under_checkpoint,
    "forward over backward": forward_over_backward,
    "functionalize": lambda f, x: trained(torch.func.functionalize(f), x),
    "grad of functionalize": lambda f, x: torch.func.grad(
        loss_of(torch.func.functionalize(f)), every(x)
    )(*x),
    "make_fx": train_graph,
    "make_fx on fakes": partial(train_graph, tracing_mode="fake"),
    "make_fx before dispatch": partial(train_graph, pre_dispatch=True),
    "make_fx of grad": lambda f, x: train_graph(torch.func.grad(loss_of(f)), x),
    "compiled jvp": lambda f, x: torch.compile(tangent, backend="aot_eager", fullgraph=True)(f, x),
    "compiled dual tensors": compiled_dual,
    "compiled per-sample grad": lambda f, x: torch.compile(
        torch.vmap(torch.func.grad(loss_of(f))), backend="aot_eager", fullgraph=True
    )(*map(stacked, x)),
    "jvp of an exported program": lambda f, x: tangent(exported(f, x), x),
    "penalty of an exported program": lambda f, x: penalty(exported(f, x), x),
}
# The reference is only run, not traced.
PLAINLY = {
    "functionalize": trained,
    "grad of functionalize": ROUTES["grad"],
    "make_fx": trained,
    "make_fx on fakes": trained,
    "make_fx before dispatch": trained,
    "make_fx of grad": lambda f, x: trained(torch.func.grad(loss_of(f)), x),
    "compiled jvp": tangent,
    "compiled dual tensors": tangent,
    "compiled per-sample grad": lambda f, x: torch.vmap(torch.func.grad(loss_of(f)))(
        *map(stacked, x)
    ),
    "jvp of an exported program": tangent,
    "penalty of an exported program": penalty,
}


@pytest.mark.filterwarnings(
    f"{'error' if is_at_least('2.6') else 'ignore'}:.*performance drop",
    "error:.*autograd kernel was not registered",
)
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_gives_the_references_numbers(case, route):
    if "compiled" in route or "exported" in route or "forward" in route:
        skip_before("1.13" if "forward" in route else "2.4")
    if route == "compiled per-sample grad":
        skip_before("2.6")
    want = PLAINLY.get(route, ROUTES[route])(case.reference, case.inputs)
    torch.testing.assert_close(ROUTES[route](case.ours, case.inputs), want, rtol=1e-7, atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*performance drop")
def test_gradcheck_with_forward_mode_and_batches(case):
    if not is_at_least("2.4"):
        for check in (gradcheck, gradgradcheck):
            assert check(case.ours, leaves(case.inputs), fast_mode=True)
        return
    options = {"check_batched_grad": True, "nondet_tol": 1e-12, "fast_mode": True}
    assert gradcheck(
        case.ours,
        leaves(case.inputs),
        check_forward_ad=True,
        check_batched_forward_grad=True,
        **options,
    )
    assert gradgradcheck(case.ours, leaves(case.inputs), check_fwd_over_rev=True, **options)


def test_fx_traces_and_its_graph_can_be_stored(case):
    wrappers = [
        lambda a: case.ours(a),
        lambda a, b: case.ours(a, b),
        lambda a, b, c: case.ours(a, b, c),
    ]
    if len(case.inputs) > 3:
        layer = wg.nn.MSDeformAttn(4, 2, 2, 2).to(case.inputs[0])
        graph = fx.symbolic_trace(layer)
        pixels = case.inputs[0].flatten(2)
        inputs = (pixels[:, :2], case.inputs[3], pixels, SHAPES)
        for mask in (None, pixels[..., 0] > 0):
            assert torch.equal(
                copy.deepcopy(graph)(*inputs, None, mask), layer(*inputs, None, mask)
            )
        return
    graph = pickle.loads(pickle.dumps(fx.symbolic_trace(wrappers[len(case.inputs) - 1])))
    assert "warpgather._" not in graph.code
    torch.testing.assert_close(trained(graph, case.inputs), trained(case.reference, case.inputs))


def test_fx_traces_the_other_functions_and_layers():
    def function(maps, tokens):
        codes = wg.lsh.fast_hash(tokens, tokens, num_hashes=2, code_bits=2)
        plain = wg.lsh.cumulation(codes[0], codes[1], tokens)
        weighted = wg.lsh.weighted_cumulation(codes[0], codes[1], tokens, tokens, tokens)
        return wg.feature_maps_format([maps, maps])[0], plain, weighted

    inputs = torch.randn(1, 2, 3, 4, 5), torch.randn(2, 6, 4)
    results = []
    for one in (fx.symbolic_trace(function), function):
        torch.manual_seed(0)
        results.append(one(*inputs))
    torch.testing.assert_close(*results)
    pool = fx.symbolic_trace(torch.nn.Sequential(wg.nn.MaxPool2d(2)))
    assert torch.equal(pool(inputs[0][0]), torch.nn.functional.max_pool2d(inputs[0][0], 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["attention", "aggregation", "geometric", "dcn", "pooling"])
def test_higher_derivatives_of_a_narrow_table(device, name, dtype):
    case = make_case(name, device)
    inputs = [case.inputs[0].to(dtype), *(tensor.float() for tensor in case.inputs[1:])]

    def results(function, inputs):
        output = function(*inputs)
        ones = tuple(map(torch.ones_like, inputs))
        second = torch.func.jvp(
            lambda *x: torch.func.vjp(function, *x)[1](torch.ones_like(output)), tuple(inputs), ones
        )
        return [torch.func.jvp(function, tuple(inputs), ones)[1], *second[1]]

    got, want = results(case.ours, inputs), results(case.reference, [x.double() for x in inputs])
    assert [tensor.dtype for tensor in got] == [dtype, *(tensor.dtype for tensor in inputs)]
    for one, other in zip_equal(got, want):
        assert relative_error(one, other) <= 2 * TOLERANCES[dtype]


@pytest.mark.parametrize("route", [tangent, penalty])
def test_a_skipped_sample_stays_out_of_higher_derivatives(device, route):
    case = make_case("attention", device)
    value, locations, weights = case.inputs
    locations[0, 0, 0, 0, 0], weights[0, 0, 0, 0, 0], value[:, 16] = 5, math.nan, math.nan
    finite = [tensor.nan_to_num() for tensor in case.inputs]
    torch.testing.assert_close(route(case.ours, case.inputs), route(case.reference, finite))


def test_vmap_over_the_geometry(device):
    value, *samples = make_case("attention", device).inputs
    shapes = torch.tensor([SHAPES, [(2, 5), (3, 1)]], device=device)

    def attend(package, value):
        return torch.vmap(lambda one: package.ms_deform_attn(value, one, *samples))(shapes)

    def one_by_one(value):
        return torch.stack([wg.reference.ms_deform_attn(value, one, *samples) for one in shapes])

    torch.testing.assert_close(trained(partial(attend, wg), [value]), trained(one_by_one, [value]))


def test_vmap_of_lsh_attention_gives_the_surrogates_and_of_its_primitives(device):
    tokens, signs = (
        torch.randn(3, 2, 4, 9, 32, device=device),
        torch.randn(8, 3, 1, 32, device=device),
    )
    hashing = {"num_hashes": 4, "code_bits": 2}

    def attend(x):
        return wg.lsh_attention(x, x.flip(2), x.cos(), **hashing, signs=signs)

    def primitives(x):
        x = x.flatten(0, 1)
        codes = wg.lsh.fast_hash(x, x.flip(1), **hashing, signs=signs)
        return wg.lsh.cumulation(*codes, x) + wg.lsh.weighted_cumulation(*codes, x, x, x)

    for function in (torch.func.grad(loss_of(attend)), primitives):
        want = torch.stack([function(one) for one in tokens])
        torch.testing.assert_close(torch.vmap(function)(tokens), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("route", ["jvp", "gradient penalty", "hessian", "forward over backward"])
@pytest.mark.parametrize("slot", [0, 1])
def test_lsh_refuses_to_differentiate_its_surrogates(device, route, slot):
    tokens = list(torch.randn(3, 1, 4, 8, device=device))
    signs = torch.randn(1, 3, 1, 32, device=device)

    def attend(one):
        inputs = [one if index == slot else other for index, other in enumerate(tokens)]
        return wg.lsh_attention(*inputs, num_hashes=4, code_bits=2, signs=signs)

    with pytest.raises(RuntimeError, match=f"gradient of {['query', 'key'][slot]} is a surrogate"):
        ROUTES[route](attend, [tokens[slot]])


def test_a_tangent_of_lsh_refuses_a_gradient_for_the_query():
    query, key, value = torch.randn(3, 1, 4, 8)
    change = tangent(partial(wg.lsh_attention, query.requires_grad_(), key), [value])
    with pytest.raises(RuntimeError, match=r"gradient of (query|key) is a surrogate"):
        change.sum().backward()


@needs("2.7")
def test_compiled_autograd(case):
    inputs = leaves(case.inputs)
    loss = loss_of(torch.vmap(case.ours))(*map(stacked, inputs)) + loss_of(case.ours)(*inputs)
    want = torch.autograd.grad(loss, inputs, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([tensor.grad for tensor in inputs], list(want))

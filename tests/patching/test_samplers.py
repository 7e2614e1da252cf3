"""Which samplers and autograd functions are taken over, under `accelerate` and `compat.install`."""

import copy
import functools
import inspect
import io
import logging
import pickle
import warnings
from types import SimpleNamespace

import forks
import numpy
import pytest
import research_code
import torch
from installing import python
from kernel_calls import KernelCalls, graph_recorder
from tensors import gradients_or_zeros
from versions import is_at_least, needs, skip_before

import warpgather as wg
from warpgather._patching import ledger, probe, scan
from warpgather._patching.samplers import levels

LAYERS = {
    "global": lambda p: p.research_code.CallsGlobal(),
    "decorated": lambda p: p.research_code.Decorated(),
    "attribute": lambda p: p.research_code.HoldsFunction(),
    "merged levels": lambda p: p.research_code.MergesLevels(),
    "channels first": lambda p: p.research_code.HasChannelsFirst(),
    "counted points": lambda p: p.research_code.CountsPoints(),
    "split levels": lambda p: p.research_code.SplitsLevels(),
    "discrete": lambda p: p.research_code.SplitsLevels("discrete"),
    "reshape": lambda p: p.research_code.Reshapes(),
    "through its module": lambda p: p.forks.CallsThroughItsModule(),
    "in another method": lambda p: p.forks.CallsInAnotherMethod(),
    "a method": lambda p: p.forks.HasAMethodThatSamples(),
    **{
        one.__name__: lambda p, name=one.__name__: p.forks.Holds(getattr(p.forks, name))
        for one in forks.SAME
    },
}
FUNCTIONS = ["AroundTheSampler", "TrainsOnTheExtension", "WithoutStarts", "CastsItsInputs"]


class Here:
    """The modules as they are, until `install` is called."""

    forks, research_code = forks, research_code


def build(kind, code=Here):
    torch.manual_seed(0)
    return (LAYERS.get(kind) or kind)(code).double()


def holder(name):
    return lambda code: code.forks.Holds(getattr(code.forks, name))


def pixels(device="cpu"):
    return torch.arange(2 * 41 * 8.0, device=device).double().view(2, 41, 8).sin()


def results(layer, device="cpu"):
    """The output and gradients, and how often our kernel ran."""
    torch.manual_seed(0)
    with KernelCalls() as calls:
        output = layer(pixels(device))
    gradients = gradients_or_zeros(output.sin().sum(), [*layer.parameters()])
    return [output, *gradients], calls.ours


@pytest.fixture(params=["accelerate", "install", "late install"])
def swapped(request, project, install):
    """Builds a layer, and lets warpgather have it."""

    def build_swapped(kind):
        if request.param == "install":
            install()
        layer = build(kind, project())
        if request.param == "accelerate":
            wg.accelerate(layer)
        elif request.param == "late install":
            install()
        return layer

    return build_swapped


pytestmark = pytest.mark.filterwarnings("ignore:warpgather left")


@pytest.mark.parametrize("kind", LAYERS)
def test_the_same_outputs_and_gradients_also_in_copies(swapped, device, kind):
    want, calls = results(build(kind).to(device), device)
    assert calls == 0
    layer = swapped(kind).to(device)
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    torch.testing.assert_close(results(layer, device), (want, 1))
    torch.nn.init.zeros_(layer.value_proj.weight)
    for twin in twins:
        torch.testing.assert_close(results(twin, device), (want, 1))
    if not is_at_least("2.4"):
        return
    torch.compiler.reset()
    backend, targets = graph_recorder()
    compiled = torch.compile(torch.nn.Sequential(twins[0]), fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(pixels(device)), want[0])
    assert targets.count(torch.ops.warpgather.ms_deform_attn.default) == 1


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_a_fork_that_computes_anything_else_is_left_alone_and_reported(
    project, install, how, caplog
):
    names = [fork.__name__ for fork in forks.DIFFERENT]
    wanted = {name: results(build(holder(name)))[0] for name in names}
    with caplog.at_level(logging.INFO, "warpgather"):
        install() if how == "install" else None
        code = project()
        model = torch.nn.ModuleDict({name: build(holder(name), code) for name in names})
    if how == "accelerate":
        with pytest.warns(UserWarning, match="left swaps_x_and_y alone: .* no known form"):
            assert list(wg.accelerate(model).skipped) == names
    else:
        prefix = f"left alone {code.forks.__name__}."
        told = [line[len(prefix) :] for line in caplog.messages if line.startswith(prefix)]
        assert [line.partition(":")[0] for line in told] == [*names, *forks.DIFFERENT_FUNCTIONS]
    torch.testing.assert_close({name: results(layer)[0] for name, layer in model.items()}, wanted)


def test_arguments_are_known_by_their_names_in_any_order(project, install):
    inputs = build("global").inputs(pixels())
    want = research_code.ms_deform_attn_core_pytorch(*inputs)
    install()
    function, (value, shapes, locations, weights) = project().forks.has_another_order, inputs
    with KernelCalls() as calls:
        got = function(weights, locations, spatial_shapes=shapes, value=value)
    torch.testing.assert_close((got, calls.ours), (want, 1))
    handed_back = pytest.warns(UserWarning, match="other arguments")
    with handed_back, pytest.raises(TypeError, match="multiple"):
        function(weights, locations, value, value=value)


@pytest.mark.parametrize("shapes", [[(23, 40)], [(23, 40), (12, 20)], [(8, 8), (3, 5)]], ids=str)
def test_the_discrete_method_still_clamps_x_to_the_height(swapped, device, shapes):
    value = torch.randn(2, sum(height * width for height, width in shapes), 3, 4, device=device)
    counts = [3, 2][: len(shapes)]
    locations = 1.2 * torch.rand(2, 50, 3, sum(counts), 2, device=device) - 0.1
    inputs = (value, shapes, locations, torch.rand_like(locations[..., 0]), counts)
    want = research_code.with_counted_points(*inputs, method="discrete")
    sampler = swapped("counted points").ms_deformable_attn_core
    for given in (shapes, torch.tensor(shapes, device=device)):
        with KernelCalls() as calls:
            torch.testing.assert_close(sampler(value, given, *inputs[2:], method="discrete"), want)
        assert calls.ours == 1


@pytest.mark.filterwarnings("ignore:.*in these dtypes")
@pytest.mark.parametrize("how", ["autocast", "half"])
@pytest.mark.parametrize(
    "kind", ["global", "discrete", "computes_in_float32", "returns_the_values_dtype"]
)
def test_a_result_has_the_originals_dtype_and_no_less_precision(swapped, device, kind, how):
    dtype = torch.float32 if how == "autocast" else torch.float16

    def output(layer):
        with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
            inputs = layer.to(device, dtype).inputs(pixels(device).to(dtype))
            # Locations are wide under autocast, since reference points are.
            layer.inputs = lambda _: (*inputs[:2], inputs[2].to(dtype), inputs[3].to(dtype))
            with KernelCalls() as calls:
                return layer(None), calls.ours

    (want, _), (got, calls) = output(build(kind)), output(swapped(kind))
    assert (got.dtype, calls) == (want.dtype, int((kind, how) != ("discrete", "half")))
    if want.dtype == torch.float32:
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("kind", LAYERS)
def test_accelerate_changes_one_layer_and_can_be_undone(kind):
    layer, other = build(kind), build(kind)
    names = set(vars(layer))
    report = wg.accelerate(layer)
    assert (report.replaced, wg.accelerate(layer).already_replaced) == ([""], [""])
    assert (results(layer)[1], results(other)[1], type(layer)) == (1, 0, type(other))
    report.undo()
    assert (set(vars(layer)), results(layer)[1]) == (names, 0)
    assert b"warpgather" not in pickle.dumps(layer)


def test_an_accelerated_layer_sees_later_changes_in_its_module(monkeypatch):
    layer = build("global")
    report = wg.accelerate(layer)
    before = layer(pixels())
    monkeypatch.setattr(research_code, "GAIN", 3)
    torch.testing.assert_close(layer(pixels()), 3 * before)
    monkeypatch.setattr(research_code, "ms_deform_attn_core_pytorch", lambda *_: before)
    with pytest.warns(UserWarning, match="ms_deform_attn_core_pytorch has changed"):
        assert torch.equal(layer(pixels()), 3 * before)
    assert list(report.handed_back) == [""]


def test_a_flag_that_changes_later_is_obeyed(swapped):
    want = results(build(lambda code: code.forks.Holds(forks.swaps_x_and_y)))
    layer = swapped("reads_a_flag")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(layer.core.__globals__, "FLIPPED", True)
        with pytest.warns(UserWarning, match="its FLIPPED has changed"):
            torch.testing.assert_close(results(layer)[0], want[0])


@pytest.mark.parametrize("kind", ["global", "attribute"])
def test_a_pickled_layer_opens_after_its_library_has_changed_the_formula(project, kind):
    code = project()
    layer = build(kind, code)
    wg.accelerate(layer)
    stored = pickle.dumps(layer)
    for name in ("ms_deform_attn_core_pytorch", "deformable_attention_core_func"):
        setattr(code.research_code, name, forks.swaps_x_and_y)
    with pytest.warns(UserWarning, match=f"left a {type(layer).__name__} alone"):
        opened = pickle.loads(stored)
    torch.testing.assert_close(results(opened), results(build(kind, code)))


@pytest.mark.parametrize("kind", ["global", "attribute", "split levels"])
def test_install_leaves_no_trace_in_a_pickle(install, project, kind):
    install()
    assert b"warpgather" not in pickle.dumps(build(kind, project()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("how", ["accelerate", "install", "both"])
def test_only_accelerate_leaves_our_operator_in_an_exported_program(install, project, how, strict):
    install() if how != "accelerate" else None
    layer = build("global", project())
    wg.accelerate(layer) if how != "install" else None
    program = torch.export.export(torch.nn.Sequential(layer), (pixels(),), strict=strict)
    assert ("ops.warpgather" in str(program.graph)) == (how != "install")
    torch.testing.assert_close(program.module()(pixels()), layer(pixels()))


def test_fx_traces_through_a_sampler(swapped):
    layer = swapped("has_other_names").requires_grad_(False)
    value, *others = layer.inputs(pixels())
    graph = torch.fx.symbolic_trace(lambda value: layer.core(value, *others))
    torch.testing.assert_close(graph(value), layer(pixels()))


def test_a_replaced_function_shows_its_own_signature_and_source(swapped):
    function = swapped("attribute").ms_deformable_attn_core
    original = research_code.deformable_attention_core_func
    assert inspect.signature(function) == inspect.signature(original)
    assert inspect.getsource(function) == inspect.getsource(original)
    assert results(swapped("attribute"))[1] == 1


@pytest.mark.parametrize("option", [{"align_corners": True}, {"padding_mode": "border"}], ids=str)
def test_an_option_that_changes_the_formula_goes_to_the_original(swapped, option):
    inputs = build("global").inputs(pixels())
    want = forks.has_options(*inputs, **option)
    sampler = swapped("has_options").core
    with pytest.warns(UserWarning, match="has_options back: it computes something else"):
        assert torch.equal(sampler(*inputs, **option), want)


def test_a_layer_whose_every_call_would_go_back_is_not_reported_as_replaced():
    layer = forks.Holds(functools.partial(forks.has_options, align_corners=True))
    with pytest.warns(UserWarning, match="something else with the options {'align_corners': True}"):
        assert wg.accelerate(layer).replaced == []


@pytest.mark.filterwarnings("ignore:warpgather handed")
def test_shapes_that_do_not_fit_get_the_originals_error_or_broadcasting(swapped):
    value, shapes, locations, weights = build("global").inputs(pixels())
    shared = (value, shapes, locations, weights[..., :1])
    want = forks.has_other_names(*shared)
    sampler = swapped("has_other_names").core
    assert torch.equal(sampler(*shared), want)
    with pytest.raises(RuntimeError, match="split_sizes"):
        sampler(value, [(5, 7), (2, 2)], locations, weights)


@pytest.mark.parametrize("obstacle", ["device", "build", "ROCm"])
@needs("2.4")
def test_a_call_on_a_device_that_we_cannot_serve_goes_back(swapped, monkeypatch, request, obstacle):
    layer = swapped("global").float()
    if obstacle == "device":
        lazy = request.getfixturevalue("lazy_device")
        with pytest.warns(UserWarning, match="back: there is no kernel for lazy tensors"):
            probe.attempt(layer.to(lazy), pixels().float().to(lazy))  # It has no grid_sample.
        return
    if obstacle == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setattr("warpgather._backend.libraries.CUDA_PROBLEM", "no code for this GPU")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), KernelCalls() as calls:
        shapes = [(2, 41, 2, 4), (2, 3, 2, 2, 3, 2), (2, 3, 2, 2, 3)]
        value, *samples = (torch.empty(shape, device="cuda") for shape in shapes)
        layer.inputs = lambda _: (value, research_code.SHAPES, *samples)
        with pytest.warns(UserWarning, match="no kernel for ROCm tensors|no code for this GPU"):
            probe.attempt(layer, None)
    assert calls.ours == 0


def test_accelerate_reports_what_it_does_not_recognise():
    model = torch.nn.ModuleDict(
        {
            "name": forks.HasAnAttributeOfThatName(),
            "hooked": build("global"),
            "itself": forks.SamplesByItself(),
            "ours": wg.nn.MSDeformAttn(),
        }
    )
    model["hooked"].forward = functools.partial(type(model["hooked"]).forward, model["hooked"])
    before = [dict(vars(layer)) for layer in model.values()]
    with pytest.warns(UserWarning, match="left hooked alone: another library has set its forward"):
        report = wg.accelerate(model)
    assert list(report.skipped) == ["name", "hooked", "itself"]
    assert [vars(layer) for layer in model.values()] == before


def test_trying_a_function_draws_no_random_numbers_and_ignores_modes(install, project, tried):
    tried.clear()
    install()
    state = torch.get_rng_state()
    skip_before("2.4")
    with torch.device("meta"), torch.autocast(
        "cpu"
    ), torch.inference_mode(), KernelCalls() as calls:
        code = project()
        assert code.research_code
    assert torch.equal(torch.get_rng_state(), state)
    assert not calls.counts
    assert results(build("split levels", code))[1] == 1


def test_trying_a_function_does_not_start_the_autograd_engine(project, monkeypatch, tried):
    tried.clear()
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", None)
    assert wg.accelerate(build("global", project())).replaced == [""]


def test_the_probes_own_backward_pass_is_pytorchs():
    def function(column, row, unused):
        first, _ = (column * row).double().split(2, 1)
        return (forks._Halve.apply(2, first) + first * column).float()

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(3, 1), (4,), (2,)]]
    want = gradients_or_zeros((function(*leaves) * probe.numbers(3, 2)).sum(), leaves)
    torch.testing.assert_close(probe.output_and_gradients(function, leaves)[1:], want)


@pytest.mark.parametrize("function", [*FUNCTIONS, "MSDeformAttnFunction"])
@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_an_autograd_function_gains_all_that_the_operator_has(
    project, install, device, how, function
):
    want, _ = results(build("global").to(device), device)
    install() if how == "install" else None
    name = f"Applies{function}"
    layer = build(lambda p: getattr(p.forks, name, p.research_code.CallsExtension)(), project())
    if how == "accelerate":
        assert wg.accelerate(layer).replaced == [""]
    torch.testing.assert_close(results(layer.to(device), device), (want, 1))

    if not is_at_least("2.4"):
        return
    model, x = torch.nn.Sequential(layer), pixels(device)
    torch.compiler.reset()
    output = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    gradients = torch.autograd.grad(output.sin().sum(), [*layer.parameters()])
    torch.testing.assert_close([output, *gradients], want)
    torch.testing.assert_close(torch.vmap(model)(x[None])[0], want[0])
    traced = torch.jit._trace.trace(model, x)
    loaded = torch.jit._serialization.load(io.BytesIO(traced.save_to_buffer()))
    torch.testing.assert_close(loaded(x), want[0])


@needs("2.4")
def test_an_autograd_function_keeps_its_casts(project, install):
    install()
    layer = build(lambda p: p.forks.AppliesCastsItsInputs(), project()).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(pixels().float()).dtype == torch.float32


@needs("2.0")
def test_a_replaced_sampler_compiles_whole_for_any_sizes(project, install):
    install()
    sampler = project().research_code.ms_deform_attn_core_pytorch
    compiled = torch.compile(lambda *inputs: sampler(*inputs), fullgraph=True, backend="aot_eager")
    for height in (3, 4, 5):
        samples = torch.rand(2, 5, 2, 1, 3, 2), torch.rand(2, 5, 2, 1, 3)
        inputs = (torch.randn(2, 6 * height, 2, 4), [(height, 6)], *samples)
        torch.testing.assert_close(compiled(*inputs), sampler.__wrapped__(*inputs))


def test_an_autograd_function_with_another_backward_pass_keeps_it(project, install):
    install()
    code = project()
    layer = build(lambda p: p.forks.AppliesClipsAGradient(), code)
    with pytest.warns(UserWarning, match="its backward does more than cast, through clamp"):
        assert wg.accelerate(layer).replaced == []
    *arguments, _ = layer.arguments(pixels())
    output = code.forks.ClipsAGradient.apply(*arguments, 64)
    assert torch.autograd.grad(1e6 * output.sum(), arguments[3])[0].max() == 1000


def test_a_function_around_an_autograd_function_is_followed(project, install):
    install()
    layer = build(lambda p: p.forks.AppliesThroughAFunction(), project())
    assert wg.accelerate(layer).replaced == [""]
    program = torch.export.export(layer, (pixels(),))
    assert "warpgather.ms_deform_attn" in str(program.graph)


@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("patched", ["a setting", "grid_sample", "its module"])
def test_what_a_sampler_reads_may_be_patched_later(project, install, monkeypatch, how, patched):
    install() if how == "install" else None
    code = project()
    layer = build(holder("reads_an_inherited_setting"), code)
    wg.accelerate(layer) if how == "accelerate" else None
    before, sample = layer(pixels()), torch.nn.functional.grid_sample

    def doubled(*arguments, **options):
        return 2 * sample(*arguments, **options)

    if patched == "a setting":
        monkeypatch.setattr(code.forks.Config, "gain", 2)
    elif patched == "grid_sample":
        monkeypatch.setattr(torch.nn.functional, "grid_sample", doubled)
    else:
        monkeypatch.setattr(code.research_code, "F", SimpleNamespace(grid_sample=doubled))
    with pytest.warns(UserWarning, match="has changed since it was tried"):
        torch.testing.assert_close(layer(pixels()), 2 * before)


def test_an_autograd_function_may_be_patched_later(project, monkeypatch):
    code = project()
    layer = build(lambda p: p.forks.AppliesAroundTheSampler(), code)
    wg.accelerate(layer)
    before, apply = layer(pixels()), code.forks.AroundTheSampler.apply
    monkeypatch.setattr(code.forks.AroundTheSampler, "apply", lambda *inputs: 2 * apply(*inputs))
    with pytest.warns(UserWarning, match="its apply has changed"):
        torch.testing.assert_close(layer(pixels()), 2 * before)


def test_dtypes_in_which_a_sampler_differs_go_back_to_it(project):
    layer = build(holder("always_returns_float32"), project())
    report, inputs = wg.accelerate(layer), layer.inputs(pixels())
    for dtype, ours in ((torch.float32, 1), (torch.float64, 0)):
        with KernelCalls() as calls, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = layer.core(*(x.to(dtype) if torch.is_tensor(x) else x for x in inputs))
        assert (output.dtype, calls.ours) == (torch.float32, ours)
    assert report.handed_back[""][0].startswith("it computes something else in these dtypes")


@pytest.mark.filterwarnings("ignore:.*in these dtypes")
def test_discrete_samples_at_16_bit_locations_pick_the_same_pixels(swapped):
    value, locations = torch.randn(1, 6400, 2, 4).bfloat16(), torch.rand(1, 99, 2, 3, 2).bfloat16()
    inputs = (value, [(80, 80)], locations, locations[..., 0], [3])
    want = research_code.with_counted_points(*inputs, method="discrete")
    sampler = swapped("counted points").ms_deformable_attn_core
    assert torch.equal(sampler(*inputs, method="discrete"), want)


@pytest.mark.parametrize("effect", ["sys.exit(2)", "numpy.random.rand()", "LOG.append(1)"])
def test_a_function_with_an_effect_is_never_tried(install, effect):
    names = {"__name__": "augmentations"}
    source = f"""
import sys, numpy, torch
LOG = []
def warp(image, flow, alpha, sigma):
    {effect}
    return torch.nn.functional.grid_sample(image, flow)
"""
    exec(source, names)
    state = pickle.dumps(numpy.random.get_state())
    scan.scan(names)
    assert (names["LOG"], pickle.dumps(numpy.random.get_state())) == ([], state)


def test_a_sampler_in_the_script_itself_is_found_when_a_layer_is_built(tmp_path):
    program = f"""
import warpgather as wg
wg.compat.install()
{inspect.getsource(research_code)}
layer = CallsGlobal()
with torch.profiler.profile() as profiler:
    layer(torch.randn(2, 41, 8))
print(*{{event.key for event in profiler.key_averages()}})
"""
    operators = python("-c", program, cwd=tmp_path).stdout
    assert "MsDeformAttn" in operators
    assert "grid_sampler" not in operators


def test_the_logger_is_told_what_ran_and_what_went_back(project, install, caplog):
    install()
    layer = build("global", code := project())
    place = f"{code.__name__}.research_code.ms_deform_attn_core_pytorch"
    assert not any(kind == "ran" for kind, *_ in ledger._known)
    with caplog.at_level(logging.INFO, "warpgather"):
        caplog.clear()
        torch.compile(layer, backend="eager", fullgraph=True)(pixels())
        torch.export.export(layer, (pixels(),))
    assert caplog.messages == [
        f"ran {place} on its kernels",
        f"handed back {place}: torch.export was running",
    ]


@pytest.mark.skipif(torch.__version__.startswith("2.4."), reason="it may forget to leave a mode")
def test_levels_that_were_split_from_one_value_are_not_copied():
    value = torch.randn(2, 9, 3, 4)
    first, second, third = value.permute(0, 2, 3, 1).split([5, 1, 3], 3)
    for parts, is_view in [
        ((first, second, third), True),
        ((second, third), True),
        ((first, third), False),
        ((second, first), False),
        ((first, second.clone()), False),
    ]:
        joined = levels.joined(parts)
        assert torch.equal(joined, torch.cat(parts, 3).permute(0, 3, 1, 2))
        assert (joined.data_ptr() == parts[0].data_ptr()) == is_view

"""Layers that call a sampling function, under `accelerate` and under `compat.install`."""

import copy
import functools
import importlib
import inspect
import itertools
import pickle
from pathlib import Path

import pytest
import research_code
import torch
from installing import write_files
from kernel_calls import KernelCalls, graph_recorder

import warpgather as wg
from warpgather._samplers import levels

SOURCE = Path(research_code.__file__).read_text()
# The class, its arguments, and a module in which `install` looks for its function.
LAYERS = {
    "global": ("CallsGlobal", [], "models.ops.functions.ms_deform_attn_func"),
    "decorated": ("Decorated", [], "functions.ms_deform_attn_func"),
    "attribute": ("HoldsFunction", [], "engine.zoo.rtdetr.utils"),
    "partial": ("HoldsPartial", [], "engine.zoo.dfine.utils"),
    "discrete": ("HoldsPartial", ["discrete"], "engine.zoo.dfine.utils"),
}
PROJECTS = itertools.count()
OPERATOR = torch.ops.warpgather.ms_deform_attn.default


@pytest.fixture
def load(install, tmp_path):
    def load_as(name, source=SOURCE):
        name = f"project{next(PROJECTS)}.{name}"  # torch.compile remembers modules by their names.
        write_files(tmp_path, {name.replace(".", "/") + ".py": source})
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return load_as


def build(kind, module=research_code):
    torch.manual_seed(0)
    name, arguments, _ = LAYERS[kind]
    return getattr(module, name)(*arguments).double()


def pixels(device="cpu"):
    return torch.arange(2 * 41 * 8.0, device=device).double().view(2, 41, 8).sin()


def results(layer, device="cpu"):
    """The output and gradients, and how often our kernel ran."""
    with KernelCalls() as calls:
        output = layer(pixels(device))
    return [output, *torch.autograd.grad(output.sin().sum(), [*layer.parameters()])], calls.ours


@pytest.fixture(params=["accelerate", "install", "late install"])
def swapped(request, load, install):
    """Builds a layer that runs on our kernel."""

    def build_swapped(kind):
        if request.param == "install":
            install()
        layer = build(kind, load(LAYERS[kind][2]))
        if request.param == "accelerate":
            assert wg.accelerate(layer).replaced == [""]
        elif request.param == "late install":
            install()
        return layer

    return build_swapped


@pytest.mark.parametrize("kind", LAYERS)
def test_the_same_outputs_and_gradients_also_in_copies(swapped, device, kind):
    layer = swapped(kind).to(device)
    want, calls = results(build(kind).to(device), device)
    assert calls == 0
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    torch.testing.assert_close(results(layer, device), (want, 1))
    torch.nn.init.zeros_(layer.value_proj.weight)
    for twin in twins:
        torch.testing.assert_close(results(twin, device), (want, 1))
    assert wg.accelerate(layer).already_replaced == [""]


@pytest.mark.parametrize("kind", LAYERS)
def test_it_compiles_whole(swapped, kind):
    model, (backend, targets) = torch.nn.Sequential(swapped(kind)), graph_recorder()
    torch.compiler.reset()
    output = torch.compile(model, fullgraph=True, backend=backend)(pixels())
    assert targets.count(OPERATOR) == 1
    torch.testing.assert_close(output, build(kind)(pixels()))


@pytest.mark.parametrize("kind", LAYERS)
def test_accelerate_changes_one_layer_and_can_be_undone(kind):
    layer, other = build(kind), build(kind)
    attributes = dict(vars(layer))
    report = wg.accelerate(layer)
    assert (results(layer)[1], results(other)[1]) == (1, 0)
    replica = layer._replicate_for_data_parallel()
    assert getattr(replica.forward, "args", (replica,)) == (replica,)
    report.undo()
    assert vars(layer) == attributes


def test_an_accelerated_layer_sees_later_changes_in_its_module(monkeypatch):
    layer = build("global")
    wg.accelerate(layer)
    before = layer(pixels())
    monkeypatch.setattr(research_code, "GAIN", 3)
    torch.testing.assert_close(layer(pixels()), 3 * before)


def test_accelerated_layers_pickle_under_fixed_names():
    model = torch.nn.ModuleList(map(build, LAYERS))
    wg.accelerate(model)
    stored = pickle.dumps(model, protocol=2)
    for name in ("_adapters.sampler_global\nbind", "_adapters.sampler_global\nreplicate"):
        assert f"warpgather.{name}\n".encode() in stored
    for name in ("answer", "by_level", "split_levels"):
        assert f"warpgather._samplers.forms\n{name}\n".encode() in stored


def test_a_pickled_layer_opens_after_its_library_has_changed_the_formula(monkeypatch):
    layer = build("global")
    wg.accelerate(layer)
    stored = pickle.dumps(layer)
    changed = research_code.with_x_and_y_swapped
    monkeypatch.setattr(research_code, "ms_deform_attn_core_pytorch", changed)
    with pytest.warns(UserWarning, match="left a CallsGlobal alone"):
        opened = pickle.loads(stored)
    torch.testing.assert_close(results(opened), results(build("global")))


@pytest.mark.parametrize("kind", LAYERS)
def test_install_leaves_no_trace_in_a_pickle(install, load, kind):
    install()
    assert b"warpgather" not in pickle.dumps(build(kind, load(LAYERS[kind][2])))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "strict export", "trace"])
def test_install_leaves_no_trace_in_an_exported_program(install, load, how):
    install()
    layer = build("global", load(LAYERS["global"][2]))
    assert results(layer)[1] == 1
    if how != "trace":
        program = torch.export.export(layer, (pixels(),), strict=how != "export")
    elif hasattr(torch.jit, "trace"):
        program = torch.jit.trace(layer, pixels())
    else:
        pytest.skip("this PyTorch has no torch.jit.trace")
    assert "warpgather::" not in str(program.graph)
    assert "ops.warpgather" not in str(program.graph)


def test_a_redirected_function_shows_its_own_signature_and_source(install, load):
    install()
    function = load(LAYERS["partial"][2]).deformable_attention_core_func_v2
    original = research_code.deformable_attention_core_func_v2
    assert inspect.signature(function) == inspect.signature(original)
    assert inspect.getsource(function) == inspect.getsource(original)


def test_an_unknown_option_goes_to_the_original_with_a_warning(swapped):
    layer = swapped("attribute")
    inputs = layer.inputs(pixels())
    with pytest.warns(UserWarning, match="no kernel for a call of deformable_attention_core_func"):
        tripled = layer.ms_deformable_attn_core(*inputs, scale=3)
    torch.testing.assert_close(tripled, 3 * layer(pixels()))


@pytest.mark.filterwarnings("ignore:warpgather has no kernel")
def test_the_original_still_refuses_maps_that_do_not_fill_the_value(swapped):
    with pytest.raises(AssertionError):
        swapped("global")(torch.zeros(1, 42, 8).double())


def test_install_leaves_another_formula_under_a_known_name_alone(install, load):
    install()
    with pytest.warns(UserWarning, match=r"left \S+\.ms_deform_attn_core_pytorch alone"):
        module = load(
            LAYERS["decorated"][2], f"{SOURCE}\nms_deform_attn_core_pytorch = with_x_and_y_swapped"
        )
    assert results(build("global", module))[1] == 0


def test_accelerate_reports_what_it_does_not_recognise():
    model = torch.nn.ModuleDict(
        {
            "formula": research_code.CallsAnotherFormula(),
            "itself": research_code.SamplesByItself(),
            "attribute": build("attribute"),
            "name": research_code.HasAnAttributeOfThatName(),
            "hooked": build("global"),
            "ours": wg.nn.MSDeformAttn(),
        }
    )
    model["attribute"].ms_deformable_attn_core = research_code.with_x_and_y_swapped
    model["hooked"].forward = functools.partial(type(model["hooked"]).forward, model["hooked"])
    before = [dict(vars(layer)) for layer in model.values()]
    with pytest.warns(UserWarning, match="left formula alone: its with_x_and_y_swapped does not"):
        report = wg.accelerate(model)
    assert list(report.skipped) == ["formula", "itself", "attribute", "name", "hooked"]
    assert [vars(layer) for layer in model.values()] == before


def test_trying_a_function_draws_no_random_numbers_and_ignores_the_default_device(install, load):
    install()
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        module = load(LAYERS["partial"][2])
    assert torch.equal(torch.get_rng_state(), state)
    assert results(build("partial", module))[1] == 1


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_a_layer_that_calls_an_extension_which_is_not_there(install, how):
    torch.manual_seed(0)
    layer = research_code.CallsExtension().double()
    wg.accelerate(layer) if how == "accelerate" else install()
    want, _ = results(build("global"))
    torch.testing.assert_close(results(layer), (want, 1))
    torch.compiler.reset()
    output = torch.compile(layer, fullgraph=True, backend="aot_eager")(pixels())
    gradients = torch.autograd.grad(output.sin().sum(), [*layer.parameters()])
    torch.testing.assert_close([output, *gradients], want)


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

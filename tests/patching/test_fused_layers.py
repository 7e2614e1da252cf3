"""The layers that projects copy from Deformable DETR and mmcv are fused, with the same results."""

import copy
from types import SimpleNamespace

import ordinary_uses
import pytest
import torch
from kernel_calls import KernelCalls, graph_recorder
from tensors import gradients_or_zeros
from torch import nn
from versions import needs

import warpgather as wg
from warpgather._patching import obstacles
from warpgather._patching.layers.trials import Trials

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPES, PIXELS = [(5, 7), (2, 3)], 41


def extension(sign=1):
    """Stands for one that is built. It reads y before x if the sign is -1."""

    def forward(value, shapes, starts, locations, weights, _):
        locations = locations if sign == 1 else locations.flip(-1)
        return wg.reference.ms_deform_attn(
            value, shapes, locations, weights, level_start_index=starts
        )

    def backward(value, shapes, starts, locations, weights, gradient, step):
        leaves = [one.detach().requires_grad_() for one in (value, locations, weights)]
        with torch.enable_grad():
            output = forward(leaves[0], shapes, starts, *leaves[1:], step)
        return torch.autograd.grad(output, leaves, gradient)

    return SimpleNamespace(ms_deform_attn_forward=forward, ms_deform_attn_backward=backward)


@pytest.fixture
def layers(project):
    def load(edit=str, sign=1):
        loaded = project(edit)
        loaded.research_code.extension = extension(sign)
        return loaded.research_layers

    return load


class Model(nn.Module):
    """Makes a layer's arguments from `[2, 41, 8]`. A list among them is the shape of a tensor."""

    def __init__(self, layer, **arguments):
        super().__init__()
        self.layer, self.arguments = layer, arguments

    def forward(self, x):
        return self.layer(**{name: self.made(name, one, x) for name, one in self.arguments.items()})

    def made(self, name, item, x):
        if isinstance(item, torch.Tensor):
            return item.to(x.device)
        if not isinstance(item, list):
            return item
        numbers = (x.flatten().repeat(2)[: torch.Size(item).numel()] * len(name)).sin().view(item)
        return 0.5 + 0.45 * numbers if name == "reference_points" else numbers


MASK = torch.arange(2 * PIXELS).view(2, PIXELS) % 5 == 0
GEOMETRY = {"spatial_shapes": torch.tensor(SHAPES), "level_start_index": torch.tensor([0, 35])}


def deformable_detr(code, **changes):
    arguments = {"query": [2, 6, 8], "reference_points": [2, 6, 2, 2], "input_padding_mask": MASK}
    arguments.update({f"input_{name}": one for name, one in GEOMETRY.items()})
    return Model(code.DeformableDetr(), **{**arguments, "input_flatten": [2, PIXELS, 8], **changes})


def mmcv(layer, **changes):
    arguments = {"query": [2, PIXELS, 8], "reference_points": [2, PIXELS, 2, 2], **GEOMETRY}
    return Model(layer, **{**arguments, **changes})


def bevformer(layer, **changes):
    arguments = {"query": [2, PIXELS, 8], "spatial_shapes": torch.tensor(SHAPES)}
    return Model(layer, **{**arguments, **changes})


MODELS = {
    "points": deformable_detr,
    "boxes": lambda code: deformable_detr(code, reference_points=[2, 6, 2, 4]),
    "one box": lambda code: deformable_detr(code, reference_points=[2, 6, 1, 4]),
    "shared points": lambda code: deformable_detr(code, reference_points=[1, 6, 1, 2]),
    "other starts": lambda code: deformable_detr(
        code, input_level_start_index=torch.tensor([6, 0]), input_padding_mask=None
    ),
    "own pixels": lambda code: mmcv(code.Mmcv(), query_pos=[2, PIXELS, 8], unused=3),
    "batch second": lambda code: mmcv(
        code.Mmcv(batch_first=False),
        query=[6, 2, 8],
        value=[PIXELS, 2, 8],
        reference_points=[2, 6, 2, 2],
        key_padding_mask=MASK,
    ),
    "decorated": lambda code: mmcv(code.Decorated(), residual=[2, PIXELS, 8]),
    "first frame": lambda code: bevformer(code.Temporal(), reference_points=[4, PIXELS, 2, 2]),
    "later frame": lambda code: bevformer(
        code.Temporal(),
        value=[4, PIXELS, 8],
        query_pos=[2, PIXELS, 8],
        reference_points=[4, PIXELS, 1, 2],
    ),
    "heights": lambda code: bevformer(code.Spatial(), reference_points=[2, PIXELS, 2, 2]),
}


def built(name, code, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return MODELS[name](code).to(device, dtype)


def input_on(device, dtype=torch.float64):
    return torch.randn(2, PIXELS, 8, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def outcome(model):
    """With the dropout of training, which must draw the same numbers."""
    first = next(model.parameters())
    x = input_on(first.device, first.dtype).requires_grad_()
    torch.manual_seed(2)
    output = model(x)
    return output, gradients_or_zeros(output.sin().sum(), [x, *model.parameters()])


def softmaxes(model):
    """That PyTorch computes in a call. A fused layer has none."""
    with pytest.MonkeyPatch.context() as patch:
        calls, softmax = [], torch.Tensor.softmax
        patch.setattr(torch.Tensor, "softmax", lambda *given: calls.append(1) or softmax(*given))
        outcome(model)
    return len(calls)


@pytest.mark.parametrize("name", MODELS)
def test_a_fused_layer_gives_the_same(layers, install, device, name):
    code = layers()
    model, unpatched = built(name, code, device), built(name, code, device)
    want = outcome(model)
    assert softmaxes(model) == 1
    report = wg.accelerate(model)
    torch.testing.assert_close(outcome(model), want)
    assert (report.replaced, report.fused, report.handed_back) == (["layer"], ["layer"], {})
    assert softmaxes(model) == 0
    report.undo()
    assert softmaxes(model) == 1

    install()
    torch.testing.assert_close(outcome(unpatched), want)
    assert softmaxes(unpatched) == 0
    assert wg.accelerate(model).fused == ["layer"]
    torch.testing.assert_close(outcome(model), want)
    assert softmaxes(model) == 0


@pytest.mark.parametrize("name", ["boxes", "decorated", "later frame"])
def test_every_ordinary_use_gives_the_same(layers, install, name):
    code, x = layers(), input_on("cpu")

    def build():
        return built(name, code).eval()

    def accelerated():
        model = build()
        wg.accelerate(model)
        return model

    beyond_an_extension = {"ensemble", "count_flops", "gradient_penalty"}
    uses = ordinary_uses.USES.keys() - (beyond_an_extension if name == "boxes" else set())
    wanted = {use: ordinary_uses.without(use, build, x) for use in sorted(uses)}
    wanted = {use: want for use, want in wanted.items() if want is not None}
    assert wanted.keys() >= {"train", "hook", "patch_instances", "patch_classes"}
    for use, want in wanted.items():
        ordinary_uses.check(use, accelerated(), x, want)
    install()
    for use, want in wanted.items():
        ordinary_uses.check(use, build(), x, want)


SHARES = "shares = self.attention_weights(query).view(*axes[:3], -1).softmax(3).view(axes)\n"
STEPS = "steps = self.sampling_offsets(query).view(*axes, 2)\n"
# Each is a change to the text of `DeformableDetr.forward`.
FORKS = {
    "a softmax for each level": (
        SHARES,
        "shares = self.attention_weights(query).view(axes).softmax(4)\n",
    ),
    "a temperature": (SHARES, SHARES.replace("(query)", "(query * 1.01)")),
    "no mask": ("input_padding_mask is not None", "False"),
    "a mask before the projection": (
        "self.value_proj(input_flatten)\n        if input_padding_mask is not None:",
        "self.value_proj(input_flatten * ~input_padding_mask.unsqueeze(2))\n        if False:",
    ),
    "detached points": ("centres = reference_points[", "centres = reference_points.detach()["),
    "a clamp that no trial reaches": (STEPS, f"{STEPS[:-1]}.clamp(-2.5, 2.5) * 1\n"),
    "a branch for training": (STEPS, f"{STEPS[:-1]} * (2 if self.training else 1)\n"),
    "a branch for one size": (STEPS, f"{STEPS[:-1]} * (2 if axes[1] == 6 else 1)\n"),
    "a branch for some sizes": (STEPS, f"{STEPS[:-1]} * (2 if axes[1] in (6, 3) else 1)\n"),
    "a slice that no trial passes": (STEPS, f"{STEPS[:-1]} + maps[:, 40:].sum()\n"),
    "a branch for large sizes": (STEPS, f"{STEPS[:-1]} * (2 if maps.shape[1] > 40 else 1)\n"),
    "a branch for a GPU": (STEPS, f"{STEPS[:-1]} * (2 if query.is_cuda else 3)\n"),
    "a branch for 16 bits": (STEPS, f"{STEPS[:-1]} * (2 if query.dtype == torch.float16 else 1)\n"),
    "stored weights": (SHARES, f"self.weights = {SHARES}"),
    "another order": ("steps / shapes.flip(1)[:, None]", "steps / shapes[:, None]"),
    "a residual": ("return self.output_proj(result)", "return self.output_proj(result) + query"),
}


@pytest.mark.parametrize("name", FORKS)
def test_a_fork_runs_unfused_on_our_kernel(layers, install, name):
    code = layers(lambda text: text.replace(*FORKS[name], 1))
    model, unpatched = built("points", code), built("points", code)
    want = outcome(model)
    wg.accelerate(model)
    install()
    for one in (model, unpatched):
        torch.testing.assert_close(outcome(one), want)
        with KernelCalls() as calls:
            assert softmaxes(one) == 1
        assert calls.ours == 1


@pytest.mark.parametrize("keeps_the_part", [False, True])
def test_a_fork_without_a_projection_of_the_value_is_fused(layers, device, keeps_the_part):
    code = layers(lambda text: text.replace("self.value_proj(input_flatten)", "input_flatten", 1))
    pixels = input_on(device)
    model = deformable_detr(code, input_flatten=pixels).to(pixels)
    if not keeps_the_part:
        del model.layer.value_proj
    want = outcome(model)
    assert wg.accelerate(model).fused == ["layer"]
    torch.testing.assert_close(outcome(model), want)
    assert softmaxes(model) == 0
    assert torch.equal(pixels, input_on(device))  # The mask left no zeros in the caller's tensor.


ASKING = "asking = query if query_pos is None else query + query_pos\n"
# Changes to `Mmcv.forward` that show only with some arguments, settings or dtypes.
QUIET_FORKS = {
    "positions in the residual": (
        ASKING,
        f"{ASKING}        rest = asking if identity is None else rest\n",
    ),
    "positions in the value": (
        ASKING,
        f"{ASKING}        maps = asking if value is None else maps\n",
    ),
    "the same tensor twice": (
        ASKING,
        f"{ASKING}        maps = asking if value is query else maps\n",
    ),
    "a ratio": (") + rest", ") + self.ratio * rest"),
    "a cast of the positions": (
        ASKING,
        ASKING.replace("+ query_pos", "+ query_pos.type_as(query)"),
    ),
    "a cast of the pixels": (
        "maps = self.value_proj(maps)",
        "maps = self.value_proj(maps.float())",
    ),
    "a cast before the last projection": (
        "= self.output_proj(result)",
        "= self.output_proj(result.float())",
    ),
    "a cast of the result": (") + rest", ").to(query.dtype) + rest"),
    "other strides": ("result.transpose(0, 1))", "result.transpose(0, 1).contiguous())"),
}


@pytest.mark.parametrize("name", QUIET_FORKS)
def test_a_fork_that_differs_only_in_some_calls_is_not_fused(layers, name):
    report = wg.accelerate(layers(lambda text: text.replace(*QUIET_FORKS[name], 1)).Mmcv())
    assert (report.replaced, report.fused) == ([""], [])


def test_a_fork_is_not_tried_again_for_each_copy(layers, monkeypatch):
    layer = layers(lambda text: text.replace(*QUIET_FORKS["a ratio"], 1)).Mmcv()
    tried, run = [], Trials.run
    monkeypatch.setattr(Trials, "run", lambda self, kind: tried.append(kind) or run(self, kind))
    wg.accelerate(layer)
    first = list(tried)
    copy.deepcopy(layer)
    assert tried == first != []


def test_a_fork_that_only_samples_in_more_bits_is_fused(layers):
    old = "result = ms_deform_attn_core_pytorch(maps, spatial_shapes, places, shares)"
    new = old.replace("(maps", "(maps.float()") + ".type_as(maps)"
    assert wg.accelerate(layers(lambda text: text.replace(old, new, 1)).Mmcv()).fused == [""]


class Heads(nn.Module):
    """Has a state, which shows whether it ran twice."""

    calls = 0

    def forward(self, pixels):
        self.calls += 1
        return self.calls * pixels.view(2, PIXELS, 2, 4)


@pytest.mark.parametrize("change", ["no part", "other axes", "mask", "starts"])
def test_a_call_beyond_the_formula_runs_unfused(layers, change):
    def edit(text):
        text = text.replace("mask.unsqueeze(2)", "mask.flatten(1).unsqueeze(2)", 1)
        optional = "return self.output_proj(result) if self.output_proj else result"
        return text.replace("return self.output_proj(result)", optional)

    changes = {
        "other axes": {"input_padding_mask": None},
        "mask": {"input_padding_mask": MASK[:, None]},
        "starts": {"input_level_start_index": torch.tensor([0, 35], dtype=torch.int32)},
    }
    model = deformable_detr(layers(edit), **changes.get(change, {}))
    if change == "no part":
        model.layer.output_proj = None
    elif change == "other axes":
        model.layer.value_proj = Heads()
    want, report = outcome(copy.deepcopy(model)), wg.accelerate(model)
    torch.testing.assert_close(outcome(model), want)
    assert (report.fused, report.handed_back) == (["layer"], {"layer": [obstacles.UNFUSED]})


def test_a_function_of_pytorch_that_is_patched_later_is_called(layers, monkeypatch):
    shares = "shares = torch.softmax(self.attention_weights(query).view(*axes[:3], -1), 3)"
    code = layers(lambda text: text.replace(SHARES, f"{shares}.view(axes)\n"))
    model, unpatched = built("points", code), built("points", code)
    assert wg.accelerate(model).fused == ["layer"]
    monkeypatch.setattr(torch, "softmax", lambda logits, _: logits.sigmoid())
    torch.testing.assert_close(outcome(model), outcome(unpatched))


def test_install_after_accelerate_hands_nothing_back(layers, install):
    model = built("points", layers())
    want, report = outcome(model), wg.accelerate(model)
    install()
    torch.testing.assert_close(outcome(model), want)
    assert (softmaxes(model), report.handed_back) == (0, {})


def test_a_layer_is_fused_only_for_the_reference_points_with_which_it_has_our_formula(layers):
    code = layers(lambda text: text.replace("/ (2 * self.n_points)", "/ self.n_points"))
    for name, count in (("points", 0), ("boxes", 1)):
        model = built(name, code)
        want, report = outcome(model), wg.accelerate(model)
        torch.testing.assert_close(outcome(model), want)
        assert softmaxes(model) == count
        assert report.handed_back == ({"layer": [obstacles.UNFUSED]} if count else {})


def test_an_extension_that_computes_something_else_keeps_its_calls(layers):
    model = built("points", layers(sign=-1))
    want, report = outcome(model), wg.accelerate(model)
    torch.testing.assert_close(outcome(model), want)
    assert "the extension that is built computes something else" in report.handed_back["layer"]


def test_a_sampler_that_is_patched_later_is_called(layers):
    code = layers()
    model = built("heights", code)
    want, sampler = outcome(model)[0], code.ms_deform_attn_core_pytorch
    wg.accelerate(model)
    code.ms_deform_attn_core_pytorch = lambda *arguments: 2 * sampler(*arguments)
    torch.testing.assert_close(outcome(model)[0], 2 * want)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"input_flatten": [2, PIXELS + 1, 8], "input_padding_mask": None}, AssertionError),
        ({"reference_points": [2, 6, 2, 3]}, RuntimeError),
        ({"reference_points": [2, 6, 3, 2]}, RuntimeError),
        ({"reference_points": [2, 5, 2, 2]}, RuntimeError),
        ({"input_flatten": None}, AttributeError),
        ({"unknown": 1}, TypeError),
    ],
)
def test_bad_input_gets_the_layers_own_error(layers, changes, error):
    model = deformable_detr(layers(), **changes)
    with pytest.raises(error) as before:
        outcome(model)
    assert wg.accelerate(model).fused == ["layer"]
    with pytest.raises(error) as after:
        outcome(model)
    assert str(after.value) == str(before.value)


def test_wrapped_projections_are_called_in_the_layers_order(layers):
    model = built("batch second", layers())
    for name in ("value_proj", "sampling_offsets", "attention_weights"):
        setattr(model.layer, name, nn.Sequential(nn.Dropout(0.3), getattr(model.layer, name)))
    want = outcome(model)
    wg.accelerate(model)
    torch.testing.assert_close(outcome(model), want)
    assert softmaxes(model) == 0


@needs("2.4")
@pytest.mark.parametrize("name", ["boxes", "own pixels", "later frame", "heights"])
def test_autocast_keeps_the_dtype_and_loses_no_precision(layers, device, name):
    model, x = built(name, layers(), device, torch.float32).eval(), input_on(device, torch.float32)
    exact, accelerated = model(x), copy.deepcopy(model)
    wg.accelerate(accelerated)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        want, got = model(x), accelerated(x)
    assert got.dtype == want.dtype
    assert (got - exact).norm() < 1.3 * (want - exact).norm()


@needs("2.4")
@pytest.mark.parametrize("name", ["boxes", "batch second", "later frame", "heights"])
def test_a_fused_layer_compiles_to_one_graph(layers, device, name):
    model, (backend, targets) = built(name, layers(), device).eval(), graph_recorder()
    wg.accelerate(model)
    want = outcome(model)
    torch.compiler.reset()
    torch.testing.assert_close(outcome(torch.compile(model, backend=backend, fullgraph=True)), want)
    assert targets.count(torch.ops.warpgather.ms_deform_attn.default) == 1
    assert "softmax" not in targets

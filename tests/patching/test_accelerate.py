import copy
import functools
import pickle
import re
import sys
import warnings

import pytest
import torch
from kernel_calls import KernelCalls, graph_recorder
from small_models import attention_gradients, scores, small_model
from transformers.models.deformable_detr.modeling_deformable_detr import (
    MultiScaleDeformableAttention,
)

import warpgather as wg
from warpgather._accuracy import relative_error
from warpgather._ops import projections


def kernel_calls(model, inputs):
    with torch.no_grad(), KernelCalls() as samplers:
        model(**inputs)
    assert bool(samplers.ours) != bool(samplers.theirs)
    return samplers.ours


def fused_calls(model, inputs):
    with torch.no_grad(), KernelCalls() as samplers:
        model(**inputs)
    return samplers.fused


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_16_bit_models(device, how):
    model, inputs = small_model("DeformableDetr", device)
    expected = scores(model(**inputs)).detach().double()
    wg.accelerate(model)
    if how == "half":
        model.half()
        inputs["pixel_values"] = inputs["pixel_values"].half()
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
        found, *gradients = attention_gradients(model, scores(model(**inputs)))
    assert relative_error(found, expected) < 0.03
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_two_trainings_in_deterministic_mode_end_in_the_same_weights(gpu):
    torch.use_deterministic_algorithms(True)

    def train():
        model, inputs = small_model("DeformableDetr", gpu)
        wg.accelerate(model.train())
        boxes = 0.2 + 0.4 * torch.rand(2, 3, 4, device=gpu)
        classes = torch.tensor([0, 1, 0], device=gpu)
        labels = [{"class_labels": classes, "boxes": image} for image in boxes]
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        losses = []
        for _ in range(50):
            loss = model(**inputs, labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < 0.7 * losses[0]
        return model.state_dict()

    torch.testing.assert_close(train(), train(), rtol=0, atol=0)


def test_only_that_model_changes_and_not_its_state():
    (model, inputs), (other, _) = small_model("DeformableDetr"), small_model("DeformableDetr")
    report = wg.accelerate(model)
    assert report.replaced == [
        "model.encoder.layers.0.self_attn.attn",
        "model.decoder.layers.0.encoder_attn.attn",
        "model.decoder.layers.1.encoder_attn.attn",
    ]
    assert "replaced 3" in str(report)
    assert (kernel_calls(model, inputs), kernel_calls(other, inputs)) == (3, 0)
    assert list(model.state_dict()) == list(other.state_dict())
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_second_call_changes_nothing_and_undo_restores():
    model, inputs = small_model("DeformableDetr")
    first = wg.accelerate(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        second = wg.accelerate(model)
    assert (second.replaced, second.already_replaced) == ([], first.replaced)
    second.undo()
    assert kernel_calls(model, inputs) == 3
    first.undo()
    first.undo()
    assert kernel_calls(model, inputs) == 0
    assert not any("forward" in vars(layer) for layer in model.modules())


def scaling(forward):
    @functools.wraps(forward)
    def scaled(*arguments, **keywords):
        result = forward(*arguments, **keywords)
        return (1.5 * result[0], *result[1:]) if isinstance(result, tuple) else 1.5 * result

    return scaled


@pytest.mark.filterwarnings("ignore:warpgather")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("where", ["instance", "class"])
@pytest.mark.parametrize("part", ["self_attn", "self_attn.attn"])
def test_a_patch_of_either_layer_is_kept(monkeypatch, when, where, part):
    model, inputs = small_model("DeformableDetr", dtype=torch.float64)
    plain, unpatched = copy.deepcopy(model), scores(model(**inputs))
    if when == "after":
        wg.accelerate(model)
    layers = [one.model.encoder.layers[0].get_submodule(part) for one in (model, plain)]
    for target in layers if where == "instance" else [type(layers[0])]:
        monkeypatch.setattr(target, "forward", scaling(target.forward))
    if when == "before":
        wg.accelerate(model)
    want = scores(plain(**inputs))
    assert relative_error(want.detach(), unpatched.detach()) > 1e-3
    torch.testing.assert_close(scores(model(**inputs)), want)


def test_a_patch_that_only_watches_is_kept_too(monkeypatch):
    seen, forward = [], MultiScaleDeformableAttention.forward

    @functools.wraps(forward)
    def watching(*arguments):
        seen.append(len(arguments))
        return forward(*arguments)

    monkeypatch.setattr(MultiScaleDeformableAttention, "forward", watching)
    model, inputs = small_model("DeformableDetr")
    with pytest.warns(UserWarning, match="it uses seen, a list that could change"):
        assert wg.accelerate(model).fused == []
    model(**inputs)
    assert seen == [8] * 3


def test_a_pickled_model_stays_accelerated_under_a_fixed_name():
    model, inputs = small_model("DeformableDetr")
    wg.accelerate(model)
    stored = pickle.dumps(model, protocol=2)
    assert set(re.findall(rb"warpgather[\w.]*\n\w+", stored)) == {
        b"warpgather._patching.instance\nrestore"
    }
    assert fused_calls(pickle.loads(stored), inputs) == 3


@pytest.mark.parametrize("family", ["DeformableDetr", "GroundingDino"])
def test_the_returned_attention_weights_have_the_outputs_gradient(device, family):
    def gradients(model):
        outputs = model(**inputs, output_attentions=True)
        weights = (
            outputs.encoder_attentions[-1]
            if family == "GroundingDino"
            else outputs.cross_attentions
        )
        return torch.autograd.grad(scores(outputs).sin().sum(), weights)

    model, inputs = small_model(family, device, torch.float64)
    want = gradients(model)
    wg.accelerate(model)
    with KernelCalls() as calls:
        torch.testing.assert_close(gradients(model), want)
    assert calls.fused == 3


@pytest.mark.parametrize("family", ["DeformableDetr", "GroundingDino"])
def test_padding_masks_and_returned_attention_weights(family):
    model, inputs = small_model(family, dtype=torch.float64)
    inputs["pixel_mask"] = torch.ones(2, 96, 96, dtype=torch.long)
    inputs["pixel_mask"][1, :, 60:] = 0
    accelerated = copy.deepcopy(model)
    wg.accelerate(accelerated)
    got, want = (one(**inputs, output_attentions=True) for one in (accelerated, model))
    torch.testing.assert_close(scores(got), scores(want))
    assert len(got.encoder_attentions) > 0
    torch.testing.assert_close(got.encoder_attentions, want.encoder_attentions)


def test_a_hook_on_the_inner_layer_still_sees_the_locations():
    model, inputs = small_model("DeformableDetr")
    report, seen = wg.accelerate(model), []
    layer = model.get_submodule(report.replaced[0])
    with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[4].dim())):
        assert fused_calls(model, inputs) == 2
    assert seen == [6]
    assert list(report.handed_back) == report.fused[:1]
    assert "self_attn handed calls back: its inner layer has a hook" in str(report)
    assert fused_calls(model, inputs) == 3


@pytest.mark.filterwarnings("ignore:warpgather handed")
def test_a_fused_layer_keeps_the_check_of_its_pixels():
    model, _ = small_model("DeformableDetr")
    layer = model.get_submodule(wg.accelerate(model).fused[0])
    pixels = torch.zeros(1, 5, 64)
    with pytest.raises(ValueError, match="align the spatial shapes"):
        layer(pixels, None, pixels, None, None, pixels, spatial_shapes_list=[(1, 1)] * 4)


def attention_call(family):
    """The model's last attention layer, and the keywords that it gets."""
    model, inputs = small_model(family, dtype=torch.float64)
    *_, layer = (one for one in model.modules() if hasattr(one, "sampling_offsets"))
    calls = []
    with layer.register_forward_pre_hook(lambda *call: calls.append(call[1:]), with_kwargs=True):
        model(**inputs)
    [(arguments, keywords)] = calls
    return layer, {**dict(zip(["hidden_states"], arguments)), **keywords}


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_mask2formers_mask_marks_padding(install, how):
    layer, keywords = attention_call("Mask2Former")
    keywords["attention_mask"] = torch.rand(keywords["encoder_hidden_states"].shape[:2]) > 0.7
    want = layer(**keywords)
    wg.accelerate(layer) if how == "accelerate" else install()
    with KernelCalls() as calls:
        torch.testing.assert_close(layer(**keywords), want)
    assert calls.fused == 1


@pytest.mark.filterwarnings("ignore:warpgather handed")
@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_a_later_patch_of_mask2formers_sampler_is_kept(install, monkeypatch, how):
    layer, keywords = attention_call("Mask2Former")
    plain = layer(**keywords)[0]
    wg.accelerate(layer) if how == "accelerate" else install()
    module = sys.modules[type(layer).__module__]
    name = "multi_scale_deformable_attention"
    monkeypatch.setattr(module, name, scaling(getattr(module, name)))
    bias = layer.output_proj.bias
    torch.testing.assert_close(layer(**keywords)[0] - bias, 1.5 * (plain - bias))


@pytest.mark.parametrize("how", ["accelerate", "install"])
def test_a_fused_layer_adds_positions_in_its_own_way(install, how):
    layer, keywords = attention_call("Mask2Former")
    want = layer(**{**keywords, "position_embeddings": 0.5 * keywords["position_embeddings"]})
    wg.accelerate(layer) if how == "accelerate" else install()
    layer.with_pos_embed = lambda queries, positions: queries + 0.5 * positions
    torch.testing.assert_close(layer(**keywords), want)


@pytest.mark.parametrize("family", ["DeformableDetr", "Mask2Former", "RTDetrV2", "DFine"])
def test_a_fused_layer_under_autocast(device, monkeypatch, family):
    monkeypatch.setattr(projections, "_MANY_ROWS", 0)
    layer, keywords = attention_call(family)
    if family in ("RTDetrV2", "DFine"):
        keywords["attention_mask"] = None
    layer.to(device, torch.float32)
    for name, item in keywords.items():
        if isinstance(item, torch.Tensor):
            item = item.detach().to(device)
            keywords[name] = item.float().requires_grad_() if item.is_floating_point() else item

    def outcome():
        with torch.autocast(device.type, torch.bfloat16):
            output, weights = layer(**keywords)
        leaves = [keywords["encoder_hidden_states"], layer.attention_weights.bias, weights]
        return [output, weights, *torch.autograd.grad(output.float().square().sum(), leaves)]

    want = outcome()
    assert wg.accelerate(layer).fused == [""]
    for got, wanted in zip(outcome(), want):
        assert got.dtype == wanted.dtype
        assert relative_error(got, wanted.double()) < 3e-2


@pytest.mark.parametrize("family", ["DeformableDetr", "RTDetrV2", "DFine"])
def test_the_returned_weights_do_not_depend_on_the_offsets(monkeypatch, family):
    monkeypatch.setattr(projections, "_MANY_ROWS", 0)
    layer, keywords = attention_call(family)
    keywords.update(attention_mask=None, position_embeddings=None)
    keywords["hidden_states"] = keywords["hidden_states"].detach()
    wg.accelerate(layer)
    layer(**keywords)[1].square().sum().backward()
    assert layer.sampling_offsets.weight.grad is None
    layer.attention_weights.requires_grad_(False)
    assert not layer(**keywords)[1].requires_grad


def test_pixels_from_inference_mode_reach_a_sampler_in_training():
    layer, keywords = attention_call("DFine")
    with torch.inference_mode():
        keywords["encoder_hidden_states"] = keywords["encoder_hidden_states"].clone()
    want = torch.autograd.grad(layer(**keywords)[0].sum(), layer.sampling_offsets.weight)
    wg.accelerate(layer)
    got = torch.autograd.grad(layer(**keywords)[0].sum(), layer.sampling_offsets.weight)
    torch.testing.assert_close(got, want)


@pytest.mark.filterwarnings("ignore:warpgather handed")
@pytest.mark.parametrize("family", ["OneFormer", "RTDetrV2", "DFine"])
def test_maps_that_miscount_the_pixels_are_still_refused(family):
    layer, keywords = attention_call(family)
    wg.accelerate(layer)
    pixels = keywords["encoder_hidden_states"]
    with pytest.raises(ValueError, match="align the spatial shapes"):
        layer(
            **{
                **keywords,
                "encoder_hidden_states": torch.cat([pixels, pixels], 1),
                "attention_mask": None,
            }
        )


def test_an_outer_layer_with_a_forward_of_its_own_is_not_fused():
    model, inputs = small_model("DeformableDetr")
    layer = model.model.encoder.layers[0].self_attn
    layer.forward = functools.partial(type(layer).forward, layer)
    report = wg.accelerate(model)
    assert (len(report.replaced), len(report.fused), fused_calls(model, inputs)) == (3, 2, 2)


def test_an_accelerated_model_compiles(device):
    model, inputs = small_model("DeformableDetr", device)
    wg.accelerate(model)
    backend, targets = graph_recorder()
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)
    assert targets.count(torch.ops.warpgather.ms_deform_attn.default) == 3


def test_finding_nothing_is_said():
    with pytest.warns(UserWarning, match="found no layer to replace"):
        report = wg.accelerate(torch.nn.Linear(2, 2))
    assert report.replaced == []


def test_a_layer_with_a_forward_of_its_own_is_left_alone():
    class Doubled(MultiScaleDeformableAttention):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    model = torch.nn.ModuleDict({"own": Doubled(), "plain": MultiScaleDeformableAttention()})
    with pytest.warns(
        UserWarning, match="left own alone: its class overrides a forward that samples"
    ):
        report = wg.accelerate(model)
    assert (report.replaced, list(report.skipped)) == (["plain"], ["own"])
    assert "forward" not in vars(model["own"])


def test_something_that_is_no_model():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but got dict"):
        wg.accelerate({})

import copy
import functools
import pickle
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


def test_undo_brings_back_a_forward_that_another_library_set():
    layer = MultiScaleDeformableAttention()
    layer.forward = print
    report = wg.accelerate(layer)
    assert layer.forward is not print
    report.undo()
    assert layer.forward is print


def test_a_pickled_model_stays_accelerated_under_a_fixed_name():
    model, inputs = small_model("DeformableDetr")
    wg.accelerate(model)
    stored = pickle.dumps(model, protocol=2)
    assert b"warpgather._adapters.transformers\nforward\n" in stored
    assert b"warpgather._adapters.transformers_layer\nforward\n" in stored
    assert b"warpgather._adapters.transformers_layer\nreplicate\n" in stored
    assert fused_calls(pickle.loads(stored), inputs) == 3


def test_a_model_with_only_its_inner_layers_replaced_runs_and_can_be_fused():
    """As pickled by a version that did not fuse."""
    model, inputs = small_model("DeformableDetr")
    for layer in model.modules():
        if isinstance(layer, MultiScaleDeformableAttention):
            layer.forward = wg._adapters.transformers.forward
    assert (kernel_calls(model, inputs), fused_calls(model, inputs)) == (3, 0)
    assert len(wg.accelerate(model).fused) == fused_calls(model, inputs) == 3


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
    assert fused_calls(model, inputs) == 3


def test_a_fused_layer_keeps_the_check_of_its_pixels():
    model, _ = small_model("DeformableDetr")
    layer = model.get_submodule(wg.accelerate(model).fused[0])
    pixels = torch.zeros(1, 5, 64)
    with pytest.raises(ValueError, match="align the spatial shapes"):
        layer(pixels, encoder_hidden_states=pixels, spatial_shapes_list=[(1, 1)] * 4)


def test_copies_and_replicas_run_on_their_own_weights():
    model, _ = small_model("DeformableDetr")
    layer = model.get_submodule(wg.accelerate(model).fused[0])
    for twin in (copy.deepcopy(layer), layer._replicate_for_data_parallel()):
        assert twin.forward.args == (twin,)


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
    with pytest.warns(UserWarning, match="left own alone: its forward comes from test_accelerate"):
        report = wg.accelerate(model)
    assert (report.replaced, list(report.skipped)) == (["plain"], ["own"])
    assert "forward" not in vars(model["own"])


def test_a_layer_whose_arguments_changed_is_left_alone(monkeypatch):
    monkeypatch.setattr(MultiScaleDeformableAttention, "forward", lambda self, value: value)
    with pytest.warns(UserWarning, match=r"its forward takes \(value\), not"):
        assert wg.accelerate(MultiScaleDeformableAttention()).replaced == []


def test_something_that_is_no_model():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but got dict"):
        wg.accelerate({})

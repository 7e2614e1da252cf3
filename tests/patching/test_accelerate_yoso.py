"""`accelerate` on YOSO models, against transformers' own forward over the reference primitives."""

import copy
import functools
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.yoso import modeling_yoso
from versions import later

import warpgather as wg
from warpgather._accuracy import relative_error
from warpgather.reference import lsh

TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")


def fast_hash(query_mask, query, key_mask, key, hashes, bits, *_):
    masks = {"query_mask": query_mask, "key_mask": key_mask}
    return lsh.fast_hash(query, key, **masks, num_hashes=hashes, code_bits=bits)


def plain_sum(query_mask, query_codes, key_mask, key_codes, value, capacity, *_):
    masks = {"query_mask": query_mask, "key_mask": key_mask}
    return lsh.cumulation(query_codes, key_codes, value, **masks, capacity=capacity)


def weighted_sum(query_mask, query_codes, query_weight, key_mask, key_codes, key_weight, value, *_):
    tensors = query_codes, key_codes, query_weight, key_weight, value
    return lsh.weighted_cumulation(*tensors, query_mask=query_mask, key_mask=key_mask)


@pytest.fixture(autouse=True)
def mended_transformers(monkeypatch):
    extension = SimpleNamespace(
        fast_hash=fast_hash, lsh_cumulation=plain_sum, lsh_weighted_cumulation=weighted_sum
    )
    monkeypatch.setattr(modeling_yoso, "lsh_cumulation", extension)
    own_hashing = modeling_yoso.hashing

    def hashing(query, key, *sizes):
        """transformers gives the keys' codes to both sides, so both go in as keys."""
        both = torch.cat([query, key], 1)
        return own_hashing(both, both, *sizes)[1].chunk(2, 1)

    monkeypatch.setattr(modeling_yoso, "hashing", hashing)
    # TF32 convolutions would magnify the last bits of their input.
    with torch.backends.cudnn.flags(enabled=False):
        yield


class OurKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "warpgather":
            self.names.append(function.name())
        return function(*arguments, **(keywords or {}))


def small_yoso(device="cpu", **options):
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 32}
    hashing = {"use_expectation": False, "num_hash": 8, "hash_code_len": 3}
    config = transformers.YosoConfig(
        **sizes | hashing | options, num_hidden_layers=2, initializer_range=0.2
    )
    words = torch.randint(3, 50, (2, 30), device=device)
    inputs = {"input_ids": words, "attention_mask": torch.ones_like(words)}
    return transformers.YosoModel(config).to(device), inputs


def seeded(model, inputs):
    torch.manual_seed(1)
    return model(**inputs).last_hidden_state


def kernel_calls(model, inputs):
    with torch.no_grad(), OurKernels() as kernels:
        seeded(model, inputs)
    return len(kernels.names)


def states_and_gradients(model, inputs):
    states = seeded(model, inputs)
    names = ("query.weight", "key.weight", "value.weight", "conv.weight")
    weights = [
        p for name, p in model.named_parameters() if name.endswith(names) and p.requires_grad
    ]
    gradients = torch.autograd.grad(states.sin().sum(), weights)
    assert all(gradient.any() for gradient in gradients)
    return [states.detach(), *gradients]


def assert_same_results(model, inputs, kernel):
    accelerated = copy.deepcopy(model)
    assert len(wg.accelerate(accelerated).replaced) == 2
    with OurKernels() as kernels:
        seeded(accelerated, inputs)
    assert sum(kernel in name for name in kernels.names) == 2
    got, want = states_and_gradients(accelerated, inputs), states_and_gradients(model, inputs)
    assert max(map(relative_error, got, want)) < 1e-4
    with torch.no_grad():
        assert relative_error(seeded(accelerated, inputs), want[0]) < 1e-4


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"num_attention_heads": 8}, {"num_attention_heads": 1}, {"conv_window": 5}]
)
def test_the_default_options(device, options, training):
    model, inputs = small_yoso(device, **options)
    assert_same_results(model.train(training), inputs, "lsh_attention")


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize(
    ("use_fast_hash", "lsh_backward", "training"),
    [(False, True, True), (False, True, False), (True, False, True), (False, False, True)],
)
def test_the_other_options(device, use_fast_hash, lsh_backward, training, heads):
    options = {"use_fast_hash": use_fast_hash, "lsh_backward": lsh_backward}
    model, inputs = small_yoso(device, num_attention_heads=heads, **options)
    assert_same_results(model.train(training), inputs, "lsh_cumulation")


@pytest.mark.parametrize("lsh_backward", [False, True])
def test_only_the_values_are_trained(lsh_backward):
    model, inputs = small_yoso(lsh_backward=lsh_backward)
    model.requires_grad_(False).encoder.layer[1].attention.self.value.requires_grad_()
    accelerated = copy.deepcopy(model)
    wg.accelerate(accelerated)
    got, want = states_and_gradients(accelerated, inputs), states_and_gradients(model, inputs)
    assert max(map(relative_error, got, want)) < 1e-4


@pytest.mark.parametrize("use_fast_hash", [False, True])
def test_either_kind_of_mask_is_the_one_that_the_layer_was_written_for(use_fast_hash):
    model, inputs = small_yoso(use_fast_hash=use_fast_hash)
    inputs["attention_mask"][1, 20:] = 0
    additive = inputs | {"attention_mask": (inputs["attention_mask"] - 1) * 10000.0}
    expected = states_and_gradients(model, additive)
    wg.accelerate(model)
    for given in (inputs, additive):
        assert max(map(relative_error, states_and_gradients(model, given), expected)) < 1e-4
    unmasked = seeded(model, {"input_ids": inputs["input_ids"]})
    assert relative_error(unmasked.detach(), expected[0]) > 0.01
    assert torch.equal(seeded(model, inputs | {"attention_mask": torch.zeros(2, 30)}), unmasked)


@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("options", [{}, {"use_fast_hash": False}, {"conv_window": 3}], ids=str)
def test_padding_has_no_effect_on_other_tokens(install, device, options, how):
    model, inputs = small_yoso(device, **options)
    inputs["attention_mask"][1, 20:] = 0
    wg.accelerate(model) if how == "accelerate" else install()
    before = seeded(model.eval(), inputs)
    inputs["input_ids"][1, 20:] = 7
    torch.testing.assert_close(seeded(model, inputs)[1, :20], before[1, :20])


@pytest.mark.parametrize("options", [{}, {"use_fast_hash": False}, {"conv_window": 3}])
@pytest.mark.parametrize("how", ["autocast", "half"])
def test_16_bit_models(device, how, options):
    model, inputs = small_yoso(device, num_hash=64, **options)
    wg.accelerate(model.eval())
    expected = seeded(model, inputs).detach()
    model = model.half() if how == "half" else model
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
        results = states_and_gradients(model, inputs)
        results += states_and_gradients(model.train(), inputs)
    # Rounding moves a few tokens to other buckets.
    assert relative_error(results[0], expected) < 0.03
    assert all(result.isfinite().all() for result in results)


def test_heads_that_are_no_power_of_two_wide():
    model, inputs = small_yoso(hidden_size=96)
    wg.accelerate(model)
    outputs = model(**inputs, output_attentions=True)
    assert [tensor.shape for tensor in outputs.attentions] == [(2, 30, 96)] * 2
    lengths = outputs.attentions[0].unflatten(2, (2, 48)).norm(dim=-1)
    torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_the_report_a_second_call_and_undo():
    model, inputs = small_yoso()
    state = copy.deepcopy(model.state_dict())
    first, second = wg.accelerate(model), wg.accelerate(model)
    assert str(first) == "warpgather replaced 2 YOSO attention layer(s)."
    assert first.replaced == [f"encoder.layer.{index}.attention.self" for index in range(2)]
    assert (second.replaced, second.already_replaced, first.fused) == ([], first.replaced, [])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    second.undo()
    assert kernel_calls(model, inputs) > 0
    first.undo()
    assert kernel_calls(model, inputs) == 0
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_copies_pickles_and_replicas_run_on_their_own_weights():
    model, inputs = small_yoso()
    name = wg.accelerate(model).replaced[0]
    stored = pickle.dumps(model, protocol=2)
    twins = [copy.deepcopy(model), pickle.loads(stored)]
    assert [kernel_calls(twin, inputs) for twin in twins] == [kernel_calls(model, inputs)] * 2
    layers = [twin.get_submodule(name) for twin in twins]
    for layer in (*layers, model.get_submodule(name)._replicate_for_data_parallel()):
        assert layer.forward.__self__.layer() is layer


def test_an_accelerated_model_compiles():
    model, inputs = small_yoso()
    wg.accelerate(model.eval())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(seeded(compiled, inputs), seeded(model, inputs))


def test_layers_that_compute_the_expectation_are_left_alone():
    model, inputs = small_yoso(use_expectation=True)
    with pytest.warns(UserWarning, match="left .* alone: .* with use_expectation=False"):
        report = wg.accelerate(model)
    assert (report.replaced, len(report.skipped), kernel_calls(model, inputs)) == ([], 2, 0)


def test_a_layer_switched_to_the_expectation_afterwards_computes_it():
    model, inputs = small_yoso()
    for name in wg.accelerate(model).replaced:
        model.get_submodule(name).use_expectation = True
    assert kernel_calls(model, inputs) == 0


def test_a_forward_that_another_library_set_is_left_alone():
    model, _ = small_yoso()
    layer = model.encoder.layer[0].attention.self
    layer.forward = functools.partial(type(layer).forward, layer)
    with pytest.warns(UserWarning, match="another library has set its forward"):
        assert wg.accelerate(model).replaced == ["encoder.layer.1.attention.self"]

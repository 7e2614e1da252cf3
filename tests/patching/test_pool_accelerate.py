"""`wg.accelerate` on `torch.nn.MaxPool2d`."""

import copy
import pickle

import pytest
import torch
from pool_cases import LAYOUTS, name
from torch import nn
from versions import later, needs

import warpgather as wg
from warpgather._patching import obstacles

TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")


def pooling_calls(model, *inputs):
    """The namespace of each pooling operator that runs."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, options=None):
            if "max_pool2d" in operator.name():
                calls.append(operator.namespace)
            return operator(*arguments, **(options or {}))

    with Recorder():
        model(*inputs)
    return calls


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
def test_the_same_outputs_and_gradients(device, layout):
    plain = small_model().to(device, memory_format=layout)
    ours = copy.deepcopy(plain)
    wg.accelerate(ours)
    images = torch.randn(2, 3, 20, 23, device=device)
    outputs = [model(images) for model in (ours, plain)]
    assert torch.equal(*outputs)
    assert outputs[0].stride() == outputs[1].stride()
    for output in outputs:
        output.sum().backward()
    torch.testing.assert_close(ours[0].weight.grad, plain[0].weight.grad)


@pytest.mark.filterwarnings("error")
def test_the_report_a_second_call_and_undo():
    model, images = small_model(), torch.randn(1, 3, 12, 12)
    keys = list(model.state_dict())
    first, second = wg.accelerate(model), wg.accelerate(model)
    assert (first.pooling, first.replaced, second.pooling) == (["2", "3"], [], [])
    assert str(first) == "warpgather replaced 2 max pooling layer(s)."
    assert str(second) == "warpgather replaced 0 max pooling layer(s); 2 already ran on it."
    assert list(model.state_dict()) == keys
    second.undo()
    assert pooling_calls(model, images) == ["warpgather"] * 2
    first.undo()
    assert pooling_calls(model, images) == ["aten"] * 2


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer._replicate_for_data_parallel(),
    ],
)
def test_a_copy_stays_accelerated_and_follows_its_own_settings(duplicate):
    layer, images = nn.MaxPool2d(2), torch.randn(1, 1, 8, 8)
    wg.accelerate(layer)
    twin = duplicate(layer)
    twin.stride = 1
    assert pooling_calls(twin, images) == ["warpgather"]
    assert (twin(images).shape[-1], layer(images).shape[-1]) == (7, 4)


@pytest.mark.filterwarnings("error")
def test_a_layer_with_its_own_forward_is_left_alone():
    class Renamed(nn.MaxPool2d):
        pass

    class Doubled(nn.MaxPool2d):
        def forward(self, input):
            return 2 * super().forward(input)

    patched = nn.MaxPool2d(2)
    patched.forward = torch.neg
    report = wg.accelerate(nn.Sequential(Doubled(2), patched, Renamed(2), wg.nn.MaxPool2d(2)))
    assert str(report) == "warpgather replaced 1 max pooling layer(s); 1 already ran on it."
    assert report.pooling == ["2"]


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore")
def test_the_names_of_axes_are_kept():
    layer, names = nn.MaxPool2d(2), ("N", "C", "H", "W")
    wg.accelerate(layer)
    assert layer(torch.zeros(1, 2, 4, 4, names=names)).names == names


@needs("2.4")
def test_integers_still_go_to_pytorch_with_a_warning():
    layer, labels = nn.MaxPool2d(2), torch.arange(16).view(1, 4, 4)
    wg.accelerate(layer)
    with pytest.warns(UserWarning, match="MaxPool2d back: it got a tensor of torch.int64"):
        assert layer(labels).tolist() == [[[5, 7], [13, 15]]]


@pytest.mark.parametrize(
    ("window", "layout", "owner"),
    [
        ((14, 14, 0, 2), torch.contiguous_format, "aten"),
        (((28, 1),), torch.channels_last, "aten"),
        ((28,), torch.contiguous_format, "warpgather"),
        (((1, 28),), torch.contiguous_format, "warpgather"),
        ((2,), torch.contiguous_format, "warpgather"),
    ],
    ids=name,
)
@pytest.mark.filterwarnings("error")
def test_windows_on_which_pytorch_is_faster_go_back_to_it(window, layout, owner):
    model = nn.Sequential(nn.MaxPool2d(*window))
    report = wg.accelerate(model)
    assert pooling_calls(model, torch.randn(2, 16, 28, 28).to(memory_format=layout)) == [owner]
    assert report.handed_back == ({"0": [obstacles.SLOWER]} if owner == "aten" else {})


@pytest.mark.parametrize(("window", "owner"), [(4, "warpgather"), (8, "aten")])
def test_a_large_channels_last_input_is_ours_with_small_windows(window, owner):
    model = nn.Sequential(nn.MaxPool2d(window))
    wg.accelerate(model)
    images = torch.randn(1, 64, 128, 128).to(memory_format=torch.channels_last)
    assert pooling_calls(model, images) == [owner]


@pytest.mark.parametrize("window", [28, 14, (1, 28), 4], ids=str)
def test_on_a_gpu_only_inference_with_few_windows_goes_back(gpu, window):
    model, images = nn.Sequential(nn.MaxPool2d(window)), torch.randn(2, 16, 28, 28, device=gpu)
    wg.accelerate(model)
    assert pooling_calls(model, images) == ["warpgather" if window == 4 else "aten"]
    assert pooling_calls(model, images.to(memory_format=torch.channels_last)) == ["warpgather"]
    assert pooling_calls(model, images.requires_grad_()) == ["warpgather"]


def test_an_accelerated_model_compiles():
    torch.compiler.reset()
    model, images = small_model(), torch.randn(2, 3, 12, 12)
    want = model(images)
    wg.accelerate(model)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(images), want)


def test_a_pretrained_resnet_gives_identical_logits(device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"the weights could not be downloaded: {error}")
    model, images = model.to(device).eval(), torch.randn(2, 3, 224, 224, device=device)
    with torch.no_grad():
        want = model(images).logits
        assert wg.accelerate(model).pooling == ["resnet.embedder.pooler"]
        assert pooling_calls(model, images) == ["warpgather"]
        assert torch.equal(model(images).logits, want)

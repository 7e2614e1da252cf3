"""The stand-ins for mmcv's other operators, against formulas and against a built mmcv."""

import contextlib
import importlib
import itertools
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from warpgather._patching.libraries import mmcv_focal_loss
from warpgather._patching.libraries import mmcv_torchvision as ours

pytest.importorskip("torchvision")

# Relative to the largest element of a result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
PLAIN = {
    "batch": 2,
    "kernel": (3, 3),
    "stride": (1, 1),
    "padding": (1, 1),
    "dilation": (1, 1),
    "groups": 1,
    "deform_groups": 1,
    "spread": 2.0,
}
CONVOLUTIONS = {
    "plain": {},
    "fresh": {"spread": 0.0},  # Samples at whole coordinates, some at exactly -1.
    "groups": {"groups": 2, "deform_groups": 3},
    "uneven": {"kernel": (2, 3), "stride": (2, 1), "padding": (0, 3), "dilation": (1, 2)},
    "fresh-uneven": {"kernel": (3, 1), "padding": (3, 1), "dilation": (2, 1), "spread": 0.0},
    "several-chunks": {"batch": 34, "stride": (3, 4), "groups": 2, "deform_groups": 2},
}


def assert_close(got, want, dtype):
    assert len(got) == len(want)
    for one, other in zip(got, want):
        assert (one.shape, one.dtype) == (other.shape, dtype)
        if one.numel():
            error = (one.double() - other.double()).abs().max()
            assert error <= TOLERANCES[dtype] * other.double().abs().max()


def output_and_gradients(function, inputs, grad_output):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]


def in_float64(function, inputs, grad_output):
    return output_and_gradients(function, [x.double() for x in inputs], grad_output.double())


def ones_like(tensor):
    """On the CPU, PyTorch 1.9 has few operators for 16 bits."""
    return torch.ones_like(tensor, dtype=torch.float32).to(tensor.dtype)


def convolution(name, device="cpu", dtype=torch.float64, **changes):
    """Its settings; the input, offset, mask, weight and bias; and a gradient of the output."""
    case = SimpleNamespace(**{**PLAIN, **CONVOLUTIONS[name], **changes})
    input = torch.randn(case.batch, 6, 7, 9)
    weight = torch.randn(4, 6 // case.groups, *case.kernel)
    size = F.conv2d(
        input, weight, None, case.stride, case.padding, case.dilation, case.groups
    ).shape
    taps = case.deform_groups * case.kernel[0] * case.kernel[1]
    offset = case.spread * torch.randn(case.batch, 2 * taps, *size[2:])
    mask = torch.rand(case.batch, taps, *size[2:])
    tensors = [input, offset, mask, weight, torch.randn(4), torch.randn(size)]
    *inputs, grad_output = (tensor.to(device, dtype) for tensor in tensors)
    return case, inputs, grad_output


def tent(coordinates, size):
    """The bilinear weight of each pixel on an axis, with the slope from the right."""
    distance = coordinates[..., None] - torch.arange(size, device=coordinates.device)
    is_near = (distance >= -1) & (distance < 1) & (coordinates[..., None] > -1)
    return torch.where(distance < 0, 1 + distance, 1 - distance) * is_near


def convolution_formula(case, input, offset, mask, weight, bias):
    batch, _, height, width = input.shape
    size = offset.shape[2:]
    offset = offset.reshape(batch, case.deform_groups, *case.kernel, 2, *size)
    mask = mask.reshape(batch, case.deform_groups, *case.kernel, 1, *size)
    maps = input.reshape(batch, case.deform_groups, -1, height, width)
    rows, columns = (torch.arange(count, device=input.device) for count in size)
    output = bias[:, None, None]
    for i, j in itertools.product(*map(range, case.kernel)):
        y = rows[:, None] * case.stride[0] - case.padding[0] + i * case.dilation[0]
        x = columns * case.stride[1] - case.padding[1] + j * case.dilation[1]
        of_y, of_x = tent(y + offset[:, :, i, j, 0], height), tent(x + offset[:, :, i, j, 1], width)
        samples = torch.einsum("bgchw,bgyxh,bgyxw->bgcyx", maps, of_y, of_x) * mask[:, :, i, j]
        tap = weight[:, :, i, j, None, None]
        output = output + F.conv2d(samples.flatten(1, 2), tap, groups=case.groups)
    return output


def modulated(case, inputs, grad_output, fill=torch.zeros_like):
    """The output, and the buffers of the gradients in the order of the inputs."""
    input, offset, mask, weight, bias = inputs
    settings = (*case.kernel, *case.stride, *case.padding, *case.dilation)
    settings += (case.groups, case.deform_groups, bias.numel() > 0)
    shared = (input, weight, bias, input.new_empty(0), offset, mask)
    output, buffers = ones_like(grad_output), [fill(tensor) for tensor in inputs]
    ours.modulated_deform_conv_forward(*shared, output, input.new_empty(0), *settings)
    reordered = [buffers[slot] for slot in (0, 3, 4, 1, 2)]
    ours.modulated_deform_conv_backward(
        *shared, input.new_empty(0), *reordered, grad_output, *settings
    )
    return [output, *buffers]


def modulated_formula(case, inputs, grad_output):
    return in_float64(lambda *x: convolution_formula(case, *x), inputs, grad_output)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_modulated_deform_conv(device, name):
    case, inputs, grad = convolution(name, device)
    want = modulated_formula(case, inputs, grad)
    for added_to in (1, 4, 5):
        want[added_to] = want[added_to] + 1
    assert_close(modulated(case, inputs, grad, ones_like), want, torch.float64)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_deform_conv(device, name):
    case, (input, offset, mask, weight, bias), grad = convolution(name, device)
    want = modulated_formula(case, [input, offset, ones_like(mask), weight, 0 * bias], grad)
    pairs = (case.kernel, case.stride, case.padding, case.dilation)
    settings = (*(n for pair in pairs for n in pair[::-1]), case.groups, case.deform_groups)
    got = output, of_input, of_offset, of_weight = [*map(ones_like, (grad, input, offset, weight))]
    empty = input.new_empty(0)
    ours.deform_conv_forward(input, weight, offset, output, empty, empty, *settings, 1)
    ours.deform_conv_backward_input(
        input, offset, grad, of_input, of_offset, weight, empty, *settings, 1
    )
    ours.deform_conv_backward_parameters(
        input, offset, grad, of_weight, empty, empty, *settings, 0.5, 1
    )
    assert_close(got, [want[0], 1 + want[1], want[2], 1 + 0.5 * want[4]], torch.float64)


def test_a_convolution_without_a_bias_gets_an_empty_tensor(device):
    case, (*inputs, bias), grad = convolution("groups", device)
    want = modulated_formula(case, [*inputs, 0 * bias], grad)
    assert_close(modulated(case, [*inputs, bias[:0]], grad)[:5], want[:5], torch.float64)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.mark.parametrize("layout", [channels_last, strided])
def test_a_convolution_takes_any_strides(device, layout):
    case, inputs, grad = convolution("groups", device)
    got = modulated(case, [*map(layout, inputs)], layout(grad), lambda x: layout(0 * x))
    assert_close(got, modulated(case, inputs, grad), torch.float64)


def autocast(device):
    if not hasattr(torch, "autocast"):  # PyTorch 1.9
        return torch.cuda.amp.autocast(device.type == "cuda")
    return torch.autocast(device.type)


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_convolution_in_each_precision(device, dtype, is_autocast):
    case, inputs, grad = convolution("groups", device, dtype)
    inputs[4] = inputs[4].float()  # Under autocast mmcv 1.4 leaves the bias in float32.
    with autocast(device) if is_autocast else contextlib.nullcontext():
        got = modulated(case, inputs, grad)
    want = modulated_formula(case, inputs, grad)
    assert_close(got[:5], want[:5], dtype)
    assert_close(got[5:], want[5:], torch.float32)


def test_a_convolution_of_no_images(device):
    case, inputs, grad = convolution("plain", device, batch=0)
    assert not any(result.any() for result in modulated(case, inputs, grad))


def with_larger_offsets(inputs):
    """As DyHead passes them."""
    input, offset, mask, *parameters = inputs
    larger = [x.repeat(1, 1, 2, 2) * torch.rand(14, 18).to(x) for x in (offset, mask)]
    return [input, *larger, *parameters]


def test_the_offsets_and_mask_of_a_larger_map_are_read_flat(device):
    case, inputs, grad = convolution("plain", device)

    def formula(input, offset, mask, *parameters):
        offset, mask = (x.flatten(1)[:, : x[0].numel() // 4] for x in (offset, mask))
        return convolution_formula(case, input, offset.view(2, 18, 7, 9), mask, *parameters)

    larger = with_larger_offsets(inputs)
    assert_close(modulated(case, larger, grad), in_float64(formula, larger, grad), torch.float64)
    inputs[2] = inputs[2][:, :, 1:]
    with pytest.raises(RuntimeError, match=r"mask must have shape \[2, 9, 7, 9\].*\[2, 9, 6, 9\]"):
        modulated(case, inputs, grad)


def regions(device="cpu", dtype=torch.float64):
    """Maps, and regions at twice their scale: inside, over each edge, tiny, empty and outside."""
    rois = [
        [0, 1.3, 2.1, 14.2, 9.7],
        [1, -5.0, -4.5, 8.0, 6.25],
        [1, 6.5, 3.0, 25.0, 19.5],
        [0, 4.2, 4.4, 4.9, 5.0],
        [1, 7.0, 7.0, 7.0, 7.0],
        [0, 40.0, 40.0, 50.0, 50.0],
    ]
    tensors = (torch.randn(2, 3, 7, 9), torch.tensor(rois), torch.randn(6, 3, 2, 3))
    return [tensor.to(device, dtype) for tensor in tensors]


def bin_weights(start, end, bins, size, sampling_ratio, aligned):
    """[bins, size]: each pixel's share in each bin's mean, along one axis."""
    start, length = (start - 0.5, end - start) if aligned else (start, max(end - start, 1))
    count = sampling_ratio or int(-(-length // bins))
    samples = start + (torch.arange(bins * count).double() + 0.5) * length / max(bins * count, 1)
    weights = tent(samples.clamp(0, size - 1), size)
    weights = weights * ((samples >= -1) & (samples <= size))[:, None]
    return weights.view(bins, count, size).sum(1) / max(count, 1)


def roi_align_formula(input, rois, grad_output, *options):
    def pool(input):
        pooled = []
        for image, *corners in rois.tolist():
            left, top, right, bottom = (0.5 * corner for corner in corners)
            of_y = bin_weights(top, bottom, 2, input.shape[2], *options).to(input)
            of_x = bin_weights(left, right, 3, input.shape[3], *options).to(input)
            pooled.append(of_y @ input[int(image)] @ of_x.T)
        return torch.stack(pooled)

    return in_float64(pool, [input], grad_output)


def roi_align(input, rois, grad_output, sampling_ratio, aligned, fill=torch.zeros_like, mode=1):
    output, grad_input, empty = ones_like(grad_output), fill(input), input.new_empty(0)
    settings = (2, 3, 0.5, sampling_ratio, mode, aligned)
    ours.roi_align_forward(input, rois, output, empty, empty, *settings)
    ours.roi_align_backward(grad_output, rois, empty, empty, grad_input, *settings)
    return [output, grad_input]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 3])
def test_roi_align(device, sampling_ratio, aligned):
    arguments = (*regions(device), sampling_ratio, aligned)
    output, gradient = roi_align_formula(*arguments)
    assert_close(roi_align(*arguments, ones_like), [output, 1 + gradient], torch.float64)


@pytest.mark.parametrize("layout", [channels_last, strided])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_roi_align_in_each_precision_and_layout(device, dtype, layout):
    tensors = [*map(layout, regions(device, dtype))]
    with autocast(device):
        got = roi_align(*tensors, 0, True)
    assert_close(got, roi_align_formula(*tensors, 0, True), dtype)


def test_roi_align_of_no_regions(device):
    input, rois, grad = regions(device)
    assert not roi_align(input, rois[:0], grad[:0], 0, True)[1].any()


def test_roi_align_has_no_maximum():
    with pytest.raises(NotImplementedError, match="pool_mode='max' needs mmcv's compiled"):
        roi_align(*regions(), 0, True, mode=0)


@pytest.mark.filterwarnings("ignore:the gradients of mmcv's")
def test_deterministic_mode_stops_nothing_and_stays_on(device, monkeypatch):
    case, inputs, grad = convolution("plain", device)
    tensors = regions(device)
    want = [*modulated(case, inputs, grad), *roi_align(*tensors, 0, True)]
    torch.use_deterministic_algorithms(True)
    got = [*modulated(case, inputs, grad), *roi_align(*tensors, 0, True)]
    assert_close(got, want, torch.float64)
    # On a GPU, torchvision's backward passes look at the mode.
    monkeypatch.setattr(ours, "_call", lambda *_: torch.are_deterministic_algorithms_enabled())
    assert not ours._call_backward("any", grad)
    assert torch.are_deterministic_algorithms_enabled()


def crowd(count, is_whole):
    """Whole numbers give equal scores, empty boxes, and IoUs that equal the threshold."""
    corners, sides = 12 * torch.rand(count, 2), 8 * torch.rand(count, 2)
    boxes, scores = torch.cat([corners, corners + sides], 1), 10 * torch.rand(count)
    return (boxes.round(), scores.round()) if is_whole else (boxes, scores)


def nms_formula(boxes, scores, threshold, offset):
    order = scores.sort(dim=0, descending=True).indices.tolist()
    boxes = boxes.cpu().double()
    low = torch.max(boxes[:, None, :2], boxes[:, :2])
    high = torch.min(boxes[:, None, 2:], boxes[:, 2:])
    shared = (high - low + offset).clamp(min=0).prod(2)
    areas = shared.diagonal()
    overlaps = (shared / (areas[:, None] + areas - shared) > threshold).tolist()
    kept = []
    for box in order:
        if not any(overlaps[box][other] for other in kept):
            kept.append(box)
    return kept


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "is_whole"),
    [(torch.float32, False), (torch.float32, True), (torch.float64, False), (torch.float16, True)],
    ids=str,
)
def test_nms(device, dtype, is_whole, offset):
    boxes, scores = (strided(tensor.to(device, dtype)) for tensor in crowd(150, is_whole))
    before = boxes.tolist()
    for threshold in (0.0, 0.3, 0.5):
        kept = ours.nms(boxes, scores.float(), iou_threshold=threshold, offset=offset)
        assert kept.tolist() == nms_formula(boxes, scores.float(), threshold, offset)
    assert boxes.tolist() == before


@pytest.mark.parametrize("tenths", range(1, 10))
def test_nms_keeps_a_box_whose_overlap_equals_the_threshold(device, tenths):
    boxes = torch.tensor([[0.0, 0, 10, 1], [0, 0, tenths, 1]], device=device)
    scores = torch.tensor([2.0, 1], device=device)
    assert ours.nms(boxes, scores, tenths / 10, 0).tolist() == [0, 1]
    assert ours.nms(boxes, scores, tenths / 10 - 1e-6, 0).tolist() == [0]


def test_nms_of_no_boxes(device):
    kept = ours.nms(torch.zeros(0, 4, device=device), torch.zeros(0, device=device), 0.5, 0)
    assert (kept.shape, kept.dtype, kept.device) == ((0,), torch.int64, device)


def focal_loss(logits, target, weight, gamma):
    output, gradient = ones_like(logits), ones_like(logits)
    mmcv_focal_loss.sigmoid_focal_loss_forward(logits, target, weight, output, gamma, 0.3)
    mmcv_focal_loss.sigmoid_focal_loss_backward(logits, target, weight, gradient, gamma, 0.3)
    return [output, gradient]


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_focal_loss(device, dtype, is_weighted, gamma):
    logits, target = (2 * torch.randn(9, 4)).to(device, dtype), torch.arange(9, device=device) % 5
    weights = torch.tensor([0.5, 2, 3, 4, 1], device=device)  # The last is the background's.

    def formula(logits):
        p = logits.sigmoid()
        of_targets, of_others = 0.3 * (1 - p) ** gamma * p.log(), 0.7 * p**gamma * (1 - p).log()
        losses = -torch.where(F.one_hot(target, 5)[:, :4] == 1, of_targets, of_others)
        return losses * weights[target, None] if is_weighted else losses

    got = focal_loss(logits, target, weights[: 4 * is_weighted].to(dtype), gamma)
    assert_close(got, in_float64(formula, [logits], ones_like(logits)), dtype)


def test_the_focal_loss_at_its_limits(device):
    logits, target = torch.tensor([[-200.0, 200], [200, -200]]), torch.tensor([0, 0])
    logits, target, none = logits.to(device), target.to(device), torch.zeros(0, device=device)
    want = torch.tensor([[[60, 140], [0, 0]], [[-0.3, 0.7], [0, 0]]], device=device)
    assert_close(focal_loss(logits, target, none, 2.0), want, torch.float32)
    assert focal_loss(logits[:0], target[:0], none, 2.0)[1].shape == (0, 2)
    with pytest.raises(RuntimeError, match="at most the number of classes, 2, but got 3"):
        focal_loss(logits, target + 3, none, 2.0)


def test_without_torchvision_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="pip install torchvision"):
        ours.nms(*crowd(3, False), 0.5, 0)


def test_the_report_does_not_count_them_as_our_kernels(install, tmp_path, caplog):
    if "mmcv" in sys.modules:
        pytest.skip("the real mmcv is imported")
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").touch()
    install()
    extension, (boxes, scores) = importlib.import_module("mmcv._ext"), crowd(20, False)
    with caplog.at_level(logging.INFO, "warpgather"):
        caplog.clear()
        kept = extension.nms(boxes, scores, iou_threshold=0.3, offset=0)
    assert kept.tolist() == nms_formula(boxes, scores, 0.3, 0)
    [message] = caplog.messages
    assert message.startswith("handed back mmcv._ext.nms: ")
    assert message.endswith("runs in torchvision")


@pytest.fixture
def on_both(monkeypatch):
    """Calls a function of `mmcv.ops` twice: on the stand-ins, and on the built extension."""
    pytest.importorskip("mmcv._ext", reason="no built mmcv is installed")
    operators = importlib.import_module("mmcv.ops")

    def call(function):
        with monkeypatch.context() as patch:
            for name in ("modulated_deform_conv", "deform_conv", "nms", "roi_align"):
                patch.setattr(sys.modules[f"mmcv.ops.{name}"], "ext_module", ours)
            got = function(operators)
        return got, function(operators)

    return call


def settings_of(case):
    return case.stride, case.padding, case.dilation, case.groups, case.deform_groups


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", [*CONVOLUTIONS, "larger-offsets"])
def test_modulated_deform_conv_is_mmcvs(on_both, name, has_bias, dtype):
    case, inputs, grad = convolution(name if name in CONVOLUTIONS else "groups", dtype=dtype)
    inputs = inputs if name in CONVOLUTIONS else with_larger_offsets(inputs)

    def run(operators):
        def function(input, offset, mask, weight, bias=None):
            tensors = (input, offset, mask, weight, bias)
            return operators.modulated_deform_conv2d(*tensors, *settings_of(case))

        return output_and_gradients(function, inputs[: 4 + has_bias], grad)

    assert_close(*on_both(run), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_deform_conv_is_mmcvs(on_both, name, dtype):
    case, (input, offset, _, weight, _), grad = convolution(name, dtype=dtype)

    def run(operators):
        def function(*tensors):
            return operators.deform_conv2d(*tensors, *settings_of(case), False, 2)

        return output_and_gradients(function, [input, offset, weight], grad)

    assert_close(*on_both(run), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [-1, 0, 1, 3])
def test_roi_align_is_mmcvs(on_both, sampling_ratio, aligned, dtype):
    input, rois, grad = regions(dtype=dtype)

    def run(operators):
        layer = operators.RoIAlign((2, 3), 0.5, sampling_ratio, "avg", aligned)
        return output_and_gradients(lambda input: layer(input, rois), [input], grad)

    assert_close(*on_both(run), dtype)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2000])
def test_nms_is_mmcvs(on_both, count, is_whole, offset):
    boxes, scores = crowd(count, is_whole)

    def run(operators):
        thresholds = (tenths / 10 for tenths in range(11))
        return [operators.nms(boxes, scores, one, offset)[1].tolist() for one in thresholds]

    got, want = on_both(run)
    assert got == want


# mmcv's wrappers pass zeros, which would hide whether a gradient is added or copied.
def test_the_convolutions_write_their_buffers_as_mmcvs_do(on_both, monkeypatch):
    case, inputs, grad = convolution("groups")
    monkeypatch.setattr(torch, "zeros_like", torch.ones_like)

    def run(operators):
        def both(input, offset, mask, weight, bias):
            settings = settings_of(case)
            first = operators.deform_conv2d(input, offset, weight, *settings, False, 2)
            second = operators.modulated_deform_conv2d(input, offset, mask, weight, bias, *settings)
            return first + second

        return output_and_gradients(both, inputs, grad)

    assert_close(*on_both(run), torch.float64)


def test_roi_align_writes_its_buffers_as_mmcvs_does(on_both, monkeypatch):
    input, rois, grad = regions()
    monkeypatch.setattr(torch.Tensor, "new_zeros", torch.Tensor.new_ones)

    def run(operators):
        layer = operators.RoIAlign((2, 3), 0.5)
        return output_and_gradients(lambda input: layer(input, rois), [input], grad)

    assert_close(*on_both(run), torch.float64)

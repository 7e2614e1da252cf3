"""DCNv3, DCNv4's convolution, and InternImage's function in PyTorch."""

import importlib
import itertools
import pickle
import warnings
from pathlib import Path

import ordinary_uses
import pytest
import torch
import torch.nn.functional as F
from installing import python, warpgather, write_files
from kernel_calls import KernelCalls
from versions import is_at_least, needs

import warpgather as wg
from warpgather._accuracy import output_and_gradients
from warpgather._patching import ledger
from warpgather._patching.libraries import dcnv3
from warpgather._patching.wrapper import Wrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*custom_[bf]wd")
load = importlib.import_module
SOURCE = Path(__file__).with_name("dcn_code.py").read_text()
_COPIES = itertools.count()
WINDOW = {"kernel_size": (3, 5), "stride": (2, 1), "padding": (0, 3), "dilation": (1, 2)}
OPTIONS = (*itertools.chain(*WINDOW.values()), 2, 3, 1.5)
USUAL = (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.5)
IN_PYTORCH = ["InPyTorch", "InPyTorchAtFirst", "Holds"]
ON_EXTENSIONS = ["OnDCNv3", "OnDCNv3AtFirst", "OnDCNv4"]


@pytest.fixture
def code(install, tmp_path):
    """Imports a new copy of `dcn_code`, with one piece of its text replaced."""

    def copy(old="", new=""):
        assert old in SOURCE
        name = f"convolutions{next(_COPIES)}"
        write_files(tmp_path, {f"{name}.py": SOURCE.replace(old, new, 1)})
        importlib.invalidate_caches()
        return load(name)

    return copy


def randn(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def for_window(device, points):
    """The input, offsets, mask and the output's gradient for `OPTIONS`."""
    return randn(device, (3, 7, 6, 6), *((3, 3, 4, n) for n in (4 * points, 2 * points, 6)))


def usual(device, dtype=torch.float64, pixels=(2, 5, 6)):
    return randn(device, (2, 5, 6, 8), (*pixels, 36), (*pixels, 18), dtype=dtype)


def reference(*inputs, **flags):
    return wg.reference.dcn(*inputs, **WINDOW, offset_scale=1.5, **flags)


def unpacked(packed, groups, points):
    by_group = packed[..., : groups * 3 * points].reshape(*packed.shape[:3], groups, -1)
    return [part.flatten(3) for part in by_group.split(2 * points, 4)]


def build(module, name, device="cpu"):
    torch.manual_seed(0)
    return torch.nn.Sequential(getattr(module, name)()).to(device, torch.float64)


def image(device="cpu"):
    return torch.randn(2, 5, 6, 8, generator=torch.Generator().manual_seed(1)).double().to(device)


@pytest.mark.parametrize("remove_center", [(), (0,), (1,)], ids=["1.0", "1.1", "no center"])
def test_dcnv3s_extension(install, device, remove_center):
    install()
    extension, (*inputs, grad) = load("DCNv3"), for_window(device, 15 - sum(remove_center))
    got = [
        extension.dcnv3_forward(
            inputs[0].requires_grad_(), *inputs[1:], *OPTIONS, 2, *remove_center
        )
    ]
    got += extension.dcnv3_backward(*inputs, *OPTIONS, grad, 2, *remove_center)
    assert not any(result.requires_grad for result in got)
    want = output_and_gradients(
        lambda *inputs: reference(*inputs, remove_center=any(remove_center)), inputs, grad
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("remove_center", [False, True])
@pytest.mark.parametrize("softmax", [False, True])
def test_dcnv4s_extension_and_function(install, device, remove_center, softmax):
    install()
    points, extension = 15 - remove_center, load("DCNv4").ext
    value, packed, grad = randn(device, (3, 7, 6, 6), (3, 3, 4, 96), (3, 3, 4, 6))

    def by_formula(value, packed):
        samples = unpacked(packed, 2, points)
        return reference(value, *samples, softmax=softmax, remove_center=remove_center)

    want = output_and_gradients(by_formula, [value, packed], grad)
    packed[..., 6 * points :] = float("nan")
    flags = (int(remove_center), 8, 256, softmax)
    got = [extension.dcnv4_forward(value, packed, *OPTIONS, 2, *flags)]
    got += extension.dcnv4_backward(value, packed, *OPTIONS, 2, grad, *flags)
    torch.testing.assert_close(got, want)
    for module in () if softmax else ("", ".functions", ".functions.dcnv4_func", ".modules.dcnv4"):
        apply = load(f"DCNv4{module}").DCNv4Function.apply
        got = output_and_gradients(
            lambda *inputs, apply=apply: apply(*inputs, *OPTIONS, 2, remove_center),
            [value, packed],
            grad,
        )
        torch.testing.assert_close(got, want)


@needs("2.4")
def test_the_packed_tensor_is_read_in_place_and_its_gradient_is_written_once(install, device):
    install()
    value, packed = randn(device, (2, 5, 6, 8), (2, 5, 6, 56), dtype=torch.float32)
    apply = load("DCNv4").DCNv4Function.apply
    with torch.profiler.profile(record_shapes=True) as forward:
        output = apply(value, packed.requires_grad_(), *USUAL, 256, 0)
    grad = torch.ones_like(output)
    with torch.profiler.profile(record_shapes=True) as backward:
        torch.autograd.grad(output, packed, grad)

    def written(profile):
        writes = ("aten::copy_", "aten::fill_", "aten::cat", "aten::add", "aten::add_")
        events = (event for event in profile.events() if event.name in writes)
        return sum(torch.Size(event.input_shapes[0]).numel() for event in events)

    assert (written(forward), written(backward)) == (0, packed.numel())


@needs("2.4")
def test_the_packed_gradient_can_be_batched_and_differentiated(install):
    install()
    apply, inputs = load("DCNv4").DCNv4Function.apply, randn("cpu", (1, 2, 2, 8), (1, 2, 2, 56))
    inputs = [one.requires_grad_() for one in inputs]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        check(lambda *x: apply(*x, *USUAL, 256, 0), inputs, check_batched_grad=True, fast_mode=True)


def test_samples_for_more_pixels_than_the_output_has_are_read_flat(install, device):
    """As by either project's layer, if it is given a stride."""
    install()
    third, fourth, options = load("DCNv3"), load("DCNv4"), (3, 3, 2, 2, *USUAL[4:])
    inputs, [packed, grad] = usual(device), randn(device, (2, 5, 6, 56), (2, 3, 3, 8))

    def first(samples):
        return samples.flatten(0, 2)[:18].view(2, 3, 3, -1)

    def flat(value, *samples):
        return wg.reference.dcn(value, *map(first, samples), stride=2, padding=1, offset_scale=1.5)

    got = [third.dcnv3_forward(*inputs, *options, 256)]
    got += third.dcnv3_backward(*inputs, *options, grad, 256)
    torch.testing.assert_close(got, output_and_gradients(flat, inputs, grad))

    inputs = [inputs[0], packed]
    want = output_and_gradients(lambda v, p: flat(v, *unpacked(p, 2, 9)), inputs, grad)
    got = output_and_gradients(
        lambda *inputs: fourth.DCNv4Function.apply(*inputs, *options, 256, 0), inputs, grad
    )
    got += fourth.ext.dcnv4_backward(*inputs, *options, 256, grad, 0, 8, 256, False)
    torch.testing.assert_close(got, want + want[1:])


def test_arguments_that_do_not_fit_are_refused(install):
    install()
    third, fourth = load("DCNv3").dcnv3_forward, load("DCNv4").DCNv4Function.apply
    value, offset, mask = usual("cpu")
    with pytest.raises(RuntimeError, match=r"input must .* 8\] for 2 groups of 4 .* 6, 4\]"):
        third(value[..., :4], offset, mask, *USUAL, 256)
    with pytest.raises(RuntimeError, match=r"mask must have shape \[2, 5, 6, 18\], but .* 9\]"):
        third(value, offset, mask[..., :9], *USUAL, 256)
    with pytest.raises(RuntimeError, match=r"offset must have shape .* got \[2, 36, 5, 6\]"):
        third(value, offset.permute(0, 3, 1, 2), mask, *USUAL, 256)
    with pytest.raises(RuntimeError, match=r"offset must have shape \[2, 5, 6, 32\], but .* 36\]"):
        third(value, offset, mask, *USUAL, 256, 1)
    with pytest.raises(TypeError, match="dcnv3_forward takes 15 or 16 arguments, but got 5"):
        third(value, offset, mask, 3, 3)
    with pytest.raises(RuntimeError, match=r"offset_mask must .* 54 or more\] .* 6, 36\]"):
        fourth(value, offset, *USUAL, 256, 0)
    with pytest.raises(TypeError, match="offset_mask must be a"):
        fourth(value, None, *USUAL, 256, 0)


@pytest.mark.filterwarnings("ignore:warpgather has no")
def test_without_kernels_for_the_device_the_backward_passes_run_the_reference(install, monkeypatch):
    install()
    inputs, (packed, grad) = usual("cpu"), randn("cpu", (2, 5, 6, 56), (2, 5, 6, 8))

    def gradients():
        flags = (256, grad, 0, 8, 256, True)
        found = load("DCNv4.ext").dcnv4_backward(inputs[0], packed, *USUAL, *flags)
        return found + load("DCNv3").dcnv3_backward(*inputs, *USUAL, grad, 256, 0)

    want = gradients()
    monkeypatch.setattr("warpgather._backend.has_kernels", lambda tensor: False)
    torch.testing.assert_close(gradients(), want)


# What we use of it, for where setuptools no longer has it.
PKG_RESOURCES = """
    import types

    working_set = types.SimpleNamespace(by_key={})

    def Distribution(project_name, version):
        return types.SimpleNamespace(key=project_name.lower(), version=version)

    def get_distribution(name):
        return working_set.by_key[name.lower()]
"""


@pytest.mark.parametrize("imports", ["DCNv3, pkg_resources", "pkg_resources, DCNv3"])
def test_the_stand_in_has_a_version(tmp_path, imports):
    if importlib.util.find_spec("pkg_resources") is None:
        write_files(tmp_path, {"pkg_resources.py": PKG_RESOURCES})
    program = f"import {imports}; print(pkg_resources.get_distribution('DCNv3').version)"
    assert warpgather("run", "-c", program, cwd=tmp_path).stdout == "1.1\n"


def test_the_stand_in_needs_no_pkg_resources(tmp_path):
    program = """if True:
        import sys, warpgather
        sys.modules["pkg_resources"] = None
        warpgather.compat.install()
        import DCNv3
    """
    python("-c", program, cwd=tmp_path)


@pytest.mark.parametrize("name", ON_EXTENSIONS)
@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_an_autograd_function_gains_all_that_the_operator_has(code, install, device, name, how):
    plain, x = code(), image(device)
    uses = ["train", "infer", "deepcopy", "pickle"]
    uses += ["compile", "export", "ensemble", "per_sample_gradients"] * is_at_least("2.4")
    uses += ["checkpoint", "forward_mode", "gradient_penalty"] * is_at_least("2.10")

    class ByFormula(plain.Layer):
        def forward(self, x):
            return wg.reference.dcn(*self.inputs(x), padding=1, offset_scale=1.5)

    plain.ByFormula = ByFormula
    install() if how == "install" else None
    module = code()
    for use in uses:
        model = build(module, name, device)
        if how == "accelerate":
            assert wg.accelerate(model).replaced == ["0"]
        want = ordinary_uses.USES["train" if use == "pickle" else use]
        ordinary_uses.check(use, model, x, want(build(plain, "ByFormula", device), x))
    assert module.SEEN == {}


BUILT = """
    import torch, warpgather

    calls = []

    def convolve(input, offset, mask):
        calls.append(input.shape)
        return warpgather.reference.dcn(input, {offset}, mask, padding=1, offset_scale=1.5)

    def dcnv3_forward(*arguments):
        return convolve(*arguments[:3]).detach()

    @torch.enable_grad()
    def dcnv3_backward(*arguments):
        leaves = [one.detach().requires_grad_() for one in arguments[:3]]
        return list(torch.autograd.grad(convolve(*leaves), leaves, arguments[14]))
"""


@pytest.mark.filterwarnings("ignore:warpgather handed")
@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("is_fork", [False, True])
def test_a_built_extension_is_replaced_only_if_it_computes_the_same(
    code, install, tmp_path, device, how, is_fork
):
    write_files(tmp_path, {"DCNv3.py": BUILT.format(offset="-offset" if is_fork else "offset")})
    model, x = build(code("from DCNv4 import ext", ""), "OnDCNv3", device), image(device)
    want = ordinary_uses.train(model, x)
    install() if how == "install" else wg.accelerate(model)
    torch.testing.assert_close(ordinary_uses.train(model, x), want)
    load("DCNv3").calls.clear()
    with KernelCalls() as seen:
        torch.testing.assert_close(ordinary_uses.train(model, x), want)
    assert (len(load("DCNv3").calls), seen.counts["dcn"]) == ((2, 0) if is_fork else (0, 1))


def test_an_autograd_function_with_another_backward_pass_keeps_it(code, install):
    install()
    module = code("found[1], *(None,) * 13", "2 * found[1], *(None,) * 13")
    assert (type(module.Third), type(module.Fourth) is Wrapper) == (Wrapper, False)
    with pytest.warns(UserWarning, match="calls Fourth, but its backward pass is not the deriv"):
        wg.accelerate(build(module, "OnDCNv4"))


def test_dcnv4s_own_package_keeps_its_layer(install, tmp_path):
    files = {
        "DCNv4/__init__.py": "from .functions import DCNv4Function\nfrom .modules import DCNv4",
        "DCNv4/functions/__init__.py": "from .dcnv4_func import DCNv4Function",
        "DCNv4/functions/dcnv4_func.py": SOURCE + "DCNv4Function = Fourth",
        "DCNv4/modules/__init__.py": "from .dcnv4 import DCNv4",
        "DCNv4/modules/dcnv4.py": "from ..functions.dcnv4_func import OnDCNv4 as DCNv4",
    }
    write_files(tmp_path, files)
    install()
    package = load("DCNv4")
    assert (package.DCNv4.__name__, type(package.DCNv4Function)) == ("OnDCNv4", Wrapper)
    with KernelCalls() as calls:
        build(package, "DCNv4")(image())
    assert calls.counts["dcn"] == 1


def fresh_layer(**options):
    torch.manual_seed(0)
    return load("DCNv4").DCNv4(32, group=2, **options)


def test_the_layers_parameters_and_initial_weights(install):
    install()
    layer = fresh_layer(dw_kernel_size=5, center_feature_scale=True, output_bias=False, unknown=1)
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(32, 32, 5, groups=32)
    *_, value, output = (torch.nn.Linear(32, n, bias) for n, bias in [(56, 1), (32, 1), (32, 0)])
    want = {
        "center_feature_scale_proj_weight": torch.zeros(2, 32),
        "center_feature_scale_proj_bias": torch.zeros(2),
        "offset_mask_dw.weight": convolution.weight,
        "offset_mask_dw.bias": convolution.bias,
        "offset_mask.weight": torch.zeros(56, 32),
        "offset_mask.bias": torch.zeros(56),
        "value_proj.weight": torch.nn.init.xavier_uniform_(value.weight),
        "value_proj.bias": torch.zeros(32),
        "output_proj.weight": torch.nn.init.xavier_uniform_(output.weight),
    }
    assert [*layer.state_dict()] == [*want]
    torch.testing.assert_close(dict(layer.state_dict()), want, rtol=0, atol=0)
    assert b"warpgather" not in pickle.dumps(layer)
    assert load("DCNv4.modules.dcnv4").DCNv4 is load("DCNv4.modules").DCNv4 is type(layer)
    for channels, error in ((33, ValueError), (16, AssertionError)):
        with pytest.raises(error, match=f"multiple of 16 \\* 2, but got {channels}"):
            type(layer)(channels, group=2)


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_layers_numbers(install, device, is_plain):
    install()
    extras = {"dw_kernel_size": 3, "center_feature_scale": True, "remove_center": True}
    layer = fresh_layer(offset_scale=2, **{"without_pointwise": True} if is_plain else extras)
    layer, shape = layer.to(device, torch.float64), (4, 4) if is_plain else (2, 8)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)

    def by_formula(x):
        value = query = x.view(3, *shape, 32)
        if not is_plain:
            value = layer.value_proj(value)
            query = layer.offset_mask_dw(query.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        samples = unpacked(layer.offset_mask(query), 2, 8 + is_plain)
        options = {"padding": 1, "offset_scale": 2, "remove_center": not is_plain}
        output = wg.reference.dcn(value, *samples, **options)
        if not is_plain:
            scale = (layer.center_feature_scale_proj_weight, layer.center_feature_scale_proj_bias)
            share = F.linear(output, *scale).sigmoid()[..., None].expand(3, *shape, 2, 16)
            output = layer.output_proj(torch.lerp(output, value, share.flatten(3)))
        return output.flatten(1, 2)

    def run(x):
        return layer(x) if is_plain else layer(x, shape)

    x, grad = randn(device, (3, 16, 32), (3, 16, 32))
    want = output_and_gradients(by_formula, [x], grad)
    torch.testing.assert_close(output_and_gradients(run, [x], grad), want)
    if is_at_least("2.4"):
        torch.compiler.reset()
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(output_and_gradients(compiled, [x], grad), want)
    report = "warpgather replaced 0 deformable convolution layer(s); 1 already ran on it."
    assert str(wg.accelerate(layer)) == report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_PYTORCH)
def test_the_function_in_pytorch_gives_the_same_result_in_each_use(code, install, device, name):
    module, x = code(), image(device)
    wanted = {
        use: ordinary_uses.without(use, lambda: build(module, name, device), x)
        for use in ordinary_uses.USES
    }
    wanted = {use: want for use, want in wanted.items() if want is not None}
    assert len(wanted) >= (17 if is_at_least("2.10") else 8)
    for use, want in wanted.items():
        model = build(module, name, device)
        assert str(wg.accelerate(model)) == "warpgather replaced 1 deformable convolution layer(s)."
        ordinary_uses.check(use, model, x, want)
    install()
    for use, want in wanted.items():
        ordinary_uses.check(use, build(module, name, device), x, want)


@pytest.fixture
def core(code, install):
    install()
    return code().core


def reasons_for(function):
    place = f"{function.__module__}.{function.__name__}"
    return [reason for kind, at, reason in ledger._known if at == place and reason]


def test_other_windows(core, device):
    for options, center in (((2, 5, 2, 1, 3, 3, 1, 2), 0), ((5, 5, 1, 3, 2, 2, 2, 1), True)):
        options = (*options, 2, 3, 2)
        inputs = [x.to(device).double() for x in dcnv3._data((2, 9, 8), options, center)]
        with KernelCalls() as calls:
            got = core(*inputs, *options, center)
        torch.testing.assert_close(got, core.__wrapped__(*inputs, *options, center))
        assert (calls.counts["dcn"], calls.theirs) == (1, 0)


@pytest.mark.filterwarnings("ignore:warpgather handed")
def test_its_quirks_are_kept(core, device):
    inputs, swapped = usual(device, pixels=(2, 3, 8)), (3, 3, 1, 1, 2, 0, *USUAL[6:], 0)
    torch.testing.assert_close(
        core(*inputs, *swapped), wg.reference.dcn(*inputs, padding=(0, 2), offset_scale=1.5)
    )
    with pytest.raises(ValueError, match="no center"):
        core(*usual(device), 2, 5, *USUAL[2:], 1)
    assert reasons_for(core) == [
        "its two paddings differ, or it removes the center of no odd square"
    ]


@pytest.mark.filterwarnings("ignore:warpgather handed")
def test_other_calls_go_back_to_it(core):
    (value, offset, mask), scale = usual("cpu"), torch.tensor(1.5, requires_grad=True)
    want = core(value, offset, mask, *USUAL, 0)
    with KernelCalls() as calls:
        torch.testing.assert_close(core(value, offset, mask.flatten(), *USUAL, 0), want)
        assert core(value, offset, mask, *USUAL[:-1], scale, 0).requires_grad
        with pytest.raises(RuntimeError):  # Its grid is in float32.
            core(*usual("cpu", torch.bfloat16), *USUAL, 0)
        with pytest.raises(TypeError, match="remove_center"):
            core(value, offset, mask, *USUAL)
    assert (calls.of_warpgather, len(reasons_for(core))) == (0, 4)


@needs("2.4")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_wide_mask", [False, True])
def test_under_autocast_it_returns_float32(core, device, dtype, has_wide_mask):
    value, offset, mask = usual(device, dtype)
    inputs = (value, offset, mask.float() if has_wide_mask else mask, *USUAL, 0)
    with torch.autocast(device.type, dtype):
        want = core.__wrapped__(*inputs)
        with KernelCalls() as calls:
            got = core(*inputs)
    assert (got.dtype, calls.counts["dcn"]) == (torch.float32, 1)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@needs("2.4")
def test_a_fork_that_works_in_16_bits_keeps_its_dtype(code, install, device):
    install()
    core = code("(maps, grid,", "(maps, grid.to(maps.dtype),").core
    inputs = usual(device, torch.bfloat16)
    assert torch.equal(core(*inputs, *USUAL, 0), wg.dcn(*inputs, padding=1, offset_scale=1.5))


@needs("2.4")
def test_it_compiles_whole_for_any_sizes(core, install):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: core(*x, *USUAL, 0), fullgraph=True, backend="aot_eager")
    for height in (3, 4, 5):
        inputs = [one[:, :height].clone() for one in usual("cpu")]
        torch.testing.assert_close(compiled(*inputs), core.__wrapped__(*inputs, *USUAL, 0))
    assert reasons_for(core) == []


UNKNOWN = "does not compute DCNv3"
FORKS = {
    "points by row": (
        "across.repeat_interleave(kernel_h), down.repeat(kernel_w)",
        "across.repeat(kernel_h), down.repeat_interleave(kernel_w)",
        UNKNOWN,
    ),
    "y before x": ("(*samples, 2))", "(*samples, 2).flip(-1))", UNKNOWN),
    "unscaled points": ("2)) * offset_scale", "2) * offset_scale)", UNKNOWN),
    "aligned corners": ("align_corners=False", "align_corners=True", UNKNOWN),
    "the border": ("align_corners=False", "align_corners=False, padding_mode='border'", UNKNOWN),
    "softmax": ("mask.reshape(samples)", "mask.reshape(samples).softmax(4)", UNKNOWN),
    "detached offsets": ("+ offset.", "+ offset.detach().", UNKNOWN),
    "clamped offsets": ("+ offset.", "+ offset.clamp(-6, 6).", UNKNOWN),
    "pruned weights": ("weights[:, None]", "F.hardshrink(weights, 1e-9)[:, None]", UNKNOWN),
    "one stride": ("kernel_w, stride_w, d", "kernel_w, stride_h, d", UNKNOWN),
    "five groups": (".sum(3)", ".sum(3) * (2 if group == 5 else 1)", UNKNOWN),
    "large maps": (".sum(3)", ".sum(3) * (2 if width > 500 else 1)", "the number 500"),
    "dropout": (".sum(3)", ".sum(3); sums = F.dropout(sums, 0.0)", "side effect"),
}


@pytest.mark.parametrize("fork", FORKS)
def test_a_fork_is_left_alone(code, install, fork):
    *change, reason = FORKS[fork]
    module = code(*change)
    model = build(module, "InPyTorch")
    want = model(image())
    with pytest.warns(UserWarning, match=f"left 0 alone: it calls core, but .*{reason}"):
        assert wg.accelerate(model).replaced == []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        install()
    assert reason in reasons_for(module.core)[0]
    assert torch.equal(model(image()), want)


def test_a_fork_that_removes_another_point_gets_those_calls_back(code, install):
    install()
    core = code("[: len(points) // 2], points[len(points) // 2 + 1 :]", "[1:]").core
    value, offset, mask = usual("cpu")
    with KernelCalls() as calls, pytest.warns(UserWarning, match="else with these options"):
        core(value, offset, mask, *USUAL, 0), core(value, offset[..., 4:], mask[..., 2:], *USUAL, 1)
    assert (calls.counts["dcn"], calls.theirs) == (1, 1)


def test_a_report_of_attention_and_convolutions(code, project):
    model = torch.nn.ModuleList([project().research_code.CallsGlobal(), code().InPyTorch()])
    assert "2 deformable attention or deformable convolution layer(s)" in str(wg.accelerate(model))


def test_the_summary_of_a_run(tmp_path):
    layers = "InPyTorch(), OnDCNv3(), OnDCNv4()"
    program = f"from model import *\nnn.Sequential({layers})(torch.ones(1, 3, 3, 8))"
    write_files(tmp_path, {"model.py": SOURCE, "train.py": program})
    summary = warpgather("run", "train.py", cwd=tmp_path).stderr.partition("summary\n")[2]
    ran = [f"  ran model.{name} on its kernels" for name in ("Fourth", "Third", "core")]
    assert summary.splitlines() == ran

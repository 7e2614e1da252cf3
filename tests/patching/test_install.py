"""How `compat.install` gets along with packages that are there, broken or missing."""

import copy
import importlib
import logging
import sys

import pytest
import torch
from installing import python, write_files
from kernel_calls import KernelCalls
from test_extensions import (
    aggregation,
    attention,
    reference_aggregation,
    reference_attention,
    through,
)
from versions import zip_equal

import warpgather as wg
from warpgather._patching import ledger
from warpgather._patching.wrapper import Wrapper

load = importlib.import_module


def test_it_does_nothing_until_called_and_imports_nothing_when_called(tmp_path):
    program = """if True:
        import importlib.util, sys, torch
        hooks = list(sys.meta_path)
        import warpgather as wg
        assert sys.meta_path == hooks
        assert importlib.util.find_spec("MultiScaleDeformableAttention") is None
        before = set(sys.modules)
        wg.compat.install(), wg.compat.install()
        assert len(sys.meta_path) == len(hooks) + 1
        new = {name.partition(".")[0] for name in sys.modules.keys() - before}
        files = {name: getattr(sys.modules[name], "__file__", "") for name in new - {"warpgather"}}
        assert not any("site-packages" in file for file in files.values()), files
        import MultiScaleDeformableAttention
    """
    assert python("-c", program, cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("is_late", [False, True])
def test_the_rest_of_a_real_package_stays(install, tmp_path, is_late, caplog):
    write_files(
        tmp_path,
        {
            "mmcv/__init__.py": "version = 2",
            "mmcv/_ext.py": "nms = ms_deform_attn_forward = get_compiler_version = 'real'",
            "mx_driving/__init__.py": "from .boxes import overlap",
            "mx_driving/boxes.py": "overlap = 'real'",
        },
    )
    if is_late:
        load("mmcv._ext"), load("mx_driving")
    with caplog.at_level(logging.INFO, "warpgather"):
        install()
        extension, library = load("mmcv._ext"), load("mx_driving")
    assert (extension.nms, extension.get_compiler_version, library.overlap) == ("real",) * 3
    assert not hasattr(extension, "roi_align")
    assert extension.__loader__.get_source("mmcv._ext").startswith("nms")
    assert "replaced mmcv._ext: ms_deform_attn_forward, ms_deform_attn_backward" in caplog.messages
    inputs, _ = attention("cpu")
    want = reference_attention(*inputs)
    torch.testing.assert_close(extension.ms_deform_attn_forward(*inputs, im2col_step=64), want)
    torch.testing.assert_close(library.multi_scale_deformable_attn(*inputs), want)


def test_an_extension_that_does_not_load_is_stood_in_for(install, tmp_path):
    (tmp_path / "MultiScaleDeformableAttention.so").write_text("built for another PyTorch")
    install()
    with pytest.warns(UserWarning, match=r"MultiScaleDeformableAttention did not load \(ImportE"):
        extension = load("MultiScaleDeformableAttention")
    inputs, _ = attention("cpu")
    want = reference_attention(*inputs)
    torch.testing.assert_close(extension.ms_deform_attn_forward(*inputs, 64), want)


def test_a_package_that_does_not_load_keeps_its_submodules_and_tells_why(install, tmp_path):
    files = {"mx_driving/__init__.py": "import an_npu_driver", "mx_driving/boxes.py": "sides = 4"}
    write_files(tmp_path, files)
    install()
    with pytest.raises(ModuleNotFoundError, match="an_npu_driver"):
        load("mx_driving")
    install(stand_in=["mx_driving"])
    with pytest.warns(UserWarning, match="mx_driving did not load"):
        library = load("mx_driving")
    assert load("mx_driving.boxes").sides == 4
    assert callable(library.fused.npu_deformable_aggregation)
    with pytest.raises(AttributeError, match=r"not replace mx_driving\.voxelize.*an_npu_driver"):
        _ = library.voxelize


def test_a_bare_folder_of_the_same_name_is_no_obstacle(install, tmp_path):
    write_files(tmp_path, {"DCNv4/notes.py": "pages = 3"})
    install()
    assert load("DCNv4.notes").pages == 3
    assert load("DCNv4").FlashDeformAttn.__name__ == "FlashDeformAttn"


def test_errors_of_modules_that_are_only_edited_come_through(install, tmp_path):
    write_files(tmp_path, {"functions/ms_deform_attn_func.py": "grid_sample = 1 / 0"})
    install(stand_in=["tileops"])
    with pytest.raises(ZeroDivisionError):
        load("functions.ms_deform_attn_func")
    for name in ("functions.other", "tileops.ops.gemm", "zoo.dfine.utils"):
        with pytest.raises(ModuleNotFoundError):
            load(name)
    assert "functions.ms_deform_attn_func" not in sys.modules


def test_a_stand_in_can_be_reloaded(install):
    install()
    module = importlib.reload(load("GeometricKernelAttention"))
    assert callable(module.geometric_kernel_attn_cuda_forward)


@pytest.mark.parametrize("package", ["mx_driving", "tileops.ops"])
def test_a_package_of_which_we_have_a_part_leaves_a_program_its_fallback(install, package):
    install()
    with pytest.raises(ModuleNotFoundError):
        load(package)
    assert importlib.util.find_spec(package.partition(".")[0]) is None
    install(stand_in=[package.partition(".")[0]])
    assert load(package)


@pytest.mark.parametrize("names", [["mmcv"], "tileops"], ids=str)
def test_an_unknown_stand_in(install, names):
    with pytest.raises(ValueError, match=r"stand_in must be a list .*'tileops'\], but got"):
        install(stand_in=names)


def test_detrex_finds_its_extension(install, tmp_path):
    layers = """
        try:
            from detrex import _C
        except ImportError:
            _C = None
    """
    write_files(
        tmp_path, {"detrex/__init__.py": "from . import layers", "detrex/layers.py": layers}
    )
    install()
    inputs, _ = attention("cpu")
    got = load("detrex").layers._C.ms_deform_attn_forward(*inputs, 64)
    torch.testing.assert_close(got, reference_attention(*inputs))


def test_yosos_repository_compiles_nothing(install):
    install()
    from torch.utils import cpp_extension

    built = cpp_extension.load("fast_lsh_cumulation", ["missing.cu"], verbose=True)
    assert built is load("fast_lsh_cumulation")
    with pytest.raises(TypeError, match="sources"):
        cpp_extension.load("another_extension")


def test_tileops_knows_our_kernels_as_its_own(install, tmp_path):
    files = {f"tileops/{name}__init__.py": "" for name in ("", "kernels/")}
    files["tileops/kernels/kernel_base.py"] = "import abc\nclass Kernel(abc.ABC): pass"
    write_files(tmp_path, files)
    install()
    base = load("tileops.kernels.kernel_base").Kernel
    assert issubclass(load("tileops.kernels").MaxPool2dKernel, base)


BUILT = """
    import torch, warpgather

    calls = []

    def attend(value, shapes, starts, locations, weights):
        calls.append(value.shape)
        inputs = (value, shapes, {locations}, weights)
        return warpgather.reference.ms_deform_attn(*inputs, level_start_index=starts)

    @torch.compiler.disable
    def ms_deform_attn_forward(*arguments):
        return attend(*arguments[:5]).detach()

    @torch.compiler.disable
    @torch.enable_grad()
    def ms_deform_attn_backward(value, shapes, starts, locations, weights, gradient, step):
        leaves = [one.detach().requires_grad_() for one in (value, locations, weights)]
        output = attend(leaves[0], shapes, starts, *leaves[1:])
        return list(torch.autograd.grad(output, leaves, gradient))
"""


@pytest.mark.filterwarnings("ignore:warpgather handed")
@pytest.mark.parametrize("how", ["accelerate", "install"])
@pytest.mark.parametrize("first_call", ["eager", "compiled"])
@pytest.mark.parametrize("is_fork", [False, True])
def test_a_built_extension_is_replaced_only_if_it_computes_the_same(
    install, project, tmp_path, device, how, first_call, is_fork
):
    source = BUILT.format(locations="locations.flip(-1)" if is_fork else "locations")
    write_files(tmp_path, {"MultiScaleDeformableAttention.py": source})
    x = torch.randn(2, 41, 8, dtype=torch.float64, device=device)

    def results(layer):
        output = layer(x)
        return output, torch.autograd.grad(output.sin().sum(), [*layer.parameters()])

    def build():
        code = project().research_code
        torch.manual_seed(0)
        return code.CallsExtension().to(device, torch.float64)

    want = results(build())
    install() if how == "install" else None
    layer = build()
    wg.accelerate(layer) if how == "accelerate" else None
    if first_call == "compiled":
        torch.compiler.reset()
        torch.testing.assert_close(results(torch.compile(layer, backend="eager")), want)
    torch.testing.assert_close(results(layer), want)
    calls = load("MultiScaleDeformableAttention").calls
    calls.clear()
    with KernelCalls() as seen:
        torch.testing.assert_close(results(layer), want)
    assert (len(calls), seen.ours) == ((2, 0) if is_fork else (0, 1))


@pytest.fixture
def function(install, project):
    """As mmcv's, it casts the samples to the value's dtype."""
    install()
    return project().research_code.MSDeformAttnFunction


def test_an_autograd_function_no_longer_rounds_the_locations(function, device):
    inputs, _ = attention(device, torch.float32)
    inputs[0] = inputs[0].bfloat16()
    value, shapes, starts, *samples = inputs
    want = wg.ms_deform_attn(value, shapes, *samples, level_start_index=starts)
    assert torch.equal(function.apply(*inputs, 64), want)
    assert not torch.equal(function._original.apply(*inputs, 64), want)
    assert copy.deepcopy(function) is function
    assert issubclass(function, torch.autograd.Function)


@pytest.mark.parametrize("slot", [0, 3, 4])
def test_an_autograd_function_still_takes_one_tensor_in_float64(function, slot):
    inputs, _ = attention("cpu", torch.float32)
    inputs[slot] = inputs[slot].double()
    torch.testing.assert_close(function.apply(*inputs, 64), function._original.apply(*inputs, 64))


def test_a_subclass_of_an_autograd_function_keeps_its_own_forward(function):
    class Doubled(function):
        @staticmethod
        def forward(ctx, *inputs):
            return 2 * function.forward(ctx, *inputs)

    inputs, _ = attention("cpu")
    torch.testing.assert_close(Doubled.apply(*inputs, 64), 2 * reference_attention(*inputs))


def test_a_patch_of_an_autograd_function_is_kept(function):
    forward, (inputs, _) = function.forward, attention("cpu")
    function.forward = staticmethod(lambda *arguments: 2 * forward(*arguments))
    torch.testing.assert_close(function.apply(*inputs, 64), 2 * reference_attention(*inputs))


AGGREGATION = """
    import torch
    from . import deformable_aggregation_ext as extension, deformable_aggregation_with_depth_ext

    class Aggregate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, shapes, starts, locations, weights):
            inputs = (features.float(), shapes, starts, locations.float(), weights.float())
            ctx.save_for_backward(*inputs)
            return extension.deformable_aggregation_forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            buffers = [torch.zeros_like(ctx.saved_tensors[slot]) for slot in (0, 3, 4)]
            extension.deformable_aggregation_backward(*ctx.saved_tensors, gradient, *buffers)
            return buffers[0], None, None, *buffers[1:]

        @staticmethod
        def feature_maps_format(feature_maps, inverse=False):
            return "the second version's own"

    def feature_maps_format(feature_maps, inverse=False):
        if inverse:
            areas = feature_maps[1][0].prod(1).tolist()
            scales = feature_maps[0].unflatten(1, (-1, sum(areas))).split(areas, 2)
            sizes = feature_maps[1][0].tolist()
            return [[one.unflatten(2, size).movedim(4, 2) for one, size in zip(scales, sizes)]]
        if isinstance(feature_maps[0], list):
            parts = zip(*map(feature_maps_format, feature_maps))
            return [torch.cat(part, axis) for part, axis in zip(parts, (1, 0, 0))]
        table = torch.cat([maps.flatten(3) for maps in feature_maps], 3)
        table = table.transpose(-1, -2).flatten(1, 2)
        cameras = feature_maps[0].shape[1]
        shapes = torch.tensor([[maps.shape[3:] for maps in feature_maps]] * cameras)
        areas = shapes.prod(2)
        return [table, shapes, areas.flatten().cumsum(0).view_as(areas) - areas]
"""


@pytest.fixture
def sparse4d(install, tmp_path):
    write_files(tmp_path, {"agents/ops/aggregation.py": AGGREGATION})
    install()
    return load("agents.ops.aggregation")


def test_sparse4ds_autograd_function(sparse4d, device):
    assert isinstance(sparse4d.Aggregate, Wrapper)
    assert sparse4d.Aggregate.feature_maps_format([]) == "the second version's own"
    inputs, _ = aggregation(device, torch.float16)
    output = sparse4d.Aggregate.apply(inputs[0].requires_grad_(), *inputs[1:])
    with KernelCalls() as calls:
        output.sum().backward()
    assert (calls.counts["_deformable_aggregation_gradients"], calls.counts["add_"]) == (1, 0)
    widened = [item.float() if item.is_floating_point() else item for item in inputs]
    torch.testing.assert_close(output, reference_aggregation(*widened))


def test_a_table_for_each_camera_and_no_anchors(sparse4d, device):
    """As in Sparse4D v2 and SparseDriveV2."""
    shapes, starts = (torch.tensor(one, device=device) for one in ([(5, 7), (3, 2)], [0, 35]))
    features, locations = torch.randn(2, 3, 41, 8).to(device), torch.rand(2, 9, 3, 2).to(device)
    inputs = [
        features,
        shapes,
        starts,
        1.2 * locations - 0.1,
        torch.randn(2, 9, 3, 2, 4).to(device),
    ]

    def camera_by_camera(features, shapes, starts, locations, weights):
        cameras = zip_equal(features.unbind(1), locations.split(1, 2), weights.split(1, 2))
        return sum(
            reference_aggregation(
                table, shapes[None], starts[None], *(x[:, :, None] for x in samples)
            )
            for table, *samples in cameras
        )

    gradient = torch.randn(2, 9, 8, device=device)
    want = through(camera_by_camera, inputs, gradient)
    for function in (sparse4d.Aggregate, sparse4d.Aggregate._original):
        with KernelCalls() as calls:
            torch.testing.assert_close(through(function.apply, inputs, gradient), want)
        assert calls.of_warpgather == 2


def test_sparse4ds_format_keeps_its_starts_for_cameras_of_two_sizes(sparse4d):
    groups = [[torch.randn(1, 2, 3, 4, 6)], [torch.randn(1, 1, 3, 2, 3)]]
    assert sparse4d.feature_maps_format(groups)[2].flatten().tolist() == [0, 24, 0]
    torch.testing.assert_close(
        sparse4d.feature_maps_format(groups[0]), wg.feature_maps_format(groups[0])
    )
    assert ("ran", "agents.ops.aggregation.feature_maps_format", "") in ledger._known


def test_another_format_of_feature_maps_is_left_alone(install, tmp_path):
    source = "def feature_maps_format(feature_maps, inverse=False): return 'spatial_shapes'"
    write_files(tmp_path, {"projects/mmdet3d_plugin/ops.py": source})
    install()
    with pytest.warns(UserWarning, match="feature_maps_format alone"):
        assert load("projects.mmdet3d_plugin.ops").feature_maps_format("maps") == "spatial_shapes"

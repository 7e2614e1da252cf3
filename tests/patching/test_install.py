"""How `compat.install` gets along with packages that are there, broken or missing."""

import copy
import importlib
import logging
import sys
from pathlib import Path

import pytest
import research_code
import torch
from installing import python, write_files
from kernel_calls import KernelCalls
from test_extensions import aggregation, attention, reference_aggregation, reference_attention

import warpgather as wg
from warpgather._samplers.wrappers import Wrapper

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
        assert new - sys.stdlib_module_names == {"warpgather"}, new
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
    write_files(tmp_path, {"functions/ms_deform_attn_func.py": "1 / 0"})
    install()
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


@pytest.fixture
def mmcv_module(install, tmp_path):
    source = Path(research_code.__file__).read_text()
    write_files(tmp_path, {"mmcv/__init__.py": "", "mmcv/ops/multi_scale_deform_attn.py": source})
    install()
    return load("mmcv.ops.multi_scale_deform_attn")


def test_mmcvs_function_no_longer_rounds_the_locations(mmcv_module, device):
    inputs, _ = attention(device, torch.float32)
    inputs[0] = inputs[0].bfloat16()
    value, shapes, starts, *samples = inputs
    want = wg.ms_deform_attn(value, shapes, *samples, level_start_index=starts)
    function = mmcv_module.MultiScaleDeformableAttnFunction
    assert torch.equal(function.apply(*inputs, 64), want)
    assert not torch.equal(mmcv_module.MSDeformAttnFunction.apply(*inputs, 64), want)
    assert copy.deepcopy(function) is function


@pytest.mark.parametrize("slot", [0, 3, 4])
def test_mmcvs_function_still_takes_one_tensor_in_float64(mmcv_module, slot):
    inputs, _ = attention("cpu", torch.float32)
    inputs[slot] = inputs[slot].double()
    torch.testing.assert_close(
        mmcv_module.MultiScaleDeformableAttnFunction.apply(*inputs, 64),
        mmcv_module.MSDeformAttnFunction.apply(*inputs, 64),
    )


def test_a_subclass_of_mmcvs_function_keeps_its_own_forward(mmcv_module):
    base = mmcv_module.MultiScaleDeformableAttnFunction

    class Doubled(base):
        @staticmethod
        def forward(ctx, *inputs):
            return 2 * base.forward(ctx, *inputs)

    inputs, _ = attention("cpu")
    torch.testing.assert_close(Doubled.apply(*inputs, 64), 2 * reference_attention(*inputs))


SPARSE4D = {
    "projects/mmdet3d_plugin/ops/__init__.py": """
        import warpgather
        from .deformable_aggregation import DeformableAggregationFunction

        calls = []

        def feature_maps_format(feature_maps, inverse=False):
            calls.append(inverse)
            return warpgather.feature_maps_format(feature_maps, inverse)
        """,
    "projects/mmdet3d_plugin/ops/deformable_aggregation.py": """
        import torch
        from . import deformable_aggregation_ext

        class DeformableAggregationFunction(torch.autograd.Function):
            @staticmethod
            def forward(
                ctx, mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights
            ):
                return deformable_aggregation_ext.deformable_aggregation_forward()
        """,
}


def test_sparse4ds_package(install, tmp_path, device):
    write_files(tmp_path, SPARSE4D)
    install()
    ops = load("projects.mmdet3d_plugin.ops")
    assert isinstance(ops.DeformableAggregationFunction, Wrapper)
    inputs, _ = aggregation(device, torch.float16)
    output = ops.DeformableAggregationFunction.apply(inputs[0].requires_grad_(), *inputs[1:])
    with KernelCalls() as calls:
        output.sum().backward()
    assert (calls.counts["_deformable_aggregation_gradients"], calls.counts["add_"]) == (1, 0)
    widened = [item.float() if item.is_floating_point() else item for item in inputs]
    torch.testing.assert_close(output, reference_aggregation(*widened))

    ops.calls.clear()
    assert ops.feature_maps_format([torch.zeros(1, 2, 3, 4, 5)])[0].shape == (1, 40, 3)
    assert ops.calls == []


def test_another_format_of_feature_maps_is_left_alone(install, tmp_path):
    source = "def feature_maps_format(feature_maps, inverse=False): return feature_maps"
    write_files(tmp_path, {"projects/mmdet3d_plugin/ops.py": source})
    install()
    with pytest.warns(UserWarning, match="feature_maps_format alone"):
        assert load("projects.mmdet3d_plugin.ops").feature_maps_format("maps") == "maps"

"""The stand-ins for the compiled extensions of mmdet3d 0.x."""

import importlib.util

import pytest
from installing import write_files

load = importlib.import_module


def write_mmdet3d(folder, version, files):
    package = {"__init__.py": f"__version__ = {version!r}", "ops/__init__.py": "", **files}
    write_files(folder / "mmdet3d", package)


def test_extensions_that_are_not_built_import_and_raise_when_called(install, tmp_path):
    files = {
        "ops/knn/__init__.py": "from . import knn_ext",
        "ops/voxel/__init__.py": "from .voxel_layer import hard_voxelize",
    }
    write_mmdet3d(tmp_path, "0.17.1", files)
    install()
    with pytest.raises(NotImplementedError, match=r"knn_ext\.knn_wrapper.*not installed"):
        load("mmdet3d.ops.knn").knn_ext.knn_wrapper()
    with pytest.raises(NotImplementedError, match=r"voxel_layer\.hard_voxelize.*not installed"):
        load("mmdet3d.ops.voxel").hard_voxelize()


def test_a_built_extension_stays_as_it_is(install, tmp_path):
    files = {"ops/knn/__init__.py": "", "ops/knn/knn_ext.py": "knn_wrapper = 'real'"}
    write_mmdet3d(tmp_path, "0.17.1", files)
    install()
    extension = load("mmdet3d.ops.knn.knn_ext")
    assert extension.knn_wrapper == "real"
    assert not hasattr(extension, "other")


@pytest.mark.parametrize("is_late", [False, True])
def test_version_1_gains_no_module(install, tmp_path, is_late):
    write_mmdet3d(tmp_path, "1.4.0", {"ops/spconv/__init__.py": ""})
    if is_late:
        load("mmdet3d")
    install()
    assert importlib.util.find_spec("mmdet3d.ops.spconv.sparse_conv_ext") is None


def test_a_missing_mmdet3d_stays_missing(install):
    if importlib.util.find_spec("mmdet3d"):
        pytest.skip("mmdet3d is installed")
    install()
    with pytest.raises(ModuleNotFoundError, match="'mmdet3d'"):
        load("mmdet3d.ops.knn.knn_ext")

"""Runs at the start of each Python process under `warpgather run`, whatever its version.

It imports warpgather only once the program imports PyTorch, a module that warpgather replaces, or
ONNX Runtime where that needs our nodes. Helper processes stay light, and a script can still set
variables that PyTorch reads once.
"""

import atexit
import importlib.machinery
import importlib.util
import itertools
import os
import re
import sys
from typing import Any

import warpgather_sources
import warpgather_summary as summary

_ONNX = os.environ.get("WARPGATHER_RUN_ONNX")


class _Trigger:
    def __init__(self, watched: str) -> None:
        self._watched = re.compile(watched)
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._is_busy or name.partition(".")[0] == "warpgather":
            return None
        if name == "torch" or (name == "onnxruntime" and _ONNX == "fused"):
            return self._spec_that_installs(name)
        if not self._watched.match(name) and not warpgather_sources.may_sample(
            importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return None
        finder = self._install()
        return finder and finder.find_spec(name, path, target)

    def _spec_that_installs(self, name: str) -> Any:
        self._is_busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_busy = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: Any) -> None:
            del loader.exec_module
            self._is_busy = True
            run(module)
            self._install()

        loader.exec_module = exec_module
        return spec

    def _install(self) -> Any:
        self._is_busy = True
        try:
            from warpgather._patching import finder
        except Exception as error:
            summary.add(summary.LEFT_ALONE, sys.executable, f"it cannot import warpgather: {error}")
            return None
        stand_in = os.environ.get("WARPGATHER_RUN_STAND_IN", "").split()
        return finder.install(stand_in, _ONNX)


def _finish(owner: int, folder: str) -> None:
    if os.getpid() == owner:
        summary.finish(folder)


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # This folder stays on the path, from which some launchers make their workers' PYTHONPATH.
    later = itertools.takewhile(lambda folder: os.path.abspath(folder) != here, reversed(sys.path))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", list(later)[::-1])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "WARPGATHER_RUN_WATCHED" in os.environ:
    sys.meta_path.insert(0, _Trigger(os.environ["WARPGATHER_RUN_WATCHED"]))
    if os.environ.get("WARPGATHER_RUN_OWNER") == str(os.getpid()):
        atexit.register(_finish, os.getpid(), os.environ[summary.FOLDER_VARIABLE])
_run_the_hidden_sitecustomize()

"""Runs at the start of each Python process under `warpgather run`.

It imports warpgather, and so PyTorch, only when the program first asks for a module that warpgather
replaces. Helper processes stay light, and a script can still set variables that PyTorch reads once.
"""

import atexit
import importlib.machinery
import importlib.util
import itertools
import os
import re
import shutil
import sys
import tempfile
from typing import Any

_WATCHED_VARIABLE = "WARPGATHER_RUN_WATCHED"
_SAID_VARIABLE = "WARPGATHER_RUN_SAID"


class _Trigger:
    def __init__(self, watched: str) -> None:
        self._watched = re.compile(watched)
        self.has_fired = self.has_failed = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self.has_fired or not self._watched.match(name):
            return None
        self.has_fired = True
        try:
            from warpgather.compat import _finder
        except ImportError as error:
            _say(f"{sys.executable} runs without it, because importing it failed: {error}")
            self.has_failed = True
            return None
        return _finder.installed().find_spec(name, path, target)


def _say(message: str) -> None:
    print(f"warpgather: {message}", file=sys.stderr, flush=True)


def _finish(trigger: _Trigger, folder: str, owner: int) -> None:
    if os.getpid() != owner or not os.path.isdir(folder):
        return
    if not os.listdir(folder) and not trigger.has_failed:
        _say("nothing matched: the program imported nothing that warpgather replaces")
    shutil.rmtree(folder, ignore_errors=True)


def _watch(watched: str) -> None:
    trigger = _Trigger(watched)
    sys.meta_path.insert(0, trigger)
    if _SAID_VARIABLE not in os.environ:
        folder = os.environ[_SAID_VARIABLE] = tempfile.mkdtemp(prefix="warpgather-")
        atexit.register(_finish, trigger, folder, os.getpid())


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # This folder stays on the path, from which some launchers make their workers' PYTHONPATH.
    later = itertools.takewhile(lambda folder: os.path.abspath(folder) != here, reversed(sys.path))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", list(later)[::-1])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if _WATCHED_VARIABLE in os.environ:
    _watch(os.environ[_WATCHED_VARIABLE])
_run_the_hidden_sitecustomize()

import importlib
import itertools
from pathlib import Path

import forks
import pytest
import research_code
from installing import write_files

from warpgather._patching.samplers import trials

# torch.compile remembers modules by their names.
_PROJECTS = itertools.count()
_LAYOUTS = {}


class _Project:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, module):
        return importlib.import_module(f"{self.__name__}.{module}")


@pytest.fixture(autouse=True)
def tried(monkeypatch):
    """The results of earlier tests' trials. Trying all forks again would take three seconds."""
    layouts_of = trials.layouts_of

    def remembering(function, *reading):
        key = (function.__module__.rpartition(".")[2], function.__qualname__)
        if key[0] not in ("research_code", "forks"):
            return layouts_of(function, *reading)
        if key not in _LAYOUTS:
            _LAYOUTS[key] = layouts_of(function, *reading)
        return _LAYOUTS[key]

    monkeypatch.setattr(trials, "layouts_of", remembering)
    return _LAYOUTS


@pytest.fixture
def project(install, tmp_path):
    """Gives new copies of `research_code` and `forks`, under names that mean nothing."""

    def load():
        name = f"project{next(_PROJECTS)}"
        code, changed = (Path(module.__file__).read_text() for module in (research_code, forks))
        changed = changed.replace("import research_code", "from . import research_code")
        changed = changed.replace("from research_code", "from .research_code")
        write_files(tmp_path, {f"{name}/research_code.py": code, f"{name}/forks.py": changed})
        importlib.invalidate_caches()
        return _Project(name)

    return load

import importlib
import itertools
from pathlib import Path

import forks
import pytest
import research_code
import research_layers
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
    """Gives new copies of the research code, under names that mean nothing. `edit` takes and
    returns the text of `research_layers`."""

    def load(edit=str):
        name = f"project{next(_PROJECTS)}"
        for module in (research_code, forks, research_layers):
            text = Path(module.__file__).read_text()
            text = text.replace("import research_code", "from . import research_code")
            text = text.replace("from research_code", "from .research_code")
            text = edit(text) if module is research_layers else text
            write_files(tmp_path, {f"{name}/{module.__name__}.py": text})
        importlib.invalidate_caches()
        return _Project(name)

    return load

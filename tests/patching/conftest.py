import importlib
import itertools
from pathlib import Path

import forks
import pytest
import research_code
from installing import write_files

# torch.compile remembers modules by their names.
_PROJECTS = itertools.count()


class _Project:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, module):
        return importlib.import_module(f"{self.__name__}.{module}")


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

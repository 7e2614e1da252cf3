"""Lets the same tests run from Python 3.8 and PyTorch 1.9 on.

A test that itself uses what its PyTorch lacks is skipped. If the package does, the test fails.
"""

import importlib
import re
from pathlib import Path

import pytest

from warpgather._torch import HAS_CUSTOM_OPERATORS, HAS_STABLE_ABI, is_at_least

_TESTS = Path(__file__).parents[1]
_LACKS = re.compile(
    r"module 'torch[\w.]*' has no attribute|No module named '(torch\.|transformers)"
    r"|No such operator warpgather|'warpgather' object has no attribute"
)


def needs(version):
    return pytest.mark.skipif(not is_at_least(version), reason=f"needs PyTorch {version}")


def skip_before(version):
    if not is_at_least(version):
        pytest.skip(f"needs PyTorch {version}", allow_module_level=True)


def reason_to_skip(failure):
    """For the ExceptionInfo of a test."""
    if HAS_STABLE_ABI:
        return None
    message = str(failure.value).partition("\n")[0]
    if refusal := re.search(r"needs PyTorch ([\d.]+\d) or later", message):
        return None if is_at_least(refusal[1]) else refusal[0]
    paths = [Path(str(entry.path)) for entry in failure.traceback]
    ours = [path for path in paths if _TESTS in path.parents or "warpgather" in path.parts[-5:]]
    is_the_tests_own = ours and _TESTS in ours[-1].parents
    return message if is_the_tests_own and _LACKS.search(message) else None


def later(module, name):
    """That class or function, or else one that skips the test that uses it."""
    if HAS_CUSTOM_OPERATORS:
        return getattr(importlib.import_module(module), name)
    return type(name, (), {"__new__": lambda *_, **__: skip_before("2.4")})


def zip_equal(*sequences):
    """`zip(..., strict=True)`."""
    sequences = [list(sequence) for sequence in sequences]
    assert len({len(sequence) for sequence in sequences}) <= 1
    return zip(*sequences)

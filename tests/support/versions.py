"""Lets the same tests run from Python 3.8 and PyTorch 1.9 on.

A test that itself uses what its PyTorch lacks is skipped. If the package does, the test fails.
"""

import importlib
import re
from pathlib import Path

import pytest
import torch

from warpgather._torch import HAS_STABLE_ABI, is_at_least

_TESTS = Path(__file__).parents[1]
_LACKS = re.compile(
    r"module 'torch[\w.]*' has no attribute|No module named '(torch\.|transformers)"
    r"|has no attribute 'DYNAMIC'|No such operator warpgather|'warpgather' object has no attribute"
    r"|[Uu]nexpected keyword arguments?:? '?(use_reentrant|strict)"
    r"|(max_pool2d.|sampler_2d_cpu|addmm_impl_cpu_.) not implemented for|AutocastCPU only support"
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
    message = str(failure.value)
    if refusal := re.search(r"needs PyTorch ([\d.]+\d) or later", message):
        return None if is_at_least(refusal[1]) else refusal[0]
    if not is_at_least("2.4") and failure.type.__module__ == "torch._dynamo.exc":
        return "a whole graph needs PyTorch 2.4"
    paths = [Path(str(entry.path)) for entry in failure.traceback]
    ours = [path for path in paths if _TESTS in path.parents or "warpgather" in path.parts[-5:]]
    is_the_tests_own = ours and _TESTS in ours[-1].parents
    lack = is_the_tests_own and _LACKS.search(message)
    return message[lack.start() :].partition("\n")[0] if lack else None


def later(module, name, version="2.4"):
    """That class or function, or else one that skips the test that uses it."""
    if is_at_least(version):
        return getattr(importlib.import_module(module), name)
    return type(name, (), {"__new__": lambda *_, **__: skip_before(version)})


def load_pickled(file):
    return torch.load(file, **({"weights_only": False} if is_at_least("1.13") else {}))


def _assert_close(got, want, msg=None, **options):
    """The first versions compare strides too, and take no None and no nested sequences."""
    if isinstance(want, (list, tuple)):
        for pair in zip_equal(got, want):
            _assert_close(*pair, **options)
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        _assert_close([got[key] for key in want], list(want.values()), **options)
    elif isinstance(want, (torch.Tensor, float)):
        got, want = (torch.as_tensor(one).detach().contiguous() for one in (got, want))
        if options.get("equal_nan"):
            assert torch.equal(got.isnan(), want.isnan())
            got, want = (one.masked_fill(one.isnan(), 0) for one in (got, want))
        _FIRST_ASSERT_CLOSE(got, want, **options)
    else:
        assert got == want


_FIRST_ASSERT_CLOSE = torch.testing.assert_close
if not is_at_least("1.13"):
    torch.testing.assert_close = _assert_close


def zip_equal(*sequences):
    """`zip(..., strict=True)`."""
    sequences = [list(sequence) for sequence in sequences]
    assert len({len(sequence) for sequence in sequences}) <= 1
    return zip(*sequences)

"""Compares a model before and after it moves to warpgather."""

import copy
import inspect
import io
import pickle

import torch
from kernel_calls import KernelCalls, graph_recorder
from small_models import attention_gradients

import warpgather as wg
from warpgather._accuracy import relative_error

_hooks = {}


def dumps(model):
    """transformers puts local functions on some models as hooks, which nothing can pickle."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if inspect.isfunction(item) and "capturing_hook" in item.__name__:
                _hooks[id(item)] = item
                return id(item)
            return None

    Pickler(stored := io.BytesIO()).dump(model)
    return stored.getvalue()


def loads(stored):
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(_hooks.get)

    return Unpickler(io.BytesIO(stored)).load()


def observe(model, run):
    """The result of `run(model)` with its gradients, and whose kernels ran."""
    with KernelCalls() as calls:
        result = run(model)
    return attention_gradients(model, result), calls


def assert_same(got, want):
    # Some of these models drop to float32 in places, whatever their weights are.
    assert max(relative_error(*pair) for pair in zip(got, want, strict=True)) < 1e-6


def check_accelerate(model, run):
    """Returns the report, undone, and the calls of the accelerated model."""
    want, before = observe(copy.deepcopy(model), run)
    state = copy.deepcopy(model.state_dict())
    report = wg.accelerate(model)
    assert (before.ours, report.skipped) == (0, {})
    assert wg.accelerate(model).already_replaced == report.replaced != []
    for twin in (copy.deepcopy(model), loads(dumps(model))):
        got, after = observe(twin, run)
        assert after.ours == len(report.replaced)
        assert after.theirs == 0
        assert_same(got, want)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert b"warpgather" not in dumps(model.state_dict())
    report.undo()
    assert b"warpgather" not in dumps(model)
    return report, after


def check_install(model, run, install):
    want, before = observe(copy.deepcopy(model), run)
    install()
    assert b"warpgather" not in dumps(model)
    got, after = observe(model, run)
    assert (before.ours, after.theirs) == (0, 0)
    assert after.ours > 0
    assert_same(got, want)
    return after


def check_compile(model, run):
    """For a model that is on warpgather: it is one graph, which eager calls do not outdate."""
    (backend, targets), twin = graph_recorder(), copy.deepcopy(model)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(run, backend=backend, fullgraph=True)
        compiled(model)
        with KernelCalls() as calls:
            want = run(twin)
        with torch.compiler.set_stance("fail_on_recompile"):
            got = compiled(model)
    assert calls.ours > 0
    assert torch.ops.warpgather.ms_deform_attn.default in targets
    assert not any("grid_sample" in str(target) for target in targets)
    assert_same([got], [want])

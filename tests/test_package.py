"""The package's own rules: its layers, its Python, and the private names that it relies on."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import warpgather as wg
from warpgather import _torch
from warpgather._backend.operator import tensor_slots
from warpgather._ops import deformable_aggregation, geometric_kernel_attn, ms_deform_attn

PACKAGE = Path(wg.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_the_source_has_python_3_8s_syntax():
    assert len(SOURCES) > 50
    for name, source in SOURCES.items():
        ast.parse(source, name, feature_version=(3, 8))
        later = r"strict=(True|False)|\.remove(prefix|suffix)\(|functools\.cache\b|kw_only"
        assert not re.search(later, source), name


def test_operators_import_nothing_of_onnx_or_patching():
    for name, source in SOURCES.items():
        if name.startswith(("_ops", "_backend", "reference", "nn.py", "lsh.py")):
            assert not re.search(r"^\s*(from|import) .*\b(onnx|_patching)\b", source, re.M), name


def test_only_one_file_has_pytorchs_private_names():
    for name, source in SOURCES.items():
        if name != "_torch.py":
            assert not re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", source), name


@pytest.mark.parametrize("module", [ms_deform_attn, geometric_kernel_attn, deformable_aggregation])
def test_an_operators_arguments_are_its_schemas(module):
    arguments = getattr(torch.ops.warpgather, module._OP).default._schema.arguments
    assert module.Call._fields == tuple(argument.name for argument in arguments)
    defaults = {one.name: one.default_value for one in arguments if one.has_default_value()}
    assert module.Call._field_defaults == defaults
    tensors = [slot for slot, one in enumerate(arguments) if "Tensor" in str(one.type)]
    assert tensor_slots(module.Call) == tensors


def _within(context):
    def run(function):
        with context():
            function(torch.ones(1))

    return run


INTERCEPTORS = {
    "vmap": lambda f: torch.vmap(f)(torch.ones(1)),
    "functionalize": lambda f: torch.func.functionalize(f)(torch.ones(1)),
    "make_fx": lambda f: make_fx(f)(torch.ones(1)),
    "before dispatch": lambda f: make_fx(f, pre_dispatch=True)(torch.ones(1)),
    "trace": lambda f: torch.jit._trace.trace(f, torch.ones(1), check_trace=False),
    "forward mode": _within(forward_ad.dual_level),
    "flops": _within(lambda: FlopCounterMode(display=False)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", INTERCEPTORS)
def test_whatever_intercepts_a_call_is_noticed(name):
    seen = []

    def look(x):
        seen.append((_torch.is_intercepted(), _torch.is_jit_tracing(), _torch.is_counting_flops()))
        return x + 1

    INTERCEPTORS[name](look)
    look(0)
    assert seen == [(True, name == "trace", name == "flops"), (False, False, False)]


def test_export_is_told_from_compilation():
    class Tell(torch.nn.Module):
        def forward(self, x):
            return x + (1 if _torch.is_exporting() else 0)

    zero = torch.zeros(())
    assert torch.compile(Tell(), backend="eager", fullgraph=True)(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Tell(), (zero,), strict=strict).module()(zero) == 1


def test_a_constant_function_runs_only_as_it_is_compiled():
    calls = []

    @_torch.constant_when_compiled
    def count():
        calls.append(1)
        return 2

    compiled = torch.compile(lambda x: x * count(), backend="eager", fullgraph=True)
    assert ([compiled(torch.ones(())) for _ in range(3)], calls) == ([2, 2, 2], [1])


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_hooks_are_noticed(kind):
    layer = torch.nn.ReLU()
    for register in (
        getattr(layer, f"register_{kind}"),
        getattr(torch.nn.modules.module, f"register_module_{kind}"),
    ):
        with register(print):
            assert _torch.has_hooks(layer)
        assert not _torch.has_hooks(layer)


def test_the_other_private_names():
    x = torch.ones(2, requires_grad=True)
    assert _torch.inputs_of_node(x.double().grad_fn) == [((2,), torch.float64)]
    with _torch.below_autograd():
        assert not _torch.without_python_wrapper(torch.ops.aten.neg.default)(x).requires_grad
    with forward_ad.dual_level():
        assert _torch.any_has_tangent([1, x, forward_ad.make_dual(x, x)])
        with _torch.forward_mode(False):
            assert not _torch.is_forward_mode_enabled()
    assert not _torch.any_has_tangent([x])
    with FlopCounterMode(display=False), _torch.without_dispatch_modes():
        assert not _torch.is_counting_flops()
    assert not _torch.has_own_dispatch(torch.nn.Parameter(x))
    assert _torch.has_own_dispatch(torch.masked.masked_tensor(x.detach(), x > 0))
    assert hasattr(torch.nn.Module, _torch.REPLICATE)
    assert callable(torch.cuda._sleep)
    pytest.importorskip("torch.onnx._internal.exporter._registration")
    assert (_torch.requested_onnx_opset(), _torch.is_tracing_for_onnx()) == (None, False)
    assert {"get_decomps", "register_op"} <= set(dir(_torch.onnx_registry_class()))

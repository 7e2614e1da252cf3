"""Every name of PyTorch that is private, or that depends on its version. A test tries each."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
import traceback
from types import SimpleNamespace
from typing import Any, Callable, Iterator, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Versions.

_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def is_at_least(version: str) -> bool:
    return tuple(map(int, version.split("."))) <= _VERSION


def too_old(feature: str, version: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} needs PyTorch {version} or later, but this is {torch.__version__}"
    )


if not is_at_least("1.9"):
    raise ImportError(str(too_old("warpgather", "1.9")))

HAS_ONNX_EXPORT = is_at_least("1.13")
HAS_CUSTOM_OPERATORS = is_at_least("2.4")
HAS_DTENSOR = is_at_least("2.5")
HAS_STABLE_ABI = is_at_least("2.10")


def _never(*_: Any) -> bool:
    return False


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Transforms and tracers.

if is_at_least("1.13"):
    from torch.utils import _python_dispatch
else:
    _python_dispatch = SimpleNamespace()  # type: ignore[assignment]

is_compiling: Callable[[], bool] = (
    torch.compiler.is_compiling
    if is_at_least("2.3")
    else getattr(torch._utils, "is_compiling", _never)
)
# PyTorch is removing torch.jit piece by piece.
is_jit_tracing = getattr(torch._C, "_is_tracing", _never)
_are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", _never)
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", int)
_dispatch_state = vars(_python_dispatch)
without_dispatch_modes = _dispatch_state.get("_disable_current_modes", contextlib.nullcontext)


def is_intercepted() -> bool:
    """Whether a transform, a dispatch mode, forward mode or torch.jit.trace has to see a call."""
    return (
        _are_transforms_active()
        or _count_dispatch_modes() > 0
        # Also set by the modes that come before the dispatcher.
        or _dispatch_state.get("_is_in_torch_dispatch_mode", False)
        or forward_ad._current_level >= 0
        or is_jit_tracing()
    )


def _has_mode_from(*modules: str) -> bool:
    return _count_dispatch_modes() > 0 and any(
        type(mode).__module__.startswith(modules)
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def is_counting_flops() -> bool:
    """Whether a FlopCounterMode is active."""
    return _has_mode_from("torch.utils.flop_counter")


def transform_in_progress() -> str | None:
    """The name of one that gives a wrong result unless it sees each operator."""
    if _are_transforms_active():
        return "torch.func"
    is_early = _PRE_DISPATCH and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    return "make_fx" if is_early or _has_mode_from("torch.fx", "torch._subclasses") else None


_PRE_DISPATCH: Any = getattr(getattr(torch._C, "DispatchKey", None), "PreDispatch", None)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def any_has_tangent(arguments: Any) -> bool:
    """Also within a graph of torch.compile, which enters forward mode without telling Python."""
    for one in arguments:
        can_have_one = type(one) is Tensor and one.is_floating_point() and not _is_inference(one)
        if can_have_one and torch._unpack_dual(one, 0)[1] is not None:
            return True
    return False


def is_exporting() -> bool:
    """Whether torch.export is tracing."""
    if not _TELLS_OF_EXPORT:
        return is_compiling() and _is_called_by_export()
    # Some of the versions that have this flag say yes under torch.compile too, whatever it holds.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


_TELLS_OF_EXPORT = is_at_least("2.7")


@constant_when_compiled
def _is_called_by_export() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(("torch.export", "torch._export")) for module in modules)


# There it cannot follow a layer's method whose `self` is anything else, or `getattr` of a class.
COMPILES_ONLY_OWN_METHODS = HAS_CUSTOM_OPERATORS and not is_at_least("2.8")


def compile_in_its_place(function: Any, other: Any) -> None:
    """Where torch.compile would trace the function, it traces the other."""
    function._torchdynamo_inline = other


def outside_compilation(function: _Function) -> _Function:
    """Only while torch.compile is tracing. The call breaks its graph."""
    return torch._dynamo.disable(function)


def forget_parameters(function: Any) -> None:
    """For one that has got other code. Some versions of torch.compile remember them by function."""
    module = sys.modules.get("torch._dynamo.variables.functions")
    getattr(module, "_spec_cache", {}).pop(function, None)


@contextlib.contextmanager
def without_jit_tracing() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_input_of_trace(tensor: Tensor) -> bool:
    """Or a cast, copy or view of one."""
    node = torch._C._get_value_trace(tensor).node()  # type: ignore[attr-defined]
    while node.kind().partition("::")[2] in _KEEP_NUMBERS:
        node = next(node.inputs()).node()
    return node.kind() == "prim::Param"


_KEEP_NUMBERS = ("to", "type_as", "clone", "contiguous", "detach", "view", "reshape")


# The ONNX exporters.


def onnx_registry_class() -> Any:
    """That of the newer exporter, if it has been imported."""
    module = sys.modules.get("torch.onnx._internal.exporter._registration")
    return getattr(module, "ONNXRegistry", None)


def requested_onnx_opset() -> int | None:
    """Of the newer exporter that is running. It tells its translations nothing below 18."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.onnx._internal.exporter._compat":
            return frame.f_locals["opset_version"]
    return None


def is_tracing_for_onnx() -> bool:
    """Whether the older exporter is."""
    return is_jit_tracing() and torch.onnx.is_in_onnx_export()


def onnx_context_of(graph: Any) -> Any:
    """For what the older exporter passes to a `symbolic` method. PyTorch 1.13 passes a bare graph,
    which knows no opset, and warns at each node."""
    if hasattr(graph, "opset"):
        return graph
    utils = sys.modules["torch.onnx.utils"]
    opset = utils.GLOBALS.export_onnx_opset_version
    return utils.jit_utils.GraphContext(graph, graph.block(), opset, None, utils._params_dict, {})


def absent_input(graph: Any) -> Any:
    """For an optional input of a node, before one that is given."""
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value


def declare_type(value: Any, dtype: Any, shape: Any) -> None:
    """For a node's output. An axis that is None is dynamic."""
    kind = torch._C.TensorType.create_from_tensor(torch.empty([1] * len(shape), dtype=dtype))
    value.setType(kind.with_sizes(shape))


# Custom operators.

if HAS_CUSTOM_OPERATORS:
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction
    from torch.utils import flop_counter

    is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
    forward_mode = forward_ad._set_fwd_grad_enabled
    below_autograd = torch._C._AutoDispatchBelowAutograd
    allowing_single_level_functions = enable_single_level_autograd_function
    # That of 2.5 loses gradients. Without it, PyTorch maps an operator one element at a time.
    register_vmap: Any = (
        torch.library.register_vmap if is_at_least("2.6") else lambda *_, **__: None
    )

    class SingleLevelFunction(_SingleLevelFunction):
        """Records one level of `torch.func`, as the autograd kernels of PyTorch's operators do."""

        _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def register_flop_formula(packet: Any, formula: Callable[..., int]) -> None:
    """The public function of 2.4 enters it under a key that is never looked up."""
    flop_counter.flop_registry[packet] = flop_counter.shape_wrapper(formula)


def without_python_wrapper(operator: Any) -> Any:
    """What an operator's `__call__` passes its arguments on to; a twentieth of a call is saved."""
    return operator._op


def redispatch_below_autograd(operator: Any, keys: Any, arguments: Any) -> Any:
    with below_autograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


# Tensors.


def _has_no_version(tensor: Tensor) -> bool:
    """All that tells a tensor from inference mode in PyTorch 1.9."""
    try:
        return tensor._version < 0
    except RuntimeError:
        return True


SymInt: Any = getattr(torch, "SymInt", int)
is_negated: Callable[[Tensor], bool] = getattr(Tensor, "is_neg", _never)
_is_inference: Callable[[Tensor], bool] = getattr(Tensor, "is_inference", _has_no_version)
_PLAIN_DISPATCH = getattr(Tensor, "__torch_dispatch__", None)
without_subclass_handlers = torch._C.DisableTorchFunction


def has_any_dispatch(tensor: Tensor) -> bool:
    """Whether its class implements operators itself."""
    return getattr(type(tensor), "__torch_dispatch__", None) is not _PLAIN_DISPATCH


def has_own_dispatch(tensor: Tensor) -> bool:
    """Likewise, unless it stands in for a tracer's tensor."""
    is_tracers = type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
    return not (is_tracers and HAS_CUSTOM_OPERATORS) and has_any_dispatch(tensor)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (_HAS_NESTED_TENSORS and tensor.is_nested)


_HAS_NESTED_TENSORS = hasattr(Tensor, "is_nested")


def is_wrapped(tensor: Tensor) -> bool:
    """Whether it is a transform's wrapper, which has no memory."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return is_strided(tensor)
    return False


def has_own_memory(tensor: Tensor) -> bool:
    """Whether it has numbers, and they are at its address."""
    try:
        return (
            tensor.data_ptr() != 0
            and tensor.numel() > 0
            and is_strided(tensor)
            and not is_negated(tensor)
        )
    except RuntimeError:
        return False


def is_view_of_leaf(tensor: Tensor) -> bool:
    """Or a leaf itself."""
    return (tensor if tensor._base is None else tensor._base).is_leaf


def copy_each(targets: Any, sources: Any) -> None:
    """With casts; in one launch on a GPU, where PyTorch can."""
    if HAS_STABLE_ABI:
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources):
        target.copy_(source)


def product_in(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices. On a GPU, PyTorch can often write that of 16-bit ones in float32."""
    is_widened = dtype == torch.float32 and left.dtype != dtype and HAS_STABLE_ABI and left.is_cuda
    if is_widened and (
        _is_ampere_or_later(left.get_device())
        if left.dtype == torch.bfloat16
        else not torch.backends.cuda.matmul.allow_fp16_accumulation
    ):
        return torch.mm(left, right, dtype)
    return left.mm(right).to(dtype)


@functools.lru_cache(maxsize=None)
def _is_ampere_or_later(gpu: int) -> bool:
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def has_names(tensor: Tensor) -> bool:
    return _HAS_NAMED_TENSORS and not is_compiling() and tensor.has_names()  # type: ignore[attr-defined, unused-ignore]


_HAS_NAMED_TENSORS = hasattr(Tensor, "has_names")


def storage_of(tensor: Tensor) -> int:
    """A number that tensors share if they share their memory."""
    return _storage(tensor)._cdata


_storage: Any = getattr(Tensor, "untyped_storage", Tensor.storage)


def where(condition: Tensor, first: Any, second: Any) -> Tensor:
    """One of the two choices may be a number."""
    if _EXPORTS_NUMBERS_IN_WHERE or (_TAKES_NUMBERS_IN_WHERE and not is_jit_tracing()):
        return torch.where(condition, first, second)
    like = first if isinstance(first, Tensor) else second
    first, second = (x if isinstance(x, Tensor) else like.new_full((), x) for x in (first, second))
    return torch.where(condition, first, second)


_TAKES_NUMBERS_IN_WHERE, _EXPORTS_NUMBERS_IN_WHERE = is_at_least("1.13"), is_at_least("2.4")


def assert_on_device(condition: Tensor) -> None:
    """What torch.compile makes of an `assert` on a tensor."""
    torch._assert_async(condition, "the levels must have as many pixels as the maps")


def unflatten(tensor: Tensor, axis: int, sizes: Any) -> Tensor:
    """The older ONNX exporter has no `unflatten` in some versions and opsets."""
    if _HAS_UNFLATTEN and (is_compiling() or not is_jit_tracing()):
        return torch.unflatten(tensor, axis, sizes)
    return tensor.view(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])


_HAS_UNFLATTEN = hasattr(torch, "unflatten")

# Autocast.


def is_autocast_enabled(kind: str) -> bool:
    """On that kind of device."""
    if HAS_CUSTOM_OPERATORS:
        return kind != "meta" and torch.is_autocast_enabled(kind)
    if kind == "cpu":
        return getattr(torch, "is_autocast_cpu_enabled", _never)()
    return kind == "cuda" and torch.is_autocast_enabled()


def autocast_dtype(kind: str) -> torch.dtype | None:
    """None unless it is enabled."""
    if not is_autocast_enabled(kind):
        return None
    if HAS_CUSTOM_OPERATORS:
        return torch.get_autocast_dtype(kind)
    name = "get_autocast_cpu_dtype" if kind == "cpu" else "get_autocast_gpu_dtype"
    return getattr(torch, name, lambda: torch.float16)()


def without_autocast(kind: str) -> Any:
    if kind not in ("cpu", "cuda", "mps", "xpu") or not is_autocast_enabled(kind):
        return contextlib.nullcontext()
    if _HAS_CPU_AUTOCAST:
        return torch.autocast(kind, enabled=False)
    return torch.cuda.amp.autocast(enabled=False)


def cpu_autocast(dtype: torch.dtype) -> Any:
    """It does nothing where PyTorch has none for that dtype."""
    is_known = _HAS_CPU_AUTOCAST if dtype == torch.bfloat16 else HAS_CUSTOM_OPERATORS
    return torch.autocast("cpu", dtype=dtype) if is_known else contextlib.nullcontext()


_HAS_CPU_AUTOCAST = hasattr(torch, "autocast")

# Autograd.

NODES_KNOW_THEIR_INPUTS = is_at_least("2.5")


def inputs_of_node(node: Any) -> list[tuple[Any, torch.dtype]]:
    """The shape and dtype of each gradient that a node of an autograd graph takes."""
    return [(tuple(one.shape), one.dtype) for one in node._input_metadata]


def saveable(tensor: Any) -> Any:
    """A constant from inference mode is copied. The code that we replace saves its own copies."""
    is_refused = tensor is not None and _is_inference(tensor) and not tensor.requires_grad
    return tensor.clone() if is_refused else tensor


def save_for_backward(ctx: Any, tensors: Any) -> None:
    ctx.save_for_backward(*map(saveable, tensors))


def without_saved_tensors_hooks() -> Any:
    if not is_at_least("1.11"):  # Before that, hooks cannot be nested.
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


# Layers.

# The method with which DataParallel makes its shallow copies.
REPLICATE = "_replicate_for_data_parallel"
_HAS_BACKWARD_PRE_HOOKS = hasattr(_module, "_global_backward_pre_hooks")


def has_hooks(layer: nn.Module) -> bool:
    """Whether a call of the layer runs any, its own or global ones."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or (
            _HAS_BACKWARD_PRE_HOOKS
            and (layer._backward_pre_hooks or _module._global_backward_pre_hooks)
        )
    )


def watch_new_layers(hook: Callable[[Any, str, Any], None]) -> list[Any]:
    """The hook gets each layer as it is built, and perhaps a name and a child. Returns handles."""
    if is_at_least("2.0"):
        return [
            _module.register_module_module_registration_hook(hook),
            _module.register_module_parameter_registration_hook(hook),
        ]
    initialise = nn.Module.__init__

    @functools.wraps(initialise)
    def watched(layer: nn.Module) -> None:
        initialise(layer)
        hook(layer, "", None)

    nn.Module.__init__ = watched  # type: ignore[method-assign, assignment]
    return [SimpleNamespace(remove=lambda: setattr(nn.Module, "__init__", initialise))]


# Devices.

is_capturing: Callable[[], bool] = getattr(torch.cuda, "is_current_stream_capturing", _never)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
"""The `cudaStream_t` of that GPU."""
only_warns_of_nondeterminism: Callable[[], bool] = getattr(
    torch, "is_deterministic_algorithms_warn_only_enabled", _never
)
OutOfMemoryError: Any = getattr(torch.cuda, "OutOfMemoryError", RuntimeError)


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU."""
    return isinstance(error, OutOfMemoryError) and "out of memory" in str(error)


@contextlib.contextmanager
def cpu_by_default() -> Iterator[None]:
    """For a program that has made a GPU the default device."""
    if is_at_least("2.0"):
        with torch.device("cpu"):
            yield
        return
    default = torch.empty(0).type()
    torch.set_default_tensor_type(default.replace(".cuda", ""))
    try:
        yield
    finally:
        torch.set_default_tensor_type(default)


def openmp_function() -> int:
    """The address of the `GOMP_parallel` that PyTorch's own operators reach, or 0."""
    # In the loader's order, since a process may have two runtimes.
    for library in (None, torch._C.__file__):
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)

"""TileOPs' max pooling. Its own operator classes, where they load, run on our kernel classes."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Mapping

from torch import Tensor

from warpgather import _torch
from warpgather._ops import checks, max_pool2d, pool_window
from warpgather._ops.checks import IntOrPair
from warpgather._patching.rules import Edit, Provide
from warpgather.compat.tileops import MaxPool2dKernel, MaxPool2dWithIndicesKernel


class _Operator:
    _slot: ClassVar[str]
    _default_kernel: ClassVar[Any]

    def __init__(
        self,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        ceil_mode: bool = False,
        *,
        target: Any = None,
        kernel_map: Mapping[str, Any] | None = None,
        tune: bool = False,
    ) -> None:
        try:
            self._window = pool_window.window_of(kernel_size, stride, padding, dilation, ceil_mode)
            pool_window.check_window(self._window)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = self._window
        self.target, self.tune = target, tune
        self.kernel_map = {self._slot: self._default_kernel, **(kernel_map or {})}
        self._is_ours = self.kernel_map[self._slot] is self._default_kernel
        self._has_indices = self._default_kernel is MaxPool2dWithIndicesKernel
        self._kernels: dict[Any, Any] = {}  # Tuning is worth keeping.

    def __call__(self, input: Tensor) -> Any:
        return self.forward(input)

    def autotune(self) -> None:
        """Tunes the kernels that it has, and those that it builds later."""
        self.tune = True
        for kernel in self._kernels.values():
            kernel.autotune()

    def forward(self, input: Tensor) -> Any:
        checks.reject_non_tensors(type(self).__name__, input=input)
        if input.dim() != 4:
            raise ValueError(
                f"{type(self).__name__}: input must have shape [n, c_in, h_in, w_in], "
                f"but got {[*input.shape]}"
            )
        input = input.contiguous()  # As the results are, in TileOPs.
        if _torch.is_compiling() and self._is_ours:
            return max_pool2d.max_pool2d(input, *self._window, self._has_indices)
        key = (input.shape, input.dtype, input.device)
        if key not in self._kernels:
            self._kernels[key] = self._kernel_for(input)
        self.kernel = self._kernels[key]
        return self.kernel(input)

    def _kernel_for(self, input: Tensor) -> Any:
        sizes = dict(zip(("n", "c_in", "h_in", "w_in"), input.shape))
        for name, pair in zip(("kernel", "stride", "pad", "dilation"), self._window[:4]):
            sizes[f"{name}_h"], sizes[f"{name}_w"] = pair
        options = {"ceil_mode": self.ceil_mode, "dtype": input.dtype, "tune": self.tune}
        return self.kernel_map[self._slot](**sizes, **options)


class MaxPool2dFwdOp(_Operator):
    __module__ = "tileops.ops.pool"
    _slot, _default_kernel = "max_pool2d_kernel", MaxPool2dKernel


class MaxPool2dIndicesFwdOp(_Operator):
    __module__ = "tileops.ops.pool"
    _slot, _default_kernel = "max_pool2d_with_indices_kernel", MaxPool2dWithIndicesKernel


_KERNELS = {kernel.__name__: kernel for kernel in (MaxPool2dKernel, MaxPool2dWithIndicesKernel)}
_OPERATORS = {operator.__name__: operator for operator in (MaxPool2dFwdOp, MaxPool2dIndicesFwdOp)}
_provide = partial(Provide, is_partial=True)


def _register_kernels(module: ModuleType) -> None:
    """An operator tunes only what is an instance of this abstract class."""
    for kernel in _KERNELS.values():
        module.Kernel.register(kernel)


RULES = [
    _provide("tileops", children=["kernels", "ops"]),
    _provide("tileops.kernels", _KERNELS, children=["pool"]),
    _provide("tileops.kernels.pool", _KERNELS, children=["max_pool2d"]),
    _provide("tileops.kernels.pool.max_pool2d", _KERNELS),
    _provide("tileops.ops", {}, _OPERATORS, children=["pool"]),
    _provide("tileops.ops.pool", _KERNELS, _OPERATORS),
    Edit("tileops.kernels.kernel_base", _register_kernels),
]

"""One call of the C interface, on PyTorch's device, stream, allocator and threads.

Structs are packed into bytes, which takes a fraction of the time that `ctypes.Structure` does.
"""

from __future__ import annotations

import ctypes
from array import array
from struct import Struct
from typing import Any, Callable, NoReturn, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._backend import libraries
from warpgather._backend.libraries import core

TENSOR = "96s"
"""The format of a `warpgather_tensor` in another struct."""
ABSENT = bytes(96)
REST = -1
"""The one size of a shape that follows from the others."""

_MOST_AXES, _MOST_ELEMENTS = 8, 2**48
_TENSORS = [Struct(f"Pii{n}q{8 * (_MOST_AXES - n)}xPi4x").pack for n in range(_MOST_AXES + 1)]
_CONTEXT = Struct("NPNPPiiP")
TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
_DTYPES = {dtype: code for code, dtype in enumerate(TYPES, 1)}
_CPU, _CUDA = range(2)
_ANY_ADDRESS = 256  # A plan needs to know only which gradients are wanted.
_POOL = _torch.openmp_function()
_PARALLEL_FOR = _POOL and ctypes.cast(core.warpgather_host_parallel_for, ctypes.c_void_p).value


class NotInMemory(RuntimeError):
    """A tensor's numbers are not at its address, as for a meta tensor or one that `vmap` wraps."""


def on_its_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """That of its first argument."""

    def run(first: Tensor, *others: Any) -> Any:
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device_of(first):
                return kernel(first, *others)
        return kernel(first, *others)

    return run


class Call:
    """It keeps alive all that its views point to."""

    __slots__ = ("_code", "_function", "_kept", "_needed", "_rest", "_table", "device", "op")

    def __init__(self, op: str, name: str, table: Tensor, repeatable: bool = False) -> None:
        """`table` is the input that says where it runs."""
        self.op, self._table, self.device = op, name, table.device
        self._kept: list[Any] = []
        if table.is_cuda:
            if libraries.CUDA_PROBLEM is not None:
                libraries.refuse_cuda()
            stream = _torch.current_stream(table.get_device())
            self._code, self._rest = _CUDA, (0, 0, 0, int(repeatable), stream)
        elif self.device.type == "cpu":
            threads = torch.get_num_threads()
            self._code, self._rest = _CPU, (_PARALLEL_FOR or 0, _POOL, threads, 0, 0)
        else:
            raise NotInMemory(f"{op}: {name} must be on cpu or cuda, but is on {self.device}")

    def fail(self, complaint: str) -> NoReturn:
        raise RuntimeError(f"{self.op}: {complaint}")

    def view(self, name: str, tensor: Tensor | None) -> bytes:
        if tensor is None:
            return ABSENT
        address = self.address(name, tensor)
        strides = 0 if tensor.is_contiguous() else self.integers(name, tensor.stride())
        return self.pack(name, tensor, address, strides)

    def dense(self, name: str, tensor: Tensor | None) -> bytes:
        """Of the tensor itself, or of a dense copy."""
        if tensor is None:
            return ABSENT
        address = self.address(name, tensor)
        # The core refuses more than these by name, where a copy would only run out of memory.
        if not tensor.is_contiguous() and tensor.numel() <= _MOST_ELEMENTS:
            address = self.copy(tensor, torch.contiguous_format)
        return self.pack(name, tensor, address, 0)

    def copy(self, tensor: Tensor, layout: torch.memory_format) -> int:
        """The address of its numbers in that layout."""
        self._kept.append(tensor.contiguous(memory_format=layout))
        return self._kept[-1].data_ptr()

    def address(self, name: str, tensor: Tensor) -> int:
        try:
            address = tensor.data_ptr()
        except RuntimeError:
            address = None
        if address is None or (address == 0 and tensor.numel() > 0) or _torch.is_negated(tensor):
            raise NotInMemory(f"{self.op}: {name} must be a strided tensor with data of its own")
        return address

    def pack(
        self, name: str, tensor: Tensor, address: int, strides: int, shape: Sequence[int] = ()
    ) -> bytes:
        dtype, shape, device = _DTYPES.get(tensor.dtype), shape or tensor.shape, tensor.device
        if dtype is None:
            self.fail(
                f"{name} must be float16, bfloat16, float32 or float64 if it is data, and int32 or "
                f"int64 if it is geometry, but got {tensor.dtype}"
            )
        if len(shape) > _MOST_AXES:
            self.fail(f"{name} must have at most {_MOST_AXES} axes, but has shape {[*shape]}")
        code = self._code if device == self.device else self._code_of(name, device)
        return _TENSORS[len(shape)](address, dtype, len(shape), *shape, strides, code)

    def _code_of(self, name: str, device: torch.device) -> int:
        """The core knows what may be on the host, but cannot tell two GPUs apart."""
        if device.type == "cpu":
            return _CPU
        if device.type != "cuda":
            raise NotInMemory(f"{self.op}: {name} must be on cpu or cuda, but is on {device}")
        self.fail(f"{name} must be on {self.device} like {self._table}, but is on {device}")

    def integers(self, name: str, numbers: Sequence[int]) -> int:
        """Their address, which is not null even if there are none."""
        try:
            self._kept.append(array("q", numbers or [0]))
        except OverflowError:
            self.fail(f"{name} must fit in 64 bits, but has {[*numbers]}")
        return self._kept[-1].buffer_info()[0]

    def window(self, pairs: Sequence[Sequence[int]]) -> list[int]:
        """The eight numbers of the kernel's size, the stride, the padding and the dilation."""
        fields: list[int] = []
        for name, pair in zip(("kernel_size", "stride", "padding", "dilation"), pairs):
            if len(pair) != 2:
                self.fail(f"{name} must have 2 numbers, but has {len(pair)}")
            # To the C interface, two zeros mean the default.
            if name != "padding" and not any(pair):
                self.fail(f"{name} must be at least 1, but got (0, 0)")
            fields += pair
        return fields

    def listed(
        self, name: str, tensor: Tensor | None, numbers: Sequence[int], shape: Sequence[int]
    ) -> bytes:
        """Of an integer argument that comes as a flat list, and so not as a tensor."""
        if tensor is not None:
            self.fail(f"{name} must come as a tensor or as a list, but came as both")
        multiple = 1
        for size in shape:
            multiple *= 1 if size == REST else size
        rest = len(numbers) // max(multiple, 1)
        if rest * multiple != len(numbers):
            self.fail(f"{name} must have a multiple of {multiple} numbers, but has {len(numbers)}")
        sizes = [rest if size == REST else size for size in shape]
        address, dtype = self.integers(name, numbers), _DTYPES[torch.int64]
        return _TENSORS[len(sizes)](address, dtype, len(sizes), *sizes, 0, _CPU)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, layout: Any = None) -> Tensor:
        if layout is None:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self.device, memory_format=layout)
        if self._code == _CPU:
            size = tensor.numel() * tensor.element_size()
            core.warpgather_host_ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    def plan(self, function: Any, arguments: bytes) -> None:
        """Checks the inputs, and sizes the workspace. Nothing is to be allocated before this."""
        self._function, self._needed = function, ctypes.c_size_t()
        context = _CONTEXT.pack(_CONTEXT.size, 0, 0, *self._rest)
        if function(arguments, context, ctypes.byref(self._needed)):
            raise libraries.last_error()

    def run(self, arguments: bytes) -> None:
        """PyTorch's allocator keeps the workspace safe for work that is queued on its stream."""
        size, address = self._needed.value, 0
        if size:
            workspace = self.empty((size,), torch.uint8)
            address = workspace.data_ptr()
        context = _CONTEXT.pack(_CONTEXT.size, address, size, *self._rest)
        if self._function(arguments, context, None):
            raise libraries.last_error()

    def run_glue(self, function: Any, *arguments: Any) -> None:
        """One of bindings/torch/glue.cpp, which needs no plan."""
        if function(*arguments, _CONTEXT.pack(_CONTEXT.size, 0, 0, *self._rest), self._code):
            raise libraries.last_error()

    def gradients(
        self,
        function: Any,
        arguments: Callable[..., bytes],
        inputs: Sequence[Tensor],
        wanted: Sequence[bool],
    ) -> tuple[Tensor, ...]:
        """`arguments` gets the gradients' addresses. One that is not wanted has no elements."""
        self.plan(function, arguments(*[_ANY_ADDRESS * flag for flag in wanted]))
        found = [self.empty(x.shape if flag else (0,), x.dtype) for x, flag in zip(inputs, wanted)]
        self.run(arguments(*[x.data_ptr() * flag for x, flag in zip(found, wanted)]))
        return tuple(found)

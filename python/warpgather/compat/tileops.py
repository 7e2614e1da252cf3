"""The max pooling kernel classes of TileOPs."""

from __future__ import annotations

import itertools
import statistics
from numbers import Integral
from typing import Any, ClassVar, Mapping

import torch
from torch import Tensor

from warpgather import _backend, _torch
from warpgather._ops import checks, max_pool2d, pool_window
from warpgather._patching import ledger

__all__ = ["MaxPool2dKernel", "MaxPool2dWithIndicesKernel"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CHOICES = (128, 256, 512)
_BYTES_IN_BLOCK_M = 128
_LARGEST = 512  # Of the threads and of block_m. More run as this many.
_TUNING_ROUNDS = 7
_TUNING_LAUNCHES = 3
_HEAD_START_CYCLES = 1_000_000  # The host queues the launches meanwhile, and so is not timed.


class _Kernel:
    """Max pooling of one shape and dtype.

    `config` chooses the CUDA launch: `threads` in a block, and a tile of `block_m * 128` bytes.
    With `tune`, each of `autotune_configs` is timed on the current GPU, if there is one, and the
    fastest becomes `config`. Neither changes a result.
    """

    # What TileOPs looks up. No GPU is refused.
    supported_archs: ClassVar[list[int]] = [80, 86, 89, 90]
    _returns_indices: ClassVar[bool]

    def __init__(
        self,
        n: int,
        c_in: int,
        h_in: int,
        w_in: int,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        ceil_mode: bool,
        dtype: torch.dtype,
        config: Mapping[str, int] | None = None,
        tune: bool = False,
    ) -> None:
        if dtype not in _DTYPES:
            raise self._error(f"dtype must be one of {_DTYPES}, but got {dtype}")
        if min(n, c_in) < 0:
            raise self._error(f"n and c_in must be at least 0, but got {n} and {c_in}")
        self.n, self.c_in, self.h_in, self.w_in = n, c_in, h_in, w_in
        self.kernel_h, self.kernel_w = kernel_h, kernel_w
        self.stride_h, self.stride_w = stride_h, stride_w
        self.pad_h, self.pad_w = pad_h, pad_w
        self.dilation_h, self.dilation_w = dilation_h, dilation_w
        self.ceil_mode, self.dtype = ceil_mode, dtype
        self.dtype_str = str(dtype).partition(".")[2]
        try:
            self._window = pool_window.window_of(
                (kernel_h, kernel_w),
                (stride_h, stride_w),
                (pad_h, pad_w),
                (dilation_h, dilation_w),
                bool(ceil_mode),
            )
            self.out_h, self.out_w = pool_window.output_size((h_in, w_in), self._window)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.config = {**self.default_config, **(config or {})}
        self._launch(self.config)
        if tune:
            self.autotune()

    def autotune(self, warmup: int = 25, rep: int = 50) -> None:
        """The arguments are TileOPs', and are ignored."""
        if torch.cuda.is_available():
            self.config = self._fastest_config()

    @property
    def default_config(self) -> dict[str, int]:
        return {"block_m": 256, "threads": 256}

    @property
    def autotune_configs(self) -> list[dict[str, int]]:
        pairs = itertools.product(_CHOICES, _CHOICES)
        return [{"block_m": block_m, "threads": threads} for block_m, threads in pairs]

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)

    def forward(self, x: Tensor) -> Any:
        checks.reject_non_tensors(type(self).__name__, x=x)
        if x.shape != self._shape() or x.dtype != self.dtype:
            raise self._error(
                f"x must be {self.dtype} with shape {[*self._shape()]}, "
                f"but got {x.dtype} with shape {[*x.shape]}"
            )
        if not _backend.has_kernels(x):
            return max_pool2d.max_pool2d(x, *self._window, self._returns_indices)
        ledger.ran(f"tileops.{type(self).__name__}")
        return self._run(x, self.config)

    def _error(self, complaint: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {complaint}")

    def _shape(self) -> tuple[int, ...]:
        return self.n, self.c_in, self.h_in, self.w_in

    def _launch(self, config: Mapping[str, int]) -> tuple[int, int]:
        """The threads and the tile's bytes."""
        if config.keys() != {"block_m", "threads"}:
            raise self._error(f"config takes the keys block_m and threads, but got {[*config]}")
        block_m, threads = config["block_m"], config["threads"]
        is_count = isinstance(block_m, Integral) and 1 <= int(block_m) < 2**31
        if not is_count or threads not in range(32, 1025, 32):
            raise self._error(
                "config must have a block_m of at least 1, and threads that are a multiple of 32 "
                f"up to 1024, but got {config}"
            )
        return min(threads, _LARGEST), min(block_m, _LARGEST) * _BYTES_IN_BLOCK_M

    def _run(self, x: Tensor, config: Mapping[str, int]) -> Any:
        launch = self._launch(config)
        return max_pool2d.run_kernels(x, self._window, self._returns_indices, *launch)

    def _time(self, x: Tensor, config: Mapping[str, int]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _torch.keep_gpu_busy(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_TUNING_LAUNCHES):
            self._run(x, config)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def _fastest_config(self) -> dict[str, int]:
        # A generator of its own leaves the caller's random numbers as they were.
        generator = torch.Generator("cuda")
        x = torch.randn(self._shape(), dtype=self.dtype, device="cuda", generator=generator)
        configs = self.autotune_configs
        rounds = [[self._time(x, config) for config in configs] for _ in range(_TUNING_ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds)]
        return configs[medians.index(min(medians))]


class MaxPool2dKernel(_Kernel):
    """Returns the maxima of an `[n, c_in, h_in, w_in]` tensor."""

    _returns_indices = False


class MaxPool2dWithIndicesKernel(_Kernel):
    """Returns the maxima of an `[n, c_in, h_in, w_in]` tensor, and their int64 indices."""

    _returns_indices = True

"""`warpgather check`: describes the install, and runs each operator against its reference."""

from __future__ import annotations

import platform
from functools import partial
from types import ModuleType
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

import warpgather
from warpgather import _backend
from warpgather._accuracy import (
    TOLERANCES,
    away_from_borders,
    away_from_camera_borders,
    output_and_gradients,
    relative_error,
)

_SHAPES = [(12, 17), (6, 9), (3, 5)]


def _random_inputs(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A value, locations from a little before to a little past the maps, weights and a gradient."""
    real = torch.promote_types(dtype, torch.float32)
    uniform = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=real)
    value = (uniform(2, sum(height * width for height, width in _SHAPES), 4, 32) - 0.5).to(dtype)
    locations = uniform(2, 100, 4, 3, 4, 2) * 1.2 - 0.1
    return value, locations, uniform(2, 100, 4, 3, 4), (uniform(2, 100, 128) - 0.5).to(dtype)


class _Trial(NamedTuple):
    call: Callable[..., Tensor]  # Takes the operator or its reference, and then the inputs.
    inputs: Sequence[Tensor]
    grad_output: Tensor
    smooth: Tensor | None = None  # Where the second input's gradient does not depend on rounding.


def _ms_deform_attn_trial(dtype: torch.dtype) -> _Trial:
    *inputs, grad_output = _random_inputs(dtype)
    return _Trial(
        lambda function, value, *samples: function(value, _SHAPES, *samples),
        inputs,
        grad_output,
        away_from_borders(inputs[1], _SHAPES),
    )


def _geometric_kernel_attn_trial(dtype: torch.dtype) -> _Trial:
    value, locations, weights, grad_output = _random_inputs(dtype)
    pixels = (locations * torch.tensor(_SHAPES).flip(1)[:, None]).long()
    return _Trial(
        lambda function, value, weights: function(value, _SHAPES, pixels.to(value.device), weights),
        (value, weights),
        grad_output,
    )


def _dcn_trial(dtype: torch.dtype) -> _Trial:
    """With offsets that stay away from whole pixels, where their gradient jumps."""
    real = torch.promote_types(dtype, torch.float32)
    uniform = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=real)
    image, grad_output = (uniform(2, 2, 12, 17, 64) - 0.5).to(dtype)
    offsets = (6 * uniform(2, 12, 17, 72) - 3).floor() + 0.1 + 0.8 * uniform(2, 12, 17, 72)
    inputs = (image, offsets, uniform(2, 12, 17, 36))
    return _Trial(lambda function, *given: function(*given, padding=1), inputs, grad_output)


def _deformable_aggregation_trial(dtype: torch.dtype) -> _Trial:
    """With two cameras."""
    value, locations, weights, grad_output = _random_inputs(dtype)
    features, shapes = value.flatten(2).repeat(1, 2, 1), [_SHAPES] * 2
    locations = locations[:, :, :, :2, 0]
    weights = weights.unflatten(2, (2, 2)).repeat(1, 1, 2, 1, 1, 1)
    return _Trial(
        lambda function, features, *samples: function(features, shapes, *samples),
        (features, locations, weights),
        grad_output,
        away_from_camera_borders(locations, shapes),
    )


def _lsh_attention_trial(dtype: torch.dtype) -> _Trial:
    """With given signs, since each device's generator draws its own."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    *inputs, grad_output = normal(4, 2, 2, 200, 64).to(dtype)
    signs = normal(4, 3, 1, 64)
    return _Trial(
        lambda function, query, *rest: function(
            query, *rest, num_hashes=16, code_bits=4, signs=signs.to(query.device)
        ),
        inputs,
        grad_output,
    )


def _max_pool2d_trial(dtype: torch.dtype) -> _Trial:
    """In both layouts."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def call(function: Callable[..., Tensor], planes: Tensor, pixels: Tensor) -> Tensor:
        return torch.cat([function(x, 3, 2, 1) for x in (planes, pixels.permute(0, 3, 1, 2))])

    inputs = normal(2, 16, 21, 35).to(dtype), normal(2, 21, 35, 16).to(dtype)
    return _Trial(call, inputs, normal(4, 16, 11, 18).to(dtype))


_OPERATORS = {
    "ms_deform_attn": _ms_deform_attn_trial,
    "geometric_kernel_attn": _geometric_kernel_attn_trial,
    "dcn": _dcn_trial,
    "deformable_aggregation": _deformable_aggregation_trial,
    "lsh_attention": _lsh_attention_trial,
    "max_pool2d": _max_pool2d_trial,
}


def _error(operator: str, device: str, dtype: torch.dtype) -> float:
    """The largest of the output and the gradients."""
    trial = _OPERATORS[operator](dtype)

    def results(package: ModuleType, inputs: list[Tensor]) -> list[Tensor]:
        function = partial(trial.call, getattr(package, operator))
        found = output_and_gradients(function, inputs, trial.grad_output)
        if trial.smooth is not None:
            found[2] = found[2].cpu() * trial.smooth
        return found

    got = results(warpgather, [tensor.to(device) for tensor in trial.inputs])
    want = results(warpgather.reference, [tensor.double() for tensor in trial.inputs])
    return max(map(relative_error, got, want))


def _show(label: str, text: object) -> None:
    print(f"{label:<24}{text}", flush=True)


def _describe_cpu(problems: list[str]) -> list[str]:
    """Returns the devices to test, as `_describe_cuda` does."""
    try:
        _show("cpu", f"{_backend.cpu_isa()} kernels, {torch.get_num_threads()} threads")
    except RuntimeError as error:
        _show("cpu", "unusable")
        problems.append(str(error))
        return []
    return ["cpu"]


def _describe_cuda(problems: list[str]) -> list[str]:
    _show("CUDA kernels", "none" if _backend.CUDA_PROBLEM else _backend.cuda_build())
    if not torch.cuda.is_available():
        _show("cuda", "PyTorch sees no GPU")
        if torch.version.cuda is not None and torch.cuda.device_count() > 0:
            problems.append(
                f"There is a GPU, but PyTorch (CUDA {torch.version.cuda}) cannot start it. Install "
                "a newer NVIDIA driver, or a PyTorch for the CUDA version that nvidia-smi shows."
            )
        return []
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    for device in devices:
        gpu = torch.cuda.get_device_properties(device)
        _show(device, f"{gpu.name}, architecture {gpu.major}.{gpu.minor}")
    if torch.version.hip is not None:
        _show("ROCm", "warpgather has no kernels for it; the reference or the original code runs")
        return []
    if _backend.CUDA_PROBLEM:
        problems.append(f"There is a GPU, but {_backend.CUDA_PROBLEM}")
        return []
    return devices


def _describe_onnx_runtime() -> None:
    """Its absence is no problem, since only fused exports need it."""
    try:
        _show("ONNX Runtime library", warpgather.onnx.runtime_library())
    except RuntimeError as error:
        _show(
            "ONNX Runtime library",
            f"none, so fused nodes cannot run:{str(error).partition(':')[2]}",
        )


def _test(operator: str, device: str, problems: list[str]) -> None:
    for dtype, tolerance in TOLERANCES.items():
        case = f"{device:<8}{str(dtype).partition('.')[2]:<10}"
        try:
            error = _error(operator, device, dtype)
        except RuntimeError as failure:
            _show(operator, f"{case}FAILED")
            problems.append(f"{operator} did not run on {device}: {failure}")
            return
        verdict = "ok" if error <= tolerance else "WRONG"
        _show(operator, f"{case}error {error:.1e}, limit {tolerance:.0e}  {verdict}")
        if error > tolerance:
            problems.append(
                f"{operator} is wrong on {device} in {dtype}. Do not use this build: run "
                f"{_backend.REINSTALL}, and report this output if it is still wrong."
            )


def check() -> bool:
    """Prints what it finds, and a remedy for each problem. Returns whether all is well."""
    _show("warpgather", warpgather.__version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    _show("route", "the stable ABI" if _backend.USES_STABLE_ABI else "the C interface")
    problems: list[str] = []
    devices = _describe_cpu(problems) + _describe_cuda(problems)
    _describe_onnx_runtime()
    print()
    for operator in _OPERATORS:
        for device in devices:
            _test(operator, device, problems)
    print()
    print("\n".join(f"Problem: {problem}" for problem in problems) or "All checks passed.")
    return not problems

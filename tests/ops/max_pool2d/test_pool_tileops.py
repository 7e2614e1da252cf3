"""The classes of `warpgather.compat.tileops`."""

import json

import pytest
import torch
import torch.nn.functional as F
from pool_cases import DTYPES, WALKED, assert_identical, awkward, name
from torch.profiler import ProfilerActivity, profile

from warpgather.compat.tileops import MaxPool2dKernel, MaxPool2dWithIndicesKernel

ARGUMENTS = {
    "n": 2,
    "c_in": 3,
    "h_in": 11,
    "w_in": 14,
    "kernel_h": 3,
    "kernel_w": 2,
    "stride_h": 2,
    "stride_w": 3,
    "pad_h": 1,
    "pad_w": 0,
    "dilation_h": 1,
    "dilation_w": 2,
    "ceil_mode": True,
    "dtype": torch.float16,
}


def square(kind, shape, kernel, stride, dtype=torch.float32, **options):
    window = kernel, kernel, stride, stride, 1, 1, 1, 1, False
    return kind(*shape, *window, dtype, **options)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name)
def test_results_by_keyword_and_by_position(device, dtype, capsys):
    arguments = {**ARGUMENTS, "dtype": dtype}
    x = awkward((2, 3, 11, 14), dtype, device=device)
    want = F.max_pool2d(x.cpu(), (3, 2), (2, 3), (1, 0), (1, 2), True, True)
    assert_identical(MaxPool2dKernel(**arguments)(x), want[0])
    output, indices = MaxPool2dWithIndicesKernel(*arguments.values()).forward(x)
    assert_identical(output, want[0])
    assert torch.equal(indices.cpu(), want[1])
    assert capsys.readouterr().out == ""


def test_attributes():
    kernel = MaxPool2dKernel(**ARGUMENTS, config={"threads": 128})
    assert not isinstance(kernel, torch.nn.Module)
    assert {name: getattr(kernel, name) for name in ARGUMENTS} == ARGUMENTS
    assert (kernel.out_h, kernel.out_w, kernel.dtype_str) == (6, 5, "float16")
    assert kernel.default_config == {"block_m": 256, "threads": 256}
    assert kernel.config == {"block_m": 256, "threads": 128}
    pairs = {(config["block_m"], config["threads"]) for config in kernel.autotune_configs}
    assert pairs == {(m, threads) for m in (128, 256, 512) for threads in (128, 256, 512)}
    assert kernel.supported_archs == [80, 86, 89, 90]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.float64}, "dtype must be one of .*, but got torch.float64"),
        ({"n": -1}, "n and c_in must be at least 0, but got -1 and 3"),
        ({"pad_h": 2}, r"padding must be at most half of kernel_size \(3, 2\), but got \(2, 0\)"),
        ({"config": {"warps": 4}}, "config takes the keys block_m and threads, but got"),
        ({"config": {"threads": 100}}, "multiple of 32 up to 1024, but got .*100"),
        ({"config": {"block_m": 0}}, "block_m of at least 1"),
        ({"w_in": 15}, r"x must be torch.float16 with shape \[2, 3, 11, 15\], but got .*14\]"),
        ({"dtype": torch.float32}, "x must be torch.float32 .*, but got torch.float16"),
    ],
)
def test_errors(change, message):
    with pytest.raises(ValueError, match=message):
        MaxPool2dKernel(**{**ARGUMENTS, **change})(torch.zeros(2, 3, 11, 14, dtype=torch.float16))


@pytest.mark.parametrize(("kernel", "stride"), [*WALKED, (4, 2)])
@pytest.mark.parametrize("shape", [(9, 7, 20, 22), (1, 3, 201, 130)], ids=name)
def test_no_config_changes_a_result(device, shape, kernel, stride):
    x = awkward(shape, torch.bfloat16, device=device)
    want = F.max_pool2d(x.cpu(), kernel, stride, 1, return_indices=True)
    pool = square(MaxPool2dWithIndicesKernel, shape, kernel, stride, x.dtype)
    for config in [
        *pool.autotune_configs,
        {"block_m": 1, "threads": 32},
        {"block_m": 4096, "threads": 1024},
    ]:
        pool.config = config
        output, indices = pool(x)
        assert_identical(output, want[0])
        assert torch.equal(indices.cpu(), want[1])


def test_config_selects_the_launch(gpu, tmp_path):
    x = torch.randn(8, 64, 32, 32, device=gpu)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for config in ({"block_m": 128, "threads": 512}, {"block_m": 512, "threads": 128}):
            square(MaxPool2dKernel, x.shape, 3, 2, config=config)(x)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    small, large = (event["args"] for event in events if "tile_maxima" in event.get("name", ""))
    assert (small["block"][0], large["block"][0]) == (512, 128)
    assert small["grid"][0] > 3 * large["grid"][0]


def test_tuning_keeps_the_fastest(gpu):
    fastest = {"block_m": 512, "threads": 128}

    class Hindered(MaxPool2dKernel):
        def _run(self, x, config):
            if config != fastest:
                torch.cuda._sleep(5_000_000)
            return super()._run(x, config)

    state = torch.cuda.get_rng_state()
    pool = square(Hindered, (4, 8, 30, 30), 3, 2, tune=True)
    assert pool.config == fastest
    assert torch.equal(torch.cuda.get_rng_state(), state)
    x = torch.randn(4, 8, 30, 30, device=gpu)
    assert_identical(pool(x), F.max_pool2d(x, 3, 2, 1))


def test_without_a_gpu_there_is_nothing_to_tune(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert MaxPool2dKernel(**ARGUMENTS, config={"threads": 64}, tune=True).config["threads"] == 64

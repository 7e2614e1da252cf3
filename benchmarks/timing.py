"""The one timing routine. All times are in microseconds."""

import mmap
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Task = Callable[[], object]

_FLUSH_BYTES = 256 << 20  # Several times any L2 cache.
_CYCLES_PER_MICROSECOND = 3000  # More than any GPU's clock, so that a wait is never too short.
# Microseconds that a host gets beyond its usual time, on each try. The last try always counts,
# since a task that waits for the GPU is late whatever it gets.
_MARGINS = (200, 10_000)


def all_times(
    tasks: Sequence[Task], device: torch.device, runs: int, seconds: float = 0
) -> list[tuple[float, ...]]:
    """Takes tasks that have run before in turn, so that a drift in speed reaches all of them.

    Quick tasks are the noisiest, so rounds go on past `runs` for `seconds`, up to 31 of them.
    """
    timers = [_gpu_timer(task) if device.type == "cuda" else _wall_timer(task) for task in tasks]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < runs or (len(rounds) < 31 and time.perf_counter() < deadline):
        rounds.append([timer() for timer in timers])
    return list(zip(*rounds, strict=True))


def median_times(
    tasks: Sequence[Task], device: torch.device, runs: int, seconds: float = 0
) -> list[float]:
    return [statistics.median(times) for times in all_times(tasks, device, runs, seconds)]


def host_time(task: Task, runs: int = 30, burst: int = 10) -> float:
    """How long the caller is kept by a task that only queues work on the GPU."""
    timer = _wall_timer(task)
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        times += [timer() for _ in range(burst)]
    return statistics.median(times)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written by a large copy, per microsecond."""
    source = torch.rand(_FLUSH_BYTES, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_times([lambda: target.copy_(source)], device, 10)[0]


def allocation_bandwidth() -> float:
    """Bytes of new memory that the system clears and maps per microsecond, in huge pages."""

    def touch_new_pages() -> None:
        pages = mmap.mmap(-1, 2 * _FLUSH_BYTES, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(pages, dtype=torch.uint8)[:: mmap.PAGESIZE].fill_(1)

    # The least, since a virtual machine's first touches of a page are many times slower.
    return 2 * _FLUSH_BYTES / min(_wall_timer(touch_new_pages)() for _ in range(15))


def _wall_timer(task: Task) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        task()
        return (time.perf_counter() - start) * 1e6

    return timer


def _gpu_timer(task: Task) -> Callable[[], float]:
    queueing = 2 * host_time(task, runs=3, burst=1)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer() -> float:
        for margin in _MARGINS:
            # The GPU spins until all launches are queued, so that the events see no host time.
            torch.cuda._sleep(int((queueing + margin) * _CYCLES_PER_MICROSECOND))
            torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
            start.record()
            task()
            end.record()
            host_was_late = start.query()
            end.synchronize()
            if not host_was_late:
                break
        return start.elapsed_time(end) * 1e3

    return timer

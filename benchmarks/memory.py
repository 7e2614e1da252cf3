"""The most memory that a task holds at once, by PyTorch's allocators."""

import itertools
import os

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import Task


def peak_bytes(task: Task, device: torch.device) -> int:
    """Its results count; what was allocated before it does not."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        task()
        return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
    # The CPU allocator keeps no statistics, but tells the profiler of every change.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        task()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes), default=0)

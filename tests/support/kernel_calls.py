"""Shows whose kernels ran."""

import contextlib
from collections import Counter

import pytest
import torch

from warpgather._backend.c_interface import sampling
from warpgather._backend.c_interface.call import Call
from warpgather._torch import HAS_CUSTOM_OPERATORS


class _Counts:
    """`ours` and `theirs` are forward passes of deformable attention."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.fused = self.of_warpgather = 0

    @property
    def ours(self):
        return self.counts["ms_deform_attn"]

    @property
    def theirs(self):
        return self.counts["grid_sampler_2d"]


class _CallsInC(_Counts):
    """Where no dispatch mode sees our kernels."""

    def __enter__(self):
        self._patch, run, sample = pytest.MonkeyPatch(), Call.run, torch.grid_sampler

        def ours(call, arguments):
            is_forward = not call._function.__name__.endswith("backward")
            gradient = "gradient" if call.op == "max_pool2d" else "gradients"
            self.counts[call.op if is_forward else f"_{call.op}_{gradient}"] += 1
            self.of_warpgather += 1
            run(call, arguments)

        def theirs(*arguments):
            self.counts["grid_sampler_2d"] += 1
            return sample(*arguments)

        self._patch.setattr(Call, "run", ours)
        self._patch.setattr(torch, "grid_sampler", theirs)
        return self

    def __exit__(self, *_):
        self._patch.undo()


KernelCalls = _CallsInC
if HAS_CUSTOM_OPERATORS:
    from torch.utils._python_dispatch import TorchDispatchMode

    class KernelCalls(_Counts, TorchDispatchMode):
        """Counts operators by name."""

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            name = function.overloadpacket.__name__
            self.counts[name] += 1
            self.of_warpgather += function.namespace == "warpgather"
            self.fused += name == "ms_deform_attn" and len(arguments) == 11
            return function(*arguments, **(keywords or {}))


def graph_recorder():
    """A backend for torch.compile, and the list that gets the operators of its graphs."""
    targets = []

    def backend(graph, _):
        parts = (part for part in graph.modules() if hasattr(part, "graph"))
        targets.extend(node.target for part in parts for node in part.graph.nodes)
        return graph

    return backend, targets


@contextlib.contextmanager
def eager_kernels():
    """Counts those that only plain eager calls reach, and that a dispatch mode would turn off."""
    counts, run_glue = Counter(), Call.run_glue

    def glue(call, function, *arguments):
        counts[function.__name__.partition("_host_")[2]] += 1
        run_glue(call, function, *arguments)

    def counted(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "run_glue", glue)
        for name in ("packed_attention", "packed_attention_gradients", "write_feature_gradient"):
            patch.setattr(sampling, name, counted(name, getattr(sampling, name)))
        yield counts

"""Shows whose kernels ran."""

from collections import Counter

from versions import later

TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")


class KernelCalls(TorchDispatchMode):
    """Counts operators by name. `ours` and `theirs` are forward passes of deformable attention."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.fused = self.of_warpgather = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        self.counts[name] += 1
        self.of_warpgather += function.namespace == "warpgather"
        self.fused += name == "ms_deform_attn" and len(arguments) == 11
        return function(*arguments, **(keywords or {}))

    @property
    def ours(self):
        return self.counts["ms_deform_attn"]

    @property
    def theirs(self):
        return self.counts["grid_sampler_2d"]


def graph_recorder():
    """A backend for torch.compile, and the list that gets the operators of its graphs."""
    targets = []

    def backend(graph, _):
        parts = (part for part in graph.modules() if hasattr(part, "graph"))
        targets.extend(node.target for part in parts for node in part.graph.nodes)
        return graph

    return backend, targets

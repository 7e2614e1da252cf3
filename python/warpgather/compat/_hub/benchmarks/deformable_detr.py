"""For `kernels benchmark`: the forward pass, checked against warpgather's reference."""

import torch
from kernels.benchmark import Benchmark

import warpgather as wg

SHAPES = [(64, 64), (32, 32), (16, 16), (8, 8)]
HEADS, CHANNELS, POINTS = 8, 32, 4


class DeformableAttention(Benchmark):  # type: ignore[misc]
    seed = 0

    def setup(self, batch: int = 2, queries: int = 300) -> None:
        device = self.device
        self.shapes = torch.tensor(SHAPES, device=device)
        areas = self.shapes.prod(1)
        self.starts = areas.cumsum(0) - areas
        self.value = torch.randn(batch, int(areas.sum()), HEADS, CHANNELS, device=device)
        samples = (batch, queries, HEADS, len(SHAPES), POINTS)
        self.locations = torch.rand(*samples, 2, device=device)
        self.weights = torch.rand(samples, device=device).softmax(-1)

    def setup_large(self) -> None:
        self.setup(batch=8, queries=900)

    def benchmark_base(self) -> None:
        self.out = self.kernel.ms_deform_attn_forward(
            self.value, self.shapes, self.starts, self.locations, self.weights, 64
        )

    def verify_base(self) -> torch.Tensor:
        return wg.reference.ms_deform_attn(self.value, SHAPES, self.locations, self.weights)

    benchmark_large, verify_large = benchmark_base, verify_base

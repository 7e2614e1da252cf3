"""For `kernels benchmark`: the weighted sum, checked against warpgather's reference."""

import torch
from kernels.benchmark import Benchmark

import warpgather as wg

HASHES, BITS, WEIGHT_CHANNELS = 32, 9, 32


class WeightedCumulation(Benchmark):  # type: ignore[misc]
    seed = 0

    def setup(self, batch: int = 2, tokens: int = 128, channels: int = 64) -> None:
        device = self.device
        mask = torch.ones(batch, tokens, dtype=torch.int32, device=device)
        query, key, self.value = torch.randn(3, batch, tokens, channels, device=device)
        self.codes = self.kernel.fast_hash(mask, query, mask, key, HASHES, BITS, True, 1)
        self.weights = torch.randn(2, batch, tokens, WEIGHT_CHANNELS, device=device).unbind()
        self.queries, self.keys = zip((mask, mask), self.codes, self.weights)

    def setup_large(self) -> None:
        self.setup(batch=4, tokens=512, channels=128)

    def benchmark_base(self) -> None:
        self.out = self.kernel.lsh_weighted_cumulation(
            *self.queries, *self.keys, self.value, 2**BITS, True, 1
        )

    def verify_base(self) -> torch.Tensor:
        inputs = (*self.codes, *self.weights, self.value)
        return wg.reference.lsh.weighted_cumulation(*inputs)

    benchmark_large, verify_large = benchmark_base, verify_base

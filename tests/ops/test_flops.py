"""The counts that the manual gives."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import warpgather as wg

SHAPES = [(3, 4), (2, 2)]
B, Q, M, D, L, P = 2, 7, 3, 5, 2, 4
SAMPLES = B * Q * M * L * P


class Attend(torch.nn.Module):
    def __init__(self, function=wg.ms_deform_attn, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, value, locations, weights):
        return self.function(value, SHAPES, locations, weights, **self.options)


class Aggregate(torch.nn.Module):
    def forward(self, value, locations, weights):
        samples = (locations[:, :, :, :1, 0], weights[:, :, :, None, :, :1])
        return wg.deformable_aggregation(value.flatten(2), [SHAPES], *samples)


class Convolve(torch.nn.Module):
    def forward(self, value, locations, weights):
        image = value.reshape(B, 2, 8, M * D)
        return wg.dcn(
            image,
            *(one.reshape(B, 1, Q, -1) for one in (locations, weights)),
            (2, P),
            padding=(0, 1),
        )


class Hash(torch.nn.Module):
    def forward(self, value, locations, weights):
        tokens = value[:, :, 0]
        return wg.lsh_attention(tokens.detach(), tokens.detach(), tokens, num_hashes=6, code_bits=2)


# The multiply-adds of the forward pass, and how many times that many the backward pass has.
CASES = {
    "attention": (Attend(), 4 * SAMPLES * D, 2),
    "discrete": (Attend(mode="discrete"), SAMPLES * D, 2),
    "geometric": (Attend(wg.geometric_kernel_attn), SAMPLES * D, 2),
    "dcn": (Convolve(), 4 * SAMPLES * D, 2),
    "aggregation": (Aggregate(), 4 * B * Q * M * L * (M * D), 2),
    "lsh": (Hash(), 6 * B * (16 + 16) * D, 1),
}


def inputs(device="cpu"):
    shapes = [(B, 16, M, D), (B, Q, M, L, P, 2), (B, Q, M, L, P)]
    return tuple(torch.rand(shape, device=device, requires_grad=True) for shape in shapes)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", CASES)
def test_flop_counter_mode(name, device):
    layer, forward, backward = CASES[name]
    with FlopCounterMode(display=False) as counter, torch.inference_mode():
        layer(*(tensor.detach() for tensor in inputs(device)))
    assert counter.get_total_flops() == 2 * forward
    with FlopCounterMode(display=False) as counter:
        layer(*inputs(device)).sum().backward()
    assert counter.get_total_flops() == 2 * forward * (1 + backward)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_fvcore(name, monkeypatch):
    # It needs names of torch.jit that recent versions have made private.
    for public in ("script", "trace"):
        monkeypatch.setattr(
            torch.jit, public, getattr(getattr(torch.jit, f"_{public}"), public), False
        )
    analysis = pytest.importorskip("fvcore.nn").FlopCountAnalysis
    layer, forward, _ = CASES[name]
    assert analysis(layer, inputs()).total() == forward

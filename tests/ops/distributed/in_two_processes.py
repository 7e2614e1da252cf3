"""Checks that each process runs under torchrun. Each compares with the work of a single one."""

import contextlib
import copy
import itertools
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import warpgather as wg

SHAPES = [(5, 7), (3, 2)]
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Network(nn.Module):
    """Every operator that has a derivative; the pooling through `accelerate`."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 1), nn.MaxPool2d(2))
        self.attention = wg.nn.MSDeformAttn(32, n_levels=1, n_heads=2)
        self.heads = nn.Linear(32, 12)
        nn.init.normal_(self.attention.sampling_offsets.weight)
        self.register_buffer("signs", torch.randint(2, (1, 3, 1, 32)))
        wg.accelerate(self)

    def forward(self, images):
        pixels, shapes = self.stem(images).flatten(2).transpose(1, 2), [(4, 5)]
        numbers = self.heads(pixels).sigmoid()
        points, weights = numbers[..., :8].unflatten(2, (1, 1, 4, 2)), numbers[:, :, None, None, 8:]
        pixels = self.attention(pixels, points[:, :, 0, :, 0], pixels, shapes)
        pixels = wg.geometric_kernel_attn(pixels[:, :, None], shapes, points * 5, weights)
        samples = (points[:, :, 0].transpose(2, 3), weights.transpose(2, 4)[..., None])
        pixels = wg.deformable_aggregation(pixels, [shapes], *samples)
        signs = self.signs.expand(len(images), -1, -1, -1)
        return wg.lsh_attention(pixels, pixels, pixels, num_hashes=8, code_bits=2, signs=signs)


def train(model, images):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        optimizer.zero_grad()
        model(images).sin().mean().backward()
        optimizer.step()
    return [whole(parameter.detach()) for parameter in model.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(mesh, distribute):
    model, images = Network().to(mesh.device_type), torch.randn(4, 3, 8, 10).to(mesh.device_type)
    want = train(copy.deepcopy(model), images)
    assert not any(map(torch.equal, want, model.parameters()))
    got = train(distribute(model), images.chunk(2)[dist.get_rank()])
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-11)


@check
def ddp(mesh):
    assert_trains_alike(mesh, nn.parallel.DistributedDataParallel)


@check
def fsdp2(mesh):
    def shard(model):
        fully_shard(model.attention, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_trains_alike(mesh, shard)


def assert_shards(mesh, function, inputs, axes, output_axis, wanted=None, moves=False):
    """Axes are None for whole tensors, and lists on a mesh of several dimensions."""

    def placed(axis):
        each = axis if isinstance(axis, list) else [axis]
        return tuple(Replicate() if one is None else Shard(one) for one in each)

    wanted = wanted or [True] * len(inputs)
    plain = [t.to(mesh.device_type).requires_grad_(w) for t, w in zip(inputs, wanted, strict=True)]
    spread = [
        distribute_tensor(tensor.detach(), mesh, placed(axis)).requires_grad_(tensor.requires_grad)
        for tensor, axis in zip(plain, axes, strict=True)
    ]
    with contextlib.nullcontext() if moves is None else CommDebugMode() as communication:
        got = function(*spread)
    assert moves is None or bool(communication.get_total_counts()) == moves
    assert got.placements == placed(output_axis)
    want = function(*plain)
    assert (got.shape, got.stride()) == (want.shape, want.stride())
    torch.testing.assert_close(got.full_tensor(), want)
    got.full_tensor().sin().sum().backward()
    want.sin().sum().backward()
    torch.testing.assert_close([whole(t.grad) for t in spread], [t.grad for t in plain])


def attention(batch=3, heads=4, queries=5):
    samples = (batch, queries, heads, 2, 3)
    return [torch.randn(batch, 41, heads, 6), torch.rand(*samples, 2), torch.randn(samples)]


def attend(value, locations, weights, **options):
    return wg.ms_deform_attn(value, SHAPES, locations, weights, **options)


ATTENTION_AXES = [((0, 0, 0), 0), ((2, 2, 2), 2), ((None, 1, 1), 1), ((None,) * 3, None)]


@check
def attention_by_batch_heads_and_queries(mesh):
    def geometric(value, locations, weights):
        return wg.geometric_kernel_attn(value, SHAPES, locations * 6, weights)

    functions = [attend, partial(attend, softmax=True), partial(attend, mode="discrete"), geometric]
    for function, (axes, output) in itertools.product(functions, ATTENTION_AXES):
        assert_shards(mesh, function, attention(), axes, output)


@check
def dcn_by_batch_and_groups(mesh):
    def tensors(*samples):
        return [torch.randn(3, 4, 5, 12), *(torch.randn(3, 4, 5, *one) for one in samples)]

    dcn = partial(wg.dcn, padding=1, softmax=True)
    for axis, samples in itertools.product((0, 3), [[(72,), (36,)], [(4, 9, 2), (4, 9)]]):
        assert_shards(mesh, dcn, tensors(*samples), [axis] * 3, axis)
    assert_shards(mesh, dcn, tensors((54,), (27,)), [3] * 3, None, moves=True)
    assert_shards(mesh, dcn, tensors((72,), (36,)), [1] * 3, None, moves=True)


@check
def only_some_gradients(mesh):
    for wanted in ([True, False, False], [False, True, False], [False, False, True]):
        assert_shards(mesh, attend, attention(), (None, 1, 1), 1, wanted)


@check
def a_process_without_work(mesh):
    assert_shards(mesh, attend, attention(batch=1), (0, 0, 0), 0)
    assert_shards(mesh, attend, attention(queries=1), (None, 1, 1), 1)


@check
def other_placements_are_redistributed(mesh):
    assert_shards(mesh, attend, attention(heads=3), (2, 2, 2), None, moves=True)
    assert_shards(mesh, attend, attention(), (1, 1, 1), 1, moves=True)
    assert_shards(mesh, attend, attention(), (3, 4, None), None, moves=True)
    assert_shards(mesh, attend, attention(), (0, None, None), 0)
    value, *samples = (tensor.to(mesh.device_type) for tensor in attention())
    halves = DTensor.from_local(value / 2, mesh, [Partial()])
    got = attend(halves, *(distribute_tensor(tensor, mesh, [Shard(1)]) for tensor in samples))
    torch.testing.assert_close(got.full_tensor(), attend(value, *samples))


@check
def a_mesh_of_two_dimensions(mesh):
    for shape in [(1, 2), (2, 1)]:
        grid = init_device_mesh(mesh.device_type, shape)
        assert_shards(grid, attend, attention(), ([0, 2], [0, 2], [0, 2]), [0, 2])
        assert_shards(grid, attend, attention(), ([2, None], [2, 1], [2, 1]), [2, 1])


@check
def the_layer_with_replicated_weights(mesh):
    layer = wg.nn.MSDeformAttn(8, n_levels=2, n_heads=2).to(mesh.device_type)
    nn.init.normal_(layer.sampling_offsets.weight)
    spread = dist.tensor.distribute_module(copy.deepcopy(layer), mesh)

    def function(query, points, pixels):
        return (spread if isinstance(query, DTensor) else layer)(query, points, pixels, SHAPES)

    inputs = [torch.randn(4, 6, 8), torch.rand(4, 6, 2, 2), torch.randn(4, 41, 8)]
    assert_shards(mesh, function, inputs, (0, 0, 0), 0)


@check
def geometry_as_a_dtensor(mesh):
    shapes = distribute_tensor(torch.tensor(SHAPES), mesh, [Shard(0)])
    inputs = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in attention()]
    got = wg.ms_deform_attn(inputs[0], shapes, *inputs[1:])
    torch.testing.assert_close(got.full_tensor(), attend(*map(whole, inputs)))


@check
def aggregation_by_batch_groups_and_anchors(mesh):
    def aggregate(features, locations, weights):
        return wg.deformable_aggregation(features, [SHAPES], locations, weights)

    for axes, output in [((0, 0, 0), 0), ((2, None, 5), 2), ((None, 1, 1), 1)]:
        inputs = [torch.randn(3, 41, 12), torch.rand(3, 5, 2, 1, 2), torch.randn(3, 5, 2, 1, 2, 4)]
        assert_shards(mesh, aggregate, inputs, axes, output)


@check
def pooling_by_batch_and_channels(mesh):
    pool = partial(wg.max_pool2d, kernel_size=3, stride=2)
    for axis, output in [(0, 0), (1, 1), (2, None)]:
        assert_shards(mesh, pool, [torch.randn(2, 4, 7, 9)], [axis], output, moves=output is None)
    images = distribute_tensor(torch.randn(2, 4, 7, 9), mesh, [Shard(1)])
    got, want = (pool(one, return_indices=True) for one in (images, images.full_tensor()))
    torch.testing.assert_close([*map(whole, got)], want)


@check
def lsh_attention_by_batch_and_heads(mesh):
    mask = (torch.rand(3, 9) > 0.3).to(mesh.device_type)

    def function(*vectors):
        # Only the first process's draw counts.
        torch.manual_seed(dist.get_rank() if isinstance(vectors[0], DTensor) else 0)
        return wg.lsh_attention(*vectors, key_mask=mask, num_hashes=8, code_bits=2)

    for shape, axis in [((3, 3, 9, 8), 0), ((3, 3, 9, 8), 1), ((3, 9, 8), 0), ((3, 9, 8), None)]:
        assert_shards(mesh, function, torch.randn(3, *shape).unbind(), [axis] * 3, axis, moves=None)


@check
def compiled(mesh):
    function = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_shards(mesh, function, attention(), (None, 1, 1), 1, moves=None)


@check
def errors(mesh):
    value, locations, weights = (distribute_tensor(t, mesh, [Shard(0)]) for t in attention())
    with pytest.raises(RuntimeError, match=r"weights must be a DTensor on .* a plain tensor"):
        attend(value, locations, weights.full_tensor())
    # The first process's parts would fit each other.
    with pytest.raises(RuntimeError, match="locations must have shape"):
        attend(distribute_tensor(attention(batch=4)[0], mesh, [Shard(0)]), locations, weights)


def main(device, folder):
    if device == "cuda":
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.set_default_dtype(torch.float64)
    mesh, outcomes = init_device_mesh(device, (2,)), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

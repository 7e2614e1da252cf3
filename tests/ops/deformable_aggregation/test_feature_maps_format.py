import itertools

import pytest
import torch
from kernel_calls import eager_kernels
from tensors import DTYPES, assert_same_bits, in_memory_order, misaligned
from versions import needs, zip_equal

import warpgather as wg
from warpgather import _torch


def maps(cameras, shapes, device="cpu", **options):
    return [torch.randn(2, cameras, 3, *shape, device=device, **options) for shape in shapes]


@pytest.mark.parametrize("layout", ["dense", "channels last"])
def test_each_pixel_is_at_its_start_also_in_later_groups(device, layout):
    groups = [maps(2, [(4, 6), (2, 3)], device), tuple(maps(1, [(3, 2), (1, 1)], device))]
    if layout == "channels last":
        groups = [[m.movedim(2, 4).contiguous().movedim(4, 2) for m in group] for group in groups]
    features, shapes, starts = wg.feature_maps_format(groups)
    assert (features.shape, features.is_contiguous()) == ((2, 67, 3), True)
    assert shapes.tolist() == [[[4, 6], [2, 3]], [[4, 6], [2, 3]], [[3, 2], [1, 1]]]
    assert starts.tolist() == [[0, 24], [30, 54], [60, 66]]
    assert {(t.dtype, t.device) for t in (shapes, starts)} == {(torch.int64, features.device)}
    for camera, (group, within) in enumerate([(0, 0), (0, 1), (1, 0)]):
        for scale, (height, width) in enumerate(shapes[camera].tolist()):
            for y, x in itertools.product(range(height), range(width)):
                pixel = features[:, starts[camera, scale] + y * width + x]
                assert torch.equal(pixel, groups[group][scale][:, within, :, y, x])


def test_it_does_not_wait_for_the_gpu_and_replays_as_a_graph(gpu):
    scales = maps(2, [(4, 6), (2, 3)], gpu)
    wg.feature_maps_format(scales)
    _torch.keep_gpu_busy(2 * 10**9)
    want = wg.feature_maps_format(scales)
    assert not torch.cuda.current_stream().query()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = wg.feature_maps_format(scales)
    graph.replay()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


LAYOUTS = {
    "dense": lambda maps: maps,
    "channels last": lambda maps: in_memory_order(maps, [0, 1, 3, 4, 2]),
    "misaligned": misaligned,
    "padded": lambda maps: in_memory_order(maps, [1, 0, 2, 3, 4], padding=1),
    "every other": lambda maps: torch.stack([maps, maps], -1)[..., 0],
    "expanded": lambda maps: maps[:1, :, :1].expand(maps.shape),
}


def table_of(groups):
    cameras = [[maps[:, i] for maps in group] for group in groups for i in range(group[0].shape[1])]
    return torch.cat([maps.flatten(2) for scales in cameras for maps in scales], 2).transpose(1, 2)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [1, 67, 136])
def test_one_kernel_moves_the_bits_each_way(device, dtype, layout, channels):
    shapes = [(12, 22), (9, 15), (4, 6), (1, 3), (1, 1)]
    groups = [
        [torch.randn(2, cameras, channels, *shape).to(device, dtype) for shape in shapes]
        for cameras in (3, 1)
    ]
    groups = [[LAYOUTS[layout](maps).requires_grad_() for maps in group] for group in groups]
    leaves, want = [*groups[0], *groups[1]], table_of(groups)
    gradient = torch.randn(want.shape).to(want)
    with eager_kernels() as counts:
        got = wg.feature_maps_format(groups)[0]
        gradients = torch.autograd.grad(got, leaves, gradient)
    assert counts == {"copy_maps": 2}
    assert got.is_contiguous()
    expected = [want, *torch.autograd.grad(want, leaves, gradient)]
    assert_same_bits(
        *([x.detach().contiguous() for x in xs] for xs in ([got, *gradients], expected))
    )
    if channels > 1:
        assert (gradients[0].stride(2) == 1) == (layout == "channels last")


def test_gradients_of_some_maps_from_one_with_any_strides(device):
    scales = maps(2, [(4, 6), (2, 3), (1, 2)], device)
    scales[1].requires_grad_()
    table = wg.feature_maps_format(scales)[0]
    for gradient in (
        torch.ones((), device=device).expand(table.shape),
        table_of([scales]).detach(),
    ):
        got = torch.autograd.grad(table, scales[1], gradient, retain_graph=True)
        assert_same_bits(got, torch.autograd.grad(table_of([scales]), scales[1], gradient))


def test_other_dtypes_and_empty_maps():
    for scales in (
        [one.long() for one in maps(2, [(4, 6), (2, 3)])],
        [*maps(2, [(4, 6)]), *maps(2, [(2, 3)], dtype=torch.float64)],
        maps(2, [(4, 6), (0, 3)]),
    ):
        torch.testing.assert_close(wg.feature_maps_format(scales)[0], table_of([scales]))


@needs("2.4")
def test_second_derivatives_forward_mode_and_batched_gradients():
    scales = maps(1, [(2, 2), (1, 2)], dtype=torch.float64, requires_grad=True)

    def table(*given):
        return wg.feature_maps_format(given)[0].sin()

    assert torch.autograd.gradcheck(table, scales, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(table, scales, fast_mode=True)


def test_the_inverse_is_nested_even_for_one_group(device):
    scales = maps(3, [(4, 6), (2, 3)], device, dtype=torch.bfloat16)
    formatted = wg.feature_maps_format(scales)
    assert isinstance(formatted, list)
    torch.testing.assert_close(wg.feature_maps_format(formatted, True), [scales], rtol=0, atol=0)


def test_the_inverse_joins_only_consecutive_cameras_of_equal_sizes_and_ignores_the_starts():
    wide, tall = [(2, 6), (1, 3)], [(6, 2), (3, 1)]
    groups = [maps(1, wide), maps(2, wide), maps(1, tall), maps(2, wide)]
    features, shapes, starts = wg.feature_maps_format(groups)
    joined = [torch.cat(pair, 1) for pair in zip_equal(*groups[:2])]
    found = wg.feature_maps_format([features, shapes.int(), starts * 0], inverse=True)
    torch.testing.assert_close(found, [joined, *groups[2:]], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_casts_nothing(device, dtype):
    groups = [maps(2, [(4, 6), (2, 3)], device, dtype=dtype) for _ in range(2)]
    with torch.autocast(device.type, torch.bfloat16):
        formatted = wg.feature_maps_format(groups)
    torch.testing.assert_close(formatted, wg.feature_maps_format(groups), rtol=0, atol=0)


def test_both_ways_are_differentiable():
    scales = maps(2, [(2, 3), (1, 2)], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *given: wg.feature_maps_format(given)[0], scales)
    features, *geometry = wg.feature_maps_format(scales)
    assert torch.autograd.gradcheck(
        lambda table: tuple(wg.feature_maps_format([table, *geometry], inverse=True)[0]), features
    )


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (torch.ones(2, 3), TypeError, r"feature_maps must be a list .* got torch.float32 \[2, 3\]"),
        ([], TypeError, "feature_maps must be a list .* got a list of 0"),
        ([[]], TypeError, r"feature_maps\[0\] must be a list .* got a list of 0"),
        ([None], TypeError, r"feature_maps\[0\] must be a tensor .* got NoneType"),
        ([torch.ones(2, 3, 4, 5)], RuntimeError, r"feature_maps\[0\] must .* \[2, 3, 4, 5\]"),
        (
            maps(2, [(4, 6)]) + maps(1, [(2, 3)]),
            RuntimeError,
            r"feature_maps\[1\] must have .* \[2, 2, 3\] on cpu, but got .* \[2, 1, 3, 2, 3\]",
        ),
        (
            maps(1, [(4, 6)]) + maps(1, [(2, 3)], "meta"),
            RuntimeError,
            r"feature_maps\[1\] must have .* on cpu, but got .* on meta",
        ),
        (
            [maps(1, [(4, 6), (2, 3)]), maps(1, [(2, 3)])],
            TypeError,
            r"feature_maps\[1\] must be .* of 2 scales, but got a list of 1",
        ),
    ],
)
def test_bad_maps(given, error, message):
    with pytest.raises(error, match=f"^feature_maps_format: {message}"):
        wg.feature_maps_format(given)


def test_bad_triples():
    features, shapes, starts = wg.feature_maps_format(maps(2, [(4, 6)]))
    with pytest.raises(RuntimeError, match=r"must describe the 47 pixels .* describes 48"):
        wg.feature_maps_format([features[:, 1:], shapes, starts], inverse=True)
    for triple in ([features, shapes], [features, shapes[0], starts], [features, shapes > 0, 0]):
        with pytest.raises(
            TypeError, match=r"with inverse=True, .* got torch.float32 \[2, 48, 3\]"
        ):
            wg.feature_maps_format(triple, inverse=True)

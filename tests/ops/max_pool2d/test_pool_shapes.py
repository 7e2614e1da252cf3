"""Every kind of window, size, layout and alignment."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pool_cases import DTYPES, LAYOUTS, WALKED, assert_identical, assert_matches, awkward, name
from versions import zip_equal

import warpgather as wg

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=name)


@st.composite
def sides(draw):
    """Size, kernel, stride, padding, dilation."""
    kernel, dilation = draw(st.integers(1, 6)), draw(st.sampled_from([1, 1, 2, 3, 7]))
    padding = draw(st.integers(0, kernel // 2))
    least = max((kernel - 1) * dilation + 1 - 2 * padding, 1)
    return least + draw(st.integers(0, 40)), kernel, draw(st.integers(1, 5)), padding, dilation


@settings(max_examples=120)
@given(
    y=sides(),
    x=sides(),
    channels=st.sampled_from([1, 2, 3, 8, 16, 21]),
    ceil_mode=st.booleans(),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_window(backend, y, x, channels, ceil_mode, dtype, layout):
    size, *window = zip_equal(y, x)
    input = awkward((2, channels, *size), dtype, layout, backend)
    assert_matches(input, *window, ceil_mode, oracle=wg.reference.max_pool2d)


@settings(max_examples=200)
@given(y=sides(), x=sides(), ceil_mode=st.booleans(), layout=st.sampled_from(LAYOUTS))
def test_the_reference_is_pytorch_where_no_window_is_empty(y, x, ceil_mode, layout):
    size, *window = zip_equal(y, x)
    assume(wg.reference.max_pool2d(torch.ones(1, *size), *window, ceil_mode).isfinite().all())
    input = awkward((2, 5, *size), layout=layout)
    assert_matches(input, *window, ceil_mode, pool=wg.reference.max_pool2d)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name)
@pytest.mark.parametrize(("kernel", "stride"), WALKED)
def test_common_windows_with_each_padding_and_remainder(backend, kernel, stride, dtype, layout):
    for padding in range(kernel // 2 + 1):
        for index, size in enumerate(
            [(1, 1), (2, 5), (5, 2), (6, 7), (7, 6), (9, 2), (20, 20), (55, 37)]
        ):
            if min(size) + 2 * padding >= kernel:
                input = awkward((3, 8, *size), dtype, layout, backend)
                assert_matches(input, kernel, stride, padding, 1, bool((index + padding) % 2))


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name)
@pytest.mark.parametrize(("kernel", "stride"), [*WALKED, (2, 3), (4, 3), (9, 1), (17, 2)])
def test_small_planes_and_bands(device, kernel, stride, dtype, layout):
    for shape in [(3, 8, 9, 11), (2, 8, 7, 10), (1, 8, 61, 75)]:
        input = awkward(shape, dtype, layout, device)
        assert_matches(input, kernel, stride, kernel // 2, 1, True)


@each_layout
@pytest.mark.parametrize(("kernel", "stride"), WALKED)
@pytest.mark.parametrize(
    "shape",
    [(67, 72, 13, 13), (1, 2, 301, 402), (1, 1, 7, 3001), (1, 1, 6, 20001), (1, 8, 9001, 5)],
    ids=name,
)
def test_many_planes_and_long_sides(device, shape, kernel, stride, layout):
    dtype = torch.float32 if kernel == 3 else torch.bfloat16
    assert_matches(awkward(shape, dtype, layout, device), kernel, stride, (kernel - 1) // 2)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name)
@pytest.mark.parametrize(
    ("shape", "kernel", "padding"),
    [
        ((2, 64, 20, 20), 5, 2),
        ((1, 70, 31, 3), 9, 4),
        ((3, 34, 1, 1), 5, 2),
        ((1, 32, 13, 17), 13, 6),
        ((2, 32, 15, 8), (4, 7), (2, 3)),
        ((2, 32, 15, 8), (9, 3), (0, 1)),
    ],
    ids=name,
)
def test_large_windows_on_narrow_images_of_many_channels(device, shape, kernel, padding, dtype):
    assert_matches(awkward(shape, dtype, torch.channels_last, device), kernel, 1, padding)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize(
    "window",
    [
        (9, 1, 4),
        (7, 2, 3, 1, True),
        (13, 1, 0),
        (3, 3, 1, 1, True),
        (3, 2, 1, 2),
        ((8, 5), (1, 4), (4, 2), (1, 6)),
        ((2, 1), (2, 1)),
        ((97, 45), 1),
    ],
    ids=name,
)
def test_rare_windows_on_inputs_that_fill_a_gpu(gpu, window, dtype, layout):
    """A thread takes more rows once there are threads enough."""
    assert_matches(awkward((12, 40, 97, 45), dtype, layout, gpu), *window)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((7, 7), (7,)),
        ((14, 14), (14,)),
        ((40, 37), ((40, 37),)),
        ((100, 1), ((100, 1),)),
        ((1, 100), ((1, 100),)),
        ((9, 37), ((1, 37),)),
        ((37, 9), ((37, 1),)),
        ((17, 16), ((3, 16), 2, (1, 0))),
        ((30, 41), (9, 8, 4, 1, True)),
        ((3, 70), ((8, 33), (1, 9), (4, 16))),
    ],
    ids=name,
)
def test_large_windows_far_apart(backend, size, window, dtype, layout):
    assert_matches(awkward((3, 11, *size), dtype, layout, backend), *window)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize(
    "window", [((37, 61),), ((1, 61),), ((37, 1),), (9, 11, 4, 1, True)], ids=name
)
def test_planes_rows_and_columns_of_a_large_input(device, window, dtype, layout):
    assert_matches(awkward((6, 21, 37, 61), dtype, layout, device), *window)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize(
    ("height", "window"),
    [(1, ((1, 3), (1, 2), (0, 1))), (2, ((2, 4), 1)), (5, ((2, 3), (4, 1), 0, (3, 2)))],
    ids=name,
)
def test_images_that_are_one_window_high(device, height, window, layout):
    assert_matches(awkward((50, 12, height, 70), layout=layout, device=device), *window)


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("kernel", [(2, 2), (15, 2)], ids=name)
def test_windows_that_dilation_leaves_empty(device, kernel, layout):
    input = awkward((3, 8, 21, 2), torch.bfloat16, layout, device)
    window = kernel, 1, 1, (22 if kernel[0] == 2 else 1, 3)
    assert_matches(input, *window, oracle=wg.reference.max_pool2d)


@each_layout
@pytest.mark.parametrize("kernel", [(16, 16), (17, 16), (1, 256), (257, 1), (33, 40)], ids=name)
def test_windows_either_side_of_a_byte(backend, kernel, layout):
    input = awkward((2, 8, kernel[0] + 3, kernel[1] + 20), layout=layout, device=backend)
    assert_matches(input, kernel, (2, 1), (kernel[0] // 2, kernel[1] // 3))


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=name)
def test_pointers_off_alignment(backend, dtype, layout):
    input = awkward((2, 8, 12, 16), dtype, layout, backend)
    for offset in (1, 3):
        shifted = input.new_empty(input.numel() + offset).as_strided(
            input.shape, input.stride(), offset
        )
        for window in ((3, 2, 1), (5, 1, 2)):
            assert_matches(shifted.copy_(input), *window)

        leaf = input.detach().requires_grad_()
        output = wg.max_pool2d(leaf, 5, 1, 2)
        whole = input.float().nan_to_num(0, 0, 0).round().to(input.dtype)
        [want] = torch.autograd.grad(output, leaf, whole, True)
        [got] = torch.autograd.grad(output, leaf, shifted.copy_(whole))
        assert_identical(got, want)


@each_layout
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[:, :, 1:, 2:],
        lambda x: x[:, 1:7],
        lambda x: x[::2, ::2, ::2, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
)
def test_results_keep_the_layout_of_the_input_or_of_what_it_is_cut_from(device, view, layout):
    input = view(awkward((4, 8, 12, 14), layout=layout, device=device))
    for pool in (wg.reference.max_pool2d, wg.max_pool2d):
        output, indices, gradient = assert_matches(input, 3, 2, 1, pool=pool)
        assert output.stride() == indices.stride() == F.max_pool2d(input, 3, 2, 1).stride()
    assert gradient.is_contiguous() == output.is_contiguous()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(-1, -2),
        lambda x: x.permute(3, 1, 0, 2),
        lambda x: x[:, :1].expand(-1, 5, -1, -1),
    ],
)
def test_other_strides(device, view):
    assert_matches(view(awkward((4, 8, 12, 14), device=device)), (2, 3), (1, 2), 1)


@each_layout
def test_unbatched(device, layout):
    input = awkward((2, 8, 9, 10), layout=layout, device=device)[1]
    output, indices, _ = assert_matches(input, 3, 2)
    assert output.shape == indices.shape == (8, 4, 4)


@each_layout
@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8)], ids=name)
def test_empty(device, shape, layout):
    input = torch.empty(shape, device=device, memory_format=layout, requires_grad=True)
    output, indices = wg.max_pool2d(input, 2, return_indices=True)
    assert output.shape == indices.shape == (*shape[:2], 4, 4)
    assert torch.autograd.grad(output.sum(), input)[0].shape == shape


def test_ceil_mode_starts_no_window_past_the_input(device):
    input = awkward((1, 1, 6, 7), device=device)
    assert assert_matches(input, 1, 2, 0, 1, True)[0].shape == (1, 1, 3, 4)


def test_ceil_mode_takes_a_window_larger_than_the_input(backend):
    assert assert_matches(awkward((1, 3, 2, 2), device=backend), 3, 2, 0, 1, True)[0].numel() == 3


@each_layout
def test_padding_of_a_billion_taps_is_skipped(device, layout):
    input = torch.randn(2, 8, 2, 3, device=device).contiguous(memory_format=layout)
    output = wg.max_pool2d(input.requires_grad_(), (1, 2**30 - 15), 1, (0, 2**29 - 8))
    want = input.amax(3, keepdim=True).expand_as(input)
    assert_identical(output, want)
    assert_identical(*(torch.autograd.grad(one.sum(), input)[0] for one in (output, want)))


@each_layout
@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((5, 3), (1,)),
        ((21, 3), ((5, 1), (2, 1), (2, 0))),
        ((21, 1), ((3, 1), 1, (1, 0), 2)),
        ((4, 4), (2,)),
        ((6, 1), ((2, 1), (3, 1))),
        ((9, 11), ((2, 3), (3, 4), 1, 1, True)),
    ],
    ids=name,
)
def test_shapes_that_the_cpu_copies_turns_stacks_or_selects(cpu_backend, size, window, layout):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        assert_matches(awkward((4, 19, *size), dtype, layout, cpu_backend), *window)


def test_a_huge_stride(backend):
    assert_matches(awkward((2, 3, 5, 6), device=backend), 2, 2**29, 1, 1, True)


def test_a_channels_last_batch_of_200(device):
    input = torch.randn(200, 28, 28, 512, device=device).permute(0, 3, 1, 2)
    output = wg.max_pool2d(input, 2)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(output, F.max_pool2d(input, 2))


@each_layout
@pytest.mark.parametrize(
    "window", [(3, 2, 1), (5, 1, 2), (2, 3, 1, 4), (9, 9, 4), (7, 3, 3)], ids=name
)
@pytest.mark.parametrize("shape", [(1, 5, 211, 301), (7, 101, 21, 23)], ids=name)
def test_threads_that_split_an_image_change_no_bit(cpu_backend, shape, window, layout):
    input = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    want = F.max_pool2d(input, *window)
    grad_output = torch.randn_like(want)
    gradients = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        output = wg.max_pool2d(input, *window)
        assert_identical(output, want)
        gradients += torch.autograd.grad(output, input, grad_output)
        assert_identical(gradients[-1], gradients[0])
    torch.testing.assert_close(gradients[0], torch.autograd.grad(want, input, grad_output)[0])

"""DCN as one of PyTorch's operators, and its errors. The tests of all operators have more."""

import math

import pytest
import torch
from dcn_cases import assert_matches_reference, make_case
from tensors import assert_same_bits
from versions import needs

import warpgather as wg
from warpgather._backend.libraries import ops

WINDOW = ([3, 3], [1, 1], [1, 1], [1, 1], 1.0, True, False)


@needs("2.4")
@pytest.mark.parametrize("form", ["flat", "packed"])
def test_opcheck(device, form):
    case = getattr(make_case(device, torch.bfloat16), form)()
    leaves = [tensor.detach().requires_grad_() for tensor in case.inputs]
    for operator, arguments in [
        (ops.dcn, (*leaves, *WINDOW)),
        (ops._dcn_gradients, (case.grad_output, *case.inputs, *WINDOW, 0, 1, 1, 0)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@needs("2.4")
def test_one_compiled_graph_serves_all_sizes(device):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda *inputs: wg.dcn(*inputs, stride=2, padding=1, offset_scale=2),
        backend=backend,
        dynamic=True,
        fullgraph=True,
    )
    for batch, size in ((4, (15, 21)), (5, (22, 13))):
        case = make_case(device, batch=batch, size=size, stride=2, offset_scale=2).flat()
        assert_same_bits([compiled(*case.inputs)], [case.forward()])
    assert len(graphs) == 1


@needs("1.10")
def test_autocast_and_inference_mode_change_nothing(device):
    case = make_case(device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        output = case.forward()
    assert_same_bits([output], [case.forward()])


def test_a_cuda_graph_replays_both_passes(gpu_backend):
    case, later = make_case(gpu_backend), make_case(gpu_backend)
    case.results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.results()
    for name in ("input", "offsets", "weights", "grad_output"):
        getattr(case, name).copy_(getattr(later, name))
    graph.replay()
    torch.testing.assert_close(results, later.results())


def test_other_devices_run_the_reference(lazy_device):
    case = make_case("cpu")
    with pytest.warns(UserWarning, match="no dcn kernel for lazy"):
        output = case.forward(*(tensor.to(lazy_device) for tensor in case.inputs))
    torch.testing.assert_close(output.cpu(), case.forward())


BAD_SHAPES = [
    (lambda c: c.but(input=c.input[0]), r"input must have shape .* got \[7, 9, 12\]"),
    (
        lambda c: c.but(input=c.input[..., :11]),
        "divides the 11 channels of input, but has 3 groups",
    ),
    (lambda c: c.but(input=c.input[:, :0]), r"height and width .* \(0, 9\)"),
    (lambda c: c.but(offsets=c.offsets[..., :1]), r"offsets must .* got \[2, 7, 9, 3, 9, 1\]"),
    (lambda c: c.but(offsets=c.offsets[:1].flatten(3)), r"offsets must .* got \[1, 7, 9, 54\]"),
    (lambda c: c.but(input=c.input.permute(0, 3, 1, 2)), r"\(7, 9\); input is \[batch, height, w"),
    (lambda c: c.but(weights=c.weights.flatten(3)[..., :26]), "weights must have .*9.* 26"),
    (lambda c: c.but(weights=c.weights[:, :, :, :0]), "but has 0 groups"),
    (lambda c: c.with_options(padding=0), r"weights must .* \(5, 7\), but has \(7, 9\)"),
    (lambda c: c.with_options(remove_center=True), r"weights must .*8\], but got"),
    (
        lambda c: c.with_options(kernel_size=1, remove_center=True),
        r"kernel_size .* \(1, 1\) leaves",
    ),
    (lambda c: c.with_options(kernel_size=(10, 3)), r"hold a window of kernel_size \(10, 3\)"),
    (lambda c: c.with_options(kernel_size=(3, 3, 3)), "kernel_size must have 1 or 2 numbers"),
    (lambda c: c.with_options(stride=0), r"stride must be .*1.* got \(0, 0\)"),
    (lambda c: c.with_options(dilation=(1, 0)), r"dilation must be .*1.* got \(1, 0\)"),
    (lambda c: c.with_options(padding=-1), r"padding must be .*0.* got \(-1, -1\)"),
    (lambda c: c.with_options(offset_scale=math.nan), "offset_scale must be finite.* nan"),
]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        *BAD_SHAPES,
        (lambda c: c.with_options(padding=2**27), "with padding at most 268435455"),
        (lambda c: c.with_options(padding=2**16), "at most 2147483647 pixels in an image"),
        (lambda c: c.with_options(stride=2**40), "stride must be from 1 to 268435455"),
        (lambda c: c.but(input=c.input.long()), "input must be float16, .* got int64"),
        (lambda c: c.but(offsets=c.offsets.int()), "offsets must be float16, .* got int32"),
        (lambda c: c.but(weights=c.weights.double()), "weights must be float16, .* got float64"),
    ],
)
def test_bad_arguments(device, spoil, message):
    case = make_case(device)
    with pytest.raises(RuntimeError, match=f"^dcn: .*{message}"):
        spoil(case).forward()
    assert_matches_reference(case)


@pytest.mark.parametrize(("spoil", "message"), BAD_SHAPES)
def test_the_reference_refuses_them_too(spoil, message):
    case = spoil(make_case("cpu"))
    with pytest.raises(RuntimeError, match=f"^dcn: .*{message}"):
        wg.reference.dcn(*case.inputs, **case.options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.but(offsets=None), "offsets must be a tensor, but got NoneType"),
        (lambda c: c.with_options(stride=1.0), "stride must be one or two ints, but has float"),
        (lambda c: c.with_options(offset_scale="1"), "offset_scale must be a number, but got str"),
        (lambda c: c.with_options(softmax=1), "softmax must be True or False, but got 1"),
        (lambda c: c.with_options(remove_center=None), "remove_center must be True or False"),
    ],
)
def test_arguments_of_the_wrong_type(spoil, message):
    with pytest.raises(TypeError, match=f"^dcn: {message}"):
        spoil(make_case("cpu")).forward()


@pytest.mark.parametrize("name", ["input", "offsets", "weights"])
def test_a_tensor_on_another_device(gpu, name):
    case = make_case(gpu)
    with pytest.raises(RuntimeError, match=r"^dcn: \w+ must be on (cpu|cuda:0) like input"):
        case.but(**{name: getattr(case, name).cpu()}).forward()


@needs("2.4")
def test_the_schema_that_exported_programs_store():
    assert str(torch.ops.warpgather.dcn.default._schema) == (
        "warpgather::dcn(Tensor input, Tensor offsets, Tensor weights, int[] kernel_size, "
        "int[] stride, int[] padding, int[] dilation, float offset_scale, bool softmax, "
        "bool remove_center) -> Tensor"
    )

import itertools

import pytest
import torch
from msda_cases import RESULTS, assert_matches_reference, make_case
from tensors import assert_same_bits
from torch.utils.checkpoint import checkpoint
from versions import later, zip_equal

from warpgather._accuracy import TOLERANCES, output_and_gradients, relative_error
from warpgather._backend.libraries import ops

TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")


@pytest.mark.parametrize("channels", [1, 5])
def test_gradcheck(backend, channels):
    sizes = {"shapes": [(3, 4), (2, 2)], "queries": 2, "heads": 2, "points": 2}
    case = make_case(backend, torch.float64, channels=channels, **sizes)
    inputs = [tensor.requires_grad_() for tensor in case.inputs]
    assert torch.autograd.gradcheck(case.attend, inputs, nondet_tol=1e-12)


class BackwardSizes(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **(keywords or {}))
        if function is ops._ms_deform_attn_gradients.default:
            self.sizes = [result.numel() for result in results]
        return results


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_wanted_gradients_are_computed(backend, dtype, wanted):
    case = make_case(backend, dtype)
    expected = case.expected()[1:]
    inputs = [tensor.requires_grad_(flag) for tensor, flag in zip_equal(case.inputs, wanted)]
    with BackwardSizes() as seen:
        case.forward().backward(case.grad_output)
    assert seen.sizes == [tensor.numel() * tensor.requires_grad for tensor in inputs] + [0]
    for name, tensor, want in zip_equal(RESULTS[1:], inputs, expected):
        if tensor.requires_grad:
            assert relative_error(tensor.grad, want) <= TOLERANCES[tensor.dtype], name


def test_nothing_but_the_inputs_is_saved(device):
    case = make_case(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.attend(case.value.requires_grad_(), case.locations, case.weights)
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in case.inputs]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    case = make_case(device)
    inputs = [tensor.clone().requires_grad_() for tensor in case.inputs]
    output = checkpoint(case.attend, *inputs, use_reentrant=reentrant)
    output.backward(case.grad_output)
    assert_matches_reference(case, [output.detach(), *(tensor.grad for tensor in inputs)])


@pytest.mark.parametrize("autocast_dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_casts_nothing(device, autocast_dtype, dtype):
    case = make_case(device, dtype)
    with torch.autocast(device.type, autocast_dtype):
        results = output_and_gradients(case.attend, case.inputs, case.grad_output)
    assert_same_bits(results[:1], [case.forward()])
    assert_matches_reference(case, results)


def test_an_infinite_gradient_makes_the_scaler_skip_its_step(device):
    case = make_case(device, torch.float16)
    value = torch.nn.Parameter(case.value.float())
    optimizer = torch.optim.SGD([value], lr=1)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
    scaler.scale(case.but(value=value.half()).forward()[0, 0, 0].float()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert not value.grad.isfinite().all()
    assert torch.equal(value, case.value.float())
    assert scaler.get_scale() == 2.0**19


def test_inference_mode(device):
    case = make_case(device)
    expected = case.forward()
    with torch.inference_mode():
        output = case.attend(case.value.clone(), case.locations.requires_grad_(), case.weights)
    assert_same_bits([output], [expected])


def test_a_value_from_inference_mode_in_training(device):
    case = make_case(device)
    with torch.inference_mode():
        cached = case.value.clone()
    weights = case.weights.requires_grad_()
    got, want = (
        torch.autograd.grad(case.attend(value, case.locations, weights).sum(), weights)
        for value in (cached, case.value)
    )
    assert_same_bits(got, want)

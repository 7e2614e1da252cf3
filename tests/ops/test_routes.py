"""The route through the C interface: against the other, and on the PyTorchs that have only it."""

import ctypes
import io
import threading

import pytest
import torch
from installing import python
from tensors import NARROW, assert_same_bits
from test_robustness import OPERATORS, Call
from test_transforms import NAMES, make_case, trained
from versions import is_at_least, later, needs

import warpgather as wg
from warpgather import _backend, _torch
from warpgather._backend import c_interface, libraries

TorchDispatchMode = later("torch.utils._python_dispatch", "TorchDispatchMode")
stable_abi = pytest.mark.skipif(not _backend.USES_STABLE_ABI, reason="there is only one route")
before_2_4 = pytest.mark.skipif(is_at_least("2.4"), reason="it works from PyTorch 2.4")


class BothRoutes(TorchDispatchMode):
    compared = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        want = function(*arguments, **(keywords or {}))
        if function.namespace == "warpgather":
            got = c_interface.KERNELS[function.overloadpacket.__name__](*arguments)
            both = [one if isinstance(one, tuple) else (one,) for one in (got, want)]
            assert_same_bits(*both)
            assert [one.stride() for one in both[0]] == [one.stride() for one in both[1]]
            self.compared += 1
        return want


@stable_abi
@pytest.mark.parametrize("name", NAMES)
def test_each_variant_has_the_same_bits_on_both_routes(device, name):
    torch.use_deterministic_algorithms(True)
    case = make_case(name, device)
    with BothRoutes() as routes:
        trained(case.ours, case.inputs)
    assert routes.compared >= 2


@stable_abi
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_larger_calls_have_the_same_bits_on_both_routes(device, name, dtype):
    torch.use_deterministic_algorithms(True)
    call = Call(name, device, side=48, channels=32)
    call.tensors[0] = call.tensors[0].to(dtype)
    with BothRoutes() as routes:
        call.results()
    assert routes.compared == 2


@stable_abi
def test_both_routes_have_the_same_schemas(tmp_path):
    program = """if True:
        import torch, warpgather
        schemas = [one for one in torch._C._jit_get_all_schemas() if "warpgather::" in one.name]
        print(warpgather._backend.USES_STABLE_ABI, *sorted(map(str, schemas)), sep="\\n")
    """
    stable, in_c = (python("-c", program, cwd=tmp_path, WARPGATHER_ROUTE=r) for r in ("", "c"))
    assert stable.stdout.count("warpgather::") == 20
    assert in_c.stdout == stable.stdout.replace("True\n", "False\n", 1)


def test_tasks_run_together_on_pytorchs_threads():
    torch.set_num_threads(2)
    together, done = threading.Barrier(2, timeout=30), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)
    def task(_, index):
        together.wait()
        done.append(index)

    pool = ctypes.c_void_p(_torch.openmp_function())
    libraries.core.warpgather_host_parallel_for(pool, 6, task, None)
    assert sorted(done) == list(range(6))


@needs("1.11")
@pytest.mark.parametrize("name", OPERATORS)
def test_tensors_whose_numbers_are_not_in_their_memory(device, name):
    torch.use_deterministic_algorithms(True)
    call = Call(name, device, side=5, channels=4)
    want = call.output()
    zeros = torch._efficientzerotensor(want.shape, device=device)
    assert not any(one.any() for one in torch.autograd.grad(want, call.tensors, zeros))
    call.tensors[0] = torch._neg_view(-call.tensors[0])
    assert torch.equal(call.output(), want)


@pytest.mark.parametrize("name", OPERATORS)
def test_meta_tensors_give_the_shape(name):
    want = Call(name, "cpu", side=5, channels=4).output()
    got = Call(name, "meta", side=5, channels=4).output()
    assert (got.shape, got.is_meta) == (want.shape, True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPERATORS)
def test_a_trace_runs_the_kernel_on_new_inputs(name):
    call = Call(name, "cpu", side=5, channels=4)
    traced = torch.jit._trace.trace(call.forward, tuple(call.tensors), check_trace=False)
    call.tensors = [0.5 * tensor for tensor in call.tensors]
    want, call.forward = call.results(), traced
    assert_same_bits(call.results(), want)


@pytest.mark.skipif(_torch.HAS_ONNX_EXPORT, reason="it exports")
@pytest.mark.filterwarnings("ignore")
def test_an_export_to_onnx_names_the_version_that_it_needs():
    with pytest.raises(RuntimeError, match=r"export to ONNX needs PyTorch 1\.13 or later"):
        torch.onnx.export(wg.nn.MaxPool2d(2), torch.zeros(1, 1, 4, 4), io.BytesIO())


def test_a_subclass_is_kept():
    class Images(torch.Tensor):
        pass

    assert type(wg.max_pool2d(torch.zeros(1, 1, 4, 4).as_subclass(Images), 2)) is Images


@before_2_4
def test_a_batch_of_gradients_names_the_version_that_it_needs():
    pool, images = wg.nn.MaxPool2d(2), torch.rand(1, 1, 4, 4)
    with pytest.raises(RuntimeError, match=r"a batch of gradients, needs PyTorch 2\.4"):
        torch.autograd.functional.jacobian(pool, images, vectorize=True)


@before_2_4
def test_forward_mode_names_the_version_that_it_needs():
    images, forward_ad = torch.zeros(1, 1, 4, 4), torch.autograd.forward_ad
    message = r"max_pool2d: forward mode needs PyTorch 2\.4 or later, but this is"
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
        wg.max_pool2d(forward_ad.make_dual(images, images + 1), 2)

"""The ordinary things that people do with a model. Each takes one, and its input tensor, and
returns what must be the same with warpgather as without."""

import copy
import gc
import io
import weakref
from functools import partial

import torch
import torch.utils.checkpoint
from kernel_calls import KernelCalls
from tensors import gradients_or_zeros
from torch import fx, nn
from versions import later, load_pickled

from warpgather._torch import HAS_CUSTOM_OPERATORS

FlopCounterMode = later("torch.utils.flop_counter", "FlopCounterMode")


USES = {}
# These must also be seen to run our kernels.
ON_OUR_KERNELS = {"train", "infer", "deepcopy", "shallow_copy", "pickle", "replicate"}
ON_OUR_KERNELS |= {"ensemble"} if HAS_CUSTOM_OPERATORS else set()


def use(function):
    USES[function.__name__] = function
    return function


def _parameters(model):
    return [one for one in model.parameters() if one.requires_grad]


def _gradients(loss, model, **options):
    return gradients_or_zeros(loss, _parameters(model), **options)


def _loss(model, parameters, x):
    return torch.func.functional_call(model, parameters, x).sin().sum()


@use
def train(model, x):
    output = model(x)
    return output, _gradients(output.sin().sum(), model)


@use
def infer(model, x):
    with torch.inference_mode():
        return model(x).clone()


@use
def deepcopy(model, x):
    twin = copy.deepcopy(model)
    nn.init.zeros_(_parameters(model)[-1])
    return train(twin, x)


def _shallow(layer, duplicate):
    twin = duplicate(layer)
    twin._modules = {
        name: child and _shallow(child, duplicate) for name, child in layer._modules.items()
    }
    twin._parameters = {
        n: p if p is None else nn.Parameter(0.9 * p) for n, p in layer._parameters.items()
    }
    return twin


@use
def shallow_copy(model, x):
    return train(_shallow(model, copy.copy), x)


@use
def replicate(model, x):
    """As DataParallel does."""
    return _shallow(model, lambda layer: layer._replicate_for_data_parallel())(x)


@use
def pickle(model, x):
    torch.save(model, file := io.BytesIO())
    return train(load_pickled(io.BytesIO(file.getvalue())), x)


@use
def hook(model, x):
    seen = []
    for name, layer in model.named_modules():
        layer.register_forward_hook(lambda _, inputs, output, name=name: seen.append(name))
    return model(x), list(map(hash, seen))


@use
def global_hook(model, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        return model(x), [hash(type(layer).__name__) for layer in seen]


def _scaled(forward, *arguments, **keywords):
    result = forward(*arguments, **keywords)
    return result * 1.01 if torch.is_tensor(result) and result.is_floating_point() else result


@use
def patch_instances(model, x):
    for layer in model.modules():
        layer.forward = partial(_scaled, layer.forward)
    return train(model, x), train(copy.deepcopy(model), x)


@use
def patch_classes(model, x):
    kinds = {type(layer) for layer in model.modules()}
    before = {kind: vars(kind)["forward"] for kind in kinds if "forward" in vars(kind)}
    try:
        for kind, forward in before.items():
            kind.forward = lambda *arguments, own=forward, **named: _scaled(
                own, *arguments, **named
            )
        return train(model, x)
    finally:
        for kind, forward in before.items():
            kind.forward = forward


def _stored_and_run(scripted, x):
    assert "warpgather::" not in str(scripted.inlined_graph)
    file = io.BytesIO(scripted.save_to_buffer())
    return torch.jit._serialization.load(file)(x)


@use
def trace(model, x):
    # Recent versions of PyTorch keep TorchScript, but no longer under its public names.
    return _stored_and_run(torch.jit._trace.trace(model, x, check_trace=False), x)


@use
def script(model, x):
    return _stored_and_run(torch.jit._script.script(model), x), train(model, x)


@use
def symbolic_trace(model, x):
    return fx.symbolic_trace(model)(x)


@use
def export(model, x):
    return train(torch.export.export(model, (x,)).module(), x)[0]


@use
def older_onnx_export(model, x):
    import onnx
    from exporting import open_session, run

    file, x = io.BytesIO(), x.float().cpu()
    torch.onnx.export(model.float().cpu(), (x,), file, dynamo=False, opset_version=18)
    return run(open_session(onnx.load_from_string(file.getvalue())), [x])


@use
def compile(model, x):
    torch._dynamo.reset()
    return train(torch.compile(model, backend="aot_eager", fullgraph=HAS_CUSTOM_OPERATORS), x)


@use
def ensemble(model, x):
    parameters = {
        n: torch.stack([p, 0.9 * p]).detach().requires_grad_() for n, p in model.named_parameters()
    }
    loss = torch.vmap(partial(_loss, model), (0, None))(parameters, x).sum()
    return torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)


@use
def per_sample_gradients(model, x):
    gradient = torch.func.grad(partial(_loss, model))
    return torch.vmap(gradient, (None, 0))(dict(model.named_parameters()), torch.stack([x, -x]))


@use
def forward_mode(model, x):
    return torch.func.jvp(model, (x,), (x.cos(),))


@use
def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    [gradient] = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return _gradients(gradient.square().sum(), model)


@use
def checkpoint(model, x):
    output = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    return _gradients(output.sin().sum(), model)


@use
def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def is_freed_at_once(build, x):
    """`build` returns a model, and whatever else is to stay alive."""
    gc.collect()
    gc.disable()
    try:
        model, _kept = build()
        model(x)
        parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        return all(part() is None for part in parts)
    finally:
        gc.enable()


def without(name, build, x):
    """The result without warpgather, or None if that use does not work even then."""
    try:
        return USES[name](build(), x)
    except Exception:
        if name in ON_OUR_KERNELS:
            raise
        return None


def check(name, model, x, want):
    if name in ON_OUR_KERNELS:
        with KernelCalls() as calls:
            got = USES[name](model, x)
        assert (calls.of_warpgather > 0, calls.theirs) == (True, 0), name
    else:
        got = USES[name](model, x)
    tolerance = 1e-4 if name == "older_onnx_export" else 1e-6
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, msg=lambda m: f"{name}: {m}"
    )

"""Layers that read one table of `feature_maps_format` add to one gradient of it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_calls import eager_kernels
from tensors import DTYPES, gradients_or_zeros
from torch.utils.checkpoint import checkpoint
from versions import needs, zip_equal

import warpgather as wg
from warpgather._accuracy import TOLERANCES, relative_error
from warpgather._ops import shared_gradient


class Head:
    """Each layer's locations and logits depend on the result of the one before."""

    def __init__(self, device="cpu", dtype=torch.float64, layers=3, channels=8, package=wg):
        torch.manual_seed(0)
        real = torch.promote_types(dtype, torch.float32)
        maps = [torch.randn(2, 2, channels, *shape).to(dtype) for shape in [(5, 7), (2, 3)]]
        self.maps = [one.to(device).requires_grad_() for one in maps]
        self.logits = torch.randn(layers, 2, 4, 3, 2, 2, 2).to(device, real).requires_grad_()
        self.points = (1.2 * torch.rand(layers, 2, 4, 3, 2, 2)).to(device, real).requires_grad_()
        self.leaves, self.package = [*self.maps, self.logits, self.points], package

    def table(self):
        return wg.feature_maps_format(self.maps)

    def layer(self, table, index, before=0):
        features, shapes, starts = table
        samples = self.points[index] + 0.01 * before, self.logits[index] * (1 + before)
        return self.package.deformable_aggregation(
            features, shapes, *samples, start_index=starts, softmax=True
        )

    def outputs(self, table, run=lambda function, *inputs: function(*inputs)):
        found, before = [], self.logits.sum() * 0
        for index in range(len(self.logits)):
            found.append(run(lambda x, index=index: self.layer(table, index, x), before))
            before = found[-1].mean().tanh()
        return found


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs)


def check(use, device="cpu", **sizes):
    """`use` gets a head, and returns tensors."""
    got, want = (use(Head(device, package=one, **sizes)) for one in (wg, wg.reference))
    torch.testing.assert_close(got, want)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [6, 32, 256])
def test_each_layer_adds_in_place(backend, dtype, channels):
    head = Head(backend, dtype, channels=channels)
    gradients = torch.randn(3, 2, 4, channels).to(backend, dtype).unbind()

    def results(table):
        outputs = [head.layer(table, index) for index in range(3)]
        return torch.autograd.grad(outputs, head.leaves, gradients)

    with eager_kernels() as counts:
        got = results(head.table())
    assert counts["write_feature_gradient"] == 3
    features, *geometry = head.table()
    with eager_kernels() as counts:
        want = results([features.clone(), *geometry])
    assert counts["write_feature_gradient"] == 0
    for one, other in zip_equal(got, want):
        assert relative_error(one, other.double()) <= TOLERANCES[one.dtype]
    assert all(map(torch.equal, got, results(head.table())))


def test_a_retained_graph_with_other_users_of_the_table(device):
    def use(head):
        table, seen = head.table(), []
        table[0].register_hook(lambda gradient: seen.append(gradient.clone()))
        early = table[0].cos().sum()
        loss = early + loss_of(head.outputs(table)) + table[0].square().sum()
        found = [torch.autograd.grad(loss, head.leaves, retain_graph=True) for _ in range(2)]
        return [*found, seen, torch.autograd.grad(loss, table[0])]

    check(use, device)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_a_pass_through_one_layer_frees_no_other(order):
    def use(head):
        table = head.table()
        outputs = [head.layer(table, index) for index in range(3)]
        wanted = [table[0], head.logits, head.points]
        return [torch.autograd.grad(loss_of([outputs[index]]), wanted) for index in order]

    check(use)


def test_a_pass_that_wants_no_gradient_of_the_table_computes_none():
    head = Head()
    with eager_kernels() as counts:
        torch.autograd.grad(loss_of(head.outputs(head.table())), head.logits)
    assert counts["write_feature_gradient"] == 0


def test_a_pass_that_fails_leaves_nothing_behind():
    def use(head):
        outputs = head.outputs(head.table())
        loss, hook = loss_of(outputs), outputs[0].register_hook(lambda _: 1 / 0)
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
            loss.backward(retain_graph=True)
        hook.remove()
        return torch.autograd.grad(loss, head.leaves)

    check(use)


def test_passes_in_several_threads_at_once():
    def use(head):
        loss = loss_of(head.outputs(head.table()))

        def gradients(factor):
            return torch.autograd.grad(factor * loss, head.leaves, retain_graph=True)

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(gradients, range(8)))

    check(use)


def test_checkpointed_layers(device):
    def use(head):
        outputs = head.outputs(head.table(), lambda *all: checkpoint(*all, use_reentrant=False))
        return torch.autograd.grad(loss_of(outputs), head.leaves)

    check(use, device)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_head(use_reentrant):
    def use(head):
        def run(*maps):
            return loss_of(head.outputs(wg.feature_maps_format(maps)))

        checkpoint(run, *head.maps, use_reentrant=use_reentrant).backward()
        return [leaf.grad for leaf in head.leaves]

    check(use)


def test_a_gradient_penalty(device):
    def use(head):
        loss = loss_of(head.outputs(head.table()))
        first = torch.autograd.grad(loss, head.leaves, create_graph=True)
        return gradients_or_zeros(loss + sum(one.square().sum() for one in first), head.leaves)

    check(use, device)


@needs("2.4")
def test_batched_gradients():
    def use(head):
        output = sum(head.outputs(head.table()))
        gradients = torch.randn(2, *output.shape, dtype=output.dtype)
        return torch.autograd.grad(output, head.leaves, gradients, is_grads_batched=True)

    check(use)


@needs("2.4")
def test_a_compiled_head_is_one_graph(device):
    head = Head(device, layers=2)

    def loss():
        return loss_of(head.outputs(head.table()))

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(), head.leaves) for f in (compiled, loss)))


def test_a_table_that_is_changed_in_place():
    def use(head):
        table = head.table()
        with torch.no_grad():
            head.layer(table, 0)
        head.layer(table, 0)
        table[0].mul_(3)
        return torch.autograd.grad(loss_of(head.outputs(table)), head.leaves)

    check(use)


def test_a_table_that_is_detached_in_place():
    def use(head):
        table = head.table()
        head.layer(table, 0)
        table[0].detach_().requires_grad_()
        head.layer(table, 1).sum().backward()
        assert [one.grad for one in head.maps] == [None, None]
        return table[0].grad

    check(use)


@needs("2.4")
def test_an_optimizer_that_steps_during_the_backward_pass():
    def use(head):
        features, shapes, _ = head.table()
        for leaf in (head.points, head.logits):
            optimizer = torch.optim.SGD([leaf], lr=0.1)
            leaf.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        samples = head.points[0], head.logits[0]
        head.package.deformable_aggregation(features, shapes, *samples).sin().sum().backward()
        return [one.grad for one in head.maps]

    check(use)


def test_a_hook_on_the_outputs_node_sees_only_gradients():
    def use(head):
        output = head.layer(head.table(), 0)
        output.grad_fn.register_hook(lambda of, _: tuple(x if x is None else 2 * x for x in of))
        return torch.autograd.grad(output.sin().sum(), head.leaves)

    check(use)


def test_shapes_that_change_before_the_backward_pass():
    head = Head()
    want = torch.autograd.grad(loss_of(head.outputs(head.table())), head.leaves)
    table = head.table()
    loss = loss_of(head.outputs(table))
    table[1].copy_(table[1].flip(-1))
    torch.testing.assert_close(torch.autograd.grad(loss, head.leaves), want)


def test_more_layers_than_a_chain_has_links(monkeypatch):
    monkeypatch.setattr(shared_gradient, "_MOST_LINKS", 2)
    check(lambda h: torch.autograd.grad(loss_of(h.outputs(h.table())), h.leaves), layers=5)


def test_nothing_outlives_the_table():
    gc.collect()
    head, chains = Head(), len(shared_gradient._chains)
    table = head.table()
    outputs, alive = head.outputs(table), weakref.ref(table[0])
    del table, outputs
    assert (alive(), len(shared_gradient._chains)) == (None, chains)

import functools
import math

import pytest
import torch
from exporting import custom_nodes, export_function, open_session, run

import warpgather as wg

# kernel_size, stride, padding, dilation, ceil_mode
WINDOWS = [
    (3, 2, 1, 1, False),
    (3, 2, 0, 1, True),
    (1, 2, 0, 1, True),
    (2, 3, 1, 1, True),
    ((2, 3), (1, 2), (1, 0), (2, 1), False),
    (2, (3, 4), 0, (2, 3), True),
    (3, 4, 1, 2, True),
]
FORMS = {
    **{f"{one}": lambda x, one=one: wg.max_pool2d(x, *one, True) for one in WINDOWS},
    "no indices": lambda x: [wg.max_pool2d(x, 3, 2, 1)],
    "unbatched": lambda x: wg.max_pool2d(x[0], 2, return_indices=True),
    "channels last": lambda x: wg.max_pool2d(
        x.contiguous(memory_format=torch.channels_last), 2, return_indices=True
    ),
    "float16": lambda x: wg.max_pool2d(x.half(), *WINDOWS[-1], True),
    "bfloat16": lambda x: [wg.max_pool2d(x.bfloat16(), 3).float()],
    "float64": lambda x: wg.max_pool2d(x.double(), 3, return_indices=True),
}


def all_forms(images):
    return [output for form in FORMS.values() for output in form(images)]


@functools.cache
def session():
    model = export_function(all_forms, [torch.zeros(2, 3, 20, 21)], dynamic_axes=[[0, 2, 3]])
    assert custom_nodes(model) == []
    return open_session(model)


@pytest.mark.parametrize("shape", [(2, 3, 20, 21), (1, 3, 6, 7), (3, 3, 9, 8), (2, 3, 11, 10)])
def test_values_and_indices_are_ours_with_ties(shape):
    images = torch.randint(-9, 0, shape).float()
    torch.testing.assert_close(run(session(), [images]), all_forms(images), rtol=0, atol=0)


def test_infinities_win_or_lose_beside_finite_numbers():
    images = torch.randn(1, 3, 12, 12).half().float()
    images[0, 0, 3, 3], images[0, 1, 3, 3] = math.inf, -math.inf
    torch.testing.assert_close(run(session(), [images]), all_forms(images), rtol=0, atol=0)


def test_a_layer_is_one_node_also_after_a_convolution_that_trains(device):
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.MaxPool2d(3, 2, ceil_mode=True))
    assert wg.accelerate(layers.to(device)).pooling == ["1"]
    model = export_function(layers, [torch.zeros(2, 3, 8, 8, device=device)])
    assert [node.op_type for node in model.graph.node] == ["Conv", "MaxPool"]
    assert len(model.graph.node[1].output) == 1

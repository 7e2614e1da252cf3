import functools
import math

import pytest
import torch
from exporting import custom_nodes, export_function, open_session, run
from onnx_forms import pool_in_all_forms

import warpgather as wg


@functools.cache
def session():
    model = export_function(
        pool_in_all_forms, [torch.zeros(2, 3, 20, 21)], dynamic_axes=[[0, 2, 3]]
    )
    assert custom_nodes(model) == []
    return open_session(model)


@pytest.mark.parametrize("shape", [(2, 3, 20, 21), (1, 3, 6, 7), (3, 3, 9, 8), (2, 3, 11, 10)])
def test_values_and_indices_are_ours_with_ties(shape):
    images = torch.randint(-9, 0, shape).float()
    torch.testing.assert_close(run(session(), [images]), pool_in_all_forms(images), rtol=0, atol=0)


def test_infinities_win_or_lose_beside_finite_numbers():
    images = torch.randn(1, 3, 12, 12).half().float()
    images[0, 0, 3, 3], images[0, 1, 3, 3] = math.inf, -math.inf
    torch.testing.assert_close(run(session(), [images]), pool_in_all_forms(images), rtol=0, atol=0)


def test_a_layer_is_one_node_also_after_a_convolution_that_trains(device):
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.MaxPool2d(3, 2, ceil_mode=True))
    assert wg.accelerate(layers.to(device)).pooling == ["1"]
    model = export_function(layers, [torch.zeros(2, 3, 8, 8, device=device)])
    assert [node.op_type for node in model.graph.node] == ["Conv", "MaxPool"]
    assert len(model.graph.node[1].output) == 1

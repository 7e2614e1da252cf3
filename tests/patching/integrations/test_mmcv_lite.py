"""mmcv's own layers, without its extension, under `warpgather run`."""

from installing import warpgather, write_files

PROGRAM = """
    import sys

    import torch
    import torch.nn.functional as F
    from mmcv import ops

    def check(layer, formula, *others):
        input = torch.randn(2, 4, 6, 8, dtype=torch.float64, device=device, requires_grad=True)
        leaves = [input, *(p for name, p in layer.named_parameters() if "offset" not in name)]
        results = [layer(input, *others), formula(input)]
        torch.testing.assert_close(*results)
        gradients = [torch.autograd.grad(output.square().sum(), leaves) for output in results]
        torch.testing.assert_close(*gradients)

    device = torch.device(sys.argv[1])
    # Fresh layers have offsets of 0 and a mask of 1/2.
    window = {"stride": (2, 1), "padding": (1, 2), "groups": 2}
    first = ops.DeformConv2dPack(4, 6, 3, **window).to(device, torch.float64)
    check(first, lambda x: F.conv2d(x, first.weight, **window))
    second = ops.ModulatedDeformConv2dPack(4, 6, 3, **window).to(device, torch.float64)
    check(second, lambda x: F.conv2d(x / 2, second.weight, second.bias, **window))
    whole_images = torch.tensor([[0, 0, 0, 8, 6], [1, 0, 0, 8, 6]], device=device).double()
    check(ops.RoIAlign((3, 4)), lambda x: F.avg_pool2d(x, 2), whole_images)

    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [0, 0, 4, 4]], device=device)
    scores, classes = torch.tensor([[0.2, 0.9, 0.5], [0, 0, 1]], device=device)
    assert ops.batched_nms(boxes, scores, classes, {"iou_threshold": 0.5})[1].tolist() == [1, 2]
"""


def test_mmcvs_layers_run_in_torchvision_and_the_summary_says_so(device, tmp_path):
    write_files(tmp_path, {"layers.py": PROGRAM})
    finished = warpgather("run", "layers.py", device, cwd=tmp_path)
    lines = finished.stderr.partition("warpgather: summary\n")[2].splitlines()
    assert sum(line.endswith("runs in torchvision") for line in lines) == 8
    assert not any("on its kernels" in line or "called nothing" in line for line in lines)

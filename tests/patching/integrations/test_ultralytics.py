import torch
import yaml
from detectors import randomise
from installing import WITHOUT_WARPGATHER, python, warpgather, write_files
from PIL import Image, ImageDraw
from swapping import check_accelerate, check_compile, check_install
from ultralytics.nn.tasks import RTDETRDetectionModel

import warpgather as wg

# Three strided convolutions to the first map, and a decoder of two layers with 20 queries.
ARCHITECTURE = """
    nc: 2
    backbone:
      - [-1, 1, Conv, [8, 3, 2]]
      - [-1, 1, Conv, [16, 3, 2]]
      - [-1, 1, Conv, [16, 3, 2]]
      - [-1, 1, Conv, [16, 3, 2]]
      - [-1, 1, Conv, [16, 3, 2]]
    head:
      - [[2, 3, 4], 1, RTDETRDecoder, [nc, 32, 20, 4, 4, 2, 32]]
"""
TRAIN = """
    import sys

    import torch
    from ultralytics import RTDETR

    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "deform" in str(function) or "grid_sampler" in str(function):
                print("ran", function)
            return function(*arguments, **(keywords or {}))

    with Counter():
        RTDETR("small.yaml").train(
            data="shapes.yaml", epochs=2, imgsz=96, batch=2, workers=0, device=sys.argv[1],
            plots=False, amp=False, project=__import__("os").getcwd(), name="run",
        )
"""


def detector(device):
    model = RTDETRDetectionModel(yaml.safe_load(ARCHITECTURE), verbose=False)
    randomise(model)
    images = torch.randn(2, 3, 64, 96, dtype=torch.float64, device=device)
    return model.to(device, torch.float64).eval(), lambda model: model(images)[0]


def test_accelerate(device):
    report, calls = check_accelerate(*detector(device))
    assert len(report.replaced) == 2
    assert (report.fused, calls.fused) == (report.replaced, 2)


def test_install(device, install):
    assert check_install(*detector(device), install).fused == 2


def test_compile(device):
    model, run = detector(device)
    run(model)  # It stores its anchors in its first call.
    wg.accelerate(model)
    check_compile(model, run)


def write_data_set(folder):
    files = {"shapes.yaml": f"{{path: '{folder}', train: images, val: images, names: [box, disc]}}"}
    (folder / "images").mkdir()
    for number in range(4):
        image, corner = Image.new("RGB", (96, 96)), 10 + 12 * number
        draw = ImageDraw.Draw(image)
        (draw.ellipse if number % 2 else draw.rectangle)([corner] * 2 + [corner + 36] * 2, "red")
        image.save(folder / "images" / f"{number}.png")
        centre = (corner + 18) / 96
        files[f"labels/{number}.txt"] = f"{number % 2} {centre} {centre} 0.375 0.375"
    write_files(folder, files)


def test_training_under_warpgather_run(device, tmp_path):
    write_data_set(tmp_path)
    # With that file there, no font is downloaded.
    files = {"small.yaml": ARCHITECTURE, "train.py": TRAIN, "settings/Ultralytics/Arial.ttf": ""}
    write_files(tmp_path, files)
    options = {"cwd": tmp_path, "YOLO_CONFIG_DIR": tmp_path / "settings"}
    finished = warpgather("run", "train.py", device, **options)
    assert "replaced ultralytics.nn.modules.utils.multi_scale_deformable" in finished.stderr
    assert "MSDeformAttn.forward on its kernels" in finished.stderr
    assert "ran warpgather._ms_deform_attn_gradients" in finished.stdout
    assert "grid_sampler" not in finished.stdout

    predict = "import ultralytics; print(len(ultralytics.RTDETR('run/weights/last.pt')('images')))"
    assert python("-c", WITHOUT_WARPGATHER + predict, **options).stdout.split()[-1] == "4"

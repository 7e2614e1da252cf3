"""Whole detectors in ONNX Runtime on the CPU, as their projects export them, with seeded weights.

Each is exported with its own code, with our standard graph and with the fused nodes.
"""

import argparse
import contextlib
import importlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor

import warpgather as wg
from benchmarks import machine, timing
from benchmarks.onnx_runtime import open_session
from benchmarks.tables import markdown
from warpgather._accuracy import relative_error

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import detectors

_TOLERANCE = 1e-3
_THREADS = torch.get_num_threads()  # Before ultralytics changes it.


class Detector(NamedTuple):
    images: Tensor
    result: Tensor  # The last output in PyTorch. A new model's boxes do not depend on attention.
    export: Callable[[Path, bool], Any]  # From a folder and whether on warpgather, to the file.
    scores: slice = slice(None)  # Along its last axis.


def _ultralytics() -> Detector:
    detector = importlib.import_module("ultralytics").RTDETR("rtdetr-l.yaml")
    detectors.randomise(detector.model)

    def export(folder: Path, _: bool) -> Any:
        with contextlib.chdir(folder):
            return folder / detector.export(format="onnx", imgsz=640)

    images = torch.rand(1, 3, 640, 640)
    return Detector(images, _calibrated(detector.model, images)(images)[0], export, slice(4, 5))


def _rfdetr() -> Detector:
    # rfdetr scripts its loss functions at import, which PyTorch 2.16 no longer can.
    vars(torch.jit).setdefault("script", lambda function: function)
    detector = importlib.import_module("rfdetr").RFDETRNano(pretrain_weights=None, device="cpu")
    model, images = detector.model.model, torch.rand(1, 3, 384, 384)
    detectors.randomise(model)
    logits = model.eval()(images)["pred_logits"]
    return Detector(images, logits, lambda folder, _: detector.export(str(folder), verbose=False))


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _deformable_detr() -> Detector:
    """With the newer exporter, and after `accelerate`."""
    model = _Logits(detectors.seeded_detector(detectors.DEFORMABLE_DETR)[0]).eval()
    images = torch.rand(1, 3, 800, 1333)

    def export(folder: Path, is_ours: bool) -> Any:
        if is_ours:
            wg.accelerate(model)
        torch.onnx.export(model, (images,), folder / "model.onnx", verbose=False)
        return folder / "model.onnx"

    return Detector(images, model(images), export)


def _calibrated(model: torch.nn.Module, images: Tensor) -> torch.nn.Module:
    """With the first statistics of its batch norms, the image would fade away."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model(images)
    return model.eval()


DETECTORS = {
    "Deformable DETR": _deformable_detr,
    "RT-DETR-l (ultralytics)": _ultralytics,
    "RF-DETR Nano": _rfdetr,
}


def compare(name: str, files: Sequence[Any], detector: Detector | None, runs: int) -> list[str]:
    """A row of the table, from the three files. Raises if a result is wrong."""
    sessions = [open_session(str(file), _THREADS) for file in files]
    if detector is None:
        feed = {one.name: _made_up(one).numpy() for one in sessions[0].get_inputs()}
        want, scores = torch.from_numpy(sessions[0].run(None, feed)[-1]), slice(None)
    else:
        feed = {sessions[0].get_inputs()[0].name: detector.images.numpy()}
        want, scores = detector.result, detector.scores
    # Rounding decides the order of queries whose scores are nearly equal.
    results = [want, *(torch.from_numpy(session.run(None, feed)[-1]) for session in sessions)]
    wanted, *found = (result[..., scores].sort(1).values for result in results)
    error = max(relative_error(one, wanted) for one in found)
    if not error <= _TOLERANCE:
        raise RuntimeError(f"a graph of {name} is wrong: its error is {error:.1e}")
    tasks = [partial(session.run, None, feed) for session in sessions]
    own, *ours = (min(times) / 1e3 for times in timing.all_times(tasks, torch.device("cpu"), runs))
    return [name, f"{own:.0f}", *(f"{one:.0f} ({own / one:.2f}x)" for one in ours), f"{error:.0e}"]


def _made_up(declared: Any) -> Tensor:
    shape = [axis if isinstance(axis, int) else 1 for axis in declared.shape]
    return torch.full(shape, 640) if declared.type == "tensor(int64)" else torch.rand(shape)


def measure(name: str, runs: int) -> list[str]:
    torch.manual_seed(0)
    with torch.no_grad():
        detector = DETECTORS[name]()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        files = [detector.export(folders[0], False)]
        wg.compat.install()
        with wg.onnx.exporting("standard"):
            files.append(detector.export(folders[1], True))
        with wg.onnx.exporting("fused"):
            files.append(detector.export(folders[2], True))
        return compare(name, files, detector, runs)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(DETECTORS), default=list(DETECTORS))
    parser.add_argument(
        "--files",
        nargs=3,
        metavar=("OWN", "STANDARD", "FUSED"),
        help="compare three files of any other model, in place of those",
    )
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args(arguments)
    place = machine.describe(torch.device("cpu"))
    if options.files:
        rows = [compare(Path(options.files[0]).stem, options.files, None, options.runs)]
    else:
        rows = [measure(name, options.runs) for name in options.models]
    print(f"{place['hardware']}; {place['software']}, ONNX Runtime {onnxruntime.__version__}")
    print(markdown(["model", "its own graph", "standard", "fused", "error"], rows))


if __name__ == "__main__":
    main()

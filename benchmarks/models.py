"""Time and peak memory of whole transformers models, before and after `wg.accelerate`."""

import argparse
import copy
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import warpgather as wg
from benchmarks import machine, memory, model_table
from benchmarks.tables import Record

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import detectors
import steps


class _Model(NamedTuple):
    """transformers' default configuration, on the images that it is trained on for COCO."""

    family: str
    size: tuple[int, int]
    task: str = "ObjectDetection"


MODELS = {
    "Deformable DETR": _Model("DeformableDetr", (800, 1333)),
    "Grounding DINO": _Model("GroundingDino", (800, 1333)),
    "Mask2Former": _Model("Mask2Former", (1024, 1024), "UniversalSegmentation"),
    "RT-DETR": _Model("RTDetr", (640, 640)),
    "D-FINE": _Model("DFine", (640, 640)),
}
# The step, and whether it runs under bfloat16 autocast.
_STEPS = {
    "cuda": [(steps.inference, False), (steps.inference, True), (steps.training, True)],
    "cpu": [(steps.inference, False), (steps.training, False)],
}
_CLASSES = 80
_PROMPT = [101, 1037, 4937, 1012, 1037, 3899, 1012, 102]  # "a cat. a dog." for BERT
_FEWEST_RUNS, _MOST_RUNS = 3, 31
_TOLERANCE = 0.02  # These models choose their queries by rank, which rounding can change.


def _built(model: _Model) -> Any:
    torch.manual_seed(0)
    config = getattr(transformers, f"{model.family}Config")(num_labels=_CLASSES)
    built = getattr(transformers, f"{model.family}For{model.task}")(config)
    detectors.randomise(built)
    return built


def _inputs(model: _Model, images: torch.Tensor) -> steps.Inputs:
    inputs: steps.Inputs = {"pixel_values": images}
    if model.task != "ObjectDetection":
        masks = torch.rand(len(images), 7, *images.shape[2:], device=images.device).round()
        classes = torch.randint(_CLASSES, masks.shape[:2], device=images.device)
        return inputs | {"mask_labels": list(masks), "class_labels": list(classes)}
    if model.family == "GroundingDino":
        inputs["input_ids"] = torch.tensor([_PROMPT] * len(images), device=images.device)
        return inputs | {"labels": steps.box_labels(images, classes=2)}
    return inputs | {"labels": steps.box_labels(images, _CLASSES)}


def _compare(pair: list[steps.Step], device: torch.device, seconds: float) -> Record:
    results = []
    for step in pair:
        torch.manual_seed(1)
        results.append(float(step()))
    if not math.isclose(*results, rel_tol=_TOLERANCE):
        raise RuntimeError(f"the results before and after differ: {results}")
    peaks = [memory.peak_bytes(step, device) for step in pair]
    rounds = [detectors.median_milliseconds(pair, device, 1)]
    while len(rounds) < _FEWEST_RUNS or (
        len(rounds) < _MOST_RUNS and sum(map(sum, rounds)) < seconds * 1e3
    ):
        rounds.append(detectors.median_milliseconds(pair, device, 1))
    times = torch.tensor(rounds, dtype=torch.float64).quantile(0.5, 0).round(decimals=2).tolist()
    return {"milliseconds": times, "bytes": peaks, "runs": len(rounds), "results": results}


def _rows(name: str, device: torch.device, options: argparse.Namespace) -> Iterator[Record]:
    original = _built(MODELS[name])
    images = torch.randn(options.batch, 3, *(options.size or MODELS[name].size), device=device)
    inputs = _inputs(MODELS[name], images)
    for step, in_bfloat16 in _STEPS[device.type]:
        models = [copy.deepcopy(original).to(device) for _ in range(2)]
        if not wg.accelerate(models[1]).replaced:
            raise RuntimeError(f"accelerate replaced no attention layer of {name}")
        pair = [step(model, inputs, in_bfloat16) for model in models]
        row = {
            "model": name,
            "images": [len(images), *images.shape[2:]],
            "step": f"{step.__name__}, {'bfloat16' if in_bfloat16 else 'float32'}",
            **_compare(pair, device, options.seconds),
        }
        print(row, flush=True)
        yield row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batch", type=int, help="by default 2 on a GPU, and 1 on the CPU")
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="for all models")
    parser.add_argument("--seconds", type=float, default=60, help="of timing for each row")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the JSON")
    options = machine.parse_with_device(parser, arguments)

    device = torch.device(options.device)
    options.batch = options.batch or (2 if device.type == "cuda" else 1)
    options.out.mkdir(parents=True, exist_ok=True)
    results: Record = {**machine.describe(device)}
    results["software"] += f", transformers {transformers.__version__}"
    results["models"] = [row for name in options.models for row in _rows(name, device, options)]
    path = options.out / f"models_{device.type}.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{model_table.table(results)}\nWrote {path}")


if __name__ == "__main__":
    main()

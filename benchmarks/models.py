"""Time and peak memory of whole models: as they are, on warpgather, and on the old extension."""

import argparse
import copy
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import warpgather as wg
from benchmarks import machine, memory, model_extension, model_table, sparse4d
from benchmarks.tables import Record

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import detectors
import steps


class _Model(NamedTuple):
    """In its default configuration, on the images that it is usually trained on."""

    family: str
    size: tuple[int, int]
    task: str = "ObjectDetection"
    batches: tuple[int, int] = (2, 2)  # On a GPU, in inference and in training.


MODELS = {
    "Deformable DETR": _Model("DeformableDetr", (800, 1333)),
    "Grounding DINO": _Model("GroundingDino", (800, 1333)),
    "Mask2Former": _Model("Mask2Former", (1024, 1024), "UniversalSegmentation"),
    "RT-DETR": _Model("RTDetr", (640, 640)),
    "D-FINE": _Model("DFine", (640, 640)),
    "Sparse4D": _Model("Sparse4D", (256, 704), "Driving", (1, 6)),
}


class _Step(NamedTuple):
    make: Callable[..., steps.Step]
    in_bfloat16: bool  # Under autocast.
    is_compiled: bool = False

    @property
    def name(self) -> str:
        precision = "bfloat16" if self.in_bfloat16 else "float32"
        return f"{self.make.__name__}, {precision}" + ", compiled" * self.is_compiled


_STEPS = {
    "cuda": [
        _Step(steps.inference, False),
        _Step(steps.inference, True),
        _Step(steps.training, True),
    ],
    "cpu": [_Step(steps.inference, False), _Step(steps.training, False)],
}
_CLASSES = 80
_PROMPT = [101, 1037, 4937, 1012, 1037, 3899, 1012, 102]  # "a cat. a dog." for BERT
_FEWEST_RUNS, _MOST_RUNS = 3, 31
_TOLERANCE = 0.02  # These models choose their queries by rank, which rounding can change.


def _built(model: _Model) -> Any:
    torch.manual_seed(0)
    if model.task == "Driving":
        return sparse4d.Sparse4D()
    config = getattr(transformers, f"{model.family}Config")(num_labels=_CLASSES)
    built = getattr(transformers, f"{model.family}For{model.task}")(config)
    detectors.randomise(built)
    return built


def _inputs(model: _Model, images: torch.Tensor) -> steps.Inputs:
    if model.task == "Driving":
        cameras = torch.stack([images.roll(17 * i, 3) for i in range(sparse4d.CAMERAS)], 1)
        return {"pixel_values": cameras, "labels": torch.ones((), device=images.device)}
    inputs: steps.Inputs = {"pixel_values": images}
    if model.task != "ObjectDetection":
        masks = torch.rand(len(images), 7, *images.shape[2:], device=images.device).round()
        classes = torch.randint(_CLASSES, masks.shape[:2], device=images.device)
        return inputs | {"mask_labels": list(masks), "class_labels": list(classes)}
    if model.family == "GroundingDino":
        inputs["input_ids"] = torch.tensor([_PROMPT] * len(images), device=images.device)
        return inputs | {"labels": steps.box_labels(images, classes=2)}
    return inputs | {"labels": steps.box_labels(images, _CLASSES)}


def _versions(original: Any, device: torch.device) -> list[Any]:
    """As it is; on warpgather; and on the original extension, if there is one for it."""
    before, ours, theirs = (copy.deepcopy(original).to(device) for _ in range(3))
    is_sparse4d = isinstance(original, sparse4d.Sparse4D)
    if is_sparse4d:
        ours.how = sparse4d.OnWarpgather()
    elif not wg.accelerate(ours).replaced:
        raise RuntimeError(f"accelerate replaced no attention layer of {type(original).__name__}")
    try:
        if device.type == "cuda" and is_sparse4d:
            theirs.how = sparse4d.OnExtension()
        elif device.type != "cuda" or not model_extension.move(theirs):
            return [before, ours]
    except ImportError as error:
        print(f"The extension is absent: {error}", flush=True)
        return [before, ours]
    return [before, ours, theirs]


def _result(task: steps.Step) -> float:
    torch.manual_seed(1)
    return float(task())


def _times(tasks: list[steps.Step], device: torch.device, seconds: float) -> Record:
    rounds = [detectors.median_milliseconds(tasks, device, 1)]
    while len(rounds) < _FEWEST_RUNS or (
        len(rounds) < _MOST_RUNS and sum(map(sum, rounds)) < seconds * 1e3
    ):
        rounds.append(detectors.median_milliseconds(tasks, device, 1))
    times = torch.tensor(rounds, dtype=torch.float64).quantile(0.5, 0).round(decimals=2).tolist()
    return {"milliseconds": times, "runs": len(rounds)}


def _eager(step: _Step, models: list[Any], inputs: steps.Inputs, seconds: float) -> Record:
    device = inputs["pixel_values"].device
    tasks = [step.make(model, inputs, step.in_bfloat16) for model in models]
    row: Record = {"results": [_result(task) for task in tasks]}
    row["bytes"] = [memory.peak_bytes(task, device) for task in tasks]
    return _times(tasks, device, seconds) | row


def _compiled(step: _Step, models: list[Any], inputs: steps.Inputs, seconds: float) -> Record:
    """One after the other. They share code, so each would take up the others' graph breaks."""
    device = inputs["pixel_values"].device
    results, timings = [], []
    for model in models:
        torch.compiler.reset()
        # The loss of transformers' models matches boxes on the host, so it stays outside.
        inner = getattr(model, "model", model) if step.make is steps.training else model
        inner.compile(mode="reduce-overhead")
        task = step.make(model, inputs, step.in_bfloat16)
        results.append(_result(task))
        detectors.median_milliseconds([task], device, 3)  # These record the CUDA graphs.
        timings.append(_times([task], device, seconds / len(models)))
    times = [one["milliseconds"][0] for one in timings]
    return {"milliseconds": times, "runs": min(one["runs"] for one in timings), "results": results}


def _rows(name: str, device: torch.device, options: argparse.Namespace) -> Iterator[Record]:
    model, chosen = MODELS[name], _STEPS[device.type]
    if options.compiled:
        chosen = chosen + [step._replace(is_compiled=True) for step in chosen[-2:]]
    original = _built(model)
    for step in chosen:
        batch = options.batch or (
            model.batches[step.make is steps.training] if device.type == "cuda" else 1
        )
        size = options.size or model.size
        inputs = _inputs(model, torch.randn(batch, 3, *size, device=device))
        measure = _compiled if step.is_compiled else _eager
        row: Record = {"model": name, "images": [batch, *size], "step": step.name}
        row |= measure(step, _versions(original, device), inputs, options.seconds)
        results = row["results"]
        if not all(math.isclose(result, results[0], rel_tol=_TOLERANCE) for result in results):
            raise RuntimeError(f"the results before and after differ: {results}")
        print(row, flush=True)
        yield row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batch", type=int, help="by default 1 on the CPU, and on a GPU mostly 2")
    parser.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="for all models")
    parser.add_argument("--compiled", action="store_true", help="add rows under torch.compile")
    parser.add_argument("--seconds", type=float, default=60, help="of timing for each row")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the JSON")
    options = machine.parse_with_device(parser, arguments)

    device = torch.device(options.device)
    options.out.mkdir(parents=True, exist_ok=True)
    results: Record = {**machine.describe(device)}
    results["software"] += f", transformers {transformers.__version__}"
    results["models"] = [row for name in options.models for row in _rows(name, device, options)]
    path = options.out / f"models_{device.type}.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{model_table.table(results)}\nWrote {path}")


if __name__ == "__main__":
    main()

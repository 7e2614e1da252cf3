"""Runs a transformers detector on a photograph, before and after `wg.accelerate`."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import skimage.data
import torch
import transformers
from detectors import (
    ARCHITECTURES,
    DEFORMABLE_DETR,
    RT_DETR,
    describe,
    median_milliseconds,
    seeded_detector,
)
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from torch import Tensor

import warpgather as wg

MOST_BOXES = 8


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default=DEFORMABLE_DETR,
        help=f"a folder, or a Hugging Face name such as {RT_DETR} (default: %(default)s)",
    )
    parser.add_argument("--image", type=Path, help="default: a photograph from scikit-image")
    parser.add_argument("--out", type=Path, default=Path("out/detections.png"))
    parser.add_argument("--seeded", action="store_true", help="download nothing: random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, help="timed runs (default: 20 on a GPU, 3 on the CPU)")
    options = parser.parse_args()
    if options.runs is not None and options.runs < 1:
        parser.error(f"--runs must be at least 1, but is {options.runs}")
    return options


def load_photograph(path: Path | None) -> Image.Image:
    if path is None:
        return Image.fromarray(skimage.data.coffee())
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        sys.exit(f"--image must be a picture, but {path} did not open: {error}")


def load_detector(name: str, seeded: bool) -> tuple[Any, Any, bool]:
    """The model, its image processor, and whether the weights are trained."""
    if not seeded:
        try:
            model = transformers.AutoModelForObjectDetection.from_pretrained(name)
            return model, transformers.AutoImageProcessor.from_pretrained(name), True
        except (OSError, ValueError) as error:
            print(f"The weights of {name} could not be had: {str(error).splitlines()[0]}")
    if name not in ARCHITECTURES:
        sys.exit(f"With seeded weights, --model must be {' or '.join(ARCHITECTURES)}, not {name}")
    print("Using the same architecture with SEEDED RANDOM weights and non-zero sampling offsets.")
    print("The times and differences below are real; the boxes mean nothing.")
    return *seeded_detector(name), False


def record_layer_inputs(model: Any, inputs: Any, names: list[str]) -> list[tuple[str, Any]]:
    calls = []
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, arguments, name=name: calls.append((name, arguments))
        )
        for name in names
    ]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return calls


def run_layers(model: Any, layer_inputs: list[tuple[str, Any]]) -> list[Tensor]:
    return [model.get_submodule(name)(*arguments) for name, arguments in layer_inputs]


def run_model(model: Any, inputs: Any) -> list[Tensor]:
    outputs = model(**inputs)
    return [outputs.logits, outputs.pred_boxes]


def compare(
    label: str, task: Callable[[Any], list[Tensor]], models: list[Any], runs: int
) -> list[list[Tensor]]:
    """Prints a row of the table, and returns the results before and after."""
    results = [task(model) for model in models]
    difference = max(float((old - new).abs().max()) for old, new in zip(*results, strict=True))
    old, new = median_milliseconds(
        [partial(task, model) for model in models], models[0].device, runs
    )
    print(
        f"{label:<18}{old:>9.1f} ms{new:>9.1f} ms{old / new:>9.2f}x{difference:>21.1e}", flush=True
    )
    return results


def draw_boxes(axes: Any, found: dict[str, Tensor], labels: dict[int, str]) -> None:
    for index in found["scores"].argsort(descending=True, stable=True)[:MOST_BOXES]:
        left, top, right, bottom = found["boxes"][index].tolist()
        label = int(found["labels"][index])
        colour = f"C{label % 10}"
        axes.add_patch(
            Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, lw=2)
        )
        text = f"{labels[label]} {found['scores'][index]:.2f}"
        axes.text(left, top, text, color="white", backgroundcolor=colour, size=7, clip_on=True)


def main() -> None:
    options = parse_options()
    device = torch.device(options.device)
    photograph = load_photograph(options.image)
    original, processor, is_trained = load_detector(options.model, options.seeded)
    original.to(device).eval()
    inputs = processor(images=photograph, return_tensors="pt").to(device)
    height, width = inputs["pixel_values"].shape[-2:]
    print(f"\n{options.model}, {height}x{width} pixels, float32, on {describe(device)}")

    accelerated = copy.deepcopy(original)
    report = wg.accelerate(accelerated)
    if not report.replaced:
        sys.exit("--model must have deformable attention layers, but has none")
    print(report)
    models = [original, accelerated]
    runs = options.runs or (20 if device.type == "cuda" else 3)
    print(f"\n{'':<18}{'before':>12}{'after':>12}{'speed-up':>10}{'largest difference':>21}")
    with torch.inference_mode():
        layer_inputs = record_layer_inputs(accelerated, inputs, report.replaced)
        compare("attention layers", partial(run_layers, layer_inputs=layer_inputs), models, runs)
        results = compare("whole model", partial(run_model, inputs=inputs), models, runs)

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    figure.suptitle(options.model + ("" if is_trained else ", random weights: boxes mean nothing"))
    panels = zip(figure.subplots(1, 2), ["before", "after wg.accelerate"], results, strict=True)
    for axes, title, (logits, boxes) in panels:
        [found] = processor.post_process_object_detection(
            SimpleNamespace(logits=logits, pred_boxes=boxes),
            threshold=0.5 if is_trained else 0,
            target_sizes=[photograph.size[::-1]],
        )
        axes.imshow(photograph)
        axes.set(title=title, xticks=[], yticks=[])
        axes.autoscale(False)
        draw_boxes(axes, found, original.config.id2label)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out)
    print(f"\nThe boxes are in {options.out}")


if __name__ == "__main__":
    main()

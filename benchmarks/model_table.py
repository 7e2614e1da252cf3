"""The results of `benchmarks.models` as Markdown."""

from benchmarks.tables import Record, distinct, markdown, select


def _milliseconds(time: float) -> str:
    return f"{time:.0f}" if time >= 20 else f"{time:.1f}"


def table(results: Record) -> str:
    has_extension = any(len(row["milliseconds"]) > 2 for row in results["models"])
    lines, previous = [], None
    for row in results["models"]:
        name = f"{row['model']}, {'x'.join(map(str, row['images']))}"
        before, after, *extension = row["milliseconds"]
        cells = [
            "" if name == previous else name,
            row["step"],
            *map(_milliseconds, (before, after)),
        ]
        cells.append(f"{before / after:.2f}x")
        if has_extension:
            cells += [f"{_milliseconds(t)} ({t / after:.2f}x)" for t in extension] or ["-"]
        lines.append(
            cells + ([f"{peak / 1e9:.2f}" for peak in row.get("bytes", [])[:2]] or ["-"] * 2)
        )
        previous = name
    header = ["model, images", "step", "ms before", "after", "speed-up"]
    header += ["on the extension"] * has_extension + ["peak GB before", "after"]
    return f"{results['hardware']}; {results['software']}.\n\n{markdown(header, lines)}"


def summary(gpu: Record, cpu: Record) -> str:
    """A row for each model: its speed-ups, and the memory that a training step saves on the GPU.

    The speed-up over the extension is in brackets.
    """

    def speedup(results: Record, model: str, step: str) -> str:
        for row in select(results["models"], model=model, step=step):
            before, after, *extension = row["milliseconds"]
            return f"{before / after:.1f}x" + "".join(f" ({t / after:.2f}x)" for t in extension)
        return "-"

    def saving(model: str) -> str:
        [row] = select(gpu["models"], model=model, step="training, bfloat16")
        before, after = row["bytes"][:2]
        return f"{1 - after / before:.0%} less"

    header = ["model", "GPU inference", "GPU inference, compiled", "GPU training"]
    header += ["GPU training, compiled", "training memory"]
    rows = [
        [
            model,
            speedup(gpu, model, "inference, bfloat16"),
            speedup(gpu, model, "inference, bfloat16, compiled"),
            speedup(gpu, model, "training, bfloat16"),
            speedup(gpu, model, "training, bfloat16, compiled"),
            saving(model),
            speedup(cpu, model, "inference, float32"),
            speedup(cpu, model, "training, float32"),
        ]
        for model in distinct(gpu["models"], "model")
    ]
    return markdown([*header, "CPU inference", "CPU training"], rows)

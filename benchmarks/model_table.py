"""The results of `benchmarks.models` as Markdown."""

from benchmarks.tables import Record, distinct, markdown, select


def table(results: Record) -> str:
    lines = [
        f"{results['hardware']}; {results['software']}.",
        "",
        "| model, images | step | ms before | after | speed-up | peak GB before | after |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    previous = None
    for row in results["models"]:
        name = f"{row['model']}, {'x'.join(map(str, row['images']))}"
        (before, after), peaks = row["milliseconds"], row["bytes"]
        cells = ["" if name == previous else name, row["step"], f"{before:.0f}", f"{after:.0f}"]
        cells += [f"{before / after:.2f}x", *(f"{peak / 1e9:.2f}" for peak in peaks)]
        lines.append(f"| {' | '.join(cells)} |")
        previous = name
    return "\n".join(lines) + "\n"


def summary(gpu: Record, cpu: Record) -> str:
    """A row for each model: its speed-ups, and the memory that a training step saves on the GPU."""

    def speedup(results: Record, model: str, step: str) -> str:
        [row] = select(results["models"], model=model, step=step)
        before, after = row["milliseconds"]
        return f"{before / after:.1f}x"

    def saving(model: str) -> str:
        [row] = select(gpu["models"], model=model, step="training, bfloat16")
        before, after = row["bytes"]
        return f"{1 - after / before:.0%} less"

    header = ["model", "GPU inference", "GPU training", "GPU training memory"]
    rows = [
        [
            model,
            speedup(gpu, model, "inference, bfloat16"),
            speedup(gpu, model, "training, bfloat16"),
            saving(model),
            speedup(cpu, model, "inference, float32"),
            speedup(cpu, model, "training, float32"),
        ]
        for model in distinct(gpu["models"], "model")
    ]
    return markdown([*header, "CPU inference", "CPU training"], rows)

"""The results of `benchmarks.models` as Markdown."""

from benchmarks.tables import Record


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

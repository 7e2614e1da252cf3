"""The `warpgather` command."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Sequence

import warpgather
from warpgather._check import check
from warpgather._patching.run import launch
from warpgather.compat._hub import folders
from warpgather.onnx import _target

_SUMMARIES = {
    "check": "describe this install, and test each operator on each device",
    "run": "run an unedited program, and all Python processes that it starts, on warpgather",
    "kernels": "write the deformable-detr and yoso folders for Hugging Face's kernels package",
}
_RUN_USAGE = (
    "warpgather run [--stand-in PACKAGE] [--onnx NODES] (SCRIPT | -m MODULE | COMMAND) "
    "[ARGUMENT ...]"
)
_NOTHING_TO_RUN = "expected a script, -m MODULE or a command, but got nothing"


def _split_options(arguments: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of each option, and the program with its arguments."""
    values: dict[str, list[str]] = {"--stand-in": [], "--onnx": []}
    rest = list(arguments)
    while rest and rest[0].partition("=")[0] in values:
        option, has_value, value = rest.pop(0).partition("=")
        values[option].append(value if has_value or not rest else rest.pop(0))
    for nodes in values["--onnx"]:
        _target.checked("--onnx", nodes)
    if not rest:
        raise ValueError(_NOTHING_TO_RUN)
    return values, rest


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warpgather", description=warpgather.__doc__)
    parser.add_argument("--version", action="version", version=warpgather.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in _SUMMARIES.items()
    }
    commands["run"].usage = _RUN_USAGE
    commands["run"].add_argument(
        "--stand-in",
        metavar="PACKAGE",
        help="stand in for mx_driving or tileops where it is missing; may be given twice",
    )
    commands["run"].add_argument(
        "--onnx", metavar="NODES", help=f"what exports to ONNX write: {', '.join(_target.TARGETS)}"
    )
    commands["kernels"].add_argument("folder", metavar="DIR", type=Path, help="made if missing")

    given = list(sys.argv[1:] if arguments is None else arguments)
    # The rest belongs to the program, and argparse would take options and `--` out of it.
    if given[:1] == ["run"] and given[1:] not in ([], ["-h"], ["--help"]):
        try:
            values, program = _split_options(given[1:])
            onnx = values["--onnx"][-1] if values["--onnx"] else None
            launch.become(launch.command_for(program), values["--stand-in"], onnx)
        except (ValueError, OSError) as error:
            commands["run"].error(str(error))

    options = parser.parse_args(given)
    if options.command == "run":
        commands["run"].error(_NOTHING_TO_RUN)
    if options.command == "check":
        return 0 if check() else 1
    try:
        print(folders.instructions(folders.write(options.folder)))
    except OSError as error:
        commands["kernels"].error(str(error))
    return 0

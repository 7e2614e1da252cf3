"""The `warpgather` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import warpgather
from warpgather import _run
from warpgather._check import check
from warpgather.compat._hub import folders

_SUMMARIES = {
    "check": "describe this install, and test each operator on each device",
    "run": "run an unedited program, and all Python processes that it starts, on warpgather",
    "kernels": "write the deformable-detr and yoso folders for Hugging Face's kernels package",
}
_RUN_USAGE = "warpgather run (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warpgather", description=warpgather.__doc__)
    parser.add_argument("--version", action="version", version=warpgather.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in _SUMMARIES.items()
    }
    commands["run"].usage = _RUN_USAGE
    commands["kernels"].add_argument("folder", metavar="DIR", type=Path, help="made if missing")

    given = list(sys.argv[1:] if arguments is None else arguments)
    # The rest belongs to the program, and argparse would take options and `--` out of it.
    if given[:1] == ["run"] and given[1:] not in ([], ["-h"], ["--help"]):
        try:
            _run.become(_run.command_for(given[1:]))
        except (ValueError, OSError) as error:
            commands["run"].error(str(error))

    options = parser.parse_args(given)
    if options.command == "run":
        commands["run"].error("expected a script, -m MODULE or a command, but got nothing")
    if options.command == "check":
        return 0 if check() else 1
    try:
        print(folders.instructions(folders.write(options.folder)))
    except OSError as error:
        commands["kernels"].error(str(error))
    return 0

"""The `warpgather` command."""

import argparse
from collections.abc import Sequence

import warpgather
from warpgather._check import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="warpgather", description=warpgather.__doc__)
    parser.add_argument("--version", action="version", version=warpgather.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "describe this install, and test each operator on each device"
    commands.add_parser("check", help=summary, description=summary)
    parser.parse_args(arguments)
    return 0 if check() else 1

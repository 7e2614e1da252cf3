"""Becomes the user's program, with `compat.install()` in each of its processes.

Workers are new interpreters that inherit only the environment. So PYTHONPATH gets a folder with a
`sitecustomize`, which Python runs at its start.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn, Sequence

from warpgather._patching import finder
from warpgather._patching.run.startup import warpgather_summary as summary

_STARTUP = Path(__file__).parent / "startup"


def command_for(arguments: Sequence[str]) -> list[str]:
    """Raises ValueError if they name nothing that can be run."""
    first, *rest = arguments
    if first in ("-m", "-c"):
        if not rest:
            raise ValueError(f"{first} needs {'a module' if first == '-m' else 'code'} after it")
        return [sys.executable, *arguments]
    if first.startswith("-"):
        raise ValueError(
            f"expected a script, -m or a command, but got the option {first}. For Python's own "
            f"options, write `warpgather run python {first} ...`"
        )
    path = Path(first)
    if (path / "__main__.py").is_file() or (path.is_file() and not _is_program(path)):
        return [sys.executable, *arguments]
    # Beside this Python first: another environment's torchrun would not find warpgather.
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = str(path.absolute()) if path.is_file() else shutil.which(first, path=folders)
    if program is None:
        raise ValueError(f"expected a script or a command, but there is no {first}")
    return [program, *rest]


def _is_program(path: Path) -> bool:
    return path.suffix == ".sh" or (path.suffix != ".py" and os.access(path, os.X_OK))


def _is_python(command: Sequence[str]) -> bool:
    """Whether it is one that runs our `sitecustomize`, or a script for one."""
    with open(command[0], "rb") as file:
        start = file.readline(256)
    words = start[2:].decode(errors="replace").split() if start.startswith(b"#!") else command
    words = words[1:] if words and Path(words[0]).name == "env" else words
    is_python = bool(words) and re.fullmatch(r"python(3[.0-9]*)?", Path(words[0]).name) is not None
    options = itertools.takewhile(lambda word: word.startswith("-"), words[1:])
    return is_python and not any(re.match("-[a-zA-Z]*[IES]", option) for option in options)


def become(command: Sequence[str], stand_in: Sequence[str], onnx: str | None) -> NoReturn:
    """A Python program keeps this process, and so gets its signals and sets its exit status."""
    environment = dict(os.environ)
    asked = environment.get("WARPGATHER_RUN_STAND_IN", "").split()
    environment["WARPGATHER_RUN_STAND_IN"] = " ".join(finder.checked_stand_ins([*asked, *stand_in]))
    if onnx is not None:
        environment["WARPGATHER_RUN_ONNX"] = onnx
    environment["WARPGATHER_RUN_WATCHED"] = finder.watched_names()
    paths = (str(_STARTUP), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A run within a run adds to the outer one's summary.
    if not os.path.isdir(environment.get(summary.FOLDER_VARIABLE, "")):
        if _is_python(command):
            environment["WARPGATHER_RUN_OWNER"] = str(os.getpid())
        else:
            command = [sys.executable, "-E", "-S", str(_STARTUP / "warpgather_parent.py"), *command]
        environment[summary.FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="warpgather-")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(command[0], list(command), environment)

"""`warpgather run`: becomes the user's program, with `compat.install()` in each of its processes.

Workers are new interpreters that inherit only the environment. So PYTHONPATH gets a folder with a
`sitecustomize`, which Python runs at its start.
"""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from warpgather.compat import _finder, _log

_STARTUP = Path(__file__).parent / "startup"
_WATCHED_VARIABLE = "WARPGATHER_RUN_WATCHED"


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


def become(command: Sequence[str]) -> NoReturn:
    """The program keeps this process, and so gets its signals and sets its exit status."""
    environment = dict(os.environ)
    environment.pop(_log.SAID_VARIABLE, None)
    environment[_WATCHED_VARIABLE] = _finder.watched_names()
    paths = (str(_STARTUP), environment.get("PYTHONPATH"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(command[0], list(command), environment)

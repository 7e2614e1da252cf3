"""Says what was replaced: on stderr under `warpgather run`, and otherwise to a logger."""

import hashlib
import logging
import os
import sys
from pathlib import Path

# A folder that the processes of a run share. Its sitecustomize makes it, and reads it at the end.
SAID_VARIABLE = "WARPGATHER_RUN_SAID"


def say(message: str) -> None:
    folder = os.environ.get(SAID_VARIABLE)
    if folder is None:
        logging.getLogger("warpgather").info(message)
        return
    try:
        (Path(folder) / hashlib.sha256(message.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass  # On another machine, or after the first process has ended: say it again.
    print(f"warpgather: {message}", file=sys.stderr, flush=True)

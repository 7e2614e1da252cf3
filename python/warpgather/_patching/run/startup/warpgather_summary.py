"""The facts that the processes of a run gather, and its summary. It needs no PyTorch.

Each fact is a file in a shared folder, written when it first holds: workers often end abruptly.
"""

import hashlib
import os
import shutil
import sys

FOLDER_VARIABLE = "WARPGATHER_RUN_FOLDER"
REPLACED, RAN, HANDED_BACK, LEFT_ALONE = "replaced", "ran", "handed back", "left alone"
EXPORTED = "exported"
_ORDER = (RAN, EXPORTED, HANDED_BACK, LEFT_ALONE)


def line(kind: str, place: str, reason: str) -> str:
    if kind == RAN:
        return f"ran {place} on its kernels"
    if kind == EXPORTED:
        return f"exported {place} to ONNX"
    return f"{kind} {place}: {reason}" if reason else f"{kind} {place}"


def add(kind: str, place: str, reason: str) -> bool:
    """Returns whether this process is part of a run."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder is None:
        return False
    text = line(kind, place, reason)
    try:
        with open(os.path.join(folder, hashlib.sha256(text.encode()).hexdigest()), "xb") as file:
            file.write(text.encode())
    except FileExistsError:
        return True
    except OSError:  # On another machine, or after the run has ended.
        _say(text)
        return True
    if kind == REPLACED:
        _say(text)
    return True


def finish(folder: str) -> None:
    if not os.path.isdir(folder):
        return
    facts = []
    for name in os.listdir(folder):
        with open(os.path.join(folder, name), "rb") as file:
            facts.append(file.read().decode())
    shutil.rmtree(folder, ignore_errors=True)
    lines = [text for kind in _ORDER for text in sorted(facts) if text.startswith(kind)]
    has_replaced = any(text.startswith(REPLACED) for text in facts)
    if has_replaced and not any(text.startswith((RAN, HANDED_BACK)) for text in facts):
        lines.insert(0, "the program called nothing that was replaced")
    if os.environ.get("WARPGATHER_RUN_ONNX") and not any(t.startswith(EXPORTED) for t in facts):
        lines.append("no export to ONNX reached an operator of warpgather")
    if lines:
        _say("\n  ".join(["summary", *lines]))
    else:
        _say("nothing matched: the program imported nothing that warpgather replaces")


def _say(message: str) -> None:
    print(f"warpgather: {message}", file=sys.__stderr__, flush=True)

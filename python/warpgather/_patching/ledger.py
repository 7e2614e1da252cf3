"""What was replaced, what ran on our kernels, and what was left alone or handed back.

Each fact goes once to the logger `warpgather`, or under `warpgather run` to its summary.
"""

from __future__ import annotations

import logging
import threading
import warnings
from typing import Any, Callable

from warpgather import _torch
from warpgather._patching.run.startup import warpgather_summary as summary

_known: set[tuple[str, str, str]] = set()


class _Thread(threading.local):
    reasons: set[str] | None = None  # Of the accelerated layer that is running.
    is_probing = False


thread = _Thread()


def replaced(place: str) -> None:
    _record(summary.REPLACED, place, "")


def exported(operator: str) -> None:
    _record(summary.EXPORTED, operator, "")


def left_alone(place: str, reason: str, warns: bool = True) -> None:
    if _record(summary.LEFT_ALONE, place, reason) and warns:
        warnings.warn(f"warpgather left {place} alone: {reason}", stacklevel=1)


# Under torch.compile these two are called once, as it traces.
@_torch.constant_when_compiled
def ran(place: str) -> None:
    if (summary.RAN, place, "") not in _known:
        _record(summary.RAN, place, "")


@_torch.constant_when_compiled
def handed_back(place: str, reason: str, warns: bool) -> None:
    if thread.reasons is not None:
        thread.reasons.add(reason)
    if _record(summary.HANDED_BACK, place, reason) and warns:
        warnings.warn(f"warpgather handed a call of {place} back: {reason}", stacklevel=1)


def noting_in(
    reasons: set[str], function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Runs the function, and adds to `reasons` why it hands any call back."""
    if _torch.is_compiling():
        return function(*arguments, **keywords)
    outer, thread.reasons = thread.reasons, reasons
    try:
        return function(*arguments, **keywords)
    finally:
        thread.reasons = outer


def _record(*fact: Any) -> bool:
    """Returns whether it is new, and no summary is going to tell it."""
    if thread.is_probing or fact in _known:
        return False
    _known.add(fact)
    if summary.add(*fact):
        return False
    logging.getLogger("warpgather").info(summary.line(*fact))
    return True

"""Compares an extension that is built with our functions, since a fork keeps its names.

It may need a GPU, and only the program's own shapes are safe to give it. So that takes place at the
first call.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._patching import ledger, probe

_DIFFERS = "the extension that is built computes something else"
_TOLERANCE = 1e-3


class Confirmation:
    """`ours` and `theirs` take a call's arguments, and return what is to be compared."""

    def __init__(self, ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
        self._ours, self._theirs = ours, theirs
        self._verdicts: dict[Any, str] = {}  # Empty if they agree.

    def obstacle(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
        tensors = [one for one in (*arguments, *keywords.values()) if isinstance(one, Tensor)]
        key = (tensors[0].device.type, *(tensor.dim() for tensor in tensors))
        if key in self._verdicts:
            return self._verdicts[key] or None
        if not _torch.is_compiling():
            return self._decide(key, arguments, keywords)
        # The extension itself could not be exported, and would break the graph as this does.
        if _torch.is_exporting():
            return None
        return _torch.outside_compilation(self._decide)(key, arguments, keywords)

    def _decide(
        self, key: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> str | None:
        if key[0] == "cuda":
            if _torch.is_capturing():
                return "a CUDA graph was being captured at its first call"
            torch.cuda.synchronize()
        # A new thread has none of the caller's modes, transforms or tracers.
        with ThreadPoolExecutor(1) as pool:
            try:
                verdict = pool.submit(self._compare, arguments, keywords).result()
            except _torch.OutOfMemoryError:
                return "there was no memory to compare it with the extension that is built"
        self._verdicts[key] = verdict
        return verdict or None

    def _compare(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        def attempt(function: Callable[..., Any]) -> Any:
            try:
                given = {name: _like(item) for name, item in keywords.items()}
                return function(*map(_like, arguments), **given)
            except Exception as error:
                if _torch.is_out_of_memory(error):
                    raise
                return None

        ledger.thread.is_probing = True
        first = next(one for one in (*arguments, *keywords.values()) if isinstance(one, Tensor))
        with torch.cuda.device_of(first):
            theirs = attempt(self._theirs)
            # Where theirs cannot run, as on the CPU, there are no numbers to keep.
            is_same = theirs is None or probe.agree(attempt(self._ours), theirs, _TOLERANCE)
        return "" if is_same else _DIFFERS


def _like(item: Any) -> Any:
    """Odd multiples of 1/2048 around the maps, so that no sample's cell depends on rounding."""
    if not probe.is_data(item):
        return item
    period = ((probe.numbers(65521, device=item.device) * 0.6 + 0.5) * 1024).floor() + 0.5
    repeats = item.numel() // len(period) + 1
    return (period / 1024).repeat(repeats)[: item.numel()].view(item.shape)

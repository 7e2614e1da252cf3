"""What takes the place of a project's autograd function."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpgather import _torch
from warpgather._patching import extensions, ledger, obstacles, probe, reading
from warpgather._patching.confirmation import Confirmation
from warpgather.onnx import _target


class Wrapper:
    """Has the `apply` of an autograd function, and whatever else the original has.

    It is no subclass of the original, whose `forward` torch.compile would trace instead.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        original: Any = None,
        place: str | None = None,
        is_built: bool = False,
        convolves: bool = False,
    ) -> None:
        """`place` is None if the function reports by itself."""
        theirs = original and partial(_outcome, original.apply)
        confirmation = Confirmation(partial(_outcome, function), theirs) if is_built else None
        bindings = reading.Bindings()
        for name in ("apply", "forward", "backward") if original else ():
            bindings.add(vars(original), name)
        vars(self).update(_function=function, _original=original, _place=place)
        vars(self).update(_confirmation=confirmation, _bindings=bindings, _convolves=convolves)

    def apply(self, *arguments: Any, **keywords: Any) -> Tensor:
        if reason := self._bindings.obstacle():
            obstacles.hand_back(f"{self._original.__module__}.{self._original.__name__}", reason)
            return self._original.apply(*arguments, **keywords)
        if self._place is None:
            return self._function(*arguments, **keywords)
        reason = self.obstacle(arguments, keywords)
        if self._original is not None and _is_exporting_symbolically(self._original):
            reason = obstacles.TRACE
        if reason is None:
            ledger.ran(self._place)
        else:
            obstacles.hand_back(self._place, reason)
            if self.is_built or reason == obstacles.TRACE:
                return self._original.apply(*arguments, **keywords)
        return self._function(*arguments, **keywords)

    @property
    def is_built(self) -> bool:
        return self._confirmation is not None

    def is_current(self) -> bool:
        return self._bindings.obstacle() is None

    def obstacle(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
        reason = extensions.obstacle_of_call(arguments, keywords)
        if reason is None and self.is_built:
            return self._confirmation.obstacle(arguments, keywords)
        return reason

    def named(self, module: str, name: str, original: Any = None) -> Wrapper:
        """One that takes the place of that name, and pickles as it."""
        is_real = isinstance(original, type)
        real = original if is_real else None
        wrapper = Wrapper(self._function, real, f"{module}.{name}", is_real, self._convolves)
        vars(wrapper).update(__module__=module, __name__=name, __qualname__=name)
        return wrapper

    def __reduce__(self) -> str:
        return self.__qualname__

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_original") is None:
            raise AttributeError(f"warpgather's stand-in for an autograd function has no {name}")
        return getattr(self._original, name)

    def __setattr__(self, name: str, item: Any) -> None:
        """Whoever patches the function gets the original back."""
        if self._original is None or name == "apply":
            vars(self)[name] = item
            return
        setattr(self._original, name, item)

    def __call__(self) -> Wrapper:
        """Old code makes an instance before it calls `apply`."""
        return self

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        """A subclass has a `forward` or `backward` of its own, so it needs the real thing."""
        return (self._original or torch.autograd.Function,)


def _is_exporting_symbolically(original: Any) -> bool:
    """The older ONNX exporter asks a function for its node, unless the user has chosen ours."""
    is_traced = not _torch.is_compiling() and _torch.is_tracing_for_onnx()
    return is_traced and hasattr(original, "symbolic") and _target.chosen() is None


def _outcome(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return probe.output_and_gradients(partial(function, **keywords), arguments)

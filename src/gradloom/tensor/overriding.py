"""`__torch_function__`: how a class takes over the calls that have one of its objects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradloom.tensor.core import Tensor


class _State(threading.local):
    # Whether objects take calls over. It is off while one of them runs the plain function.
    enabled = True
    # The `TorchFunctionMode`s in force, outermost first.
    modes: tuple[Any, ...] = ()


state = _State()
# Those of all threads.
open_modes: list[Any] = []


class disable_torch_function:
    """Inside, subclasses count as plain tensors, and no object's `__torch_function__` is called."""

    def __enter__(self) -> None:
        self._before, state.enabled = state.enabled, False

    def __exit__(self, *exception: object) -> None:
        state.enabled = self._before


def plain_torch_function(
    func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    """A subclass with this as its `__torch_function__` gives plain results, as `Parameter` does."""
    with disable_torch_function():
        return func(*args, **kwargs or {})


def overrides(kind: type) -> bool:
    handler = getattr(kind, "__torch_function__", plain_torch_function)
    if kind is Tensor or handler is plain_torch_function:
        return False
    # PyTorch's own tensors have the method too, but theirs knows only PyTorch's functions.
    return issubclass(kind, Tensor) or all(each.__module__ != "torch._C" for each in kind.__mro__)


def overriders(values: Iterable[Any]) -> list[Any]:
    """One of `values` for each class that takes calls over: in order, but subclasses first.

    The innermost mode comes before them all.
    """
    found: list[Any] = []
    for value in values if state.enabled else ():
        if overrides(kind := type(value)) and kind not in map(type, found):
            bases = (n for n, other in enumerate(found) if issubclass(kind, type(other)))
            found.insert(next(bases, len(found)), value)
    return [state.modes[-1], *found] if state.modes else found


def hand_over(func: Callable[..., Any], found: list[Any], args: Any, kwargs: Any) -> Any:
    """The result of the first of `found` that takes the call."""
    if modes := state.modes:
        # What the mode calls goes to the modes outside it.
        state.modes = modes[:-1]
        try:
            result = modes[-1].__torch_function__(func, tuple(map(type, found[1:])), args, kwargs)
            if result is not NotImplemented:
                return result
        finally:
            state.modes = modes
        found = found[1:]
    types = tuple(map(type, found))
    for value in found:
        given = (func, types, args, kwargs) if kwargs else (func, types, args)
        if (result := value.__torch_function__(*given)) is not NotImplemented:
            return result
    names = " or ".join(kind.__name__ for kind in types)
    raise TypeError(f"{func.__name__}: no __torch_function__ took the call: {names or 'the mode'}")

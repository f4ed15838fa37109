"""Lets a function of your own be taken over by `__torch_function__`, as gradloom's are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any, Self

from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.conventions import learnt
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import lock
from gradloom.tensor.overriding import (
    disable_torch_function,
    hand_over,
    open_modes,
    overriders,
    plain_torch_function,
    state,
)
from gradloom.tensor.subclasses import bare_methods, call_method

__all__ = [
    "TorchFunctionMode", "disable_torch_function", "get_default_nowrap_functions",
    "handle_torch_function", "has_torch_function",
    "has_torch_function_unary", "has_torch_function_variadic", "is_tensor_like",
    "plain_torch_function", "wrap_torch_function",
]  # fmt: skip

Function = Callable[..., Any]


def is_tensor_like(inp: Any) -> bool:
    """Whether `inp` is a tensor, or of a class with `__torch_function__`."""
    return hasattr(type(inp), "__torch_function__")


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether one of these would take a call over. Plain tensors and parameters do not."""
    return bool(overriders(relevant_args))


def has_torch_function_unary(obj: Any) -> bool:
    """`has_torch_function` for one object."""
    return has_torch_function((obj,))


def has_torch_function_variadic(*objects: Any) -> bool:
    """`has_torch_function` for objects given one by one."""
    return has_torch_function(objects)


def handle_torch_function(
    public_api: Function, relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Hand the call `public_api(*args, **kwargs)` to the first of `relevant_args` that takes it."""
    return hand_over(public_api, overriders(relevant_args), args, kwargs)


def wrap_torch_function(dispatcher: Function) -> Callable[[Function], Function]:
    """A decorator that does both. `dispatcher` picks the relevant ones among the arguments."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            found = overriders(dispatcher(*args, **kwargs))
            return hand_over(call, found, args, kwargs) if found else function(*args, **kwargs)

        return call

    return decorate


def get_default_nowrap_functions() -> set[Function]:
    """The functions whose results do not take the subclass of their argument."""
    return {vars(Tensor)["grad"].__get__}


class _Announced:
    """Stands in for a bare method while a mode is open, and equals it, as a key too."""

    def __init__(self, name: str, bare: Function) -> None:
        update_wrapper(self, bare)
        self._name, self._bare = name, bare

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_method(self._name, args, kwargs) if state.modes else self._bare(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._bare

    def __hash__(self) -> int:
        return hash(self._bare)


class TorchFunctionMode:
    """Inside `with mode:`, this thread's ops go to its `__torch_function__`, for any tensor."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__}: expected a __torch_function__ method")

    def __enter__(self) -> Self:
        refuse_replay("a replay would not call a TorchFunctionMode")
        with lock:
            open_modes.append(self)
            if len(open_modes) == 1:
                for ordinary in learnt:
                    ordinary.clear()
                for name, bare in bare_methods.items():
                    setattr(Tensor, name, _Announced(name, bare))
        state.modes += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        state.modes = state.modes[:-1]
        with lock:
            open_modes.remove(self)
            for name, bare in () if open_modes else bare_methods.items():
                setattr(Tensor, name, bare)

"""Lets a function of your own be taken over by `__torch_function__`, as gradloom's are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from gradloom.tensor.overriding import (
    disable_torch_function,
    hand_over,
    overriders,
    plain_torch_function,
)

__all__ = [
    "disable_torch_function", "handle_torch_function", "has_torch_function",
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

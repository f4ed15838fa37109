"""How methods are attached to `Tensor`, so that its subclasses can take them over.

The most used methods of a plain tensor are the ops themselves, with no wrapper. A subclass gets
`_Overridable` as a base, whose methods all go through `__torch_function__`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any, NoReturn

from gradloom.tensor.conventions import conventional, leaves
from gradloom.tensor.core import Tensor
from gradloom.tensor.overriding import (
    hand_over,
    open_modes,
    overriders,
    overrides,
    plain_torch_function,
)

# The methods that `__torch_function__` is told of in place of Python's operators, as in PyTorch.
_OPERATORS = {
    **{
        f"__{name}__": name
        for name in ("add", "sub", "mul", "matmul", "pow", "lt", "le", "gt", "ge")
    },
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    "__truediv__": "div",
    "__itruediv__": "div_",
    "__mod__": "remainder",
    "__radd__": "add",
    "__rmul__": "mul",
    "__neg__": "neg",
    "__abs__": "abs",
}
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_REFLECTED = {f"__r{name}__": f"__{name}__" for name in _BINARY}
_COMPARISONS = {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_WRITING = {"__setitem__", *(f"__i{name}__" for name in _BINARY)}
# These need no conventions, and are so quick that a wrapper would show.
_BARE = {"view", "reshape", "permute", "transpose", "expand", "contiguous", "to"}
# These see a subclass as it is.
_OWN = {
    *("as_subclass", "__new__", "__iter__", "__reversed__"),
    *("__copy__", "__deepcopy__", "__reduce_ex__", "__setstate__"),
}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}


class _Overridable(Tensor):
    __slots__ = ()


class _Plain(Tensor):
    """The base of the other subclasses, such as `Parameter`.

    Python asks the right operand first only if its class derives from the left one's. So these
    operators look at it themselves.
    """

    __slots__ = ()


_conventional = cache(conventional)
# The methods that look for no `__torch_function__` on a plain tensor.
bare_methods: dict[str, Callable[..., Any]] = {}


def attach(name: str, member: Any) -> None:
    """Make `member` an attribute of `Tensor`, with the conventions if it takes arguments."""
    is_special = name.startswith("__")
    if type(member) is FunctionType and name not in _OWN and (is_special or name[0] != "_"):
        if "<locals>" in member.__qualname__ and is_special:
            member.__name__ = name
        setattr(_Overridable, name, overridable := _overridable(name, member))
        if name in _COMPARISONS or name in _REFLECTED.values():
            setattr(_Plain, name, _giving_way(member, overridable))
        code = inspect.unwrap(member).__code__
        has_arguments = (
            code.co_argcount + code.co_kwonlyargcount > 1 or code.co_flags & inspect.CO_VARARGS
        )
        if name in _WRITING or (has_arguments and not is_special and name not in _BARE):
            member = _conventional(member, takes_out=False)
            bare_methods.pop(name, None)
        else:
            bare_methods[name] = member
    elif name in _VIEWS:
        view = property(partial(_read, member.__get__), member.fset)
        setattr(_Overridable, name, view)
    setattr(Tensor, name, member)


def _read(getter: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return hand_over(getter, found, (x,), {}) if (found := overriders([x])) else getter(x)


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _OPERATORS and isinstance(args[-1], Tensor | int | float):
        name = _OPERATORS[name]
    func = getattr(Tensor, name)
    found = overriders(leaves(*args, *kwargs.values()))
    return (
        hand_over(func, found, args, kwargs)
        if found
        else bare_methods.get(name, func)(*args, **kwargs)
    )


def _overridable(name: str, member: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(member)
    def call(*args: Any, **kwargs: Any) -> Any:
        told = name
        if name in _REFLECTED and isinstance(args[1], Tensor):
            # Python asks the subclass first in `plain + subclass`.
            told, args = _REFLECTED[name], args[::-1]
        return call_method(told, args, kwargs)

    return call


def _giving_way(plain: Callable[..., Any], overridable: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(plain)
    def call(self: Tensor, other: Any) -> Any:
        is_taken = isinstance(other, _Overridable) or isinstance(self, _Overridable) or open_modes
        return overridable(self, other) if is_taken else plain(self, other)

    return call


def _refuse_dispatch(cls: type[Tensor], func: Callable[..., Any], *rest: Any) -> NoReturn:
    raise NotImplementedError(
        f"{func.__name__}: {cls.__name__} has a __torch_dispatch__, which gradloom never calls; "
        "use __torch_function__"
    )


def _init_subclass(cls: type[Tensor], **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    if hasattr(cls, "__torch_dispatch__"):
        # Not at once, since libraries define such classes whether or not they will use them.
        cls.__torch_function__ = classmethod(_refuse_dispatch)
    if not issubclass(cls, root := _Overridable if overrides(cls) else _Plain):
        bases = [root if base is Tensor else base for base in cls.__bases__]
        cls.__bases__ = (*bases,) if root in bases else (*bases, root)


def _as_kind(result: Any, kind: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, kind) else result.as_subclass(kind)
    if isinstance(result, list | tuple) and any(isinstance(each, Tensor) for each in result):
        return getattr(result, "_make", type(result))(_as_kind(each, kind) for each in result)
    return result


def _torch_function(
    cls: type[Tensor],
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Call `func` as for plain tensors, and give its results this class."""
    if not all(issubclass(cls, kind) for kind in types):
        return NotImplemented
    return _as_kind(plain_torch_function(func, types, args, kwargs), cls)


Tensor.__init_subclass__ = classmethod(_init_subclass)  # type: ignore[assignment]
Tensor.__torch_function__ = classmethod(_torch_function)

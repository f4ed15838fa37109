"""`Tracked`: a dynamic size in the hands of the user's code, which reports what is done with it.

It is no subclass of `int`, because `range` and indexing would then read it without a call.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from numbers import Real
from typing import Any, Protocol

import numpy as np

from gradloom.io.onnx.reads import replaced, user_frame
from gradloom.io.onnx.sizes import LARGEST_DIVISOR
from gradloom.tensor.core import Tensor

Function = Callable[..., Any]
# A number's value in each trace, by the shapes of that trace's inputs.
Samples = Mapping[Any, Any]

TEXT = "makes text of it"
_UNSEEN_STEP = "rounds or limits it in a way that no traced size shows"


class Observer(Protocol):
    is_running: bool

    def use(self, how: str) -> None:
        """The user's code has got a plain value from a size."""

    def compare(self, op: Function, a: Tracked, b: Any) -> bool:
        """The outcome that the user's code is to see."""


def plain(x: Any) -> Any:
    return x.value if type(x) is Tracked else x


def sampled(function: Function, *operands: Any) -> Samples:
    """`function` in each trace that has all of the operands."""
    found = {}
    for key in next(x for x in operands if type(x) is Tracked).samples:
        with suppress(KeyError, ArithmeticError, ValueError):
            found[key] = function(*(x.samples[key] if type(x) is Tracked else x for x in operands))
    return found


def varies(samples: Samples) -> bool:
    return len(set(samples.values())) > 1


def _are_numbers(operands: Iterable[Any]) -> bool:
    return all(isinstance(x, Real) for x in operands)


def _is_watched(observer: Observer, through_accessors: bool = False) -> bool:
    """A size that the user's code has kept is an ordinary number once the trace is over."""
    return observer.is_running and user_frame(through_accessors) is not None


def _computed(function: Function, *operands: Any, hides_step: Function | None = None) -> Any:
    """Formulas are fitted to the traces, so a step in `function` must show in them."""
    value = function(*map(plain, operands))
    observer = next(x for x in operands if type(x) is Tracked).observer
    if not _is_watched(observer, through_accessors=True):
        return value
    if hides_step and hides_step(function, *operands):
        observer.use(_UNSEEN_STEP)
    return Tracked(value, sampled(function, *operands), observer)


def _one_quotient(_: Function, a: Any, b: Any) -> bool:
    if type(b) is not Tracked and abs(b) <= LARGEST_DIVISOR:
        return False
    return not varies(sampled(operator.floordiv, a, b)) and varies(sampled(operator.mod, a, b))


def _one_result(function: Function, x: Tracked, *rest: Any) -> bool:
    return varies(x.samples) and not varies(sampled(function, x, *rest))


def _limit_not_reached(_: Function, *operands: Any) -> bool:
    limits = [x for x in operands if type(x) is not Tracked] or [0]
    rising = (x for x in operands if type(x) is Tracked and varies(x.samples))
    return any(max(x.samples.values()) < max(limits) for x in rising)


def _unary(function: Function, hides_step: Function | None = None) -> Any:
    return lambda *operands: _computed(function, *operands, hides_step=hides_step)


def _binary(function: Function, hides_step: Function | None = None) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        if not _are_numbers((a, b)):
            return NotImplemented
        return _computed(function, a, b, hides_step=hides_step)

    return apply, lambda a, b: apply(b, a)


def _comparison(op: Function) -> Any:
    def compare(a: Tracked, b: Any) -> Any:
        if not isinstance(b, Real):
            return NotImplemented
        return a.observer.compare(op, a, b) if _is_watched(a.observer) else op(a.value, plain(b))

    return compare


def _conversion(function: Function, how: str) -> Any:
    def convert(x: Tracked, *args: Any, **kwargs: Any) -> Any:
        if _is_watched(x.observer):
            x.observer.use(how)
        return function(x.value, *map(plain, args), **kwargs)

    return convert


class Tracked:
    """Arithmetic gives another `Tracked`. To gradloom's own code it is just its `value`."""

    __slots__ = ("is_size", "observer", "samples", "value")

    def __init__(self, value: Any, samples: Samples, observer: Observer, is_size: bool = False):
        self.value, self.samples, self.observer = value, samples, observer
        # Whether it is as a tensor gave it, and the samples show how it varies.
        self.is_size = is_size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds."""
        return type(self.value)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, _one_quotient)
    __mod__, __rmod__ = _binary(operator.mod, _one_quotient)
    __pow__, __rpow__ = _binary(operator.pow)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__ = _unary(abs, _limit_not_reached)
    __floor__, __ceil__ = _unary(math.floor, _one_result), _unary(math.ceil, _one_result)
    __round__, __trunc__ = _unary(round, _one_result), _unary(math.trunc, _one_result)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    __index__ = _conversion(operator.index, "counts or indexes with it")
    __hash__ = _conversion(hash, "looks it up")
    __int__ = _conversion(int, "converts it to a plain number")
    __float__ = _conversion(float, "converts it to a plain number")
    __repr__, __format__ = _conversion(repr, TEXT), _conversion(format, TEXT)
    __and__ = __rand__ = _conversion(operator.and_, "reads its bits")
    __or__ = __ror__ = _conversion(operator.or_, "reads its bits")
    __xor__ = __rxor__ = _conversion(operator.xor, "reads its bits")

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __deepcopy__(self, memo: Any = None) -> Tracked:
        return self

    __copy__ = __deepcopy__
    __reduce_ex__ = _conversion(lambda x, _: (type(x), (x,)), "pickles it")

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return _conversion(getattr, f"reads its {name}")(self, name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if dtype is None and _is_watched(self.observer):
            # As an object it stays tracked, through `np.prod(x.shape)` for one.
            (array := np.empty((), object)).fill(self)
            return array
        return _conversion(np.array, "gives it to NumPy")(self, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc in _SMOOTH_UFUNCS and not options and _are_numbers(operands):
            return _computed(ufunc, *operands)
        if _is_watched(self.observer):
            self.observer.use("gives it to NumPy")
        return getattr(ufunc, method)(*map(plain, operands), **options)


_SMOOTH_UFUNCS = np.sqrt, np.add, np.subtract, np.multiply, np.divide


def _is_one_sequence(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and isinstance(args[0], list | tuple) and len(args[0]) > 1


def _keeping_track(function: Function, hides_step: Function | None = None) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        operands = args[0] if hides_step and _is_one_sequence(args) else args
        if not kwargs and Tracked in map(type, operands) and _are_numbers(operands):
            return _computed(function, *operands, hides_step=hides_step)
        return function(*args, **kwargs)

    return call


@contextmanager
def tracking_builtins(modules: list[Any]) -> Iterator[None]:
    """Inside, `len`, `min`, `max` and `sqrt` give a `Tracked` for one, and are otherwise as ever.

    `modules` may have imported `sqrt` by name.
    """
    length, sqrt = len, math.sqrt
    with ExitStack() as patches:
        for owner, name, function in (
            (builtins, "len", lambda x: x.__len__() if isinstance(x, Tensor) else length(x)),
            (builtins, "min", _keeping_track(min, _limit_not_reached)),
            (builtins, "max", _keeping_track(max, _limit_not_reached)),
            *(
                (each, "sqrt", _keeping_track(sqrt))
                for each in {math, *modules}
                if vars(each).get("sqrt") is sqrt
            ),
        ):
            patches.enter_context(replaced(owner, name, function))
        yield

"""PyTorch's calling conventions, which every public op gets here so that none repeats them.

They are other names for keywords, tensors and NumPy scalars for numbers, `out=`, and
`__torch_function__`. An op's wrapper learns which types need none of this at each position and
keyword, so an ordinary call costs one look-up for each argument.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from inspect import Parameter, signature
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np

from gradloom.graph.dtypes import can_cast
from gradloom.tensor.core import DTypeError, Size, Tensor, kind_of, require_tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.overriding import hand_over, open_modes, overriders, overrides

Function = Callable[..., Any]
Keywords = dict[str, Any]
# By position and by keyword, the types that are passed on as they are.
Ordinary = defaultdict[int | str, set[type]]

# The parameters that a keyword may stand for, if a function has none of that name.
_SYNONYMS = {
    "axis": ("dim", "dims"),
    "keepdims": ("keepdim",),
    **dict.fromkeys(("x2", "other"), ("other", "dim", "src")),
    **dict.fromkeys(
        ("sections", "indices", "tensor_indices_or_sections"), ("indices_or_sections",)
    ),
    "axis0": ("dim0",),
    "axis1": ("dim1",),
    "element": ("elements",),
    "from": ("a", "low"),
    "size": ("shape",),
    "split_size": ("split_size_or_sections",),
    "test_element": ("test_elements",),
    "to": ("b",),
}
_FIRST = "input", "self", "x", "a", "x1", "A", "repeats"
# Old programs pass these by position, before the tensors that they scale: `x.add_(-rate, grad)`.
_FACTORS = "beta", "alpha", "value"
# These take two numbers as well.
_ARITHMETIC = "add", "sub", "mul", "div", "true_divide", "floor_divide"
# The words of an annotation that allows only numbers, or lists of them.
_NUMBERS = {"int", "float", "bool", "None", "str"}
_LISTS = {"Sequence", "tuple", "list", "Dims", "Shape", "Sizes", "OutputSize"}
_HOMES_OF_OPS = (
    *("gradloom.tensor.ops", "gradloom.tensor.core", "gradloom.tensor.autograd.methods"),
    "gradloom.fft",
)
_SEQUENCES = list, tuple
# What each op has learnt. A `TorchFunctionMode` clears it, so as to see every call.
learnt: list[Ordinary] = []


def leaves(*values: Any) -> Iterator[Any]:
    """The values, with the elements of a list or a tuple in its place."""
    for value in values:
        yield from value if issubclass(type(value), _SEQUENCES) else (value,)


def conventional(function: Function, takes_out: bool = True) -> Function:
    """`function`, with the conventions."""
    learnt.append(ordinary := Ordinary(set))
    # Reading a signature is slow, and most ops are never called.
    known: list[_Signature] = []

    def unusual(public: Function, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        if not known:
            known.append(_Signature(function, takes_out, ordinary))
        return known[0].call(public, args, kwargs)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        place = 0
        for arg in args:
            if type(arg) not in ordinary[place] and not _are_all(arg, ordinary[place]):
                return unusual(call, args, kwargs)
            place += 1  # noqa: SIM113 (`enumerate` is slower)
        if not kwargs:
            return function(*args)
        for name, arg in kwargs.items():
            if type(arg) not in ordinary[name] and not _are_all(arg, ordinary[name]):
                return unusual(call, args, kwargs)
        return function(*args, **kwargs)

    return call


def _placed(args: Iterable[Any], kwargs: Keywords) -> list[tuple[Any, Any]]:
    return [*enumerate(args), *kwargs.items()]


def _are_all(values: Any, kinds: set[type]) -> bool:
    return bool(kinds) and type(values) in _SEQUENCES and kinds.issuperset(map(type, values))


def publish(namespace: dict[str, Any], *plain: str) -> None:
    """Give the conventions to the ops among a module's globals, bar those named as `plain`."""
    wrappers: dict[Function, Function] = {}
    for name, function in list(namespace.items()):
        is_op = type(function) is FunctionType and name[0] != "_" and name not in plain
        if is_op and function.__module__.startswith(_HOMES_OF_OPS):
            if function not in wrappers:
                call = wrappers[function] = conventional(function)
                # Where pickle will look for it.
                call.__module__, is_named = namespace["__name__"], function.__name__ in namespace
                call.__qualname__ = function.__name__ if is_named else name
            namespace[name] = wrappers[function]


class _Signature:
    """What an op takes, and how to bring a call into that form."""

    def __init__(self, function: Function, takes_out: bool, ordinary: Ordinary) -> None:
        self.function, self.name, self.ordinary = function, function.__name__, ordinary
        self.parameters = signature(function).parameters
        self.takes_out = takes_out and "out" not in self.parameters

        def names(*kinds: Any) -> list[str]:
            return [name for name, each in self.parameters.items() if each.kind in kinds]

        self.positional = names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.options = names(Parameter.KEYWORD_ONLY)
        self.has_args = bool(names(Parameter.VAR_POSITIONAL))
        self.has_kwargs = bool(names(Parameter.VAR_KEYWORD))
        # The words of each parameter's annotation, by its name and by its position.
        self.annotations: defaultdict[int | str, set[str]] = defaultdict(set)
        for place, name in _placed(self.positional, {name: name for name in self.parameters}):
            self.annotations[place] = set(re.findall(r"\w+", str(self.parameters[name].annotation)))

    def call(self, public: Function, given: tuple[Any, ...], named: Keywords) -> Any:
        """A call that has something not yet known to be ordinary."""
        if found := overriders(leaves(*given, *named.values())):
            return hand_over(public, found, given, named)
        args, kwargs = list(given), dict(named)
        out = kwargs.pop("out", None) if self.takes_out else None
        self._rename(args, kwargs)
        self._name_factors(args, kwargs)
        is_as_given = len(args) == len(given) and kwargs.keys() == named.keys()
        if self.name in _ARITHMETIC and len(args) == 2 and all(isinstance(x, Real) for x in args):
            args[0] = _as_tensor(args[0])
        args = [self._converted(place, arg) for place, arg in enumerate(args)]
        kwargs = {name: self._converted(name, arg) for name, arg in kwargs.items()}
        if out is not None:
            self._follow(out, args, kwargs)
        try:
            result = self.function(*args, **kwargs)
        except AttributeError:
            for place, arg in _placed(args, kwargs):
                if self.annotations[place] == {"Tensor"}:
                    require_tensor(self.name, arg)
            raise
        if is_as_given and not open_modes:
            for place, arg in _placed(given, named):
                self._learn(place, arg)
        return result if out is None else _stored(self.name, result, out)

    def _rename(self, args: list[Any], kwargs: Keywords) -> None:
        for name in [name for name in kwargs if name not in self.parameters]:
            taken = {*self.positional[: len(args)], *kwargs}
            free = {*self.positional, *self.options} - taken
            meant = self.positional[:1] if name in _FIRST else _SYNONYMS.get(name, ())
            if ours := [each for each in meant if each in free]:
                kwargs[ours[0]] = kwargs.pop(name)
            elif name == "size" and self.has_args and not self.has_kwargs:
                args.append(kwargs.pop(name))

    def _name_factors(self, args: list[Any], kwargs: Keywords) -> None:
        for name in _FACTORS:
            if len(args) > len(self.positional) and name in self.options and name not in kwargs:
                numbers = [n for n, x in enumerate(args) if isinstance(x, Real)]
                if numbers and not self.has_args:
                    kwargs[name] = args.pop(numbers[0])

    def _takes_numbers(self, place: int | str) -> bool:
        words = self.annotations[place]
        return bool(words) and words <= _NUMBERS | _LISTS

    def _converted(self, place: int | str, value: Any) -> Any:
        """Python's numbers, if that is what the parameter takes."""
        if not self._takes_numbers(place):
            return value
        if type(value) in _SEQUENCES:
            return type(value)(self._converted(place, each) for each in value)
        if issubclass(type(value), np.generic):
            return value.item()
        if not isinstance(value, Tensor) or value.requires_grad:
            return value
        if value.is_floating_point() and mode.trace is not None:
            # Many ops can use it as it is, and then a replay need not read it.
            return value
        if value.ndim == 1 and self.annotations[place] & _LISTS:
            return value.tolist()
        return value.item() if value.numel() == 1 else value

    def _learn(self, place: int | str, value: Any) -> None:
        for kind in set(map(type, value)) if type(value) in _SEQUENCES else {type(value)}:
            converts = issubclass(kind, Tensor | np.generic) and self._takes_numbers(place)
            may_be_alone = self.name in _ARITHMETIC and not place and not issubclass(kind, Tensor)
            hides = issubclass(kind, _SEQUENCES) and kind is not Size
            if not (converts or may_be_alone or hides or overrides(kind)):
                self.ordinary[place].add(kind)

    def _follow(self, out: Any, args: list[Any], kwargs: Keywords) -> None:
        """A factory makes its result as `out` is, and a sum adds up in its type."""
        is_factory = self.has_kwargs and not any(isinstance(x, Tensor) for x in args)
        if isinstance(out, Tensor):
            for name in "dtype", "device":
                if kwargs.get(name) is None and (is_factory or name in self.options):
                    kwargs[name] = getattr(out, name)


def _as_tensor(number: Any) -> Tensor:
    # The ops import this module.
    from gradloom.tensor.ops.exchange import tensor

    return tensor(number)


def _stored(op: str, result: Any, out: Any) -> Any:
    """`result`, written to `out`, which is resized if it has to be."""
    values, targets = list(leaves(result)), list(leaves(out))
    if len(values) != len(targets) or not all(isinstance(x, Tensor) for x in values + targets):
        raise TypeError(f"{op}: expected {len(values)} tensor(s) as out, got {kind_of(out)}")
    if mode.grad_enabled and any(x.requires_grad for x in values + targets):
        raise RuntimeError(
            f"{op}: functions with out= do not support automatic differentiation, "
            "but an argument requires grad"
        )
    for value, target in zip(values, targets):
        if not can_cast(value.dtype, target.dtype):
            raise DTypeError(f"{op}: a result of {value.dtype} cannot be stored in {target.dtype}")
        if value.device is not target.device:
            raise RuntimeError(f"{op}: expected out on {value.device}, got {target.device}")
    for value, target in zip(values, targets):
        if target.shape != value.shape and target.numel():
            shapes = f"{list(target.shape)} to {list(value.shape)}"
            warnings.warn(f"{op}: out has elements, and was resized from {shapes}", stacklevel=5)
        # The result may be a view of the target.
        value = value.detach().clone()
        target.resize_(value.shape).copy_(value)
    if isinstance(result, Tensor):
        return targets[0]
    return result._make(targets) if hasattr(result, "_make") else tuple(targets)

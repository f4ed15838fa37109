"""MATLAB's calling conventions: name-value options in any letter case, and `nargout`."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from math import nan, prod
from typing import Any

import numpy as np

from gradloom.tensor.compile.varying import fixed


def nearest(word: str, known: Collection[str]) -> str:
    """The end of an error message: the likeliest of the `known` names, or else all of them."""
    lowered = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower()[:100], lowered, n=1, cutoff=0.5):
        return f"did you mean {lowered[close[0]]!r}?"
    return f"expected one of {', '.join(known)}" if known else "it takes none"


def parse(
    op: str, pairs: Sequence[Any], keywords: Mapping[str, Any], /, **defaults: Any
) -> dict[str, Any]:
    """`defaults`, overridden by the name-value `pairs` and then the `keywords` of a call."""
    if not pairs and not keywords:
        return defaults
    for name in pairs[::2]:
        if not isinstance(name, str):
            raise TypeError(f"{op}: expected the name of an option, got {type(name).__name__}")
    if len(pairs) % 2:
        raise TypeError(f"{op}: expected name-value pairs, got no value for {pairs[-1]!r}")
    names = {name.lower(): name for name in defaults}
    for name, value in (*zip(pairs[::2], pairs[1::2]), *keywords.items()):
        if name.lower() not in names:
            raise TypeError(f"{op}: unknown option {name!r}; {nearest(name, defaults)}")
        defaults[names[name.lower()]] = value
    return defaults


def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The positional arguments, and the name-value pairs, which start at the first string."""
    first = next((n for n, each in enumerate(arguments) if isinstance(each, str)), len(arguments))
    return arguments[:first], arguments[first:]


def choice(op: str, name: str, value: Any, allowed: Collection[str]) -> str:
    """The one of `allowed` that `value` spells, in any letter case."""
    for each in allowed:
        if isinstance(value, str) and value.lower() == each.lower():
            return each
    raise ValueError(
        f"{op}: expected {name} to be one of {', '.join(map(repr, allowed))}, got {value!r}"
    )


def flag(op: str, name: str, value: Any) -> bool:
    """A logical option, which MATLAB also writes as 0 or 1."""
    if _number(value) not in (0, 1):
        raise ValueError(f"{op}: expected {name} to be true or false, got {value!r}")
    return _number(value) == 1


def _number(value: Any) -> float:
    """A real number or an array of one, and NaN for anything else."""
    if type(value) is float:
        return value
    if isinstance(value := fixed(value), list | tuple) and len(value) == 1:
        (value,) = value
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, str) or prod(getattr(value, "shape", ())) != 1:
        return nan
    try:
        return float(value)
    except (TypeError, OverflowError):
        return nan


def whole(op: str, name: str, value: Any, least: int = 1) -> int:
    """`value` as an integer of at least `least`. MATLAB's integers are doubles, so 3.0 is one."""
    number = value if type(value) is int else _number(value)
    if not number >= least or number % 1 != 0:
        kind = "a positive whole number" if least == 1 else f"a whole number of at least {least}"
        raise ValueError(f"{op}: expected {name} to be {kind}, got {value!r}")
    return int(number)


def bounded(op: str, name: str, value: Any, interval: str) -> float:
    """`value` as a number inside an `interval` such as "[0, 1)" or "(0, inf)"."""
    low, high = map(float, interval[1:-1].split(","))
    number = _number(value)
    if not (
        low < number < high
        or (number, interval[0]) == (low, "[")
        or (number, interval[-1]) == (high, "]")
    ):
        kind = "a positive number" if interval == "(0, inf)" else f"a number in {interval}"
        raise ValueError(f"{op}: expected {name} to be {kind}, got {value!r}")
    return number


def is_empty(value: Any) -> bool:
    """Whether `value` stands for MATLAB's `[]`."""
    if isinstance(value, list | tuple):
        return not value
    return value is None or 0 in getattr(value, "shape", ())


def output_count(op: str, nargout: Any, most: int) -> int:
    """A checked `nargout`."""
    count = whole(op, "nargout", nargout, least=0)
    if count > most:
        raise ValueError(f"{op}: expected nargout of at most {most}, got {count}")
    return count


def outputs(op: str, results: Sequence[Any], nargout: Any = 1) -> Any:
    """The first `nargout` of the `results`: None, the result itself, or a tuple."""
    count = output_count(op, nargout, len(results))
    return None if count == 0 else results[0] if count == 1 else tuple(results[:count])

"""Options as a table of defaults and checks. A check takes `(op, name, value)` and returns it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import inf
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradloom.graph.extras import require
from gradloom.matlab import options
from gradloom.matlab.array import Array, host

Check = Callable[[str, str, Any], Any]
OptionSpecs = dict[str, tuple[Any, Check]]


def pandas() -> Any:
    return require("pandas", "matlab")


def settings(
    op: str, pairs: Sequence[Any], keywords: Mapping[str, Any], /, **table: tuple[Any, Check]
) -> Any:
    """The options of a call as attributes. Those that were given have passed their checks."""
    given = options.parse(op, pairs, keywords, **dict.fromkeys(table, ...))
    return SimpleNamespace(
        **{
            name: default if given[name] is ... else check(op, name, given[name])
            for name, (default, check) in table.items()
        }
    )


def unchecked(op: str, name: str, value: Any) -> Any:
    return value


def choice(*allowed: str) -> Check:
    return lambda op, name, value: options.choice(op, name, value, allowed)


def either(words: Sequence[str], check: Check) -> Check:
    """Text is one of `words`, and anything else passes `check`."""
    return lambda op, name, x: (choice(*words) if isinstance(x, str) else check)(op, name, x)


def optional(check: Check) -> Check:
    return lambda op, name, value: None if options.is_empty(value) else check(op, name, value)


def number(interval: str = "(-inf, inf)") -> Check:
    return lambda op, name, value: options.bounded(op, name, value, interval)


positive, not_negative, fraction = map(number, ("(0, inf)", "[0, inf)", "[0, 1)"))


def whole_or_inf(op: str, name: str, value: Any) -> float:
    return inf if isinstance(value, float) and value == inf else options.whole(op, name, value)


def sizes(*counts: int, least: int = 1) -> Check:
    """Whole numbers, as many as one of `counts`. One number stands for all of the first count."""

    def check(op: str, name: str, value: Any) -> tuple[int, ...]:
        found = tuple(options.whole(op, name, x, least) for x in np.ravel(value).tolist())
        if len(found) not in (1, *counts):
            expected = " or ".join(map(str, dict.fromkeys((1, *counts))))
            raise ValueError(f"{op}: expected {name} to have {expected} elements, got {value!r}")
        return found * counts[0] if len(found) == 1 else found

    return check


def text(op: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{op}: expected {name} to be text, got {type(value).__name__}")
    return value


def listed(value: Any) -> list[Any]:
    """A list as it is, and anything else as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def names(op: str, name: str, value: Any) -> tuple[str, ...]:
    return tuple(text(op, name, each) for each in listed(value))


def function(op: str, name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{op}: expected {name} to be a function, got {type(value).__name__}")
    return value


def numeric(op: str, name: str, value: Any) -> Any:
    """An array of the layer's own. A flat list or 1-D array is a column."""
    if isinstance(value, Array):
        return value.copy()
    if (array := np.array(host(value))).dtype.kind not in "biuf":
        raise TypeError(f"{op}: expected {name} to be numeric, got {type(value).__name__}")
    return array.reshape(-1, 1) if array.ndim < 2 else array

"""`dlupdate`: a function of each leaf of some trees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.matlab.array import Array, describe
from gradloom.matlab.matching import Matched
from gradloom.matlab.options import outputs
from gradloom.matlab.trees import is_series
from gradloom.tensor.compile.varying import PLAIN


def dlupdate(fun: Callable[..., Any], *trees: Any, nargout: int | None = None) -> Any:
    """`fun` of each leaf of a network, table, struct or cell, and of the same leaf of the others.

    If `fun` returns a tuple, the result is a tuple of trees, of which only the first is a network.
    """
    op = "dlupdate"
    if not callable(fun):
        raise TypeError(f"{op}: expected a function, got {describe(fun)}")
    if not trees:
        raise TypeError(f"{op}: expected a network, table, struct, cell or array, got none")
    matched = Matched(op, trees, ["parameters", *(f"A{n}" for n in range(1, len(trees)))])
    results: list[tuple[Any, ...]] = []
    for values, path, _ in matched.leaves:
        for value in values:
            if not (isinstance(value, (Array, *PLAIN, complex)) or is_series(value)):
                raise TypeError(
                    f"{op}: expected an array, a number or a container at parameters{path}, "
                    f"got {describe(value)}"
                )
        try:
            # Copies, so that `p -= g` in the function changes no argument.
            result = fun(*(x.copy() if hasattr(x, "copy") else x for x in values))
        except Exception as error:
            raise RuntimeError(f"{op}: the function failed at parameters{path}: {error}") from error
        results.append(result if isinstance(result, tuple) else (result,))
        if result is None or len(results[-1]) != len(results[0]):
            raise ValueError(
                f"{op}: expected the function to return {len(results[0])} outputs, "
                f"got {0 if result is None else len(results[-1])} at parameters{path}"
            )
    columns = list(zip(*results)) if results else [()] * (nargout or 1)
    built = [matched.rebuilt(each, None if n else 0) for n, each in enumerate(columns)]
    return outputs(op, built, len(built) if nargout is None else nargout)

"""Formulas: what an elementwise op computes for one element."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

from gradloom.graph.dtypes import DType
from gradloom.graph.locks import fork_safe_lock
from gradloom.graph.scalar import Scalar


class Expr(Scalar):
    """A node of a formula. Equal formulas are the same object."""

    __slots__ = ("__weakref__", "args", "attribute", "op")
    op: str
    args: tuple[Expr, ...]
    attribute: Any

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), attribute: Any = None) -> Expr:
        # By repr, because 0, 0.0 and -0.0 are equal and NaN is not.
        key = (op, *map(id, args), repr(attribute))
        if (expr := _interned.get(key)) is None:
            expr = super().__new__(cls)
            expr.op, expr.args, expr.attribute = op, args, attribute
            with _interning:
                expr = _interned.setdefault(key, expr)
        return expr

    def apply(self, op: str, args: tuple[Any, ...], attribute: Any) -> Expr:
        if op == "cast" and self.op == "cast" and self.attribute is attribute:
            return self
        return Expr(op, tuple(map(as_expr, args)), attribute)


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = fork_safe_lock()

# In a fused store, the value that the kernel itself computed.
RESULT = Expr("result")


@cache
def argument(index: int) -> Expr:
    return Expr("argument", (), index)


def literal(value: float, dtype: DType | None = None) -> Expr:
    return Expr("literal", (), (value, dtype))


def as_expr(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else literal(value)


def same(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """`a == b`, where they may hold formulas. `==` of two that differ is a formula, not a bool."""
    try:
        return a == b
    except TypeError:
        return False


@lru_cache(maxsize=4096)
def walk(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Every node under `roots`, once, operands first."""
    done: dict[Expr, None] = {}
    stack = list(reversed(roots))
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return tuple(done)


def transform(roots: Iterable[Expr], visit: Callable[[Expr, list[Any]], Any]) -> tuple[Any, ...]:
    """Fold formulas bottom-up: `visit` gets a node and what it returned for the node's operands."""
    roots = tuple(roots)
    results: dict[Expr, Any] = {}
    for expr in walk(roots):
        results[expr] = visit(expr, [results[arg] for arg in expr.args])
    return tuple(results[root] for root in roots)


def substitute(roots: Iterable[Expr], replacements: dict[Expr, Expr]) -> tuple[Expr, ...]:
    return _substituted(tuple(roots), tuple(replacements), tuple(replacements.values()))


@lru_cache(maxsize=4096)
def _substituted(
    roots: tuple[Expr, ...], old: tuple[Expr, ...], new: tuple[Expr, ...]
) -> tuple[Expr, ...]:
    replacements = dict(zip(old, new))

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr in replacements:
            return replacements[expr]
        return args[0].apply(expr.op, tuple(args), expr.attribute) if args else expr

    return transform(roots, visit)


def arguments_used(roots: Iterable[Expr]) -> list[int]:
    """The indices of the arguments that the formulas read, in order of first use."""
    return list(_arguments_used(tuple(roots)))


@lru_cache(maxsize=4096)
def _arguments_used(roots: tuple[Expr, ...]) -> tuple[int, ...]:
    return tuple(expr.attribute for expr in walk(roots) if expr.op == "argument")


_COSTS = {
    **dict.fromkeys(("argument", "literal", "result", "cast", "bitcast"), 0),
    **dict.fromkeys(("div", "sqrt", "mulhi"), 6),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"), 24),
    **dict.fromkeys(("sin", "cos", "atan2", "pow", "quot", "rem", "udiv", "urem"), 80),
}


@lru_cache(maxsize=4096)
def cost(roots: tuple[Expr, ...]) -> int:
    """Roughly how many vector instructions the formulas take."""
    return sum(_COSTS.get(expr.op, 1) for expr in walk(roots))

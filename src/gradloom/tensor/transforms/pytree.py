"""Nested tuples, lists and dicts, as the transforms take and return them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from gradloom.tensor.core import Tensor

_CONTAINERS = (tuple, list, dict)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _CONTAINERS):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [leaf for child in children for leaf in leaves(child)]


def tensor_leaves(op: str, role: str, tree: Any) -> list[Tensor]:
    for leaf in (found := leaves(tree)):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{op}: expected only tensors in {role}, got {type(leaf).__name__}")
    return found


def rebuilt(tree: Any, values: Iterable[Any]) -> Any:
    """`tree` with the next of `values` for each of its leaves."""
    values = iter(values)
    if not isinstance(tree, _CONTAINERS):
        return next(values)
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, child in tree.items():
            twin[key] = rebuilt(child, values)
        return twin
    return getattr(tree, "_make", type(tree))([rebuilt(child, values) for child in tree])


def matched(op: str, role: str, prefix: Any, tree: Any, spreads: bool = False) -> list[Any]:
    """The entry of `prefix` for each leaf of `tree`. If it `spreads`, one may serve a branch."""
    if not isinstance(prefix, _CONTAINERS) and (spreads or not isinstance(tree, _CONTAINERS)):
        return [prefix] * len(leaves(tree))
    if _outline(prefix) != _outline(tree):
        raise ValueError(f"{op}: expected {_outline(tree)} in {role}, got {_outline(prefix)}")
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return [each for key in keys for each in matched(op, role, prefix[key], tree[key], spreads)]


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {', '.join(sorted(map(repr, tree))) or 'nothing'}"
    return f"a sequence of {len(tree)}" if isinstance(tree, _CONTAINERS) else "a single value"

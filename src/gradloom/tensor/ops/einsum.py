"""Einstein summation, as a chain of batched matrix products."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, combinations
from math import prod
from typing import Any, NamedTuple

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, kind_of, require_tensor
from gradloom.tensor.ops.matmul import autocast, check_factors, product
from gradloom.tensor.ops.rearranging import diagonal

__all__ = ["einsum"]

# A letter, or a negative number for a dimension under the ellipsis, counted from the right.
Label = str | int

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def summed(self, kept: Collection[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = self.tensor.sum(axes, dtype=self.tensor.dtype) if axes else self.tensor
        return _Term(tensor, [label for label in self.labels if label in kept])

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """With one axis for each group of labels. Those that it lacks count as size 1."""
        sizes = dict(zip(self.labels, self.tensor.shape))
        order = [self.labels.index(label) for label in chain(*groups) if label in sizes]
        shape = [prod(sizes.get(label, 1) for label in group) for group in groups]
        return self.tensor.permute(order).reshape(shape)


def _labels(subscripts: str, hidden: int) -> list[Label]:
    if (found := _SUBSCRIPTS.fullmatch(subscripts)) is None:
        raise ValueError(f"einsum: expected letters and at most one '...', got {subscripts!r}")
    return [*found[1], *range(-hidden if found[2] else 0, 0), *found[3]]


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[Label]]:
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(parts := left.split(",")) != len(operands):
        raise ValueError(f"einsum: {equation!r} names {len(parts)} operands, got {len(operands)}")
    terms = []
    for part, operand in zip(parts, operands):
        labels = _labels(part, operand.ndim - len(part.replace("...", "")))
        if len(labels) != operand.ndim:
            raise ShapeError(f"einsum: {part!r} does not suit a shape of {list(operand.shape)}")
        terms.append(_Term(operand, labels))
    counts = Counter(label for term in terms for label in term.labels)
    once = sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str))
    hidden = sum(isinstance(label, int) for label in counts)
    result = _labels(right if arrow else "..." + "".join(once), hidden)
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ValueError(f"einsum: expected distinct result labels from the inputs, got {right!r}")
    return terms, result


def _simplified(term: _Term, sizes: dict[Label, int]) -> _Term:
    """Without repeated labels, and without the axes that broadcast."""
    tensor, labels = term
    for label in dict.fromkeys(labels):
        while len(axes := [axis for axis, each in enumerate(labels) if each == label]) > 1:
            if tensor.shape[axes[0]] != tensor.shape[axes[1]]:
                raise ShapeError(
                    f"einsum: expected one size for {label!r} in {list(term.tensor.shape)}"
                )
            tensor = diagonal(tensor, 0, *axes[:2])
            labels = [each for axis, each in enumerate(labels) if axis not in axes[:2]] + [label]
    full = [label for label, size in zip(labels, tensor.shape) if size == sizes[label]]
    return _Term(tensor.view([sizes[label] for label in full]), full)


def _contracted(a: _Term, b: _Term, kept: set[Label], sizes: dict[Label, int]) -> _Term:
    a, b = a.summed(kept.union(b.labels)), b.summed(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not depth:
        each_alone = [[label] for label in labels]
        return _Term(a.arranged(*each_alone) * b.arranged(*each_alone), labels)
    # The product takes any strides, so batch axes stay apart and need no copy.
    leading = [[label] for label in batch]
    left, right = autocast(a.arranged(*leading, rows, depth), b.arranged(*leading, depth, columns))
    check_factors("einsum", left, right, -2)
    return _Term(product("einsum", left, right).view([sizes[label] for label in labels]), labels)


def _from_sublists(given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The equation and the operands of `a, [0, 1], b, [1, 2], [0, 2]`."""

    def spelled(sublist: Any) -> str:
        if not isinstance(sublist, list | tuple):
            raise TypeError(
                f"einsum: expected an equation or lists of labels, got {kind_of(sublist)}"
            )
        if any(label is not ... and not 0 <= label < len(_LETTERS) for label in sublist):
            raise ValueError(f"einsum: expected labels in [0, {len(_LETTERS) - 1}], got {sublist}")
        return "".join("..." if label is ... else _LETTERS[label] for label in sublist)

    result = f"->{spelled(given[-1])}" if len(given) % 2 else ""
    return ",".join(map(spelled, given[1::2])) + result, given[:-1:2]


def einsum(equation: Any, *operands: Any) -> Tensor:
    """Multiply the operands, and sum over the labels that the result lacks: `"bij,bjk->bik"`.

    A label repeated in one operand takes its diagonal, and `...` stands for broadcast dimensions.
    Of three or more operands, the pair with the smallest result is contracted first.
    The labels may also be lists of numbers: `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
    """
    if not isinstance(equation, str):
        equation, operands = _from_sublists((equation, *operands))
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    require_tensor("einsum", *operands)
    terms, result = _parsed(equation, operands)
    sizes: dict[Label, int] = {}
    for label, size in chain(*(zip(term.labels, term.tensor.shape) for term in terms)):
        if size != 1 and sizes.get(label, 1) not in (1, size):
            raise ShapeError(
                f"einsum: expected sizes that broadcast for "
                f"{label if isinstance(label, str) else '...'!r}, got {sizes[label]} and {size}"
            )
        sizes[label] = sizes.get(label, 1) if size == 1 else size
    terms = [_simplified(term, sizes) for term in terms]

    def still_needed(pair: tuple[int, ...]) -> set[Label]:
        later = (term.labels for n, term in enumerate(terms) if n not in pair)
        return set(chain(result, *later)) & set(chain(*(terms[n].labels for n in pair)))

    while len(terms) > 1:
        pairs = combinations(range(len(terms)), 2)
        first, second = min(
            pairs, key=lambda pair: prod(map(sizes.__getitem__, still_needed(pair)))
        )
        kept = still_needed((first, second))
        terms[first] = _contracted(terms[first], terms.pop(second), kept, sizes)
    return terms[0].summed(result).arranged(*([label] for label in result))

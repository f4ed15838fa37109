"""Linear maps that act on each spatial axis in turn, behind interpolation and adaptive pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradloom.graph.dtypes import DType, int32
from gradloom.kernels.resample import lower_resample
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import from_host, launch

__all__: list[str] = []


@dataclass(frozen=True, eq=False)
class Table:
    """Result `i` is the sum over `t` of `weights[t, i]` times element `sources[t, i]` of `size`."""

    sources: np.ndarray
    weights: np.ndarray
    size: int

    @property
    def growth(self) -> float:
        return self.sources.shape[1] / self.size

    @cached_property
    def transposed(self) -> Table:
        taps, results = np.nonzero(self.weights)
        order = np.argsort(self.sources[taps, results], kind="stable")
        taps, results = taps[order], results[order]
        elements = self.sources[taps, results]
        turns = np.arange(len(elements)) - np.searchsorted(elements, elements)
        shape = turns.max() + 1, self.size
        sources, weights = np.zeros(shape, int), np.zeros(shape)
        sources[turns, elements], weights[turns, elements] = results, self.weights[taps, results]
        return Table(sources, weights, self.sources.shape[1])


def resample(label: str, x: Tensor, tables: Sequence[Table | None]) -> Tensor:
    """Apply a table to each trailing axis of a floating `x`. None leaves an axis as it is."""
    steps = [(axis, table) for axis, table in enumerate(tables, x.ndim - len(tables)) if table]
    if not steps:
        return x.clone()
    # The last axis takes a gather, so its turn is when the tensor is smallest.
    steps.sort(key=lambda step: (step[1].growth > 1, step[0] * (-1 if step[1].growth > 1 else 1)))
    dtype = x.dtype
    for step in steps:
        x = _along(label, x, *step, dtype if step is steps[-1] else dtype.compute)
    return x


def _along(label: str, x: Tensor, axis: int, table: Table, dtype: DType) -> Tensor:
    shape, compute, given = x._spec.shape, dtype.compute, x.dtype
    sources = from_host(table.sources.astype(np.int32), int32, x.device)
    weights = from_host(table.weights.astype(compute.numpy), compute, x.device)
    spec = x._spec.like((*shape[:axis], table.sources.shape[1], *shape[axis + 1 :]), dtype)
    (out,) = launch(label, lower_resample, (axis,), (x, sources, weights), (spec,))
    name = label if label.endswith("backward") else f"{label}_backward"
    return record(
        label, out, [x], lambda grad, needs: [_along(name, grad, axis, table.transposed, given)]
    )

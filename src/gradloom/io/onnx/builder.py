"""An ONNX graph under construction, whose values know their type and their varying shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from gradloom.graph.dtypes import DType, bool_, int64
from gradloom.io.onnx.errors import Unfaithful
from gradloom.io.onnx.sizes import Formula, Size, Sizes, VaryingSize, formula_for

TO_THE_END = 2**63 - 1
_PREDICATES = {"Equal", "Greater", "Less", "LessOrEqual", "IsNaN"}


@dataclass(eq=False)
class OnnxValue:
    """The result of the ONNX operator `op`, or an "input", a "constant" or a node's "result"."""

    op: str
    dtype: DType
    shape: Sizes
    inputs: tuple[Any, ...] = field(default=(), repr=False)
    attributes: dict[str, Any] = field(default_factory=dict)
    # The name of an input or a weight; otherwise that of the op that it is a part of.
    name: str = ""
    array: Any = None


def broadcast(shapes: Iterable[Sizes]) -> Sizes:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


class OnnxBuilder:
    """Makes each value once. What no output needs is left out of the file."""

    def __init__(self) -> None:
        self.values: dict[Any, OnnxValue] = {}
        self.label = ""
        # The sizes that the graph can compute so far, as scalars.
        self.sizes: dict[VaryingSize, OnnxValue] = {}

    def _add(self, key: Any, value: OnnxValue) -> OnnxValue:
        return self.values.setdefault(key, value)

    def input(self, name: str, dtype: DType, shape: Sizes) -> OnnxValue:
        return self.measured(self._add(name, OnnxValue("input", dtype, shape, name=name)))

    def constant(self, data: Any, dtype: DType, name: str = "") -> OnnxValue:
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(dtype.numpy, copy=False)
        key = dtype, array.shape, name or array.tobytes()
        return self._add(key, OnnxValue("constant", dtype, array.shape, name=name, array=array))

    def __call__(
        self, op: str, *inputs: Any, dtype: Any = None, shape: Any = None, **attributes: Any
    ) -> OnnxValue:
        """Apply an operator, which is elementwise unless it is given a `shape`.

        A list among the `inputs` is a vector of sizes. A number takes the last value's type.
        """
        like = [x for x in inputs if isinstance(x, OnnxValue)][-1 if op == "Where" else 0].dtype

        def operand(x: Any) -> OnnxValue | None:
            if isinstance(x, list):
                return self.vector(x)
            return x if x is None or isinstance(x, OnnxValue) else self.constant(x, like)

        operands = tuple(map(operand, inputs))
        dtype = dtype or (bool_ if op in _PREDICATES else like)
        shape = broadcast(x.shape for x in operands if x) if shape is None else tuple(shape)
        value = OnnxValue(op, dtype, shape, operands, attributes, self.label)
        return self._add((op, operands, repr(attributes)), value)

    def result(self, node: OnnxValue, index: int, dtype: DType, shape: Sizes) -> OnnxValue:
        """A result of `node` other than its first."""
        return self("result", node, dtype=dtype, shape=shape, index=index)

    def measured(self, x: OnnxValue) -> OnnxValue:
        """`x`, whose extents later sizes may now be computed from."""
        for axis, size in enumerate(x.shape):
            if isinstance(size, VaryingSize) and size not in self.sizes:
                extents = self("Shape", x, dtype=int64, shape=[len(x.shape)])
                self.sizes[size] = self.take(extents, self.constant(axis, int64), 0)
        return x

    def size(self, size: Size) -> OnnxValue:
        if isinstance(size, int):
            return self.constant(size, int64)
        if size not in self.sizes:
            if (formula := formula_for(size, self.sizes)) is None:
                raise Unfaithful(f"a size in {self.label} follows no simple rule")
            self.sizes[size] = self._computed(formula)
        return self.sizes[size]

    def _computed(self, formula: Formula) -> OnnxValue:
        if isinstance(formula, tuple):
            return self(formula[0], *map(self._computed, formula[1:]))
        return self.size(formula)

    def vector(self, sizes: Sequence[Size]) -> OnnxValue:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, int64)
        return self.concat([self.reshape(self.size(size), [1]) for size in sizes], 0)

    def count(self, size: Size, axes_after: int = 0) -> OnnxValue:
        """0, 1 ... `size - 1`."""
        numbers = self("Range", 0, self.size(size), 1, shape=[size])
        return self.reshape(numbers, [size, *[1] * axes_after])

    def cast(self, x: OnnxValue, dtype: DType) -> OnnxValue:
        if x.dtype is dtype:
            return x
        if x.op == "constant" and not x.name:
            return self.constant(x.array, dtype)
        return self("Cast", x, dtype=dtype, to=dtype)

    def reshape(self, x: OnnxValue, shape: Sequence[Size]) -> OnnxValue:
        if x.shape == (shape := tuple(shape)):
            return x
        if x.op == "Reshape":
            return self.reshape(x.inputs[0], shape)
        if x.op == "constant":
            return self.constant(x.array.reshape(shape), x.dtype, x.name)
        return self("Reshape", x, list(shape), shape=shape, allowzero=1)

    def transpose(self, x: OnnxValue, order: Sequence[int]) -> OnnxValue:
        shape = [x.shape[axis] for axis in order]
        if (moved := [axis for axis in order if x.shape[axis] != 1]) == sorted(moved):
            return self.reshape(x, shape)
        if x.op == "Transpose":
            return self.transpose(x.inputs[0], [x.attributes["perm"][axis] for axis in order])
        return self("Transpose", x, shape=shape, perm=list(order))

    def expand(self, x: OnnxValue, shape: Sequence[Size]) -> OnnxValue:
        if (1,) * (len(shape) - len(x.shape)) + x.shape == tuple(shape):
            return self.reshape(x, shape)
        return self("Expand", x, list(shape), shape=shape)

    def zeros(self, dtype: DType, shape: Sequence[Size]) -> OnnxValue:
        return self.expand(self.constant(0, dtype), shape)

    def narrow(self, x: OnnxValue, axis: int, start: Size, length: Size) -> OnnxValue:
        if length == x.shape[axis]:
            return x
        stop = TO_THE_END if start + length == x.shape[axis] else start + length
        shape = *x.shape[:axis], length, *x.shape[axis + 1 :]
        return self("Slice", x, [start], [stop], [axis], shape=shape)

    def take(self, x: OnnxValue, ids: OnnxValue, axis: int) -> OnnxValue:
        shape = *x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]
        return self("Gather", x, ids, shape=shape, axis=axis)

    def concat(self, parts: Sequence[OnnxValue], axis: int) -> OnnxValue:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self("Concat", *parts, shape=shape, axis=axis)

    def reduce(self, kind: str, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        """The reduced axes stay, with one element."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self(f"Reduce{kind}", x, list(axes), shape=shape) if axes else x

    def where(self, condition: OnnxValue, yes: Any, no: Any) -> OnnxValue:
        if getattr(yes, "dtype", None) is bool_:
            # Runtimes have no Where for booleans.
            return self("Or", self("And", condition, yes), self("And", self("Not", condition), no))
        return self("Where", condition, yes, no)

    def output(self, name: str, x: OnnxValue) -> OnnxValue:
        return self._add(name, replace(self("Identity", x), name=name))

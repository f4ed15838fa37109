"""Operands: tensors as kernels are launched on them, with elementwise work fused in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from gradloom.graph.dtypes import DType
from gradloom.graph.expr import RESULT, Expr, argument, arguments_used, cost, substitute
from gradloom.graph.nodes import Buffer, Ref
from gradloom.graph.spec import Runs, Shape, coalesce, memory_order, regroup

Axes = tuple[Runs, ...]
_LOAD = (argument(0),)


class Leaf(NamedTuple):
    """Where each element of an operand's shape lies in one buffer."""

    buffer: Buffer
    offset: int
    axes: Axes

    @staticmethod
    def of(ref: Ref) -> Leaf:
        return Leaf(ref.buffer, ref.offset, axes_of(ref.spec.shape, ref.spec.strides))

    @property
    def strides(self) -> Shape:
        """The stride of each axis' innermost run; 0 for an axis of one element."""
        return geometry(self.axes).strides

    @property
    def footprint(self) -> int:
        """How many distinct elements it reaches."""
        return geometry(self.axes).footprint

    @property
    def reach(self) -> tuple[int, int]:
        """From `offset`, its lowest element and the one past its highest."""
        return geometry(self.axes).reach

    @property
    def is_scalar(self) -> bool:
        """Whether it is one element, which a kernel loads once, ahead of its loops."""
        return geometry(self.axes).footprint == 1


@lru_cache(maxsize=1024)
def axes_of(shape: Shape, strides: Shape) -> Axes:
    return tuple([((1, 1),) if run[0] == 1 else (run,) for run in zip(shape, strides)])


class Geometry(NamedTuple):
    """What follows from a leaf's axes. Many leaves have the same, so it is worked out once."""

    strides: Shape
    footprint: int
    reach: tuple[int, int]
    # A kernel is specialised on whether each run's stride is 0, 1 or, here 2, anything else.
    stride_classes: tuple[Shape, ...]
    # What that leaves to be passed at launch: the sizes of inner runs, and the other strides.
    arguments: Shape


@lru_cache(maxsize=4096)
def geometry(axes: Axes) -> Geometry:
    footprint, low, high = 1, 0, 1
    strides, classes, arguments = [], [], []
    for runs in axes:
        kinds: Shape = ()
        for size, stride in runs:
            if kinds:
                arguments.append(size)
            if stride:
                footprint *= size
                end = (size - 1) * stride if size else 0
                low, high = (low, high + end) if end > 0 else (low + end, high)
            if stride in (0, 1):
                kinds += (stride,)
            else:
                kinds += (2,)
                arguments.append(stride)
        classes.append(kinds)
        strides.append(stride if size > 1 else 0)
    return Geometry(tuple(strides), footprint, (low, high), tuple(classes), tuple(arguments))


@dataclass(eq=False, slots=True)
class Operand:
    """A source, whose load is `formulas[0]`, or a sink, which stores each formula in its target.

    Argument `i` of a formula is the element of `leaves[i]`. In a sink, `RESULT` is what the kernel
    stores. A *plain* operand has nothing fused: it is one leaf that a kernel may load, store, slice
    and take tiles of. An operand is never changed; its methods make new ones.
    """

    shape: Shape
    dtype: DType
    leaves: tuple[Leaf, ...]
    formulas: tuple[Expr, ...]
    targets: tuple[Leaf, ...] = ()
    # Leaves that are neither loaded nor stored, but shape the loops as if they were. They keep the
    # order of a kernel's sums the same when the compiler drops a store that nothing needs.
    ghosts: tuple[Leaf, ...] = ()

    @staticmethod
    def of(shape: Iterable[int], leaf: Leaf) -> Operand:
        """The plain source that is `leaf`."""
        return Operand(tuple(shape), leaf.buffer.dtype, (leaf,), _LOAD)

    @staticmethod
    def source(ref: Ref) -> Operand:
        return Operand(ref.spec.shape, ref.spec.dtype, (Leaf.of(ref),), _LOAD)

    @staticmethod
    def sink(ref: Ref) -> Operand:
        return Operand(ref.spec.shape, ref.spec.dtype, (), (RESULT,), (Leaf.of(ref),))

    @property
    def all_leaves(self) -> tuple[Leaf, ...]:
        return self.targets + self.leaves

    @property
    def layouts(self) -> tuple[Leaf, ...]:
        """The leaves that a lowering must fit its loops to."""
        return self.ghosts + self.targets + self.leaves

    @property
    def is_plain(self) -> bool:
        if len(leaves := self.layouts) != 1 or leaves[0].buffer.dtype is not self.dtype:
            return False
        return self.formulas[0] is (RESULT if self.targets else _LOAD[0])

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        """The strides of the leaf that moves the most memory, which is the one to loop along."""
        strides, most = (0,) * len(self.shape), -1
        for leaf in self.layouts:
            if (own := geometry(leaf.axes)).footprint > most:
                strides, most = own.strides, own.footprint
        return strides

    @property
    def cycles(self) -> int:
        """A rough cost of passing over it once."""
        streams = [leaf for leaf in self.leaves if geometry(leaf.axes).footprint != 1]
        return self.numel * (3 * (len(self.targets) + len(streams)) + cost(self.formulas)) // 16

    def mapped(self, shape: Iterable[int], change: Callable[[Leaf], Leaf]) -> Operand:
        leaves, targets = tuple(map(change, self.leaves)), tuple(map(change, self.targets))
        ghosts = self.ghosts and tuple(map(change, self.ghosts))
        return Operand(tuple(shape), self.dtype, leaves, self.formulas, targets, ghosts)

    def _with_axes(self, shape: Iterable[int], change: Callable[[Axes], Axes]) -> Operand:
        changed: dict[Axes, Axes] = {}

        def moved(leaf: Leaf) -> Leaf:
            buffer, offset, axes = leaf
            if (new := changed.get(axes)) is None:
                new = changed[axes] = change(axes)
            return Leaf(buffer, offset, new)

        return self.mapped(shape, moved)

    def grouped(self, *groups: int | Sequence[int]) -> Operand:
        """Make one axis of each group of axes. This permutes too; an empty group has size 1."""
        lists = [(group,) if isinstance(group, int) else tuple(group) for group in groups]
        if lists == [(axis,) for axis in range(len(self.shape))]:
            return self

        def change(axes: Axes) -> Axes:
            return tuple(
                [
                    axes[group[0]]
                    if len(group) == 1
                    else coalesce([run for a in group for run in axes[a]])
                    for group in lists
                ]
            )

        size = self.shape.__getitem__
        return self._with_axes([prod(map(size, group)) for group in lists], change)

    def rows(self, trailing: int = 1) -> Operand:
        """As a matrix: the last `trailing` axes make a row."""
        cut = len(self.shape) - trailing
        return self.grouped(range(cut), range(cut, len(self.shape)))

    def in_memory_order(self, axes: Sequence[int]) -> list[int]:
        if len(axes) < 2:
            return list(axes)
        strides = self.strides
        return [axes[place] for place in memory_order([strides[axis] for axis in axes])]

    def straight_run(self, axis: int) -> int:
        """The longest stretch of `axis` that has one stride in every leaf."""
        return gcd(self.shape[axis], *[leaf.axes[axis][-1][0] for leaf in self.layouts])

    def split(self, axis: int, *sizes: int) -> Operand:
        """Make several axes of one. A fused operand splits only at a `straight_run`."""

        def change(axes: Axes) -> Axes:
            parts = regroup(axes[axis], sizes)
            assert parts is not None, f"cannot split {axes[axis]} into {sizes}"
            return axes[:axis] + parts + axes[axis + 1 :]

        return self._with_axes(self.shape[:axis] + sizes + self.shape[axis + 1 :], change)

    def repeated(self, axis: int, size: int) -> Operand:
        """With a new, broadcast axis."""
        new = coalesce([(size, 0)])
        shape = *self.shape[:axis], size, *self.shape[axis:]
        return self._with_axes(shape, lambda axes: (*axes[:axis], new, *axes[axis:]))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Operand:
        """A stretch of an axis that has one stride in every leaf."""
        if length == self.shape[axis] and not start:
            return self

        def change(leaf: Leaf) -> Leaf:
            ((_, stride),) = leaf.axes[axis]
            axes = (*leaf.axes[:axis], coalesce([(length, stride * step)]), *leaf.axes[axis + 1 :])
            return Leaf(leaf.buffer, leaf.offset + start * stride, axes)

        return self.mapped((*self.shape[:axis], length, *self.shape[axis + 1 :]), change)

    def select(self, axis: int, index: int) -> Operand:
        others = (other for other in range(len(self.shape)) if other != axis)
        return self.narrow(axis, index, 1).grouped(*others)

    def as_source(self) -> Operand:
        """A plain operand, to be read."""
        assert self.is_plain
        return Operand(self.shape, self.dtype, self.all_leaves, _LOAD)

    def as_sink(self) -> Operand:
        assert self.is_plain
        return Operand(self.shape, self.dtype, (), (RESULT,), self.all_leaves)

    def computing(self, formulas: tuple[Expr, ...], leaves: Iterable[Leaf]) -> Operand:
        """This operand with other formulas, over `leaves`."""
        return Operand(self.shape, self.dtype, tuple(leaves), formulas, self.targets, self.ghosts)

    def storing(self, formula: Callable[..., Expr], *sources: Operand) -> Operand:
        """This sink, given `formula(result, *sources)` in place of the result."""
        sink = self if self.targets else self.as_sink()
        leaves = list(sink.leaves)
        result = formula(RESULT, *(source.loaded_into(leaves) for source in sources))
        return sink.computing(substitute(sink.formulas, {RESULT: result}), leaves)

    def loaded_into(self, leaves: list[Leaf]) -> Expr:
        """This source's formula over `leaves`, which gains the leaves it lacks."""
        source = self.as_source() if self.targets else self
        return rebased(source.formulas, source.leaves, leaves)[0]

    def pruned(self) -> Operand:
        """Without unused or repeated leaves, and the rest in an order that the formulas fix."""
        leaves: list[Leaf] = []
        return self.computing(rebased(self.formulas, self.leaves, leaves), leaves)


def combined(formula: Callable[..., Expr], dtype: DType, *sources: Operand) -> Operand:
    """The source that loads `formula` of same-shaped `sources`."""
    leaves: list[Leaf] = []
    value = formula(*(source.loaded_into(leaves) for source in sources))
    return Operand(sources[0].shape, dtype, tuple(leaves), (value,))


def rebased(formulas: tuple[Expr, ...], old: Sequence[Leaf], new: list[Leaf]) -> tuple[Expr, ...]:
    """`formulas` over the leaves `old`, renumbered over `new`, which grows as needed."""
    renumbered = {}
    for index in arguments_used(formulas):
        if (leaf := old[index]) not in new:
            new.append(leaf)
        if (place := new.index(leaf)) != index:
            renumbered[argument(index)] = argument(place)
    return substitute(formulas, renumbered) if renumbered else formulas

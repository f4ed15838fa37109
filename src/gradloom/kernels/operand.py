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


class StridedView(NamedTuple):
    """Where each element of an operand's shape lies in one buffer."""

    buffer: Buffer
    offset: int
    axes: Axes

    @staticmethod
    def of(ref: Ref) -> StridedView:
        return StridedView(ref.buffer, ref.offset, axes_of(ref.spec.shape, ref.spec.strides))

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


class ViewGeometry(NamedTuple):
    """What follows from a view's axes. Many views have the same, so it is worked out once."""

    strides: Shape
    footprint: int
    reach: tuple[int, int]
    # A kernel is specialised on whether each run's stride is -1, 0, 1 or, here 2, anything else.
    stride_classes: tuple[Shape, ...]
    # What that leaves to be passed at launch: the sizes of inner runs, and the other strides.
    arguments: Shape


@lru_cache(maxsize=4096)
def geometry(axes: Axes) -> ViewGeometry:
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
            if stride in (-1, 0, 1):
                kinds += (stride,)
            else:
                kinds += (2,)
                arguments.append(stride)
        classes.append(kinds)
        strides.append(stride if size > 1 else 0)
    return ViewGeometry(tuple(strides), footprint, (low, high), tuple(classes), tuple(arguments))


@dataclass(eq=False, slots=True)
class Operand:
    """A source, whose load is `formulas[0]`, or a sink, which stores each formula in its target.

    Argument `i` of a formula is the element of `views[i]`. In a sink, `RESULT` is what the kernel
    stores. A *plain* operand has nothing fused: it is one view that a kernel may load, store, slice
    and take tiles of. An operand is never changed; its methods make new ones.
    """

    shape: Shape
    dtype: DType
    views: tuple[StridedView, ...]
    formulas: tuple[Expr, ...]
    targets: tuple[StridedView, ...] = ()
    # Views that are neither loaded nor stored, but shape the loops as if they were. They keep the
    # order of a kernel's sums the same when the compiler drops a store that nothing needs.
    ghosts: tuple[StridedView, ...] = ()

    @staticmethod
    def of(shape: Iterable[int], view: StridedView) -> Operand:
        """The plain source that is `view`."""
        return Operand(tuple(shape), view.buffer.dtype, (view,), _LOAD)

    @staticmethod
    def source(ref: Ref) -> Operand:
        return Operand(ref.spec.shape, ref.spec.dtype, (StridedView.of(ref),), _LOAD)

    @staticmethod
    def sink(ref: Ref) -> Operand:
        return Operand(ref.spec.shape, ref.spec.dtype, (), (RESULT,), (StridedView.of(ref),))

    @property
    def all_views(self) -> tuple[StridedView, ...]:
        return self.targets + self.views

    @property
    def layouts(self) -> tuple[StridedView, ...]:
        """The views that a lowering must fit its loops to."""
        return self.ghosts + self.targets + self.views

    @property
    def is_plain(self) -> bool:
        if len(views := self.layouts) != 1 or views[0].buffer.dtype is not self.dtype:
            return False
        return self.formulas[0] is (RESULT if self.targets else _LOAD[0])

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        """The strides of the view that moves the most memory, which is the one to loop along."""
        strides, most = (0,) * len(self.shape), -1
        for view in self.layouts:
            if (own := geometry(view.axes)).footprint > most:
                strides, most = own.strides, own.footprint
        return strides

    @property
    def cycles(self) -> int:
        """A rough cost of passing over it once."""
        streams = [view for view in self.views if geometry(view.axes).footprint != 1]
        return self.numel * (3 * (len(self.targets) + len(streams)) + cost(self.formulas)) // 16

    def mapped(self, shape: Iterable[int], change: Callable[[StridedView], StridedView]) -> Operand:
        views, targets = tuple(map(change, self.views)), tuple(map(change, self.targets))
        ghosts = self.ghosts and tuple(map(change, self.ghosts))
        return Operand(tuple(shape), self.dtype, views, self.formulas, targets, ghosts)

    def _with_axes(self, shape: Iterable[int], change: Callable[[Axes], Axes]) -> Operand:
        changed: dict[Axes, Axes] = {}

        def moved(view: StridedView) -> StridedView:
            buffer, offset, axes = view
            if (new := changed.get(axes)) is None:
                new = changed[axes] = change(axes)
            return StridedView(buffer, offset, new)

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
        """The longest stretch of `axis` that has one stride in every view."""
        return gcd(self.shape[axis], *[view.axes[axis][-1][0] for view in self.layouts])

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
        """A stretch of an axis that has one stride in every view."""
        if length == self.shape[axis] and not start:
            return self

        def change(view: StridedView) -> StridedView:
            ((_, stride),) = view.axes[axis]
            axes = (*view.axes[:axis], coalesce([(length, stride * step)]), *view.axes[axis + 1 :])
            return StridedView(view.buffer, view.offset + start * stride, axes)

        return self.mapped((*self.shape[:axis], length, *self.shape[axis + 1 :]), change)

    def select(self, axis: int, index: int) -> Operand:
        others = (other for other in range(len(self.shape)) if other != axis)
        return self.narrow(axis, index, 1).grouped(*others)

    def as_source(self) -> Operand:
        """A plain operand, to be read."""
        assert self.is_plain
        return Operand(self.shape, self.dtype, self.all_views, _LOAD)

    def as_sink(self) -> Operand:
        assert self.is_plain
        return Operand(self.shape, self.dtype, (), (RESULT,), self.all_views)

    def computing(self, formulas: tuple[Expr, ...], views: Iterable[StridedView]) -> Operand:
        """This operand with other formulas, over `views`."""
        return Operand(self.shape, self.dtype, tuple(views), formulas, self.targets, self.ghosts)

    def storing(self, formula: Callable[..., Expr], *sources: Operand) -> Operand:
        """This sink, given `formula(result, *sources)` in place of the result."""
        sink = self if self.targets else self.as_sink()
        views = list(sink.views)
        result = formula(RESULT, *(source.loaded_into(views) for source in sources))
        return sink.computing(substitute(sink.formulas, {RESULT: result}), views)

    def loaded_into(self, views: list[StridedView]) -> Expr:
        """This source's formula over `views`, which gains the views it lacks."""
        source = self.as_source() if self.targets else self
        return rebased(source.formulas, source.views, views)[0]

    def pruned(self) -> Operand:
        """Without unused or repeated views, and the rest in an order that the formulas fix."""
        views: list[StridedView] = []
        return self.computing(rebased(self.formulas, self.views, views), views)


def combined(formula: Callable[..., Expr], dtype: DType, *sources: Operand) -> Operand:
    """The source that loads `formula` of same-shaped `sources`."""
    views: list[StridedView] = []
    value = formula(*(source.loaded_into(views) for source in sources))
    return Operand(sources[0].shape, dtype, tuple(views), (value,))


def rebased(
    formulas: tuple[Expr, ...], old: Sequence[StridedView], new: list[StridedView]
) -> tuple[Expr, ...]:
    """`formulas` over the views `old`, renumbered over `new`, which grows as needed."""
    renumbered = {}
    for index in arguments_used(formulas):
        if (view := old[index]) not in new:
            new.append(view)
        if (place := new.index(view)) != index:
            renumbered[argument(index)] = argument(place)
    return substitute(formulas, renumbered) if renumbered else formulas

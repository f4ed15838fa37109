"""From an op to launches: which variant of a kernel to trace, and what to pass it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, float32, float64, int64, position
from gradloom.graph.expr import Expr, cost
from gradloom.graph.nodes import Buffer, Ref
from gradloom.graph.spec import Shape, dense
from gradloom.kernels.access import Access, BoundLeaf
from gradloom.kernels.ir import Function
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.operand import Leaf, Operand
from gradloom.kernels.target import Target

_LONG_FORMULA = 20


class Fixed(NamedTuple):
    """A number to specialise a kernel on. Bare numbers are launch arguments."""

    value: Any


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int


@dataclass(frozen=True)
class Launch:
    function: Function
    programs: int
    # One for each of the function's parameters.
    arguments: list[Pointer | int | float]
    # A rough cost on one core, which decides whether threads are worth waking.
    cycles: int
    flops: int
    moved_bytes: int
    label: str
    error: Callable[[int], Exception] | None


@dataclass(frozen=True, eq=False)
class Lowering:
    """An op as a node names it. `lowering(plan, *inputs, *outputs, *attributes)` launches it."""

    lower: Callable[..., None]
    # The inputs and outputs, by position, that may have elementwise work fused in.
    loads: Sequence[int]
    stores: Sequence[int]
    # An effect is never dropped, merged or moved.
    effect: bool
    # Elementwise work joins its loads before any producer's stores, since it runs faster there.
    draws: bool = False

    def __call__(self, plan: Launcher, *args: Any) -> None:
        self.lower(plan, *args)


def lowering(
    loads: Sequence[int] = (), stores: Sequence[int] = (), effect: bool = False, draws: bool = False
) -> Callable[[Callable[..., None]], Lowering]:
    return lambda lower: Lowering(lower, loads, stores, effect, draws)


@dataclass
class Launcher:
    """The `plan` that a lowering adds its launches to."""

    device: Device
    target: Target
    label: str = ""
    launches: list[Launch] = field(default_factory=list)

    def temporary(self, shape: Shape, dtype: DType) -> Operand:
        """Uninitialised, contiguous memory for the launches of one op."""
        buffer = Buffer(self.device, dtype, prod(shape))
        return Operand.source(Ref(buffer, dense(self.device, dtype, shape)))

    def paired(self, run: int) -> Launcher:
        """This plan with two vectors in flight, if lane loops of `run` elements fill them.

        One vector at a time, a long chain of dependent steps (`exp`, a sum) leaves a core idle.
        """
        target = self.target.paired
        fills = run % target.lanes == 0 or run >= 4 * target.lanes
        return replace(self, target=target) if fills else self

    def paired_for(self, operand: Operand, run: int) -> Launcher:
        """As `paired`, if the operand's formulas are long enough to wait on their own results."""
        return self.paired(run) if cost(operand.formulas) >= _LONG_FORMULA else self

    def launch(
        self,
        kernel: Callable[..., None],
        grid: Sequence[int],
        *args: Any,
        cycles: int | None = None,
        flops: int = 0,
        error: Callable[[int], Exception] | None = None,
    ) -> None:
        """Run `kernel(k, *args)` once for each point of `grid`.

        Operands arrive as `Access`, integers and floats as values, and tuples element by element.
        Anything else, and what is wrapped in `Fixed`, picks the variant and arrives as it is.
        """
        if 0 in grid:
            return
        packer = _Packer()
        form = packer.describe((tuple(grid), *args))
        if cycles is None:
            cycles = flops // 32 + sum(operand.cycles for operand in packer.operands)
        leaves = [leaf for operand in packer.operands for leaf in operand.all_leaves]
        moved = sum(leaf.footprint * leaf.buffer.dtype.itemsize for leaf in leaves)
        function = _trace(kernel, form, self.target)
        self.launches.append(
            Launch(function, prod(grid), packer.values, cycles, flops, moved, self.label, error)
        )


class _OperandForm(NamedTuple):
    rank: int
    dtype: DType
    formulas: tuple[Expr, ...]
    leaves: tuple[Any, ...]
    targets: tuple[Any, ...]


class _Packer:
    """Splits arguments into a hashable form and the values to pass, in `_bind`'s order."""

    def __init__(self) -> None:
        self.values: list[Pointer | int | float] = []
        self.operands: list[Operand] = []

    def describe(self, arg: Any) -> Any:
        if isinstance(arg, Operand):
            self.operands.append(arg)
            self.values.extend(arg.shape)
            leaves, targets = (tuple(map(self._leaf, part)) for part in (arg.leaves, arg.targets))
            return _OperandForm(len(arg.shape), arg.dtype, arg.formulas, leaves, targets)
        if type(arg) is tuple:
            return tuple(map(self.describe, arg))
        if type(arg) in (int, float):
            self.values.append(arg)
            return type(arg)
        return arg if isinstance(arg, Fixed) else Fixed(arg)

    def _leaf(self, leaf: Leaf) -> Any:
        virtual = leaf.buffer.dtype is position
        self.values.append(leaf.offset if virtual else Pointer(leaf.buffer, leaf.offset))
        for runs in leaf.axes:
            for place, (size, stride) in enumerate(runs):
                self.values.extend([size] * (place > 0) + [stride] * (stride > 1))
        classes = tuple(tuple(min(stride, 2) for _, stride in runs) for runs in leaf.axes)
        return leaf.buffer.dtype, classes


def _bind(k: Program, form: Any) -> Any:
    index = k.target.index
    if form is int:
        return k.parameter(index)
    if form is float:
        return k.parameter(float64 if index is int64 else float32)
    if isinstance(form, Fixed):
        return form.value
    if not isinstance(form, _OperandForm):
        return tuple(_bind(k, part) for part in form)

    def bind_leaf(dtype: DType, classes: tuple[Shape, ...]) -> BoundLeaf:
        memory = None if dtype is position else k.memory_parameter(dtype)
        origin = k.parameter(index) if memory is None else 0
        axes = [
            [
                (k.parameter(index) if place else None, k.parameter(index) if kind > 1 else kind)
                for place, kind in enumerate(runs)
            ]
            for runs in classes
        ]
        return BoundLeaf(memory, origin, axes)

    shape = tuple(k.parameter(index) for _ in range(form.rank))
    leaves, targets = ([bind_leaf(*leaf) for leaf in part] for part in (form.leaves, form.targets))
    return Access(k, shape, form.dtype, leaves, form.formulas, targets)


@lru_cache(maxsize=2048)
def _trace(kernel: Callable[..., None], form: Any, target: Target) -> Function:
    k = Program(target)
    grid, *args = _bind(k, form)
    k.position = unravel(k.leaf("program", target.index, k.blocks[-1]), grid)
    kernel(k, *args)
    return k.finish(kernel.__name__.strip("_"))

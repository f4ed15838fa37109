"""How a complex tensor lies in memory, and how its ops become real ones.

It has a complex spec over a floating buffer, in which each element is a pair. Views and autograd
treat it as any tensor. `dispatch` hands its launches to this module, so no kernel ever sees it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gradloom.graph.complex import pair, refusal, split
from gradloom.graph.derivative import without_derivatives
from gradloom.graph.dtypes import DType, complex_types
from gradloom.graph.expr import Expr, argument, arguments_used, substitute
from gradloom.graph.scalar import cast
from gradloom.graph.spec import ShapeError, Spec
from gradloom.kernels.gather import lower_gather, lower_scatter_along
from gradloom.kernels.host import lower_host_call, lower_transfer
from gradloom.kernels.launch import Lowering
from gradloom.kernels.lookup import lower_scatter, lower_take
from gradloom.kernels.matmul import lower_matmul
from gradloom.kernels.padding import lower_pad, lower_pad_backward
from gradloom.kernels.pointwise import lower_flip, lower_map
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.scan import lower_scan
from gradloom.tensor import dispatch
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.mode import mode

# Where these only move and add elements, they treat each part on its own.
_LINEAR = (
    *(lower_flip, lower_gather, lower_pad, lower_pad_backward),
    *(lower_scan, lower_scatter, lower_scatter_along, lower_take),
)


def any_complex(tensors: Sequence[Tensor | None], specs: Sequence[Spec | None] = ()) -> bool:
    for x in tensors:
        if x is not None and x._spec.dtype.is_complex:
            return True
    return any(spec is not None and spec.dtype.is_complex for spec in specs)


@lru_cache(maxsize=1024)
def spec_of_pairs(spec: Spec) -> Spec:
    """The same memory as floats, with the two parts along a new last axis."""
    strides = [2 * stride for stride in spec.strides]
    return Spec(spec.device, spec.dtype.to_real(), (*spec.shape, 2), (*strides, 1))


def rescaled_offset(x: Tensor, scale: Callable[[int], int]) -> Any:
    """The offset of `x` in elements of another size. A replay cannot move such a tensor."""
    if mode.trace is not None:
        mode.trace.pin(x)
    offset: Any = x._offset
    return scale(offset) if isinstance(offset, int) else offset.mapped(scale)


def as_pairs(z: Tensor) -> Tensor:
    """An alias without history, as `spec_of_pairs` describes it."""
    return wrap(dispatch.cell_of(z), spec_of_pairs(z._spec), rescaled_offset(z, lambda n: 2 * n))


def as_complex(x: Tensor) -> Tensor:
    """The inverse of `as_pairs`."""
    device, dtype, (*shape, _), (*strides, last) = x._spec

    def halved(count: int) -> int:
        if (count % 2 or last != 1) and 0 not in shape:
            raise ShapeError(
                "view_as_complex: expected a last stride of 1, with even strides before it and an "
                f"even offset, got strides {x._spec.strides}; call contiguous() first"
            )
        return count // 2

    steps = [max(step // 2, 1) if size == 1 else halved(step) for size, step in zip(shape, strides)]
    complex_types.add(dtype := dtype.to_complex())
    spec = Spec(device, dtype, tuple(shape), tuple(steps))
    return wrap(dispatch.cell_of(x), spec, rescaled_offset(x, halved))


def parts(x: Any) -> tuple[Any, Any]:
    """Aliases of the real and imaginary parts. Anything else stands for both of its own."""
    if x is None or not x._spec.dtype.is_complex:
        return x, x
    both = as_pairs(x)
    spec = both._spec.viewed(both._spec.shape[:-1], both._spec.strides[:-1])
    return wrap(both._cell, spec, both._offset), wrap(both._cell, spec, both._offset + 1)


def _real(spec: Spec) -> Spec:
    return spec._replace(dtype=spec.dtype.to_real())


def _joined(label: str, spec: Spec, re: Tensor, im: Tensor) -> Tensor:
    formula = cast(pair(argument(0), argument(1)), spec.dtype)
    return launch(label, lower_map, (formula,), [re, im], [spec])[0]


@lru_cache(maxsize=1024)
def _computable(label: str, formula: Expr, types: tuple[DType, ...]) -> list[Expr]:
    return [without_derivatives(part) for part in split(label, formula, types)]


@lru_cache(maxsize=1024)
def _split_all(
    label: str, formulas: tuple[Expr, ...], types: tuple[DType, ...], in_rows: bool
) -> tuple[tuple[Expr, ...], list[int], bool]:
    """The parts' formulas, which parts of the operands they read, and whether one serves both."""
    found = [part for formula in formulas for part in _computable(label, formula, types)]
    across = {argument(2 * n): argument(2 * n + 1) for n, x in enumerate(types) if x.is_complex}
    is_uniform = (
        in_rows
        and len(formulas) == 1
        and len(found) == 2
        and not any(n % 2 for n in arguments_used(found[:1]))
        and substitute(found[:1], across)[0] is found[1]
    )
    reads = arguments_used(found := found[:1] if is_uniform else found)
    renumbered = {argument(old): argument(new) for new, old in enumerate(reads)}
    return substitute(found, renumbered), reads, is_uniform


def _real_map(
    label: str, formulas: tuple[Expr, ...], inputs: Sequence[Any], out: Spec
) -> tuple[tuple[Expr, ...], list[Tensor], bool]:
    """If it is uniform, as a copy or a sum is, its operands are pairs, and else single parts."""
    # Pairs are quicker only where they join up into rows of floats.
    in_rows = all(
        (x.shape[-1:], x.strides[-1:]) == (out.shape[-1:], (1,))
        if x.dtype.is_complex
        else not x.shape
        for x in (out, *(each._spec for each in inputs))
    )
    types = tuple(x.dtype for x in inputs)
    formulas, reads, is_uniform = _split_all(label, formulas, types, in_rows)
    if is_uniform:
        return formulas, [_real_alias(inputs[n // 2]) for n in reads], True
    return formulas, [parts(inputs[n // 2])[n % 2] for n in reads], False


def _real_alias(x: Tensor) -> Tensor:
    return as_pairs(x) if x.dtype.is_complex else x


def update(
    label: str, op: Lowering, attributes: Any, inputs: Sequence[Any], targets: Sequence[Tensor]
) -> None:
    """`dispatch.update` where some operand is complex."""
    if op is not lower_map:
        raise _refusal(label, inputs, [x._spec for x in targets])
    formulas, operands, is_uniform = _real_map(label, attributes, inputs, targets[0]._spec)
    if is_uniform:
        sinks = [as_pairs(targets[0])]
    else:
        sinks = [part for x in targets for part in parts(x)[: 1 + x.dtype.is_complex]]
    dispatch.update(label, op, formulas, operands, sinks)


def launch(
    label: str, op: Lowering, attributes: Any, inputs: Sequence[Any], specs: Sequence[Any]
) -> list[Tensor]:
    """`dispatch.launch` where some operand or result is complex."""
    if op is lower_map:
        return _map(label, attributes, inputs, specs)
    if op is lower_host_call or op is lower_transfer:
        flags = tuple(x.dtype.is_complex for x in (*inputs, *specs))
        attributes = tuple(_OnComplexArrays(function, flags) for function in attributes)
        inputs = list(map(_real_alias, inputs))
        wanted = [spec_of_pairs(x) if x.dtype.is_complex else x for x in specs]
        outputs = dispatch.launch(label, op, attributes, inputs, wanted)
        return [seen_as(spec, y) for spec, y in zip(specs, outputs)]
    if op is lower_reduce:
        return _reduce(label, attributes, inputs, *specs)
    if op is lower_matmul:
        return _matmul(label, *inputs, *specs)
    if op in _LINEAR and {"mul", "max", "min"}.isdisjoint(attributes):
        re, im = (
            dispatch.launch(label, op, attributes, each, [_real(specs[0])])[0]
            for each in zip(*map(parts, inputs))
        )
        return [_joined(label, specs[0], re, im)]
    raise _refusal(label, inputs, specs)


def _refusal(label: str, inputs: Sequence[Any], specs: Sequence[Any]) -> Exception:
    types = (x.dtype for x in (*inputs, *specs) if x is not None)
    return refusal(label, next(dtype for dtype in types if dtype.is_complex))


def seen_as(spec: Spec, output: Tensor) -> Tensor:
    """A new tensor of pairs under the complex `spec`. A real one stays as it is."""
    return wrap(output._cell, spec)


def _map(label: str, formulas: Any, inputs: Sequence[Any], specs: Sequence[Spec]) -> list[Tensor]:
    real_formulas, operands, is_uniform = _real_map(label, formulas, inputs, specs[0])
    if is_uniform:
        wanted = [spec_of_pairs(specs[0])]
        (both,) = dispatch.launch(label, lower_map, real_formulas, operands, wanted)
        return [seen_as(specs[0], both)]
    if not any_complex((), specs):
        return dispatch.launch(label, lower_map, real_formulas, operands, specs)
    outputs = list(map(dispatch.empty, specs))
    if specs[0].numel:
        update(label, lower_map, formulas, inputs, outputs)
    return outputs


def _reduce(label: str, attributes: Any, inputs: Sequence[Any], spec: Spec) -> list[Tensor]:
    formula, combine, axes = attributes
    if spec.dtype.is_complex and combine != "add":
        raise refusal(label, spec.dtype)
    # Every part is an operand, read or not, since they make up the shape that is reduced.
    operands = [part for x in inputs for part in parts(x)]
    found = [
        dispatch.launch(label, lower_reduce, (each, combine, axes), operands, [_real(spec)])[0]
        for each in _computable(label, formula, tuple(x.dtype for x in inputs))
    ]
    return [_joined(label, spec, *found)] if spec.dtype.is_complex else found


def _matmul(label: str, a: Tensor, b: Tensor, addend: Any, spec: Spec) -> list[Tensor]:
    def product(left: Tensor, right: Tensor, start: Any = None) -> Tensor:
        return dispatch.launch(label, lower_matmul, (), [left, right, start], [_real(spec)])[0]

    (x, y), (u, v), (re, im) = parts(a), parts(b), parts(addend)
    terms = [product(x, u, re), product(y, v), product(x, v, im), product(y, u)]
    formula = cast(pair(argument(0) - argument(1), argument(2) + argument(3)), spec.dtype)
    return _map(label, (formula,), terms, [spec])


@dataclass(frozen=True)
class _OnComplexArrays:
    """A host call that is given pairs, for a `function` that expects complex arrays."""

    function: Callable[..., object]
    are_complex: tuple[bool, ...]

    def __call__(self, *arrays: Any) -> None:
        self.function(
            *(
                array.view(f"c{2 * array.itemsize}")[..., 0] if is_complex else array
                for array, is_complex in zip(arrays, self.are_complex)
            )
        )

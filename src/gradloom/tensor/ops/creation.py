"""New tensors. Each function takes the keywords `dtype`, `device` and `requires_grad`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from math import e, inf, nan, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, float64, int64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.formats import laid_out, strided
from gradloom.graph.spec import ShapeError, Spec, dense
from gradloom.tensor import dispatch
from gradloom.tensor.core import Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import constant, positions
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import checked_type, device_named
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.pointwise import apply_formula, as_number, common_type, joined
from gradloom.tensor.ops.views import integers
from gradloom.tensor.ops.writes import batched_as, filled

__all__ = [
    "arange", "e", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "inf",
    "linspace", "logspace", "nan", "ones", "ones_like", "pi", "scalar_tensor", "zeros",
    "zeros_like",
]  # fmt: skip

_MOST_BYTES = 1 << 62
_OPTIONS = {"dtype", "device", "requires_grad", "pin_memory", "layout", "memory_format"}


def new_spec(
    op: str,
    size: Sequence[Any],
    options: dict[str, Any],
    dtype: DType | None = None,
    device: Device | None = None,
) -> Spec:
    """The dense spec that a creation function's `size` and keywords ask for."""
    if not size and "size" in options:
        size = (options.pop("size"),)
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"{op}: got an unexpected keyword argument {min(unknown)!r}")
    if options.get("layout") not in (None, strided):
        raise NotImplementedError(f"{op}: expected the layout gl.strided, got {options['layout']}")
    given = options.get("dtype")
    dtype = dtype or mode.dtype if given is None else checked_type(op, given)
    shape = integers(op, size)
    if min(shape, default=0) < 0:
        raise ShapeError(f"{op}: expected sizes of at least 0, got {list(shape)}")
    if math.prod(filter(None, shape)) * dtype.itemsize >= _MOST_BYTES:
        raise ShapeError(f"{op}: the size in bytes of {list(shape)} overflows")
    spec = dense(device_named(options.get("device"), device), dtype, shape)
    return laid_out(op, spec, options["memory_format"]) if "memory_format" in options else spec


def spec_like(op: str, model: Tensor, options: dict[str, Any]) -> Spec:
    """As `new_spec`, with the shape, the layout and the defaults of `model`."""
    require_tensor(op, model)
    like, format = model._spec, options.pop("memory_format", None)
    spec = new_spec(op, like.shape, options, like.dtype, like.device)
    return spec.viewed(like.shape, laid_out(op, like, format).strides)


def finished(result: Tensor, options: dict[str, Any]) -> Tensor:
    return result.requires_grad_() if options.get("requires_grad") else result


def _number(op: str, value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else as_number(op, value)


def _filled(op: str, spec: Spec, value: Any, options: dict[str, Any], *models: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        value = value.detach().to(spec.device, spec.dtype)
        return finished(filled(spec, 0, value, *models).fill_(value), options)
    return finished(filled(spec, as_number(op, value), *models), options)


def empty(*size: Any, **options: Any) -> Tensor:
    """A tensor whose elements are whatever its memory held."""
    return finished(dispatch.empty(new_spec("empty", size, options)), options)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    """`empty`, with these strides."""
    spec, strides = new_spec("empty_strided", (size,), options), integers("empty_strided", stride)
    if len(strides) != len(spec.shape) or min(strides, default=0) < 0:
        raise ShapeError(
            f"empty_strided: expected {len(spec.shape)} strides of at least 0, got {list(strides)}"
        )
    spec = spec.viewed(spec.shape, strides)
    memory = empty(spec.span, dtype=spec.dtype, device=spec.device)
    return finished(wrap(memory._cell, spec), options)


def scalar_tensor(s: Any, **options: Any) -> Tensor:
    """A 0-d tensor of the number `s`, by default in the default floating type."""
    return _filled("scalar_tensor", new_spec("scalar_tensor", (), options), s, options)


def zeros(*size: Any, **options: Any) -> Tensor:
    """A tensor of 0s. The options are `dtype`, `device` and `requires_grad`."""
    return _filled("zeros", new_spec("zeros", size, options), 0, options)


def ones(*size: Any, **options: Any) -> Tensor:
    """A tensor of 1s. The options are `dtype`, `device` and `requires_grad`."""
    return _filled("ones", new_spec("ones", size, options), 1, options)


def full(size: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
    """A tensor of `fill_value`, whose kind decides the default type."""
    given = (
        fill_value._spec if isinstance(fill_value, Tensor) else type(_number("full", fill_value))
    )
    spec = new_spec("full", (size,), options, common_type([given]))
    return _filled("full", spec, fill_value, options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty`, with the shape of `input` and by default its type and device."""
    spec = spec_like("empty_like", input, options)
    return finished(batched_as(dispatch.empty(spec), input), options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """0s, with the shape of `input` and by default its type and device."""
    return _filled("zeros_like", spec_like("zeros_like", input, options), 0, options, input)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """1s, with the shape of `input` and by default its type and device."""
    return _filled("ones_like", spec_like("ones_like", input, options), 1, options, input)


def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """`fill_value`, with the shape of `input` and by default its type and device."""
    return _filled("full_like", spec_like("full_like", input, options), fill_value, options, input)


def _inheriting(create: Any) -> None:
    def new(self: Tensor, *args: Any, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        device = device_named(device, self.device)
        return batched_as(create(*args, dtype=dtype or self.dtype, device=device, **rest), self)

    new.__name__ = f"new_{create.__name__}"
    new.__doc__ = f"As `gl.{create.__name__}`, by default in this tensor's type and on its device."
    method(new)


for _create in (empty, empty_strided, zeros, ones, full, tensor):
    _inheriting(_create)


def _sequence(op: str, formula: Expr, spec: Spec, wide: DType, *numbers: Any) -> Tensor:
    """`formula` of each element's position, which is argument 0, and of `numbers`."""
    operands = [constant(number, wide, spec.device) for number in numbers]
    place = positions(spec.device, spec.shape)
    return apply_formula(op, s.cast(formula, spec.dtype), spec, [place, *operands])


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """`start`, `start + step` ... up to and without `end`. A single argument is the end."""
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = numbers = [_number("arange", each) for each in bounds]
    if not step or not all(map(math.isfinite, numbers)) or (end - start) * step < 0:
        raise ValueError(f"arange: cannot get from {start} to {end} in steps of {step}")
    whole = float not in map(type, numbers)
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    spec = new_spec("arange", (count,), options, int64 if whole else None)
    # Floats with whole values are counted as integers too, since a GPU may lack float64.
    counted = whole or (start % 1 == step % 1 == 0 and max(map(abs, numbers)) < 2**53)
    wide = int64 if counted else float64
    formula = argument(1) + s.cast(argument(0), wide) * argument(2)
    return finished(_sequence("arange", formula, spec, wide, start, step), options)


def _spaced(op: str, start: Any, end: Any, steps: int, base: Any, options: Any) -> Tensor:
    start, end = _number(op, start), _number(op, end)
    spec = new_spec(op, (steps,), options, common_type([float, type(start), type(end)]))
    if spec.dtype.is_complex:
        real = {"dtype": spec.dtype.to_real(), "device": spec.device}
        re, im = (
            linspace(start.real, end.real, steps, **real),
            linspace(start.imag, end.imag, steps, **real),
        )
        return finished(joined(re, im) if base is None else base ** joined(re, im), options)
    at, (first, last, step, gaps) = s.cast(argument(0), float64), map(argument, (1, 2, 3, 4))
    # From the nearer end, so that both ends are exact.
    formula = s.where(2 * at <= gaps, first + at * step, last - (gaps - at) * step)
    numbers = [start, end, (end - start) / max(steps - 1, 1), steps - 1]
    if base is not None:
        formula, numbers = argument(5) ** formula, [*numbers, base]
    return finished(_sequence(op, formula, spec, float64, *numbers), options)


def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    return _spaced("linspace", start, end, steps, None, options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    """`base ** linspace(start, end, steps)`."""
    return _spaced("logspace", start, end, steps, base, options)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """An `n` by `m` matrix with ones on its diagonal."""
    spec = new_spec("eye", (n, n if m is None else m), options)
    axes = [positions(spec.device, spec.shape, strides) for strides in ((1, 0), (0, 1))]
    formula = s.cast(argument(0) == argument(1), spec.dtype)
    return finished(apply_formula("eye", formula, spec, axes), options)

"""Tensors as text, laid out as PyTorch does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from gradloom.graph.device import CPU
from gradloom.graph.dtypes import bool_, int64
from gradloom.tensor.batching import exposed, levels_of
from gradloom.tensor.core import Tensor, method, wrap
from gradloom.tensor.dispatch import to_host
from gradloom.tensor.mode import mode

__all__ = ["set_printoptions"]


@dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=float("inf")),
}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Set how tensors print. One of more than `threshold` elements shows only its edges."""
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(f"set_printoptions: expected one of {[*_PROFILES]}, got {profile!r}")
        vars(_options).update(vars(_PROFILES[profile]))
    given = zip(vars(_options), (precision, threshold, edgeitems, linewidth))
    vars(_options).update({name: value for name, value in given if value is not None})
    _options.sci_mode = sci_mode


def _edges(x: Tensor) -> tuple[np.ndarray, list[bool]]:
    """The elements that are shown, and along which axes the middle is left out."""
    spec, edge = x._spec, _options.edgeitems
    cut = [spec.numel > _options.threshold and size > 2 * edge for size in spec.shape]
    shape, strides, shown = list[int](), list[int](), []
    for size, stride, is_cut in zip(spec.shape, spec.strides, cut):
        shape += (2, edge) if is_cut else (size,)
        strides += ((size - edge) * stride, stride) if is_cut else (stride,)
        shown.append(2 * edge if is_cut else size)
    ends = wrap(x._cell, spec.viewed(shape, strides), x._offset)
    return to_host("repr()", ends).reshape(shown), cut


def _float_format(values: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """One notation and width for all of `values`."""
    ordinary = values[np.isfinite(values) & (values != 0)]
    sizes, whole = np.abs(ordinary), bool((ordinary == np.ceil(ordinary)).all())
    low, high = (float(sizes.min()), float(sizes.max())) if sizes.size else (1, 1)
    scientific = _options.sci_mode
    if scientific is None:
        scientific = high / low > 1000 or high > 1e8 or low < 1e-4
    pattern = f".{_options.precision}{'e' if scientific else 'f'}"
    pattern = "#.0f" if whole and not scientific else pattern
    width = max((len(format(value, pattern)) for value in ordinary.tolist()), default=1)
    return lambda value: format(value, pattern).rjust(width), width


def _complex_format(values: np.ndarray) -> tuple[Callable[[Any], str], int]:
    (real, real_width), (imag, imag_width) = map(_float_format, (values.real, values.imag))

    def show(value: complex) -> str:
        second = imag(value.imag).lstrip()
        return f"{real(value.real)}{'+' * (not second.startswith('-'))}{second}j"

    return show, real_width + imag_width + 1


def _format(values: np.ndarray, floating: bool) -> tuple[Callable[[Any], str], int]:
    if values.dtype.kind == "c":
        return _complex_format(values.astype(np.complex128))
    if floating:
        return _float_format(values.astype(np.float64))
    width = max(len(str(value)) for value in values.flatten().tolist() or [0])
    return lambda value: str(value).rjust(width), width


def _nested(items: Any, cut: list[bool], show: Any, width: int, indent: int) -> str:
    if not cut:
        return show(items)
    parts = [_nested(item, cut[1:], show, width, indent + 1) for item in items]
    if cut[0]:
        parts.insert(len(parts) // 2, "..." if cut[1:] else " ...")
    if not cut[1:]:
        count = max((_options.linewidth - indent) // (width + 2), 1)
        parts = [", ".join(parts[at : at + count]) for at in range(0, len(parts), count)]
    return "[" + ("," + "\n" * max(len(cut) - 1, 1) + " " * (indent + 1)).join(parts) + "]"


def _notes(x: Tensor, shows_values: bool) -> list[str]:
    notes = [f"device='{x.device}'"] * (x.device is not CPU)
    if not shows_values and x.shape != (0,):
        notes.append(f"size={tuple(x.shape)}")
    implied = (int64, bool_, mode.dtype.to_complex()) if shows_values else ()
    if x.dtype not in (mode.dtype, *implied):
        notes.append(f"dtype={x.dtype}")
    if x.grad_fn is not None:
        return [*notes, f"grad_fn={x.grad_fn}"]
    return notes + ["requires_grad=True"] * x.requires_grad


@method
def __repr__(self: Tensor) -> str:
    if levels := levels_of(self):
        return f"examples of {exposed(self, levels[0])!r}"
    name = type(self).__name__
    prefix = "tensor(" if name in ("Tensor", "Parameter") else f"{name}("
    shows_values = self.numel() > 0 and not self.is_meta
    if shows_values:
        values, cut = _edges(self)
        show, width = _format(values, self.is_floating_point())
        text = prefix + _nested(values.tolist(), cut, show, width, len(prefix))
    else:
        text = prefix + ("..." if self.is_meta else "[]")
    for note in _notes(self, shows_values):
        fits = len(text.rpartition("\n")[2]) + len(note) + 4 <= _options.linewidth
        text += f", {note}" if fits else f",\n{' ' * len(prefix)}{note}"
    return text + ")"


@method
def _repr_html_(self: Tensor) -> str:
    """For a notebook: the text, and under it what the text may leave out."""
    facts = escape(f"{list(self.shape)}, {self.dtype.name}, {self.device}")
    return f'<pre>{escape(repr(self))}\n<span style="opacity: 0.6">{facts}</span></pre>'


@method
def __format__(self: Tensor, spec: str) -> str:
    return object.__format__(self, spec) if self.ndim else format(self.item(), spec)

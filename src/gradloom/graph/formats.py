"""The named orders in which a tensor's elements can lie in memory."""

from __future__ import annotations

from enum import Enum

from gradloom.graph.spec import ShapeError, Spec


class memory_format(Enum):
    """A layout. It decides strides, and never values."""

    contiguous_format = "the last dimension varies fastest"
    channels_last = "[batch, channels, height, width], where channels vary fastest"
    channels_last_3d = "[batch, channels, depth, height, width], where channels vary fastest"
    preserve_format = "that of the input"

    def __repr__(self) -> str:
        return f"gradloom.{self.name}"

    __str__ = __repr__


contiguous_format, channels_last, channels_last_3d, preserve_format = memory_format


class layout(Enum):
    """Which elements a tensor stores."""

    strided = "all of them"
    sparse_coo = "some, each with its coordinates"
    sparse_csr = "some, row by row"

    def __repr__(self) -> str:
        return f"gradloom.{self.name}"

    __str__ = __repr__


strided, sparse_coo, sparse_csr = layout


def laid_out(op: str, spec: Spec, format: memory_format | None) -> Spec:
    """The spec of a fresh copy of `spec` in `format`. None preserves the layout."""
    if format is None or format is preserve_format:
        return spec.packed() if spec.is_dense else spec.like()
    if format is contiguous_format:
        return spec.like()
    if not isinstance(format, memory_format):
        raise TypeError(f"{op}: expected a memory format such as gl.channels_last, got {format!r}")
    if len(spec.shape) != (4 if format is channels_last else 5):
        raise ShapeError(f"{op}: expected {format.value}, got shape {list(spec.shape)}")
    batch, channels, *space = spec.shape
    outer, *inner, _ = spec.like((batch, *space, channels)).strides
    return spec.viewed(spec.shape, (outer, 1, *inner))

"""The same bytes as another type."""

from __future__ import annotations

from gradloom.graph.dtypes import DType
from gradloom.tensor.core import Tensor


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    raise NotImplementedError(f"view: cannot see {x.dtype} as {dtype}")

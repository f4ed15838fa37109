"""A matrix in memory, as a kernel sees it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gradloom.graph.dtypes import DType
from gradloom.kernels.ir import Memory, Value

if TYPE_CHECKING:
    from gradloom.kernels.language import Program


@dataclass(frozen=True, eq=False)
class Tile:
    """Strides are Python integers where the kernel is specialised on them, and values otherwise."""

    k: Program
    memory: Memory
    offset: Any
    row_stride: Any
    column_stride: Any
    # In a packed tile, the distance from one panel of `target.panel` columns to the next.
    panel_stride: Any = None

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def T(self) -> Tile:
        assert self.panel_stride is None
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def as_packed(self, rows: Any) -> Tile:
        """This memory as panels that each hold `rows` rows."""
        panel = self.k.target.panel
        return Tile(self.k, self.memory, self.offset, panel, 1, rows * panel)

    def at(self, row: Any, column: Any) -> Tile:
        """The tile that starts at an element. A packed tile starts at the first of a panel."""
        return replace(self, offset=self.index(row, column))

    def shifted(self, elements: Any) -> Tile:
        return replace(self, offset=self.offset + elements)

    def index(self, row: Any, column: Any) -> Any:
        start = self.offset + row * self.row_stride
        if self.panel_stride is None:
            return start + column * self.column_stride
        panel = self.k.target.panel
        return start + column // panel * self.panel_stride + column % panel

    def prefetch(self, row: Any, column: Any) -> None:
        self.k.prefetch(self.memory, self.index(row, column))

    def __getitem__(self, at: tuple[Any, Any]) -> Value:
        return self.k.load(self.memory, self.index(*at))

    def __setitem__(self, at: tuple[Any, Any], value: Any) -> None:
        self.k.store(self.memory, self.index(*at), value)

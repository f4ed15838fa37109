"""The primitives behind embeddings and integer indexing. Each is the other's gradient."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import int32, int64
from gradloom.kernels.lookup import lower_check_range, lower_scatter, lower_take
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.writes import filled


def require_ids(op: str, ids: Tensor) -> None:
    if ids.dtype not in (int32, int64):
        raise DTypeError(f"{op}: expected indices of int32 or int64, got {ids.dtype}")


def check_range(
    op: str,
    ids: Tensor,
    low: int,
    high: int,
    allowed: int | None = None,
    what: str = "index",
    error: type[Exception] = IndexError,
) -> None:
    """Raise, naming the first of the integer `ids` outside [low, high), unless it is `allowed`.

    It runs on the device, so it works in a compiled step, where it precedes every later update.
    """
    message = f"{op}: {what} {{}} is out of range [{low}, {high - 1}]"
    if allowed is None:
        allowed = low if low < high else -(2**62)
    launch(op, lower_check_range, (low, high, allowed, error, message), [ids], [])


def take_rows(label: str, table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]` for ids that have been checked."""
    shape = table._spec.shape
    (out,) = launch(
        label, lower_take, (), [table, ids], [table._spec.like(ids._spec.shape + shape[1:])]
    )

    def rule(grad: Tensor, needs: Any, ids: Tensor) -> list[Tensor]:
        return [scatter_rows(f"{label}_backward", grad, ids, shape[0])]

    return record(label, out, [table], rule, [ids])


def scatter_rows(
    label: str, rows: Tensor, ids: Tensor, base: Tensor | int, add: bool = True
) -> Tensor:
    """`base`, or that many rows of zeros, with `rows` added to or put in the rows that `ids` name.

    Repeated ids are added in a fixed order, or the last one's row is put. An id outside the table
    is passed over, and its row must then have no gradient asked of it.
    """
    count, table = (base, None) if isinstance(base, int) else (len(base), base)
    spec = rows._spec.like((count, *rows._spec.shape[ids.ndim :]))
    if ids.numel():
        (out,) = launch(label, lower_scatter, (add,), [rows, ids, table], [spec])
    else:
        out = filled(spec, 0) if table is None else table.detach().clone()

    def rule(grad: Tensor, needs: tuple[bool, ...], ids: Tensor) -> list[Tensor | None]:
        taken = take_rows(f"{label}_backward", grad, ids) if needs[0] else None
        if add or not needs[1]:
            return [taken, grad]
        zeros = filled(grad._spec.like(ids._spec.shape + grad._spec.shape[1:]), 0)
        return [taken, scatter_rows(f"{label}_backward", zeros, ids, grad, add=False)]

    return record(label, out, [rows, table], rule, [ids])

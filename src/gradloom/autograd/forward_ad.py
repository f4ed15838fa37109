"""Forward mode with dual tensors, which carry a tangent through any op.

A dual tensor is one with history, and its tangent is worked out from that when it is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradloom.graph.spec import ShapeError
from gradloom.tensor.autograd.engine import push_forward, reachable
from gradloom.tensor.autograd.graph import Edge, edge_of, sequence, tracks
from gradloom.tensor.autograd.linearization import variable
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.primitive import Grads, IdentityOp

__all__ = ["UnpackedDualTensor", "dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """What `unpack_dual` returns. The tangent of an ordinary tensor is None."""

    primal: Tensor
    tangent: Tensor | None


class _Level:
    def __init__(self) -> None:
        self.floor, self.seeds = next(sequence), list[tuple[Edge, Tensor]]()


class _WithoutTangent(IdentityOp):
    def jvp(self, tangents: Grads) -> Any:
        return None


_PRIMAL = _WithoutTangent("primal")


def _level() -> _Level | None:
    return next((each for each in mode.transforms if isinstance(each, _Level)), None)


@contextmanager
def dual_level() -> Iterator[int]:
    """The block in which dual tensors are made and have their tangents."""
    if _level() is not None:
        raise RuntimeError("dual_level: cannot be nested; gl.func.jvp can")
    refuse_replay("a replay does not carry dual tensors; use gl.func.jvp")
    with switched(transforms=(*mode.transforms, _Level())):
        yield 0


def _require_grad_mode(op: str) -> None:
    if not mode.grad_enabled:
        raise RuntimeError(f"{op}: tangents follow the recorded graph, so no_grad would lose them")


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A copy of `tensor` that carries `tangent`."""
    require_tensor("make_dual", tensor, tangent)
    _require_grad_mode("make_dual")
    if (current := _level()) is None:
        raise RuntimeError("make_dual: expected to be inside `with dual_level():`")
    if not tensor.dtype.is_inexact:
        raise DTypeError(f"make_dual: expected a floating type, got {tensor.dtype}")
    if tangent.shape != tensor.shape:
        raise ShapeError(
            f"make_dual: expected a tangent of {list(tensor.shape)}, got {list(tangent.shape)}"
        )
    dual = variable(_PRIMAL.apply(tensor))
    current.seeds.append((edge_of(dual), tangent))  # type: ignore[arg-type]
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The value of `tensor` alone, and its tangent."""
    require_tensor("unpack_dual", tensor)
    if (current := _level()) is None or (edge := edge_of(tensor)) is None:
        return UnpackedDualTensor(tensor, None)
    duals = {node for (node, _), _ in current.seeds}
    # Anything else that ends the graph, such as a parameter, wants gradients of the results.
    ends = (
        n for n in reachable([edge[0]], current.floor) if n.number < current.floor or not n.edges
    )
    is_nested = mode.grad_enabled and any(node not in duals for node in ends)
    creates_graph = is_nested or tracks(*(seed for _, seed in current.seeds))
    (tangent,) = push_forward(current.seeds, [edge], creates_graph, current.floor)
    primal = _PRIMAL.apply(tensor) if is_nested else tensor.detach()
    return UnpackedDualTensor(primal, tangent)

"""Into and out of a tensor-parallel region, where each rank holds a part of a value.

Outside, every rank has the same value and the same gradient. Each function's gradient is another of
the four, so derivatives nest.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradloom.graph.device import CPU
from gradloom.parallel.group import Group, require_group
from gradloom.tensor.compile.trace import must_replay
from gradloom.tensor.core import Tensor, axis_of, require_tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.primitive import Grads, IdentityOp, LinearOp, Needs


class _CopyToRegion(IdentityOp):
    def __init__(self, group: Group) -> None:
        self.label, self.group = "copy_to_region", group

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [reduce_from_region(grad, self.group)]

    def jvp(self, tangents: Grads) -> Tensor:
        return self.apply(tangents[0])


class _ReduceFromRegion(LinearOp):
    label = "reduce_from_region"

    def __init__(self, name: str, group: Group) -> None:
        self.name, self.group = name, group

    def forward(self, x: Tensor) -> Tensor:
        return self.group._reduced(self.name, x)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [copy_to_region(grad, self.group)]

    def batch(self, x: Tensor) -> Tensor:
        return self.run(x)


class _ScatterToRegion(LinearOp):
    label = "scatter_to_region"

    def __init__(self, group: Group, widths: tuple[int, ...], axis: int) -> None:
        self.group, self.widths, self.axis = group, widths, axis

    def run(self, x: Tensor) -> Tensor:
        widths, rank = self.widths, self.group.rank
        return snapshot(x).narrow(self.axis, sum(widths[:rank]), widths[rank]).detach()

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [gathered(self.label, grad, self.group, self.widths, self.axis)]


class _GatherFromRegion(LinearOp):
    label = "gather_from_region"

    def __init__(self, name: str, group: Group, widths: tuple[int, ...], dim: int) -> None:
        self.name, self.group, self.widths, self.dim = name, group, widths, dim

    def forward(self, x: Tensor) -> Tensor:
        return self.group._gathered(self.name, x, self.dim, self.widths)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [scatter_to_region(grad, self.group, self.widths, self.dim)]

    def batch(self, x: Tensor) -> Tensor:
        dim = axis_of(self.name, self.dim, x.ndim - 1, scalars=False) + 1
        return gathered(self.name, x, self.group, self.widths, dim)


def copy_to_region(input: Tensor, group: Group) -> Tensor:
    """`input` itself. Backward sums the ranks' gradients."""
    op = "copy_to_region"
    require_tensor(op, input)
    require_group(op, group)
    return _CopyToRegion(group).apply(input)


def reduce_from_region(input: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' tensors. Backward gives each rank the gradient as it is."""
    op = "reduce_from_region"
    require_tensor(op, input)
    require_group(op, group)
    return summed(op, input, group)


def summed(name: str, input: Tensor, group: Group) -> Tensor:
    return _ReduceFromRegion(name, group).apply(input)


def scatter_to_region(
    input: Tensor, group: Group, widths: Sequence[int] | None = None, dim: int = -1
) -> Tensor:
    """This rank's slice along `dim`, of even `widths` by default. Backward gathers the gradient."""
    op = "scatter_to_region"
    require_group(op, group)
    axis, cut = group._cut(op, input, dim, widths)
    return _ScatterToRegion(group, cut, axis).apply(input)


def gather_from_region(
    input: Tensor, group: Group, widths: Sequence[int] | None = None, dim: int = -1
) -> Tensor:
    """The ranks' tensors, joined along `dim`. Backward takes this rank's slice of the gradient.

    Without `widths` the ranks ask each other for them; with `fullgraph=True` they must be equal.
    """
    op = "gather_from_region"
    require_tensor(op, input)
    require_group(op, group)
    if widths is None and input.ndim:
        width = input.shape[axis_of(op, dim, input.ndim)]
        own = tensor(width, device=CPU) if not must_replay() else None
        widths = group._stacked(op, own).tolist() if own is not None else [width] * group.size
    return gathered(op, input, group, tuple(widths or ()), dim)


def gathered(name: str, input: Tensor, group: Group, widths: tuple[int, ...], dim: int) -> Tensor:
    return _GatherFromRegion(name, group, widths, dim).apply(input)

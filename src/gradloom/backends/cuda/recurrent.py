"""Lowerings that hand a stack of recurrent layers to cuDNN.

`parameters` are the four of each direction of each layer, with None for a missing bias.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from gradloom.backends.cuda.cudnn import RnnDescriptors
from gradloom.backends.cuda.routine import LibraryCall
from gradloom.graph.dtypes import int32, int64
from gradloom.graph.scalar import ceil_div
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy, fill

if TYPE_CHECKING:
    from gradloom.backends.cuda.backend import CudaBackend

Operands = Mapping[str, Operand | None]


@dataclass(frozen=True)
class _CudnnCall(LibraryCall):
    name: str
    method: Callable[[int, dict[str, int]], None]
    operands: tuple[str, ...]
    inputs: int

    def enqueue(self, backend: CudaBackend, stream: int, addresses: Sequence[int]) -> None:
        self.method(stream, dict(zip(self.operands, addresses)))


def words_for(nbytes: int) -> int:
    """How many int64 hold one of cuDNN's spaces."""
    return max(ceil_div(nbytes, int64.itemsize), 1)


def _flat(x: Operand) -> Operand:
    return x.grouped(range(len(x.shape)))


def _copied(launcher: Launcher, x: Operand) -> Operand:
    copy(launcher, x, dense := launcher.temporary(x.shape, x.dtype))
    return dense


def _zeros_like(launcher: Launcher, x: Operand) -> Operand:
    fill(launcher, zeros := launcher.temporary(x.shape, x.dtype), 0)
    return zeros


def _contiguous(launcher: Launcher, x: Operand) -> Operand:
    return x if _flat(x).views[0].axes == (((x.numel, 1),),) else _copied(launcher, x)


def _call(
    launcher: Launcher, network: RnnDescriptors, method: Any, reads: Operands, writes: Operands
) -> None:
    stack = network.stack
    fill(launcher, lengths := launcher.temporary((stack.batch,), int32), stack.steps)
    inputs = {name: _contiguous(launcher, x) for name, x in reads.items() if x} | {
        "lengths": lengths
    }
    operands = inputs | {name: x for name, x in writes.items() if x}
    operands["work"] = launcher.temporary((words_for(network.work_bytes),), int64)
    call = _CudnnCall(f"cudnn {method.__name__}", method, tuple(operands), len(inputs))
    launcher.call(call, *operands.values())


def _pieces(
    network: RnnDescriptors, parameters: Sequence[Operand | None], space: Operand
) -> Iterator[tuple[Operand, Operand]]:
    """Rows of a parameter, and where they lie in a weight space. Adjacent gates make one piece."""
    hidden = network.stack.hidden
    for x, starts in zip(parameters, network.offsets):
        if x is None:
            continue
        size = x.numel // len(starts)
        cuts = [n for n, at in enumerate(starts) if not n or at != starts[n - 1] + size]
        for first, last in pairwise([*cuts, len(starts)]):
            rows = x.narrow(0, first * hidden, (last - first) * hidden)
            yield rows, space.narrow(0, starts[first], rows.numel).split(0, *rows.shape)


@lowering()
def lower_pack(launcher: Launcher, *args: Any) -> None:
    """The parameters, as cuDNN's weight space."""
    *parameters, space, network = args
    fill(launcher, space, 0)
    for rows, place in _pieces(network, parameters, space):
        copy(launcher, rows, place)


@lowering()
def lower_forward(launcher: Launcher, *args: Any) -> None:
    *operands, network = args
    named = list(zip(("x", "hx", "cx", "weights", "y", "hy", "cy", "reserve"), operands))
    _call(launcher, network, network.forward, dict(named[:4]), dict(named[4:]))


@lowering()
def lower_backward(launcher: Launcher, *args: Any) -> None:
    reads = dict(zip(("dy", "dhy", "dcy", "x", "hx", "cx", "weights", "y"), args))
    reserve, dx, dhx, dcx, *gradients, network = args[len(reads) :]
    y, weights = reads["y"], reads["weights"]
    if reads["dy"] is None:
        reads["dy"] = _zeros_like(launcher, y)
    # A copy, since a graph that is retained needs the reserve space again.
    writes = {"dx": dx, "dhx": dhx, "dcx": dcx, "reserve": _copied(launcher, reserve)}
    if any(gradients):
        writes["dweights"] = _zeros_like(launcher, weights)
    _call(launcher, network, network.backward, reads, writes)
    if any(gradients):
        for rows, place in _pieces(network, gradients, writes["dweights"]):
            copy(launcher, place, rows)

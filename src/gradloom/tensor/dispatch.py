"""The one path from an op to a device: a node that runs at once, or that a trace collects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gradloom.backends import backends
from gradloom.compiler.plan import Plan, compile_op
from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType, int32, position
from gradloom.graph.expr import argument
from gradloom.graph.locks import fork_safe_lock
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Shape, Spec, dense
from gradloom.kernels.host import lower_host_call, lower_transfer
from gradloom.kernels.launch import Lowering
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.mode import mode

COPY = (argument(0),)
# Held from reading a tensor to writing it, since a write may move the whole cell to a new buffer,
# and another thread's write to the old one would be lost.
lock = fork_safe_lock()


def cell_of(tensor: Tensor) -> Cell:
    """The tensor's cell or, in a trace, the one that stands in for it."""
    return tensor._cell if mode.trace is None else mode.trace.cell(tensor)


def new_cell(buffer: Buffer) -> Cell:
    return Cell(buffer) if mode.trace is None else mode.trace.new_cell(buffer)


def allocate(device: Device, dtype: DType, size: int) -> Buffer:
    return Buffer(device, dtype, size, backends[device].allocate(size * dtype.itemsize))


def empty(spec: Spec) -> Tensor:
    """An uninitialised tensor of a dense `spec`."""
    device, dtype, shape, _ = spec
    size = prod(shape)
    if mode.trace is not None:
        return wrap(mode.trace.new_cell(Buffer(device, dtype, size)), spec)
    memory = backends[device].allocate(size * dtype.itemsize)
    return wrap(Cell(Buffer(device, dtype, size, memory)), spec)


def snapshot(tensor: Tensor) -> Tensor:
    """The tensor's present value, without history. Nothing is copied until either is written."""
    with lock:
        return wrap(new_cell(cell_of(tensor).buffer), tensor._spec, tensor._offset)


def launch(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    specs: Sequence[Spec | None],
) -> list[Any]:
    """Run `op` and return its outputs, which have the dense `specs`.

    `attributes` are hashable. None stands for an absent input or an output that is not wanted.
    """
    outputs = [spec and empty(spec) for spec in specs]
    if mode.trace is None:
        _run(label, op, attributes, inputs, outputs)
    else:
        mode.trace.add(label, op, attributes, inputs, outputs)
    return outputs


def update(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    targets: Sequence[Tensor],
) -> None:
    """As `launch`, but store in `targets`, behind autograd's back. They may be inputs too."""
    if mode.trace is not None:
        mode.trace.add(label, op, attributes, inputs, targets, in_place=True)
        return
    inputs = list(inputs)
    with lock:
        for target in targets:
            cell = target._cell
            for place, x in enumerate(inputs):
                if x is not None and x._cell is cell and _overlap_unevenly(x, target):
                    # This sends the write to a copy, so the kernel cannot read what it has written.
                    inputs[place] = snapshot(x)
            make_exclusive(cell)
        _run(label, op, attributes, inputs, targets)


def _overlap_unevenly(a: Tensor, b: Tensor) -> bool:
    if a._offset == b._offset and a._spec == b._spec:
        return False
    return a._offset < b._offset + b._spec.span and b._offset < a._offset + a._spec.span


def make_exclusive(cell: Cell) -> None:
    """Give `cell` a buffer of its own, so that it can be written."""
    if (shared := cell.buffer).holders > 1:
        spec = dense(shared.device, shared.dtype, (shared.size,))
        (copy,) = launch("copy", lower_map, COPY, [wrap(cell, spec)], [spec])
        cell.hold(copy._cell.buffer)


def _run(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
) -> None:
    specs: list[Spec | None] = []
    memories, offsets = [], []
    # Where each tensor of positions starts. It has no memory to be offset, so the plan holds that.
    origins: tuple[tuple[int, int], ...] = ()
    for tensor in (*inputs, *outputs):
        if tensor is None:
            specs.append(None)
        else:
            specs.append(spec := tensor._spec)
            memories.append(tensor._cell.buffer.memory)
            offsets.append(tensor._offset and tensor._offset * spec.dtype.itemsize)
            if tensor._offset and spec.dtype is position:
                origins += ((len(specs) - 1, tensor._offset),)
    if None in memories:
        raise escaped_error(label)
    _plan(label, op, attributes, len(inputs), origins, *specs).run(memories, offsets)


@lru_cache(maxsize=4096)
def _plan(
    label: str, op: Lowering, attributes: tuple[Any, ...], count: int, origins: Any, *specs: Any
) -> Plan:
    require_one_device(label, op, specs)
    return compile_op(label, op, attributes, count, specs, dict(origins))


def require_one_device(label: str, op: Lowering, specs: Sequence[Spec | None]) -> None:
    devices = list(dict.fromkeys(spec.device for spec in specs if spec))
    if len(devices) > 1 and op is not lower_transfer:
        raise RuntimeError(
            f"{label}: expected tensors on one device, got {devices[0]} and {devices[1]}; "
            "move one with to()"
        )


def transferred(label: str, tensor: Tensor, device: Device) -> Tensor:
    """A copy on another device, without history. A dense tensor keeps its strides."""
    if not tensor._spec.is_dense:
        (tensor,) = launch(label, lower_map, COPY, [tensor], [tensor._spec.like()])
    return launch(label, lower_transfer, (), [tensor], [tensor._spec._replace(device=device)])[0]


def host_call(
    label: str, function: Callable[..., object], inputs: Sequence[Tensor], specs: Sequence[Spec]
) -> list[Tensor]:
    """New tensors that `function(*inputs, *outputs)` fills, now or at each replay.

    It is given arrays that share the tensors' memory: NumPy's on the CPU, CuPy's on CUDA. The call
    is never dropped, merged or reordered.
    """
    assert all(spec.is_contiguous for spec in (*specs, *(each._spec for each in inputs)))
    return launch(label, lower_host_call, (function,), inputs, specs)


def host_update(
    label: str, function: Callable[..., object], inputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    """As `host_call`, but `function` changes `targets` in place."""
    assert all(each._spec.is_contiguous for each in (*inputs, *targets))
    update(label, lower_host_call, (function,), inputs, targets)


def escaped_error(op: str) -> RuntimeError:
    return RuntimeError(f"{op}: got a tensor that was made inside gl.compile and has no value")


def from_host(array: np.ndarray, dtype: DType, device: Device) -> Tensor:
    """A contiguous copy of `array`, whose NumPy type is that of `dtype`."""
    buffer = Buffer(device, dtype, array.size, backends[device].upload(array))
    if mode.trace is not None:
        # It is a constant that every replay starts from.
        buffer.pin()
    return wrap(new_cell(buffer), dense(device, dtype, array.shape))


def to_host(op: str, tensor: Tensor) -> np.ndarray:
    if mode.trace is not None:
        mode.trace.refuse(f"{op} reads a tensor's value; return the tensor and read it outside")
    if tensor._cell.buffer.memory is None:
        raise escaped_error(op)
    if not tensor._spec.is_contiguous:
        (tensor,) = launch(op, lower_map, COPY, [tensor], [tensor._spec.like()])
    device, dtype, shape, _ = tensor._spec
    memory = tensor._cell.buffer.memory
    return backends[device].download(memory, dtype, tensor._offset, prod(shape)).reshape(shape)


def constant(number: float, dtype: DType, device: Device) -> Tensor:
    """A read-only scalar. Eager kernels load it, so a new one compiles nothing; plans fold it."""
    return _constant(number, number == 0 and repr(number), dtype, device)


@lru_cache(maxsize=1024)
def _constant(number: float, zero: object, dtype: DType, device: Device) -> Tensor:
    with np.errstate(over="ignore"):
        array = np.array(number, dtype.numpy)
    buffer = Buffer(device, dtype, 1, backends[device].upload(array))
    buffer.literal = array.item()
    return wrap(_ConstantCell(buffer), dense(device, dtype, ()))


def positions(device: Device, shape: Shape, strides: Shape | None = None) -> Tensor:
    """An operand for formulas only: each element is its own offset, and takes no memory."""
    spec = dense(device, position, shape)
    return wrap(_positions_cell(device), spec if strides is None else spec.viewed(shape, strides))


@lru_cache
def _positions_cell(device: Device) -> Cell:
    return _ConstantCell(Buffer(device, position, 0, backends[device].allocate(0)))


def device_fault(device: Device) -> Tensor | None:
    """An int32 that is not 0 from a failed check until the read that raises it. None on the CPU.

    A compiled step does not know that checks write it: use it only in an update or a host call.
    """
    return None if device is CPU else _fault(backends[device], device)


@lru_cache
def _fault(backend: Any, device: Device) -> Tensor:
    buffer = Buffer(device, int32, 1, backend.fault)
    return wrap(_ConstantCell(buffer), dense(device, int32, ()))


class _ConstantCell(Cell):
    """Its buffer always counts as shared, so nothing writes to it."""

    __slots__ = ()

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer)
        buffer.pin()


def is_constant(cell: Cell) -> bool:
    return type(cell) is _ConstantCell

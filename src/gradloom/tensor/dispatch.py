"""The one path from an op to a device: it runs at once, or a lazy graph records it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gradloom.backends import backends
from gradloom.backends.meta import NO_VALUES
from gradloom.compiler.plan import compile_op
from gradloom.graph.device import CPU, META, Device
from gradloom.graph.dtypes import DType, complex_types, int32, position
from gradloom.graph.expr import argument
from gradloom.graph.locks import fork_safe_lock
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Shape, Spec, dense, dense_size
from gradloom.kernels.host import lower_host_call, lower_transfer
from gradloom.kernels.launch import Lowering
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor import pairs
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.mode import mode
from gradloom.tensor.sharing import (
    SharedMemory,
    array_over,
    is_shared,
    is_used_in_place,
    private_copy,
    shared_cells,
    unshare,
)

COPY = (argument(0),)
# Held from reading a tensor to writing it, since a write may move the whole cell to a new buffer,
# and another thread's write to the old one would be lost. Lazy graphs change only under it too.
lock = fork_safe_lock()


def cell_of(tensor: Tensor) -> Cell:
    """The tensor's cell. A trace in progress notes that it depends on the tensor."""
    if mode.trace is not None:
        mode.trace.touch(tensor)
    return tensor._cell


def new_cell(buffer: Buffer) -> Cell:
    if shared_cells and type(buffer.memory) is SharedMemory:
        memory = backends[CPU].upload(buffer.memory.bytes)
        buffer = Buffer(CPU, buffer.dtype, buffer.size, memory)
    return Cell(buffer, mode.graph and mode.graph.origin)


def empty(spec: Spec) -> Tensor:
    """An uninitialised tensor of a dense `spec`."""
    if spec.dtype.is_complex:
        return pairs.seen_as(spec, empty(pairs.spec_of_pairs(spec)))
    if mode.graph is not None:
        tensor = mode.graph.empty(spec)
    else:
        device, dtype, shape, _ = spec
        memory = backends[device].allocate((size := prod(shape)) * dtype.itemsize)
        tensor = wrap(Cell(Buffer(device, dtype, size, memory)), spec)
    if mode.tape is not None:
        mode.tape.note_empty(tensor)
    return tensor


def snapshot(tensor: Tensor) -> Tensor:
    """The tensor's present value, without history. Nothing is copied until either is written."""
    if (graph := mode.graph) is not None and mode.trace is not None:
        mode.trace.touch(tensor)
    with lock:
        if shared_cells and is_shared(tensor):
            return private_copy(tensor, graph and graph.origin)
        return wrap(Cell(tensor._cell.buffer, graph and graph.origin), tensor._spec, tensor._offset)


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
    if complex_types and pairs.any_complex(inputs, specs):
        return pairs.launch(label, op, attributes, inputs, specs)
    if shared_cells and any(map(is_shared, inputs)):
        if _runs_in_place(inputs):
            return _launch_now(label, op, attributes, inputs, specs)
        inputs = _privately(inputs)
    if (graph := mode.graph) is None:
        outputs = _launch_now(label, op, attributes, inputs, specs)
    else:
        if mode.trace is not None:
            mode.trace.touch(*inputs)
        if op.effect:
            return _launch_effect(label, op, attributes, inputs, specs)
        outputs = graph.launch(label, op, attributes, inputs, specs)
    if mode.tape is not None and not op.effect:
        mode.tape.note(label, op, attributes, inputs, outputs)
    return outputs


def _runs_in_place(operands: Sequence[Any]) -> bool:
    """Whether an op is to run now, on the memory that NumPy shares."""
    if mode.trace is not None:
        mode.trace.touch(*operands)
    return mode.tape is None and all(map(is_used_in_place, filter(is_shared, operands)))


def _privately(operands: Sequence[Any]) -> list[Any]:
    return [snapshot(x) if is_shared(x) else x for x in operands]


def _launch_effect(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Any],
    specs: Sequence[Spec | None],
) -> list[Any]:
    """A host call, or a check on the CPU, may raise. So it runs now, at the user's own line.

    A trace records it as well, for the replays. It never cuts its graph for one.
    """
    graph, trace, node = mode.graph, mode.trace, (label, op, attributes, inputs)
    assert graph is not None
    if op is lower_host_call:
        if trace is None:
            graph.flush()
            return _launch_now(*node, specs)
    elif inputs[0].device is CPU and not (trace and trace.is_symbolic):
        is_ready = all(x._cell.buffer.graph is not graph for x in inputs)
        if is_ready or not (graph.check(*node) or trace):
            _launch_now(*node, specs)
        if trace is None:
            return []
    return graph.launch(*node, specs)


def update(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    targets: Sequence[Tensor],
) -> None:
    """As `launch`, but store in `targets`, behind autograd's back. They may be inputs too."""
    if complex_types and pairs.any_complex((*inputs, *targets)):
        pairs.update(label, op, attributes, inputs, targets)
        return
    if shared_cells and any(map(is_shared, (*inputs, *targets))):
        _update_shared(label, op, attributes, inputs, targets)
        return
    if mode.trace is not None:
        mode.trace.touch(*inputs, *targets)
    note = mode.tape and mode.tape.before_update(label, op, attributes, inputs, targets)
    if mode.graph is not None and (not op.effect or mode.trace is not None):
        mode.graph.update(label, op, attributes, inputs, targets)
    else:
        flush()
        _update_now(label, op, attributes, list(inputs), targets)
    if note:
        note()


def _update_shared(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    targets: Sequence[Tensor],
) -> None:
    for x in targets:
        if is_shared(x) and not x._cell.buffer.memory.is_writable:
            unshare(x._cell)
    if _runs_in_place([*inputs, *targets]):
        flush()
        _update_now(label, op, attributes, list(inputs), targets)
        return
    update(label, op, attributes, _privately(inputs), copies := _privately(targets))
    for x, copy in zip(targets, copies):
        if copy is not x:
            array_over(x)[...] = to_host(label, copy)


def overwrite(label: str, target: Tensor, value: Tensor) -> None:
    """Give the whole cell of `target` the whole buffer of `value`, which is laid out alike."""
    if shared_cells and (is_shared(target) or is_shared(value)):
        update(label, lower_map, COPY, [value], [target])
        return
    with lock:
        cell, new = cell_of(target), cell_of(value).buffer
        old = cell.buffer
        while old.replaces is not None:
            old = old.replaces
        if new.graph is None or new.graph is not mode.graph or old.memory is None:
            cell.hold(new)
        else:
            # In place, or the plan would hold both the old and the new value of every weight.
            update(label, lower_map, COPY, [value], [target])


def map_in_place(
    label: str, formulas: tuple[Any, ...], inputs: Sequence[Tensor], target: Tensor
) -> None:
    """`update` by a formula. A recorded one leaves the compiler free to fuse it into its users."""
    spec, buffer = target._spec, cell_of(target).buffer
    if buffer.graph is None or target._offset or dense_size(spec) != buffer.size:
        update(label, lower_map, formulas, inputs, [target])
    else:
        overwrite(label, target, launch(label, lower_map, formulas, inputs, (spec,))[0])


def flush() -> None:
    """Run what this thread has recorded."""
    if mode.graph is not None:
        mode.graph.flush()


def end_of_step() -> None:
    """A hint that the same work starts over here, which makes it the place to cut a graph."""
    if mode.graph is not None and not mode.graph.is_whole:
        mode.graph.flush()


def materialised(op: str, buffer: Buffer) -> Any:
    """The buffer's memory, after whatever work it was waiting for."""
    with lock:
        if buffer.graph is not None:
            buffer.graph.flush()
        elif buffer.memory is None and buffer.literal is not None:
            buffer.memory = uploaded_numbers([buffer.literal], buffer.dtype, buffer.device)
    if buffer.memory is None:
        raise RuntimeError(f"{op}: got a tensor with no value, since the work that makes it failed")
    return buffer.memory


def whole(buffer: Buffer) -> Tensor:
    return wrap(new_cell(buffer), dense(buffer.device, buffer.dtype, (buffer.size,)))


def launch_copy(buffer: Buffer) -> Buffer:
    return launch("copy", lower_map, COPY, [x := whole(buffer)], [x._spec])[0]._cell.buffer


def copy_of(buffer: Buffer) -> Buffer:
    """A copy that is made at once."""
    return _launch_now("copy", lower_map, COPY, [x := whole(buffer)], [x._spec])[0]._cell.buffer


class _EagerPlan(NamedTuple):
    run: Callable[[list[Any], list[int]], object]
    # For each output, None or: its spec, its count of elements, `allocate` and its count of bytes.
    outputs: tuple[Any, ...]


def _launch_now(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: Sequence[Tensor | None],
    specs: Sequence[Spec | None],
    targets: int = 0,
) -> list[Any]:
    """The last `targets` of the `inputs` are outputs that exist already."""
    given: list[Spec | None] = []
    memories, offsets = [], []
    # Where each tensor of positions starts. It has no memory to be offset, so the plan holds that.
    origins: tuple[tuple[int, int], ...] = ()
    for x in inputs:
        if x is None:
            given.append(None)
            continue
        given.append(spec := x._spec)
        memories.append(x._cell.buffer.memory or materialised(label, x._cell.buffer))
        if offset := x._offset:
            origins += ((len(given) - 1, offset),) if spec.dtype is position else ()
            offset *= spec.dtype.itemsize
        offsets.append(offset)
    run, wanted = _plan(label, op, attributes, len(given), targets, origins, *given, *specs)
    outputs: list[Any] = []
    for output in wanted:
        if output is None:
            outputs.append(None)
            continue
        spec, size, allocate, nbytes = output
        memories.append(memory := allocate(nbytes))
        offsets.append(0)
        outputs.append(wrap(Cell(Buffer(spec[0], spec[1], size, memory)), spec))
    run(memories, offsets)
    return outputs


@lru_cache(maxsize=4096)
def _plan(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    given: int,
    targets: int,
    origins: Any,
    *specs: Any,
) -> _EagerPlan:
    require_one_device(label, op, specs)
    outputs = tuple(
        x and (x, x.numel, backends[x.device].allocate, x.numel * x.dtype.itemsize)
        for x in specs[given:]
    )
    plan = compile_op(label, op, attributes, given - targets, specs, dict(origins))
    return _EagerPlan(plan.run, outputs)


def _update_now(
    label: str,
    op: Lowering,
    attributes: tuple[Any, ...],
    inputs: list[Tensor | None],
    targets: Sequence[Tensor],
) -> None:
    with lock:
        for target in targets:
            cell = target._cell
            if cell.buffer.memory is None:
                materialised(label, cell.buffer)
            for place, x in enumerate(inputs):
                if x is not None and x._cell is cell and _overlap_unevenly(x, target):
                    # This sends the write to a copy, so the kernel cannot read what it has written.
                    inputs[place] = snapshot(x)
            if cell.buffer.holders > 1 or cell.buffer.literal is not None:
                cell.hold(copy_of(cell.buffer))
        _launch_now(label, op, attributes, [*inputs, *targets], (), len(targets))


def _overlap_unevenly(a: Tensor, b: Tensor) -> bool:
    if a._offset == b._offset and a._spec == b._spec:
        return False
    return a._offset < b._offset + b._spec.span and b._offset < a._offset + a._spec.span


def require_one_device(label: str, op: Lowering, specs: Sequence[Spec | None]) -> None:
    devices = list(dict.fromkeys(spec.device for spec in specs if spec))
    if len(devices) > 1 and op is not lower_transfer:
        raise RuntimeError(
            f"{label}: expected tensors on one device, got {devices[0]} and {devices[1]}; "
            "move one with to()"
        )


def transferred(label: str, tensor: Tensor, device: Device) -> Tensor:
    """A copy on another device, without history. A dense tensor keeps its strides."""
    if tensor.device is META:
        raise RuntimeError(f"{label}: {NO_VALUES}")
    if not tensor._spec.is_dense:
        (tensor,) = launch(label, lower_map, COPY, [tensor], [tensor._spec.like()])
    # So that a device which cannot be opened says so here, and not at a flush.
    backends[device]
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


def from_host(array: np.ndarray, dtype: DType, device: Device) -> Tensor:
    """A contiguous copy of `array`, whose NumPy type is that of `dtype`."""
    spec = dense(device, dtype, array.shape)
    if dtype.is_complex:
        both = np.ascontiguousarray(array).reshape(-1).view(dtype.to_real().numpy)
        return pairs.seen_as(spec, from_host(both, dtype.to_real(), device))
    if mode.graph is not None:
        mode.graph.before_upload(spec)
    buffer = Buffer(device, dtype, array.size, backends[device].upload(array))
    if mode.trace is not None:
        mode.trace.add_constant(buffer)
    return wrap(new_cell(buffer), spec)


def to_host(op: str, tensor: Tensor) -> np.ndarray:
    if tensor.device is META:
        raise RuntimeError(f"{op}: {NO_VALUES}")
    if mode.trace is not None:
        mode.trace.refuse(f"{op} reads a tensor's value; return the tensor and read it outside")
    if not tensor._spec.is_contiguous:
        (tensor,) = launch(op, lower_map, COPY, [tensor], [tensor._spec.like()])
    (device, dtype, shape, _), buffer = tensor._spec, tensor._cell.buffer
    memory = buffer.memory or materialised(op, buffer)
    return backends[device].download(memory, dtype, tensor._offset, prod(shape)).reshape(shape)


def uploaded_numbers(numbers: Sequence[Any], dtype: DType, device: Device) -> Any:
    with np.errstate(over="ignore"):
        return backends[device].upload(np.array(numbers, dtype.numpy))


def constant(number: float, dtype: DType, device: Device) -> Tensor:
    """A read-only scalar. Kernels load it, so a new one compiles and plans nothing."""
    if mode.graph is None:
        return _uploaded_constant(
            number, (number == 0 or dtype.is_complex) and repr(number), dtype, device
        )
    # One of its own, or a graph's structure would depend on which numbers happen to be equal.
    return literal(number, dtype, device)


def literal(number: float, dtype: DType, device: Device) -> Tensor:
    """A new constant, which is uploaded when it is needed."""
    if device not in backends:
        backends[device]
    if dtype.is_complex:
        both = uploaded_numbers([number.real, number.imag], dtype.to_real(), device)
        cell = _ConstantCell(Buffer(device, dtype.to_real(), 2, both))
        return wrap(cell, dense(device, dtype, ()))
    buffer = Buffer(device, dtype, 1)
    buffer.literal = float(number) if dtype.is_floating_point else _as_integer(number, dtype)
    return wrap(_ConstantCell(buffer), dense(device, dtype, ()))


@lru_cache(maxsize=1024)
def _as_integer(number: float, dtype: DType) -> int:
    return np.array(number, dtype.numpy).item()


@lru_cache(maxsize=1024)
def _uploaded_constant(number: float, zero: object, dtype: DType, device: Device) -> Tensor:
    return literal(number, dtype, device)


def positions(device: Device, shape: Shape, strides: Shape | None = None) -> Tensor:
    """An operand for formulas only: each element is its own offset, and takes no memory."""
    spec = dense(device, position, shape)
    return wrap(_positions_cell(device), spec if strides is None else spec.viewed(shape, strides))


@lru_cache
def _positions_cell(device: Device) -> Cell:
    return _ConstantCell(Buffer(device, position, 0, backends[device].allocate(0)))


def device_fault(device: Device) -> Tensor | None:
    """An int32 that is not 0 from a failed check until the read that raises it. None on the CPU.

    A plan does not know that checks write it: use it only in an update or a host call.
    """
    return None if device in (CPU, META) else _fault(backends[device], device)


@lru_cache
def _fault(backend: Any, device: Device) -> Tensor:
    return wrap(_ConstantCell(Buffer(device, int32, 1, backend.fault)), dense(device, int32, ()))


class _ConstantCell(Cell):
    """Its buffer always counts as shared, so nothing writes to it."""

    __slots__ = ()

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.origin = buffer, None
        self.claim = buffer._pin = buffer.claim


def is_constant(cell: Cell) -> bool:
    return type(cell) is _ConstantCell

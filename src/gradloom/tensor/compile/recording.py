"""A finished trace: the guards that say when it applies, and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradloom.compiler.plan import compile_graph
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Spec
from gradloom.tensor.autograd.graph import edge_of, node_of
from gradloom.tensor.compile.trace import Trace
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.dispatch import make_exclusive


class _Result(NamedTuple):
    """A tensor to build after a replay. Cells are numbered: those of the inputs come first."""

    cell: int
    spec: Spec
    offset: int


def _hooks(tensor: Tensor) -> list[Any] | None:
    node = tensor._node or vars(tensor).get("_frozen_leaf")
    return list(node.hooks.values()) if node and node.hooks else None


def _repeats(tensors: Sequence[Tensor]) -> list[int]:
    """Where each tensor first occurs. Aliases share their values, but not their gradients."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), n) for n, tensor in enumerate(tensors)]


class Recording:
    """Holds no traced tensor, so that any which are still alive afterwards have escaped."""

    def __init__(self, trace: Trace, argument_count: int, results: Sequence[Tensor]) -> None:
        grads = {
            owner: grad
            for owner, grad in trace.grads.items()
            if grad is None or (n := trace.number(grad)) is None or trace.inputs[n].grad_of != owner
        }
        produced = [*results, *(grad for grad in grads.values() if grad is not None)]
        numbers = [trace.number(tensor) for tensor in produced]
        self._describe_inputs(trace, argument_count)
        self.guards, self.preparations = list(trace.guards.values()), list(trace.preparations)
        self.effects = trace.effects
        self.node_count = len(trace.nodes)

        shadows = [shadow for shadow, _ in trace.shadows.values()]
        initial = [buffer for _, buffer in trace.shadows.values()]
        cells = {
            cell: n for n, cell in enumerate(dict.fromkeys([*shadows, *map(trace.cell, produced)]))
        }
        # An input is handed back as itself; anything else is built anew.
        self.results = [
            _Result(cells[trace.cell(tensor)], tensor._spec, tensor._offset) if n is None else n
            for tensor, n in zip(produced, numbers)
        ]
        self.result_count = len(results)
        self.grad_owners = [owner for owner, grad in grads.items() if grad is not None]
        self.unread_grads = [owner for owner in grads if owner not in trace.grads_read]
        self.spent_grads = [n for n, g in grads.items() if g is None and n in trace.grads_read]

        # An update may start from a copy of the whole buffer, so that buffer's extent matters.
        updated = {ref.buffer.replaces for node in trace.nodes for ref in node.outputs if ref}
        self.plan = compile_graph(trace.nodes, initial, [cell.buffer for cell in cells])
        self.constants = [home for home in self.plan.homes if home.memory is not None]
        order = {b: n for n, b in enumerate([*initial, *self.plan.fresh, *self.constants])}
        homes = [order[home] for home in self.plan.homes]
        self.new_cells = homes[len(shadows) :]
        self.moves = [(n, home) for n, home in enumerate(homes[: len(shadows)]) if home != n]
        self.overwritten = [order[buffer] for buffer in self.plan.overwritten]
        # A cell that is only read may hold its tensors anywhere, as a batch sliced from data does.
        exact = {*self.overwritten, *(n for move in self.moves for n in move if n < len(initial))}
        exact.update(n for n, buffer in enumerate(initial) if buffer in updated)
        exact.update(n for n, shadow in enumerate(shadows) if shadow in trace.pinned)
        self.exact = [(n, initial[n].size) for n in exact]

    def _describe_inputs(self, trace: Trace, argument_count: int) -> None:
        inputs = trace.inputs
        # After the arguments: a captured tensor, or the number of the input whose `.grad` it is.
        self.sources = [i.real if i.grad_of is None else i.grad_of for i in inputs[argument_count:]]
        self.signatures = [(i.real._spec, type(i.edge and i.edge[0])) for i in inputs]
        self.offsets = [i.real._offset for i in inputs]
        read = {i.grad_of for i in inputs}
        self.absent_grads = [owner for owner in trace.grads_read if owner not in read]
        self.hooks = [
            (n, _hooks(i.real))
            for n, i in enumerate(inputs)
            if (edge := i.edge or edge_of(i.seen)) and edge[0] in trace.reached
        ]
        self.flag_changes = [
            (n, node_of(i.seen) is not None)
            for n, i in enumerate(inputs)
            if (node_of(i.seen) is None) != (i.edge is None)
        ]
        first: dict[Cell, int] = {}
        leaders = [first.setdefault(i.real._cell, n) for n, i in enumerate(inputs)]
        self.leaders = [first[real] for real in trace.shadows]
        self.aliases = [(n, leader) for n, leader in enumerate(leaders) if n != leader]
        self.repeats = _repeats([i.real for i in inputs])

    def bind(self, arguments: list[Tensor]) -> list[Tensor] | str:
        """All the inputs for a replay, or the reason why this recording does not apply."""
        for owner, cause, read, expected in self.guards:
            if read(owner) != expected:
                return f"{cause} changed"
        inputs = list(arguments)
        for source in self.sources:
            if type(source) is int and (source := inputs[source]._grad) is None:  # type: ignore[assignment]
                return "a .grad that existed is None"
            inputs.append(source)  # type: ignore[arg-type]
        if any(inputs[owner]._grad is not None for owner in self.absent_grads):
            return "a .grad that was None exists"
        signatures = [(x._spec, type(x._node if x._base is None else node_of(x))) for x in inputs]
        if signatures != self.signatures:
            return _difference(self.signatures, signatures, len(arguments))
        for n, hooks in self.hooks:
            node = inputs[n]._node
            if (hooks or node is None or node.hooks) and _hooks(inputs[n]) != hooks:
                return "a hook changed"
        shifts = [tensor._offset - offset for tensor, offset in zip(inputs, self.offsets)]
        if len({tensor._cell for tensor in inputs}) != len(self.leaders) or any(
            inputs[n]._cell is not inputs[leader]._cell or shifts[n] != shifts[leader]
            for n, leader in self.aliases
        ):
            return "the tensors share memory in another way"
        if self.aliases and _repeats(inputs) != self.repeats:
            return "the tensors that are one and the same changed"
        for n, size in self.exact:
            leader = self.leaders[n]
            if shifts[leader] or inputs[leader]._cell.buffer.size != size:
                return "a tensor lies elsewhere in its storage"
        return inputs

    def replay(self, inputs: list[Tensor]) -> list[Tensor]:
        for prepare in self.preparations:
            prepare()
        for n, requires_grad in self.flag_changes:
            inputs[n].requires_grad_(requires_grad)
        # First, so that the new gradients can take the memory of the old.
        for owner in self.unread_grads:
            inputs[owner]._grad = None
        cells = [inputs[n]._cell for n in self.leaders]
        for n in self.overwritten:
            make_exclusive(cells[n])
        buffers: list[Buffer] = [cell.buffer for cell in cells]
        shifts = [inputs[n]._offset - self.offsets[n] for n in self.leaders]
        starts = [shift * buffer.dtype.itemsize for shift, buffer in zip(shifts, buffers)]
        memories = self.plan.run([buffer.memory for buffer in buffers], starts)

        buffers += [Buffer(b.device, b.dtype, b.size, m) for b, m in zip(self.plan.fresh, memories)]
        buffers += self.constants
        for n, home in self.moves:
            cells[n].hold(buffers[home])
        shifts += [shifts[home] if home < len(cells) else 0 for home in self.new_cells]
        cells += [Cell(buffers[home]) for home in self.new_cells]
        tensors = [
            inputs[r]
            if isinstance(r, int)
            else wrap(cells[r.cell], r.spec, r.offset + shifts[r.cell])
            for r in self.results
        ]
        # Only now, so that a replay which raises leaves accumulated gradients as they were.
        for owner in self.spent_grads:
            inputs[owner]._grad = None
        for effect in self.effects:
            effect()
        for owner, grad in zip(self.grad_owners, tensors[self.result_count :]):
            inputs[owner]._grad = grad
        return tensors[: self.result_count]


def _difference(expected: list[Any], found: list[Any], argument_count: int) -> str:
    number = next(n for n, pair in enumerate(zip(expected, found)) if pair[0] != pair[1])
    (old, _), (new, _) = expected[number], found[number]
    which = f"tensor argument {number}" if number < argument_count else "a captured tensor"
    for name, before, now in zip(Spec._fields, old, new):
        if before != now:
            return f"the {name} of {which} went from {before} to {now}"
    return f"requires_grad of {which} changed"

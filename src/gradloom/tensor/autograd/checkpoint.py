"""Checkpointing: a block saves only its inputs, and backward computes the rest again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from gradloom.compiler.recompute import producers_of
from gradloom.tensor.autograd.dropped import Dropped, Place, value_of
from gradloom.tensor.autograd.engine import reachable
from gradloom.tensor.autograd.graph import (
    AccumulateGrad,
    GradNode,
    Saved,
    edge_of,
    sequence,
    with_history,
)
from gradloom.tensor.compile.recompute import drop_saved
from gradloom.tensor.compile.tree import Other, flatten, unflatten
from gradloom.tensor.core import Cell, Tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.random import default_generator


class Moment:
    """The values of some tensors and the entries of some dicts, as they were when first noted."""

    def __init__(self) -> None:
        self._cells: dict[Cell, Cell] = {}
        self._tables: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def note(self, tensors: Iterable[Tensor | None], *tables: dict[str, Any]) -> None:
        for tensor in tensors:
            if tensor is not None and tensor._cell not in self._cells:
                self._cells[tensor._cell] = Cell(tensor._cell.buffer)
        for table in tables:
            self._tables.setdefault(id(table), (table, dict(table)))

    def _restore(self) -> None:
        for cell, then in self._cells.items():
            cell.hold(then.buffer)
        for table, entries in self._tables.values():
            table.clear()
            table.update(entries)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to this moment, and afterwards return to the present."""
        now = Moment()
        now._cells = {cell: Cell(cell.buffer) for cell in self._cells}
        now.note((), *(table for table, _ in self._tables.values()))
        self._restore()
        try:
            yield
        finally:
            now._restore()


def _flattened(value: Any, tensors: list[Tensor]) -> Any:
    try:
        return flatten(value, tensors)
    except TypeError:
        # Arrays and sets, which a compiled function could not guard, need no guard here.
        return Other(value)


def _graph_under(result: Any, floor: int) -> list[GradNode]:
    outputs: list[Tensor] = []
    for part in result if isinstance(result, tuple) else (result,):
        _flattened(part, outputs)
    return reachable((edge[0] for edge in map(edge_of, outputs) if edge), floor)


def _own_copy(tensor: Tensor) -> Tensor:
    return with_history(snapshot(tensor), edge_of(tensor))


def _saved_by(nodes: list[GradNode], floor: int) -> tuple[list[Place], list[Any]]:
    """Where the nodes from `floor` on hold saved tensors, and a description to compare runs by."""
    savers = [(node, node.saved) for node in nodes if node.number >= floor and node.saved]
    places = [(saved, n) for _, saved in savers for n, each in enumerate(saved) if each]
    return places, [(node.label, node.specs, list(map(bool, saved))) for node, saved in savers]


def _outer_leaves(nodes: list[GradNode], floor: int) -> set[GradNode]:
    return {node for node in nodes if type(node) is AccumulateGrad and node.number < floor}


class _Rerun:
    """Brings back what an eager block saved, by calling the block again."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function = function
        self.modes: dict[str, Any] = {"autocast": mode.autocast, "generator": mode.generator}
        self.modes["transforms"] = mode.transforms
        inputs: list[Tensor] = []
        self.args = [_flattened(arg, inputs) for arg in args]
        self.kwargs = {name: _flattened(arg, inputs) for name, arg in kwargs.items()}
        self.inputs = list(map(_own_copy, inputs))
        self.moment = Moment()
        self.moment.note([default_generator._owner()._state()])
        self.description: list[Any] = []
        self.leaves: set[GradNode] = set()
        self.kept: list[Saved] = []
        self.fresh: dict[int, Saved] = {}

    def make(self, key: int) -> Tensor:
        if key not in self.fresh:
            self._run()
        return value_of(self.fresh.pop(key))

    def _run(self) -> None:
        floor, inputs = next(sequence), list(map(_own_copy, self.inputs))
        args = [unflatten(arg, inputs) for arg in self.args]
        kwargs = {name: unflatten(arg, inputs) for name, arg in self.kwargs.items()}
        with self.moment.revisited(), switched(grad_enabled=True, **self.modes):
            nodes = _graph_under(self.function(*args, **kwargs), floor)
        places, description = _saved_by(nodes, floor)
        leaves = _outer_leaves(nodes, floor)
        if leaves - self.leaves and self.leaves - leaves:
            raise RuntimeError(
                "checkpoint: expected the block to use the same parameters in backward as in "
                "forward; if it closes over a loop variable, pass that as an argument"
            )
        if description != self.description:
            raise RuntimeError(
                "checkpoint: expected the block to run the same ops on the same shapes in backward "
                "as it did in forward, but something that it depends on has changed"
            )
        for key, (saved, n) in enumerate(places):
            # Taken out of the second graph, so that each is freed as soon as it has been used.
            self.fresh[key], saved[n] = saved[n], None


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only the inputs: backward computes the rest again.

    The gradients are those of the plain call. Dropout draws the same masks, and running statistics
    move once. PyTorch's options choose between ways to that result, so they change nothing.
    """
    if context_fn is not None:
        raise NotImplementedError("checkpoint: expected context_fn=None")
    if not mode.grad_enabled:
        return function(*args, **kwargs)
    floor = next(sequence)
    if (trace := mode.trace) is not None:
        start = len(trace.nodes)
        result = function(*args, **kwargs)
        inner = [node for node in _graph_under(result, floor) if node.number >= floor]
        drop_saved(inner, producers_of(trace.nodes[start:]))
        return result

    rerun = _Rerun(function, args, kwargs)
    with switched(moments=(*mode.moments, rerun.moment)):
        result = function(*args, **kwargs)
    nodes = _graph_under(result, floor)
    rerun.moment.note(node.tensor() for node in nodes if type(node) is AccumulateGrad)
    places, rerun.description = _saved_by(nodes, floor)
    rerun.leaves = _outer_leaves(nodes, floor)
    for key, (saved, n) in enumerate(places):
        saved[n] = Dropped(saved[n], rerun, key)
    return result


def _in_turn(functions: Iterable[Callable[[Any], Any]], input: Any) -> Any:
    return reduce(lambda value, function: function(value), functions, input)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Call `functions` in turn, as `segments` blocks. All but the last are checkpointed."""
    functions = list(functions)
    if not 1 <= segments <= len(functions):
        raise ValueError(
            f"checkpoint_sequential: expected 1 to {len(functions)} segments, got {segments}"
        )
    size = len(functions) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(partial(_in_turn, functions[start : start + size]), input)
    return _in_turn(functions[last:], input)

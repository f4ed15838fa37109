"""Checkpointing: a block saves only its inputs, and backward computes the rest again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

from gradloom.compiler.recompute import producers_of
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.kernels.launch import Lowering
from gradloom.tensor.autograd.engine import reachable
from gradloom.tensor.autograd.graph import edge_of, sequence
from gradloom.tensor.autograd.recompute import drop_saved, whole_ref
from gradloom.tensor.compile.signature import Signature
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode, switched


class Tape:
    """The ops of a block, in any mode, over buffers of its own that have no memory.

    It keeps the values that they read from outside, and nothing that they make.
    """

    def __init__(self, outer: Tape | None) -> None:
        self.tapes: list[Tape] = [self, *(outer.tapes if outer else ())]
        self.nodes: list[Node] = []
        self.names: WeakKeyDictionary[Buffer, Buffer] = WeakKeyDictionary()
        self.sources: dict[Ref, Tensor] = {}
        self._made: set[Buffer] = set()

    def note_empty(self, tensor: Tensor) -> None:
        for tape in self.tapes:
            tape._written(tensor)

    def note(
        self,
        label: str,
        op: Lowering,
        attributes: tuple[Any, ...],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None],
    ) -> None:
        for tape in self.tapes:
            refs = tuple(map(tape._read, inputs)), tuple(map(tape._written, outputs))
            tape.nodes.append(Node(op, attributes, *refs, label))

    def before_update(
        self,
        label: str,
        op: Lowering,
        attributes: tuple[Any, ...],
        inputs: Sequence[Tensor | None],
        targets: Sequence[Tensor],
    ) -> Callable[[], None]:
        """Note what an update starts from. The result is to be called once it has been made."""
        cells = [x._cell for x in targets]
        wholes = [wrap(cell, whole_ref(cell.buffer).spec) for cell in cells]
        before = [[*map(tape._read, (*inputs, *wholes))] for tape in self.tapes]

        def finish() -> None:
            for tape, refs in zip(self.tapes, before):
                new = {
                    x._cell: tape._written(x, old) for x, old in zip(wholes, refs[len(inputs) :])
                }
                outputs = tuple(Ref(new[x._cell].buffer, x._spec, x._offset) for x in targets)
                tape.nodes.append(Node(op, attributes, tuple(refs[: len(inputs)]), outputs, label))
                if op.effect:
                    tape._made.difference_update(ref.buffer for ref in outputs)

        return finish

    def _read(self, x: Tensor | None) -> Ref | None:
        if x is None:
            return None
        real = x._cell.buffer
        if (name := self.names.get(real)) is None:
            name = self.names[real] = Buffer(real.device, real.dtype, real.size)
        ref = Ref(name, x._spec, x._offset)
        if name not in self._made and ref not in self.sources:
            self.sources[ref] = snapshot(x)
        return ref

    def _written(self, x: Tensor | None, old: Ref | None = None) -> Any:
        if x is None:
            return None
        real = x._cell.buffer
        name = Buffer(real.device, real.dtype, real.size, None, old and old.buffer)
        self.names[real] = name
        self._made.add(name)
        return Ref(name, x._spec, x._offset)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only the inputs: backward computes the rest again.

    The gradients are those of the plain call. Dropout draws the same masks, and running statistics
    move once. PyTorch's options choose between ways to that result, so they change nothing.
    The call runs in the first context that `context_fn()` returns. The second is not used, since
    backward repeats the ops and not the Python.
    """
    context = nullcontext() if context_fn is None else context_fn()[0]
    if not mode.grad_enabled:
        with context:
            return function(*args, **kwargs)
    floor, tape = next(sequence), Tape(mode.tape)
    with switched(tape=tape), context:
        result = function(*args, **kwargs)
    roots = (edge[0] for edge in map(edge_of, Signature(result).tensors) if edge)
    inner = [node for node in reachable(roots, floor) if node.number >= floor]
    drop_saved(inner, producers_of(tape.nodes), tape.names.get, tape.sources.get)
    # The tape refers to itself, and must not keep its values until the next collection.
    tape.tapes.clear()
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

"""The model and its example: traced or run at any input size, and left as they were."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np

from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.graph.spec import Shape
from gradloom.io.onnx.errors import Escaped, ExportError
from gradloom.io.onnx.reads import Read, intercepting_reads
from gradloom.nn.evaluating import evaluating
from gradloom.nn.module import Module
from gradloom.tensor.compile.lines import user_line, with_line
from gradloom.tensor.compile.trace import CompileError, Trace
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import cell_of, empty, from_host, materialised, to_host
from gradloom.tensor.lazy.graph import LazyGraph
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.random import Generator
from gradloom.tensor.tree import Branch, Other, flatten, unflatten

Shapes = tuple[Shape, ...]


class Traced(NamedTuple):
    """The nodes that the outputs depend on."""

    inputs: dict[str, Ref]
    nodes: list[Node]
    outputs: dict[str, Ref]
    # The sizes that the user's code has read.
    reads: dict[Read, int]


class _Graph(LazyGraph):
    """Remembers the user's line behind each result."""

    def __init__(self) -> None:
        super().__init__(is_whole=True)
        self.lines: dict[Buffer, str] = {}

    def launch(self, *node: Any) -> list[Any]:
        outputs = super().launch(*node)
        self.lines |= {y._cell.buffer: user_line() for y in outputs if y is not None}
        return outputs

    def producer(self, buffer: Buffer) -> None:
        """No op is recognised: the file gets the program as it is written."""


def _flattened(tree: Any) -> tuple[Any, list[Tensor]]:
    tensors: list[Tensor] = []
    try:
        return flatten(tree, tensors), tensors
    except (TypeError, ValueError) as error:
        raise type(error)(
            "export_onnx: expected tensors (see gl.from_numpy) and plain values, "
            "in tuples, lists and dicts that nest 64 deep at most"
        ) from None


def _named(structure: Any, name: str, tensors: list[Tensor], found: dict[str, Tensor]) -> Any:
    """`structure` with a number of its own for each place of a tensor, which joins `found`."""
    if isinstance(structure, Other):
        return structure
    if isinstance(structure, int):
        while name in found:
            name += "_"
        found[name] = tensors[structure]
        return len(found) - 1
    kind, keys, children = structure
    labels = keys or getattr(kind, "_fields", range(len(children)))
    names = (f"{name}_{label}" if name else str(label) for label in labels)
    return Branch(kind, keys, tuple(_named(*pair, tensors, found) for pair in zip(children, names)))


def _positional_names(model: Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input_{n}" for n in range(len(names), count))][:count]


def _refs(tensors: dict[str, Tensor]) -> dict[str, Ref]:
    return {name: Ref(cell_of(x).buffer, x._spec, x._offset) for name, x in tensors.items()}


def _needed(nodes: list[Node], outputs: Sequence[Ref]) -> list[Node]:
    wanted: set[Buffer | None] = {ref.buffer for ref in outputs}
    kept = []
    for node in reversed(nodes):
        if any(ref.buffer in wanted for ref in node.outputs if ref):
            wanted.update(ref.buffer for ref in node.inputs if ref)
            wanted.update(ref.buffer.replaces for ref in node.outputs if ref)
            kept.append(node)
    return kept[::-1]


class Subject:
    def __init__(self, model: Module, example: Any) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"export_onnx: expected a Module, got {type(model).__name__}")
        self.model = model = getattr(model, "_orig_mod", model)
        self._by_keyword = isinstance(example, dict)
        if not self._by_keyword:
            arguments = example if type(example) is tuple else (example,)
            example = dict(zip(_positional_names(model, len(arguments)), arguments))
        structure, tensors = _flattened(example)
        self.inputs: dict[str, Tensor] = {}
        self._structure = _named(structure, "", tensors, self.inputs)
        if not self.inputs:
            raise TypeError("export_onnx: expected an example with at least one tensor, got none")
        for name, x in self.inputs.items():
            if not x.numel():
                raise ValueError(f"export_onnx: expected elements in {name}, got {list(x.shape)}")
        self.shapes: Shapes = tuple(x._spec.shape for x in self.inputs.values())
        self._arrays = [to_host("export_onnx", x) for x in self.inputs.values()]
        state = chain(model.named_buffers(), model.named_parameters())
        self.names = {x._cell: name for name, x in state}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with (
            evaluating(self.model),
            switched(grad_enabled=False, autocast=None),
            # What a model says about the sizes that it is tried at would only mislead.
            catch_warnings(action="ignore"),
        ):
            yield

    def _call(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """The results by name. What the call keeps on a module, a cached mask say, is undone."""
        spaces = [vars(module) for module in self.model.modules()]
        held = (x for space in spaces for x in space.values() if isinstance(x, dict | list | set))
        saved = [(each, copy(each)) for each in (*spaces, *held)]
        arguments = unflatten(self._structure, tensors)
        try:
            model = self.model
            result = model(**arguments) if self._by_keyword else model(*arguments.values())
        finally:
            for container, contents in saved:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
        structure, results = _flattened(result)
        has_names = getattr(structure, "keys", None) or hasattr(result, "_fields")
        found = dict(self.inputs)
        _named(structure, "" if has_names else "output", results, found)
        if not results:
            raise ExportError(f"expected the model to return tensors, got {type(result).__name__}")
        return {name: x for name, x in found.items() if name not in self.inputs}

    def trace(self, shapes: Shapes, hand_out: Callable[[Read, int], Any] | None = None) -> Traced:
        """Nothing is allocated or computed, so a large size costs no more than a small one.

        `hand_out` replaces each size that the user's code reads. Without it they are recorded.
        """
        reads: dict[Read, int] = {}
        with intercepting_reads(hand_out or reads.setdefault):
            return self._traced(shapes, reads)

    def _traced(self, shapes: Shapes, reads: dict[Read, int]) -> Traced:
        trace = Trace(graph := _Graph(), is_strict=True, is_symbolic=True)
        try:
            with switched(graph=graph, trace=trace, generator=Generator()):
                pairs = zip(self.inputs.items(), shapes)
                blanks = {name: empty(x._spec.like(shape)) for (name, x), shape in pairs}
                inputs = _refs(blanks)
                outputs = _refs(self._call(list(blanks.values())))
            del blanks
            self._refuse_state(trace, graph)
            nodes = _needed(graph.nodes(), list(outputs.values()))
            for buffer in [each for each, _ in graph.inputs] + [x.buffer for x in outputs.values()]:
                if buffer.graph is None:
                    materialised("export_onnx", buffer)
            return Traced(inputs, nodes, outputs, reads)
        except CompileError as error:
            raise ExportError(str(error).removeprefix("gl.compile: ")) from None
        finally:
            graph.forget()
            trace.undo()

    def _refuse_state(self, trace: Trace, graph: _Graph) -> None:
        for cell, initial in trace.cells.items():
            if cell.buffer is not initial:
                self._refuse_write(self.names.get(cell))
        if trace.preparations:
            self._refuse_write(None)
        if graph.live():
            gc.collect()
        for buffer in graph.live():
            problem = "a tensor from this line outlives the call; return it instead"
            raise Escaped(with_line(problem, graph.lines.get(buffer) or user_line()))

    @staticmethod
    def _refuse_write(name: str | None) -> None:
        change = f"writes to {name}" if name else "draws random numbers or writes to a kept tensor"
        raise ExportError(f"the model {change} in evaluation mode, and an ONNX graph has no state")

    def arrays(self, shapes: Shapes) -> list[np.ndarray]:
        """The example, cut or repeated along each axis. So ids stay ids and masks stay masks."""
        return [
            np.array(array[np.ix_(*(np.arange(to) % has for to, has in zip(shape, array.shape)))])
            for array, shape in zip(self._arrays, shapes)
        ]

    def run(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [from_host(a, x.dtype, x.device) for a, x in zip(arrays, self.inputs.values())]
        return {name: to_host("export_onnx", y) for name, y in self._call(tensors).items()}

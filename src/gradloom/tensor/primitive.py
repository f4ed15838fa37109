"""An op as one object: its shape rule, lowering, gradient, forward derivative and batching rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar

from gradloom.graph.spec import Spec
from gradloom.kernels.launch import Lowering
from gradloom.tensor.autograd.graph import GradNode, Saved, edge_of
from gradloom.tensor.batching import (
    Level,
    exposed,
    hidden,
    levels_of,
    live_levels,
)
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.dispatch import launch, snapshot
from gradloom.tensor.mode import mode, switched

# For each input, whether its gradient is wanted.
Needs = Sequence[Any]
# A gradient or a tangent for each input. None stands for zeros.
Grads = Sequence[Any]
Result = TypeVar("Result")


def prepared(prepare: Callable[..., Result]) -> Callable[..., Result]:
    """Caches the checks and shape rules of an op by its specs and options, as a step repeats them.

    An option that cannot be hashed, such as a list, goes past the cache.
    """
    cached = lru_cache(maxsize=4096, typed=True)(prepare)

    @wraps(prepare)
    def call(*args: Any) -> Result:
        try:
            return cached(*args)
        except TypeError:
            pass
        return prepare(*args)

    return call


def specs_of(op: str, *tensors: Tensor | None) -> list[Any]:
    """None stands for a tensor that is absent."""
    specs: list[Spec | None] = []
    for x in tensors:
        if x is not None and not isinstance(x, Tensor):
            require_tensor(op, x)
        specs.append(None if x is None else x._spec)
    return specs


class Primitive:
    """An op for operands of given specs. The constructor is its shape rule, and sets `specs`.

    It holds no tensors: the derivatives get theirs through `save`. They are written in ops, so
    that they can be batched and differentiated in turn. An absent input is None.
    """

    # What the user called.
    label: str
    lowering: Lowering
    # For the lowering, after the operands. They are hashable.
    attributes: tuple[Any, ...] = ()
    # Of the outputs, which are dense. None stands for one that is not wanted.
    specs: Sequence[Spec | None] = ()

    @cached_property
    def backward_label(self) -> str:
        return self.label if self.label.endswith("backward") else f"{self.label}_backward"

    def apply(self, *inputs: Any) -> Any:
        """The output, or a list of them, with history."""
        output = self.run(*inputs)
        return record(self, output, inputs) if mode.grad_enabled else output

    def run(self, *inputs: Any) -> Any:
        """As `apply`, without history."""
        if not (live_levels and (levels := levels_of(*inputs))):
            return self.forward(*inputs)
        level = levels[0]
        output = self.batch(*[None if x is None else exposed(x, level) for x in inputs])
        if isinstance(output, Tensor):
            return _as_examples(output, level, self.specs[0] if self.specs else None)
        specs = self.specs or [None] * len(output)
        return [y if y is None else _as_examples(y, level, spec) for y, spec in zip(output, specs)]

    def forward(self, *inputs: Any) -> Any:
        """Launch the kernels, for inputs that are not batched."""
        outputs = launch(self.label, self.lowering, self.attributes, inputs, self.specs)
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, needs: Needs, output: Any, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
        """The tensors that `vjp` and `jvp` take after their first arguments."""
        return ()

    def vjp(self, grad: Any, needs: Needs, *saved: Any) -> Grads:
        """The inputs' gradients. With several outputs `grad` is a list, with None for zeros.

        A result may be broadcast or of another floating type: the engine sums and casts it.
        """
        raise NotImplementedError(f"{self.label}: has no gradient")

    def jvp(self, tangents: Grads, *saved: Any) -> Any:
        """The output's tangent, or a list of them. The engine broadcasts and casts it."""
        raise NotImplementedError(f"{self.label}: has no forward derivative")

    def batch(self, *inputs: Any) -> Any:
        """`run` for a batch, which is the first axis of every input and output.

        An input that all examples share has a stride of 0 there. By default this is a loop.
        """
        size, outputs = next(len(x) for x in inputs if x is not None), list[Any]()
        for n in range(size):
            found = self.run(*[None if x is None else x[n] for x in inputs])
            results = [found] if isinstance(found, Tensor) else found
            outputs = outputs or [y if y is None else y.new_empty(size, *y.shape) for y in results]
            for output, y in zip(outputs, results):
                if y is not None:
                    output[n] = y
        if not size:
            raise RuntimeError(f"{self.label}: inside vmap, expected at least one example")
        return outputs[0] if isinstance(found, Tensor) else outputs

    def shared_vjp(self, place: int, grad: Any, gather: Callable[..., Tensor], *saved: Any) -> Any:
        """The gradient of an input that examples share, summed over them without making each one's.

        `gather(x)` has the examples as a first axis. None leaves the work to `vjp` and a sum.
        """
        return None


def _as_examples(output: Tensor, level: Level, spec: Spec | None) -> Tensor:
    """Contiguous if the shape rule says so, since `view` relies on that."""
    if spec is not None and spec.is_contiguous and not output._spec.is_contiguous:
        output = output.contiguous()
    return hidden(output, level)


class LinearOp(Primitive):
    """Linear in its first input, so it is its own forward derivative. The others are constants."""

    def save(self, needs: Needs, output: Any, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
        return inputs[1:]

    def jvp(self, tangents: Grads, *saved: Any) -> Any:
        return self.apply(tangents[0], *saved)


class ComposedOp(Primitive):
    """Its `forward` is written in other ops, which batch it, and yet it has its own derivatives."""

    def run(self, *inputs: Any) -> Any:
        enabled, mode.grad_enabled = mode.grad_enabled, False
        try:
            return self.forward(*inputs)
        finally:
            mode.grad_enabled = enabled


class IdentityOp(LinearOp):
    """A copy with a history of its own. Nothing is copied until either is written."""

    def __init__(self, label: str) -> None:
        self.label = label

    def run(self, x: Tensor) -> Tensor:
        return snapshot(x)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (grad,)

    def jvp(self, tangents: Grads) -> Tensor:
        return tangents[0]


def record(op: Primitive, output: Any, inputs: Sequence[Any], saved: Any = None) -> Any:
    """Give `output`, a tensor or a list of them, its history if it needs one, and return it.

    The node keeps `saved`, or else what `op.save` asks for.
    """
    edges: list[Any] = []
    tracked = False
    for x in inputs:
        if x is None:
            edges.append(None)
            continue
        if (base := x._base) is not None and base._node is not x._base_node:
            x._follow_base()
        if (parent := x._node) is None:
            edges.append(None)
        else:
            edges.append((parent, x._slot))
            tracked = True
    if not (tracked and mode.grad_enabled):
        return output
    if isinstance(output, Tensor):
        if not (spec := output._spec).dtype.is_inexact:
            return output
        node = output._node = GradNode(op, edges, (spec,))
        output._slot = 0
    else:
        node = GradNode(op, edges, [None if y is None else y._spec for y in output])
        node.several = True
        for slot, y in enumerate(output):
            if y is not None and y._spec.dtype.is_inexact:
                y._node, y._slot = node, slot
    if saved is None:
        saved = op.save(edges, output, inputs)
    if saved:
        kept = node.saved = []
        for x in saved:
            kept.append(None if x is None else Saved(x, node))
    if live_levels and type(op) is not Hide:
        outputs = output if node.several else (output,)
        if levels := levels_of(*inputs, *outputs, *saved):
            node.op = _OverExamples(op, levels, inputs, node.saved or ())
    return output


class Hide(LinearOp):
    """Into `vmap`: an alias whose first axis has become `level`."""

    label = "vmap"

    def __init__(self, level: Level) -> None:
        self.level = level

    def run(self, x: Tensor) -> Tensor:
        return hidden(x, self.level)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        if self.level in mode.transforms:
            raise RuntimeError(
                "grad: inside vmap, expected inputs from inside it, got a gradient that leaves it"
            )
        return (expose(grad, self.level),)


class _Expose(LinearOp):
    label = "vmap"

    def __init__(self, level: Level) -> None:
        self.level = level

    def run(self, x: Tensor) -> Tensor:
        return snapshot(exposed(x, self.level))

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (Hide(self.level).apply(grad),)

    def jvp(self, tangents: Grads) -> Tensor:
        return expose(tangents[0], self.level)


def expose(x: Tensor, level: Level) -> Tensor:
    """Out of `vmap`: the examples of `x` along a new first axis."""
    if level in levels_of(x):
        return _Expose(level).apply(x)
    return x.expand(level.size, *x._spec.shape)


class _OverExamples(Primitive):
    """What the graph holds in place of an op that ran inside `vmap`.

    Inside, each example has its own gradient, even of an input that they share. Once `vmap` has
    returned, that input's gradient is their sum. The saved tensors are kept with their batch
    exposed, so that `compile` and checkpoints meet only ordinary ones.
    """

    def __init__(
        self, op: Primitive, levels: list[Level], inputs: Sequence[Any], saved: Sequence[Any]
    ) -> None:
        self.op, self.label, self.levels = op, op.label, levels
        self.input_levels = [levels_of(x) for x in inputs]
        self.saved_levels = [levels_of(each and each.value) for each in saved]
        for each, its_levels in zip(saved, self.saved_levels):
            for level in reversed(its_levels):
                each.value = exposed(each.value, level)

    def _batched(self, saved: Sequence[Any]) -> list[Any]:
        tensors = []
        for x, levels in zip(saved, self.saved_levels):
            edge = edge_of(x)
            for level in levels:
                x = hidden(x, level)
            if edge is not None:
                x._node, x._slot = edge
            tensors.append(x)
        return tensors

    def _closed(self) -> list[Level]:
        return [level for level in self.levels if level not in mode.transforms]

    def vjp(self, grad: Any, needs: Needs, *saved: Any) -> Grads:
        tensors, closed = self._batched(saved), self._closed()
        if not closed:
            return self.op.vjp(grad, needs, *tensors)
        missing = [[each for each in closed if each not in has] for has in self.input_levels]
        sums = [
            self.op.shared_vjp(place, grad, _gathering(levels), *tensors)
            if need and levels
            else None
            for place, (need, levels) in enumerate(zip(needs, missing))
        ]
        needs = tuple(need and total is None for need, total in zip(needs, sums))
        with switched(transforms=(*mode.transforms, *closed)):
            grads = self.op.vjp(grad, needs, *tensors) if any(needs) else ()
        for place, (need, each, levels) in enumerate(zip(needs, grads, missing)):
            if need and each is not None:
                sums[place] = _gathering(levels)(each).sum(0) if levels else each
        return sums

    def jvp(self, tangents: Grads, *saved: Any) -> Any:
        with switched(transforms=(*mode.transforms, *self._closed())):
            return self.op.jvp(tangents, *self._batched(saved))


def _gathering(levels: list[Level]) -> Callable[[Tensor], Tensor]:
    def gather(x: Tensor) -> Tensor:
        for level in levels:
            x = expose(x, level)
        return x.flatten(0, len(levels) - 1)

    return gather

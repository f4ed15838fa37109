"""Ops whose backward is a kernel. All else about them follows from a definition in primitives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.tensor.autograd.linearization import Linearization
from gradloom.tensor.batching import levels_of, live_levels
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.primitive import Grads, Needs, Primitive, record


class FusedOp(Primitive):
    """`forward` returns a list: the differentiable outputs, and then what `backward` needs too.

    The definition gives higher derivatives and the forward one, and is what runs inside `vmap`.
    """

    # How many results are differentiable. With more than one, `backward` gets a list of gradients.
    output_count = 1

    def definition(self, *inputs: Any) -> Sequence[Any]:
        """The first results of `forward`, from primitives: all those that the caller uses."""
        raise NotImplementedError

    def backward(self, grad: Any, needs: Needs, *inputs_and_results: Any) -> Grads:
        """As `vjp`, by kernels. It is given the inputs, and then what `kept` returned."""
        raise NotImplementedError

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[self.output_count :]

    def apply(self, *inputs: Any) -> Any:
        if live_levels and levels_of(*inputs):
            return self.definition(*inputs)
        results = self.forward(*inputs)
        if mode.grad_enabled:
            output = results[0] if self.output_count == 1 else results[: self.output_count]
            record(self, output, inputs, (*inputs, *self.kept(results)))
        return results

    def _linearized(self, varies: Sequence[Any], inputs: Sequence[Any]) -> Linearization:
        def definition(*variables: Tensor) -> Sequence[Any]:
            remaining = iter(variables)
            operands = [next(remaining) if flag else x for flag, x in zip(varies, inputs)]
            return self.definition(*operands)[: self.output_count]

        return Linearization(definition, [x for flag, x in zip(varies, inputs) if flag])

    def vjp(self, grad: Any, needs: Needs, *saved: Any) -> Grads:
        grads = [grad] if self.output_count == 1 else grad
        if not (mode.grad_enabled or (live_levels and levels_of(*grads))):
            return self.backward(grad, needs, *saved)
        found = iter(self._linearized(needs, saved).vjp(grads))
        return [next(found) if need else None for need in needs]

    def jvp(self, tangents: Grads, *saved: Any) -> Any:
        linearized = self._linearized([each is not None for each in tangents], saved)
        found = linearized.jvp([each for each in tangents if each is not None])
        return found[0] if self.output_count == 1 else found

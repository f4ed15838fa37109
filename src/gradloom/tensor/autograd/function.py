"""Ops that bring their own backward: the user's `Function`, and the fused ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.tensor.autograd.engine import grad
from gradloom.tensor.autograd.graph import Rule, edge_of, record, tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.writes import filled


def record_fused(
    label: str,
    output: Any,
    inputs: Sequence[Tensor | None],
    kernel_rule: Rule,
    definition: Callable[..., Any],
    saved: Sequence[Tensor | None] = (),
) -> Any:
    """As `record`, for an op whose backward is a kernel, which cannot be differentiated.

    Backward calls `kernel_rule(grad, needs, *inputs, *saved)`. Under `create_graph=True` it
    differentiates `definition(*inputs)` instead: the same outputs, from primitives.
    """
    count = len(inputs)

    def rule(grads: Any, needs: tuple[bool, ...], *tensors: Any) -> Sequence[Tensor | None]:
        if not mode.grad_enabled:
            return kernel_rule(grads, needs, *tensors)
        # A history of its own for each input, in case one tensor was passed twice.
        originals = [x.view_as(x) if need else x for x, need in zip(tensors[:count], needs)]
        results = definition(*originals)
        pairs = [(results, grads)] if isinstance(results, Tensor) else zip(results, grads)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        if not used:
            return [None] * count
        outputs, seeds = zip(*used)
        wanted = [x for x, need in zip(originals, needs) if need]
        found = iter(grad(outputs, wanted, seeds, create_graph=True, materialize_grads=True))
        return [next(found) if need else None for need in needs]

    return record(label, output, inputs, rule, (*inputs, *saved))


class FunctionCtx:
    """What `forward` hands on to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._non_differentiable = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, an output that got no gradient passes None to `backward`, not zeros."""
        self._materialize_grads = value


class Function:
    """An op with a hand-written gradient. Define static `forward` and `backward`; call `apply`.

    `forward(ctx, *args)` runs without recording. `backward(ctx, *grads)` returns one gradient, or
    None, for each argument. If it is written in ops, it can be differentiated in turn.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        inputs = [arg if isinstance(arg, Tensor) else None for arg in args]
        ctx = FunctionCtx(tuple(edge_of(tensor) is not None for tensor in inputs))
        with switched(grad_enabled=False):
            if hasattr(cls, "setup_context"):
                cls.setup_context(ctx, args, result := cls.forward(*args))
            else:
                result = cls.forward(ctx, *args)
        if not tracks(*inputs):
            return result
        results = result if isinstance(result, tuple) else (result,)
        constants = set(map(id, ctx._non_differentiable))
        outputs = [
            snapshot(y) if isinstance(y, Tensor) and id(y) not in constants else None
            for y in results
        ]
        # Tensors leave `ctx` for the graph, which saves them by value and frees them in time.
        names = [name for name, value in vars(ctx).items() if isinstance(value, Tensor)]
        kept = [*(vars(ctx).pop(name) for name in names), *ctx.saved_tensors]
        ctx.saved_tensors = ctx._non_differentiable = ()
        new = {id(old): y for old, y in zip(results, outputs) if y is not None}
        new.update({id(x): x for x in inputs if x is not None})
        specs = [None if y is None else y._spec for y in outputs]
        rule = _user_rule(cls, ctx, names, specs)
        record(cls.__name__, outputs, inputs, rule, [new.get(id(x), x) for x in kept])
        results = tuple(old if y is None else y for old, y in zip(results, outputs))
        return results if isinstance(result, tuple) else results[0]


def _user_rule(function: type[Function], ctx: FunctionCtx, names: list[str], specs: Any) -> Rule:
    def rule(grads: Any, needs: tuple[bool, ...], *saved: Any) -> Sequence[Tensor | None]:
        # Snapshots, so that a backward which writes to its arguments harms nothing else.
        grads = [
            grad.clone()
            if grad is not None
            else filled(spec.like(), 0)
            if spec and ctx._materialize_grads
            else None
            for grad, spec in zip(grads, specs)
        ]
        vars(ctx).update(zip(names, saved), saved_tensors=saved[len(names) :])
        ctx.needs_input_grad = needs
        try:
            results = function.backward(ctx, *grads)
        finally:
            vars(ctx).update(dict.fromkeys(names), saved_tensors=())
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < len(needs) or any(extra is not None for extra in results[len(needs) :]):
            raise RuntimeError(
                f"{function.__name__}.backward: expected {len(needs)} gradients, got {len(results)}"
            )
        return results

    return rule

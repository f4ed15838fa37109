"""Ops whose derivatives the user writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.graph.formats import strided
from gradloom.tensor.autograd.graph import edge_of, tracks, with_history
from gradloom.tensor.batching import exposed, hidden, levels_of
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.writes import filled
from gradloom.tensor.primitive import Grads, IdentityOp, Needs, Primitive, record


class FunctionCtx:
    """What `forward` hands on to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._for_forward: tuple[Any, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        """The older name of `saved_tensors`."""
        return self.saved_tensors

    to_save = saved_variables

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Name the inputs that `forward` writes to and returns. They take the op as history."""
        self._dirty = inputs

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """What `jvp` finds in `saved_tensors`."""
        self._for_forward = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._non_differentiable = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, an output that got no gradient passes None to `backward`, not zeros."""
        self._materialize_grads = value


class Function:
    """An op with a hand-written gradient. Define static `forward` and `backward`; call `apply`.

    `forward(ctx, *args)` runs without recording. `backward(ctx, *grads)` returns one gradient, or
    None, for each argument. If it is written in ops, it can be differentiated in turn.

    Forward mode needs a static `jvp(ctx, *tangents)`. Inside `vmap`, `forward` and `backward` are
    batched as any function is. A static `vmap(info, in_dims, *args)`, which returns the outputs and
    their batch dimensions, takes the place of a `forward` that has a separate `setup_context`.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs or hasattr(cls, "setup_context"):
            args = _by_position(cls, args, kwargs)
        inputs = [arg if _is_dense(cls, arg) else None for arg in args]
        ctx = FunctionCtx(tuple(edge_of(tensor) is not None for tensor in inputs))
        with switched(grad_enabled=False):
            if hasattr(cls, "setup_context"):
                cls.setup_context(ctx, args, result := _batched_forward(cls, args))
            else:
                result = cls.forward(ctx, *args)
        if not tracks(*inputs):
            return result
        results = result if isinstance(result, tuple) else (result,)
        constants = set(map(id, ctx._non_differentiable))
        outputs = [
            snapshot(y) if id(y) not in constants and _is_dense(cls, y, True) else None
            for y in results
        ]
        # Tensors leave `ctx` for the graph, which saves them by value and frees them in time.
        names = [name for name, value in vars(ctx).items() if _is_dense(cls, value)]
        kept = [*(vars(ctx).pop(name) for name in names), *ctx.saved_tensors]
        count = len(kept)
        kept += ctx._for_forward if mode.transforms else ()
        dirty = set(map(id, ctx._dirty))
        ctx.saved_tensors = ctx._for_forward = ctx._non_differentiable = ctx._dirty = ()
        new = {id(old): y for old, y in zip(results, outputs) if y is not None}
        new.update({id(x): x for x in inputs if x is not None and id(x) not in dirty})
        op = _UserOp(cls, ctx, names, count, inputs, outputs)
        for place, x in enumerate(kept):
            if x is not None and not _is_dense(cls, x):
                op.sparse[place], kept[place] = x.clone(), None
        record(op, outputs, inputs, [new.get(id(x), x) for x in kept])
        results = tuple(
            old if y is None else old.copy_(y) if id(old) in dirty else y
            for old, y in zip(results, outputs)
        )
        return results if isinstance(result, tuple) else results[0]


def _is_dense(function: type, value: Any, is_output: bool = False) -> bool:
    """A sparse tensor has no place in the graph, so it can only be a constant."""
    if not isinstance(value, Tensor):
        return False
    if value.layout is not strided and (is_output or value.requires_grad):
        raise NotImplementedError(
            f"{function.__name__}.apply: a sparse tensor cannot have a gradient here; "
            "pass its indices and values"
        )
    return value.layout is strided


def _by_position(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """With the defaults filled in: `backward` returns a gradient for each."""
    skipped = () if hasattr(function, "setup_context") else (None,)
    bound = inspect.signature(function.forward).bind(*skipped, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"{function.__name__}.apply: forward cannot have keyword-only arguments")
    return bound.args[len(skipped) :]


class _DeadEnd(IdentityOp):
    def run(self, x: Tensor, *causes: Tensor) -> Tensor:
        return snapshot(x)

    def vjp(self, *_: Any) -> Grads:
        raise RuntimeError(f"{self.label} is once_differentiable, so it has no second derivative")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `backward` that is not written in ops. To differentiate it in turn raises."""

    @functools.wraps(fn)
    def backward(ctx: FunctionCtx, *grads: Any) -> Any:
        with switched(grad_enabled=False):
            result = fn(ctx, *grads)
        causes = [x for x in (*grads, *ctx.saved_tensors) if isinstance(x, Tensor)]
        results = result if isinstance(result, tuple) else (result,)
        if not tracks(*causes):
            return results
        end = _DeadEnd(fn.__qualname__)
        return tuple(y if y is None else end.apply(y, *causes) for y in results)

    return backward


class _VmapInfo:
    def __init__(self, batch_size: int, randomness: str) -> None:
        self.batch_size, self.randomness = batch_size, randomness


def _batched_forward(function: Any, args: Sequence[Any]) -> Any:
    """`function.forward(*args)` or, for batched arguments, its own rule for those."""
    levels = levels_of(*(x for x in args if isinstance(x, Tensor)))
    if not levels or not hasattr(function, "vmap"):
        return function.forward(*args)
    level = levels[0]
    in_dims = tuple(0 if isinstance(x, Tensor) and level in levels_of(x) else None for x in args)
    whole = [x if dim is None else exposed(x, level) for x, dim in zip(args, in_dims)]
    with switched(transforms=tuple(each for each in mode.transforms if each is not level)):
        result, out_dims = function.vmap(_VmapInfo(level.size, level.randomness), in_dims, *whole)
    results = result if isinstance(result, tuple) else (result,)
    dims = out_dims if isinstance(out_dims, tuple) else (out_dims,) * len(results)
    outputs = []
    for y, dim in zip(results, dims, strict=True):
        if dim is not None and y.shape[dim] != level.size:
            raise ValueError(
                f"{function.__name__}.vmap: expected {level.size} examples along dimension {dim}, "
                f"got shape {list(y.shape)}"
            )
        outputs.append(y if dim is None else hidden(y.movedim(dim, 0), level))
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _UserOp(Primitive):
    """One call of a `Function`.

    It saves the tensors that `ctx` has under `names`, then those for backward up to `count`, and
    then those for `jvp`.
    """

    def __init__(
        self,
        function: Any,
        ctx: FunctionCtx,
        names: list[str],
        count: int,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        self.function, self.label = function, function.__name__
        self.ctx, self.names, self.count = ctx, names, count
        self.input_specs = [None if x is None else x._spec for x in inputs]
        self.specs = [None if y is None else y._spec for y in outputs]
        # By their places among the saved tensors, which have None there.
        self.sparse: dict[int, Tensor] = {}

    def _restored(self, saved: Sequence[Any]) -> list[Any]:
        """Copies, so that a rule which writes to its arguments harms nothing else."""
        copies = [None if x is None else with_history(snapshot(x), edge_of(x)) for x in saved]
        for place, x in self.sparse.items():
            copies[place] = x.clone()
        return copies

    def _call(self, rule: Any, seeds: Grads, specs: Any, saved: Sequence[Any]) -> tuple[Any, ...]:
        seeds = [
            seed.clone()
            if seed is not None
            else filled(spec.like(), 0)
            if spec and self.ctx._materialize_grads
            else None
            for seed, spec in zip(seeds, specs)
        ]
        names, attributes = self.names, vars(self.ctx)
        attributes.update(zip(names, saved), saved_tensors=tuple(saved[len(names) :]))
        try:
            results = rule(self.ctx, *seeds)
        finally:
            attributes.update(dict.fromkeys(names), saved_tensors=())
        return results if isinstance(results, tuple) else (results,)

    def _backward(self) -> Any:
        if rule := getattr(self.function, "backward", None) or getattr(self.function, "vjp", None):
            return rule
        raise NotImplementedError(f"{self.label}: expected a static backward(ctx, *grads)")

    def vjp(self, grads: Grads, needs: Needs, *saved: Any) -> Grads:
        self.ctx.needs_input_grad = tuple(needs)
        results = self._call(
            self._backward(), grads, self.specs, self._restored(saved)[: self.count]
        )
        if len(results) < len(needs) or any(extra is not None for extra in results[len(needs) :]):
            raise RuntimeError(
                f"{self.label}.backward: expected {len(needs)} gradients, got {len(results)}"
            )
        return results

    def jvp(self, tangents: Grads, *saved: Any) -> Grads:
        if not hasattr(self.function, "jvp"):
            raise NotImplementedError(
                f"{self.label}: forward mode needs a static jvp(ctx, *tangents); "
                "define one, or use reverse mode"
            )
        copies = self._restored(saved)
        saved = *copies[: len(self.names)], *copies[self.count :]
        results = self._call(self.function.jvp, tangents, self.input_specs, saved)
        if len(results) != len(self.specs):
            raise RuntimeError(
                f"{self.label}.jvp: expected {len(self.specs)} tangents, got {len(results)}"
            )
        return results

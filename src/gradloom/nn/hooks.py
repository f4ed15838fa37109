"""Calling a module that has hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.primitive import Grads, Needs, Primitive

if TYPE_CHECKING:
    from gradloom.nn.module import Module

HookKind = Literal["before_forward", "after_forward", "before_backward", "after_backward"]
Gradients = tuple[Tensor | None, ...]


class Hook(NamedTuple):
    stage: HookKind
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


def _hooks(module: Module, stage: HookKind) -> list[Hook]:
    return [hook for hook in module._module_hooks.values() if hook.stage == stage]


def call_with_hooks(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def notify(hook: Hook, output: Any) -> Any:
        return hook.function(module, args, *[kwargs] * hook.with_kwargs, output)

    backward = _BackwardHooks(module)
    waiting, output = _hooks(module, "after_forward"), None
    try:
        for hook in _hooks(module, "before_forward"):
            changed = hook.function(module, args, *[kwargs] * hook.with_kwargs)
            if changed is not None and hook.with_kwargs:
                args, kwargs = changed
            elif changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        args = backward.watch_inputs(args)
        output = module.forward(*args, **kwargs)
        while waiting:
            if (changed := notify(waiting.pop(0), output)) is not None:
                output = changed
    except Exception:
        for hook in waiting:
            if hook.always_call:
                notify(hook, output)
        raise
    return backward.watch_output(output)


class _BackwardHooks:
    """Brackets one call with two identities, whose gradient rules run the hooks."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.before = _hooks(module, "before_backward")
        self.after = _hooks(module, "after_backward")
        self.input_count, self.inputs_tracked = 0, False
        self.grad_output: Gradients | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.after:
            return args
        watched = _through_identity(args, self._at_inputs)
        self.input_count, self.inputs_tracked = len(args), watched is not args
        return watched

    def watch_output(self, output: Any) -> Any:
        if not self.before and not self.after:
            return output
        if isinstance(output, Tensor):
            return _through_identity((output,), self._at_output)[0]
        if not isinstance(output, tuple):
            raise TypeError(
                f"{type(self.module).__name__}: a backward hook needs a Tensor or a tuple as "
                f"output, got {type(output).__name__}"
            )
        return getattr(output, "_make", tuple)(_through_identity(output, self._at_output))

    def _run(self, hooks: list[Hook], grads: Sequence[Tensor | None], *extra: Any) -> Gradients:
        for hook in hooks:
            if (changed := hook.function(self.module, tuple(grads), *extra)) is not None:
                if len(changed) != len(grads):
                    raise RuntimeError(
                        f"backward hook: expected {len(grads)} gradients, got {len(changed)}"
                    )
                grads = changed
        return tuple(grads)

    def _at_output(self, grads: list[Tensor | None], needs: Any) -> Gradients:
        grad_output = self._run(self.before, grads)
        if self.inputs_tracked:
            self.grad_output = grad_output
        else:
            self._run(self.after, [None] * self.input_count, grad_output)
        return grad_output

    def _at_inputs(self, grads: list[Tensor | None], needs: Any) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        return tuple(grads) if grad_output is None else self._run(self.after, grads, grad_output)


class _Watch(Primitive):
    """An identity that passes its gradients through `rule`."""

    label = "module_hook"

    def __init__(self, rule: Callable[..., Gradients]) -> None:
        self.rule = rule

    def run(self, *inputs: Any) -> list[Any]:
        return [None if x is None else snapshot(x) for x in inputs]

    def vjp(self, grads: Grads, needs: Needs) -> Grads:
        return self.rule(grads, needs)

    def jvp(self, tangents: Grads) -> Grads:
        return tangents


def _through_identity(values: tuple[Any, ...], rule: Callable[..., Gradients]) -> tuple[Any, ...]:
    tracked = [value if isinstance(value, Tensor) and tracks(value) else None for value in values]
    if all(tensor is None for tensor in tracked):
        return values
    copies = _Watch(rule).apply(*tracked)
    return tuple(value if copy is None else copy for value, copy in zip(values, copies))

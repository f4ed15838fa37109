"""The hooks around a module's call: its own, and those of all modules."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.autograd.handles import HookTable, RemovableHandle, add_hook
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.primitive import Grads, Needs, Primitive

Function = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]
CALL_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class hook_table:
    """Hooks by the id of their handle, under PyTorch's name. A module gets it when first asked."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: HookTables | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self.name in CALL_TABLES:
            module._intercept_calls()
        return vars(module).setdefault(self.name, OrderedDict())


class HookTables:
    _forward_pre_hooks = hook_table()
    _forward_pre_hooks_with_kwargs = hook_table()
    _forward_hooks = hook_table()
    _forward_hooks_with_kwargs = hook_table()
    _forward_hooks_always_called = hook_table()
    _backward_pre_hooks = hook_table()
    _backward_hooks = hook_table()
    _is_full_backward_hook: bool | None = None
    # False until a call may need more than `forward`, so that a plain call asks one question.
    _is_intercepted = False

    def _intercept_calls(self) -> None:
        vars(self)["_is_intercepted"] = True

    def register_forward_pre_hook(
        self, hook: Function, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return new arguments."""
        self._intercept_calls()
        marks = [self._forward_pre_hooks_with_kwargs] if with_kwargs else []
        return add_hook(self._forward_pre_hooks, hook, prepend, *marks)

    def register_forward_hook(
        self,
        hook: Function,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new output."""
        self._intercept_calls()
        marks = [self._forward_hooks_with_kwargs] if with_kwargs else []
        marks += [self._forward_hooks_always_called] if always_call else []
        return add_hook(self._forward_hooks, hook, prepend, *marks)

    def register_full_backward_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_output)` in backward. It may return a new `grad_output`."""
        self._intercept_calls()
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Function, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return a new `grad_input`."""
        self._intercept_calls()
        self._is_full_backward_hook = True
        return add_hook(self._backward_hooks, hook, prepend)

    def register_backward_hook(self, hook: Function) -> RemovableHandle:
        """The older name of `register_full_backward_hook`."""
        return self.register_full_backward_hook(hook)


class _GlobalHooks(HookTables):
    def _intercept_calls(self) -> None:
        Hooked._is_intercepted = True


class Hooked(HookTables):
    # They hang on the class because that is where `gl.compile` watches them.
    _global_hooks: ClassVar = _GlobalHooks()
    _registration_hooks: ClassVar[dict[str, HookTable]] = {
        table: OrderedDict() for table in ("_parameters", "_modules", "_buffers")
    }
    forward: Function

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        owners = self._global_hooks, self
        for owner in owners:
            if any(vars(owner).get(table) for table in CALL_TABLES):
                return _call_with_hooks(self, owners, args, kwargs)
        return self.forward(*args, **kwargs)


def _hooks(owners: Sequence[HookTables], table: str) -> list[tuple[HookTables, int, Function]]:
    return [(x, key, hook) for x in owners for key, hook in vars(x).get(table, {}).items()]


def _call_with_hooks(
    module: Hooked, owners: Sequence[HookTables], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    def notify(owner: HookTables, key: int, hook: Function) -> Any:
        with_kwargs = key in vars(owner).get("_forward_hooks_with_kwargs", ())
        return hook(module, args, *[kwargs] * with_kwargs, output)

    backward = _BackwardHooks(module, owners)
    waiting, output = None, None
    try:
        for owner, key, hook in _hooks(owners, "_forward_pre_hooks"):
            if key in vars(owner).get("_forward_pre_hooks_with_kwargs", ()):
                if (changed := hook(module, args, kwargs)) is not None:
                    args, kwargs = changed
            elif (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        args = backward.watch_inputs(args)
        output = module.forward(*args, **kwargs)
        waiting = _hooks(owners, "_forward_hooks")
        while waiting:
            if (changed := notify(*waiting.pop(0))) is not None:
                output = changed
    except Exception:
        for owner, key, hook in _hooks(owners, "_forward_hooks") if waiting is None else waiting:
            if key in owner._forward_hooks_always_called:
                notify(owner, key, hook)
        raise
    return backward.watch_output(output)


class Hook(NamedTuple):
    """An entry of `_module_hooks`, the one table that the first release's pickles have."""

    stage: str
    function: Function
    with_kwargs: bool = False
    always_call: bool = False

    def restore(self, module: Hooked, key: Any) -> None:
        when, direction = self.stage.split("_")
        table = f"_{direction}_pre_hooks" if when == "before" else f"_{direction}_hooks"
        names = [f"{table}_with_kwargs"] * self.with_kwargs
        names += [f"{table}_always_called"] * self.always_call
        hooks, *marks = (getattr(module, name) for name in (table, *names))
        vars(key).update(vars(add_hook(hooks, self.function, False, *marks)))


class _BackwardHooks:
    """Brackets one call with two identities, whose gradient rules run the hooks."""

    def __init__(self, module: Hooked, owners: Sequence[HookTables]) -> None:
        self.module = module
        self.before = [hook for *_, hook in _hooks(owners, "_backward_pre_hooks")]
        self.after = [hook for *_, hook in _hooks(owners, "_backward_hooks")]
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
            warnings.warn(
                f"{type(self.module).__name__}: a backward hook runs only for a Tensor or a tuple "
                f"as output, got {type(output).__name__}",
                stacklevel=5,
            )
            return output
        return getattr(output, "_make", tuple)(_through_identity(output, self._at_output))

    def _run(self, hooks: list[Function], grads: Sequence[Tensor | None], *extra: Any) -> Gradients:
        for hook in hooks:
            if (changed := hook(self.module, tuple(grads), *extra)) is not None:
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

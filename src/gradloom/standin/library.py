"""Operators that a program defines in Python, and calls through `torch.ops`.

What it registers for tracers (fake kernels, decompositions) is never needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import gradloom as gl
from gradloom.standin.lacking import lacking
from gradloom.standin.marks import unchanged

__all__ = [
    "Library", "custom_op", "define", "impl", "impl_abstract", "register_autograd", "register_fake",
    "register_kernel",
]  # fmt: skip

_ANY_DEVICE = (None, "", "default", "compositeimplicitautograd", "compositeexplicitautograd")


class Operator:
    def __init__(self, name: str, is_opaque: bool = False) -> None:
        self._name, self._is_opaque, self.default = name, is_opaque, self
        self._kernels: dict[str | None, Callable[..., Any]] = {}
        self._function: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None and not self._is_opaque:
            return self._run(*args, **kwargs)
        return (self._function or self._with_gradient(None, None)).apply(kwargs, *args)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        place = next((x.device.type for x in args if isinstance(x, gl.Tensor)), "cpu")
        kernel = self._kernels.get(place) or self._kernels.get(None)
        return (kernel or lacking(f"torch.ops.{self._name.replace('::', '.')}"))(*args, **kwargs)

    def _with_gradient(self, backward: Any, setup_context: Any) -> Any:
        def forward(ctx: Any, keywords: dict[str, Any], *args: Any) -> Any:
            output = self._run(*args, **keywords)
            if setup_context is not None:
                extra = {"keyword_only_inputs": keywords} if keywords else {}
                setup_context(ctx=ctx, inputs=args, output=output, **extra)
            return output

        def shifted(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            if backward is None:
                raise RuntimeError(f"{self._name} has no gradient; give it register_autograd")
            ctx.needs_input_grad = ctx.needs_input_grad[1:]
            found = backward(ctx, *grads)
            return None, *(found if isinstance(found, tuple) else (found,))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(shifted)}
        self._function = type(self._name, (gl.autograd.Function,), methods)
        return self._function

    def register_kernel(self, device_types: Any, fn: Any = None, /) -> Any:
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        for kind in device_types if isinstance(device_types, tuple | list) else [device_types]:
            kind = kind and kind.lower()
            self._kernels[None if kind in _ANY_DEVICE else kind] = fn
        return fn

    def register_autograd(self, backward: Any, /, *, setup_context: Any = None) -> None:
        self._with_gradient(backward, setup_context)

    register_fake = register_vmap = staticmethod(unchanged)


_operators: dict[str, Operator] = {}


def _named(op: str | Operator) -> Operator:
    return op if isinstance(op, Operator) else _operators.setdefault(op, Operator(op))


def custom_op(name: str, fn: Any = None, /, *, device_types: Any = None, **hints: Any) -> Any:
    if fn is None:
        return functools.partial(custom_op, name, device_types=device_types)
    operator = _operators[name] = Operator(name, is_opaque=True)
    operator.register_kernel(device_types, fn)
    return functools.update_wrapper(operator, fn)


def define(qualname: str, schema: str, **hints: Any) -> None:
    _named(qualname)


def register_kernel(op: Any, device_types: Any, func: Any = None, **hints: Any) -> Any:
    return _named(op).register_kernel(device_types, func)


def impl(qualname: Any, types: Any, func: Any = None, **hints: Any) -> Any:
    if isinstance(qualname, Library):
        return functools.partial(qualname.impl, types, dispatch_key=func or "")
    return register_kernel(qualname, types, func)


def register_autograd(
    op: Any, backward: Any, /, *, setup_context: Any = None, **hints: Any
) -> None:
    _named(op).register_autograd(backward, setup_context=setup_context)


def register_fake(op: Any, func: Any = None, /, **hints: Any) -> Any:
    return unchanged(func)


impl_abstract = register_fake


class Library:
    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key

    def define(self, schema: str, alias_analysis: str = "", **hints: Any) -> str:
        _named(f"{self.ns}::{(name := schema.partition('(')[0])}")
        return name

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **hints: Any) -> Any:
        if self.ns == "aten":
            raise NotImplementedError("torch.library: PyTorch's own operators cannot be replaced")
        op = op_name if isinstance(op_name, Operator) else f"{self.ns}::{op_name}"
        return register_kernel(op, dispatch_key or self.dispatch_key, fn)


class _Namespace:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if (operator := _operators.get(f"{self._name}::{name}")) is not None:
            return operator
        if self._name in ("aten", "prims", "quantized") and not name.startswith("__"):
            return lacking(f"torch.ops.{self._name}.{name}")
        raise AttributeError(f"torch.ops.{self._name} has no operator {name!r}")


class _Operators:
    def __getattr__(self, name: str) -> _Namespace:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Namespace(name)

    def load_library(self, path: str) -> None:
        # An OSError is how a package learns that its optional native part is unusable.
        raise OSError(f"{path} is built against PyTorch's own libraries, which are not loaded")


OPS = {"ops": _Operators()}

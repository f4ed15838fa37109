"""What `gl.compile` makes of a module."""

from __future__ import annotations

from functools import partial
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.compile.compiled import CompiledFunction, compiled


def is_compiled(module: object) -> bool:
    return hasattr(type(module), "_orig_mod")


@compiled.register
def compile_module(module: Module, **options: Any) -> Module:
    """A second handle on `module`, sharing all its attributes, whose calls are compiled."""
    module = getattr(module, "_orig_mod", module)
    function = CompiledFunction(module, **options)

    # A subclass, so that indexing, iteration and `isinstance` work as they do on the original.
    class Compiled(type(module)):  # type: ignore[misc]
        __slots__ = ("_compiled", "_orig_mod")

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._compiled(*args, **kwargs)

        def explain(self) -> str:
            return self._compiled.explain()

        def __copy__(self) -> Module:
            return compile_module(self._orig_mod.__copy__(), **options)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return partial(compile_module, **options), (self._orig_mod,)

    Compiled.__name__ = Compiled.__qualname__ = type(module).__name__
    handle = object.__new__(Compiled)
    for name, value in {
        "__dict__": vars(module),
        "_compiled": function,
        "_orig_mod": module,
    }.items():
        object.__setattr__(handle, name, value)
    return handle

"""A module's tensor as a function of the tensors that are trained."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from gradloom.nn.containers import ModuleDict, ModuleList
from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor, kind_of
from gradloom.tensor.mode import no_grad

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]

AnyModule = TypeVar("AnyModule", bound=Module)


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _require_alike(role: str, value: Any, model: Tensor) -> None:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (model.shape, model.dtype):
        got = (
            f"{list(value.shape)} of {value.dtype}" if isinstance(value, Tensor) else kind_of(value)
        )
        raise ValueError(
            f"register_parametrization: expected {role} of {list(model.shape)} of {model.dtype}, "
            f"got {got}; pass unsafe=True if that is meant"
        )


class ParametrizationList(ModuleList):
    """The parametrizations of one tensor, in the order they apply, and what they start from.

    That is `original` or, if the first one's `right_inverse` gives several, `original0` and so on.
    """

    # The values that `cached` holds, by the id of the list. None outside it.
    _cache: dict[int, Tensor] | None = None

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not len(modules):
            raise ValueError("ParametrizationList: expected at least one module")
        super().__init__(modules)
        self.unsafe, before = unsafe, original.detach().clone()
        with no_grad():
            start = original
            for module in reversed(list(self)):
                # One that cannot be inverted starts from the tensor as it is.
                with suppress(NotImplementedError):
                    start = getattr(module, "right_inverse", lambda same: same)(start)
        self.is_tensor = isinstance(start, Tensor)
        parts = self._parts(start)
        self.ntensors = len(parts)
        if self.is_tensor:
            # The same object, which an optimizer may already hold.
            original.data = start
            _register(self, "original", original)
        for name, part in zip(self._names(), () if self.is_tensor else parts):
            part = Parameter(part, False) if isinstance(original, Parameter) else part
            _register(self, name, part.requires_grad_(original.requires_grad))
        if not unsafe:
            _require_alike("a result", self(), before)

    def _parts(self, start: Any) -> Sequence[Tensor]:
        parts = [start] if isinstance(start, Tensor) else start
        if not isinstance(parts, Sequence) or not all(isinstance(x, Tensor) for x in parts):
            raise ValueError(f"right_inverse: expected one or more tensors, got {kind_of(start)}")
        return parts

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{n}" for n in range(self.ntensors)]

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that the result is `value`."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"{module._get_name()} needs a right_inverse to be assigned to")
            value = module.right_inverse(value)
        originals, parts = [getattr(self, name) for name in self._names()], self._parts(value)
        if (expected := [x.dtype for x in originals]) != (got := [x.dtype for x in parts]):
            raise ValueError(f"right_inverse: expected tensors of {expected}, got {got}")
        for original, part in zip(originals, parts):
            if original.shape == part.shape:
                original.copy_(part)
            else:
                original.data = part

    def forward(self) -> Tensor:
        # Named first, so that a trace sees which attributes are read.
        names, (first, *others) = self._names(), self
        value = first(*[getattr(self, name) for name in names])
        for module in others:
            value = module(value)
        return value


@contextmanager
def cached() -> Iterator[None]:
    """Inside, each parametrized tensor is computed once, however often it is read."""
    outer = ParametrizationList._cache
    ParametrizationList._cache = {} if outer is None else outer
    try:
        yield
    finally:
        ParametrizationList._cache = outer


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        steps = module.parametrizations[name]
        if (cache := steps._cache) is None:
            return steps()
        if id(steps) not in cache:
            cache[id(steps)] = steps()
        return cache[id(steps)]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def _renew_class(module: Module) -> None:
    """A subclass with a property for each tensor. Copies share a class, so none is ever edited."""
    base, names = type_before_parametrizations(module), list(module.parametrizations)
    members = {"_unparametrized": base, "__module__": __name__} | {n: _computed(n) for n in names}
    kind = type(f"Parametrized{base.__name__}", (base,), members) if names else base
    object.__setattr__(module, "__class__", kind)
    if not names:
        del module.parametrizations


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the tensor of that name, or without one any tensor, has a parametrization."""
    found = getattr(module, "parametrizations", None)
    return isinstance(found, ModuleDict) and (tensor_name in found if tensor_name else bool(found))


def type_before_parametrizations(module: Module) -> type:
    """The class that the module was made with."""
    return vars(type(module)).get("_unparametrized", type(module))


def register_parametrization(
    module: AnyModule, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> AnyModule:
    """From now on, reading that tensor of `module` gives `parametrization(tensor)`.

    If `parametrization` has a `right_inverse`, that sets the starting point, and the tensor can be
    assigned to. Unless `unsafe`, the shape and the type must stay the same.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            value = getattr(module, tensor_name)
            _require_alike("a result", result := parametrization(value), value)
            with suppress(NotImplementedError):
                inverse = getattr(parametrization, "right_inverse", lambda same: same)(result)
                _require_alike("a right_inverse", inverse, value)
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if (original := (module._parameters | module._buffers).get(tensor_name)) is None:
        raise ValueError(
            f"register_parametrization: {module._get_name()} has no parameter or buffer "
            f"{tensor_name!r}"
        )
    steps = ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    _renew_class(module)
    return module


def remove_parametrizations(
    module: AnyModule, tensor_name: str, leave_parametrized: bool = True
) -> AnyModule:
    """Make it a plain tensor again: its present value, or the original one."""
    op = "remove_parametrizations"
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{op}: {module._get_name()}.{tensor_name} has no parametrization")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        plain = steps.original
        if leave_parametrized:
            with no_grad():
                plain.data = getattr(module, tensor_name)
    elif leave_parametrized:
        plain = getattr(module, tensor_name)
        plain = Parameter(plain) if plain.requires_grad else plain
    else:
        raise ValueError(f"{op}: {tensor_name} has several originals, so it must stay parametrized")
    del module.parametrizations[tensor_name]
    _renew_class(module)
    _register(module, tensor_name, plain)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: AnyModule, tensor_name: str | None = None
) -> AnyModule:
    """Give `to_module` the same parametrizations and originals, for one tensor or for all."""
    if not is_parametrized(from_module):
        return to_module
    for name in [tensor_name] if tensor_name else list(from_module.parametrizations):
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for step in (steps := from_module.parametrizations[name]):
            register_parametrization(to_module, name, step)
        for original in steps._names():
            setattr(to_module.parametrizations[name], original, getattr(steps, original))
    return to_module

"""Weight and spectral normalisation: the arithmetic, and the older form, which is a hook."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor, axis_of
from gradloom.tensor.mode import no_grad

AnyModule = TypeVar("AnyModule", bound=Module)


def tensor_named(op: str, module: Module, name: str) -> Tensor:
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise ValueError(f"{op}: {module._get_name()} has no tensor {name!r}")
    return tensor


def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """A norm for each index of `dim`, shaped to broadcast with `v`. For -1, one norm of all."""
    if dim == -1:
        return v.flatten().norm(pow)
    dim = axis_of("norm_except_dim", dim, v.ndim)
    others = [axis for axis in range(v.ndim) if axis != dim]
    return v.norm(pow, others, True) if others else v.abs()


def with_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / norm_except_dim(v, 2, dim))


def unit(vector: Tensor, eps: float) -> Tensor:
    return vector / vector.norm().clamp(min=eps)


def output_axis(module: Module, dim: int | None) -> int:
    """A transposed convolution has its outputs second."""
    return int(getattr(module, "transposed", False) is True) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def first_vectors(matrix: Tensor, iterations: int, eps: float) -> list[Tensor]:
    if iterations <= 0:
        raise ValueError(f"spectral_norm: expected positive n_power_iterations, got {iterations}")
    return [unit(matrix.detach().new_empty(size).normal_(), eps) for size in matrix.shape]


@no_grad()
def power_iteration(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Move `right` and then `left`, in place, towards the first singular vectors."""
    for _ in range(count):
        right.copy_(unit(left @ matrix, eps))
        left.copy_(unit(matrix @ right, eps))


class Recomputing:
    """A hook that sets the attribute `name` of its module before each call."""

    # Of the members that it computes the attribute from, the endings of the names.
    _endings: ClassVar[tuple[str, ...]]
    name: str

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    def _members(self, module: Module) -> list[Tensor]:
        # Named first, so that a trace sees which attributes are read.
        names = [f"{self.name}_{ending}" for ending in self._endings]
        return [getattr(module, name) for name in names]

    @classmethod
    def _key_in(cls, module: Module, name: str) -> int | None:
        hooks = module._forward_pre_hooks.items()
        return next((key for key, x in hooks if isinstance(x, cls) and x.name == name), None)

    @classmethod
    def _take_weight(cls, op: str, module: Module, name: str) -> Parameter:
        if cls._key_in(module, name) is not None:
            raise RuntimeError(f"{op}: {module._get_name()}.{name} has it already")
        if (weight := module._parameters.get(name)) is None or not weight.numel():
            raise ValueError(f"{op}: {module._get_name()} has no parameter {name!r} with values")
        return weight

    @classmethod
    def _remove(cls, op: str, module: Module, name: str) -> None:
        if (key := cls._key_in(module, name)) is None:
            raise ValueError(f"{op}: {module._get_name()}.{name} does not have it")
        module._forward_pre_hooks.pop(key).remove(module)

    def _replace(self, module: Module, weight: Tensor) -> None:
        for ending in self._endings:
            delattr(module, f"{self.name}_{ending}")
        setattr(module, self.name, Parameter(weight.detach()))


class WeightNorm(Recomputing):
    _endings = ("v", "g")

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def compute_weight(self, module: Module) -> Tensor:
        v, g = self._members(module)
        return with_norm(v, g, self.dim)

    def remove(self, module: Module) -> None:
        self._replace(module, self.compute_weight(module))


class SpectralNorm(Recomputing):
    _endings = ("orig", "u", "v")

    def __init__(
        self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        self.name, self.n_power_iterations, self.dim, self.eps = name, n_power_iterations, dim, eps

    def compute_weight(self, module: Module, do_power_iteration: bool | None = None) -> Tensor:
        weight, u, v = self._members(module)
        matrix = as_matrix(weight, self.dim)
        if module.training if do_power_iteration is None else do_power_iteration:
            power_iteration(matrix, u, v, self.n_power_iterations, self.eps)
        return weight / u.dot(matrix @ v)

    def remove(self, module: Module) -> None:
        self._replace(module, self.compute_weight(module, False))


def weight_norm(module: AnyModule, name: str = "weight", dim: int | None = 0) -> AnyModule:
    """As `parametrizations.weight_norm`, with the parameters `weight_g` and `weight_v`."""
    weight, hook = WeightNorm._take_weight("weight_norm", module, name), WeightNorm(name, dim)
    norm = norm_except_dim(weight.detach(), 2, hook.dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(norm))
    module.register_parameter(f"{name}_v", Parameter(weight.detach()))
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def remove_weight_norm(module: AnyModule, name: str = "weight") -> AnyModule:
    """Undo `weight_norm`, and leave the present value as a parameter."""
    WeightNorm._remove("remove_weight_norm", module, name)
    return module


def spectral_norm(
    module: AnyModule,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> AnyModule:
    """As `parametrizations.spectral_norm`, with `weight_orig`, `weight_u` and `weight_v`."""
    weight, dim = SpectralNorm._take_weight("spectral_norm", module, name), output_axis(module, dim)
    vectors = first_vectors(as_matrix(weight, dim), n_power_iterations, eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    # An alias, so that initialising the attribute initialises the parameter.
    setattr(module, name, weight.detach())
    for ending, vector in zip("uv", vectors):
        module.register_buffer(f"{name}_{ending}", vector)
    module.register_forward_pre_hook(SpectralNorm(name, n_power_iterations, dim, eps))
    return module


def remove_spectral_norm(module: AnyModule, name: str = "weight") -> AnyModule:
    """Undo `spectral_norm`, and leave the present value as a parameter."""
    SpectralNorm._remove("remove_spectral_norm", module, name)
    return module

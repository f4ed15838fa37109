"""Pruning: a parameter becomes `name_orig` times the buffer `name_mask`, before each call.

An `amount` is a count or, if it is a float, a share of what has not been pruned yet.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from typing import Any

from gradloom.nn.module import Module
from gradloom.nn.utils.parametrize import AnyModule
from gradloom.nn.utils.rescaling import tensor_named
from gradloom.tensor.core import Tensor, axis_of
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.joining import cat

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured",
    "PruningContainer", "RandomStructured", "RandomUnstructured", "custom_from_mask",
    "global_unstructured", "identity", "is_pruned", "l1_unstructured", "ln_structured",
    "random_structured", "random_unstructured", "remove",
]  # fmt: skip


class BasePruningMethod:
    """A way to prune, and the hook that applies its mask. A subclass defines `compute_mask`.

    `PRUNING_TYPE` says what that is shown of a tensor that is partly pruned already: the elements
    left ("unstructured"), the slices left along `dim` ("structured"), or all of it ("global").
    """

    PRUNING_TYPE: str
    _tensor_name: str

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask` with further zeros, given the importance `t` of each element."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute_mask()")

    def apply_mask(self, module: Module) -> Tensor:
        names = f"{self._tensor_name}_orig", f"{self._tensor_name}_mask"
        original, mask = (getattr(module, name) for name in names)
        return mask.to(original.dtype) * original

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Any = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune that parameter of `module` with `cls(*args, **kwargs)`, and return the hook."""
        method, key = cls(*args, **kwargs), _key_of(module, name)
        method._tensor_name, tensor = name, tensor_named("prune", module, name)
        if key is not None:
            earlier = module._forward_pre_hooks[key]
            method = PruningContainer(*getattr(earlier, "_pruning_methods", [earlier]), method)
        before = None if key is None else getattr(module, f"{name}_mask")
        mask = method._mask(tensor, before, importance_scores)
        if key is None:
            delattr(module, name)
            module.register_parameter(f"{name}_orig", tensor)  # type: ignore[arg-type]
        else:
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    @no_grad()
    def _mask(self, t: Tensor, mask: Tensor | None, scores: Tensor | None) -> Tensor:
        if scores is not None and scores.shape != t.shape:
            raise ValueError(f"prune: expected scores of {list(t.shape)}, got {list(scores.shape)}")
        mask = t.new_ones(t.shape) if mask is None else mask.clone()
        return self.compute_mask(t if scores is None else scores, default_mask=mask)

    def prune(self, t: Tensor, default_mask: Any = None, importance_scores: Any = None) -> Tensor:
        """`t` with the elements that this method picks set to zero."""
        return t * self._mask(t, default_mask, importance_scores)

    def remove(self, module: Module) -> None:
        name, pruned = self._tensor_name, self.apply_mask(module)
        original = getattr(module, f"{name}_orig")
        original.data = pruned
        delattr(module, f"{name}_orig")
        delattr(module, f"{name}_mask")
        setattr(module, name, original)


def _key_of(module: Module, name: str) -> int | None:
    hooks = module._forward_pre_hooks.items()
    pruning = ((key, hook) for key, hook in hooks if isinstance(hook, BasePruningMethod))
    return next((key for key, hook in pruning if hook._tensor_name == name), None)


class PruningContainer(BasePruningMethod):
    """The methods that one tensor has been through. The last prunes what the others have left."""

    def __init__(self, *methods: BasePruningMethod) -> None:
        self._pruning_methods: tuple[Any, ...] = ()
        for method in methods:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        self._pruning_methods += (method,)
        self._tensor_name = getattr(method, "_tensor_name", "")

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._pruning_methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        method, mask = self._pruning_methods[-1], default_mask.to(t.dtype, copy=True)
        left: Any = ...
        if method.PRUNING_TYPE == "unstructured":
            left = mask == 1
        elif method.PRUNING_TYPE == "structured":
            dim = axis_of("prune", method.dim, t.ndim)
            left = (*[slice(None)] * dim, (_slices(mask, dim) != 0).any(1))
        elif method.PRUNING_TYPE != "global":
            raise ValueError(f"prune: got the unknown PRUNING_TYPE {method.PRUNING_TYPE!r}")
        mask[left] = method.compute_mask(t[left], default_mask=mask[left]).to(mask.dtype)
        return mask


def _slices(t: Tensor, dim: int) -> Tensor:
    if t.ndim < 2:
        raise ValueError(f"prune: structured pruning needs two dimensions, got {list(t.shape)}")
    return t.movedim(dim, 0).flatten(1)


class _ByAmount(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, Real):
            raise TypeError(f"prune: expected a number as amount, got {type(amount).__name__}")
        if not (amount >= 0 and (isinstance(amount, Integral) or amount <= 1)):
            raise ValueError(f"prune: expected a count or a share in [0, 1], got {amount}")
        self.amount: Any = amount

    def _kept(self, scores: Tensor) -> Tensor:
        """Ones, with zeros for the lowest of the vector `scores`."""
        count: Any = self.amount if isinstance(self.amount, Integral) else self.amount * len(scores)
        if (count := round(count)) > len(scores):
            raise ValueError(f"prune: expected an amount of at most {len(scores)}, got {count}")
        kept = scores.new_ones(len(scores))
        kept[scores.argsort()[:count]] = 0
        return kept


class L1Unstructured(_ByAmount):
    """Prunes the elements that are nearest to zero."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * self._kept(t.abs().flatten()).reshape(t.shape).to(default_mask.dtype)


class RandomUnstructured(L1Unstructured):
    """Prunes elements at random."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return super().compute_mask(t.float().clone().uniform_(), default_mask)


class LnStructured(_ByAmount):
    """Prunes the slices along `dim` that have the smallest `n`-norm."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        kept = self._kept(_slices(t, self.dim).norm(self.n, 1)).to(default_mask.dtype)
        return (default_mask.movedim(self.dim, -1) * kept).movedim(-1, self.dim)


class RandomStructured(LnStructured):
    """Prunes slices along `dim` at random."""

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount, 1, dim)

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return super().compute_mask(t.float().clone().uniform_(), default_mask)


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    """Prunes where `mask` is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != t.shape:
            raise ValueError(
                f"prune: expected a mask of {list(t.shape)}, got {list(self.mask.shape)}"
            )
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: AnyModule, name: str) -> AnyModule:
    """Give the parameter a mask of ones, as loading a pruned model needs."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: AnyModule, name: str, amount: float) -> AnyModule:
    """Prune with `RandomUnstructured`."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: AnyModule, name: str, amount: float, importance_scores: Tensor | None = None
) -> AnyModule:
    """Prune with `L1Unstructured`."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: AnyModule, name: str, amount: float, dim: int) -> AnyModule:
    """Prune with `RandomStructured`."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: AnyModule,
    name: str,
    amount: float,
    n: Any,
    dim: int,
    importance_scores: Tensor | None = None,
) -> AnyModule:
    """Prune with `LnStructured`."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: AnyModule, name: str, mask: Tensor) -> AnyModule:
    """Prune with `CustomFromMask`."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: dict[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune all of `parameters` as one vector, with `pruning_method(**kwargs)`."""
    if (method := pruning_method(**kwargs)).PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured: got a method that is {method.PRUNING_TYPE}")
    places, given = list(parameters), importance_scores or {}
    scores = [given.get((module, name), getattr(module, name)).detach() for module, name in places]
    masks = [
        getattr(m, f"{name}_mask", x.new_ones(x.shape)) for (m, name), x in zip(places, scores)
    ]
    joined = (cat([x.flatten() for x in each]) for each in (scores, masks))
    parts = PruningContainer(method).compute_mask(*joined).split([x.numel() for x in scores])
    for (module, name), part, x in zip(places, parts, scores):
        custom_from_mask(module, name, part.reshape(x.shape))


def remove(module: AnyModule, name: str) -> AnyModule:
    """Make the pruning permanent: the parameter takes the zeros, and the mask and hook go."""
    if (key := _key_of(module, name)) is None:
        raise ValueError(f"prune.remove: {module._get_name()}.{name} is not pruned")
    module._forward_pre_hooks.pop(key).remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Whether any parameter of `module`, or of one under it, has a mask."""
    tables = (vars(each).get("_forward_pre_hooks", {}) for each in module.modules())
    return any(isinstance(hook, BasePruningMethod) for table in tables for hook in table.values())

"""Low-rank adaptation: freeze a model, and train a small correction to its linear layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import gradloom.nn.functional as F
from gradloom import nn
from gradloom.nn.parameter import shard_of
from gradloom.parallel.linear import ColumnParallelLinear, RowParallelLinear
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import no_grad

LinearLayer = nn.Linear | ColumnParallelLinear | RowParallelLinear
Model = TypeVar("Model", bound=nn.Module)


class LoRA(nn.Module):
    """`base(x) + scale * x @ lora_A.T @ lora_B.T`. `lora_B` starts at zero."""

    def __init__(self, base: LinearLayer, rank: int, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.out_features, self.in_features = base.out_features, base.in_features
        self.lora_A = nn.Parameter(base.weight.new_empty(rank, base.weight.shape[1]))
        self.lora_B = nn.Parameter(base.weight.new_zeros(len(base.weight), rank))
        if (shard := shard_of(base.weight)) is not None:
            # The factor that has the axis along which the layer is cut is cut with it.
            shard.mark(self.lora_A if shard.axis else self.lora_B)
        nn.init.kaiming_uniform_(self.lora_A, a=math.sqrt(5))
        self.train(base.training)

    def forward(self, input: Tensor) -> Tensor:
        base = self.base
        down = base._times if isinstance(base, RowParallelLinear) else F.linear
        up = base._times if isinstance(base, ColumnParallelLinear) else F.linear
        return base(input) + up(down(input, self.lora_A) * self.scale, self.lora_B)

    @property
    def weight(self) -> Tensor:
        """The corrected matrix, for a parent that reads its layer and does not call it."""
        return self.base.weight + (self.lora_B * self.scale) @ self.lora_A

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def merged(self) -> LinearLayer:
        # A new parameter, because the old one may be tied to a layer that has no adapter.
        with no_grad():
            self.base.weight = nn.Parameter(self.weight, self.base.weight.requires_grad)
        return self.base

    def extra_repr(self) -> str:
        return f"rank={len(self.lora_A)}, scale={self.scale:g}"


def add_lora(
    model: Model,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
) -> Model:
    """Freeze `model` and give its `Linear` layers trainable adapters of `rank`, in place.

    A layer's weight becomes `W + alpha / rank * B @ A`, where `alpha` is `rank` by default and `B`
    starts at zero. `targets` picks layers by the ends of their names, such as `["c_attn"]`.
    """
    if not hasattr(rank, "__index__") or rank < 1:
        raise ValueError(f"add_lora: expected rank to be a positive integer, got {rank!r}")
    if alpha is not None and not 0 < alpha < math.inf:
        raise ValueError(f"add_lora: expected a positive, finite alpha, got {alpha}")
    if any(isinstance(module, LoRA) for module in model.modules()):
        raise ValueError("add_lora: the model has adapters already; call merge_lora first")
    linears = {
        f".{name}": module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and isinstance(module, LinearLayer)
    }
    ends = [targets] if isinstance(targets, str) else list(() if targets is None else targets)
    for end in ends:
        if not any(name.endswith(f".{end}") for name in linears):
            raise ValueError(f"add_lora: {type(model).__name__} has no Linear named {end!r}")
    suffixes = "" if targets is None else tuple(f".{end}" for end in ends)
    if not (chosen := [layer for name, layer in linears.items() if name.endswith(suffixes)]):
        raise ValueError(f"add_lora: expected a Linear to adapt within {type(model).__name__}")
    scale = 1.0 if alpha is None else alpha / rank
    _replace(model, chosen, lambda layer: LoRA(layer, rank, scale))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith((".lora_A", ".lora_B")))
        # An optimizer would go on applying a gradient from before.
        parameter.grad = None
    return model


def merge_lora(model: Model) -> Model:
    """Fold each adapter into its layer's weight and remove it, in place. The model stays frozen."""
    _replace(model, [each for each in model.modules() if isinstance(each, LoRA)], LoRA.merged)
    return model


def _replace(root: nn.Module, old: list[Model], make: Callable[[Model], nn.Module]) -> None:
    """A layer that has several parents stays shared among them."""
    new: dict[nn.Module | None, nn.Module] = {layer: make(layer) for layer in dict.fromkeys(old)}
    for parent in list(root.modules()):
        for name, child in list(parent._modules.items()):
            if child in new:
                setattr(parent, name, new[child])

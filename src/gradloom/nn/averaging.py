"""A running average of a model's weights. `optim.swa_utils` offers it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradloom.nn.module import Module
from gradloom.nn.norms import _BatchNorm
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.creation import tensor

Average = Callable[[Tensor, Tensor, Any], Tensor]
AverageInPlace = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that gives every update the same weight."""
    return lambda average, value, count: average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` for `decay * average + (1 - decay) * value`."""
    if not 0 <= decay <= 1:
        raise ValueError(f"get_ema_avg_fn: expected a decay in [0, 1], got {decay}")
    return lambda average, value, count: decay * average + (1 - decay) * value


def _in_place(function: Average) -> AverageInPlace:
    @no_grad()
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Any) -> None:
        for average, value in zip(averages, values):
            average.copy_(function(average, value, count))

    return update


def get_swa_multi_avg_fn() -> AverageInPlace:
    """`get_swa_avg_fn` as a `multi_avg_fn`, which updates a list in place."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """`get_ema_avg_fn` as a `multi_avg_fn`, which updates a list in place."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose weights are the average of those it has been shown.

    The average is the plain mean, or `avg_fn(average, value, count)`. Buffers are averaged with
    `use_buffers`, and are otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: expected avg_fn or multi_avg_fn, got both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the present weights of `model` into the average."""
        averaged: list[tuple[Tensor, Tensor]] = list(
            zip(self.module.parameters(), model.parameters())
        )
        copied = list(zip(self.module.buffers(), model.buffers()))
        if self.use_buffers:
            averaged, copied = averaged + copied, []
        update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
        groups: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for own, other in averaged:
            pair = own.detach(), other.detach().to(own.device)
            groups.setdefault((own.device, own.dtype), []).append(pair)
        for (device, _), pairs in groups.items():
            count = self.n_averaged.to(device)
            update([own for own, _ in pairs], [other for _, other in pairs], count)
            # The first update is a copy. Choosing that on the device keeps a step replayable.
            for own, other in pairs:
                own.copy_(other.where(count == 0, own))
        for own, other in copied:
            own.copy_(other)
        self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Estimate the running statistics of the batch norms anew, as means over `loader`."""
    norms: Any = [each for each in model.modules() if isinstance(each, _BatchNorm)]
    if not norms:
        return
    momenta, was_training = [each.momentum for each in norms], model.training
    try:
        for each in norms:
            each.reset_running_stats()
            each.momentum = None
        model.train()
        for batch in loader:
            batch = batch[0] if isinstance(batch, list | tuple) else batch
            model(batch if device is None else batch.to(device))
    finally:
        for each, momentum in zip(norms, momenta):
            each.momentum = momentum
        model.train(was_training)

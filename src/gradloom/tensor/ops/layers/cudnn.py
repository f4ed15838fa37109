"""A stack of recurrent layers on cuDNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.backends import backends
from gradloom.backends import cudnn as switches
from gradloom.backends.cuda.cudnn import Stack
from gradloom.backends.cuda.recurrent import lower_backward, lower_forward, lower_pack, words_for
from gradloom.graph.dtypes import bfloat16, float32, int64
from gradloom.graph.scalar import ceil_div
from gradloom.kernels.recurrent import RecurrentCell
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.compile.trace import guard
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.layers.recurrent import portable_layers
from gradloom.tensor.ops.matmul import autocast
from gradloom.tensor.primitive import Grads, Needs

__all__: list[str] = []


def _settings(module: Any) -> tuple[bool, bool]:
    return module.enabled, module.allow_tf32


def cudnn_layers(
    cell: RecurrentCell,
    directions: int,
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Any],
) -> list[Tensor]:
    """As `portable_layers`, for whole sequences on a CUDA device."""
    guard(switches, "a switch of gl.backends.cudnn", _settings)
    if not switches.enabled or not x.numel():
        return portable_layers(cell, directions, x, states, parameters)
    inputs = autocast(x, *(*states, None, None)[:2], *parameters)
    if inputs[0].dtype is not bfloat16:
        return _CudnnLayers(cell, directions).apply(*inputs)[: 1 + cell.states]
    # cuDNN's recurrent layers lack this type.
    widened = (None if each is None else each.to(float32) for each in inputs)
    results = _CudnnLayers(cell, directions).apply(*widened)
    return [each.to(bfloat16) for each in results[: 1 + cell.states]]


class _CudnnLayers(FusedOp):
    """The inputs are the sequence, `h0`, `c0` and the parameters."""

    def __init__(self, cell: RecurrentCell, directions: int) -> None:
        self.label, self.cell, self.directions = f"cudnn_{cell.name}", cell, directions
        self.output_count = 1 + cell.states

    def definition(self, x: Tensor, h0: Any, c0: Any, *parameters: Any) -> list[Tensor]:
        given = [each for each in (h0, c0) if each is not None]
        return portable_layers(self.cell, self.directions, x, given, parameters)

    def forward(self, *inputs: Any) -> list[Tensor]:
        (x, h0, c0, *parameters), cell, directions = inputs, self.cell, self.directions
        (steps, batch, features), hidden = x.shape, parameters[1].shape[1]
        count, trains = len(parameters) // 4, bool(tracks(*inputs))
        sizes = count // directions, directions, features, hidden, steps, batch
        backend: Any = backends[x.device]
        network = backend.cudnn.network(Stack(cell, x.dtype, *sizes, trains, switches.allow_tf32))
        like, label, self.attributes = x._spec.like, self.label, (network,)
        space = like((ceil_div(network.weight_bytes, x.dtype.itemsize),))
        (weights,) = launch(label, lower_pack, (network,), parameters, [space])
        state = like((count, batch, hidden))
        specs = [
            like((steps, batch, directions * hidden)),
            *(state, state if cell.states > 1 else None),
            like((words_for(network.reserve_bytes),), int64) if trains else None,
        ]
        *outputs, reserve = launch(label, lower_forward, (network,), [x, h0, c0, weights], specs)
        return [*outputs[: self.output_count], weights, outputs[0], reserve]

    def backward(self, grads: Grads, needs: Needs, *saved: Any) -> Grads:
        # cuDNN always computes the gradient of `x`.
        wanted = zip(saved, (True, *needs[1:]))
        specs = [saved[0]._spec.like(each.shape) if need else None for each, need in wanted]
        operands = [*(*grads, None)[:3], *saved[:3], *saved[-3:]]
        return launch(self.backward_label, lower_backward, self.attributes, operands, specs)

"""The one fused op behind the norms, which differ only in the roles of their axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType, float32, float64
from gradloom.graph.scalar import fma
from gradloom.graph.spec import Shape, Spec, dense, memory_order, reshaped
from gradloom.kernels.norm import Roles, lower_statistics
from gradloom.kernels.norm_backward import lower_norm_backward
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.layers.fused import mapped, shaped
from gradloom.tensor.primitive import Grads, Needs, Primitive


class Layout(NamedTuple):
    """The input's shape with its channels split into groups, and the role of each axis."""

    shape: Shape
    roles: Roles
    # The shapes, which broadcast to `shape`, of the statistics and of the weight.
    statistics: Shape
    parameters: Shape


@lru_cache(maxsize=1024)
def layout_of(shape: Shape, *roles: Any) -> Layout:
    """`roles` are the axes of the batch, the group, the channel and the space."""

    def only(*axes: int) -> Shape:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))

    batch, group, channel, space = roles
    roles = batch, group, channel, space
    return Layout(shape, roles, only(*batch, *group), only(*group, *channel))


class Normalized(NamedTuple):
    output: Tensor
    mean: Any
    variance: Any
    rstd: Tensor


def affine(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Any:
    centred = x if mean is None else x - mean
    scale = rstd if weight is None else rstd * weight
    return centred * scale if bias is None else fma(centred, scale, bias)


@lru_cache(maxsize=1024)
def output_spec(spec: Spec, has_space: bool = True) -> Spec:
    """Images stay channels-last, and everything else comes out contiguous."""
    rank = len(spec.shape)
    channels_last = (0, *range(2, rank), 1)
    if has_space and rank > 3 and memory_order(spec.strides) == channels_last:
        return dense(spec.device, spec.dtype, spec.shape, channels_last)
    return spec.like()


@lru_cache(maxsize=1024)
def _specs(spec: Spec, layout: Layout) -> tuple[Spec, Spec, Spec]:
    """The output, the output in the layout's shape, and the statistics."""
    _, _, channel, space = layout.roles
    out = output_spec(spec, bool(space))
    shape = list(layout.statistics)
    if space and not out.is_contiguous:
        # With a copy for each channel, lanes that lie across the channels need not gather.
        for axis in channel:
            shape[axis] = layout.shape[axis]
    return out, _split(out, layout.shape), spec.like(tuple(shape), spec.dtype.compute)


def _split(spec: Spec, shape: Shape) -> Spec:
    split = reshaped(spec, shape)
    assert split is not None
    return split


class _Normalize(FusedOp):
    """The results are those of `Normalized`."""

    def __init__(
        self, label: str, layout: Layout, eps: float, centred: bool, with_variance: bool
    ) -> None:
        self.label, self.layout, self.eps = label, layout, float(eps)
        self.centred, self.with_variance = centred, with_variance

    def definition(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Any]:
        layout = self.layout
        axes = (*layout.roles[2], *layout.roles[3])
        y = x.reshape(layout.shape).to(x.dtype.compute)
        mean = y.mean(axes, keepdim=True) if self.centred else None
        y = y if mean is None else y - mean
        variance = (y * y).mean(axes, keepdim=True)
        rstd = (variance + self.eps).rsqrt()
        y = y * rstd if weight is None else y * rstd * weight.reshape(layout.parameters)
        y = y if bias is None else y + bias.reshape(layout.parameters)
        statistics = [None if each is None else each.detach() for each in (mean, variance, rstd)]
        return [y.to(x.dtype).reshape(x.shape), *statistics]

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Any]:
        op, layout = self.label, self.layout
        spec, split_spec, each = _specs(x._spec, layout)
        split, wanted = shaped(x, layout.shape), (self.centred, self.with_variance, True)
        specs = [each if want else None for want in wanted]
        statistics = launch(op, lower_statistics, (layout.roles, self.eps), [split], specs)
        parameters = shaped(weight, layout.parameters), shaped(bias, layout.parameters)
        out = mapped(op, affine, split_spec, split, statistics[0], statistics[2], *parameters)
        out._spec = spec
        for tensor in statistics:
            if tensor is not None and each.shape != layout.statistics:
                tensor._spec = each.viewed(layout.statistics, each.strides)
        return [out, *statistics]

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[1], results[3]

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        x, weight, bias, mean, rstd = saved
        shape = next((each._spec.shape for each in (weight, bias) if each is not None), ())
        op = NormGradients(self.backward_label, self.layout, needs, shape)
        return op.run(grad, x, weight, mean, rstd)


def normalize(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    layout: Layout,
    eps: float,
    centred: bool = True,
    with_variance: bool = False,
) -> Normalized:
    """The statistics have the shape `layout.statistics`, and no gradient."""
    return Normalized(*_Normalize(op, layout, eps, centred, with_variance).apply(x, weight, bias))


class NormGradients(Primitive):
    """Those of the gradients of the input, the weight and the bias that `needs` asks for."""

    def __init__(self, label: str, layout: Layout, needs: Needs, parameter_shape: Shape) -> None:
        self.label, self.layout = label, layout
        self.needs, self.parameter_shape = needs, parameter_shape

    def forward(self, grad: Tensor, x: Tensor, weight: Any, mean: Any, rstd: Tensor) -> list[Any]:
        layout, needs = self.layout, self.needs
        inputs = [
            *(shaped(each, layout.shape) for each in (grad, x)),
            shaped(weight, layout.parameters),
            *(shaped(each, layout.statistics) for each in (mean, rstd)),
        ]
        wide = any(each is not None and each._spec.dtype is float64 for each in inputs)
        dtype: DType = float64 if wide else float32
        spec, split_spec, _ = _specs(x._spec, layout)
        specs = [
            split_spec if needs[0] else None,
            weight._spec.like(layout.parameters) if weight is not None and needs[1] else None,
            spec.like(layout.parameters, dtype) if needs[2] else None,
        ]
        grads = launch(self.label, lower_norm_backward, (layout.roles, dtype), inputs, specs)
        for place, tensor in enumerate(grads):
            if tensor is not None:
                tensor._spec = tensor._spec.like(self.parameter_shape) if place else spec
        return grads

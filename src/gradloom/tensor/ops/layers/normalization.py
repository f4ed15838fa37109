"""The one fused op behind the norms, which differ only in the roles of their axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gradloom.graph.dtypes import float32, float64
from gradloom.graph.scalar import fma
from gradloom.graph.spec import Shape, Spec, dense, memory_order, reshaped
from gradloom.kernels.norm import Roles, lower_statistics
from gradloom.kernels.norm_backward import lower_norm_backward
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import cell_of, launch
from gradloom.tensor.ops.layers.fused import mapped
from gradloom.tensor.primitive import Grads, Needs, Primitive, specs_of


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


def _seen(spec: Spec | None, shape: Shape) -> Spec | None:
    """How a kernel sees an operand, unless that is as it is."""
    return None if spec is None or spec.shape == shape else _split(spec, shape)


def _as_seen(operands: Sequence[Any], specs: Sequence[Spec | None]) -> list[Any]:
    return [
        x if spec is None else wrap(cell_of(x), spec, x._offset) for x, spec in zip(operands, specs)
    ]


class _Normalize(FusedOp):
    """The results are those of `Normalized`."""

    def __init__(
        self, label: str, layout: Layout, eps: float, wanted: tuple[bool, bool], *operands: Any
    ) -> None:
        """`wanted` says whether to take the mean, and whether to give the variance."""
        self.label, self.layout, self.eps, self.centred = label, layout, eps, wanted[0]
        self.spec, self.split, each = _specs(operands[0], layout)
        self.seen = [*map(_seen, operands, (layout.shape, layout.parameters, layout.parameters))]
        self.launched = [each if want else None for want in (*wanted, True)]
        self.statistics = each.viewed(layout.statistics, each.strides)
        self.parameter_shape = next((each.shape for each in operands[1:] if each), ())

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
        x, weight, bias = _as_seen((x, weight, bias), self.seen)
        attributes = self.layout.roles, self.eps
        statistics = launch(self.label, lower_statistics, attributes, (x,), self.launched)
        out = mapped(self.label, affine, self.split, x, statistics[0], statistics[2], weight, bias)
        out._spec = self.spec
        for tensor in statistics:
            if tensor is not None:
                tensor._spec = self.statistics
        return [out, *statistics]

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[1], results[3]

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        x, weight, _, mean, rstd = saved
        settings = self.backward_label, self.layout, needs, self.parameter_shape
        return norm_gradients(*settings, grad, x, weight, mean, rstd)


_normalize = lru_cache(maxsize=4096)(_Normalize)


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
    specs = specs_of(op, x, weight, bias)
    primitive = _normalize(op, layout, float(eps), (centred, with_variance), *specs)
    return Normalized(*primitive.apply(x, weight, bias))


class _NormGradients(Primitive):
    def __init__(
        self, label: str, layout: Layout, needs: Needs, parameter_shape: Shape, *operands: Any
    ) -> None:
        _, x, weight, _, _ = operands
        shapes = *[layout.shape] * 2, layout.parameters, *[layout.statistics] * 2
        dtype = float64 if any(each and each.dtype is float64 for each in operands) else float32
        spec, split, _ = _specs(x, layout)
        self.label, self.attributes = label, (layout.roles, dtype)
        self.seen = [*map(_seen, operands, shapes)]
        self.launched = [
            split if needs[0] else None,
            weight.like(layout.parameters) if weight and needs[1] else None,
            spec.like(layout.parameters, dtype) if needs[2] else None,
        ]
        self.results = spec, *[each and each.like(parameter_shape) for each in self.launched[1:]]

    def forward(self, *operands: Any) -> list[Any]:
        inputs = _as_seen(operands, self.seen)
        grads = launch(self.label, lower_norm_backward, self.attributes, inputs, self.launched)
        for tensor, spec in zip(grads, self.results):
            if tensor is not None:
                tensor._spec = spec
        return grads


_gradients = lru_cache(maxsize=4096)(_NormGradients)


def norm_gradients(
    op: str, layout: Layout, needs: Needs, parameter_shape: Shape, *operands: Tensor | None
) -> list[Any]:
    """Those of the gradients of the input, the weight and the bias that `needs` asks for.

    The operands are the output's gradient, the input, the weight, the mean and `rstd`.
    """
    settings = op, layout, tuple(map(bool, needs)), tuple(parameter_shape)
    return _gradients(*settings, *specs_of(op, *operands)).run(*operands)

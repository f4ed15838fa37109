"""What builds on pooling: unpooling, power-average and fractional pools, and response norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import TYPE_CHECKING, Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import int64
from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.windows import Window
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.gathering import checked, counting, gather_along, scatter_along
from gradloom.tensor.ops.layers import pooling
from gradloom.tensor.ops.layers.padding import pad
from gradloom.tensor.ops.layers.windows import (
    Sizes,
    batched,
    batched_like,
    named,
    per_axis,
    require_floating,
)
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.sampling import rand
from gradloom.tensor.ops.views import integers

__all__ = [
    "adaptive_max_pool1d_with_indices", "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d_with_indices", "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices", "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices", "local_response_norm", "lp_pool1d", "lp_pool2d",
    "lp_pool3d", "max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip

Ratios = float | Sequence[float]

# A window of zeros has no gradient, where the power's own slope is infinite.
_root = Elementwise("lp_pool", lambda x, exponent: s.where(x == 0, 0, x**exponent))


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    op = f"max_unpool{rank}d"

    def function(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Zeros, with the results of max pooling put back at the `indices` that it returned."""
        x = batched(op, input, rank)
        require_tensor(op, indices)
        if indices.shape != input.shape:
            raise ShapeError(
                f"{op}: expected indices of {list(input.shape)}, got {list(indices.shape)}"
            )
        taps = per_axis(op, "kernel_size", kernel_size, rank)
        strides = taps if stride is None else per_axis(op, "stride", stride, rank)
        windows = map(Window, taps, strides, per_axis(op, "padding", padding, rank, 0))
        usual = [window.covers(count) for window, count in zip(windows, x.shape[2:])]
        given = integers(op, (usual if output_size is None else output_size,))
        sizes = given[-rank:]
        if len(given) not in (rank, rank + 2) or not all(
            size > 0 and abs(size - near) < step for size, near, step in zip(sizes, usual, strides)
        ):
            raise ShapeError(
                f"{op}: expected a positive output_size less than a stride from {usual}, "
                f"got {list(given)}"
            )
        ids = checked(op, indices, prod(sizes)).reshape(x.shape).flatten(2)
        out = scatter_along(op, prod(sizes), 2, ids, x.flatten(2), add=False)
        return batched_like(out.unflatten(2, sizes), input)

    return named(op, function)


def _lp_pool(rank: int) -> Callable[..., Tensor]:
    op = f"lp_pool{rank}d"
    average, largest = (getattr(pooling, f"{kind}_pool{rank}d") for kind in ("avg", "max"))

    def function(
        input: Tensor,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        """`sum(x ** p) ** (1 / p)` over each window, for the `norm_type` p."""
        require_floating(op, batched(op, input, rank))
        if not norm_type:
            raise ValueError(f"{op}: expected a norm_type other than 0")
        if abs(norm_type) == inf:
            sign = 1 if norm_type > 0 else -1
            return sign * largest(sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
        means = average(
            input.to(input.dtype.compute) ** norm_type, kernel_size, stride, 0, ceil_mode
        )
        count = prod(per_axis(op, "kernel_size", kernel_size, rank))
        return _root(means * count, 1 / norm_type).to(input.dtype)

    return named(op, function)


def _fractional_counts(op: str, sizes: Shape, taps: Shape, size: Any, ratio: Any) -> Shape:
    if size is None and ratio is None:
        raise ValueError(f"{op}: expected an output_size or an output_ratio, got neither")
    if size is None:
        ratios = ratio if isinstance(ratio, Sequence) else [ratio] * len(sizes)
        size = [int(n * share) for n, share in zip(sizes, ratios)]
    counts = per_axis(op, "output_size", size, len(sizes))
    if any(count + width - 1 > n for count, width, n in zip(counts, taps, sizes)):
        raise ShapeError(
            f"{op}: expected room for {list(counts)} windows of {list(taps)}, got {list(sizes)}"
        )
    return counts


def _fractional_max_pool(rank: int) -> Callable[..., Any]:
    op = f"fractional_max_pool{rank}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: Ratios | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        """Max pooling to `output_size`, or by `output_ratio`, at randomly uneven strides."""
        x = batched(op, input, rank)
        require_floating(op, x)
        (*planes,), sizes = x.shape[:2], x._spec.shape[2:]
        taps = per_axis(op, "kernel_size", kernel_size, rank)
        counts = _fractional_counts(op, sizes, taps, output_size, output_ratio)
        samples = _random_samples
        if samples is None:
            samples = rand(*planes, rank, dtype=x.dtype.compute, device=x.device)
        if samples.shape != (*planes, rank):
            raise ShapeError(
                f"{op}: expected samples of {[*planes, rank]}, got {list(samples.shape)}"
            )
        # In two dimensions PyTorch lists the width's sample first.
        shifts = samples.detach().to(x.dtype.compute).split(1, 2)[:: -1 if rank == 2 else 1]
        # For each plane and window so far, the flat places of its taps.
        ids = counting(x, 1).expand(*planes, 1, 1)
        for shift, size, width, count in zip(shifts, sizes, taps, counts):
            stride, windows = (size - width) / max(count - 1, 1), counting(x, count)
            starts = ((windows + shift) * stride).to(int64) - (shift * stride).to(int64)
            starts = where(windows == count - 1, size - width, starts)
            places = starts[:, :, None, :, None, None] + counting(x, width)
            ids = (ids[:, :, :, None, :, None] * size + places).flatten(4).flatten(2, 3)
        out, chosen = gather_along(op, x.flatten(2), 2, ids.flatten(2)).view(ids.shape).max(3)
        indices = gather_along(op, ids, 3, chosen.unsqueeze(3))
        out, indices = (batched_like(y.view(*planes, *counts), input) for y in (out, indices))
        return (out, indices) if return_indices else out

    return named(op, function)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    place = pool.__code__.co_varnames.index("return_indices")

    def function(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The pooling of this name, with `return_indices` set."""
        if len(args) > place:
            return pool(*args[:place], True, *args[place + 1 :], **kwargs)
        return pool(*args, **kwargs | {"return_indices": True})

    return named(f"{pool.__name__}_with_indices", function)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * mean(x ** 2)) ** beta`, over `size` nearby channels of `[N, C, L, ...]`."""
    op = "local_response_norm"
    require_tensor(op, input)
    require_floating(op, input)
    if input.ndim < 3 or size < 1:
        raise ShapeError(
            f"{op}: expected at least 3 dimensions and a positive size, "
            f"got {list(input.shape)} and {size}"
        )
    if not input.numel():
        return input.clone()
    x = input.to(input.dtype.compute)
    squares = pad((x * x).flatten(2), (0, 0, size // 2, (size - 1) // 2))
    means = pooling.avg_pool2d(squares.unsqueeze(1), (size, 1), 1).reshape(x.shape)
    return (x / (k + alpha * means) ** beta).to(input.dtype)


if TYPE_CHECKING:
    from gradloom.tensor.signatures import (
        fractional_max_pool2d,
        fractional_max_pool3d,
        lp_pool1d,
        lp_pool2d,
        lp_pool3d,
        max_unpool1d,
        max_unpool2d,
        max_unpool3d,
    )
else:
    max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
    lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, (1, 2, 3))
    fractional_max_pool2d, fractional_max_pool3d = map(_fractional_max_pool, (2, 3))

max_pool1d_with_indices = _with_indices(pooling.max_pool1d)
max_pool2d_with_indices = _with_indices(pooling.max_pool2d)
max_pool3d_with_indices = _with_indices(pooling.max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(pooling.adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(pooling.adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(pooling.adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)

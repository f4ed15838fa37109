"""A differentiable change of variables, and the ways to combine several."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.constraints import Constraint
from gradloom.distributions.utils import _sum_rightmost
from gradloom.tensor.core import Tensor

Shape = Sequence[int]


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return bool((a == b).all())
    return bool(a == b)


class Transform:
    """A function from `domain` to `codomain`, with its inverse `inv`.

    A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`. With `cache_size=1` it
    remembers its last pair, so that the inverse of a result is exact and costs nothing.
    """

    bijective = False
    domain: Any
    codomain: Any
    # The attributes that make two of a class equal. With None, each equals only itself.
    _settings: tuple[str, ...] | None = None

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(
                f"{type(self).__name__}: expected a cache_size of 0 or 1, got {cache_size}"
            )
        self._cache_size, self._cached_x_y = cache_size, (None, None)
        super().__init__()

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    def __call__(self, x: Tensor) -> Any:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_x_y[0]:
            self._cached_x_y = x, self._call(x)  # type: ignore[assignment]
        return self._cached_x_y[1]

    def _inv_call(self, y: Tensor) -> Any:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._cached_x_y[1]:
            self._cached_x_y = self._inverse(y), y  # type: ignore[assignment]
        return self._cached_x_y[0]

    @property
    def inv(self) -> Transform:
        """The inverse, which shares this one's cache."""
        return _InverseTransform(self)

    @property
    def sign(self) -> Any:
        """1 where a function of one number rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} has no sign")

    @property
    def event_dim(self) -> int:
        """How many trailing dimensions it mixes."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError("event_dim: it differs between domain and codomain; ask one of them")
        return self.domain.event_dim

    def with_cache(self, cache_size: int = 1) -> Transform:
        """This transform with another `cache_size`, for its parts too."""
        if cache_size == self._cache_size:
            return self

        def recached(x: Any) -> Any:
            if type(x) is list:
                return [recached(each) for each in x]
            return x.with_cache(cache_size) if isinstance(x, Transform) else x

        new = object.__new__(type(self))
        vars(new).update({name: recached(x) for name, x in vars(self).items()})
        new._cache_size, new._cached_x_y = cache_size, (None, None)
        return new

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log(|det(dy / dx)|)` for each event, where `y` is the transform of `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the result for an input of `shape`."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the input for a result of `shape`."""
        return shape

    def __eq__(self, other: object) -> bool:
        if self is other or self._settings is None or type(self) is not type(other):
            return self is other
        return all(_are_equal(getattr(self, name), getattr(other, name)) for name in self._settings)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    _settings = ("_inv",)

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._inv, self.bijective = transform, transform.bijective

    domain = property(lambda self: self._inv.codomain)
    codomain = property(lambda self: self._inv.domain)
    sign = property(lambda self: self._inv.sign)
    inv = property(lambda self: self._inv)

    def __call__(self, x: Tensor) -> Any:
        return self._inv._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"_InverseTransform({self._inv})"


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


def _added_dims(transform: Transform) -> int:
    return transform.codomain.event_dim - transform.domain.event_dim


class ComposeTransform(Transform):
    """Each of `parts` in turn."""

    _settings = ("parts",)

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]
        self.bijective = all(part.bijective for part in self.parts)

    @property
    def domain(self) -> Constraint:
        rank = 0
        for part in reversed(self.parts):
            rank = max(rank - _added_dims(part), part.domain.event_dim)
        return with_event_dim(self.parts[0].domain, rank) if self.parts else constraints.real

    @property
    def codomain(self) -> Constraint:
        rank = self.domain.event_dim + sum(map(_added_dims, self.parts))
        return with_event_dim(self.parts[-1].codomain, rank) if self.parts else constraints.real

    @property
    def sign(self) -> Any:
        return prod(part.sign for part in self.parts)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def __call__(self, x: Tensor) -> Any:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        total: Any = 0 if self.parts else gl.zeros_like(x)
        rank = self.domain.event_dim
        for number, part in enumerate(self.parts, 1):
            after = y if number == len(self.parts) else part(x)
            stretch = part.log_abs_det_jacobian(x, after)
            total = total + _sum_rightmost(stretch, rank - part.domain.event_dim)
            x, rank = after, rank + _added_dims(part)
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.inverse_shape(shape), self.parts[::-1], shape)

    def __repr__(self) -> str:
        return f"ComposeTransform({', '.join(map(repr, self.parts))})"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """`base_transform`, with its Jacobian summed over more trailing dimensions."""

    _settings = ("base_transform", "reinterpreted_batch_ndims")

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims, self.bijective = reinterpreted_batch_ndims, base.bijective
        self.domain = constraints.independent(base.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base.codomain, reinterpreted_batch_ndims)

    @property
    def sign(self) -> Any:
        return self.base_transform.sign

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        stretch = self.base_transform.log_abs_det_jacobian(x, y)
        return _sum_rightmost(stretch, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base_transform.inverse_shape(shape)


class _Piecewise(Transform):
    """A transform for each piece along `dim`."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms = [each.with_cache(cache_size) if cache_size else each for each in tseq]
        self.dim, self.bijective = dim, all(each.bijective for each in self.transforms)

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        raise NotImplementedError

    def _each(self, *tensors: Tensor) -> Any:
        return zip(self.transforms, *map(self._pieces, tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._joined([each(piece) for each, piece in self._each(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._joined([each.inv(piece) for each, piece in self._each(y)], self.dim)


class StackTransform(_Piecewise):
    """A transform for each index along `dim`."""

    domain = property(lambda self: constraints.stack([t.domain for t in self.transforms], self.dim))
    codomain = property(
        lambda self: constraints.stack([t.codomain for t in self.transforms], self.dim)
    )

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        return x.unbind(self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return gl.stack(pieces, dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return gl.stack([t.log_abs_det_jacobian(a, b) for t, a, b in self._each(x, y)], self.dim)


class CatTransform(_Piecewise):
    """A transform for each stretch along `dim`. Their `lengths` are 1 by default."""

    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        self.length = sum(self.lengths)
        self.domain = constraints.cat([t.domain for t in self.transforms], dim, self.lengths)
        self.codomain = constraints.cat([t.codomain for t in self.transforms], dim, self.lengths)

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(self.lengths, self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return gl.cat(pieces, dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms: Any = [
            _sum_rightmost(each.log_abs_det_jacobian(a, b), self.event_dim - each.event_dim)
            for each, a, b in self._each(x, y)
        ]
        axis = self.dim % x.ndim
        return gl.cat(terms, axis) if axis < x.ndim - self.event_dim else sum(terms[1:], terms[0])

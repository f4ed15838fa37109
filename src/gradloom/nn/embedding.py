"""Lookup tables."""

from __future__ import annotations

from typing import Any, Self

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.nn import functional as F
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter, new_parameter
from gradloom.tensor.core import Tensor, require_tensor

__all__ = ["Embedding", "EmbeddingBag"]

_DEFAULTS = {"max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}


class _Table(Module):
    # What `from_pretrained` takes by position.
    _options: tuple[str, ...]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name, shape = type(self).__name__, (num_embeddings, embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"{name}: padding_idx {padding_idx} is out of range for {num_embeddings} rows"
            )
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter(name, shape, device, dtype)
            self.weight.requires_grad_(not _freeze)
            self.reset_parameters()
        elif _weight.shape == shape:
            self.weight = Parameter(_weight, not _freeze)
        else:
            raise ShapeError(f"{name}: expected {list(shape)}, got {list(_weight.shape)}")

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any
    ) -> Self:
        """A layer over the table `embeddings`. Further arguments are the layer's own."""
        require_tensor("from_pretrained", embeddings)
        if embeddings.ndim != 2:
            raise ShapeError(
                f"from_pretrained: expected [rows, width], got {list(embeddings.shape)}"
            )
        options |= zip(cls._options, args)
        rows, width = embeddings.shape
        layer = cls(rows, width, _weight=embeddings, **options)
        layer.weight.requires_grad_(not freeze)
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx].zero_()

    def _described(self, **defaults: Any) -> str:
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.num_embeddings}, {self.embedding_dim}{options}"


class Embedding(_Table):
    """`weight[ids]`, from ids of any shape to `[..., embedding_dim]`.

    The table starts standard normal. Its row `padding_idx` starts at zero and gets no gradient.
    """

    _options = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")

    def forward(self, input: Tensor) -> Tensor:
        rare = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *rare)

    def extra_repr(self) -> str:
        return self._described(padding_idx=None, **_DEFAULTS, sparse=False)


class EmbeddingBag(_Table):
    """The sum, mean or maximum of each bag of embeddings: `F.embedding_bag`."""

    _options = (*_DEFAULTS, "mode", "sparse", "include_last_offset", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rare = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, self.weight, offsets, *rare, *bags)

    def extra_repr(self) -> str:
        return self._described(**_DEFAULTS, mode=None, padding_idx=None)

"""Lookup tables."""

from __future__ import annotations

from typing import Any, Self

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter, new_parameter
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.layers.embedding import embedding

__all__ = ["Embedding"]


class Embedding(Module):
    """`weight[ids]`, from ids of any shape to `[..., embedding_dim]`.

    The table starts standard normal. Its row `padding_idx` starts at zero and gets no gradient.
    """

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
        shape = num_embeddings, embedding_dim
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"Embedding: padding_idx {padding_idx} is out of range for {num_embeddings} rows"
            )
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter("Embedding", shape, device, dtype)
            self.weight.requires_grad_(not _freeze)
            self.reset_parameters()
        elif _weight.shape == shape:
            self.weight = Parameter(_weight, not _freeze)
        else:
            raise ShapeError(f"Embedding: expected {list(shape)}, got {list(_weight.shape)}")

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any
    ) -> Self:
        """A layer over the table `embeddings`. Further arguments start at `padding_idx`."""
        require_tensor("from_pretrained", embeddings)
        if embeddings.ndim != 2:
            raise ShapeError(
                f"from_pretrained: expected [rows, width], got {list(embeddings.shape)}"
            )
        options.update(_weight=embeddings, _freeze=freeze)
        return cls(*embeddings.shape, *args, **options)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        rare = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self.weight, self.padding_idx, *rare)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

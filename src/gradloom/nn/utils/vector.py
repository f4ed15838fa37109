"""All parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.joining import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters, flattened and joined."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy consecutive pieces of `vec` into the parameters."""
    require_tensor("vector_to_parameters", vec, *(listed := list(parameters)))
    sizes = [parameter.numel() for parameter in listed]
    if vec.shape != (sum(sizes),):
        raise ShapeError(
            f"vector_to_parameters: expected a vector of {sum(sizes)} elements, "
            f"got shape {list(vec.shape)}"
        )
    for parameter, piece in zip(listed, vec.detach().split(sizes)):
        parameter.detach().copy_(piece.reshape(parameter.shape))

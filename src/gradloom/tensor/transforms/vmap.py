"""`vmap`: a function of one example, run once for a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradloom.tensor.autograd.graph import node_of
from gradloom.tensor.batching import Level, levels_of
from gradloom.tensor.core import Tensor, axis_of
from gradloom.tensor.mode import mode, restoring, switched
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.random import default_generator
from gradloom.tensor.ops.writes import write
from gradloom.tensor.primitive import Hide, expose
from gradloom.tensor.transforms.pytree import leaves, matched, rebuilt

_RANDOMNESS = ("error", "different", "same")


def check_options(op: str, randomness: str, chunk_size: int | None) -> None:
    if randomness not in _RANDOMNESS:
        raise ValueError(f"{op}: expected a randomness among {_RANDOMNESS}, got {randomness!r}")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"{op}: expected a positive chunk_size or None, got {chunk_size!r}")


def _batch_first(x: Any, dim: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(
            f"vmap: expected a tensor to map over, got {type(x).__name__}; make its in_dim None"
        )
    axis = axis_of("vmap", dim, x.ndim, scalars=False)
    return x.movedim(axis, 0) if axis else x


def _run(
    function: Callable[..., Any], batches: dict[Any, Tensor], level: Level, out_dims: Any
) -> tuple[Any, list[Any], list[Any]]:
    """The result of one example, and its leaves for the whole batch with their dimensions."""
    examples = {key: Hide(level).apply(x) for key, x in batches.items()}
    histories = [node_of(x) for x in examples.values()]
    with switched(transforms=(*mode.transforms, level)):
        result = function(examples)
    for batch, x, history in zip(batches.values(), examples.values(), histories):
        if node_of(x) is not history:
            # The function wrote to it. The batch has the new values, and needs their history too.
            write("vmap", batch, expose(x, level))
    if isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    dims, outputs = matched("vmap", "out_dims", out_dims, result, spreads=True), []
    for y, dim in zip(leaves(result), dims):
        if dim is None:
            if isinstance(y, Tensor) and level in levels_of(y):
                raise ValueError("vmap: an out_dim is None, but that result differs by example")
        elif not isinstance(y, Tensor):
            raise ValueError(
                f"vmap: expected the function to return tensors, got {type(y).__name__}; "
                "give it an out_dim of None"
            )
        elif axis := axis_of("vmap", dim, y.ndim + 1):
            y = expose(y, level).movedim(0, axis)
        else:
            y = expose(y, level)
        outputs.append(y)
    return result, outputs, dims


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`func` for each example of a batch, with the results stacked. It is called only once.

    `in_dims` names the batch dimension of each positional argument, or is None for one that all
    examples share, as keyword arguments are. `out_dims` places the batch in the results. Both may
    be one number, or nested as the values are. With `randomness` "different" or "same", `func` may
    draw random numbers. `chunk_size` examples at a time take less memory than all at once.
    """
    if not callable(func):
        raise TypeError(f"vmap: expected a function, got {type(func).__name__}")
    check_options("vmap", randomness, chunk_size)

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        given = list(zip(leaves(args), matched("vmap", "in_dims", in_dims, args, spreads=True)))
        batches = {(id(x), dim): _batch_first(x, dim) for x, dim in given if dim is not None}
        if len(sizes := sorted({len(x) for x in batches.values()})) != 1:
            raise ValueError(f"vmap: expected inputs to map over, all of one size, got {sizes}")

        def function(examples: dict[Any, Tensor]) -> Any:
            return func(*rebuilt(args, [examples.get((id(x), d), x) for x, d in given]), **kwargs)

        (size,) = sizes
        if chunk_size is None or size <= chunk_size:
            result, outputs, _ = restoring(
                _run, function, batches, Level(size, randomness), out_dims
            )
            return rebuilt(result, outputs)
        generator, chunks = mode.generator or default_generator, []
        state = generator.get_state() if randomness == "same" else None
        for start in range(0, size, chunk_size):
            if state is not None:
                generator.set_state(state)
            level = Level(min(chunk_size, size - start), randomness)
            parts = {key: x.narrow(0, start, level.size) for key, x in batches.items()}
            result, outputs, dims = restoring(_run, function, parts, level, out_dims)
            chunks.append(outputs)
        joined = [ys[0] if dim is None else cat(ys, dim) for ys, dim in zip(zip(*chunks), dims)]
        return rebuilt(result, joined)

    return mapped

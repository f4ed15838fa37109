"""Derivatives of functions, in reverse and in forward mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.tensor.autograd.linearization import Linearization
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.mode import mode, restoring, switched
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.writes import filled
from gradloom.tensor.transforms.pytree import leaves, matched, rebuilt, tensor_leaves
from gradloom.tensor.transforms.vmap import check_options, vmap

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class Derivative:
    """`func(*primals)` and its derivative there, for primals and results that are nested."""

    def __init__(self, op: str, func: Function, primals: Any, has_aux: bool = False) -> None:
        self.op, self.primals = op, primals
        self.inputs = tensor_leaves(op, "the inputs to differentiate", primals)
        for x in self.inputs:
            if not (
                x.is_floating_point() if op.startswith(("jac", "hess")) else x.dtype.is_inexact
            ):
                raise DTypeError(f"{op}: expected inputs of a floating type, got {x.dtype}")
        value = aux = None

        def function(*variables: Tensor) -> list[Tensor]:
            nonlocal value, aux
            value = func(*rebuilt(primals, variables))
            if has_aux:
                if not isinstance(value, tuple) or len(value) != 2:
                    raise TypeError(
                        f"{op}: with has_aux=True, expected the function to return (output, aux), "
                        f"got {type(value).__name__}"
                    )
                value, aux = value
            extras = [x for x in leaves(aux) if isinstance(x, Tensor)]
            return tensor_leaves(op, "the function's output", value) + extras

        self.graph = restoring(Linearization, function, self.inputs)
        results = iter(self.graph.outputs)
        self.value = rebuilt(value, results)
        self.outputs = leaves(self.value)
        self.aux = rebuilt(
            aux, [next(results) if isinstance(x, Tensor) else x for x in leaves(aux)]
        )

    def seeds(self, role: str, seeds: Any, tree: Any) -> list[Tensor]:
        found = matched(self.op, role, seeds, tree)
        require_tensor(self.op, *found)
        for seed, x in zip(found, leaves(tree)):
            if seed.shape != x.shape or seed.device is not x.device:
                raise ShapeError(
                    f"{self.op}: expected {role} of shape {list(x.shape)} on {x.device}, "
                    f"got {list(seed.shape)} on {seed.device}"
                )
        return found

    def _or_zeros(self, found: Sequence[Any], models: list[Tensor], strict: bool) -> list[Tensor]:
        if strict and any(each is None for each in found):
            raise RuntimeError(
                f"{self.op}: with strict=True, expected every output to depend on the inputs, "
                "and every input to be used"
            )
        return [filled(x._spec.like(), 0) if y is None else y for y, x in zip(found, models)]

    def pull(self, cotangents: Sequence[Any], retain: bool, strict: bool = False) -> list[Tensor]:
        """A gradient for each of `inputs`, from one or None for each of `outputs`."""
        self._or_zeros(self.graph.roots[: len(self.outputs)], [], strict)
        return self._or_zeros(self.graph.vjp(cotangents, retain), self.inputs, strict)

    def push(self, tangents: Sequence[Tensor], strict: bool = False) -> list[Tensor]:
        """A tangent for each of `outputs`, from one for each of `inputs`."""
        return self._or_zeros(self.graph.jvp(tangents, len(self.outputs)), self.outputs, strict)

    def vjp(self, cotangents: Any, retain: bool, strict: bool = False) -> Any:
        seeds = self.seeds("the cotangents", cotangents, self.value)
        return rebuilt(self.primals, self.pull(seeds, retain, strict))

    def jvp(self, tangents: Any, strict: bool = False) -> Any:
        seeds = self.seeds("the tangents", tangents, self.primals)
        return rebuilt(self.value, self.push(seeds, strict))

    def require_scalar(self) -> None:
        if not isinstance(y := self.value, Tensor) or y.ndim:
            got = f"shape {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ShapeError(
                f"{self.op}: expected the function to return a 0-d tensor, got {got}; "
                "sum it, or use vjp or jacrev"
            )


def _chosen(op: str, argnums: Argnums, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not numbers or any(type(n) is not int or not -count <= n < count for n in numbers):
        raise ValueError(f"{op}: expected argnums among the {count} arguments, got {argnums!r}")
    if len(set(places := [n % count for n in numbers])) < len(places):  # type: ignore[operator]
        raise ValueError(f"{op}: expected each argument at most once in argnums, got {argnums!r}")
    return places


def _partial(op: str, func: Function, argnums: Argnums, args: Any, kwargs: Any) -> Any:
    """`func` of one argument, and that argument: what `argnums` picks, or a tuple of those."""
    places, single = _chosen(op, argnums, len(args)), isinstance(argnums, int)

    def function(chosen: Any) -> Any:
        replaced = dict(zip(places, [chosen] if single else chosen))
        return func(*[replaced.get(n, x) for n, x in enumerate(args)], **kwargs)

    return function, args[places[0]] if single else tuple(args[n] for n in places)


def _gradient(op: str, func: Function, argnums: Argnums, has_aux: bool, *call: Any) -> Any:
    function, chosen = _partial(op, func, argnums, *call)
    at = Derivative(op, function, (chosen,), has_aux)
    at.require_scalar()
    return at.vjp(filled(at.value._spec, 1), retain=False)[0], at


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `func`, which returns a 0-d tensor.

    `argnums` picks the argument, or a tuple of them; each is a tensor or a nest of tensors. With
    `has_aux`, `func` returns `(loss, aux)` and the new function `(gradient, aux)`.
    """

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        found, at = _gradient("grad", func, argnums, has_aux, args, kwargs)
        return (found, at.aux) if has_aux else found

    return gradient


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the new function returns `(gradient, what func returned)`."""

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        found, at = _gradient("grad_and_value", func, argnums, has_aux, args, kwargs)
        return found, (at.value, at.aux) if has_aux else at.value

    return gradient


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`func(*primals)`, a function from its cotangents to the primals' gradients, and any `aux`."""
    at = Derivative("vjp", func, primals, has_aux)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: Any = None) -> Any:
        with switched(grad_enabled=mode.grad_enabled if create_graph is None else create_graph):
            return at.vjp(cotangents, retain_graph)

    return (at.value, pull_back, at.aux) if has_aux else (at.value, pull_back)


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> Any:
    """`func(*primals)`, its derivative along `tangents`, and any `aux`.

    With `strict`, an output that does not depend on the primals raises, and does not give zeros.
    """
    if not isinstance(primals, tuple):
        raise TypeError(f"jvp: expected the primals as a tuple, got {type(primals).__name__}")
    at = Derivative("jvp", func, primals, has_aux)
    found = at.jvp(tangents, strict)
    return (at.value, found, at.aux) if has_aux else (at.value, found)


def unit_vectors(place: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like `models`. Their elements, taken end to end, are 1 at `place` and else 0."""
    starts = accumulate((x.numel() for x in models), initial=0)
    return [
        (counting(x, x.numel()) == place.to(x.device) - start).to(x.dtype).view(x.shape)
        for x, start in zip(models, starts)
    ]


def _places(op: str, models: Sequence[Tensor]) -> Tensor:
    if not models:
        raise ValueError(f"{op}: expected at least one tensor among the inputs and the outputs")
    return counting(models[0], sum(x.numel() for x in models))


def _blocks(stacked: Tensor, axis: int, models: Sequence[Tensor]) -> list[Tensor]:
    """`axis` runs over the elements of all `models`: cut it into their shapes."""
    before, after = stacked.shape[:axis], stacked.shape[axis + 1 :]
    parts = stacked.split([x.numel() for x in models], axis) if len(models) > 1 else [stacked]
    return [part.reshape((*before, *x.shape, *after)) for part, x in zip(parts, models)]


def by_rows(at: Derivative, chunk_size: int | None = None) -> list[Any]:
    """The Jacobian's block for each output and each input, in one batched backward pass."""

    def row(place: Tensor) -> list[Tensor]:
        return at.pull(unit_vectors(place, at.outputs), retain=True)

    rows = vmap(row, randomness="same", chunk_size=chunk_size)(_places(at.op, at.outputs))
    blocks = [_blocks(each, 0, at.outputs) for each in rows]
    return [[each[n] for each in blocks] for n in range(len(at.outputs))]


def by_columns(at: Derivative) -> list[Any]:
    """As `by_rows`, in one batched forward pass."""

    def column(place: Tensor) -> list[Tensor]:
        return at.push(unit_vectors(place, at.inputs))

    columns = vmap(column, 0, -1, "same")(_places(at.op, at.inputs))
    return [_blocks(each, each.ndim - 1, at.inputs) for each in columns]


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The function that gives the Jacobian of `func` by reverse mode: best for few outputs.

    Each block has the shape of an output followed by that of an input. `chunk_size` rows at a time
    take less memory than all at once.
    """
    check_options("jacrev", "same", chunk_size)

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, chosen = _partial("jacrev", func, argnums, args, kwargs)
        at = Derivative("jacrev", function, (chosen,), has_aux)
        found = rebuilt(at.value, [rebuilt(chosen, row) for row in by_rows(at, chunk_size)])
        return (found, at.aux) if has_aux else found

    return jacobian


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """As `jacrev`, by forward mode: best for few inputs. `randomness` is that of `vmap`."""
    check_options("jacfwd", randomness, None)

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, chosen = _partial("jacfwd", func, argnums, args, kwargs)
        inputs, derivatives = tensor_leaves("jacfwd", "the inputs to differentiate", chosen), []

        def column(place: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            derivatives.append(at := Derivative("jacfwd", function, (chosen,), has_aux))
            extras = [x for x in leaves(at.aux) if isinstance(x, Tensor)]
            return at.push(unit_vectors(place, inputs)), extras

        columns, extras = vmap(column, 0, (-1, 0), randomness)(_places("jacfwd", inputs))
        (at,), firsts = derivatives, (each[0] for each in extras)
        rows = [rebuilt(chosen, _blocks(each, each.ndim - 1, inputs)) for each in columns]
        aux = rebuilt(
            at.aux, [next(firsts) if isinstance(x, Tensor) else x for x in leaves(at.aux)]
        )
        return (rebuilt(at.value, rows), aux) if has_aux else rebuilt(at.value, rows)

    return jacobian


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """The function that gives the second derivatives of `func`: `jacfwd(jacrev(func))`."""
    return jacfwd(jacrev(func, argnums), argnums)


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """`func(*primals)`, and a function for its tangents there, which does not call it again."""
    at = Derivative("linearize", func, primals)
    return at.value, lambda *tangents: at.jvp(tangents)


def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """`func` itself: every transform and `gl.compile` take writes and views as they are."""
    if remove not in ("mutations", "mutations_and_views"):
        raise ValueError(
            f"functionalize: expected 'mutations' or 'mutations_and_views', got {remove!r}"
        )
    return func

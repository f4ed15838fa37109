"""Checks derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.tensor.autograd.engine import grad
from gradloom.tensor.autograd.linearization import Linearization
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import enable_grad
from gradloom.tensor.ops.exchange import from_numpy

# They choose how PyTorch checks, or among its own internals.
_HINTS = {
    *("nondet_tol", "check_undefined_grad", "check_grad_dtypes", "check_batched_grad"),
    *("check_batched_forward_grad", "fast_mode", "masked", "gen_non_contig_grad_outputs"),
}


class GradcheckError(RuntimeError):
    """A derivative differs from its finite difference."""


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, tuple | list) else [values]


def _size(x: Tensor) -> int:
    return x.numel() * (1 + x.dtype.is_complex)


def _flat(tensors: Sequence[Tensor | None], models: Sequence[Tensor]) -> np.ndarray:
    """As one real vector. None stands for zeros, and a complex number is two."""
    parts = [
        np.zeros(_size(model))
        if x is None
        else np.array(x.detach().cpu().numpy(), complex if x.dtype.is_complex else float)
        for x, model in zip(tensors, models)
    ]
    return np.concatenate([np.zeros(0), *(each.ravel().view(float) for each in parts)])


def _shaped(vector: np.ndarray, models: Sequence[Tensor]) -> list[Tensor]:
    parts = np.split(vector, np.cumsum([_size(x) for x in models])[:-1])
    return [
        from_numpy(part.copy().view(complex if x.dtype.is_complex else float))
        .reshape(x.shape)
        .to(x)
        for part, x in zip(parts, models)
    ]


def _numerical(run: Callable[[], list[Tensor]], leaves: list[Tensor], eps: float) -> np.ndarray:
    """The inputs themselves are moved, since the function may reach them some other way."""
    start = _flat(leaves, leaves)

    def move_to(point: np.ndarray) -> None:
        for leaf, value in zip(leaves, _shaped(point, leaves)):
            leaf.detach().copy_(value)

    def at(point: np.ndarray) -> np.ndarray:
        move_to(point)
        return _flat(outputs := run(), outputs)

    try:
        return np.array(
            [(at(start + d) - at(start - d)) / (2 * eps) for d in np.eye(len(start)) * eps]
        )
    finally:
        move_to(start)


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    **hints: Any,
) -> bool:
    """Whether the Jacobian of `func(*inputs)` agrees with central differences of step `eps`.

    It is taken for the inputs that require grad, which should be float64 or complex128.
    """
    if unknown := hints.keys() - _HINTS:
        raise TypeError(f"gradcheck: got the unknown argument {min(unknown)!r}")
    inputs = _listed(inputs)
    leaves = list(dict.fromkeys(x for x in inputs if isinstance(x, Tensor) and x.requires_grad))
    if not leaves:
        raise ValueError("gradcheck: expected at least one input that requires grad")

    def run(*stand_ins: Tensor) -> list[Tensor]:
        replaced = dict(zip(map(id, leaves), stand_ins))
        results = _listed(func(*[replaced.get(id(x), x) for x in inputs]))
        return [y for y in results if isinstance(y, Tensor) and y.dtype.is_inexact]

    # Each Jacobian has a row for each input element, and a column for each output element.
    expected, found = _numerical(run, leaves, eps), {}
    if check_backward_ad:
        outputs, found["backward"] = run(), np.zeros_like(expected)
        for column, seed in enumerate(np.eye(expected.shape[1])):
            if pairs := [p for p in zip(outputs, _shaped(seed, outputs)) if p[0].requires_grad]:
                tracked, seeds = zip(*pairs)
                grads = grad(tracked, leaves, seeds, retain_graph=True, allow_unused=True)
                found["backward"][:, column] = _flat(grads, leaves)
        # An output that is marked as constant is not checked, as long as some other is.
        if any(y.requires_grad for y in outputs):
            constant = np.repeat([not y.requires_grad for y in outputs], list(map(_size, outputs)))
            found["backward"][:, constant] = expected[:, constant]
    if check_forward_ad:
        graph, basis = Linearization(run, leaves), np.eye(len(expected))
        found["forward"] = np.array(
            [_flat(graph.jvp(_shaped(x, leaves)), graph.outputs) for x in basis]
        )
    for direction, jacobian in found.items():
        if len(wrong := np.argwhere(~np.isclose(jacobian, expected, rtol, atol))):
            if not raise_exception:
                return False
            row, column = wrong[0]
            raise GradcheckError(
                f"gradcheck: Jacobian mismatch in {direction} mode, in {len(wrong)} places. For "
                f"output element {column} and input element {row}, counted through all of them, "
                f"expected {expected[row, column]:.8g}, got {jacobian[row, column]:.8g}"
            )
    return True


@enable_grad()
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` of the gradient of `func`, as a function of `inputs` and `grad_outputs`."""
    inputs = _listed(inputs)
    places = [n for n, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]

    def tracked(args: Sequence[Any]) -> list[Tensor]:
        return [y for y in _listed(func(*args)) if isinstance(y, Tensor) and y.requires_grad]

    if grad_outputs is None:
        outputs = tracked(inputs)
        values = np.random.default_rng(0).uniform(-1, 1, sum(map(_size, outputs)))
        grad_outputs = [x.detach().requires_grad_() for x in _shaped(values, outputs)]

    def gradient(*args: Any) -> tuple[Tensor, ...]:
        own, seeds = args[: len(inputs)], args[len(inputs) :]
        leaves = [own[n] for n in places]
        return grad(tracked(own), leaves, seeds, create_graph=True, allow_unused=True)

    modes = {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(gradient, [*inputs, *_listed(grad_outputs)], **modes, **options)

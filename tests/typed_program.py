"""What a type checker must say of a user's program. `make lint` checks it, and nothing runs it."""

from typing import assert_type

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import Tensor


def results(x: Tensor) -> None:
    assert_type(x.sum(), Tensor)
    assert_type(x.exp(), Tensor)
    assert_type(x.add_(1), Tensor)
    assert_type(x.float(), Tensor)
    assert_type(x.T, Tensor)
    assert_type(x.var(), Tensor)
    assert_type(x.max(), Tensor)
    assert_type(x.max(0).values, Tensor)
    assert_type(x // 2, Tensor)
    assert_type(2 % x, Tensor)
    assert_type(x == 1, Tensor)
    assert_type(x[0], Tensor)
    assert_type(gl.exp(x), Tensor)
    assert_type(gl.add(x, 1), Tensor)
    assert_type(F.conv2d(x, x), Tensor)
    assert_type(x.grad, Tensor | None)
    assert_type(x.size(0), int)
    assert_type(x.shape[0], int)
    assert_type(gl.nn.Parameter(x).mul_(2), gl.nn.Parameter)


def mistakes(x: Tensor) -> None:
    """An ignore that is not needed is an error too."""
    x.no_such_method()  # type: ignore[attr-defined]
    gl.no_such_function()  # type: ignore[attr-defined]
    x.sum(dims=0)  # type: ignore[call-arg]
    gl.exp(x, x)  # type: ignore[call-arg]
    F.conv2d(x)  # type: ignore[call-arg]

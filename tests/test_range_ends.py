"""Elementwise functions near the ends of a type's range, where one step may overflow too soon."""

import numpy as np
import pytest
import torch

import gradloom as gl
import gradloom.nn.functional as F

FUNCTIONS = ["cosh", "sinh", "exp", "exp2", "log1p", "elu", "selu", "celu", "mish", "logsigmoid"]
SAMPLED = ("cosh", "sinh", "elu", "mish")


def points(dtype):
    largest = float(np.finfo(dtype).max)
    edge = np.log(largest)
    sizes = [0, 1e-30, 0.5, 20, 60, 79.9, 80.1, edge + 0.3, edge + 0.68, edge + 0.7, largest]
    return np.array(sizes + [-size for size in sizes], dtype)


def value_and_slope(function, x):
    (y := function(x)).sum().backward()
    return np.stack([y.detach().cpu().numpy(), x.grad.cpu().numpy()])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full] * (name not in SAMPLED)) for name in FUNCTIONS],
)
@pytest.mark.everywhere(always=True)
def test_float32_agrees_with_float64(name):
    x, modules = points(np.float32), (gl, torch) if hasattr(gl, name) else (F, torch.nn.functional)
    ours, theirs = (getattr(module, name) for module in modules)
    wide = value_and_slope(theirs, torch.tensor(x, dtype=torch.float64, requires_grad=True))
    with np.errstate(over="ignore"):
        expected = wide.astype(np.float32)
    found = value_and_slope(ours, gl.tensor(x, requires_grad=True))
    # A GPU may flush a denormal factor to zero.
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-36)


@pytest.mark.parametrize(("name", "slope"), [("cosh", np.sinh), ("sinh", np.cosh)])
def test_hyperbolic_functions_reach_the_largest_float64(name, slope):
    x = points(np.float64)
    with np.errstate(over="ignore"):
        expected = [getattr(np, name)(x), slope(x)]
    found = value_and_slope(getattr(gl, name), gl.tensor(x, requires_grad=True))
    np.testing.assert_allclose(found, expected, rtol=2e-15)


def test_derivatives_of_cosh_alternate_at_zero():
    x = gl.zeros((), requires_grad=True)
    found = [x.cosh()]
    for _ in range(4):
        found += gl.autograd.grad(found[-1], x, create_graph=True)
    assert [each.item() for each in found] == [1, 0, 1, 0, 1]

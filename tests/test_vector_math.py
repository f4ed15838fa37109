import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom.backends.cpu.vector_math import ULP_ERROR
from gradloom.graph import scalar
from gradloom.tensor.ops.pointwise import Elementwise

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-40, -1e-40, 1e-310, 5e-324, 88.7, 709.7]
EXACT = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    # NumPy has no erf, so this one is only as exact as a double.
    "erf": lambda x: torch.erf(torch.tensor(x.astype(np.float64))).numpy(),
}


def samples(dtype):
    rng = np.random.default_rng(0)
    every_magnitude = np.frombuffer(rng.bytes(800_000), dtype)
    scales = [rng.uniform(-scale, scale, 50_000) for scale in (1, 5, 105, 750, 2e6)]
    return np.concatenate([every_magnitude, *scales, SPECIAL], dtype=dtype, casting="unsafe")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULP_ERROR)
def test_error_is_within_the_stated_ulps(name, dtype):
    x = samples(dtype)
    found = Elementwise(name, getattr(scalar, name))(gl.tensor(x)).numpy()
    exact = (EXACT.get(name) or getattr(np, name))(x.astype(np.longdouble))
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[x == 0]), np.signbit(rounded[x == 0]))
    ulps = np.abs(found - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= ULP_ERROR[name], x[finite][ulps.argmax()]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_pow_follows_c():
    values = np.array([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30, 1.0001], np.float32)
    x, y = np.meshgrid(values, values)
    found = Elementwise("pow", lambda a, b: a**b)(gl.tensor(x), gl.tensor(y)).numpy()
    np.testing.assert_allclose(found, (x.astype(float) ** y).astype(np.float32), rtol=2e-7)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "ulps"), [("arctan2", 3), ("fmod", 0), ("exp2", 1.5)])
def test_functions_of_two_numbers_and_powers_of_two(name, ulps, dtype):
    pairs = np.array(np.meshgrid(SPECIAL, SPECIAL)).reshape(2, -1)
    a = np.concatenate([samples(dtype), pairs[0], np.arange(-1100, 1100)], dtype=dtype)
    b = np.concatenate([np.roll(samples(dtype), 25_000), pairs[1], np.full(2200, 7)], dtype=dtype)
    operands = (a,) if name == "exp2" else (a, b)
    found = getattr(gl, name)(*map(gl.tensor, operands)).numpy()
    exact = getattr(np, name)(*(x.astype(np.longdouble) for x in operands))
    rounded = exact.astype(dtype)
    is_exact = ~np.isfinite(rounded) | (exact == 0) | ((a == a.round()) & (name == "exp2"))
    np.testing.assert_array_equal(found[is_exact], rounded[is_exact])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(rounded[exact == 0]))
    assert (np.abs(found - exact) / np.spacing(np.abs(rounded)))[~is_exact].max() <= ulps


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_rounding_to_half_types_matches_pytorch(name):
    x = np.frombuffer(np.random.default_rng(0).bytes(400_000), np.float32).copy()
    found = gl.tensor(x).to(getattr(gl, name)).to(gl.float32).numpy()
    np.testing.assert_array_equal(found, torch.tensor(x).to(getattr(torch, name)).float().numpy())


def test_saturation_is_exact():
    x = gl.tensor([-1e30, -25.0, 25.0, 1e30])
    assert x.erf().tolist() == x.tanh().tolist() == [-1, -1, 1, 1]

"""The comparisons that other tests rely on can fail, however small the values are."""

import numpy as np
import pytest
import ranks
from oracle import TOLERANCE, assert_close

import gradloom as gl

PATTERN = np.array([1, -0.5, 0.25, 0])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_zeros_and_small_errors_are_refused(dtype, scale):
    def compare(factor):
        assert_close(gl.tensor(PATTERN * scale * factor, dtype=getattr(gl, dtype)), PATTERN * scale)

    compare(1)
    # One rounding to bfloat16 is already up to 0.4%.
    for factor in 0, 1.05 if dtype == "bfloat16" else 1.01:
        with pytest.raises(AssertionError):
            compare(factor)


@pytest.mark.parametrize("compare", [assert_close, ranks.close])
@pytest.mark.parametrize("factor", [0, 1.01])
def test_tiny_values_are_compared_too(compare, factor):
    with pytest.raises(AssertionError):
        compare(gl.tensor(PATTERN * 1e-12 * factor).float(), PATTERN * 1e-12)


def test_a_cancellation_is_as_exact_as_its_terms():
    left_over = gl.tensor([1e-7])
    assert_close(left_over, [0.0], terms=1)
    for terms in 0, 1e-3:
        with pytest.raises(AssertionError):
            assert_close(left_over, [0.0], terms=terms)

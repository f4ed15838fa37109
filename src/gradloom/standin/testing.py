"""`torch.testing`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gradloom as gl

__all__ = ["assert_close"]

# The relative and absolute tolerances that PyTorch documents. Other types must be equal.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    **dict.fromkeys(("float32", "complex64"), (1.3e-6, 1e-5)),
    **dict.fromkeys(("float64", "complex128"), (1e-7, 1e-7)),
}


def assert_close(actual: Any, expected: Any, *, msg: Any = None, **options: Any) -> None:
    """Raise `AssertionError` unless tensors, numbers or containers of them are close."""
    if problem := _difference(actual, expected, **options):
        raise AssertionError(msg(problem) if callable(msg) else msg or problem)


def _difference(actual: Any, expected: Any, **options: Any) -> str | None:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            return f"The keys differ: {list(actual)} != {list(expected)}."
        keys: Any = actual
    elif isinstance(actual, Sequence) and isinstance(expected, Sequence):
        if len(actual) != len(expected):
            return f"The lengths differ: {len(actual)} != {len(expected)}."
        keys = range(len(actual))
    elif actual is None or expected is None:
        return None if actual is expected else f"{actual!r} is not {expected!r}."
    else:
        return _tensors_differ(_as_tensor(actual), _as_tensor(expected), **options)
    problems = ((key, _difference(actual[key], expected[key], **options)) for key in keys)
    return next(
        (f"{found}\nThe failure is at [{key!r}]." for key, found in problems if found), None
    )


def _as_tensor(value: Any) -> gl.Tensor:
    return gl.as_tensor(value, gl.float64 if type(value) in (int, float) else None).detach()


def _tensors_differ(
    actual: gl.Tensor,
    expected: gl.Tensor,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    allow_subclasses: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
) -> str | None:
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: expected both of rtol and atol, or neither")
    checks = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}
    for name, is_checked in checks.items():
        if is_checked and (ours := getattr(actual, name)) != (theirs := getattr(expected, name)):
            return f"The values for attribute {name!r} do not match: {ours} != {theirs}."
    if check_stride and actual.stride() != expected.stride():
        return f"The strides do not match: {actual.stride()} != {expected.stride()}."
    if rtol is None or atol is None:
        each = (_TOLERANCES.get(x.dtype.name, (0, 0)) for x in (actual, expected))
        rtol, atol = map(max, zip(*each))
    common = gl.promote_types(actual.dtype, expected.dtype)
    actual, expected = actual.to("cpu", common), expected.to("cpu", common)
    if not (wrong := ~gl.isclose(actual, expected, rtol, atol, equal_nan)).any():
        return None
    wide = gl.promote_types(common, gl.float64)
    greatest = (actual.to(wide) - expected.to(wide))[wrong].abs().max().item()
    return (
        f"Tensor-likes are not close!\nMismatched elements: {int(wrong.sum())} / {wrong.numel()}\n"
        f"Greatest absolute difference: {greatest} (up to {atol} and {rtol} relative allowed)"
    )

"""Everyday spellings from PyTorch scripts. Each is evaluated under both libraries."""

import pytest
import torch
from oracle import assert_close, from_torch

import gradloom as gl
import gradloom.nn.functional as F

IDIOMS = [
    "torch.cat([x, x], axis=1)",
    "torch.stack([x, x], axis=-1)",
    "x.cumsum(axis=1)",
    "x.softmax(axis=1)",
    "torch.subtract(x.multiply(x), x.absolute()).negative()",
    "torch.arctan2(x.arctan(), x.tanh().arcsin() + x.tanh().arccos())",
    "torch.stack([x.greater(x[0]), x.greater_equal(x[0]), x.not_equal(x[0])])",
    "torch.stack([x.less(x[0]), x.less_equal(x[0])])",
    "x.swapaxes(0, 1).moveaxis(1, -1).ravel()[:, torch.newaxis]",
    "x.ndimension()",
    "torch.diff(x, 9)",
    "x.to(memory_format=torch.channels_last)",
    "x.to(torch.float64, memory_format=torch.channels_last).stride()",
    "x[None].to(memory_format=torch.channels_last_3d).stride()",
    "x.to(memory_format=torch.contiguous_format) is x",
    "torch.zeros_like(x.mT, memory_format=torch.preserve_format).stride()",
    "torch.ones_like(x.mT, memory_format=torch.contiguous_format).stride()",
    "x.mT.clone(memory_format=torch.contiguous_format).stride()",
    "x.contiguous(memory_format=torch.channels_last).stride()",
    "(x.shape[:1] + (3,)).numel()",
    "torch.set_float32_matmul_precision('highest')",
    "torch.use_deterministic_algorithms(False)",
    "torch.backends.cuda.matmul.allow_tf32",
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idiom(idiom):
    x = torch.randn(2, 3, 4, 5)
    expected = eval(idiom, {"torch": torch, "x": x})
    actual = eval(idiom, {"torch": gl, "x": from_torch(x)})
    if isinstance(expected, torch.Tensor):
        assert_close(actual, expected)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.to(memory_format=gl.channels_last), RuntimeError, "to: expected .batch"),
        (lambda x: x.to(memory_format="nhwc"), TypeError, "to: expected a memory format"),
        (lambda x: gl.linalg.norm(x, 2), RuntimeError, "expected two dimensions"),
        (lambda x: gl.cdist(x, x.mT), RuntimeError, "cdist: expected"),
        (lambda x: x.diff(-1), ValueError, "diff: expected an order"),
        (lambda x: F.softshrink(x, -1), ValueError, "softshrink: expected"),
        (lambda x: F.pixel_shuffle(x, 2), RuntimeError, "pixel_shuffle: expected"),
        (lambda x: F.pixel_unshuffle(x, 2), RuntimeError, "pixel_unshuffle: expected"),
        (lambda x: gl.set_float32_matmul_precision("low"), ValueError, "expected 'highest'"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(gl.ones(2, 3, 4))

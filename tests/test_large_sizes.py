"""Counts past the limit are refused before any work, and long axes need no index of their size."""

import subprocess
import sys

import pytest
import torch
from oracle import assert_close, from_torch

import gradloom as gl
import gradloom.nn.functional as F
from gradloom.backends import backends

TOO_MANY = {
    "tensor_split": "gl.ones(4).tensor_split(10**9)",
    "split": "gl.ones(1).expand(10**9).split(1)",
    "chunk": "gl.ones(0).chunk(10**9)",
    "unbind": "gl.ones(10**9, 0).unbind()",
    "diff": "gl.ones(10**9, 0).diff(10**9, 0)",
    "LSTM": "nn.LSTM(4, 4, 10**8)",
    "GRU": "RecurrentLM(9, 'gru', layers=10**8)",
    "RNN": "nn.RNN(4, 4, 2**20 + 1)",
    "GPT": "GPT(9, layers=10**8)",
    "Transformer": "nn.Transformer(num_decoder_layers=10**8)",
    "TransformerEncoder": "nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1), 10**8)",
    "TransformerDecoder": "nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 1), 10**8)",
}
ATTEMPTS = """
import sys
import gradloom as gl
from gradloom import nn
from gradloom.models import GPT, RecurrentLM
for call in sys.argv[1:]:
    try:
        eval(call)
    except ValueError as error:
        print(error)
"""


def test_huge_counts_are_refused():
    # In a process that can be stopped, since a missing check means a hang.
    command = [sys.executable, "-c", ATTEMPTS, *TOO_MANY.values()]
    printed = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert [line.partition(": expected at most 1,048,576 ")[0] for line in printed] == [*TOO_MANY]


def test_the_limit_is_on_what_would_be_made(monkeypatch):
    assert len(gl.ones(4).chunk(10**9)) == 4
    assert gl.ones(4).diff(10**9).shape == (0,)
    for module in ("limits", "views"):
        monkeypatch.setattr(sys.modules[f"gradloom.tensor.ops.{module}"], "MAX_COUNT", 4)
    assert len(gl.ones(4).unbind()) == 4
    assert [each.item() for each in gl.arange(10)] == [*range(10)]


LEAN = {
    "flip": lambda x: x.flip(-1),
    "flip of the first axis": lambda x: x.flatten().flip(0),
    "roll": lambda x: x.roll(5),
    "reflect": lambda x: F.pad(x, (3, 4), "reflect"),
    "replicate": lambda x: F.pad(x, (3, 4), "replicate"),
    "circular": lambda x: F.pad(x, (3, 4), "circular"),
    "repeat_interleave": lambda x: x.repeat_interleave(gl.tensor(1)),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("name", LEAN)
def test_bytes_need_no_index_for_each(name):
    x = gl.zeros(1, 1, 2**25, dtype=gl.uint8)
    counters = backends[x.device].counters
    counters.peak_bytes = before = counters.live_bytes
    LEAN[name](x)
    assert counters.peak_bytes - before < 2 * x.nbytes


def padded(mode, *amounts):
    return lambda lib, x: lib.nn.functional.pad(x, amounts, mode)


WITHOUT_INDICES = {
    "flip": lambda lib, x: x.flip(0, 2),
    "flip of a view": lambda lib, x: x.transpose(0, 2)[1:].flip(0),
    **{
        f"{mode} {amounts}": padded(mode, *amounts)
        for mode in ("reflect", "replicate", "circular")
        for amounts in ((10, 2), (0, 3), (-2, 5), (4, -1))
    },
    "mask": lambda lib, x: x[x > 0],
}


@pytest.mark.parametrize("name", WITHOUT_INDICES)
@pytest.mark.everywhere
def test_long_axes_give_what_pytorch_does(name, monkeypatch):
    monkeypatch.setattr(sys.modules["gradloom.tensor.ops.masks"], "_LONG_AXIS", 4)
    x = torch.randn(5, 2, 11, requires_grad=True)
    expected = WITHOUT_INDICES[name](torch, x)
    expected.backward(seed := torch.randn_like(expected))

    def run(x, seed):
        result = WITHOUT_INDICES[name](gl, x)
        return result.detach(), *gl.autograd.grad(result, x, seed)

    for function in [run] if name == "mask" else [run, gl.compile(run)]:
        result, gradient = function(from_torch(x), from_torch(seed))
        assert result.tolist() == expected.tolist()
        assert_close(gradient, x.grad)

"""Tests that are one program, run on gradloom and on PyTorch."""

import pytest
import torch
from oracle import assert_close

import gradloom as gl


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert str(ours.dtype).split(".")[-1] == str(theirs.dtype).split(".")[-1]
        assert_close(ours.detach(), theirs.detach())
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), (ours, theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs) if isinstance(theirs, float) else theirs)


def beside_pytorch(program):
    """Makes a test of `program(lib)`, which must return the same for both libraries."""

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    def test():
        assert_same(program(gl), program(torch))

    return test

"""An axis is fixed if the model decides anything by its size, whatever sizes are traced."""

import builtins
import gc
import math
from math import sqrt

import numpy as np
import pytest
from test_onnx_export import Call, assert_same, declared, open_session

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn

pytestmark = pytest.mark.filterwarnings("error:export_onnx")
GAINS = [2] * 47 + [3]


def exported(model, folder):
    gl.io.export_onnx(model, gl.randn(3, 10), folder / "model.onnx")
    return open_session(folder / "model.onnx")


class Gain(nn.Module):
    def forward(self, x, length):
        return x * 2 if length == 48 else x + 1


def folded(x):
    # With the wrong length, this branch fails in an op.
    return x.view(len(x), -1, 48).flip(1).flatten(1) if x.shape[1] % 48 == 0 else x + 1


def checked_in_the_branch(x):
    if x.shape[1] % 48 == 0:
        assert x.shape[1] % 96 == 0
        return x * 2
    return x + 1


def check_that_is_handled(x):
    try:
        assert x.shape[1] != 48
    except AssertionError:
        return x * 2
    return x + 1


DECISIONS = {
    "multiple": (lambda x: x * 2 if x.shape[-1] % 16 == 0 else x + 1, "branches on it"),
    "equal": (lambda x: x * 2 if x.shape[-1] == 48 else x + 1, "branches on it"),
    "far": (lambda x: x * 2 if x.size(1) > 10**6 else x + 1, "branches on it"),
    "truth": (lambda x: x + 1 if x.size()[1] - 48 else x * 2, "branches on it"),
    "len": (lambda x: x * 2 if len(x.t()) == 48 else x + 1, "branches on it"),
    "numel": (lambda x: x * 2 if x[0].numel() == 48 else x + 1, "branches on it"),
    "Size.numel": (lambda x: x * 2 if x.shape[1:].numel() == 48 else x + 1, "branches on it"),
    "shapes": (lambda x: x * 2 if x.shape[1:] == (48,) else x + 1, "branches on it"),
    "later tensor": (lambda x: x * 2 if x[:, ::2].shape[1] == 24 else x + 1, "branches on it"),
    "root": (lambda x: x * 2 if math.sqrt(x.shape[1]) == 7 else x + 1, "branches on it"),
    "as a number": (lambda x: x * (x.shape[1] == 48), "branches on it"),
    "submodule": (lambda x: Gain()(x, x.shape[1]), "branches on it"),
    "failing op": (folded, "branches on it"),
    "check in the branch": (checked_in_the_branch, "branches on it"),
    "handled check": (check_that_is_handled, "branches on it"),
    "index": (lambda x: x * GAINS[(x.shape[1] - 1) % 48], "counts or indexes"),
    "range": (lambda x: sum((x for _ in range(x.shape[1] - 10**6)), x + 1), "counts or indexes"),
    "key": (lambda x: x * {48: 3}.get(x.shape[1], 2), "looks it up"),
    "int": (lambda x: x * 2 if int(x.shape[1]) == 48 else x + 1, "converts it"),
    "float": (lambda x: x * 2 if float(x.shape[1]) == 48 else x + 1, "converts it"),
    "text": (lambda x: x * 2 if f"{x.shape[1]}" == "48" else x + 1, "makes text"),
    "numpy": (lambda x: x * 2 if np.equal(x.shape[1], 48) else x + 1, "gives it to NumPy"),
    "numpy product": (lambda x: x * 2 if np.prod(x.shape[1:]) == 48 else x + 1, "branches on it"),
    "quotient": (lambda x: x + x.shape[1] // 10**6, "rounds or limits"),
    "limit": (lambda x: x * min(x.shape[1], 10**6), "rounds or limits"),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_size_that_python_decides_by_fixes_its_axis(tmp_path, name):
    function, cause = DECISIONS[name]
    message = f"axis 1 of input_0 is fixed at 10: Python {cause}.* at .*test_onnx_decisions.py:"
    with pytest.warns(RuntimeWarning, match=message):
        session = exported(model := Call(function), tmp_path)
    assert declared(session) == {"input_0": ["input_0_dim0", 10]}
    assert_same(session, model, gl.randn(48, 10))


def test_a_decision_that_only_one_element_leads_to(tmp_path):
    model = Call(lambda x: x * 2 if len(x) == 1 and x.shape[1] == 48 else x + 1)
    with pytest.warns(RuntimeWarning, match="is fixed at .*: Python branches"):
        exported(model, tmp_path)


def checked(x):
    batch, length = x.shape
    assert isinstance(length, int) and 0 < length <= 64, f"{length} is too long"
    if batch > 500:
        raise ValueError(f"expected at most 500 rows, got {x.shape[0]} in {x.shape}")
    assert (x + 1).shape == (batch, length)
    return x + gl.ones(64, 64).tril()[:length, :length].sum(0)


def sized_ops(x):
    b, t = x.shape
    made = gl.zeros(b, t) + x.new_ones((b, t)) + gl.full([b, t], t) + gl.arange(0, t) + gl.eye(t)[0]
    moved = x.reshape(b * t).unflatten(0, (b, t)).narrow(1, 0, t).roll(t - 1, 1)[:, t - 1, None]
    return (made + moved.expand(b, t) + F.pad(x, (0, t))[:, t:]).view(b, t, -1).repeat(1, 1, b)


HARMLESS = {
    "checks": checked,
    "ops": sized_ops,
    "roots": lambda x: x / sqrt(len(x)) + x / np.sqrt(x.shape[1]) + x * math.prod(x.shape),
    "products": lambda x: x.view(np.prod(x.shape)) * min([len(x), 5]),
    "limits": lambda x: x[:, : min(x.shape[1], 12)] * max(len(x), 1),
    "rounding": lambda x: x[:, : math.ceil(x.shape[1] / 2)] * (len(x) // 1),
    "shortcut for one": lambda x: x.cumsum(1) if x.shape[1] > 1 else x,
    "never empty": lambda x: x + 1 if x.numel() else x,
    "same shapes": lambda x: x + 1 if x.shape == x.exp().shape else x,
    "fixed size": lambda x: x * 2 if x[..., None].shape[-1] % 16 else x,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_sizes_that_are_passed_on_or_checked_stay_dynamic(tmp_path, name):
    session = exported(model := Call(HARMLESS[name]), tmp_path)
    for shape in (7, 48), (48, 1):
        assert_same(session, model, gl.randn(shape))


def test_a_size_that_is_kept_outside_stays_a_number(tmp_path):
    seen = []
    exported(Call(lambda x: seen.append(len(x)) or x + 1), tmp_path)
    assert all(len(range(n)) == n == int(f"{n + 0}") and n in {n} for n in seen)


def test_an_export_leaves_python_and_tensors_as_they_were(tmp_path):
    def state():
        return dict(vars(gl.Tensor)), dict(vars(builtins)), math.sqrt, sqrt

    before = state()
    exported(Call(lambda x: sized_ops(x) / sqrt(len(x))), tmp_path)
    with pytest.warns(RuntimeWarning, match="Python"):
        exported(Call(DECISIONS["key"][0]), tmp_path)
    assert state() == before
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x).__name__ == "Tracked"]

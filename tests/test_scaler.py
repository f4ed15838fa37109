"""Loss scaling, whichever part of an iteration is compiled."""

import numpy as np
import pytest
import torch
from modes import replayed

import gradloom as gl
from gradloom import optim
from gradloom.amp import GradScaler

INPUTS = [np.inf, 1, 2, 3, np.nan, 0.5, 1e38, 2, 1, 4]


def train(library, name, options, compiled, clips):
    p = library.tensor([[1.0, -2.0], [0.5, 3.0]], requires_grad=True)
    optimizer = getattr(library.optim, name)([p], lr=0.1, **options)
    scaler = library.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)

    def backward(x):
        optimizer.zero_grad()
        scaler.scale((p * p * x).sum()).backward()

    def clip(x):
        if clips:
            scaler.unscale_(optimizer)
            library.nn.utils.clip_grad_norm_([p], 5.0)

    parts = [backward, clip, lambda x: scaler.step(optimizer), lambda x: scaler.update()]

    def joined(x, parts=parts[compiled]):
        for part in parts:
            part(x)

    if library is gl:
        parts[compiled] = [gl.compile(joined)]
    rows = []
    for x in INPUTS:
        for part in parts:
            part(library.tensor(float(x)))
        rows.append([*p.flatten().tolist(), scaler.get_scale()])
        scaler.load_state_dict(scaler.state_dict())
    return rows, scaler.state_dict()


@pytest.mark.parametrize("compiled", [slice(0, 0), slice(0, 4), slice(0, 2), slice(2, 4)], ids=str)
@pytest.mark.parametrize(
    ("name", "options", "clips"),
    [("Adam", {}, False), ("SGD", {"momentum": 0.9, "dampening": 0.5}, True)],
)
@pytest.mark.everywhere
def test_matches_pytorch(name, options, clips, compiled):
    got, expected = (train(library, name, options, compiled, clips) for library in (gl, torch))
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-5, atol=1e-6)
    assert got[1] == expected[1]


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile], ids=["eager", "compiled"])
def test_float16_gradients_are_unscaled_in_float32(wrap):
    p = gl.ones(1, dtype=gl.float16, requires_grad=True)
    optimizer, scaler = optim.SGD([p], lr=2.0**28), GradScaler()

    @wrap
    def step():
        scaler.scale(p.float().sum() * 2.0**-30).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    assert p.item() == 0.75
    with pytest.raises(TypeError, match="underflow"):
        scaler.unscale_(optimizer)


def test_a_step_of_the_users_own_is_skipped_on_the_host():
    class Counting(optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1

    p = gl.ones(1, requires_grad=True)
    optimizer, scaler = Counting([p]), GradScaler()
    for value in (np.inf, 1.0):
        p.grad = gl.tensor([value])
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.calls == 1
    with pytest.raises(gl.CompileError, match="cannot skip Counting"):
        replayed(lambda: scaler.step(optimizer))()


def test_calls_out_of_order_and_a_disabled_scaler():
    p = gl.ones(1, requires_grad=True)
    optimizer, scaler = optim.SGD([p], lr=0.5), GradScaler(enabled=False)
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (p.item(), scaler.get_scale(), scaler.state_dict()) == (0.5, 1, {})

    scaler = GradScaler()
    with pytest.raises(RuntimeError, match="expected step"):
        scaler.update()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"update\(\) after step"):
            call(optimizer)
    with pytest.raises(ValueError, match="growth_factor"):
        GradScaler(growth_factor=1)

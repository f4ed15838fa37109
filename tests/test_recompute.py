import copy

import numpy as np
import pytest
from oracle import assert_close

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn
from gradloom.backends import backends
from gradloom.parallel.random import drawing_rows
from gradloom.utils.checkpoint import checkpoint, checkpoint_sequential

# Where `gl.compile` goes: nowhere, around the whole step, or around the forward pass alone.
MODES = ["eager", "deferred", "step", "forward"]


def plain(function, *args, **kwargs):
    return function(*args, **kwargs)


def stepper(loss_of, mode, **options):
    forward = gl.compile(loss_of, **options) if mode == "forward" else loss_of

    def step(*args):
        forward(*args).backward()

    if mode == "deferred":
        return gl.defer()(step)
    return gl.compile(step, **options) if mode == "step" else step


def outcome(model, loss_of, mode, x, **options):
    """Gradients, state and the next random number, after two steps on a copy of `model`."""
    model = copy.deepcopy(model)
    step = stepper(lambda x: loss_of(model, x), mode, **options)
    gl.manual_seed(1)
    for rows in x.chunk(2):
        model.zero_grad()
        step(rows)
    return [*(p.grad for p in model.parameters()), *model.buffers(), gl.rand(1)]


def assert_all_close(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        assert_close(ours, wanted)


def block():
    layers = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.GELU(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(16, 16), nn.ReLU(inplace=True))


def single(call, model, x):
    return call(model, x)


def closed_over(call, model, x):
    return call(lambda: model(x) * model[0][0].bias)


def nested(call, model, x):
    return call(lambda x: call(model[1], call(model[0], x).tanh()).sin(), x)


def structured(call, model, x):
    def function(pair, *, scale):
        hidden = model(pair[0] + pair[1])
        return {"sum": hidden.exp() * float(scale[0]), "order": hidden.argmax(1)}, hidden.tanh()

    first, second = call(function, [x, x], scale=np.ones(1))
    return first["sum"] + second


def written(call, model, x):
    def function(hidden):
        hidden[:, :4].mul_(hidden[:, 4:8].sin())
        return model[1](hidden)

    hidden = model[0](x)
    return call(function, hidden) + hidden


def half(call, model, x):
    with gl.autocast("cpu"):
        return call(model, x).float()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", [single, closed_over, nested, structured, written, half])
def test_a_checkpoint_changes_no_result(use, mode):
    model, x = nn.Sequential(block(), block()), gl.randn(64, 16)
    expected, actual = (
        outcome(model, lambda m, x, call=call: use(call, m, x).square().mean(), mode, x)
        for call in (plain, checkpoint)
    )
    assert_all_close(actual, expected)


@pytest.mark.parametrize("mode", ["step", "forward"])
@pytest.mark.parametrize("call", [plain, checkpoint])
def test_balanced_changes_no_result(call, mode):
    def loss_of(model, x):
        return written(call, model, x).square().mean()

    model, x = nn.Sequential(block(), block()), gl.randn(64, 16)
    expected = outcome(model, loss_of, "eager", x)
    assert_all_close(outcome(model, loss_of, mode, x, recompute="balanced"), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile, gl.compile(recompute="balanced")])
def test_higher_derivatives(wrap):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 1))

    def derivatives(call, x):
        (slope,) = gl.autograd.grad(call(model, x).sum(), x, create_graph=True)
        return gl.autograd.grad(slope.square().mean(), [x, model[0].weight])

    x = gl.randn(32, 16, requires_grad=True)
    assert_all_close(wrap(derivatives)(checkpoint, x), derivatives(plain, x))


@pytest.mark.parametrize("wrap", [lambda module: module, gl.compile])
def test_backward_sees_the_module_as_forward_did(wrap):
    model, x = block(), gl.randn(32, 16)
    twin = copy.deepcopy(model)
    for each, call in ((model, plain), (wrap(twin), checkpoint)):
        gl.manual_seed(1)
        loss = call(each, x).sum()
        nn.init.zeros_(each[0].weight)
        each.eval()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(twin[0].weight.grad, model[0].weight.grad)
    assert_all_close(twin.state_dict().values(), model.state_dict().values())
    assert not twin[1].training


@pytest.mark.parametrize("recompute", ["none", "balanced"])
def test_training_with_the_update_inside(recompute):
    def trained(call, wrap):
        gl.manual_seed(1)
        model = block()
        optimizer = gl.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model[3:](call(model[:3], x)).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(gl.randn(32, 16))
        return model.state_dict().values()

    expected = trained(plain, lambda step: step)
    assert_all_close(trained(checkpoint, gl.compile(recompute=recompute)), expected)


def test_no_python_runs_twice():
    x, functions = gl.randn(4, requires_grad=True), [gl.sin, gl.tanh]
    checkpoint(lambda x: functions.pop()(x * x.sum().item()).exp(), x).sum().backward()
    assert functions == [gl.sin]
    assert_close(x.grad, gl.autograd.grad((x * x.sum().item()).tanh().exp().sum(), x)[0])


def test_sequential():
    model, x = block(), gl.randn(64, 16)
    expected = outcome(model, lambda m, x: m(x).sum(), "eager", x)
    actual = outcome(model, lambda m, x: checkpoint_sequential(m, 3, x).sum(), "eager", x)
    assert_all_close(actual, expected)
    with pytest.raises(ValueError, match="1 to 7 segments"):
        checkpoint_sequential(model, 8, x)
    with pytest.raises(ValueError, match="recompute"):
        gl.compile(model, recompute="all")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.mix(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def peak_and_gradients(call, mode, **options):
    gl.manual_seed(0)
    blocks, x = nn.ModuleList(Block(32) for _ in range(12)), gl.randn(16, 128, 32)

    def loss_of(x):
        for each in blocks:
            x = call(each, x)
        return x.square().mean()

    counters = backends[x.device].counters
    counters.peak_bytes = before = counters.live_bytes
    stepper(loss_of, mode, **options)(x)
    return gl.counters().peak_bytes - before, [p.grad for p in blocks.parameters()]


@pytest.mark.parametrize("mode", MODES)
def test_a_transformer_needs_less_memory(mode):
    whole, expected = peak_and_gradients(plain, mode)
    peak, gradients = peak_and_gradients(checkpoint, mode)
    assert_all_close(gradients, expected)
    assert peak <= whole / 4
    if mode in ("step", "forward"):
        peak, gradients = peak_and_gradients(plain, mode, recompute="balanced")
        assert_all_close(gradients, expected)
        assert peak <= whole * 3 / 4


def test_a_block_may_close_over_a_loop_variable():
    layers, gradients = [nn.Linear(2, 2), nn.Linear(2, 2)], []
    for call in (plain, checkpoint):
        x = gl.ones(2)
        for layer in layers:
            x = call(lambda x: layer(x).tanh().exp(), x)  # noqa: B023
        gradients += gl.autograd.grad(x.sum(), layers[0].weight)
    assert gl.equal(*gradients)


def test_a_block_draws_its_rows_masks_again_outside_a_data_parallel_part():
    x, gradients = gl.ones(2, 16, requires_grad=True), []
    for call in (plain, checkpoint):
        gl.manual_seed(0)
        with drawing_rows(2, 2, 4):
            y = call(lambda x: F.dropout(x).square(), x)
        gradients += gl.autograd.grad(y.sum(), x)
    assert gl.equal(*gradients)

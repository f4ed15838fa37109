import copy
import math
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from modes import python_runs, replayed
from oracle import assert_close, from_torch, load_from_torch

import gradloom as gl
from gradloom import nn


def network(nn):
    """Nested, with a tied weight, a shared layer and every container."""
    model = nn.Module()
    model.body = nn.Sequential(OrderedDict(a=nn.Linear(3, 3), act=nn.Tanh(), b=nn.Linear(3, 3)))
    model.body.b.weight = model.body.a.weight
    model.again = nn.ModuleList([model.body.a, nn.Linear(3, 2, bias=False)])
    model.named = nn.ModuleDict({"z": nn.Linear(1, 1), "y": nn.Identity()})
    loose = [nn.Linear(1, 2).weight for _ in range(3)]
    model.listed = nn.ParameterList(loose[:1])
    model.keyed = nn.ParameterDict({"q": loose[1], "p": loose[2]})
    model.register_buffer("count", loose[0].detach().long())
    model.register_buffer("cache", loose[0].detach().clone(), persistent=False)
    model.register_parameter("absent", None)
    return model


def mlp(nn=nn):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.fixture
def x():
    return gl.randn(5, 3)


@pytest.mark.parametrize("walk", ["parameters", "buffers", "modules", "children"])
def test_names_are_pytorchs(walk):
    ours, theirs = (dict(getattr(network(each), f"named_{walk}")()) for each in (nn, torch.nn))
    assert list(ours) == list(theirs)


def test_state_dict_has_pytorchs_keys_and_aliases():
    model = network(nn)
    state = model.state_dict()
    assert list(state) == list(network(torch.nn).state_dict())
    state["body.b.weight"].fill_(2)
    assert model.body.a.weight.sum().item() == 18 and not state["body.b.weight"].requires_grad
    assert model.get_parameter("again.0.bias") is model.body.a.bias


def test_weights_and_biases_divide_the_parameters():
    model = network(nn)
    assert list(model.biases()) == ["body.a.bias", "body.b.bias", "named.z.bias"]
    assert model.weights() | model.biases() == dict(model.named_parameters())


def test_a_member_may_be_called_weights():
    model = nn.Module()
    model.weights = nn.Parameter(gl.ones(2))
    model.register_buffer("biases", gl.zeros(1))
    assert model.weights.tolist() == [1, 1] and model.biases.tolist() == [0]
    assert list(nn.Module.weights(model)) == ["weights"]


def test_loading_checks_everything_first():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    state = {key: np.ones(value.shape) for key, value in before.items()}
    bad = state | {"2.weight": np.ones(3), "2.bias": "text", "extra": 1}
    del bad["0.bias"]
    with pytest.raises(RuntimeError, match=r"(?s)0\.bias.*extra.*2\.weight.*\[3\].*2\.bias.*str"):
        model.load_state_dict(bad)
    assert_close(model[0].weight.detach(), before["0.weight"])
    assert model.load_state_dict({"extra": 1}, strict=False) == (list(state), ["extra"])
    model.load_state_dict(state)
    assert model[2].weight.dtype is gl.float32 and model[2].weight.sum().item() == 8


def test_loading_aliases_and_assigning():
    model = nn.ParameterList([gl.zeros(2), gl.ones(2)])
    model.load_state_dict({"0": model[1], "1": model[0]})
    assert [each.tolist() for each in model] == [[1, 1], [0, 0]]
    model = network(nn)
    model.load_state_dict(network(nn).double().state_dict(), assign=True)
    assert model.body.a.weight is model.body.b.weight and model.body.a.weight.dtype is gl.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent_and_keep_ties(duplicate):
    model = network(nn).eval()
    model.body.b.bias.requires_grad_(False)
    twin = duplicate(model)
    assert twin.body.a.weight is twin.body.b.weight and twin.again[0] is twin.body.a
    assert type(twin.body.a.weight) is nn.Parameter and not twin.body.training
    assert not twin.body.b.bias.requires_grad
    nn.init.zeros_(twin.body.a.weight)
    assert model.body.a.weight.abs().sum().item() > 0


def test_conversion_keeps_parameters_gradients_and_integers(x):
    model = network(nn)
    weight = model.body.a.weight
    model.body(x).sum().backward()
    model.to("cpu", gl.float64).body(x.double()).sum().backward()
    assert model.body.b.weight is weight and weight.dtype is weight.grad.dtype is gl.float64
    assert (model.half().cache.dtype, model.count.dtype) == (gl.float16, gl.int64)
    with pytest.raises(TypeError, match="floating"):
        model.to(gl.int64)


def test_tied_and_frozen_gradients_match_pytorch():
    theirs, x = network(torch.nn), torch.randn(5, 3)
    ours = load_from_torch(network(nn), theirs)
    for model, input in ((ours, from_torch(x)), (theirs, x)):
        model.body.b.bias.requires_grad = False
        model.body(input).square().sum().backward()
    assert_close(ours.body.a.weight.grad, theirs.body.a.weight.grad)
    assert ours.body.b.bias.grad is None
    ours.zero_grad(set_to_none=False)
    assert not ours.body.a.weight.grad.any()
    ours.zero_grad()
    assert ours.body.a.weight.grad is None


def test_mistakes_are_named():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.Identity()

    class Broken(nn.Module):
        size = property(lambda self: self.typo)

    with pytest.raises(AttributeError, match="__init__"):
        Forgetful()
    with pytest.raises(AttributeError, match="typo"):
        _ = Broken().size
    with pytest.raises(NotImplementedError, match="Broken defines no forward"):
        Broken()(1)
    with pytest.raises(TypeError, match="weight: expected a Parameter"):
        nn.Linear(1, 1).weight = gl.ones(1, 1)
    with pytest.raises(TypeError, match="expected a Module"):
        nn.Sequential([nn.ReLU()])
    with pytest.raises(KeyError, match="already exists"):
        nn.Module().register_buffer("train", None)
    with pytest.raises(ValueError, match="Linear"):
        nn.Linear(-1, 2)
    with pytest.raises(IndexError, match="3 entries"):
        mlp()[3]


@pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])
def test_lists_edit_as_pytorchs_do(kind):
    def edited(nn):
        layers = getattr(nn, kind)().extend([nn.Linear(n, 1) for n in range(1, 6)])
        layers.insert(1, nn.Linear(7, 1))
        del layers[3]
        layers[-1] = nn.Linear(8, 1)
        layers.pop(0)
        layers += layers[:1]
        return [(k, tuple(v.shape)) for k, v in layers[1:].state_dict().items()]

    assert edited(nn) == edited(torch.nn)


def test_repr_is_pytorchs():
    assert repr(nn.Sequential(mlp(), nn.Flatten())) == repr(
        torch.nn.Sequential(mlp(torch.nn), torch.nn.Flatten())
    )


def test_forward_hooks(x):
    layer, calls = nn.Identity(), []
    layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layer.register_forward_pre_hook(
        lambda _, a, k: ((a[0] * 2,), k), prepend=True, with_kwargs=True
    )
    with layer.register_forward_hook(lambda _, args, output: -output):
        assert_close(layer(x), -(x * 2 + 1))
    layer.register_forward_hook(lambda *args: calls.append(args[2]), always_call=True)
    with pytest.raises(TypeError):
        layer(None)
    assert calls == [None]


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_backward_hooks_match_pytorch():
    theirs, x = mlp(torch.nn), torch.randn(5, 3)
    ours, seen = load_from_torch(mlp(), theirs), []
    for model, input in ((ours, from_torch(x)), (theirs, x)):
        model[2].register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,))
        model[1].register_full_backward_hook(lambda _, dx, dy: (dx[0] + dy[0],))
        model[0].register_full_backward_hook(lambda _, dx, dy: seen.append((dx, dy)))
        model(input).square().sum().backward()
    assert seen[0][0] == seen[1][0] == (None,)
    assert_close(seen[0][1][0], seen[1][1][0])
    assert_close(ours[0].weight.grad, theirs[0].weight.grad)


def test_a_compiled_module_is_the_same_module(x, capsys):
    model = mlp()
    eager, compiled = copy.deepcopy(model), gl.compile(model)
    assert list(compiled.state_dict()) == list(model.state_dict()) and compiled[0] is model[0]
    for each in (eager, compiled) * 2:
        each(x).square().sum().backward()
    assert_close(model[0].weight.grad, eager[0].weight.grad)
    assert not compiled.eval().training and not model.training
    twin = copy.deepcopy(compiled)
    assert_close(twin(x), model(x))
    assert twin[0] is not model[0] and "matmul" in twin.explain() == capsys.readouterr().out[:-1]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = mlp(), 2.0
        self.register_buffer("shift", gl.zeros(2))

    def output(self, x):
        y = self.layers(x) * self.scale + self.shift
        return y if self.training else -y


CHANGES = {
    "mode": lambda m: m.eval(),
    "attribute": lambda m: setattr(m, "scale", 3.0),
    "buffer": lambda m: setattr(m, "shift", gl.ones(2)),
    "parameter": lambda m: setattr(m.layers[0], "bias", nn.Parameter(gl.ones(4))),
    "no parameter": lambda m: setattr(m.layers[2], "bias", None),
    "child": lambda m: m.layers.__setitem__(1, nn.ReLU()),
    "new child": lambda m: m.layers.append(nn.Tanh()),
    "lost child": lambda m: m.layers.pop(1),
    "hook": lambda m: m.layers[1].register_forward_hook(lambda _, args, y: y + 1),
    "state": lambda m: m.load_state_dict(Scaled().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replay_follows_every_change(x, change):
    model = Scaled()
    step = gl.compile(model.output)
    before = step(x)
    CHANGES[change](model)
    assert_close(step(x), model.output(x))
    assert not gl.allclose(step(x), before)


def test_no_real_change_means_no_new_trace(x):
    model = Scaled()
    step = gl.compile(model.output)
    for _ in range(3):
        step(x), model.eval(), step(x), model.train().to("cpu").float()
        model.scale, model.layers = 2.0, model.layers
        model.register_forward_hook(print).remove()
    assert python_runs(step) == 2


def test_replay_repeats_what_a_step_does_to_a_module(x):
    model = Scaled()

    @gl.compile
    def evaluate(x):
        return model.eval().output(x)

    @gl.compile
    def grow(x):
        model.scale += 1
        return x * model.scale

    for _ in range(3):
        model.train()
        assert_close(evaluate(x), model.output(x))
        assert not model.layers[0].training
    for scale in (3, 4, 5):
        assert_close(grow(x), x * scale)


def test_summary(x, capsys):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 3, bias=False), nn.Flatten(0))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    rows = [line.split() for line in nn.summary(model, x).splitlines()]
    assert rows[3] == ["0", "Linear", "[5,", "3]", "12"] and rows[5][-1] == "tied"
    assert rows[6] == ["3", "Flatten", "[15]"]
    assert "12 parameters, 9 trainable" in capsys.readouterr().out
    assert model[1].training and not model[1]._forward_hooks


LAYERS = {
    **dict.fromkeys(nn.activations.__all__, ()),
    "LeakyReLU": (0.2,), "ELU": (0.5,), "CELU": (0.5,), "GELU": ("tanh",), "Softplus": (2, 1),
    "Hardtanh": (-0.5, 0.2), "Threshold": (0.1, 2), "PReLU": (3, 0.1), "Softmax": (1,),
    "LogSoftmax": (0,), "Softmin": (-1,), "Linear": (4, 2), "Flatten": (), "Identity": (1, 2),
    "Unflatten": (2, (2, -1)), "Dropout": (0,), "Dropout1d": (1,), "RReLU": (0.2, 0.2),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_pytorch(name):
    theirs, x = getattr(torch.nn, name)(*LAYERS[name]), torch.randn(2, 3, 4)
    ours = load_from_torch(getattr(nn, name)(*LAYERS[name]), theirs)
    assert_close(ours(from_torch(x)), theirs(x))


def test_dropout_follows_the_mode():
    layer, x = nn.Dropout2d(0.5), gl.ones(8, 8, 2, 2)
    assert set(layer(x).sum((2, 3)).flatten().tolist()) == {0, 8}
    assert_close(layer.eval()(x), x)
    with pytest.raises(ValueError, match="probability"):
        nn.Dropout(1.5)


def test_embedding_padding_and_pretrained():
    layer = nn.Embedding(4, 2, padding_idx=-1)
    layer(gl.tensor([[3, 1, 1]])).sum().backward()
    assert layer.weight[3].tolist() == [0, 0] and layer.weight.grad[:, 0].tolist() == [0, 2, 0, 0]
    frozen = nn.Embedding.from_pretrained(gl.ones(3, 2), padding_idx=0)
    assert frozen(gl.tensor([0])).tolist() == [[1, 1]] and not frozen.weight.requires_grad
    with pytest.raises(ValueError, match="padding_idx"):
        nn.Embedding(4, 2, 4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (0, 0.02)),
        ("trunc_normal_", (1, 2, 0, 5)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (math.sqrt(5),)),
        ("kaiming_normal_", (0, "fan_out", "relu")),
        ("orthogonal_", (2,)),
        ("constant_", (3,)),
    ],
)
def test_initialisers_draw_as_pytorchs_do(name, args):
    weight = nn.Parameter(gl.empty(200, 50, 5))
    assert getattr(nn.init, name)(weight, *args) is weight and weight.is_leaf
    expected = getattr(torch.nn.init, name)(torch.empty(200, 50, 5), *args).numpy()
    levels = np.linspace(0.02, 0.98, 25)
    ours, theirs = (np.quantile(each, levels) for each in (weight.detach().numpy(), expected))
    np.testing.assert_allclose(ours, theirs, atol=0.06 * expected.std())


def test_structured_initialisers():
    assert_close(nn.init.eye_(gl.empty(2, 3)), torch.eye(2, 3))
    expected = torch.nn.init.dirac_(torch.empty(6, 2, 3, 4), 2)
    assert_close(nn.init.dirac_(gl.empty(6, 2, 3, 4), 2), expected)
    wide = nn.init.orthogonal_(gl.empty(3, 5), 2)
    assert_close(wide @ wide.T, 4 * np.eye(3))
    assert (nn.init.sparse_(gl.empty(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]
    assert nn.init.kaiming_uniform_(gl.empty(3, 0)).shape == (3, 0)
    with pytest.raises(RuntimeError, match="2 or more dimensions"):
        nn.init.xavier_uniform_(gl.empty(3))


def test_autocast_is_a_context_and_a_decorator(x):
    layer = nn.Linear(3, 2)
    with gl.autocast("cpu"):
        y = layer(x)
        assert gl.autocast("cpu", enabled=False)(layer.forward)(x).dtype is gl.float32
        assert gl.autocast("cpu", gl.float16)(gl.compile(layer))(x).dtype is gl.float16
    assert y.dtype is gl.bfloat16 and not gl.is_autocast_enabled()
    assert_close(y, layer(x))
    y.sum().backward()
    assert layer.weight.grad.dtype is gl.float32
    with pytest.raises(TypeError, match="autocast"):
        gl.autocast("cpu", gl.int32)


def test_a_replay_replaces_a_buffer(x):
    model = Scaled()

    def step(x):
        model.shift = model.layers(x).detach().mean(0)

    compiled = replayed(step)
    for rows in x, x + 1, x + 2:
        compiled(rows)
        assert_close(model.shift, model.layers(rows).mean(0))

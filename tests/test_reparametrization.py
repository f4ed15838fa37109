"""Parametrizations, pruning, fusion and lazy layers, beside PyTorch."""

import copy
import pickle

import pytest
import torch
import torch.nn.utils.prune
from beside import assert_same, beside_pytorch
from modes import replayed
from oracle import assert_close, from_torch

import gradloom as gl
from gradloom import nn
from gradloom.nn.utils import parametrizations, parametrize

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def wavy(lib, *shape):
    return (lib.arange(float(torch.Size(shape).numel())) ** 2 + 1).sin().reshape(shape)


def layer_of(lib, kind="Linear", *args):
    layer = getattr(lib.nn, kind)(*args or (3, 4))
    for each in layer.parameters():
        each.data.copy_(wavy(lib, *each.shape))
    return layer


FORMS = {
    "weight_norm": lambda u, m: u.parametrizations.weight_norm(m, dim=1),
    "whole weight_norm": lambda u, m: u.parametrizations.weight_norm(m, dim=None),
    "old weight_norm": lambda u, m: u.weight_norm(m),
    "spectral_norm": lambda u, m: u.parametrizations.spectral_norm(m, n_power_iterations=2),
    "old spectral_norm": lambda u, m: u.spectral_norm(m),
    "bias of norm 1": lambda u, m: u.parametrizations.spectral_norm(m, "bias", dim=0),
    "householder": lambda u, m: u.parametrizations.orthogonal(m, use_trivialization=False),
    "matrix_exp": lambda u, m: u.parametrizations.orthogonal(m, "weight", "matrix_exp"),
    "cayley": lambda u, m: u.parametrizations.orthogonal(m, "weight", "cayley"),
    "pruned": lambda u, m: u.prune.l1_unstructured(m, "weight", 0.3),
}


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.everywhere
def test_training_matches_pytorch(form, wrap):
    def trained(lib, layer, wrap):
        optimizer, x = lib.optim.SGD(layer.parameters(), 0.1), wavy(lib, 2, 2, 5)

        @wrap
        def step():
            layer(x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step(), step(), step()
        return dict(layer.state_dict()), layer.eval()(x), layer._get_name()

    ours, theirs = (
        FORMS[form](lib.nn.utils, layer_of(lib, "ConvTranspose1d", 2, 3, 2)) for lib in (gl, torch)
    )
    if "spectral" not in form:
        assert_same(ours.weight, theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    assert_same(trained(gl, ours, wrap), trained(torch, theirs, lambda f: f))


@pytest.mark.parametrize("form", ["weight_norm", "old weight_norm", "spectral_norm", "pruned"])
def test_a_replay_follows_a_new_form(form):
    layer, x = layer_of(gl).eval(), wavy(gl, 2, 3)
    step = replayed(lambda: layer(x).detach())
    step(), step()
    FORMS[form](nn.utils, layer)
    for _ in range(3):
        for each in layer.parameters():
            each.data.add_(0.5)
        assert_close(step(), layer(x).detach())


@beside_pytorch
def test_parametrize(lib):
    p, calls = lib.nn.utils.parametrize, []

    class Times(lib.nn.Module):
        def forward(self, x):
            calls.append(self.training)
            return x * 3

        def right_inverse(self, y):
            return y / 3

    layer = layer_of(lib).eval()
    weight = layer.weight
    p.register_parametrization(layer, "weight", Times())
    p.register_parametrization(layer, "weight", lib.nn.Tanh())
    p.register_parametrization(layer, "bias", Times())
    layer.bias = lib.ones(4)
    calls.clear()
    with p.cached():
        seen = [layer.weight, layer.weight, list(calls), repr(layer)]
    with pytest.raises(RuntimeError, match="right_inverse"):
        layer.weight = weight * 1
    with pytest.raises(ValueError, match="unsafe"):
        p.register_parametrization(layer, "bias", lib.nn.Unflatten(0, (2, 2)))
    other = p.transfer_parametrizations_and_params(layer, layer_of(lib))
    seen += [other.bias, p.type_before_parametrizations(layer).__name__]
    p.remove_parametrizations(layer, "bias", leave_parametrized=False)
    p.remove_parametrizations(layer, "weight")
    return seen, dict(layer.state_dict()), layer.weight is weight, type(layer) is lib.nn.Linear


def test_a_copy_keeps_its_parametrization_and_old_keys_load():
    layer = parametrizations.weight_norm(nn.Linear(3, 4))
    old = nn.utils.weight_norm(layer_of(gl))
    layer.load_state_dict(old.state_dict())
    twin = copy.deepcopy(layer)
    parametrize.remove_parametrizations(layer, "weight")
    for each in layer, twin, nn.utils.remove_weight_norm(old):
        assert_close(each.weight.detach(), wavy(gl, 4, 3))
    assert type(old.weight) is type(layer.weight) is nn.Parameter and not old._forward_pre_hooks
    plain = nn.utils.remove_spectral_norm(nn.utils.spectral_norm(old))
    assert list(plain.state_dict()) == ["bias", "weight"]


@beside_pytorch
def test_pruning_again_and_globally(lib):
    prune, first, second = lib.nn.utils.prune, layer_of(lib), layer_of(lib, "Conv1d", 2, 3, 2)
    prune.ln_structured(first, "weight", 1, 2, 0)
    prune.ln_structured(first, "weight", 0.4, 1, 0)
    prune.l1_unstructured(first, "weight", 1, importance_scores=wavy(lib, 3, 4).t())
    seen = [first.weight, len(*first._forward_pre_hooks.values())]
    prune.global_unstructured([(first, "weight"), (second, "bias")], prune.L1Unstructured, amount=3)
    prune.random_structured(second, "weight", 2, 0)
    prune.random_unstructured(second, "weight", 0.5)
    prune.remove(first, "weight")
    masks = second.bias_mask, second.weight_mask.sum()
    return seen, dict(first.state_dict()), masks, prune.is_pruned(first), prune.is_pruned(second)


@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d", "Linear"])
def test_fusion(kind):
    args, shape = ((2, 3), (4, 2)) if kind == "Linear" else ((2, 3, 2), (4, 2, 5))
    layer, norm = layer_of(gl, kind, *args).eval(), layer_of(gl, "BatchNorm1d", 3)
    norm(layer(x := wavy(gl, *shape)))
    fused = nn.utils.fuse_conv_bn_eval(layer, norm.eval(), "Transpose" in kind)
    assert_close(fused(x).detach(), norm(layer(x)).detach())


LAZY = {"Linear": (3,), "Conv1d": (6, 2, 1, 0, 1, 2), "ConvTranspose1d": (3, 2)}
LAZY |= {"BatchNorm1d": (), "InstanceNorm1d": ()}


@pytest.mark.parametrize("name", LAZY)
def test_lazy_layers(name):
    ours, loaded, theirs = (getattr(m, f"Lazy{name}")(*LAZY[name]) for m in (nn, nn, torch.nn))
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    with pytest.raises(ValueError, match="call its module"):
        nn.init.ones_(ours.weight)
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours.double()).float()))
    optimizer, x = gl.optim.SGD(ours.parameters()), torch.randn(2, 4, 5)
    ours(from_torch(x)).sum().backward()
    expected = theirs(x)
    assert type(ours) is getattr(nn, name) and repr(ours) == repr(theirs)
    assert optimizer.param_groups[0]["params"][0] is ours.weight and ours.weight.any()
    loaded.load_state_dict(theirs.state_dict())
    assert_same(loaded(from_torch(x)), expected)


def test_skip_init_leaves_the_meta_device():
    layer = nn.utils.skip_init(nn.Linear, 2, 3)
    assert layer.weight.shape == (3, 2) and layer.weight.device.type == "cpu"

"""What libraries rely on in `Module`. Each program runs on PyTorch too, and must say the same."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from beside import beside_pytorch
from modes import python_runs
from oracle import assert_close

import gradloom as gl
from gradloom import nn
from gradloom.nn import global_hooks


def everywhere(lib):
    return global_hooks if lib is gl else torch.nn.modules.module


def filled(lib, layer, value=1.0):
    for each in layer.parameters():
        lib.nn.init.constant_(each, value)
    return layer


@beside_pytorch
def test_buffers_by_assignment(lib):
    model = lib.nn.Module()
    model.kept = lib.nn.Buffer(lib.ones(2))
    model.cache = lib.nn.Buffer(lib.ones(2), persistent=False)
    marked = isinstance(model.kept, lib.nn.Buffer), isinstance(lib.ones(1), lib.nn.Buffer)
    model.cache = lib.zeros(3)
    return marked, dict(model.named_buffers()), dict(model.state_dict())


@beside_pytorch
def test_overrides_and_hooks_take_part_in_loading(lib):
    log = []

    class Renamed(lib.nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state[prefix + "weight"] = state.pop(prefix + "w")
            super()._load_from_state_dict(state, prefix, metadata, *rest)
            log.append((prefix, dict(metadata), sorted(state), self.weight.tolist()))

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "w"] = self.weight.detach() * 2

        def get_extra_state(self):
            return 5

    model = filled(lib, lib.nn.Sequential(Renamed(1, 2), lib.nn.Linear(2, 1)))
    model[1].register_state_dict_pre_hook(lambda _, *rest: log.append(rest))
    model[1].register_state_dict_post_hook(lambda _, d, p, m: d.update({p + "more": lib.ones(1)}))
    model[1]._register_load_state_dict_pre_hook(lambda d, prefix, *_: log.append(sorted(d)))
    model.register_load_state_dict_pre_hook(lambda m, d, *_: log.append(m is model))
    state = model.state_dict()
    keys = model.load_state_dict(state, strict=False)
    model.register_load_state_dict_post_hook(lambda _, keys: keys[0].clear() or keys[1].clear())
    forgiven = model.load_state_dict(state)
    return log, dict(state), dict(state._metadata), tuple(keys), repr(forgiven)


@beside_pytorch
def test_one_module_loads_when_called_directly(lib):
    layer, reports = filled(lib, lib.nn.Linear(2, 1)), ([], [], [])
    state = {"a.weight": lib.full((1, 2), 3.0).double(), "a.other": 1, "b.bias": 2}
    layer._load_from_state_dict(state, "a.", {"assign_to_params_buffers": True}, True, *reports)
    return reports, layer.weight, dict(layer.state_dict(OrderedDict(), "p.", True))


@beside_pytorch
def test_hook_tables_can_be_edited(lib):
    layer, x = lib.nn.Identity(), lib.ones(1)
    layer._forward_hooks[-1] = lambda _, args, y: y + 1
    seen = [layer(x)]
    handle = layer.register_forward_hook(lambda _, a, k, y: y * 5, with_kwargs=True, prepend=True)
    seen += [layer(x), list(layer._forward_hooks) == [handle.id, -1]]
    other = lib.nn.Identity()
    other._forward_pre_hooks = OrderedDict({0: lambda _, args: -args[0]})
    twin = copy.deepcopy(layer)
    handle.remove()
    return seen, layer(x), other(x), twin(x), len(layer._forward_hooks_with_kwargs)


@beside_pytorch
def test_global_hooks(lib):
    hooks, log = everywhere(lib), []
    layer = lib.nn.Identity()
    layer.register_forward_hook(lambda _, args, y: y * 2)
    with (
        hooks.register_module_forward_pre_hook(lambda _, args: args[0] + 1),
        hooks.register_module_forward_hook(lambda _, args, y: y + 10),
        hooks.register_module_full_backward_hook(lambda _, dx, dy: log.append(dy)),
        hooks.register_module_parameter_registration_hook(lambda _, name, p: log.append(name)),
        hooks.register_module_buffer_registration_hook(lambda _, name, b: b + 1),
        hooks.register_module_module_registration_hook(lambda _, name, m: log.append(name)),
    ):
        layer.child, layer.count = lib.nn.Linear(1, 1, bias=False), lib.nn.Buffer(lib.ones(1))
        (y := layer(lib.ones(1, requires_grad=True))).backward()
    return y, log, layer.count, layer(lib.ones(1))


def test_a_replay_follows_global_hooks_and_edited_tables():
    model, x = nn.Sequential(nn.Identity()), gl.ones(1)
    step = gl.compile(lambda x: model(x) * 1)
    assert step(x).item() == step(x).item() == 1
    for _ in range(2):
        with global_hooks.register_module_forward_hook(lambda _, args, y: y * 3):
            assert step(x).item() == step(x).item() == 9
        assert step(x).item() == 1
    model[0]._forward_pre_hooks[-1] = lambda _, args: args[0] + 1
    assert step(x).item() == 2
    del model[0]._forward_pre_hooks[-1]
    assert step(x).item() == 1


def test_compiling_in_place():
    model, x = nn.Linear(2, 2), gl.ones(2)
    expected = model(x)
    model.compile()
    for _ in range(3):
        assert_close(model(x), expected)
    assert python_runs(model._compiled_call_impl) == 1
    model.register_forward_hook(lambda _, args, y: -y)
    assert_close(model(x), -expected)
    assert copy.deepcopy(model)._compiled_call_impl is None


@beside_pytorch
def test_assignment_goes_through_the_public_methods(lib):
    log = []

    class Watched(lib.nn.Module):
        head: lib.nn.Module
        shadowed = None

        def register_parameter(self, name, param):
            log.append(name)
            super().register_parameter(name, param)

        def register_buffer(self, name, tensor, persistent=True):
            log.append((name, persistent))
            super().register_buffer(name, tensor, persistent)

        def _apply(self, fn):
            log.append("applied")
            return super()._apply(fn)

    model = Watched()
    model.weight = 1
    model.weight, model.count = lib.nn.Parameter(lib.ones(1)), lib.nn.Buffer(lib.ones(1))
    model.head, model.shadowed, model.weight = lib.nn.Identity(), lib.nn.Identity(), None
    lib.nn.Sequential(model).double()
    with pytest.raises(KeyError):
        Watched().shadowed = lib.nn.Parameter(lib.ones(1))
    return log, list(model._modules), model.shadowed, model.count


@beside_pytorch
def test_members_by_path(lib):
    class Forwarding(lib.nn.Module):
        inner = property(lambda self: self.held[0])

    model = Forwarding()
    model.held = lib.nn.Sequential(lib.nn.Linear(1, 1, bias=False))
    model.set_submodule("held.1", lib.nn.Tanh())
    for find, path in [
        (model.get_parameter, "inner.bias"),
        (model.get_parameter, "held"),
        (model.get_buffer, "inner.weight"),
        (model.get_submodule, "inner.weight"),
        (lambda path: model.set_submodule(path, model, strict=True), "held.2"),
    ]:
        with pytest.raises(AttributeError):
            find(path)
    tensors = model._named_members(lambda each: each._parameters.items(), "top")
    return model.get_parameter("inner.weight") is model.inner.weight, repr(model), [*dict(tensors)]


@beside_pytorch
def test_containers(lib):
    nn, one = lib.nn, lib.ones(1)
    repeated = 2 * (nn.Sequential(nn.ReLU()) + nn.Sequential(nn.Tanh()))
    repeated *= 2
    listed = nn.ParameterList([one, "text", None, one + 1])
    listed[1] = one + 2
    keyed = nn.ParameterDict({"b": one, "a": 3})
    keyed.setdefault("c", one * 2)
    joined = keyed | nn.ParameterDict({"d": None})
    popped = joined.popitem(), joined.pop("b")
    parts = list(listed), list(listed[1:]), dict(listed.state_dict()), list(joined.items())
    return repr(repeated), parts, popped, list(reversed(keyed)), list(keyed.copy().state_dict())


@beside_pytorch
def test_data_parallel_wraps(lib):
    model = lib.nn.DataParallel(filled(lib, lib.nn.Linear(2, 1)))
    return model(lib.ones(3, 2)), list(model.state_dict())


def test_a_failed_conversion_changes_nothing_and_shared_buffers_stay_shared():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[1].running_mean = model[0].running_mean
    assert model.double()[1].running_mean is model[0].running_mean
    model.append(nn.Linear(1, 1, device="meta"))
    with pytest.raises((RuntimeError, NotImplementedError)):
        model.to("cpu", gl.float32)
    assert model[0].weight.dtype is gl.float64


def test_a_load_hook_does_not_keep_its_module_alive():
    layer = nn.Identity()
    layer.register_load_state_dict_pre_hook(print)
    twin, reference = pickle.loads(pickle.dumps(layer)), weakref.ref(layer)
    assert next(iter(twin._load_state_dict_pre_hooks.values())).module() is twin
    gc.disable()
    del layer
    gc.enable()
    assert reference() is None


def test_the_first_releases_pickles_load():
    model, handle = pickle.loads((Path(__file__).parent / "fixtures/module_v1.pickle").read_bytes())
    assert model.body(gl.ones(2)).item() == 3 and len(model.listed) == 1
    assert model.hooked(1) is False
    handle.remove()
    assert model.hooked(1) == 1
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["orthogonal_", "eye_", "trunc_normal_", "kaiming_uniform_"])
def test_initialisers_on_meta_and_with_others_replaced(name, monkeypatch):
    for replaced in "uniform_", "normal_":
        monkeypatch.setattr(nn.init, replaced, None)
    assert getattr(nn.init, name)(gl.empty(10**5, 10**4, device="meta")).is_meta
    assert getattr(nn.init, name)(gl.zeros(3, 3)).any()

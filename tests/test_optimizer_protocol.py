"""What libraries rely on in optimizers and mixed precision, beside PyTorch."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch
from beside import beside_pytorch
from modes import python_runs, replayed
from oracle import assert_close

import gradloom as gl
from gradloom import optim
from gradloom.optim import hooks


def weight(lib, dtype=None):
    p = lib.tensor([1.0, -2.0], dtype=dtype, requires_grad=True)
    p.grad = p.detach() * 0.5
    return p


@beside_pytorch
def test_hooks(lib):
    log, p = [], weight(lib)
    everywhere = hooks if lib is gl else importlib.import_module("torch.optim.optimizer")

    class Halved(lib.optim.Adamax):
        @lib.no_grad()
        def step(self, closure=None, note=None):
            log.append(note)
            # Once it has made an Adamax, PyTorch would run the hooks around this call too.
            return inspect.unwrap(lib.optim.Adamax.step)(self, closure)

    optimizer = Halved([("p", p)])
    optimizer.register_step_pre_hook(lambda o, args, kwargs: (args, {"note": len(args)}))
    optimizer.register_step_post_hook(lambda o, args, kwargs: log.append(kwargs))
    optimizer.register_state_dict_pre_hook(lambda o: log.append("saving"))
    optimizer.register_state_dict_post_hook(lambda o, state: {"inner": state})
    optimizer.register_load_state_dict_pre_hook(lambda o, state: state["inner"])
    optimizer.register_load_state_dict_post_hook(lambda o: log.append("loaded"))
    with (
        everywhere.register_optimizer_step_pre_hook(lambda *_: log.append("first")),
        everywhere.register_optimizer_step_post_hook(lambda *_: log.append("last")),
    ):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    copy.deepcopy(optimizer).step()
    return log, p, optimizer.param_groups[0]["param_names"]


def test_a_replay_follows_step_hooks():
    optimizer = optim.SGD([p := weight(gl)], lr=0)
    step = gl.compile(lambda: optimizer.step())
    step(), step()
    for register in optimizer.register_step_post_hook, hooks.register_optimizer_step_pre_hook:
        before = p.detach().clone()
        with register(lambda *_: p.detach().mul_(2) is None or None):
            step(), step(), step()
        step()
        assert_close(p.detach(), before * 8)


@beside_pytorch
def test_a_subclass_keeps_its_own_kind_of_state(lib):
    class Counting(lib.optim.Optimizer):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0].setdefault("added", 1)

        def step(self):
            self.state["k"] = self.state.get("k", 0) + 1
            for p in self.param_groups[0]["params"]:
                self.state[p].update(step=lib.ones(()), mean=lib.zeros_like(p))

    first, second = (Counting([weight(lib, lib.bfloat16)], {}) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    state = second.state_dict()
    return state["state"][0], state["state"]["k"], state["param_groups"][0]["added"]


def test_a_step_from_a_mixin_ends_a_deferred_step(monkeypatch):
    class Mixin:
        def step(self):
            return 3

    class Mixed(Mixin, optim.Optimizer):
        pass

    monkeypatch.setattr(hooks, "end_of_step", lambda: ends.append(1))
    ends = []
    assert Mixed([weight(gl)], {}).step() == 3 and ends == [1]


@beside_pytorch
def test_a_tensor_as_the_rate(lib):
    p, rate = weight(lib), lib.tensor(0.5)
    optimizer = lib.optim.AdamW([p], lr=rate)
    schedule = lib.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step = replayed(lambda: optimizer.step()) if lib is gl else optimizer.step
    for _ in range(4):
        step(), schedule.step()
    optimizer.param_groups[0]["lr"] = lib.tensor(2.0)
    step()
    return p, rate


def test_adopted_groups_never_leave_a_replay_stale(monkeypatch):
    monkeypatch.setattr(optim.Optimizer, "_adopts_groups", True)
    group = {"params": (p := weight(gl))}
    optimizer = optim.SGD([group], lr=2)
    plain = gl.compile(lambda: optimizer.step())
    for group["lr"] in 2, 4, 6:
        plain()
    assert p[0].item() == -5 and python_runs(plain) == 1

    @gl.compile
    def setting():
        group["lr"] = 2
        optimizer.step()

    for group["lr"] in 8, 8, 6:
        setting()
    assert p[0].item() == -8


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_differentiable_steps(name):
    def program(lib):
        start, rate = weight(lib), lib.tensor(0.3, requires_grad=True) if name == "Adam" else 0.3
        p = start * 1
        options = {"eps": 0.5}
        optimizer = getattr(lib.optim, name)([p], lr=rate, differentiable=True, **options)
        for n in 1, 2:
            p.grad = start * start * n
            optimizer.step()
        return p, lib.autograd.grad(p.square().sum(), [start, rate][: 1 + (name == "Adam")])

    beside_pytorch(program)()


@beside_pytorch
def test_sparse_adam_leaves_unused_rows(lib):
    table = lib.arange(6.0).reshape(3, 2).requires_grad_()
    optimizer = lib.optim.SparseAdam([table], lr=0.1)
    for rows in [1, 1, 0], [0, 2, 1], [3, 0, 0]:
        grad = lib.tensor(rows)[:, None] * lib.tensor([1.0, 0.0])
        table.grad = grad if lib is gl else grad.to_sparse(1)
        optimizer.step()
    return table


@beside_pytorch
def test_adafactor_of_a_vector(lib):
    optimizer = lib.optim.Adafactor([p := weight(lib)], maximize=True)
    optimizer.step(), optimizer.step()
    return p, optimizer.state[p]["variance"]


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Adafactor"])
def test_a_skipped_step_leaves_all_state(name):
    p, scaler = gl.ones(2, 2, requires_grad=True), gl.amp.GradScaler()
    optimizer, states = getattr(optim, name)([p]), []
    for factor in 1, float("inf"):
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
        states.append({key: x.tolist() for key, x in optimizer.state[p].items()})
    assert states[0] == states[1] and p.isfinite().all()


@beside_pytorch
def test_a_scaler_does_not_call_a_replaced_step_after_an_overflow(lib):
    p, scaler, calls = weight(lib), lib.amp.GradScaler("cpu"), []
    optimizer = lib.optim.SGD([p])
    optimizer.step = lambda: calls.append(p.grad.clone())
    scaler.set_backoff_factor(0.25)
    for factor in float("inf"), 3:
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
    return calls, pickle.loads(pickle.dumps(scaler)).state_dict()


@beside_pytorch
def test_clipping_in_two_halves(lib):
    first, second = weight(lib), weight(lib)
    norm = lib.nn.utils.get_total_norm([first.grad, second.grad], 3)
    lib.nn.utils.clip_grads_with_norm_([first, second], 0.5, norm)
    return norm, first.grad


@pytest.mark.parametrize("kind", ["swa", "ema", "buffers"])
def test_averaged_models(kind):
    def program(lib):
        swa, model = lib.optim.swa_utils, lib.nn.BatchNorm1d(2)
        options = {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.7)} if kind == "ema" else {}
        averaged = swa.AveragedModel(model, use_buffers=kind == "buffers", **options)
        batches = [lib.arange(6.0).reshape(3, 2) ** n for n in (1, 2, 3)]
        for _ in batches:
            model.weight.data.mul_(2), model.running_mean.add_(1)
            averaged.update_parameters(model)
        state = copy.deepcopy(dict(averaged.state_dict()))
        swa.update_bn([(x, 0) for x in batches], averaged.eval())
        return state, averaged(batches[0]), averaged.module.momentum

    beside_pytorch(program)()


@beside_pytorch
def test_functions_under_autocast(lib):
    log = []

    def function(**options):
        class Product(lib.autograd.Function):
            @staticmethod
            @lib.amp.custom_fwd(device_type="cpu", **options)
            def forward(ctx, x):
                log.append((str(x.dtype)[-7:], lib.is_autocast_enabled("cpu")))
                return x @ x

            @staticmethod
            @lib.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                log.append(lib.is_autocast_enabled("cpu"))
                return grad

        return Product.apply

    for options in {}, {"cast_inputs": lib.float32}:
        with lib.autocast("cpu", lib.float16):
            y = function(**options)(lib.ones(2, 2, dtype=lib.half, requires_grad=True))
            log.append((y, lib.get_autocast_dtype("cpu") == lib.float16))
        y.sum().backward()
    return log, lib.get_autocast_dtype("cpu") == lib.bfloat16, lib.amp.is_autocast_available("cpu")


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "NAdam"])
@pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "compiled"])
@pytest.mark.everywhere
def test_complex_parameters(name, wrap):
    def trainer(lib, wrap):
        model = lib.nn.ParameterList([lib.tensor([1 + 2j, -0.5j]), lib.ones(2)])
        options = {"momentum": 0.5} if name == "SGD" else {}
        optimizer = getattr(lib.optim, name)(model.parameters(), lr=0.1, **options)

        def step():
            (model[0].exp().real * model[1]).sum().backward()
            lib.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return model, optimizer, wrap(step)

    (ours, optimizer, step), (theirs, other, expected) = (
        trainer(gl, wrap),
        trainer(torch, lambda f: f),
    )
    for number in range(6):
        step(), expected()
        if number == 2:
            optimizer.load_state_dict(other.state_dict())
    assert_close(gl.view_as_real(ours[0].detach()), torch.view_as_real(theirs[0].detach()))


@beside_pytorch
def test_autocast_by_device(lib):
    x = lib.ones(1, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gl.autocast, "_covers_all_devices", False)
        with lib.autocast("cpu"), lib.autocast("cuda", enabled=False):
            seen = [x @ x, lib.is_autocast_enabled("cpu"), lib.is_autocast_enabled()]
            lib.set_autocast_enabled("cpu", False)
            return seen, x @ x

"""A compiled function follows the state around it: names, instances, `.data`, `.grad`, hooks."""

import copy
import functools
import gc
import pickle
import random
import subprocess
import sys
import threading
import types
import weakref
from collections import deque

import numpy as np
import pytest
from modes import MODES, python_runs, replayed

import gradloom as gl
from gradloom import nn, optim

every_mode = pytest.mark.parametrize("wrap", MODES.values(), ids=MODES)


def leaf(value=1.0):
    return gl.tensor([value], requires_grad=True)


offset = None


def test_a_rebound_variable_is_followed(monkeypatch):
    scale = gl.tensor(2.0)
    f = gl.compile(gl.no_grad(lambda x: x * scale if offset is None else x * scale + offset))
    assert f(gl.tensor(1.0)).item() == 2
    scale = gl.tensor(3.0)
    assert f(gl.tensor(1.0)).item() == 3
    monkeypatch.setitem(globals(), "offset", gl.tensor(10.0))
    assert f(gl.tensor(1.0)).item() == 13


@pytest.mark.parametrize("bound", [False, True])
def test_attributes_of_an_argument_are_guarded(bound):
    def scaled(settings):
        return settings.x * settings.scale

    settings = types.SimpleNamespace(x=gl.tensor(1.0), scale=2)
    f = functools.partial(gl.compile(scaled), settings)
    if bound:
        f = gl.compile(functools.partial(scaled, settings))
    assert f().item() == 2
    settings.scale = 3
    assert f().item() == 3
    settings.x = gl.tensor(5.0)
    assert f().item() == 15


def test_other_collections_are_followed_as_arguments():
    f, queue, array = (
        replayed(lambda queue, x: queue[0] + float(x[0])),
        deque([gl.ones(1)]),
        np.ones(1),
    )
    assert f(queue, array).item() == 2
    queue.appendleft(gl.zeros(1))
    assert f(queue, array).item() == 1
    array[0] = 5
    assert f(queue, array).item() == 5


class Learner:
    power = 1

    def __init__(self, value):
        self.weight, self.step = leaf(value), 0
        self.optimizer = optim.SGD([self.weight], lr=0)

    def loss(self):
        return self.weight**self.power

    @gl.compile
    def learn(self):
        self.optimizer.step()
        return self.loss()


@pytest.mark.filterwarnings("error")
def test_each_instance_has_its_own_recordings():
    learners = [Learner(float(n)) for n in range(40)]
    for _ in range(2):
        assert [each.learn().item() for each in learners] == list(range(40))
    assert all(python_runs(each.learn) == 1 for each in learners)
    reference = weakref.ref(learners.pop())
    gc.collect()
    assert reference() is None


def test_a_method_follows_the_attributes_that_it_reads_and_no_others():
    learner = Learner(3.0)
    for learner.step in range(3):
        assert learner.learn().item() == 3
    assert python_runs(learner.learn) == 1
    learner.power = 2
    assert learner.learn().item() == 9


class Decorated(nn.Linear):
    @gl.compile
    def forward(self, x):
        return super().forward(x)


def with_compiled_forward(*args, **kwargs):
    layer = nn.Linear(*args, **kwargs)
    layer.forward = gl.compile(layer.forward)
    return layer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("build", [Decorated, with_compiled_forward])
def test_a_copy_of_a_module_with_a_compiled_method_uses_its_own_weights(build, duplicate):
    layer, x = build(1, 1, bias=False), gl.ones(1)
    nn.init.ones_(layer.weight)
    layer(x)
    twin = duplicate(layer)
    nn.init.constant_(twin.weight, 5)
    assert (layer(x).item(), twin(x).item()) == (1, 5)


@every_mode
def test_assigning_data_rebinds(wrap):
    a, b = leaf(1.0), leaf(2.0)

    @wrap
    def swap():
        a.data, b.data = b.data, a.data
        return a * 10

    for first, second in [(2, 1), (1, 2), (2, 1)]:
        assert (swap().item(), a.item(), b.item()) == (10 * first, first, second)
    old = a.data
    wrap(lambda x: setattr(x, "data", x.data + 1))(a)
    assert (old.item(), a.item()) == (2, 3)


def test_data_of_a_tensor_that_is_both_passed_and_captured():
    w, other = leaf(), leaf(5.0)
    f = replayed(lambda x: setattr(x, "data", w.data + 1))
    f(w), f(w), f(other)
    assert (w.item(), other.item()) == (3, 4)


@every_mode
def test_a_returned_leaf_is_a_leaf_with_its_gradient(wrap):
    w = leaf(3.0)

    @wrap
    def f(x):
        x = x.detach().requires_grad_()
        (x * x).backward()
        return x, x * w

    for value in (1.0, 2.0):
        x, y = f(gl.tensor([value]))
        assert x.is_leaf and x.grad.item() == 2 * value
        y.backward()
        assert x.grad.item() == 2 * value + 3


@every_mode
def test_a_gradient_keeps_the_history_that_was_asked_for(wrap):
    w = leaf()
    wrap(lambda: (w**3).backward(create_graph=True))()
    assert gl.autograd.grad(w.grad + w, w)[0].item() == 7


@every_mode
def test_the_hooks_of_an_argument_are_its_own(wrap):
    hooked, plain = leaf(), leaf()
    hooked.register_hook(lambda grad: grad * 10)
    f = wrap(lambda x: (x * 2).backward())
    f(hooked), f(plain)
    assert (hooked.grad.item(), plain.grad.item()) == (20, 2)


@every_mode
@pytest.mark.parametrize("ids", [(0, 7, 1), (7, 0, 1)])
def test_a_call_that_raises_keeps_gradients_and_the_scaler(wrap, ids):
    table = nn.Embedding.from_pretrained(gl.zeros(3, 1), freeze=False)
    optimizer, scaler = optim.SGD(table.parameters(), lr=1), gl.amp.GradScaler(init_scale=1)

    @wrap
    def step(ids):
        table(ids).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()

    for number in ids:
        table(gl.tensor([2])).backward()
        if number == 7:
            with pytest.raises(IndexError):
                step(gl.tensor([number]))
        else:
            step(gl.tensor([number]))
            scaler.update()
    assert table.weight.flatten().tolist() == [-1, -1, -3]


@every_mode
def test_statistics_move_once_under_a_checkpoint(wrap):
    norm, x = nn.BatchNorm1d(1), gl.tensor([[1.0], [3.0]], requires_grad=True)
    block = wrap(lambda x: norm(x))
    for _ in range(2):
        gl.utils.checkpoint.checkpoint(block, x).sum().backward()
    assert norm.num_batches_tracked.item() == 2


def test_the_last_rate_of_a_schedule_is_guarded():
    optimizer = optim.SGD([leaf()], lr=1)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    f = gl.compile(lambda: gl.ones(1) * schedule.get_last_lr()[0])
    assert f().item() == 1
    schedule.step()
    assert f().item() == 0.5


def test_switching_gradients_off_for_good_is_repeated():
    f = gl.compile(lambda: gl.set_grad_enabled(False) and gl.ones(1))
    for _ in range(2):
        with gl.enable_grad():
            f()
            assert not gl.is_grad_enabled()


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_draw_from_a_captured_generator_is_refused(make):
    generator = make()
    with pytest.raises(gl.CompileError, match=r"generator\.random"):
        replayed(lambda x: x * generator.random())(gl.ones(1))


def test_a_new_seed_is_refused():
    with pytest.raises(gl.CompileError, match="seed"):
        replayed(lambda: gl.seed())()


def test_draws_of_another_thread_are_not_blamed_on_the_function():
    def draw():
        while not done.is_set():
            random.random()

    done = threading.Event()
    (thread := threading.Thread(target=draw)).start()
    try:
        assert replayed(lambda x: x + 1)(gl.ones(1)).item() == 2
    finally:
        done.set()
        thread.join()


FIRST_IMPORT = """
import numpy as np, gradloom as gl
f = gl.compile(lambda x: x * np.random.rand())
print(len({f(gl.ones(1)).item() for _ in range(3)}))
"""


def test_importing_numpy_random_inside_hides_no_draw():
    command = [sys.executable, "-W", "ignore", "-c", FIRST_IMPORT]
    assert subprocess.check_output(command, text=True).strip() == "3"


def test_a_tensor_that_is_replaced_in_a_container_is_followed():
    layer, state, box = nn.Identity(), {"h": gl.ones(1)}, types.SimpleNamespace(x=gl.ones(1))
    layer.masks = [gl.ones(1)]
    f = gl.compile(lambda: layer(state["h"]) * layer.masks[0] * box.x)
    assert f().item() == 1
    state["h"] = gl.full((1,), 2.0)
    assert f().item() == 2
    layer.masks[0] = gl.full((1,), 3.0)
    assert f().item() == 6
    box.x = gl.full((1,), 5.0)
    assert f().item() == 30


@every_mode
def test_a_checkpoint_repeats_the_draws_of_any_generator(wrap):
    generator, x = gl.Generator().manual_seed(0), leaf()
    block = wrap(lambda x: x * gl.rand(1, generator=generator))
    (y := gl.utils.checkpoint.checkpoint(block, x)).backward()
    assert x.grad.item() == y.item()


def test_methods_of_a_class_without_a_dict():
    class Slotted:
        __slots__ = ("scale",)
        scaled = gl.compile(lambda self, x: x * self.scale)
        doubled = classmethod(gl.compile(lambda cls, x: x * 2))

    slotted = Slotted()
    for slotted.scale in (3, 4):
        assert slotted.scaled(gl.ones(1)).item() == slotted.scale
    assert Slotted.doubled(gl.ones(1)).item() == 2

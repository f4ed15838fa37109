"""The contract of `gl.compile`: it equals eager, up to rounding."""

import dataclasses
import inspect
import random

import numpy as np
import pytest
from modes import python_runs, replayed
from oracle import assert_close

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim


def launches(function, *args):
    function(*args)
    before = gl.counters().launches
    function(*args)
    return gl.counters().launches - before


def training(wrap):
    gl.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 20), nn.GELU(), nn.Dropout(0.3), nn.Linear(20, 5))
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, wrap(step)


def test_a_training_step_equals_eager_and_traces_once():
    def run(wrap):
        model, optimizer, step = training(wrap)
        x, y, losses = gl.randn(60, 9), gl.randint(5, (60,)), []
        for n in range(6):
            optimizer.param_groups[0]["lr"] = 0.01 / (n + 1)
            losses.append(step(x[10 * n : 10 * n + 10], y[10 * n : 10 * n + 10]))
        return step, [*losses, *model.parameters(), *(p.grad for p in model.parameters())]

    (_, eager), (step, compiled) = run(lambda f: f), run(replayed)
    assert python_runs(step) == 1
    for a, b in zip(compiled, eager):
        assert_close(a, b)


def test_a_bad_index_raises_before_any_weight_changes():
    model, _, step = training(gl.compile)
    step(gl.randn(3, 9), gl.tensor([0, 1, 2]))
    before = [p.tolist() for p in model.parameters()]
    with pytest.raises(IndexError, match="7"):
        step(gl.randn(3, 9), gl.tensor([0, 7, 2]))
    assert [p.tolist() for p in model.parameters()] == before


def test_memory_is_flat():
    _, _, step = training(gl.compile)
    batch, live = (gl.randn(3, 9), gl.tensor([0, 1, 2])), []
    for _ in range(50):
        step(*batch)
        live.append(gl.counters().live_bytes)
    assert live[-1] <= live[2]


def test_elementwise_work_fuses_into_products_and_reductions():
    x, w, b = gl.randn(4, 10, 16), gl.randn(24, 16), gl.randn(24)
    assert launches(gl.compile(lambda x: (F.linear(x, w, b).tanh() * 2 + 1).relu()), x) == 1
    assert launches(gl.compile(lambda x: ((x - 1) * x.exp()).sum(-1).sqrt()), x) == 1


def test_an_evaluating_batch_norm_fuses_into_its_convolution():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    with gl.no_grad():
        # The norm's scale, and all the rest.
        assert launches(gl.compile(model), gl.randn(2, 4, 16, 16)) == 2


def test_dead_and_repeated_work_is_dropped():
    @gl.compile
    def f(x):
        x @ x.T
        return x @ x + x @ x

    assert launches(f, gl.randn(16, 16)) == 1


def test_temporaries_share_memory_and_explain_says_so(capsys):
    @gl.compile
    def chain(x):
        for _ in range(20):
            x = (x @ x).tanh()
        return x

    chain(gl.randn(50, 50))
    text = chain.explain()
    assert text in capsys.readouterr().out
    assert "40 ops in 20 launches" in text and "matmul + tanh" in text
    assert "20.2 kB arena for 190.0 kB of temporaries" in text


def test_guards():
    f = replayed(lambda x, y, scale=1: (x + y) * scale)
    a, b = gl.ones(4), gl.ones(4)
    calls = [
        lambda: f(a, b),
        lambda: f(a, b, scale=2),
        lambda: f(a, b, scale=2.0),
        lambda: f(a.double(), b),
        lambda: f(a[:2], b[:2]),
        lambda: f(a, a),
        lambda: f(a, b.clone().requires_grad_()),
        gl.no_grad(lambda: f(a, b)),
    ]
    results = [call().sum().item() for call in calls * 2]
    assert results == [8, 16, 16, 8, 4, 8, 8, 8] * 2
    assert python_runs(f) == len(calls)


def test_aliasing_is_guarded():
    state = gl.zeros(3)

    @gl.compile
    def f(x, y):
        x.add_(1)
        return y + state

    other = gl.zeros(6)
    assert f(gl.zeros(3), gl.zeros(3)).tolist() == [0, 0, 0]
    assert f(state, gl.zeros(3)).tolist() == [1, 1, 1]
    assert f(other[:3], other[2:5]).tolist() == [2, 1, 1]
    assert f(other[3:], other[1:4]).tolist() == [2, 2, 2]
    assert other.tolist() == [1] * 6


def test_gradients_accumulate_when_they_exist():
    w = gl.ones(2, requires_grad=True)
    f = replayed(lambda x: (w * x).sum().backward())
    for _ in range(4):
        f(gl.tensor([1.0, 2.0]))
    assert w.grad.tolist() == [4, 8] and python_runs(f) == 2
    w.grad = None
    f(gl.tensor([5.0, 6.0]))
    assert w.grad.tolist() == [5, 6] and python_runs(f) == 2


def test_training_mode_is_guarded():
    dropout = nn.Dropout(0.5)
    f, x = gl.compile(lambda x: dropout(x)), gl.ones(200)
    assert f(x).tolist() != f(x).tolist()
    dropout.eval()
    assert f(x).tolist() == x.tolist()


def test_replay_follows_buffers_that_moved():
    w = gl.ones(3)
    f = replayed(lambda: w.mul_(2).sum())
    assert f().item() == 6
    kept = w.clone()
    assert f().item() == 12 and kept.tolist() == [2, 2, 2]
    w.data = gl.full((3,), 5.0)
    assert f().item() == 30 and python_runs(f) == 1


def test_results_survive_the_next_call():
    total = gl.zeros(2)

    @gl.compile
    def f(x):
        before = total.clone()
        total[0] += x
        fresh = gl.tensor([1.0, 2.0])
        return before, fresh, x * 2

    first = f(gl.tensor(1.0))
    first[1].zero_()
    second = f(gl.tensor(5.0))
    assert [t.tolist() for t in first] == [[0, 0], [0, 0], 2]
    assert [t.tolist() for t in second] == [[1, 0], [1, 2], 10]


def test_a_returned_view_aliases_its_argument():
    f, data = gl.compile(lambda x: x[1:]), gl.zeros(3, 2)
    f(data[0]).fill_(1)
    f(data[2]).fill_(2)
    assert data.tolist() == [[0, 1], [0, 0], [0, 2]]


def test_structures_pass_through_and_calls_nest():
    @dataclasses.dataclass
    class Batch:
        x: object
        name: str

    inner = replayed(lambda x: x + 1)
    outer = gl.compile(lambda batch: {"y": [inner(inner(batch.x))], "name": batch.name})
    for value in (1.0, 2.0):
        result = outer(Batch(gl.tensor(value), "a"))
        assert result["y"][0].item() == value + 2 and result["name"] == "a"
    assert (python_runs(outer), python_runs(inner)) == (1, 0)


def test_backward_outside():
    def run(wrap):
        gl.manual_seed(0)
        first, rest = nn.Linear(3, 6), nn.Sequential(nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 6))
        model = wrap(rest)
        for _ in range(2):
            h = first(gl.randn(4, 3))
            (model(model(h)) * h).sum().backward()
        return [p.grad for p in (*first.parameters(), *rest.parameters())]

    for a, b in zip(run(gl.compile), run(lambda model: model)):
        assert_close(a, b)


def test_an_unused_result_leaves_its_gradients_absent():
    a, b = (gl.ones(2, requires_grad=True) for _ in range(2))
    gl.compile(lambda: (a * a, b * b))()[0].sum().backward()
    assert a.grad.tolist() == [2, 2] and b.grad is None


def test_requires_grad_set_inside_takes_effect():
    @gl.compile
    def slope(x):
        x.requires_grad_()
        return gl.autograd.grad((x * x).sum(), x)[0]

    for value in (1.0, 2.0):
        x = gl.tensor([value])
        assert slope(x).item() == 2 * value and x.requires_grad


def test_freezing_inside_is_repeated():
    w = gl.ones(1, requires_grad=True)

    @replayed
    def f(x):
        w.requires_grad_(False)
        return x * w

    for _ in range(2):
        assert not f(gl.ones(1)).requires_grad and not w.requires_grad
        w.requires_grad_()
    assert python_runs(f) == 1


def test_a_hook_added_later_takes_effect():
    w = gl.ones(1, requires_grad=True)
    f = gl.compile(lambda: gl.autograd.grad(w * 2, w)[0])
    assert f().item() == 2
    w.register_hook(lambda g: g * 10)
    assert f().item() == 20


def test_repeated_misses_warn_with_the_cause():
    f = gl.compile(lambda x, n: x + n)
    with pytest.warns(RuntimeWarning, match="Python argument went from 7 to 8"):
        for n in range(9):
            f(gl.ones(1), n)


def test_a_shape_is_traced_once_it_proves_common():
    f = gl.compile(lambda x: x + 1)
    for _ in range(10):
        assert [f(gl.ones(n)).sum().item() for n in range(40)] == [2 * n for n in range(40)]
    assert python_runs(f) == 2 + 38 * 8


losses = []


def reads_item(x):
    return x * x.sum().item()


def branches(x):
    return x if x.sum() > 0 else -x


def selects(x):
    return x[x > 0]


def draws_from_python(x):
    return x * random.random()


def draws_from_numpy(x):
    return x * np.random.rand()


def prints(x):
    print(end="")


def appends(x):
    losses.append(x.sum())


@pytest.mark.parametrize(
    "function",
    [reads_item, branches, selects, draws_from_python, draws_from_numpy, prints, appends],
)
def test_what_replay_cannot_repeat_names_the_line(function):
    lines, start = inspect.getsourcelines(function)
    with pytest.raises(gl.CompileError) as raised:
        replayed(function)(gl.ones(3))
    compiled = gl.compile(function)
    with pytest.warns(RuntimeWarning, match="runs deferred") as warned:
        for _ in range(20):
            compiled(gl.ones(3))
    (warning,) = warned
    for message in str(raised.value), str(warning.message):
        assert f"test_compile.py:{start + 1}" in message
        assert lines[1].strip() in message


def test_other_refusals():
    w = gl.ones(1, requires_grad=True)
    with pytest.raises(gl.CompileError, match="built outside"):
        replayed(lambda h: (h * 2).backward())(w * 2)
    with pytest.warns(RuntimeWarning, match="built outside"):
        gl.compile(lambda h: (h * 2).backward())(w * 3)
    assert w.grad.item() == 6
    with pytest.raises(gl.CompileError, match="changes a list"):
        replayed(lambda items: items.append(1))([])
    with pytest.raises(RuntimeError, match="create_graph=True"):
        gl.autograd.grad(gl.compile(lambda: w * w)(), w, create_graph=True)
    schedule = optim.lr_scheduler.StepLR(optim.SGD([w], lr=1), 1)
    with pytest.raises(gl.CompileError, match="step"):
        replayed(schedule.step)()


@pytest.mark.parametrize("order", [1, -1])
def test_a_captured_tensor_and_its_alias_get_their_own_gradients(order):
    weight = gl.ones(1, requires_grad=True)
    alias = weight.detach().requires_grad_()
    step = gl.compile(lambda x: (x * 2 + weight * 3).sum().backward())
    for x in (weight, alias)[::order]:
        step(x)
    assert (weight.grad.item(), alias.grad.item()) == (8, 2)


@pytest.mark.parametrize("base_is_argument", [False, True])
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_a_returned_view_shows_in_its_base_history(base_is_argument, written):
    def with_view(x):
        base = x if base_is_argument else x * 1
        return base, base[1:]

    x = gl.ones(2, requires_grad=True)
    pair = gl.compile(with_view)(x * 2)
    pair[written].mul_(3)
    pair[1 - written].sum().backward()
    assert x.grad.tolist() == [2 * written, 6]


def test_a_copy_before_an_update_stays_within_a_smaller_storage():
    class Identity(gl.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x)

    weight = gl.ones(1, requires_grad=True)

    @gl.compile
    def step(x):
        y = Identity.apply(x, weight).detach()
        y[0] = 7
        return y

    for x in (gl.ones(20_000_000)[:2], gl.ones(2)):
        assert step(x).tolist() == [7, 1]


def test_a_module_made_inside_causes_no_new_trace():
    layers = nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Sigmoid())
    f = replayed(lambda x: nn.Identity()(layers[:-1](x)))
    assert [f(gl.tensor(-1.0)).item() for _ in range(3)] == [0, 0, 0]
    assert python_runs(f) == 1


def test_an_absolute_storage_offset_is_guarded():
    f, data = gl.compile(lambda x: x.as_strided((1,), (1,), 2) + 0, fullgraph=True), gl.arange(6)
    assert f(data[:3]).item() == f(data[2:5]).item() == 2

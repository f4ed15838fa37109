"""`gl.defer()`: any program gives its eager result, from plans that are cached."""

import gc
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from oracle import assert_close

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim
from gradloom.backends import backends
from gradloom.compiler.plan import Plan
from gradloom.tensor.dispatch import host_call
from gradloom.tensor.lazy import plans


@pytest.fixture
def planned():
    """A mock that counts the graphs that are compiled, from an empty cache."""
    compile_graph = mock.Mock(wraps=plans.compile_graph)
    with mock.patch.multiple(plans, compile_graph=compile_graph, _cache={}):
        yield compile_graph


def launches():
    return gl.counters().launches


def test_work_waits_for_a_value_and_is_fused():
    x = gl.ones(100)
    with gl.defer():
        before = launches()
        y = ((x + 1).exp() * 2).sum()
        (x @ x).sin()
        assert gl.is_deferred() and launches() == before and y.shape == ()
        assert y.item() == pytest.approx(200 * np.exp(2))
        assert launches() == before + 1
    assert not gl.is_deferred()


def test_a_block_ends_with_its_work_done_even_if_it_raises():
    x = gl.zeros(2)
    with pytest.raises(KeyError), gl.defer():
        x.add_(1)
        raise KeyError
    before = launches()
    assert x.tolist() == [1, 1] and launches() == before


def train(steps=6, between=lambda: None):
    """A step with all that `gl.compile` cannot replay."""
    gl.manual_seed(0)
    model = nn.Sequential(
        *(nn.Embedding(11, 24), nn.Linear(24, 40), nn.BatchNorm1d(40), nn.GELU()),
        *(nn.Dropout(0.1), nn.LayerNorm(40), nn.Linear(40, 11)),
    )
    optimizer = optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    schedule, data = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), gl.randint(11, (3000,))
    log = []
    for step in range(steps):
        ids = gl.cat([data[start : start + 20] for start in (7 * step, 1000 - 31 * step)])
        logits = model(ids)
        penalty = logits.square() * (0.25 * step)
        loss = F.cross_entropy(logits, ids.roll(1)) + penalty.mean()
        # Only the garbage collector can free these.
        cycle = [logits, penalty]
        cycle.append(cycle)
        del cycle, logits, penalty
        between()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        log.append(loss.item() if loss > 0 else 0.0)
    return [gl.tensor(log), *model.state_dict().values()]


@pytest.mark.everywhere(always=True)
def test_training_equals_eager():
    for ours, eager in zip(gl.defer()(train)(), train(), strict=True):
        assert_close(ours, eager, 1e-3 if ours.is_floating_point() else None)


def test_numbers_and_slices_that_change_make_no_new_plan(planned):
    with gl.defer():
        train(3, gc.collect)
        count = planned.call_count
        train(6, gc.collect)
    assert planned.call_count == count


def test_bits_depend_neither_on_the_cache_nor_on_the_collector(planned):
    def bits(between):
        with gl.defer():
            return [x.numpy().tobytes() for x in train(3, between)]

    gc.disable()
    try:
        assert bits(lambda: None) == bits(lambda: None) == bits(gc.collect)
    finally:
        gc.enable()


def test_a_step_runs_at_the_optimizer():
    w = gl.ones(3, requires_grad=True)
    optimizer = optim.SGD([w], lr=1)
    with gl.defer():
        (w * 2).sum().backward()
        optimizer.step()
        before = launches()
        assert w.tolist() == [-1] * 3 and launches() == before


def test_a_long_loop_is_cut_into_pieces_that_share_a_plan(planned):
    with gl.defer():
        x, before = gl.tensor([0.0, 1.0]), launches()
        for _ in range(3000):
            x = (x * 1).abs() + 1
        assert launches() > before
        assert x.tolist() == [3000, 3001] and planned.call_count <= 3


def test_reads_masks_and_prints_just_work():
    with gl.defer():
        x = gl.arange(4.0) - 1
        assert x[x > 0].tolist() == [1, 2] and repr(x * 2) == "tensor([-2.,  0.,  2.,  4.])"
        x[x.argmax()].add_(1)
        assert x.tolist() == [-1, 0, 1, 3]


@pytest.mark.parametrize("depth", [0, 1, 100])
def test_a_bad_index_raises_at_its_line_and_loses_nothing(depth):
    table, ids = nn.Embedding(4, 2), gl.tensor([1, 4])
    with gl.defer():
        kept = table.weight.sum() * 2
        for _ in range(depth):
            ids = ids + 0
        with pytest.raises(IndexError, match="4"):
            table(ids)
        assert kept.item() == pytest.approx(2 * table.weight.sum().item())
        assert gl.equal(table(ids - 1), table.weight[::3])


def test_a_check_of_pending_ids_does_not_cut_the_graph():
    table, x = nn.Embedding(4, 2), gl.ones(2)
    with gl.defer():
        y = x * 2
        table(gl.arange(4))
        assert y._cell.buffer.memory is None


def test_a_host_call_runs_at_once():
    seen = []
    with gl.defer():
        host_call("look", lambda x: seen.append(x.tolist()), [gl.ones(2) * 3], [])
        assert seen == [[3, 3]]


def test_equal_values_stay_independent():
    with gl.defer():
        x = gl.ones(4) * 2
        a, b, c = x.exp(), x.exp(), x.clone()
    a[0], x[1] = 0, 0
    assert b[0].item() == pytest.approx(np.exp(2)) and c.tolist() == [2] * 4


def test_a_write_from_another_thread_does_not_reach_earlier_work():
    x = gl.ones(4)
    with gl.defer():
        y = x * 2
        (thread := threading.Thread(target=lambda: x[:2].zero_())).start()
        thread.join()
        z = x + 1
        (thread := threading.Thread(target=lambda: z[:1].add_(1))).start()
        thread.join()
        assert (y.tolist(), z.tolist()) == ([2] * 4, [2, 1, 2, 2])


def test_weights_outlive_work_that_runs_out_of_memory():
    w = gl.ones(3)
    with gl.defer():
        huge = gl.ones(1).expand(1 << 50) + 1
        w.add_(1)
        with pytest.raises(MemoryError):
            gl.synchronize()
        assert w.tolist() == [1, 1, 1] and (w + gl.rand(3)).shape == (3,)
        with pytest.raises(RuntimeError, match="no value"):
            huge[0].item()


def test_ctrl_c_waits_for_the_plan():
    run = Plan.run

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(Plan, "run", interrupted), gl.defer():
            y = gl.ones(2) + 1
            with pytest.raises(KeyboardInterrupt):
                y.tolist()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert y.tolist() == [2, 2]


class _Descent(optim.Optimizer):
    def step(self):
        with gl.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.01 * parameter.grad)


@pytest.mark.parametrize("reads_loss", [False, True])
@pytest.mark.parametrize("rows", [8, 256, 2048])
@pytest.mark.parametrize("make", [optim.Adam, lambda parameters: _Descent(parameters, {})])
def test_peak_memory_is_no_higher_than_eager(make, rows, reads_loss):
    def peak():
        model = nn.Sequential(
            *(f() for _ in range(6) for f in (lambda: nn.Linear(256, 256), nn.GELU))
        )
        optimizer, x = make(model.parameters()), gl.randn(rows, 256)
        counters = backends[x.device].counters
        for _ in range(2):
            gl.synchronize()
            optimizer.zero_grad()
            counters.peak_bytes = before = counters.live_bytes
            loss = model(x).square().mean()
            reads_loss and loss.item()
            loss.backward()
            optimizer.step()
        return counters.peak_bytes - before

    # A plan is not cut into more stages to save 16 KiB.
    assert gl.defer()(peak)() <= peak() + (16 << 10)


def _evaluate(model):
    total = gl.zeros(())
    with gl.no_grad():
        for _ in range(20):
            total = total + model(gl.from_numpy(np.ones((256, 256), np.float32))).sum()


def _accumulate(model):
    x = gl.randn(256, 256)
    for turn in range(8):
        model(x + turn).square().mean().backward()


@pytest.mark.parametrize("loop", [_evaluate, _accumulate])
def test_a_loop_with_no_step_keeps_one_turn(loop):
    def peak(mode):
        model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256))
        counters = backends[model[0].weight.device].counters
        counters.peak_bytes = before = counters.live_bytes
        mode(loop)(model)
        return counters.peak_bytes - before

    assert peak(gl.defer()) <= peak(lambda function: function) + (16 << 10)


WHOLE_PROGRAM = """
import threading, gradloom as gl
gl.set_deferred(True)
def work():
    before = gl.counters().launches
    y = gl.ones(3) * 2
    print(gl.counters().launches - before, y.sum().item())
work()
(thread := threading.Thread(target=work)).start()
thread.join()
gl.set_deferred(False)
work()
"""


def test_set_deferred_holds_for_the_whole_program():
    printed = subprocess.check_output([sys.executable, "-c", WHOLE_PROGRAM], text=True)
    assert printed.splitlines() == ["0 6.0", "0 6.0", "2 6.0"]


@pytest.mark.parametrize("first", [700, 0, 10**6])
def test_a_recording_is_not_swept_and_the_collectors_threshold_comes_back(first):
    usual, x, cosine = gc.get_threshold(), gl.ones(1), gl.compile(gl.cos)
    gc.collect()
    gc.set_threshold(first)
    try:
        with gl.defer():
            before = gc.get_stats()
            kept = [x + n for n in range(300)]
            assert gc.get_stats() == before
            assert kept[-1].item() == 300
            assert gc.get_threshold() == (first, *usual[1:])
            cosine(x), cosine(x)
        assert gc.get_threshold() == (first, *usual[1:])
    finally:
        gc.set_threshold(*usual)


def test_long_graphs_that_differ_in_one_formula_have_plans_of_their_own():
    for power in 2, 3:
        with gl.defer():
            y = (gl.ones(4) + 1) ** power
            for _ in range(100):
                y = y.abs()
        assert y.tolist() == [2**power] * 4

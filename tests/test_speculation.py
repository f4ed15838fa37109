"""A plan that is begun while its ops are still being recorded gives the bits of any other."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from weakref import WeakValueDictionary

import pytest
from guarded import guarded_memory
from modes import MODES, on_one_thread
from random_programs import random_program
from sampling import seeds
from test_random_programs import observe

import gradloom as gl
import gradloom.nn.functional as F
from gradloom import nn, optim
from gradloom.backends import backends
from gradloom.backends.cpu.head_start import CpuHeadStart
from gradloom.compiler.early import EarlyRun
from gradloom.tensor.lazy import speculation
from gradloom.tensor.lazy.graph import LazyGraph


@pytest.fixture
def outcomes(monkeypatch):
    """Counts the guesses that were "kept" or "dropped", and the "waves" and "stages" run early.

    Even the smallest plan is begun early.
    """
    counts, threads = Counter(), gl.get_num_threads()
    stop_guess, stop_run = LazyGraph._stop_speculating, EarlyRun.stop

    def counted_guess(graph, cached=None):
        guessed, progress = graph._speculation, stop_guess(graph, cached)
        counts["kept" if progress else "dropped"] += guessed is not None
        return progress

    def counted_run(run):
        progress = stop_run(run)
        counts.update(stages=run.stage, waves=getattr(run.head_start, "done", 0) or 0)
        return progress

    monkeypatch.setattr(LazyGraph, "_stop_speculating", counted_guess)
    monkeypatch.setattr(EarlyRun, "stop", counted_run)
    monkeypatch.setattr(speculation, "_LEAST_CYCLES", 0)
    monkeypatch.setattr(speculation, "_SHARE_OF_PEAK", 1)
    monkeypatch.setattr(speculation, "_latest", WeakValueDictionary())
    gl.set_num_threads(3)
    yield counts
    gl.set_num_threads(threads)


@pytest.fixture
def keen(outcomes, monkeypatch):
    """As `outcomes`, and whatever is allowed has run before the next op is recorded."""
    allow = CpuHeadStart.allow

    def allow_and_wait(head_start, count):
        allow(head_start, count)
        while head_start.backlog():
            time.sleep(0)
            allow(head_start, count)

    monkeypatch.setattr(CpuHeadStart, "allow", allow_and_wait)
    monkeypatch.setattr(speculation, "STRIDE", 1)
    return outcomes


def network():
    gl.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout())
        for _ in range(3)
    ]
    return nn.Sequential(nn.Embedding(50, 64), *blocks, nn.Flatten(), nn.Linear(32 * 64, 50))


@gl.defer()
def train(steps, is_due=lambda step: True, factor=lambda step: 1 + step):
    model, seen = network(), []
    optimizer, ids = optim.AdamW(model.parameters()), gl.randint(50, (steps, 8, 33))
    for step in range(steps):
        loss = F.cross_entropy(model(ids[step, :, 1:]), ids[step, :, 0]) * factor(step)
        loss.backward()
        if is_due(step):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        seen.append(loss.item())
    return seen, [x.numpy().tobytes() for x in model.state_dict().values()]


def test_most_of_a_training_step_can_run_before_the_flush(keen):
    assert train(10) == on_one_thread(train, 10)
    assert keen["kept"] >= 5 and not keen["dropped"]
    assert keen["stages"] >= keen["kept"]


def test_workers_and_python_may_race(outcomes):
    assert train(60) == on_one_thread(train, 60) and outcomes["kept"] > 50


def test_plans_that_take_turns_are_guessed_in_turn(keen):
    def every_third(step):
        return step % 3 == 2

    assert train(24, every_third) == on_one_thread(train, 24, every_third)
    assert keen["kept"] >= 10 and not keen["dropped"]


def test_a_wrong_guess_changes_no_weight_and_no_statistic(keen):
    def irregular(step):
        return step not in (7, 13, 14, 19)

    assert train(24, irregular) == on_one_thread(train, 24, irregular)
    assert keen["kept"] and keen["dropped"]


def test_a_tensor_in_place_of_a_number_is_another_plan(keen):
    def factor(step):
        return gl.tensor(3.0) if step == 7 else 1e39 if step == 9 else 2.0

    found, expected = train(10, factor=factor), on_one_thread(train, 10, lambda _: True, factor)
    assert found == expected and keen["dropped"]


def test_another_formula_under_the_same_name_is_another_plan(keen):
    x = gl.ones(8, 8)
    with gl.defer():
        for step in range(8):
            y = x @ x @ x
            assert y.add(y, alpha=1 + step // 7).sum().item() == 64 * 64 * (2 + step // 7)
    assert keen["kept"] and keen["dropped"]


@pytest.mark.parametrize("fixture", ["keen", "outcomes"])
def test_the_peak_of_memory_does_not_rise(fixture, request, monkeypatch):
    """A run begins only when the old gradients have gone."""
    outcomes = request.getfixturevalue(fixture)
    monkeypatch.setattr(speculation, "_SHARE_OF_PEAK", 1 << 60)

    @gl.defer()
    def peak():
        model, x, peaks = (
            nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))),
            gl.ones(512, 256),
            [],
        )
        optimizer = optim.SGD(model.parameters(), 1e-6)
        for _ in range(8):
            backends[x.device].counters.peak_bytes = 0
            start, loss = gl.counters().live_bytes, model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            peaks.append(gl.counters().peak_bytes - start)
        return peaks[-1]

    assert peak() <= on_one_thread(peak) + 4096 and outcomes["kept"]


def test_a_smaller_buffer_is_not_read_past_its_end(keen):
    """Where a view lies in an updated buffer is part of the plan, and not of the recorded ops."""
    with gl.defer():
        for size in [1 << 22] * 6 + [8]:
            x = gl.ones(size)
            gl.synchronize()
            total = x[-8:].cumsum(0).flip(0).cumsum(0).flip(0)
            assert keen["dropped"] == (size == 8)
            x[:1] += 1
            assert total[0].item() == 36
    assert keen["kept"]


def test_an_error_in_the_middle_of_a_step_loses_nothing(keen):
    model, ids, seen = network().eval(), gl.randint(50, (8, 32)), set()
    with gl.defer(), gl.no_grad():
        for step in range(8):
            logits = model(ids)
            if step == 6:
                with pytest.raises(IndexError, match="50"):
                    F.cross_entropy(logits, ids[:, 0] * 0 + 50)
            seen.add(logits.numpy().tobytes())
    assert len(seen) == 1 and keen["kept"] >= 2


def test_threads_share_the_workers(outcomes):
    model, ids = network().eval(), gl.randint(50, (3, 8, 32))
    seen = [set() for _ in ids]

    def predict(number):
        for _ in range(40):
            with gl.defer(), gl.no_grad():
                logits = model(ids[number])
                time.sleep(0.0002)
                seen[number].add(logits.numpy().tobytes())

    def eager():
        for _ in range(200):
            gl.ones(64, 64) @ gl.ones(64, 64)

    threads = [threading.Thread(target=predict, args=[n]) for n in range(3)]
    for thread in (threads := [*threads, threading.Thread(target=eager)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(each) for each in seen] == [1] * 3 and outcomes["kept"]


def test_the_thread_count_may_change_under_a_head_start(outcomes):
    model, ids, seen = network().eval(), gl.randint(50, (8, 32)), set()
    for step in range(30):
        with gl.defer(), gl.no_grad():
            logits = model(ids)
            gl.set_num_threads(1 + step % 4 if step > 8 else 3)
            seen.add(logits.numpy().tobytes())
    assert len(seen) == 1 and outcomes["kept"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_an_exit_under_a_head_start():
    program = """
        import os, gradloom as gl
        from gradloom.backends import backends
        gl.set_num_threads(2)
        gl.set_deferred(True)
        x = gl.eye(500)
        gl.synchronize()
        def chain(y=x):
            for _ in range(40):
                y = y @ x
            return y.sum()
        totals = [chain().item() for _ in range(5)]
        total = chain()
        print(backends[x.device].pool.borrower is not None, flush=True)
        if not (child := os.fork()):
            os._exit(total.item() != 500)
        print(os.waitpid(child, 0)[1], total.item())
        total = chain()
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.split() == ["True", "0", "500.0"]


@seeds(6, 60, 600)
def test_random_program(seed, keen):
    program = random_program(seed)

    def run():
        seen = observe(program, gl, MODES["deferred"])
        return {name: array.tobytes() for name, array in seen.items()}

    expected = on_one_thread(run)
    with guarded_memory():
        assert all(run() == expected for _ in range(5))

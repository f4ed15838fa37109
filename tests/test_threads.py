"""What threads may share, and Ctrl-C."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradloom as gl
import gradloom.nn.functional as F
from gradloom.data import DataLoader


def in_threads(*functions):
    """Their results. The threads switch far more often than they would by themselves."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return [job.result() for job in [pool.submit(each) for each in functions]]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_never_repeat_a_draw(compiled):
    x = gl.ones(128)
    draw = gl.compile(lambda: F.dropout(x)) if compiled else lambda: gl.randn(8)
    draw()
    draws = in_threads(*[lambda: [draw().numpy().tobytes() for _ in range(500)]] * 4)
    assert len({each for own in draws for each in own}) == 2000


# Whether one thread's write cuts another's trace is a matter of timing. The sum is right anyway.
@pytest.mark.filterwarnings("ignore:gl.compile.*by a thread that shares its tensors")
@pytest.mark.parametrize("compiled", [False, True])
def test_threads_lose_no_gradient(compiled):
    w = gl.zeros(3, requires_grad=True)

    def step():
        (w * 1).sum().backward()

    step = gl.compile(step) if compiled else step
    in_threads(*[lambda: [step() for _ in range(500)]] * 4)
    assert w.grad.tolist() == [2000] * 3


def _through_a_view(x, row):
    x[row] += 1


def _through_ids(x, row):
    x[gl.tensor([row])] += 1


def _through_index_add(x, row):
    x.index_add_(0, gl.tensor([row]), gl.ones(1, x.shape[1]))


@pytest.mark.parametrize("add_one", [_through_a_view, _through_ids, _through_index_add])
def test_threads_lose_no_write_and_clones_stay_as_they_were(add_one):
    x = gl.zeros(4, 4096)

    def writer(row):
        return lambda: [add_one(x, row) for _ in range(200)]

    def clones():
        return [(clone := x.clone(), clone[:, 0].tolist()) for _ in range(200)]

    *_, seen = in_threads(*map(writer, range(4)), clones)
    assert (x == 200).all()
    assert all(clone[:, 0].tolist() == then for clone, then in seen)


@pytest.mark.parametrize(
    "unchanged", [F.relu, F.leaky_relu, lambda x, inplace: F.dropout(x, 1e-30, inplace=inplace)]
)
def test_a_layer_in_place_loses_no_write(unchanged):
    x = gl.zeros(4, 64)

    def writer(row):
        return lambda: [(x[row].add_(1), unchanged(x, inplace=True)) for _ in range(200)]

    in_threads(*map(writer, range(4)))
    assert (x == 200).all()


_FORKING = """
import os, threading
import gradloom as gl

def first_uses():
    for name in "sin_", "cos_", "exp_", "tanh_", "sqrt_":
        getattr(gl.ones(5), name)()

gl.ones(2).sum()
(thread := threading.Thread(target=first_uses)).start()
while thread.is_alive():
    if not (child := os.fork()):
        os._exit(gl.ones(2).sum().item() != 2)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_may_come_while_a_thread_compiles_an_in_place_op():
    subprocess.run([sys.executable, "-c", _FORKING], check=True, timeout=60)


class Calls:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.function()


def test_a_worker_gets_a_new_seed_in_each_epoch():
    def epochs():
        gl.manual_seed(5)
        loader = DataLoader(
            Calls(np.random.rand),
            num_workers=1,
            worker_init_fn=lambda _: np.random.seed(gl.initial_seed() % 2**32),
        )
        return [tuple(batch.item() for batch in loader) for _ in range(3)]

    first = epochs()
    assert len(set(first)) == 3
    assert epochs() == first


@pytest.mark.parametrize("workers", [0, 2])
def test_every_function_means_the_same_generator_inside_a_loader(workers):
    def sample():
        state, first = gl.get_rng_state(), gl.rand(4)
        gl.set_rng_state(state)
        repeats = gl.equal(gl.rand(4, generator=gl.default_generator), first)
        gl.manual_seed(7)
        seeded = gl.initial_seed() == gl.default_generator.initial_seed() == 7
        return repeats and seeded and gl.seed() == gl.initial_seed()

    gl.manual_seed(3)
    batches = iter(DataLoader(Calls(sample), num_workers=workers))
    before = gl.get_rng_state()
    assert all(batches)
    assert (gl.initial_seed(), gl.get_rng_state()) == (3, before)


def test_a_copy_of_the_default_generator_is_independent():
    twin = copy.deepcopy(gl.default_generator)
    assert gl.equal(gl.rand(4, generator=twin), gl.rand(4))


_INTERRUPTED = """
import random, signal, time
import gradloom as gl

w, x = gl.ones(4, requires_grad=True), gl.ones(4)

def step():
    (w * x + 1).sum().backward()
    return [x + 1 for _ in range(4)]

replayed = gl.compile(step)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for work, reach in (step, 3e-4), (replayed, 3e-4), (lambda: gl.compile(step)(), 3e-3):
    work(), work()
    for _ in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, reach))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                work()
            time.sleep(5)
        except KeyboardInterrupt:
            assert gl.is_grad_enabled() and (x + 1).tolist() == [2] * 4
        else:
            raise SystemExit("an interrupt was lost")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_no_interrupt_is_lost_or_leaves_a_mode_set():
    done = subprocess.run([sys.executable, "-c", _INTERRUPTED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""Cases that every rank of a job runs: `mpiexec -n 3 python -m ranks losses layers`.

A case is a function `case_*(world)` in a module here. Ranks start slowly, so one job runs many.
With the argument `full`, cases try every combination and not a covering sample.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import gradloom as gl
from gradloom import parallel
from gradloom.nn.parameter import shard_of

FULL = "full" in sys.argv[1:]
MODES = (lambda function: function), gl.defer(), gl.compile


def start(size, *arguments, cwd=None):
    """`python *arguments` on `size` ranks of this host."""
    tests = Path(__file__).parents[1]
    paths = [tests, Path(gl.__file__).parents[1]]
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": folders, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    return subprocess.Popen(
        ["mpiexec", "-hosts", "127.0.0.1", "-n", str(size), sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def finish(job):
    """The exit status and the output. A job that hangs is ended, and fails the test."""
    try:
        output, _ = job.communicate(timeout=900)
    finally:
        with suppress(ProcessLookupError):
            job.send_signal(signal.SIGTERM)
    return job.returncode, output


def launch(size, *arguments, cwd=None):
    return finish(start(size, *arguments, cwd=cwd))


def close(got, expected, tolerance=2e-5):
    got, expected = (
        x.detach().cpu().double().numpy() if gl.is_tensor(x) else x for x in (got, expected)
    )
    assert np.shape(got) == np.shape(expected), (np.shape(got), np.shape(expected))
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    atol = tolerance * min(scale, 1)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=atol, equal_nan=False)


@contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"expected {kind.__name__}")


@contextmanager
def collectives(group, expected):
    before = group.counters().collectives
    yield
    assert (found := group.counters().collectives - before) == expected, found


@contextmanager
def shared_folder(world):
    with tempfile.TemporaryDirectory() as own:
        yield Path(world.all_gather_object(own)[0])
        world.barrier()


def layouts(world, vocab_size=11):
    """A prime vocabulary: cut exactly and unevenly, then with padding and an all-padding rank."""
    uneven = parallel.apportion(vocab_size, range(1, world.size + 1))
    padded = [*parallel.apportion(vocab_size + 2, [1] * (world.size - 1)), 3]
    hollow = [0, *parallel.apportion(vocab_size + 1, [1] * (world.size - 1))]
    return [parallel.VocabLayout(each, vocab_size) for each in (uneven, padded, hollow)]


def columns(whole, layout, world, dim=-1, padding=np.nan):
    """This rank's part of `whole` along `dim`, at its storage width."""
    (start, stop), moved = layout.interval(world.rank), whole.detach().movedim(dim, 0)
    filler = moved.new_full((sum(layout.widths) - layout.vocab_size, *moved.shape[1:]), padding)
    return gl.cat([moved, filler])[start:stop].movedim(0, dim).contiguous().clone()


def own_part(whole, parameter):
    """What `parameter` should hold of `whole`."""
    if (shard := shard_of(parameter)) is None:
        return whole
    runs = whole.detach().cpu().unflatten(shard.axis, (shard.parts, shard.size))
    layout = parallel.VocabLayout(shard.widths, shard.size)
    return columns(runs, layout, shard.group, shard.axis + 1, 0).flatten(shard.axis, shard.axis + 1)


def same_model(sharded, whole, tolerance=2e-5, gradients=True):
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        close(ours, own_part(theirs, ours), tolerance)
        if gradients:
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                close(ours.grad, own_part(theirs.grad, ours), tolerance)

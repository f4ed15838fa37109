"""A 50,257-word head and loss on two one-core ranks: `python -m benchmarks.parallel`.

A step is forward, backward and Adam. The contenders take turns in one job, so they see the same
machine. Ranks are pinned to cores, which needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gradloom as gl
import gradloom.nn.functional as F
from benchmarks.runner import RATE, peak_megabytes
from gradloom import nn, optim, parallel

WORDS, TOKENS, WIDTH = 50_257, 2048, 256


def batch():
    rng = np.random.default_rng(0)
    return rng.standard_normal((TOKENS, WIDTH), np.float32), rng.integers(WORDS, size=TOKENS)


def our_step(group=None, shares=(1, 1)):
    """Without a group, the step of one process."""
    gl.manual_seed(0)
    if group is None:
        head = nn.Linear(WIDTH, WORDS, bias=False)
    else:
        layout = parallel.VocabLayout(parallel.apportion(WORDS, shares), WORDS)
        head = parallel.VocabParallelProjection(WIDTH, layout, group, bias=False)
    optimizer, (x, targets) = optim.Adam(head.parameters(), RATE), map(gl.from_numpy, batch())
    x.requires_grad_()

    @gl.compile
    def step():
        optimizer.zero_grad()
        x.grad = None
        if group is None:
            loss = F.linear_cross_entropy(x, head.weight, targets)
        else:
            loss = parallel.vocab_parallel_linear_cross_entropy(
                x, head.weight, targets, layout, group
            )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def alone(world):
    """The step of one process. The other rank sleeps, since spinning could slow it down."""
    from mpi4py import MPI

    step = (lambda: 0) if world.rank else our_step()

    def run():
        loss, done = step(), MPI.COMM_WORLD.Ibarrier()
        while not done.Test():
            time.sleep(0.002)
        return loss

    return run


def torch_step(world, folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, parallel

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=2)
    gl.manual_seed(0)
    head = torch.nn.Linear(WIDTH, WORDS, bias=False)
    head.weight.data = torch.from_numpy(nn.Linear(WIDTH, WORDS, False).weight.detach().numpy())
    style = parallel.ColwiseParallel(output_layouts=Shard(1), use_local_output=False)
    head = parallel.parallelize_module(head, dist.init_device_mesh("cpu", (2,)), style)
    optimizer = torch.optim.Adam(head.parameters(), RATE, fused=True)
    x, targets = map(torch.from_numpy, batch())
    x.requires_grad_()

    def step():
        optimizer.zero_grad()
        x.grad = None
        with parallel.loss_parallel():
            loss = torch.nn.functional.cross_entropy(head(x), targets)
            loss.backward()
        optimizer.step()
        return loss.detach().to_local()

    return step


def race(world, steps, rounds):
    """The median seconds of each step, after a round that compiles. Their losses must agree."""
    times, losses = np.zeros((2, rounds + 1, len(steps)))
    for turn in range(rounds + 1):
        for place, step in enumerate(steps):
            world.barrier()
            start = time.perf_counter()
            losses[turn, place] = float(step())
            world.barrier()
            times[turn, place] = time.perf_counter() - start
    if not world.rank:
        np.testing.assert_allclose(losses[:, 0], losses[:, 1], 1e-4)
    return np.median(times[1:], 0)


def scaling(world, options):
    one, two = race(world, [alone(world), our_step(world)], options.rounds)
    return f"one core {one * 1e3:.0f} ms, two ranks {two * 1e3:.0f} ms, {one / two:.2f}x"


def peer(world, options):
    theirs, ours = race(world, [torch_step(world, options.folder), our_step(world)], options.rounds)
    return f"loss_parallel {theirs * 1e3:.0f} ms, ours {ours * 1e3:.0f} ms, {theirs / ours:.2f}x"


@contextmanager
def slowed(world):
    """The second rank shares its core with a process that only spins."""
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if world.rank else None
    try:
        yield
    finally:
        if rival:
            rival.kill()
            rival.wait()


def balance(world, options):
    with slowed(world):
        shares = parallel.measure_shares(world)
        equal, auto = race(world, [our_step(world), our_step(world, shares)], options.rounds)
    return (
        f"one rank at half speed: equal shares {equal * 1e3:.0f} ms, measured shares "
        f"{shares[0]:.2f},{shares[1]:.2f} {auto * 1e3:.0f} ms, {equal / auto:.2f}x"
    )


def memory(world, options):
    before, step = peak_megabytes(), our_step(world if world.size > 1 else None)
    for _ in range(2):
        step()
    peaks = gl.counters().peak_bytes / 1e6, peak_megabytes(), peak_megabytes() - before
    tensors, process, growth = map(max, zip(*world.all_gather_object(peaks)))
    return (
        f"peak of each of {world.size}: tensors {tensors:.0f} MB, process {process:.0f} MB, "
        f"{growth:.0f} MB above the start"
    )


PARTS = {
    "scaling": (scaling, [2]),
    "peer": (peer, [2]),
    "balance": (balance, [2]),
    "memory": (memory, [1, 2]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        world = parallel.init()
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[world.rank]])
        gl.set_num_threads(1)
        result = PARTS[options.only[0]][0](world, options)
        if not world.rank:
            print(result, flush=True)
        return
    launcher = Path(sys.executable).with_name("mpiexec")
    for name in options.only:
        for size in PARTS[name][1]:
            with tempfile.TemporaryDirectory() as folder:
                rank = ["--only", name, "--rounds", str(options.rounds), "--folder", folder]
                command = [sys.executable, "-m", "benchmarks.parallel", *rank]
                subprocess.run(
                    [launcher, "-hosts", "127.0.0.1", "-n", str(size), *command], check=True
                )


if __name__ == "__main__":
    main()

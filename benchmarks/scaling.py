"""Threads, shared cores, ten times the size and a long run: `python -m benchmarks.scaling`."""

import gc
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import gradloom as gl
from benchmarks.runner import Runner, make_step, peak_megabytes, save_weights, timed
from benchmarks.workloads import normal, sequences, tokens
from gradloom.backends import backends

MATRIX_BOUND = ("rnn", "gru", "lstm", "head", "word_lstm", "gpt", "cnn")


def alternating(*timers, rounds=5):
    """The median of each timer's steps, over rounds in which they take turns."""
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [median(np.concatenate(each)) for each in zip(*times)]


def threads():
    most = gl.get_num_threads()

    def timer(name, count):
        gl.set_num_threads(count)
        (step := make_step("gradloom", name))()
        return lambda: gl.set_num_threads(count) or timed(step, 0.2)

    for name in MATRIX_BOUND:
        one, two = alternating(timer(name, 1), timer(name, 2), rounds=3 if name == "head" else 7)
        print(f"{name}: two threads are {one / two:.2f} times as fast as one", flush=True)
    gl.set_num_threads(most)


def shared_cores(name):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(name, weights := Path(folder) / "weights.npz")
        runners = [Runner("gradloom", name, weights) for _ in range(2)]

    def together(count):
        for runner in runners[:count]:
            runner.begin(0.7)
        return np.mean([np.mean(runner.finish()) for runner in runners[:count]], keepdims=True)

    alone, both = alternating(lambda: together(1), lambda: together(2))
    print(f"{name}: two runs on the same cores each take {both / alone:.2f} times as long")
    for runner in runners:
        runner.close()


def growth(title, name, sized):
    """`sized(rng, factor)` gives a batch and the model's sizes."""
    counters, steps, peaks = backends[gl.device("cpu")].counters, [], []
    for factor in (1, 10):
        batch, sizes = sized(np.random.default_rng(0), factor)
        gc.collect()
        before = counters.peak_bytes = counters.live_bytes
        steps.append(make_step("gradloom", name, batch=batch, **sizes))
        steps[-1]()
        peaks.append(counters.peak_bytes - before)
    small, large = alternating(*(lambda step=step: timed(step, 0.2) for step in steps), rounds=3)
    print(f"ten times {title}: time x{large / small:.1f}, memory x{peaks[1] / peaks[0]:.1f}")


def head_batch(rng, factor):
    return [normal(rng, 512, 256), rng.integers(8000, size=512)], {"words": 8000 * factor}


def long_run(steps=5000):
    step = make_step(
        "gradloom", "gpt", batch=tokens(65, 2, 16)(np.random.default_rng(0)), length=16
    )
    for number in range(1, steps + 1):
        step()
        if number in (100, steps):
            live = gl.counters().live_bytes / 1e6
            print(f"step {number}: {live:.3f} MB live, process peak {peak_megabytes():.1f} MB")


def main():
    long_run()
    threads()
    for name in ("gpt", "lstm"):
        shared_cores(name)
    growth("the GPT's batch", "gpt", lambda rng, n: (tokens(65, 12 * n, 64)(rng), {}))
    growth("the LSTM's sequence", "lstm", lambda rng, n: (sequences(rng, steps=64 * n), {}))
    growth("the head's vocabulary", "head", head_batch)
    growth(
        "the GPT's sequence (13.6 times the work)",
        "gpt",
        lambda rng, n: (tokens(65, 12, 64 * n)(rng), {"length": 64 * n}),
    )


if __name__ == "__main__":
    main()

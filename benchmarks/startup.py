"""Import time, the GPT's first step, and a tiny op: `python -m benchmarks.startup`."""

import compileall
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.runner import Runner, save_weights


def import_seconds(package):
    code = f"import time; t = time.perf_counter(); import {package}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def first_step_seconds(runner, weights, cache):
    process = Runner(runner, "gpt", weights, environment={"GRADLOOM_CACHE_DIR": str(cache)})
    process.close()
    return process.report["first_step"]


def tiny_op_microseconds(lib):
    x = lib.from_numpy(np.ones((4, 4), np.float32))
    return min(timeit.repeat(lambda: x + x, number=2000, repeat=15)) / 2000 * 1e6


def unseen_shape_microseconds(lib):
    tensors = [lib.from_numpy(np.ones((3, size), np.float32)) for size in range(100, 600)]
    return median(timeit.timeit(lambda x=x: x + x, number=1) for x in tensors) * 1e6


def main(rounds=3):
    # As pip does at installation; an editable one may have no bytecode yet.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    imports = [[import_seconds(each) for each in ("gradloom", "torch")] for _ in range(rounds)]
    ours, theirs = map(median, zip(*imports))
    print(f"import: {ours:.2f} s, PyTorch {theirs:.2f} s: {ours / theirs:.2f} of its time")
    with tempfile.TemporaryDirectory() as folder:
        save_weights("gpt", weights := Path(folder) / "weights.npz")
        runners, caches = ("gradloom", "gradloom", "jax"), [f"{folder}/{n}" for n in range(rounds)]
        firsts = [[first_step_seconds(r, weights, cache) for r in runners] for cache in caches]
    cold, warm, jax = map(median, zip(*firsts))
    print(f"first step, empty cache: {cold:.2f} s, JAX {jax:.2f} s: {cold / jax:.2f} of its time")
    print(f"first step, warm cache: {warm:.2f} s: {warm / jax:.2f} of JAX's time")
    ours, theirs = (tiny_op_microseconds(__import__(each)) for each in ("gradloom", "torch"))
    print(f"tiny eager op: {ours:.1f} us, PyTorch {theirs:.1f} us: {ours / theirs:.1f} times")
    ours, theirs = (unseen_shape_microseconds(__import__(each)) for each in ("gradloom", "torch"))
    print(f"the same at an unseen shape: {ours:.0f} us, PyTorch {theirs:.1f} us")


if __name__ == "__main__":
    main()

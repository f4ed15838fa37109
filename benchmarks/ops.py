"""Times every case of the op table, forward and backward, beside PyTorch.

python -m benchmarks.ops [--only PATTERN] [--threads N]

The small size is the table's own, run eagerly. The large one has about a million elements, and runs
deferred, as under `gradloom run`.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from math import prod
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import gradloom as gl
from benchmarks import report
from benchmarks.runner import KEEP_FREED_MEMORY

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cases import N, all_cases, case, positive, x
from test_ops import draw, outputs_of

ELEMENTS, FLOOR, SLOWEST_SECONDS = 1 << 20, 0.8, 0.25
# The table leaves these out, since the two libraries draw other numbers.
RANDOM = [
    case("rand", lambda t, a: t.rand(a.shape), x(N, 9, grad=False)),
    case("randn", lambda t, a: t.randn(a.shape), x(N, 9, grad=False)),
    case("randint", lambda t, a: t.randint(99, a.shape), x(N, 9, grad=False)),
    case("randperm", lambda t, a: t.randperm(a.numel()), x(N, 9, grad=False)),
    case("multinomial", lambda t, a: t.multinomial(a, 1), positive(N, 9, grad=False)),
    case("dropout", lambda t, a: t.nn.functional.dropout(a, 0.1), x(N, 9)),
]


def enlarged(inputs):
    """With all sizes but the smallest scaled, and then with only the batch scaled."""
    for grows in (lambda size: size is N or size > 3), (lambda size: size is N):

        def scaled(factor, grows=grows):
            shapes = ([size * factor if grows(size) else size for size in x.shape] for x in inputs)
            return [replace(each, shape=tuple(shape)) for each, shape in zip(inputs, shapes)]

        for factor in (round(1.2**n) for n in range(80)):
            if max((prod(each.shape) for each in scaled(factor)), default=0) >= ELEMENTS:
                yield scaled(factor)
                break


def passes(lib, each, inputs):
    """A function for the forward pass and, if there is a gradient, one for both passes."""
    rng = np.random.default_rng(0)
    tensors = [lib.tensor(draw(rng, spec, each.dtypes[0], "contiguous")) for spec in inputs]
    leaves = [
        t.requires_grad_() for t, s in zip(tensors, inputs) if s.grad and t.is_floating_point()
    ]
    call = each.reference if lib is torch and each.reference else each.call

    def tracked():
        return [y for y in outputs_of(call, lib, tensors) if y.requires_grad]

    def forward():
        with lib.no_grad():
            return call(lib, *tensors)

    def both():
        outputs = tracked()
        return outputs, lib.autograd.grad(outputs, leaves, cotangents, allow_unused=True)

    cotangents = [lib.ones(y.shape, dtype=y.dtype) for y in tracked()]
    return [forward, both] if cotangents else [forward]


def seconds(function, budget=0.01):
    """The best of at least three calls."""
    # Let the other library's threads stop spinning.
    time.sleep(0.01)
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        # Deferred work is done only while its result is held.
        result = function()
        gl.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def measure(each, sizes, defers):
    """For each pass, our time and PyTorch's, at the first of `sizes` that PyTorch takes."""
    for inputs in sizes:
        try:
            start, theirs = time.perf_counter(), passes(torch, each, inputs)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        if time.perf_counter() - start < SLOWEST_SECONDS:
            ours = passes(gl, each, inputs)
            with gl.defer() if defers else contextlib.nullcontext():
                times = [(seconds(a), seconds(b)) for a, b in zip(ours, theirs)]
            return [spec.shape for spec in inputs], times
    return None, []


def summary(title, results):
    # A view takes no longer for being large, so its time is all Python's.
    ratios = [theirs / ours for ours, theirs in results if title == "Small" or theirs > 1e-4]
    share = sum(ratio >= FLOOR for ratio in ratios) / len(ratios)
    return [title, str(len(ratios)), f"{geometric_mean(ratios):.2f}x", f"{share:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", help="a regular expression for the cases' names")
    parser.add_argument("--threads", type=int, default=gl.get_num_threads())
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for lib in gl, torch:
        lib.set_num_threads(options.threads)
    small, large, refused = [], [], []
    for each in (*all_cases(), *RANDOM):
        if re.search(options.only or "", each.name):
            small += (few := measure(each, [each.inputs], False)[1])
            try:
                shapes, many = measure(each, enlarged(each.inputs), True)
            except (MemoryError, RuntimeError) as error:
                shapes, many = error, []
                refused.append(f"`{each.name}`")
            large += many
            cells = (
                [f"{b / a:.2f}x" for a, b in few],
                [f"{b / a:.2f}x of {b * 1e3:.2f} ms" for a, b in many],
            )
            print(each.name, *map(", ".join, cells), shapes, sep=" | ", flush=True)
    header = ["Size", "Passes timed", "Against PyTorch, geometric mean", f"At {FLOOR}x or more"]
    text = report.markdown(header, [summary("Small", small), summary("Large", large)])
    text += f"\n\nAt the large size, gradloom refuses {', '.join(refused)}." * bool(refused)
    print(text)
    if not options.only:
        report.publish("ops", text)


if __name__ == "__main__":
    if KEEP_FREED_MEMORY.items() <= os.environ.items():
        main()
    else:
        command = [sys.executable, "-m", "benchmarks.ops", *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | KEEP_FREED_MEMORY).returncode)

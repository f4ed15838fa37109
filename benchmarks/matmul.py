"""Thirty float32 products beside OpenBLAS, packing included: `python -m benchmarks.matmul`."""

import time
from statistics import geometric_mean, median

import numpy as np

import gradloom as gl
from benchmarks.runner import timed

# Batch, rows, depth, columns, and which operands are transposed.
SHAPES = [
    *((1, n, n, n, "") for n in (128, 256, 512, 1024, 2048)),
    *((1, *sizes, "") for sizes in ((8192, 128, 128), (4096, 512, 64), (20000, 64, 32))),
    *((1, *sizes, "") for sizes in ((32, 1024, 1024), (8, 2048, 2048), (64, 256, 8192))),
    *((1, *sizes, "") for sizes in ((128, 8192, 128), (2048, 32, 2048), (1, 2048, 2048))),
    *((1, *sizes, "") for sizes in ((257, 263, 269), (1001, 333, 777), (97, 1531, 211))),
    *((1, *sizes, "b") for sizes in ((768, 128, 512), (1024, 1024, 1024), (20, 200, 10000))),
    *((1, *sizes, "a") for sizes in ((512, 768, 128), (1024, 2048, 256), (333, 1001, 555))),
    *((1, *sizes, "ab") for sizes in ((512, 512, 512), (301, 203, 1005))),
    *((*sizes, "") for sizes in ((48, 64, 64, 32), (8, 256, 256, 256), (100, 33, 47, 29))),
    *((*sizes, "b") for sizes in ((48, 64, 32, 64), (12, 512, 64, 512))),
]


def operand(batch, rows, columns, transposed):
    shape = (batch, columns, rows) if transposed else (batch, rows, columns)
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    return [x.mT if transposed else x for x in (array, gl.from_numpy(array))]


def main(rounds=8):
    products = []
    for batch, rows, depth, columns, turned in SHAPES:
        a, x = operand(batch, rows, depth, "a" in turned)
        b, y = operand(batch, depth, columns, "b" in turned)
        np.testing.assert_allclose((x @ y).numpy(), out := a @ b, atol=2e-3)
        products.append((lambda x=x, y=y: x @ y, lambda a=a, b=b, out=out: np.matmul(a, b, out)))
    times = [([], []) for _ in SHAPES]
    for side in (0, 1) * rounds:
        # OpenBLAS's threads spin long after a call, so the two take turns over the whole sweep.
        time.sleep(0.3)
        for pair, found in zip(products, times):
            found[side].extend(timed(pair[side], 0.02))
    ratios = []
    for shape, (ours, theirs) in zip(SHAPES, (map(median, pair) for pair in times)):
        work = 2e-6 * np.prod(shape[:4])
        ratios.append(theirs / ours)
        print(f"{shape!s:34}{work / ours:7.1f}{work / theirs:7.1f} GFLOP/s{ratios[-1]:7.2f}x")
    print(f"geometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

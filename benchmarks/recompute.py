"""Peak memory and time of forward and backward in a transformer, with and without recomputation.

python benchmarks/recompute.py [--layers 12] [--width 128] [--batch 16] [--length 128] [--rounds 5]
"""

import argparse
import statistics
import time

import gradloom as gl
from gradloom import nn
from gradloom.backends import backends
from gradloom.utils.checkpoint import checkpoint


def make_steps(blocks):
    def plain(x):
        for block in blocks:
            x = block(x)
        x.square().mean().backward()

    def checkpointed(x):
        for block in blocks:
            x = checkpoint(block, x)
        x.square().mean().backward()

    # Each is compared with the plain step of its own mode.
    return {
        ("eager", "plain"): plain,
        ("eager", "checkpoint"): checkpointed,
        ("compiled", "plain"): gl.compile(plain),
        ("compiled", "checkpoint"): gl.compile(checkpointed),
        ("compiled", "balanced"): gl.compile(plain, recompute="balanced"),
    }


def measure(step, blocks, x):
    """Seconds, and the most bytes held beyond weights, gradients and input."""
    blocks.zero_grad(set_to_none=False)
    counters = backends[x.device].counters
    counters.peak_bytes = before = counters.live_bytes
    start = time.perf_counter()
    step(x)
    gl.synchronize()
    return time.perf_counter() - start, gl.counters().peak_bytes - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {
        "layers": 12,
        "width": 128,
        "batch": 16,
        "length": 128,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    gl.manual_seed(0)
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = nn.ModuleList(
        nn.TransformerEncoderLayer(sizes.width, 4, 4 * sizes.width, **options)
        for _ in range(sizes.layers)
    )
    x = gl.randn(sizes.batch, sizes.length, sizes.width)
    for parameter in blocks.parameters():
        parameter.grad = gl.zeros_like(parameter)
    steps = make_steps(blocks)
    # Interleaved, after one round that traces and compiles.
    _, *rounds = (
        {key: measure(step, blocks, x) for key, step in steps.items()}
        for _ in range(sizes.rounds + 1)
    )
    print(f"{'':20}{'peak MB':>10}{'of plain':>10}{'ms':>10}{'of plain':>10}")
    for mode, name in steps:
        peak, plain_peak = rounds[-1][mode, name][1], rounds[-1][mode, "plain"][1]
        seconds = statistics.median(each[mode, name][0] for each in rounds)
        ratio = statistics.median(each[mode, name][0] / each[mode, "plain"][0] for each in rounds)
        print(
            f"{mode:9}{name:11}{peak / 1e6:10.1f}{peak / plain_peak:10.2f}"
            f"{seconds * 1e3:10.1f}{ratio:10.2f}"
        )


if __name__ == "__main__":
    main()

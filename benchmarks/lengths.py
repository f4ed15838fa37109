"""A new sequence length at every step, in each way to run: `python -m benchmarks.lengths`."""

import argparse
import importlib
import json
import subprocess
import sys
import time

import numpy as np

from benchmarks.report import markdown
from benchmarks.runner import wrapped

WORDS, BATCH, WIDTH, HEADS, LAYERS = 4000, 4, 256, 4, 4
WARM_UP, LENGTHS = 96, [length for length in range(66, 127) if length != 96]
RUNNERS = {
    "gradloom": "Compiled",
    "gradloom-deferred": "Deferred",
    "gradloom-eager": "Eager",
    "torch": "PyTorch eager",
}


def heads_of(x):
    return x.unflatten(2, (HEADS, -1)).transpose(1, 2)


def blocks_of(nn, bias, **sizes):
    square = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    return nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(*size, bias) for name, size in (square | sizes).items()})
        for _ in range(LAYERS)
    )


def bert(lib):
    """An encoder with padding, dropout and a classifier."""
    nn, F = lib.nn, lib.nn.functional
    blocks = blocks_of(nn, True, up=(WIDTH, 4 * WIDTH), down=(4 * WIDTH, WIDTH))
    norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2 * LAYERS))
    table, places, head = nn.Embedding(WORDS, WIDTH), nn.Embedding(128, WIDTH), nn.Linear(WIDTH, 2)

    def loss(ids):
        x, mask = table(ids) + places(lib.arange(ids.shape[1])), (ids > 9)[:, None, None]
        for n, block in enumerate(blocks):
            q, k, v = (heads_of(block[name](x)) for name in "qkv")
            mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = norms[2 * n](x + F.dropout(block["o"](mixed), 0.1))
            x = norms[2 * n + 1](x + F.dropout(block["down"](F.gelu(block["up"](x))), 0.1))
        return F.cross_entropy(head(x[:, 0]), ids[:, 0] % 2)

    return nn.ModuleList([blocks, norms, table, places, head]), loss


def llama(lib):
    """A decoder whose norm and rotary embedding are spelled in primitives, as libraries do."""
    nn, F = lib.nn, lib.nn.functional
    wide = (WIDTH, 688)
    blocks = blocks_of(nn, False, gate=wide, up=wide, down=wide[::-1])
    scales = nn.ParameterList(nn.Parameter(lib.ones(WIDTH)) for _ in range(2 * LAYERS))
    table, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    half = WIDTH // HEADS // 2
    rates = 10_000 ** -(lib.arange(half) / half)

    def norm(x, scale):
        return scale * (x * lib.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def loss(ids):
        x, angles = table(ids), lib.arange(ids.shape[1])[:, None] * rates
        cos, sin = (lib.cat([each, each], -1) for each in (angles.cos(), angles.sin()))
        for n, block in enumerate(blocks):
            y = norm(x, scales[2 * n])
            q, k, v = (heads_of(block[name](y)) for name in "qkv")
            q, k = (z * cos + lib.cat([-z[..., half:], z[..., :half]], -1) * sin for z in (q, k))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block["o"](mixed.transpose(1, 2).flatten(2))
            y = norm(x, scales[2 * n + 1])
            x = x + block["down"](F.silu(block["gate"](y)) * block["up"](y))
        return F.cross_entropy(head(x[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return nn.ModuleList([blocks, scales, table, head]), loss


MODELS = {"BERT-like": bert, "Llama-like": llama}


def make_step(runner, name):
    """A function from a length to the milliseconds of one training step."""
    lib = importlib.import_module(runner.partition("-")[0])
    model, loss_of = MODELS[name](lib)
    optimizer, rng = lib.optim.AdamW(model.parameters(), 1e-4, fused=True), np.random.default_rng(0)

    def step(ids):
        optimizer.zero_grad()
        (loss := loss_of(ids)).backward()
        lib.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    step = wrapped(runner, step)

    def timed(length):
        ids = lib.from_numpy(rng.integers(WORDS, size=(BATCH, length)))
        start = time.perf_counter()
        float(step(ids))
        return (time.perf_counter() - start) * 1e3

    return timed


def serve(runner, name):
    """For each length that it is given: the time of its first step, and of its fourth."""
    timed = make_step(runner, name)
    for _ in range(4):
        timed(WARM_UP)
    print("ready", flush=True)
    for length in sys.stdin:
        first, *_, last = (timed(int(length)) for _ in range(4))
        print(json.dumps([first, last]), flush=True)


def measure(name):
    """The runners take turns at each length, so that a drift in speed meets them all."""
    command = [sys.executable, "-m", "benchmarks.lengths", "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {runner: subprocess.Popen([*command, runner, name], **pipes) for runner in RUNNERS}
    for process in processes.values():
        process.stdout.readline()
    times = {runner: [] for runner in RUNNERS}
    for length in np.random.default_rng(0).permutation(LENGTHS):
        for runner, process in processes.items():
            time.sleep(0.02)
            print(length, file=process.stdin, flush=True)
            times[runner].append(json.loads(process.stdout.readline()))
    for process in processes.values():
        process.communicate()
    return {runner: np.mean(each, 0) for runner, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    if arguments := parser.parse_args().serve:
        return serve(*arguments)
    rows = []
    for name in MODELS:
        times = measure(name)
        for runner, (new, known) in times.items():
            ratios = f"{new / known:.2f}x", f"{times['torch'][0] / new:.2f}x"
            rows.append([f"{name}, {RUNNERS[runner]}", f"{known:.0f}", f"{new:.0f}", *ratios])
    header = ["Mean step, ms", "Known length", "New length", "New over known", "Against PyTorch"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()

"""A fine-tuning step of a pretrained GPT-2, beside that of `transformers` on PyTorch.

python benchmarks/finetune.py [--model NAME] [--batch 4] [--length 128] [--rounds 5]

Both sides run forward, backward, clipping and fused AdamW in float32 with no dropout, on the same
weights and ids, in turns. The ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
import time

import numpy as np
import torch
import transformers

import gradloom as gl
from benchmarks.peers import mend_torchvision
from gradloom.models import GPT

RATE = 5e-5


def make_step(library, model, loss_of):
    optimizer = library.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(ids, targets):
        optimizer.zero_grad()
        loss = loss_of(ids, targets)
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def make_steps(name):
    ours = GPT.from_pretrained(name)
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    mend_torchvision()
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name, **no_dropout).train()

    def their_loss(ids, targets):
        logits = theirs(ids, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    steps = {
        gl: gl.compile(make_step(gl, ours, ours.loss)),
        torch: make_step(torch, theirs, their_loss),
    }
    return steps, theirs.config.vocab_size


def measure(library, step, rows):
    ids, targets = (library.from_numpy(part.copy()) for part in (rows[:, :-1], rows[:, 1:]))
    start = time.perf_counter()
    loss = step(ids, targets).item()
    return time.perf_counter() - start, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {"batch": 4, "length": 128, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(gl.get_num_threads())
    steps, vocab_size = make_steps(options.model)
    generator, rounds = np.random.default_rng(0), []
    # The first round compiles and allocates, and is not counted.
    for _ in range(options.rounds + 1):
        rows = generator.integers(vocab_size, size=(options.batch, options.length + 1))
        seconds, losses = zip(*(measure(*side, rows) for side in steps.items()))
        np.testing.assert_allclose(*losses, rtol=1e-3)
        rounds.append(seconds)
        print("loss {:.4f}: {:.2f} s beside {:.2f} s".format(losses[0], *seconds), flush=True)
    for library, seconds in zip(steps, zip(*rounds[1:])):
        print(f"{library.__name__:10}{statistics.median(seconds) * 1e3:8.0f} ms a step")
    ratios = [theirs / ours for ours, theirs in rounds[1:]]
    print(f"{statistics.median(ratios):.2f}x PyTorch ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()

"""One side of the comparison. `torch` is PyTorch for an oracle, and the stand-in for a verdict."""

import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from tests.zoo import AGREES, IN_FLOAT64, UNBUILT

# Of the largest expected magnitude in a tensor. A gradient that cancels, as a key's bias does, is
# only rounding, so gradients may also be off by a far smaller share of the model's largest.
TOLERANCE, GRADIENT_FLOOR = 1e-3, 1e-5
MOST_PARAMETERS = 140_000_000
# Of processor time. The stand-in may have kernels to compile.
MOST_SECONDS = {"oracle": 30, "verdict": 200}


def same_draws():
    """The two random streams differ by design, so a model that draws gets NumPy's on both sides."""
    generator = np.random.default_rng(0)

    def drawn(shape_of, draw):
        def replacement(*args, generator=None, **options):
            model = shape_of(*args, **options)
            return torch.tensor(draw(tuple(model.shape))).to(model)

        return replacement

    for name, draw in (("rand", generator.random), ("randn", generator.standard_normal)):
        setattr(torch, name, drawn(torch.empty, draw))
        setattr(torch, f"{name}_like", drawn(torch.empty_like, draw))
    torch.randperm = lambda n, **options: torch.tensor(generator.permutation(n))
    torch.multinomial = lambda x, n, **options: (x * torch.rand_like(x)).topk(n).indices
    np.random.seed(0)


def tensors_in(tree, path="output"):
    if isinstance(tree, torch.Tensor):
        return {path: tree}
    items = tree.items() if isinstance(tree, Mapping) else ()
    items = enumerate(tree) if isinstance(tree, tuple | list) else items
    return {k: x for key, child in items for k, x in tensors_in(child, f"{path}.{key}").items()}


def as_array(x):
    x = x.detach().cpu()
    return np.array((x.float() if x.dtype is torch.bfloat16 else x).numpy())


def observe(model, inputs, device):
    """The outputs, and the gradients under a fixed, uneven cotangent."""
    same_draws()
    model.to(device).eval().zero_grad()
    inputs = {k: torch.tensor(x).to(device) for k, x in inputs.items()}
    real = torch.get_default_dtype()
    inputs = {k: x.to(real) if x.is_floating_point() else x for k, x in inputs.items()}
    outputs = tensors_in(model(**inputs))
    loss = 0
    for y in (y for y in outputs.values() if y.requires_grad):
        cotangent = torch.tensor(np.sin(1 + 7.0 * np.arange(y.numel())).reshape(y.shape)).to(y)
        loss = loss + (y.nan_to_num(0, 0, 0) * cotangent).sum()
    if isinstance(loss, torch.Tensor):
        loss.backward()
    grads = {f"grad.{k}": p.grad for k, p in model.named_parameters() if p.grad is not None}
    return {name: as_array(x) for name, x in (outputs | grads).items()}


def oracle(library, name):
    problem = None
    for recipe in library.recipes(name):
        try:
            with torch.device("meta"):
                count = sum(p.numel() for p in library.build(name, recipe).parameters())
            if count > MOST_PARAMETERS:
                raise MemoryError(f"{count:,} parameters")
            torch.manual_seed(0)
            model = library.build(name, recipe).to(torch.get_default_dtype())
            # Many start at 0 or 1, which would hide a fault behind them.
            for parameter in (p.data for p in model.parameters() if p.is_floating_point()):
                spread = parameter.std() if parameter.numel() > 1 else 0
                parameter += 0 if spread > 1e-3 else 0.05 * torch.randn_like(parameter)
            state = {k: as_array(x) for k, x in tensors_in(model.state_dict(), "").items()}
            inputs, seen = library.first_that_runs(model, lambda x, m=model: observe(m, x, "cpu"))
            if not all(np.isfinite(x).any() for x in seen.values() if x.size) or not seen:
                raise ArithmeticError("its results are not finite")
            return {"recipe": recipe, "state": state, "inputs": inputs, "seen": seen}
        except Exception as error:
            problem = problem or f"{type(error).__name__}: {error}"
    return f"{UNBUILT}: {problem}"


def verdict(library, name, expected):
    if isinstance(expected, str):
        return expected
    model = library.build(name, expected["recipe"]).to(torch.get_default_dtype())
    model.load_state_dict({key[1:]: torch.tensor(x) for key, x in expected["state"].items()})
    seen, wanted = observe(model, expected["inputs"], "cuda"), expected["seen"]
    if seen.keys() != wanted.keys():
        return f"DIFFERS in which results there are: {sorted(seen.keys() ^ wanted.keys())[:3]}"
    sizes = {k: np.abs(x[np.isfinite(x)].astype(float)).max(initial=0) for k, x in wanted.items()}
    floor = GRADIENT_FLOOR * max((n for k, n in sizes.items() if k.startswith("grad")), default=0)
    for key, x in wanted.items():
        if (seen[key].shape, seen[key].dtype) != (x.shape, x.dtype):
            return f"DIFFERS: {key} is {seen[key].dtype}{seen[key].shape}, not {x.dtype}{x.shape}"
        allowed = TOLERANCE * sizes[key] * (x.dtype.kind == "f") + floor * key.startswith("grad")
        if not np.allclose(seen[key], x, 0, allowed, equal_nan=True):
            error = np.nanmax(np.abs(seen[key].astype(float) - x))
            return f"DIFFERS: {key} by {error:.2g}, where the largest is {sizes[key]:.2g}"
    return AGREES


def work(task, folder, full_name):
    library, _, name = full_name.removesuffix(IN_FLOAT64).partition(".")
    library = import_module(f"tests.zoo.{library}_models")
    gc.freeze()
    expected, path = folder / f"{full_name}.oracle", folder / f"{full_name}.{task}"
    if child := os.fork():
        if (status := os.waitpid(child, 0)[1]) and task == "oracle":
            path.write_bytes(pickle.dumps(f"{UNBUILT}: it took too long, or crashed"))
        elif status:
            path.write_text(f"it crashed or timed out, with status {status}")
        return
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS[task])
    if full_name.endswith(IN_FLOAT64):
        torch.set_default_dtype(torch.float64)
    try:
        if task == "oracle":
            path.write_bytes(pickle.dumps(oracle(library, name)))
        else:
            path.write_text(found := verdict(library, name, pickle.loads(expected.read_bytes())))
            if found == AGREES:
                expected.unlink()
    except Exception as error:
        if task == "oracle":
            os._exit(1)
        path.write_text(f"raises {type(error).__name__}: {error}\n{traceback.format_exc()}")
    os._exit(0)


if __name__ == "__main__":
    task, place, *names = sys.argv[1:]
    torch.set_num_threads(1)
    if task != "verdict":
        from benchmarks.peers import mend_torchvision

        mend_torchvision()
    if task == "list":
        print(*import_module(f"tests.zoo.{place}_models").names())
    for each in names:
        work(task, Path(place), each)

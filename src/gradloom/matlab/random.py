"""MATLAB's default stream: the Mersenne Twister, which fills arrays in column-major order."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import gradloom as gl
from gradloom.matlab.creation import created
from gradloom.matlab.options import choice, whole
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.compile.varying import drawn

# What MATLAB's seed 0 stands for.
_DEFAULT_SEED = 5489
# The ziggurat: its layers, where its tail begins, and the area of each layer.
_LAYERS, _TAIL, _AREA = 256, 3.6541528853610088, 0.004928673233974658

stream = np.random.RandomState(_DEFAULT_SEED)
_seed = 0


def rng(seed: Any = None, generator: str = "twister") -> dict[str, Any]:
    """Restart from a seed, "default" or "shuffle", or go back to settings that `rng()` returned.

    It returns the settings from before the call, and seeds dropout too.
    """
    global _seed
    refuse_replay("a replay would not repeat rng; call it outside the accelerated function")
    choice("rng", "the generator", generator, ("twister",))
    before = {"Type": "twister", "Seed": _seed, "State": (stream.get_state(), gl.get_rng_state())}
    if isinstance(seed, dict):
        _seed, (state, counter) = seed["Seed"], seed["State"]
        stream.set_state(state)
        gl.set_rng_state(counter)
    elif seed is not None:
        if isinstance(seed, str):
            word = choice("rng", "the seed", seed, ("default", "twister", "shuffle"))
            seed = int(np.random.default_rng().integers(2**32)) if word == "shuffle" else 0
        if (number := whole("rng", "the seed", seed, least=0)) >= 2**32:
            raise ValueError(f"rng: expected a seed below 2^32, got {number}")
        stream.seed((_seed := number) or _DEFAULT_SEED)
        gl.manual_seed(number)
    return before


@cache
def _ziggurat() -> tuple[np.ndarray, np.ndarray]:
    """The right edge of each layer from the top down, and the density there."""
    edges = [_AREA / math.exp(-(_TAIL**2) / 2), _TAIL]
    while len(edges) < _LAYERS:
        edges.append(math.sqrt(-2 * math.log(_AREA / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    ascending = np.array([0.0, *reversed(edges)])
    return ascending, np.exp(-(ascending**2) / 2)


def _normal_round(count: int) -> np.ndarray:
    """At most `count` normal numbers, from exactly the words that drawing them singly takes."""
    edges, densities = _ziggurat()
    high, low = stream.randint(2**32, size=(count, 2), dtype=np.uint32).astype(np.int64).T
    layers = (low >> 24) + 1
    values = (((high >> 3 << 24) + (low & 0xFFFFFF)) * 2.0**-52 - 1) * edges[layers]
    kept, following = np.ones(count, bool), 0

    def uniform() -> float:
        """From the next pair of words, which then is no candidate of its own."""
        nonlocal following
        if (place := following) >= count:
            return stream.random_sample()
        kept[place], following = False, place + 1
        return ((high[place] >> 5 << 26) + (low[place] >> 6)) * 2.0**-53

    for n in np.flatnonzero(abs(values) > edges[layers - 1]).tolist():
        if n < following:
            continue
        layer, following = layers[n], n + 1
        if layer < _LAYERS:
            height = densities[layer] + uniform() * (densities[layer - 1] - densities[layer])
            kept[n] = height < math.exp(-(values[n] ** 2) / 2)
            continue
        while (beyond := math.log(uniform()) / _TAIL) ** 2 >= -2 * math.log(uniform()):
            pass
        values[n] = math.copysign(_TAIL - beyond, values[n])
    return values[kept]


def normal(count: int) -> np.ndarray:
    rounds = [np.empty(0)]
    while count:
        rounds.append(_normal_round(count))
        count -= len(rounds[-1])
    return np.concatenate(rounds)


def _drawn(op: str, arguments: Any, draw: Callable[[int], np.ndarray]) -> Any:
    def fill(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        if dtype.kind != "f":
            raise TypeError(f"{op}: expected the class 'double' or 'single', got 'logical'")
        return draw(math.prod(shape)).reshape(shape, order="F").astype(dtype, order="C")

    return created(op, arguments, fill)


def rand(*arguments: Any) -> Any:
    """Uniform numbers in (0, 1). The arguments are those of `zeros`."""
    return _drawn("rand", arguments, stream.random_sample)


def randn(*arguments: Any) -> Any:
    """Standard normal numbers. The arguments are those of `zeros`."""
    return _drawn("randn", arguments, normal)


def randi(limits: Any, *arguments: Any) -> Any:
    """Whole numbers from 1 to `limits`, or in `[low, high]`, as doubles."""
    bounds = np.ravel(limits).tolist()
    low, high = bounds if len(bounds) == 2 else (1, whole("randi", "the limit", limits))
    span = whole("randi", "the number of values", high - low + 1)
    return _drawn("randi", arguments, lambda n: np.floor(stream.random_sample(n) * span) + low)


def randperm(n: int, k: int | None = None) -> np.ndarray:
    """The integers 1 to `n` in random order, or the first `k` of them. Subtract 1 to subscript."""
    count = whole("randperm", "n", n, least=0)
    if (kept := count if k is None else whole("randperm", "k", k, least=0)) > count:
        raise ValueError(f"randperm: expected k of at most {count}, got {kept}")
    return drawn(lambda: np.argsort(stream.random_sample(count), kind="stable")[:kept] + 1)

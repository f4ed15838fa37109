"""Random numbers: Philox 2x32-10 of each element's logical position, keyed by a counter.

The counter lives on the host. Each draw advances it, in a replay too.
"""

from __future__ import annotations

import os
import zlib
from functools import partial
from math import pi, prod
from operator import attrgetter
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType, float32, float64, int32, int64, uint8, uint32
from gradloom.graph.expr import Expr
from gradloom.graph.spec import Shape, ShapeError
from gradloom.tensor.compile.trace import each_call, guard, refuse_replay, varying_numbers
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import lock, positions, snapshot, to_host
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import device_named

__all__ = [
    "Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed",
    "set_rng_state",
]  # fmt: skip

_MULTIPLIER, _KEY_STEP = 0xD256D193, 0x9E3779B9
_WORD = (1 << 64) - 1


def philox(first: Any, second: Any, key: Any) -> tuple[Any, Any]:
    """Two random uint32 words from a two-word counter and a key."""
    for _ in range(10):
        first, second = s.multiply_high(first, _MULTIPLIER) ^ key ^ second, first * _MULTIPLIER
        key = key + _KEY_STEP
    return first, second


def random_bits(position: Expr, counter: Expr) -> tuple[Expr, Expr]:
    """The formula behind every draw. Its arguments are the pair that `draw` returns."""
    key = s.cast(counter >> 32, uint32)
    return philox(s.cast(position, uint32), s.cast(counter, uint32), key)


def unit_interval(high: Expr, low: Expr, dtype: DType) -> Expr:
    """Uniform in [0, 1), with as many bits as `dtype` holds exactly."""
    if dtype is float64:
        return s.cast(s.cast(high, int64) << 21 | s.cast(low >> 11, int64), float64) * 2.0**-53
    bits = {"float32": 24, "float16": 11, "bfloat16": 8}[dtype.name]
    return s.cast(s.cast(high >> 32 - bits, int32), dtype.compute) * 2.0**-bits


def open_interval(word: Expr, dtype: DType) -> Expr:
    """Uniform in (0, 1), from one word."""
    bits = 31 if dtype is float64 else 23
    return (s.cast(s.cast(word >> 32 - bits, int32), dtype.compute) + 0.5) * 2.0**-bits


def standard_normal(high: Expr, low: Expr, dtype: DType) -> Expr:
    """By Box and Muller's method."""
    radius, turn = (s.cast(s.cast(word >> 1, int32), dtype.compute) for word in (high, low))
    return s.sqrt(-2 * s.log((radius + 0.5) * 2.0**-31)) * s.cos(turn * (2 * pi * 2.0**-31))


def keeps(position: Expr, counter: Expr, p: Any) -> Expr:
    """Dropout's mask: false with probability `p`. It traces in formulas and in kernels alike."""
    return unit_interval(*random_bits(position, counter), float32) >= p


def _scrambled(seed: int) -> int:
    """Spread seeds over the counter's range, so that the streams of close seeds do not meet."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        seed = (seed ^ seed >> shift) * factor & _WORD
    return seed ^ seed >> 31


class Generator:
    """A stream of random numbers."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = device_named(device, CPU)
        each_call(self._reset)

    def _reset(self) -> None:
        self._seed = 0
        # That of the next draw. None until the generator is first seeded or used.
        self._counter: int | None = None

    def _owner(self) -> Generator:
        """The generator whose seed and counter this one's methods mean."""
        return self

    def _restart(self, seed: int) -> None:
        with lock:
            self._seed, self._counter = seed, _scrambled(seed)

    def _advance(self, draws: int) -> tuple[int]:
        """The counter as it was, as a signed number."""
        with lock:
            counter = _scrambled(self._seed) if self._counter is None else self._counter
            self._counter = counter + draws & _WORD
        return (counter - (counter >> 63 << 64),)

    def manual_seed(self, seed: int) -> Generator:
        each_call(partial(self._owner()._restart, int(seed) & _WORD))
        return self

    def seed(self) -> int:
        """Seed from the operating system, and return that seed."""
        refuse_replay("a replay would not draw a new seed; call seed() outside")
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        guard(owner := self._owner(), "the generator's seed", attrgetter("_seed"))
        return owner._seed

    def get_state(self) -> Tensor:
        return snapshot(*varying_numbers(partial(self._owner()._advance, 0), int64, CPU))

    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from where `get_state` found it. PyTorch's own state acts as a seed."""
        form = (new_state.dtype, new_state.ndim) if isinstance(new_state, Tensor) else None
        if form not in ((int64, 0), (uint8, 1)):
            raise TypeError("set_state: expected what get_state() returned")
        state = to_host("set_state", new_state)
        counter = _scrambled(zlib.crc32(state.tobytes())) if state.ndim else state.item()
        self._owner()._counter = counter & _WORD
        return self

    def clone_state(self) -> Generator:
        """A new generator that goes on from where this one is."""
        return Generator(self.device).manual_seed(self.initial_seed()).set_state(self.get_state())

    def _draw(self, device: Device, shape: Shape) -> tuple[Tensor, Tensor]:
        if prod(shape) > 1 << 32:
            raise ShapeError(f"random: expected at most 2**32 elements a draw, got {list(shape)}")
        (counter,) = varying_numbers(partial(self._advance, 1), int64, device)
        return positions(device, shape), counter


class _DefaultGenerator(Generator):
    """The process's generator or, inside a loader, that of the batch."""

    def _owner(self) -> Generator:
        return resolved(None)._owner()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a generator of its own."""
        return Generator, (), vars(self._owner())


_process_generator = Generator()
_process_generator._seed = int.from_bytes(os.urandom(8))
default_generator: Generator = _DefaultGenerator()


def resolved(generator: Generator | None) -> Generator:
    """The generator that a `generator=` argument means here."""
    if generator is None or generator is default_generator:
        if mode.trace is not None:
            mode.trace.uses_default_generator = True
        return mode.generator or _process_generator
    if not isinstance(generator, Generator):
        raise TypeError(f"random: expected a Generator, got {type(generator).__name__}")
    return generator


def draw(device: Device, shape: Shape, generator: Generator | None = None) -> tuple[Tensor, Tensor]:
    """The operands of `random_bits` for one new draw of `shape`."""
    return resolved(generator)._draw(device, shape)


def manual_seed(seed: int) -> Generator:
    """Restart the default generator from `seed`."""
    return default_generator.manual_seed(seed)


seed, initial_seed = default_generator.seed, default_generator.initial_seed
get_rng_state = default_generator.get_state


def set_rng_state(new_state: Tensor) -> None:
    """Put the default generator back to where `get_rng_state` found it."""
    default_generator.set_state(new_state)

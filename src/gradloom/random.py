"""Seeds and the generator's state, under the names of `torch.random`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradloom.tensor.ops.random import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)

__all__ = [
    "default_generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed",
    "set_rng_state",
]  # fmt: skip


@contextmanager
def fork_rng(
    devices: Any = None, enabled: bool = True, *, device_type: str | None = None
) -> Iterator[None]:
    """Put the default generator back afterwards. It serves every device, so `devices` is a hint."""
    before = default_generator.clone_state() if enabled else None
    try:
        yield
    finally:
        if before is not None:
            default_generator.manual_seed(before.initial_seed()).set_state(before.get_state())

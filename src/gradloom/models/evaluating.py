"""Evaluation mode for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.nn.module import Module


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Each layer gets its own mode back, so one that was frozen with `eval()` stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training

"""The switches that PyTorch scripts set before they start."""

from __future__ import annotations

# Scripts reach these as attributes of `gl.backends`.
from gradloom.backends import cuda, cudnn, mps  # noqa: F401

__all__ = ["set_float32_matmul_precision", "use_deterministic_algorithms"]


def set_float32_matmul_precision(precision: str) -> None:
    """A hint, which changes nothing: products of float32 always keep all their bits."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            "set_float32_matmul_precision: expected 'highest', 'high' or 'medium', "
            f"got {precision!r}"
        )


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A hint, which changes nothing: every operation is deterministic."""

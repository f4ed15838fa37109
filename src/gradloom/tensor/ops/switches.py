"""The switches that PyTorch scripts set before they start."""

from __future__ import annotations

from gradloom.backends import cuda
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import flush

__all__ = ["set_float32_matmul_precision", "use_deterministic_algorithms"]


def set_float32_matmul_precision(precision: str) -> None:
    """Below "highest", products on CUDA may use TF32. Other devices keep all their bits."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            "set_float32_matmul_precision: expected 'highest', 'high' or 'medium', "
            f"got {precision!r}"
        )
    refuse_replay("a replay would not set the precision; set it outside")
    flush()
    cuda.matmul.allow_tf32 = precision != "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A hint, which changes nothing: every operation is deterministic."""

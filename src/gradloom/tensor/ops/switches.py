"""The switches that PyTorch scripts set before they start."""

from __future__ import annotations

from gradloom.backends import cuda
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import flush

__all__ = [
    "get_float32_matmul_precision",
    "set_float32_matmul_precision",
    "use_deterministic_algorithms",
]

# The two lower precisions do the same, but each is told back by its own name.
_lower_precision = "high"


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` or `allow_tf32` has chosen."""
    return _lower_precision if cuda.matmul.allow_tf32 else "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """Below "highest", products on CUDA may use TF32. Other devices keep all their bits."""
    global _lower_precision
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            "set_float32_matmul_precision: expected 'highest', 'high' or 'medium', "
            f"got {precision!r}"
        )
    refuse_replay("a replay would not set the precision; set it outside")
    flush()
    cuda.matmul.allow_tf32 = precision != "highest"
    _lower_precision = "medium" if precision == "medium" else "high"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A hint, which changes nothing: every operation is deterministic."""

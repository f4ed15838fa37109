"""Trading time for memory, under PyTorch's import path."""

from gradloom.tensor.autograd.checkpoint import checkpoint, checkpoint_sequential

__all__ = ["checkpoint", "checkpoint_sequential"]

"""PyTorch's CUDA switches. Setting one is a hint, which changes nothing."""

from types import SimpleNamespace

matmul = SimpleNamespace(allow_tf32=False)

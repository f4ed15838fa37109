"""Apple GPUs, under PyTorch's name for them."""

from gradloom.backends import backends
from gradloom.graph.device import Device


def is_available() -> bool:
    try:
        backends[Device("metal")]
    except RuntimeError:
        return False
    return True

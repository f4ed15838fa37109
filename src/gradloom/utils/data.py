"""`gradloom.data`, under PyTorch's import path."""

from gradloom.data import *  # noqa: F403
from gradloom.data import __all__ as __all__

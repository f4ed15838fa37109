"""File formats."""

from gradloom.io.atomic import atomic_path
from gradloom.io.files import FileFormatError, load, save

__all__ = ["FileFormatError", "atomic_path", "load", "save"]

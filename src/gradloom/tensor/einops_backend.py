"""Makes tensors known to einops, whichever of the two is imported first.

einops looks for a backend among the subclasses of its own, so defining one is enough.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module


@cache
def _backend() -> type:
    class GradloomBackend(import_module("einops._backends").TorchBackend):  # type: ignore[misc]
        framework_name = "gradloom"

        def __init__(self) -> None:
            self.torch = import_module("gradloom")

    return GradloomBackend


class _Listener:
    """Sees einops being imported, and leaves the finding to Python."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "einops.einops":
            _backend()


if "einops.einops" in sys.modules:
    _backend()
else:
    sys.meta_path.insert(0, _Listener())

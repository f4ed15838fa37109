"""NVIDIA's libraries, each loaded when it is first needed."""

from __future__ import annotations

import ctypes
import sys
from functools import cached_property
from typing import Any

from gradloom.graph.extras import require

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_GET_A_DRIVER = "CUDA needs an NVIDIA GPU and its driver, version 580 or later"


def _load(library: str) -> str:
    """Its path. NVIDIA's bindings would look for it at their first call, and give no advice."""
    finder = require("cuda.pathfinder", "cuda")
    try:
        return finder.load_nvidia_dynamic_lib(library).abs_path
    except finder.DynamicLibNotFoundError as error:
        raise ImportError(
            f'this needs NVIDIA\'s {library}: pip install "gradloom[cuda]"'
        ) from error


class Libraries:
    @cached_property
    def cupy(self) -> Any:
        return require("cupy", "cuda")

    @cached_property
    def nvrtc(self) -> Any:
        _load("nvrtc")
        return require("cuda.bindings.nvrtc", "cuda")

    @cached_property
    def cublas(self) -> Any:
        _load("cublas")
        return require("nvmath.bindings.cublas", "cuda")

    @cached_property
    def cudnn(self) -> Any:
        return ctypes.CDLL(_load("cudnn"))

    def count_devices(self) -> int:
        """Without taking memory on any. A RuntimeError says what is missing."""
        try:
            # First, because importing CuPy is slow.
            ctypes.CDLL(_DRIVER)
        except OSError:
            raise RuntimeError(f"found no {_DRIVER}; {_GET_A_DRIVER}") from None
        try:
            return self.cupy.cuda.runtime.getDeviceCount()
        except ImportError as error:
            raise RuntimeError(str(error)) from None
        except RuntimeError as error:
            raise RuntimeError(f"{error}; {_GET_A_DRIVER}") from None


INSTALLED = Libraries()

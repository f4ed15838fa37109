"""An NVIDIA GPU as kernels see it."""

from __future__ import annotations

from gradloom.backends.cuda.cublas import try_matmul
from gradloom.backends.gpu.target import GpuTarget
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand


class CudaTarget(GpuTarget):
    has_float64 = True
    # A thread waits for each element's load in turn, so many short programs beat a few long ones.
    grain = 256

    def matmul(self, launcher: Launcher, a: Operand, b: Operand, out: Operand) -> None:
        if not try_matmul(launcher, a, b, out):
            super().matmul(launcher, a, b, out)

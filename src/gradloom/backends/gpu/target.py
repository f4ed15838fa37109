"""A GPU as kernels see it: a program is a workgroup, and its lanes are threads."""

from __future__ import annotations

import copy

from gradloom.backends.gpu.matmul import lower_matmul
from gradloom.graph.dtypes import int32
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.target import Target


class GpuTarget(Target):
    lanes = panel = 64
    index = int32
    # Every WebGPU adapter has 16 KiB, and sums across lanes take the rest.
    scratch_bytes = 10 << 10
    grain = 1024
    parallelism = 1024
    # A thread is slow on its own, and Mesa's software driver stops it after 65,535 turns.
    longest_loop = 8192
    is_gpu = True

    def __init__(self) -> None:
        """A subclass sets its own attributes first, so that the wide copy has them."""
        self._wide = copy.copy(self)
        self._wide.lanes = 256
        self._wide._wide = self._wide

    @property
    def wide(self) -> Target:
        return self._wide

    def matmul(self, launcher: Launcher, a: Operand, b: Operand, out: Operand) -> None:
        lower_matmul(launcher, a, b, out)

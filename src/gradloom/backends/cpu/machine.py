"""The processor that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    @staticmethod
    def host() -> Machine:
        features = llvm.get_host_cpu_features().flatten()
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

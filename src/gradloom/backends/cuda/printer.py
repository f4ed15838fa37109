"""Prints a kernel as a CUDA C function: a program is a block, and its lanes are threads.

The function takes the kernel's parameters and then, if it `may_fail`, the fault and the code to put
there. No pointer is `__restrict__`: an update in place passes one buffer twice.
"""

from __future__ import annotations

import hashlib
import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from gradloom.backends.cuda import spelling
from gradloom.backends.cuda.spelling import STORED_TYPES, TYPES
from gradloom.backends.gpu.printer import Printer
from gradloom.graph.dtypes import DType
from gradloom.kernels import ir
from gradloom.kernels.ir import Memory, Value

_WARP = 32


class Kernel(NamedTuple):
    """Kernels have the same name only if they have the same source."""

    name: str
    source: str
    may_fail: bool


@cache
def prelude() -> str:
    """What must stand before the source of any kernel."""
    return files(__package__).joinpath("prelude.cuh").read_text(encoding="utf-8")


@lru_cache(maxsize=4096)
def print_kernel(function: ir.KernelFunction) -> Kernel:
    return _Cuda(function).kernel()


class _Cuda(Printer):
    barrier = "__syncthreads();"

    def kernel(self) -> Kernel:
        function = self.function
        may_fail = any(isinstance(each, ir.Report) for each in ir.statements(function.body))
        parameters = [*map(self._parameter, function.parameters)]
        lines = [
            f"({', '.join(parameters + ['int* fault', 'int code'] * may_fail)}) {{",
            *(
                f"__shared__ {STORED_TYPES[each.dtype]} {self.name(each)}[{each.size}];"
                for each in function.scratch
            ),
            "const int program = blockIdx.x, lane = threadIdx.x;",
            *self.body(),
            "}\n",
        ]
        text = "\n".join(lines)
        digest = hashlib.sha256(f"{function.lanes}{text}".encode()).hexdigest()[:24]
        name = re.sub(r"\W", "_", f"{function.name}_{digest}", flags=re.ASCII)
        head = f'extern "C" __global__ void __launch_bounds__({function.lanes}) {name}'
        return Kernel(name, head + text, may_fail)

    def _parameter(self, parameter: Memory | Value) -> str:
        if isinstance(parameter, Value):
            return f"{TYPES[parameter.dtype]} {self.name(parameter)}"
        qualifier = "" if parameter.written else "const "
        return f"{qualifier}{STORED_TYPES[parameter.dtype]}* {self.name(parameter)}"

    def _value(self, value: Value) -> str:
        if value.op != "ramp":
            return super()._value(value)
        # In lanes that are off, this may overflow.
        base, step = map(self.name, value.args)
        return f"(int)((u32){base} + threadIdx.x * (u32){step})"

    def define(self, name: str, dtype: DType, value: str, mutable: bool = False) -> str:
        return f"{TYPES[dtype]} {name} = {value}"

    def constant(self, number: Any, dtype: DType) -> str:
        return spelling.constant(number, dtype)

    def load(self, memory: Memory, index: str) -> str:
        return spelling.widened(f"{self.name(memory)}[{index}]", memory.dtype)

    def store(self, memory: Memory, index: str, value: str) -> str:
        return f"{self.name(memory)}[{index}] = {spelling.narrowed(value, memory.dtype)};"

    def cast(self, value: str, source: DType, to: DType) -> str:
        return spelling.cast(value, source, to)

    def bitcast(self, value: str, source: DType, to: DType) -> str:
        return spelling.bitcast(value, source, to)

    def operation(self, op: str, dtype: DType, args: list[str]) -> str:
        return spelling.operation(op, dtype, args)

    def across(self, op: str, dtype: DType, value: str) -> str:
        kind, joined = TYPES[dtype], self.operation(op, dtype, ["a", "b"])
        join = f"[]({kind} a, {kind} b) -> {kind} {{ return {joined}; }}"
        return f"across<{self.function.lanes // _WARP}>({value}, {join})"

    def report(self, value: str) -> str:
        return f"report(fault, code, {value});"

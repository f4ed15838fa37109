"""Prints a kernel as a WGSL compute shader: a program is a workgroup and its lanes are threads.

Binding 0 holds the scalar parameters as 32-bit words, with the element offset of each pointer in
its place. The pointers' buffers follow in order. It covers 32-bit types and no tile operations.
"""

from __future__ import annotations

import math
import struct
from typing import Any

from gradloom.graph.dtypes import DType, bool_, float32, int32, uint32
from gradloom.kernels import ir
from gradloom.kernels.ir import Memory, Value

_TYPES = {float32: "f32", int32: "i32", uint32: "u32", bool_: "bool"}
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "udiv": "/",
    "urem": "%",
    "rem": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_BUILT_IN = ("abs", "sqrt", "exp", "log", "sin", "cos", "floor", "ceil", "trunc", "round", "fma")
_TEMPLATES = {
    **{op: f"({{0}} {sign} {{1}})" for op, sign in _INFIX.items()},
    **{op: f"{op}({{all}})" for op in _BUILT_IN},
    "neg": "(-{0})",
    "shl": "({0} << u32({1}))",
    "shr": "({0} >> u32({1}))",
    "where": "select({2}, {1}, {0})",
    "max": "select({0}, {1}, {0} < {1})",
    "min": "select({0}, {1}, {1} < {0})",
    # Drivers fold `x != x` to false.
    "isnan": "((bitcast<u32>({0}) & 0x7fffffffu) > 0x7f800000u)",
    # Some drivers overflow to NaN on large arguments.
    "tanh": "tanh(clamp({0}, -15.0, 15.0))",
    "log1p": "select(log(1.0 + {0}), {0} * (1.0 - 0.5 * {0}), abs({0}) < 2e-3)",
    "sigmoid": "(1.0 / (1.0 + exp(-{0})))",
    "ramp": "({0} + lane * {1})",
}


def _type(dtype: DType) -> str:
    if dtype not in _TYPES:
        raise NotImplementedError(f"WGSL has no {dtype.name}")
    return _TYPES[dtype]


def _constant(value: Value) -> str:
    number = value.attribute
    if value.dtype is bool_:
        return str(number).lower()
    if not math.isfinite(number):
        # WGSL refuses a constant expression that is not finite.
        return f"bitcast<f32>({struct.unpack('I', struct.pack('f', number))[0]}u | zero)"
    return f"{_type(value.dtype)}({number!r})"


def print_shader(function: ir.Function) -> str:
    return _Printer(function.lanes).shader(function)


class _Printer:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.globals = ["@group(0) @binding(0) var<storage, read> words: array<u32>;"]
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}

    def name(self, thing: Any) -> str:
        if isinstance(thing, Value) and thing.op in ("constant", "program"):
            return _constant(thing) if thing.op == "constant" else "i32(group.x)"
        return self.names.setdefault(thing, f"v{len(self.names)}")

    def shader(self, function: ir.Function) -> str:
        binding = 0
        for place, parameter in enumerate(function.parameters):
            name, element = self.name(parameter), _type(parameter.dtype)
            if isinstance(parameter, Memory):
                binding += 1
                access = "read_write" if parameter.written else "read"
                declaration = f"var<storage, {access}> {name}: array<{element}>;"
                self.globals.append(f"@group(0) @binding({binding}) {declaration}")
                name, element = f"{name}_start", "i32"
            self.lines.append(f"let {name} = bitcast<{element}>(words[{place}]);")
        for memory in function.scratch:
            self.workgroup_array(self.name(memory), memory.dtype, memory.size)
            self.lines.append(f"let {self.name(memory)}_start = 0;")
        for variable in function.variables:
            self.lines.append(f"var {self.name(variable)}: {_type(variable.dtype)};")
        self.block(function.setup)
        self.block(function.body)
        entry = [
            f"@compute @workgroup_size({self.lanes})",
            "fn main(@builtin(workgroup_id) group: vec3u,",
            "        @builtin(local_invocation_index) thread: u32) {",
            "let lane = i32(thread);",
            "let zero = group.y;",
        ]
        return "\n".join([*self.globals, *entry, *self.lines, "}"])

    def workgroup_array(self, name: str, dtype: DType, size: int | None) -> None:
        self.globals.append(f"var<workgroup> {name}: array<{_type(dtype)}, {size}>;")

    def element(self, memory: Memory, index: Value) -> str:
        return f"{self.name(memory)}[{self.name(memory)}_start + {self.name(index)}]"

    def block(self, block: ir.Block) -> None:
        name, emit = self.name, self.lines.append
        for statement in block.statements:
            match statement:
                case Value():
                    emit(f"let {name(statement)} = {self.expression(statement)};")
                case ir.Store(memory, index, value):
                    store = f"{self.element(memory, index)} = {name(value)};"
                    emit(store if index.varying else f"if (lane == 0) {{ {store} }}")
                case ir.Assign(variable, value):
                    emit(f"{name(variable)} = {name(value)};")
                case ir.Loop(index, start, stop, step, body):
                    at = name(index)
                    reached = f"{at} + lane" if body.kind == "lanes" else at
                    emit(f"for (var {at} = {name(start)}; {reached} < {name(stop)};")
                    emit(f"     {at} += {name(step)}) {{")
                    self.block(body)
                    emit("}")
                case ir.When(condition, body):
                    emit(f"if ({name(condition)}) {{")
                    self.block(body)
                    emit("}")
                case ir.Barrier():
                    emit("workgroupBarrier();")
                case ir.Prefetch():
                    pass
                case _:
                    raise NotImplementedError(f"WGSL has no {type(statement).__name__}")

    def expression(self, value: Value) -> str:
        args = [self.name(arg) for arg in value.args]
        match value.op:
            case "load":
                return self.element(value.attribute, value.args[0])
            case "read":
                return self.name(value.attribute)
            case "cast":
                return f"{_type(value.attribute)}({args[0]})"
            case "bitcast":
                return f"bitcast<{_type(value.dtype)}>({args[0]})"
            case "not":
                return ("!" if value.dtype is bool_ else "~") + args[0]
            case "across":
                return self.across(value, args[0])
        if value.op not in _TEMPLATES:
            raise NotImplementedError(f"WGSL has no '{value.op}'")
        return _TEMPLATES[value.op].format(*args, all=", ".join(args))

    def across(self, value: Value, operand: str) -> str:
        """A tree of pairs in workgroup memory."""
        shared = f"{self.name(value)}_lanes"
        self.workgroup_array(shared, value.dtype, self.lanes)
        pair = _TEMPLATES[value.attribute].format(f"{shared}[lane]", f"{shared}[lane + reach]")
        self.lines += [
            "workgroupBarrier();",
            f"{shared}[lane] = {operand};",
            f"for (var reach = {self.lanes // 2}; reach > 0; reach /= 2) {{",
            "workgroupBarrier();",
            f"if (lane < reach) {{ {shared}[lane] = {pair}; }}",
            "}",
            "workgroupBarrier();",
        ]
        return f"{shared}[0]"

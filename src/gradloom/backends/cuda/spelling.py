"""Scalar arithmetic in CUDA C, with a defined result for every operand."""

from __future__ import annotations

import math
import struct
from typing import Any

from gradloom.graph.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)

TYPES = {
    bool_: "bool",
    int32: "int",
    uint32: "u32",
    int64: "i64",
    float32: "float",
    float64: "double",
}
STORED_TYPES = {
    **TYPES,
    **dict.fromkeys((bool_, uint8, int8), "u8"),
    **dict.fromkeys((int16, float16, bfloat16), "u16"),
}
# How intrinsics name each type.
_INTRINSIC = {int32: "int", uint32: "uint", int64: "ll", float32: "float", float64: "double"}
_BITS = {**_INTRINSIC, int64: "longlong"}

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "pow", "tanh", "erf", "sin", "cos", "atan2"),
    *("floor", "ceil", "trunc", "fma", "copysign"),
)
_COMMON = {
    "where": "{0} ? {1} : {2}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    # Unlike `fmin` and `fmax`, these keep a NaN in first place.
    "min": "{1} < {0} ? {1} : {0}",
    "max": "{0} < {1} ? {1} : {0}",
}
_BITWISE = {**_COMMON, "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
# Signed overflow, long shifts, and dividing by 0 or the lowest integer by -1, are all undefined.
_INTEGER = {
    **_BITWISE,
    **{op: f"({{t}})(({{u}}){{0}} {sign} ({{u}}){{1}})" for op, sign in _SIGNS.items()},
    "not": "~{0}",
    "neg": "({t})-({u}){0}",
    "shl": "({t})(({u}){0} << ({1} & {top}))",
    "shr": "{0} >> ({1} & {top})",
    "udiv": "({t})(({u}){0} / ({u}){1})",
    "urem": "({t})(({u}){0} % ({u}){1})",
    "quot": "{1} == -1 ? ({t})-({u}){0} : {1} ? {0} / {1} : {0}",
    "rem": "{1} == -1 || !{1} ? 0 : {0} % {1}",
}
_FLOAT = {
    **_COMMON,
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    # Unlike `*`, this never fuses with a sum, whatever the compiler's options.
    "mul": "__{p}mul_rn({all})",
    **{op: op + "{f}({all})" for op in _FUNCTIONS},
    "div": "{0} / {1}",
    "neg": "-{0}",
    "isnan": "{0} != {0}",
    "abs": "fabs{f}({0})",
    "round": "rint{f}({0})",
    "quot": "trunc{f}({0} / {1})",
    "rem": "fmod{f}({all})",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
}
_TEMPLATES = {
    bool_: {**_BITWISE, "not": "!{0}"},
    int32: _INTEGER,
    int64: _INTEGER,
    uint32: {
        **_INTEGER,
        "quot": "{1} ? {0} / {1} : {0}",
        "rem": "{1} ? {0} % {1} : 0",
        "mulhi": "__umulhi({all})",
    },
    float32: _FLOAT,
    float64: _FLOAT,
}
# For each narrow type: what is stored for a value, and the value of what is stored.
_NARROW = {
    bool_: ("(u8){}", "{} != 0"),
    uint8: ("(u8){}", "(int){}"),
    int8: ("(u8){}", "(int)(signed char){}"),
    int16: ("(u16){}", "(int)(short){}"),
    float16: ("to_float16({})", "from_float16({})"),
    bfloat16: ("to_bfloat16({})", "from_bfloat16({})"),
}


def operation(op: str, dtype: DType, args: list[str]) -> str:
    bits, suffix = 8 * dtype.itemsize, "f" * (dtype is float32)
    names = {"t": TYPES[dtype], "u": f"u{bits}", "top": bits - 1, "f": suffix, "p": suffix or "d"}
    return _TEMPLATES[dtype][op].format(*args, all=", ".join(args), **names)


def narrowed(value: str, dtype: DType) -> str:
    return _NARROW[dtype][0].format(value) if dtype in _NARROW else value


def widened(stored: str, dtype: DType) -> str:
    return _NARROW[dtype][1].format(stored) if dtype in _NARROW else stored


def constant(number: Any, dtype: DType) -> str:
    if dtype is bool_:
        return str(bool(number)).lower()
    if dtype.kind == "int":
        # The lowest integer has no literal of its own type.
        return f"{number + 1}LL - 1" if number == -(2**63) else str(number)
    if math.isfinite(number):
        return repr(float(number)) + "f" * (dtype is float32)
    real, integer = ("f", int32) if dtype is float32 else ("d", int64)
    bits = int.from_bytes(struct.pack(f"<{real}", number), "little", signed=True)
    return bitcast(str(bits), integer, dtype)


def cast(value: str, source: DType, to: DType) -> str:
    if to is source:
        return value
    if to is bool_:
        return f"{value} != 0"
    if to in _NARROW:
        return widened(narrowed(cast(value, source, to.compute), to), to)
    if source.is_floating_point and not to.is_floating_point:
        # These saturate, where a C cast is undefined.
        return f"__{_INTRINSIC[source]}2{_INTRINSIC[to]}_rz({value})"
    return f"({TYPES[to]}){value}"


def bitcast(value: str, source: DType, to: DType) -> str:
    if source.kind == to.kind:
        return cast(value, source, to)
    return f"__{_BITS[source]}_as_{_BITS[to]}({value})"

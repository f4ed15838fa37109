"""Scalar arithmetic in WGSL. An int64 is a pair of words, as is a float64 that is only moved."""

from __future__ import annotations

import math
import re
import struct
from functools import cache
from importlib.resources import files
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

TYPES = {bool_: "bool", int32: "i32", uint32: "u32", int64: "vec2u", float32: "f32", float64: "f64"}
_SUFFIXES = {**TYPES, int64: "i64"}

_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"}
_ORDER = {"lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}"}
_WORD = {
    **_BITWISE,
    **_ARITHMETIC,
    **_ORDER,
    "neg": "0 - {0}",
    "shl": "{0} << u32({1})",
    "shr": "{0} >> u32({1})",
    "quot": "{0} / {1}",
    "udiv": "{t}(u32({0}) / u32({1}))",
    "urem": "{t}(u32({0}) % u32({1}))",
    "min": "min({all})",
    "max": "max({all})",
}
# A driver may assume that there is no NaN, so each comparison asks for itself.
_ORDERED = "!(isnan_{t}({0}) | isnan_{t}({1}))"
_FLOAT = {
    **_ARITHMETIC,
    **{op: f"({_ORDER[op]}) & {_ORDERED}" for op in ("lt", "le", "eq")},
    **{
        op: op + "({all})"
        for op in ("abs", "sqrt", "floor", "ceil", "trunc", "round", "fma", "exp2")
    },
    "ne": f"!(({{0}} == {{1}}) & {_ORDERED})",
    "min": f"select({{0}}, {{1}}, ({{1}} < {{0}}) & {_ORDERED})",
    "max": f"select({{0}}, {{1}}, ({{0}} < {{1}}) & {_ORDERED})",
    "neg": "-{0}",
    "div": "{0} / {1}",
}
# Whatever a table lacks is a function of the prelude.
_TEMPLATES = {
    bool_: {
        **_BITWISE,
        **_ORDER,
        "xor": "{0} != {1}",
        "not": "!{0}",
        "lt": "!{0} & {1}",
        "le": "!{0} | {1}",
    },
    int32: _WORD,
    uint32: {**_WORD, "rem": "{0} % {1}"},
    int64: {
        **_BITWISE,
        "le": "!lt_i64({1}, {0})",
        "eq": "all({0} == {1})",
        "ne": "any({0} != {1})",
        "min": "select({0}, {1}, lt_i64({1}, {0}))",
        "max": "select({0}, {1}, lt_i64({0}, {1}))",
        "udiv": "divide({all}).xy",
        "urem": "divide({all}).zw",
    },
    float32: _FLOAT,
    float64: _FLOAT,
}
# For each narrow type: its bits from a value, and the value from a word that has them lowest.
_NARROW = {
    bool_: ("u32({})", "({} & 0xffu) != 0u"),
    uint8: ("(bitcast<u32>({}) & 0xffu)", "i32({} & 0xffu)"),
    int8: ("(bitcast<u32>({}) & 0xffu)", "(bitcast<i32>({} << 24u) >> 24u)"),
    int16: ("(bitcast<u32>({}) & 0xffffu)", "(bitcast<i32>({} << 16u) >> 16u)"),
    float16: ("float16_bits({})", "f32_of_float16_bits({})"),
    bfloat16: ("bfloat16_bits({})", "bitcast<f32>({} << 16u)"),
}


def operation(op: str, dtype: DType, args: list[str]) -> str:
    if op == "where":
        return f"select({args[2]}, {args[1]}, {args[0]})"
    template = _TEMPLATES[dtype].get(op, op + "_{t}({all})")
    return template.format(*args, all=", ".join(args), t=_SUFFIXES[dtype])


def veiled(value: str, dtype: DType, place: int) -> str:
    """The same float, as a driver cannot recognise it, nor match it with that of another place."""
    kind, bits = TYPES[dtype], f"u{8 * dtype.itemsize}"
    return f"bitcast<{kind}>(bitcast<{bits}>({value}) {'|^+'[place]} {bits}(zero))"


def bits_of(value: str, dtype: DType) -> str:
    """A word or, for a type of eight bytes, a pair."""
    if dtype in _NARROW:
        return _NARROW[dtype][0].format(value)
    return {int64: value, float64: f"words_of_f64({value})"}.get(dtype, f"bitcast<u32>({value})")


def from_bits(bits: str, dtype: DType) -> str:
    if dtype in _NARROW:
        return _NARROW[dtype][1].format(bits)
    wide = {int64: bits, float64: f"f64_of_words({bits})"}
    return wide.get(dtype, f"bitcast<{TYPES[dtype]}>({bits})")


def constant_bits(number: Any, dtype: DType) -> str:
    """Zero, infinity and NaN are hidden from the driver, which would fold `x * 0` to 0."""
    words = memoryview(struct.pack("d" if dtype.itemsize == 8 else "f", number)).cast("I")
    veil = "" if number and math.isfinite(number) else " | zero"
    bits = ", ".join(f"{word}u{veil}" for word in words)
    return f"vec2u({bits})" if dtype.itemsize == 8 else bits


def constant(number: Any, dtype: DType) -> str:
    if dtype is bool_:
        return str(bool(number)).lower()
    if dtype is int64:
        return f"vec2u({number & 0xFFFFFFFF}u, {number >> 32 & 0xFFFFFFFF}u)"
    if dtype.kind == "int":
        return f"{TYPES[dtype]}({number})"
    return from_bits(constant_bits(number, dtype), dtype)


def cast(value: str, source: DType, to: DType) -> str:
    if to is source:
        return value
    if to is bool_:
        return operation("ne", source, [value, constant(0, source)])
    if to in _NARROW:
        return from_bits(bits_of(cast(value, source, to.compute), to), to)
    if source is int64:
        return f"{TYPES[to]}({value}.x)" if to.kind == "int" else f"{TYPES[to]}_of_i64({value})"
    if to is int64:
        unsigned = source in (bool_, uint32)
        return f"vec2u(u32({value}), 0u)" if unsigned else f"i64_of_{TYPES[source]}({value})"
    return f"{TYPES[to]}({value})"


@cache
def _prelude() -> dict[str, str]:
    parts = files(__package__).joinpath("prelude.wgsl").read_text(encoding="utf-8").split("\n\n")
    return {name: part for part in parts for name in re.findall(r"fn (\w+)", part)}


def with_prelude(source: str) -> str:
    """`source`, and the prelude's functions that it needs."""
    parts, needed = [source], set()
    for part in parts:
        for name in dict.fromkeys(re.findall(r"(\w+)\(", part)):
            if name in _prelude() and name not in needed:
                needed.add(name)
                parts.append(_prelude()[name])
    return "\n".join(parts)

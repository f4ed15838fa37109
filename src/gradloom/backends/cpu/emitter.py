"""LLVM text for single operations on scalars and vectors."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from gradloom.graph import dtypes
from gradloom.graph.dtypes import DType, bool_, float32, int32, int64, uint32

_ELEMENTS = {
    dtypes.float64: "double",
    dtypes.float32: "float",
    dtypes.float16: "half",
    dtypes.bfloat16: "i16",
    dtypes.int64: "i64",
    dtypes.int32: "i32",
    dtypes.uint32: "i32",
    dtypes.int16: "i16",
    dtypes.int8: "i8",
    dtypes.uint8: "i8",
    dtypes.bool_: "i1",
}
_FLOAT = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div", "rem")},
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTEGER = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl", "udiv", "urem")},
    "eq": "icmp eq",
    "ne": "icmp ne",
}
_SIGNED = {**_INTEGER, "lt": "icmp slt", "le": "icmp sle", "shr": "ashr"}
_UNSIGNED = {**_INTEGER, "lt": "icmp ult", "le": "icmp ule", "shr": "lshr"}
_INTRINSICS = {
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    # These become one call to the C library for each lane.
    **{op: op for op in ("pow", "sin", "cos", "atan2")},
    "abs": "fabs",
    "round": "roundeven",
    "fma": "fmuladd",
}


class Register(NamedTuple):
    """An LLVM operand. A width of 0 is a scalar."""

    name: str
    element: str
    width: int = 0

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.element}>" if self.width else self.element

    @property
    def suffix(self) -> str:
        """The type as it appears in the name of an intrinsic."""
        element = {"double": "f64", "float": "f32", "half": "f16", "ptr": "p0"}
        return f"v{self.width}" * bool(self.width) + element.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def stored_element(dtype: DType) -> str:
    return "i8" if dtype is bool_ else _ELEMENTS[dtype]


def typed(dtype: DType, width: int = 0, name: str = "poison") -> Register:
    return Register(name, _ELEMENTS[dtype], width)


def constant(number: float, element: str, width: int = 0) -> Register:
    exact = element in ("float", "double")
    text = "0x" + struct.pack(">d", number).hex() if exact else str(int(number))
    return Register(f"splat ({element} {text})" if width else text, element, width)


def vector(numbers: Iterable[int], element: str = "i32") -> Register:
    items = [f"{element} {number}" for number in numbers]
    return Register(f"<{', '.join(items)}>", element, len(items))


class Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        # The bfloat16 that each float was widened from, which spares rounding it again.
        self.widened: dict[Register, Register] = {}
        # The line at which each open loop starts, and what `as_vector` has moved out of loops.
        self.loop_starts = [0]
        self.hoisted: dict[Register, Register] = {}

    def emit(self, text: str, like: Register, element: str | None = None) -> Register:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Register(name, element or like.element, like.width)

    def call(self, function: str, result: Register | None, *args: Register) -> Register:
        returns = result.type if result else "void"
        types = ", ".join(arg.type for arg in args)
        self.declarations[f"declare {returns} @{function}({types})"] = None
        text = f"call {returns} @{function}({', '.join(map(str, args))})"
        if result:
            return self.emit(text, result)
        self.lines.append(text)
        return Register("", "void")

    def label(self) -> str:
        self.lines.append("")
        return f"b{len(self.lines)}"

    def enter(self, label: str, jump: str | None = None) -> None:
        """End the current block with `jump`, or by falling through, and start another."""
        self.lines += [jump or f"br label %{label}", f"{label}:"]
        self.block = label

    @contextmanager
    def only_if(self, condition: Register) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.enter(body, f"br {condition}, label %{body}, label %{after}")
        yield
        self.enter(after)

    @contextmanager
    def loop(self, start: Register, stop: Register, step: Register) -> Iterator[Register]:
        body, after, before = self.label(), self.label(), self.block
        runs = self.binary("icmp slt", start, stop)
        self.enter(body, f"br {runs}, label %{body}, label %{after}")
        phi, index = len(self.lines), self.emit(f"phi i64 [{start.name}, %{before}]", start)
        self.loop_starts.append(phi)
        yield index
        self.loop_starts.pop()
        following = self.binary("add nsw", index, step)
        self.lines[phi] += f", [{following.name}, %{self.block}]"
        again = self.binary("icmp slt", following, stop)
        self.enter(after, f"br {again}, label %{body}, label %{after}")

    def as_vector(self, x: Register, width: int) -> Register:
        """`x` in all lanes. LLVM would broadcast it, or widen a mask, in each turn of a loop."""
        # A register is named after its line, so lines that move leave blank ones behind.
        line = int(x.name[2:]) if x.name.startswith("%v") else len(self.lines)
        is_mask = x.element == "i1"
        # A vector of indices would hold too many registers through the loop.
        if line >= self.loop_starts[-1] or x.element == "i64" or (x.width and not is_mask):
            return x if x.width else self.splat(x, width)
        if x not in self.hoisted:
            start, wide = len(self.lines), self.convert("sext", x, "i32") if is_mask else x
            self.hoisted[x] = wide if wide.width else self.splat(wide, width)
            self.lines[line] = "\n".join([self.lines[line], *self.lines[start:]])
            self.lines[start:] = [""] * (len(self.lines) - start)
        return self.binary("icmp slt", self.hoisted[x], 0) if is_mask else self.hoisted[x]

    def binary(self, instruction: str, a: Register, b: Register | float) -> Register:
        b = b if isinstance(b, Register) else constant(b, a.element, a.width)
        return self.emit(f"{instruction} {a}, {b.name}", a, "i1" if "cmp" in instruction else None)

    def convert(self, instruction: str, x: Register, element: str) -> Register:
        return self.emit(f"{instruction} {x} to {x._replace(element=element).type}", x, element)

    def select(self, condition: Register, yes: Register, no: Register | float) -> Register:
        no = no if isinstance(no, Register) else constant(no, yes.element, yes.width)
        return self.emit(f"select {condition}, {yes}, {no}", yes)

    def shuffle(self, a: Register, b: Register, picks: Iterable[int]) -> Register:
        mask = vector(picks)
        return self.emit(f"shufflevector {a}, {b}, {mask}", a._replace(width=mask.width))

    def insert(self, into: Register, x: Register, lane: int) -> Register:
        return self.emit(f"insertelement {into}, {x}, i32 {lane}", into)

    def extract(self, x: Register, lane: int) -> Register:
        return self.emit(f"extractelement {x}, i32 {lane}", x._replace(width=0))

    def splat(self, x: Register, width: int) -> Register:
        empty = Register("poison", x.element, width)
        return self.shuffle(self.insert(empty, x, 0), empty, [0] * width)

    def dot_pairs(self, a: Register, b: Register) -> Register:
        """In the form that LLVM knows as x86's `pmaddwd`."""
        halves = Register("", "i16", 2 * a.width)
        wide = (
            self.convert("sext", self.emit(f"bitcast {x} to {halves.type}", halves), "i32")
            for x in (a, b)
        )
        products = self.binary("mul nsw", *wide)
        parts = (self.shuffle(products, products, range(n, halves.width, 2)) for n in (0, 1))
        return self.binary("add", *parts)

    def intrinsic(self, name: str, *args: Register) -> Register:
        """A matrix unit's instruction: on vectors of sums and of pairs, or on tile registers."""
        if args and args[0].width:
            sums, *factors = args
            halves = Register("", "bfloat", 2 * sums.width)
            factors = [self.emit(f"bitcast {x} to {halves.type}", halves) for x in factors]
            return self.call(name, sums, sums, *factors)
        # The registers' numbers come first, before any address.
        numbers = [*takewhile(lambda arg: arg.element != "ptr", args)]
        bytes_ = (number._replace(element="i8") for number in numbers)
        return self.call(name, None, *bytes_, *args[len(numbers) :])

    def any(self, mask: Register) -> Register:
        if not mask.width:
            return mask
        return self.call(f"llvm.vector.reduce.or.{mask.suffix}", typed(bool_), mask)

    def arithmetic(self, op: str, dtype: DType, *args: Register) -> Register:
        """An operation of `graph.scalar` on operands of type `dtype`."""
        a, b, floating = args[0], args[-1], dtype.is_floating_point
        table = _FLOAT if floating else _SIGNED if dtype in (int32, int64) else _UNSIGNED
        if op in table:
            return self.binary(table[op], a, b)
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op]}.{a.suffix}", a, *args)
        match op:
            case "where":
                return self.select(*args)
            case "max":
                return self.select(self.arithmetic("lt", dtype, a, b), b, a)
            case "min":
                return self.select(self.arithmetic("lt", dtype, b, a), b, a)
            case "isnan":
                return self.binary("fcmp uno", a, a)
            case "not":
                return self.binary("xor", a, -1)
            case "neg":
                return self.emit(f"fneg {a}", a) if floating else self.binary("mul", a, -1)
            case "mulhi":
                product = self.binary("mul", *(self.convert("zext", x, "i64") for x in args))
                return self.convert("trunc", self.binary("lshr", product, 32), "i32")
            case "quot" if floating:
                return self.arithmetic("trunc", dtype, self.binary("fdiv", a, b))
            case "quot" | "rem":
                # Dividing by 0, or the lowest integer by -1, would end the process.
                safe = self.select(self.binary("icmp ugt", self.binary("add", b, 1), 1), b, 1)
                if op == "rem":
                    return self.binary("srem", a, safe)
                negated = self.binary("mul", a, -1)
                return self.select(
                    self.binary("icmp eq", b, -1), negated, self.binary("sdiv", a, safe)
                )
        raise NotImplementedError(f"'{op}' is not defined for {dtype.name}")

    def cast(self, x: Register, source: DType, to: DType) -> Register:
        if to.compute is not to:
            return self.widen(self.narrow(self.cast(x, source, to.compute), to), to)
        element = _ELEMENTS[to]
        if element == x.element:
            return x
        if to is bool_:
            return self.arithmetic("ne", source, x, constant(0, x.element, x.width))
        grows, signed = to.itemsize > source.itemsize, source in (int32, int64)
        if source.is_floating_point and to.is_floating_point:
            return self.convert("fpext" if grows else "fptrunc", x, element)
        if source.is_floating_point:
            # Out of range is "poison", which would defeat any later bounds check.
            converted = self.convert("fptoui" if to is uint32 else "fptosi", x, element)
            return self.emit(f"freeze {converted}", converted)
        if to.is_floating_point:
            return self.convert("sitofp" if signed else "uitofp", x, element)
        return self.convert(("sext" if signed else "zext") if grows else "trunc", x, element)

    def widen(self, stored: Register, dtype: DType) -> Register:
        """From the form that `dtype` has in memory to its compute type."""
        match dtype:
            case dtypes.bool_:
                return self.binary("icmp ne", stored, 0)
            case dtypes.uint8:
                return self.convert("zext", stored, "i32")
            case dtypes.int8 | dtypes.int16:
                return self.convert("sext", stored, "i32")
            case dtypes.float16:
                return self.convert("fpext", stored, "float")
            case dtypes.bfloat16:
                bits = self.binary("shl", self.convert("zext", stored, "i32"), 16)
                self.widened[wide := self.convert("bitcast", bits, "float")] = stored
                return wide
        return stored

    def narrow(self, x: Register, dtype: DType) -> Register:
        match dtype:
            case dtypes.bool_:
                return self.convert("zext", x, "i8")
            case dtypes.uint8 | dtypes.int8 | dtypes.int16:
                return self.convert("trunc", x, _ELEMENTS[dtype])
            case dtypes.float16:
                return self.convert("fptrunc", x, "half")
            case dtypes.bfloat16 if x in self.widened:
                return self.widened[x]
            case dtypes.bfloat16:
                # By hand, since LLVM's own rounding calls a helper that no C library exports.
                bits = self.convert("bitcast", x, "i32")
                odd = self.binary("and", self.binary("lshr", bits, 16), 1)
                rounded = self.binary("add", self.binary("add", bits, 0x7FFF), odd)
                quiet = constant(0x7FC00000, "i32", x.width)
                rounded = self.select(self.arithmetic("isnan", float32, x), quiet, rounded)
                return self.convert("trunc", self.binary("lshr", rounded, 16), "i16")
        return x

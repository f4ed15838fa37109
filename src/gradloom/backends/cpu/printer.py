"""Prints a kernel as an LLVM function, with its lanes as one vector.

A kernel is `void (ptr arguments, ptr slots, i64 first, i64 last, ptr scratch)` and runs programs
`first` to `last`. A pointer argument is two words, a slot and a byte offset. Slot 0 points at the
two words that `Report` fills. A routine, which kernels call, takes its parameters directly.

The last, partial vector of a lane loop is loaded whole, so all memory has `PADDING` to spare.
Every access to a vector, but for a variable's, states its alignment: LLVM otherwise takes it to be
the vector's size.

Beside the portable operations there are `shuffle(a, b)`, whose attribute picks lanes from both;
`dot_pairs(a, b)`, the sum of the products of their signed 16-bit halves;
`load_words(index)`, a vector of 32-bit words from memory of a narrower type;
and `unless(value, rare, x)`: the C library's function of `x` in the lanes where `rare` holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradloom.backends.cpu.emitter import Emitter, Register, constant, stored_element, typed, vector
from gradloom.graph.dtypes import float32, int64
from gradloom.graph.scalar import round_up
from gradloom.kernels import ir
from gradloom.kernels.builder import is_constant
from gradloom.kernels.ir import Memory, Value

ENTRY = "entry_point"
PADDING = 256
# One word that a thread keeps, like its scratch memory, through the programs of a launch. It starts
# as -1, and lets a program know what the thread's previous one left behind.
MEMO = Memory(int64, 1, written=True)
# Where a thread packs the factors for a matrix unit. It follows the kernel's scratch memory.
STAGE = Memory(float32, 75 << 10, written=True)


def print_kernel(function: ir.KernelFunction, symbol: Callable[[ir.KernelFunction], str]) -> str:
    """`symbol` names each routine that the kernel calls."""
    printer = _Printer(function, symbol)
    arguments, slots, scratch = (
        Register(f"%{n}", "ptr") for n in ("arguments", "slots", "scratch")
    )
    words = iter(range(2 * len(function.parameters)))

    def word(table: Register, index: Register, element: str = "i64") -> Register:
        address = printer.offset(table, "i64", index)
        return printer.emit(f"load {element}, {address}", address, element)

    def argument(element: str = "i64") -> Register:
        return word(arguments, constant(next(words), "i64"), element)

    for parameter in function.parameters:
        if isinstance(parameter, Memory):
            base = word(slots, argument(), "ptr")
            printer.registers[parameter] = printer.offset(base, "i8", argument())
        else:
            printer.registers[parameter] = argument(stored_element(parameter.dtype))
    printer.registers[MEMO], used = scratch, 64
    for memory in (*function.scratch, STAGE):
        printer.registers[memory] = printer.offset(scratch, "i8", constant(used, "i64"))
        used += round_up((memory.size or 0) * memory.dtype.itemsize, 64)
    printer.statements(function.setup)
    bounds = Register("%first", "i64"), Register("%last", "i64"), constant(1, "i64")
    with printer.loop(*bounds) as printer.program:
        printer.statements(function.body)
    return printer.module("ptr %arguments, ptr %slots, i64 %first, i64 %last, ptr %scratch")


def print_routine(function: ir.KernelFunction, symbol: Callable[[ir.KernelFunction], str]) -> str:
    printer = _Printer(function, symbol)
    for number, parameter in enumerate(function.parameters):
        element = "ptr" if isinstance(parameter, Memory) else typed(parameter.dtype).element
        printer.registers[parameter] = Register(f"%p{number}", element)
    printer.statements(function.setup)
    printer.statements(function.body)
    return printer.module(", ".join(str(printer.registers[each]) for each in function.parameters))


class _Printer(Emitter):
    program: Register

    def __init__(
        self, function: ir.KernelFunction, symbol: Callable[[ir.KernelFunction], str]
    ) -> None:
        super().__init__()
        self.lanes = lanes = function.lanes
        self.symbol = symbol
        self.registers: dict[Any, Register] = {}
        # The lanes that are on, or None for all of them.
        self.mask: Register | None = None
        # How many they are, where they are just the first few.
        self.prefix: Register | None = None
        self.spill = self.emit(f"alloca [{lanes} x i64], align 64", Register("", "ptr"))
        for variable in function.variables:
            slot = typed(variable.dtype, lanes * variable.varying)
            self.registers[variable] = self.emit(f"alloca {slot.type}", Register("", "ptr"))

    def module(self, parameters: str) -> str:
        header = f'define void @{ENTRY}({parameters}) nounwind "min-legal-vector-width"="512" {{'
        body = (line for line in self.lines if line)
        return "\n".join([*self.declarations, header, "entry:", *body, "ret void", "}"])

    def get(self, value: Value, varying: bool = False) -> Register:
        width = self.lanes if varying or value.varying else 0
        if value.op == "constant":
            return constant(value.attribute, typed(value.dtype).element, width)
        if value.op == "ramp":
            # Built on demand: most ramps only ever serve as addresses.
            base, step = (self.get(arg, varying=True) for arg in value.args)
            return self.binary("add", base, self.binary("mul", step, vector(range(width), "i64")))
        register = self.program if value.op == "program" else self.registers[value]
        return self.as_vector(register, width) if width else register

    def offset(self, pointer: Register, element: str, index: Register) -> Register:
        return self.emit(f"getelementptr {element}, {pointer}, {index}", index, "ptr")

    def address(self, memory: Memory, index: Register) -> Register:
        return self.offset(self.registers[memory], stored_element(memory.dtype), index)

    def statements(self, block: ir.Block) -> None:
        for statement in block.statements:
            match statement:
                case Value() if statement.op != "ramp":
                    self.registers[statement] = self.compute(statement)
                case ir.Store(memory, index, value):
                    self.store(memory, index, self.get(value, index.varying))
                case ir.Assign(variable, value):
                    new = self.get(value, variable.varying)
                    if self.mask and variable.varying:
                        new = self.select(self.mask, new, self.read(variable))
                    self.lines.append(f"store {new}, {self.registers[variable]}")
                case ir.Loop():
                    self.print_loop(statement)
                case ir.When(condition, body):
                    self.print_when(self.get(condition), body)
                case ir.Call(function, args):
                    self.call(self.symbol(function), None, *map(self.call_argument, args))
                case ir.Invoke(name, args):
                    self.intrinsic(name, *map(self.get, args))
                case ir.Prefetch(memory, index):
                    # A read, kept in all caches, of data.
                    hints = (constant(hint, "i32") for hint in (0, 3, 1))
                    self.call(
                        "llvm.prefetch.p0", None, self.address(memory, self.get(index)), *hints
                    )
                case ir.Report(value):
                    status = self.emit("load ptr, ptr %slots", Register("", "ptr"))
                    second = self.offset(status, "i64", constant(1, "i64"))
                    self.lines += [f"store i64 1, {status}", f"store {self.get(value)}, {second}"]

    def call_argument(self, arg: Value | tuple[Memory, Value]) -> Register:
        return self.address(arg[0], self.get(arg[1])) if isinstance(arg, tuple) else self.get(arg)

    @contextmanager
    def masked(self, mask: Register, prefix: Register | None = None) -> Iterator[None]:
        outer = self.mask, self.prefix
        self.mask, self.prefix = mask, None if self.mask else prefix
        yield
        self.mask, self.prefix = outer

    def restricted(self, mask: Register) -> Register:
        return self.binary("and", self.mask, mask) if self.mask else mask

    def print_when(self, condition: Register, body: ir.Block) -> None:
        if not condition.width:
            with self.only_if(condition):
                self.statements(body)
            return
        mask = self.restricted(condition)
        with self.only_if(self.any(mask)), self.masked(mask):
            self.statements(body)

    def print_loop(self, loop: ir.Loop) -> None:
        start, stop, step = map(self.get, (loop.start, loop.stop, loop.step))
        end = stop
        if loop.body.kind == "lanes":
            count = self.binary("sub", stop, start)
            left_over = self.binary("srem", count, self.lanes)
            end = self.binary("sub", stop, left_over)
        with self.loop(start, end, step) as self.registers[loop.index]:
            self.statements(loop.body)
        fixed = loop.start.op == loop.stop.op == "constant"
        if end is stop or (
            fixed and (loop.stop.attribute - loop.start.attribute) % self.lanes == 0
        ):
            return
        with self.only_if(self.binary("icmp sgt", left_over, 0)):
            limit = self.splat(self.convert("trunc", left_over, "i32"), self.lanes)
            mask = self.restricted(self.binary("icmp slt", vector(range(self.lanes)), limit))
            self.registers[loop.index] = end
            with self.masked(mask, prefix=left_over):
                self.statements(loop.body)

    def read(self, variable: ir.Variable) -> Register:
        slot = typed(variable.dtype, self.lanes * variable.varying)
        return self.emit(f"load {slot.type}, {self.registers[variable]}", slot)

    def compute(self, value: Value) -> Register:
        if value.op == "load":
            return self.widen(self.load(value.attribute, value.args[0]), value.attribute.dtype)
        if value.op == "read":
            return self.read(value.attribute)
        if value.op == "address":
            return self.address(value.attribute, self.get(value.args[0]))
        if value.op == "load_words":
            address = self.address(value.attribute, self.get(value.args[0]))
            words = typed(value.dtype, self.lanes)
            return self.emit(f"load {words.type}, {address}, align 1", words)
        args = [self.get(arg, value.varying or value.op == "across") for arg in value.args]
        dtype = value.args[-1].dtype
        match value.op:
            case "cast":
                return self.cast(args[0], dtype, value.attribute)
            case "bitcast":
                return self.convert("bitcast", args[0], typed(value.dtype).element)
            case "shuffle":
                return self.shuffle(args[0], args[1], value.attribute)
            case "native":
                return self.intrinsic(value.attribute, *args)
            case "dot_pairs":
                return self.dot_pairs(*args)
            case "across":
                (x,) = args
                while (half := x.width // 2) > 0:
                    halves = (self.shuffle(x, x, range(at, at + half)) for at in (0, half))
                    x = self.arithmetic(value.attribute, dtype, *halves)
                return self.extract(x, 0)
            case "unless":
                (usual, rare, *operands), before = args, self.block
                with self.only_if(self.any(rare)):
                    exact = self.arithmetic(value.attribute, dtype, *operands)
                    exact = self.select(rare, exact, usual)
                    sources = f"[{usual.name}, %{before}], [{exact.name}, %{self.block}]"
                return self.emit(f"phi {usual.type} {sources}", usual)
        return self.arithmetic(value.op, dtype, *args)

    def lane_addresses(self, memory: Memory, ramp: Value) -> Iterator[Register]:
        base, step = map(self.get, ramp.args)
        address = self.address(memory, base)
        for _ in range(self.lanes):
            yield address
            address = self.offset(address, stored_element(memory.dtype), step)

    def load(self, memory: Memory, index: Value) -> Register:
        one = Register("poison", stored_element(memory.dtype))
        whole, align = one._replace(width=self.lanes), constant(memory.dtype.itemsize, "i32")

        def plain(address: Register, like: Register) -> Register:
            return self.emit(f"load {like.type}, {address}, align {align.name}", like)

        if not index.varying:
            return plain(self.address(memory, self.get(index)), one)
        if index.op == "ramp" and is_constant(index.args[1], 1):
            address = self.address(memory, self.get(index.args[0]))
            if self.prefix or not self.mask:
                return plain(address, whole)
            zero = whole._replace(name="zeroinitializer")
            name = f"llvm.masked.load.{whole.suffix}.p0"
            return self.call(name, whole, address, align, self.mask, zero)
        if index.op == "ramp" and is_constant(index.args[1], 2):
            return self.load_alternate(self.address(memory, self.get(index.args[0])), whole, align)
        if index.op == "ramp" and is_constant(index.args[1], -1) and not self.mask:
            last = self.binary("sub", self.get(index.args[0]), self.lanes - 1)
            backwards = plain(self.address(memory, last), whole)
            return self.shuffle(backwards, backwards, reversed(range(self.lanes)))
        if index.op == "ramp" and not self.mask:
            for lane, address in enumerate(self.lane_addresses(memory, index)):
                whole = self.insert(whole, plain(address, one), lane)
            return whole
        # Lanes that are off read element 0, which spares a branch for each.
        at = self.select(self.mask, self.get(index), 0) if self.mask else self.get(index)
        addresses, everywhere = self.address(memory, at), constant(1, "i1", self.lanes)
        name = f"llvm.masked.gather.{whole.suffix}.{addresses.suffix}"
        return self.call(name, whole, addresses, align, everywhere, whole)

    def load_alternate(self, address: Register, like: Register, align: Register) -> Register:
        """Every other element, from two vectors that overlap by one so as to end on the last."""
        half, parts = self.lanes // 2, []
        for odd in (0, 1):
            start = self.offset(address, like.element, constant(odd * (self.lanes - 1), "i64"))
            if not self.mask:
                parts.append(self.emit(f"load {like.type}, {start}, align {align.name}", like))
                continue
            lanes = range(self.lanes)
            picks = (odd * half + n // 2 if n % 2 == odd else self.lanes for n in lanes)
            mask = self.shuffle(self.mask, constant(0, "i1", self.lanes), picks)
            name, zero = f"llvm.masked.load.{like.suffix}.p0", like._replace(name="zeroinitializer")
            parts.append(self.call(name, like, start, align, mask, zero))
        return self.shuffle(
            parts[0], parts[1], (2 * lane + (lane >= half) for lane in range(self.lanes))
        )

    def store_prefix(self, to: Register, value: Register, count: Register, align: Register) -> None:
        """By halves: on most processors a masked store is microcoded or missing."""
        self.lines.append(f"store {value}, {self.spill}, align {align.name}")
        size = value.width
        while size := size // 2:
            with self.only_if(self.binary("icmp ne", self.binary("and", count, size), 0)):
                start, piece = self.binary("and", count, -2 * size), value._replace(width=size)
                source, target = (self.offset(p, value.element, start) for p in (self.spill, to))
                piece = self.emit(f"load {piece.type}, {source}, align {align.name}", piece)
                self.lines.append(f"store {piece}, {target}, align {align.name}")

    def store(self, memory: Memory, index: Value, value: Register) -> None:
        value, align = self.narrow(value, memory.dtype), constant(memory.dtype.itemsize, "i32")

        def plain(address: Register, x: Register) -> None:
            self.lines.append(f"store {x}, {address}, align {align.name}")

        if not index.varying:
            plain(self.address(memory, self.get(index)), value)
        elif index.op == "ramp" and is_constant(index.args[1], 1):
            address = self.address(memory, self.get(index.args[0]))
            if self.mask and self.prefix:
                self.store_prefix(address, value, self.prefix, align)
            elif self.mask:
                name = f"llvm.masked.store.{value.suffix}.p0"
                self.call(name, None, value, address, align, self.mask)
            else:
                plain(address, value)
        elif index.op == "ramp" and not self.mask:
            for lane, address in enumerate(self.lane_addresses(memory, index)):
                plain(address, self.extract(value, lane))
        else:
            addresses = self.address(memory, self.get(index))
            name = f"llvm.masked.scatter.{value.suffix}.{addresses.suffix}"
            self.call(
                name, None, value, addresses, align, self.mask or constant(1, "i1", self.lanes)
            )

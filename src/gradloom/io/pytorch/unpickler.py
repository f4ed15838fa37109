"""A pickle machine that builds data and runs no code.

Python's own cannot be made safe by `find_class` alone: a few bytes make it allocate gigabytes, hash
for years or overflow the C stack.
"""

from __future__ import annotations

import pickle
import pickletools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from sys import getsizeof
from typing import Any

from gradloom.io.structure import MAX_DEPTH
from gradloom.io.tensor_file import FileFormatError
from gradloom.tensor.core import Tensor

# Reading a file may take this many bytes, and so many more for each byte of the file.
BASE_BYTES, BYTES_PER_BYTE = 32 * 2**20, 32
# Roughly what these take beyond the objects that they make.
_INSTRUCTION_BYTES, _ENTRY_BYTES, _CALL_BYTES = 12, 48, 128
_MAX_KEY_PARTS, _MAX_COLLISIONS, _MAX_STACK = 256, 64, 2**20

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_CONTAINERS = (list, tuple, dict, set, frozenset, Tensor)


class RefusedError(FileFormatError, pickle.UnpicklingError):
    """A pickle asks for something that is not on the allow-list."""


def shown(value: object) -> str:
    """Text from a file, short and safe to print."""
    return ascii(str(value)[:200])[1:-1]


def full_name(module: str, name: str) -> str:
    """As Python 3 spells it. Protocol 2 writes Python 2's names."""
    return ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))


class Budget:
    """The memory that reading a file of `size` bytes may take."""

    def __init__(self, size: int) -> None:
        self.limit = self.left = BASE_BYTES + BYTES_PER_BYTE * size

    def spend(self, nbytes: int) -> None:
        self.left -= nbytes
        if self.left < 0:
            raise ValueError(f"it unpacks to more than {self.limit:,} bytes, the cap for its size")


class Unpickler:
    """Reads pickles of protocol 1 and later. A subclass says which names a pickle may use."""

    # Python 2's strings are bytes, which are decoded so that `encode` gives them back.
    encoding = "utf-8"

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._keys_by_hash: dict[int, tuple[Any, ...]] = {}

    def find(self, name: str) -> Any:
        raise RefusedError(f"it needs {shown(name)}, which is not on the allow-list")

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        raise RefusedError(f"it calls {_described(function)}, which is not allowed")

    def create(self, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise RefusedError(f"it makes an object of {_described(kind)}, which is not allowed")

    def build(self, target: Any, state: Any) -> None:
        raise RefusedError(f"it sets the state of {_described(target)}, which is not allowed")

    def is_trusted(self, target: Any) -> bool:
        """Whether a pickle may add items to `target`, though it is no plain container."""
        return False

    def key(self, key: Any) -> Any:
        """`key`, once it is known to be quick to hash and to look up."""
        self.budget.spend(_ENTRY_BYTES)
        if type(key) is str or (type(key) is int and abs(key) < 2**60):
            return key
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                parts += part
            self.budget.spend(getsizeof(part))
            if len(parts) > _MAX_KEY_PARTS:
                raise ValueError(f"it has a key of more than {_MAX_KEY_PARTS} parts")
        if key not in set(alike := self._keys_by_hash.get(hash(key), ())):
            self._keys_by_hash[hash(key)] = (*alike, key)
        if len(alike) > _MAX_COLLISIONS:
            raise ValueError("it has keys that were chosen to share a hash")
        return key

    def _add(self, target: Any, kinds: tuple[type, ...]) -> Any:
        if type(target) not in kinds and not self.is_trusted(target):
            raise RefusedError(f"it adds items to {_described(target)}, which is not allowed")
        return target

    def load(self, stream: Any, persistent_load: Callable[[Any], Any]) -> Any:
        """The next pickle of `stream`, whose `read` must not allocate more than there is."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        spend = self.budget.spend

        def take(count: int | None = None) -> list[Any]:
            """The top `count` values, or those since the last mark."""
            start = marks.pop() if count is None else len(stack) - count
            if start < 0:
                raise ValueError("its pickle takes from an empty stack")
            taken, stack[start:] = stack[start:], ()
            return taken

        def push(value: Any) -> None:
            spend(getsizeof(value))
            stack.append(value)

        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):
            spend(_INSTRUCTION_BYTES)
            if len(stack) > _MAX_STACK or len(marks) > 4 * MAX_DEPTH:
                raise ValueError(f"it nests more than {MAX_DEPTH} deep, or has too long a tuple")
            match name := opcode.name:
                case _ if name in _LITERALS:
                    push(argument)
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    spend(_ENTRY_BYTES)
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    push(tuple(take(int(name[5]) if name[5:] else None)))
                case _ if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case _ if name in _EMPTY:
                    push(_EMPTY[name]())
                case "REDUCE":
                    spend(_CALL_BYTES)
                    function, args = take(2)
                    push(self.call(function, expect(args, tuple)))
                case "BINPERSID":
                    stack.append(persistent_load(stack.pop()))
                case "APPEND" | "APPENDS":
                    items = take(1 if name == "APPEND" else None)
                    self._add(stack[-1], (list,)).extend(items)
                case "SETITEM" | "SETITEMS":
                    items = take(2 if name == "SETITEM" else None)
                    target = self._add(stack[-1], (dict, OrderedDict, Counter))
                    for key, value in zip(items[::2], items[1::2], strict=True):
                        target[self.key(key)] = value
                case "ADDITEMS":
                    items = take()
                    self._add(stack[-1], (set,)).update(map(self.key, items))
                case "FROZENSET":
                    push(frozenset(map(self.key, take())))
                case "BINSTRING" | "SHORT_BINSTRING":
                    push(argument.encode("latin-1").decode(self.encoding, "surrogateescape"))
                case "GLOBAL" | "STACK_GLOBAL":
                    module, member = take(2) if argument is None else argument.split(" ", 1)
                    spend(len(found := full_name(expect(module, str), expect(member, str))))
                    stack.append(self.find(found))
                case "NEWOBJ" | "NEWOBJ_EX":
                    kind, args, *kwargs = take(2 if name == "NEWOBJ" else 3)
                    push(self.create(kind, args, kwargs[0] if kwargs else {}))
                case "BUILD":
                    state = stack.pop()
                    self.build(stack[-1], state)
                case "POP" | "POP_MARK":
                    take(1 if name == "POP" else None)
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case _:
                    raise RefusedError(f"it uses pickle's instruction {name}, which is not allowed")
        _require_walkable(stack[-1], self.budget.limit)
        return stack[-1]


class Survey(Unpickler):
    """Goes through a pickle and builds none of its objects, to learn which names it uses."""

    def __init__(self, budget: Budget, known: Mapping[str, Any]) -> None:
        super().__init__(budget)
        self.known, self.names = known, set[str]()

    def find(self, name: str) -> Any:
        self.names.add(name)
        return self.known.get(name) or _Unbuilt()

    def call(self, *_: Any) -> Any:
        return _Unbuilt()

    create = build = call  # type: ignore[assignment]

    def is_trusted(self, target: Any) -> bool:
        return type(target) is _Unbuilt


class _Unbuilt:
    def extend(self, *items: Any) -> None:
        pass

    update = __setitem__ = extend


def _described(value: Any) -> str:
    return shown(value.__name__ if isinstance(value, type) else f"a {type(value).__name__}")


def expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"expected a {kinds[0].__name__}, got {_described(value)}")
    return value


def _parts(value: Any) -> Iterable[Any]:
    yield from getattr(value, "__dict__", {}).values()
    if not isinstance(value, Tensor):
        yield from value.values() if isinstance(value, dict) else value


def _require_walkable(root: Any, limit: int) -> None:
    """Refuse what would hang or overflow the first `print`: a list may hold one list many times."""
    seen: dict[int, tuple[int, int]] = {}

    def measure(value: Any, depth: int) -> tuple[int, int]:
        """How many values it spreads out to, and in how many levels."""
        if id(value) not in seen and depth <= MAX_DEPTH:
            # What a container counts for inside itself.
            count, levels = seen[id(value)] = 1, 0
            for part in _parts(value):
                more, below = measure(part, depth + 1) if isinstance(part, _CONTAINERS) else (1, 0)
                count, levels = count + more, max(levels, below + 1)
            seen[id(value)] = count, levels
        count, levels = seen.get(id(value), (1, 0))
        if depth + levels > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        if count > limit:
            raise ValueError(f"it repeats its containers to more than {limit:,} values")
        return count, levels

    if isinstance(root, _CONTAINERS):
        measure(root, 0)

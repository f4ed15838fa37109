"""Follows a call instruction by instruction, and tells `Reads` what each one uses.

Python does not show a frame's stack, so the watcher keeps the top of it itself. It models the few
instructions that fetch values. At any other, everything on its stack escapes, which costs guards
but is never wrong. So a new version of Python needs no new cases to stay right.
"""

from __future__ import annotations

import dis
import gc
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    MethodWrapperType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from gradloom.tensor.compile import purity
from gradloom.tensor.compile.lines import Author, author_of
from gradloom.tensor.compile.reads import ABSENT, UNKNOWN, Reads
from gradloom.tensor.core import Tensor

# The filler that a call has beside its function: below it or, from Python 3.13 on, above.
_NULL = object()
_IGNORED = {
    *("NOP", "RESUME", "PRECALL", "KW_NAMES", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "DELETE_FAST", "EXTENDED_ARG"),
}
# These take some values and leave one.
_COMPUTING = "BINARY_", "UNARY_", "BUILD_", "COMPARE_OP", "FORMAT_", "CONVERT_VALUE"
# These tell only what an object is, or how long.
_SHALLOW = isinstance, type, id, callable, len, bool
_ACCESSORS = {"__getattribute__": getattr, "__setattr__": setattr, "__delattr__": delattr}
# `copy` reads all of an object's attributes through these.
_COPYING = "__reduce_ex__", "__reduce__", "__getstate__"
_SKIPPED = Author.CORE, Author.FRONT_END, Author.NUMPY


class Watcher:
    """`is_active()` says whether the thread is, at this moment, at work for the watched call."""

    def __init__(self, reads: Reads, is_active: Callable[[], bool]) -> None:
        self.reads, self.is_active = reads, is_active
        self._is_paused = False

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.reads.adopt(function)
        previous, hook, collects = sys.gettrace(), self._on_call, gc.isenabled()
        # Python 3.12 reports instructions only if some frame has asked before tracing begins.
        sys._getframe().f_trace_opcodes = True
        try:
            # What a collection calls is none of the function's doing.
            gc.disable()
            sys.settrace(hook)
            result = function(*args, **kwargs)
        finally:
            if is_ours := sys.gettrace() is hook:
                sys.settrace(previous)
            if collects:
                gc.enable()
            self.reads.frame = None
        if not is_ours and self.is_active():
            self.reads.refuse("a debugger took over while the function was being watched", None)
        return result

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        author = author_of(frame.f_globals.get("__name__"))
        if author in _SKIPPED or self._is_paused or not self.is_active():
            return None
        if author is Author.MACHINERY or frame.f_code.co_name == "__del__":
            self._is_paused, frame.f_trace_lines = True, False
            return self._while_paused
        has_watched_caller = frame.f_back is not None and type(frame.f_back.f_trace) is _Frame
        if author is Author.LIBRARY and not has_watched_caller:
            return None
        self.reads.frame = frame
        self.reads.enter(frame, author, has_watched_caller)
        frame.f_trace = follower = _Frame(self, frame.f_code, author)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return follower

    def _while_paused(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_paused = event != "return"
        return self._while_paused


class _Frame:
    """Called before each instruction of one frame."""

    __slots__ = ("actions", "author", "done", "loading", "reads", "stack", "watcher")

    def __init__(self, watcher: Watcher, code: CodeType, author: Author) -> None:
        self.watcher, self.reads, self.author = watcher, watcher.reads, author
        self.actions, self.stack = _actions(code), list[Any]()
        self.done: Any = None
        self.loading: tuple[str, ...] = ()

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        if not self.watcher.is_active():
            return self
        self.reads.frame = frame
        # An instruction with a long argument is reported at its prefix, or there as well.
        action = self.actions.get(frame.f_lasti) if event == "opcode" else (_Frame.forget, event)
        if action is not None and action is not self.done:
            if self.loading:
                self.load_locals(frame, self.loading)
                self.loading = ()
            try:
                action[0](self, frame, action[1])
            except Exception as error:
                # An object may raise when it is merely looked at. A refusal raises again here.
                self.reads.refuse(f"a replay cannot follow this line ({error!r})", None)
        self.done = action
        return self

    def pop(self) -> Any:
        return self.stack.pop() if self.stack else UNKNOWN

    def take(self, count: int) -> list[Any]:
        return [self.pop() for _ in range(count)][::-1]

    def push(self, value: Any) -> None:
        self.stack.append(UNKNOWN if value is ABSENT else value)

    def escape(self, *values: Any) -> None:
        for value in values:
            self.reads.escape(value)

    def use(self, *values: Any) -> None:
        """To compare a namespace, or to print it, reads all of its attributes."""
        self.escape(*values)
        for value in values:
            if isinstance(value, SimpleNamespace):
                self.reads.any_attribute(value)

    def shallow(self, value: Any) -> None:
        if isinstance(value, purity.COLLECTIONS):
            self.reads.length(value)
        elif not isinstance(value, tuple):
            self.reads.escape(value)

    # One method for each kind of instruction.

    def forget(self, frame: FrameType, _: Any) -> None:
        values, self.stack = self.stack, []
        self.escape(*values)

    def compute(self, frame: FrameType, count: int) -> None:
        self.use(*self.take(count))
        self.push(UNKNOWN)

    def constant(self, frame: FrameType, value: Any) -> None:
        self.push(value)

    def drop(self, frame: FrameType, count: int) -> None:
        self.take(count)

    def is_(self, frame: FrameType, _: Any) -> None:
        self.take(2)
        self.push(UNKNOWN)

    def truth(self, frame: FrameType, leaves_result: bool) -> None:
        self.shallow(self.pop())
        self.stack += [UNKNOWN] * leaves_result

    def copy(self, frame: FrameType, depth: int) -> None:
        self.push(self.stack[-depth] if depth <= len(self.stack) else UNKNOWN)

    def swap(self, frame: FrameType, depth: int) -> None:
        values = self.take(depth)
        values[0], values[-1] = values[-1], values[0]
        self.stack += values

    def load_locals(self, frame: FrameType, names: tuple[str, ...]) -> None:
        for name in names:
            self.push(frame.f_locals.get(name, UNKNOWN))

    def store_and_load(self, frame: FrameType, names: tuple[str, str]) -> None:
        """What it loads may be what it stores, so that is looked up once it has run."""
        self.pop()
        self.loading = names[1:]

    def load_free(self, frame: FrameType, name: str) -> None:
        self.reads.closed_over(name, value := frame.f_locals.get(name, ABSENT))
        self.push(value)

    def store_free(self, frame: FrameType, name: str) -> None:
        self.reads.closed_over(name, frame.f_locals.get(name, ABSENT), reads=False)
        self.forget(frame, None)

    def load_global(self, frame: FrameType, details: tuple[str, int]) -> None:
        name, count = details
        if self.author is Author.LAYERS:
            value = frame.f_globals.get(name, ABSENT)
        else:
            value = self.reads.variable(frame.f_globals, name)
        self.stack += [_NULL] * (count - 1)
        self.push(frame.f_builtins.get(name, UNKNOWN) if value is ABSENT else value)

    def store_global(self, frame: FrameType, name: str) -> None:
        self.reads.variable(frame.f_globals, name, reads=False)
        self.forget(frame, None)

    def load_by_name(self, frame: FrameType, name: str) -> None:
        """In the body of a class."""
        self.escape(self.reads.variable(frame.f_globals, name))
        self.escape(frame.f_builtins.get(name, UNKNOWN), frame.f_locals.get(name, UNKNOWN))
        self.forget(frame, None)

    def load_attribute(self, frame: FrameType, details: tuple[str, int]) -> None:
        name, count = details
        if (owner := self.pop()) is UNKNOWN and (name in _ACCESSORS or name == "__dict__"):
            self._reflect_on_self(frame)
        self.stack += [_NULL] * (count - 1)
        self.push(self.reads.attribute(owner, name))

    def load_from_super(self, frame: FrameType, name: str) -> None:
        self.forget(frame, None)
        self.load_attribute(frame, (name, 1))
        self.forget(frame, None)

    def _reflect_on_self(self, frame: FrameType) -> None:
        """`super().__setattr__(name, value)` and the like, which may go on to `object`'s."""
        code = frame.f_code
        is_method = "__class__" in code.co_freevars and code.co_argcount
        self.reads.any_attribute(frame.f_locals.get(code.co_varnames[0]) if is_method else UNKNOWN)

    def store_attribute(self, frame: FrameType, name: str) -> None:
        self.reads.attribute(self.pop(), name, reads=False)
        self.forget(frame, None)

    def load_item(self, frame: FrameType, _: Any) -> None:
        holder, key = self.take(2)
        if (value := self.reads.item(holder, key)) is UNKNOWN or value is ABSENT:
            self.escape(key, UNKNOWN if value is ABSENT else holder)
        self.push(value)

    def store_item(self, frame: FrameType, _: Any) -> None:
        holder, key = self.take(2)
        if self.reads.item(holder, key, reads=False) is UNKNOWN:
            self.escape(holder, key)
        self.forget(frame, None)

    def contains(self, frame: FrameType, _: Any) -> None:
        key, holder = self.take(2)
        if not isinstance(holder, dict) or self.reads.item(holder, key) is UNKNOWN:
            self.escape(key, holder)
        self.push(UNKNOWN)

    def iterate(self, frame: FrameType, _: Any) -> None:
        """A loop over an optimizer's groups does not depend on their rates until it reads them."""
        value = self.pop()
        if type(value) is list and all(isinstance(each, dict) for each in value):
            self.reads.elements(value)
        else:
            self.escape(value)
        self.push(UNKNOWN)

    def match_class(self, frame: FrameType, _: Any) -> None:
        subject, kind, names = self.take(3)
        self.escape(subject, kind)
        self.forget(frame, None)
        for name in (*getattr(kind, "__match_args__", ()), *names):
            self.reads.optional_attribute(UNKNOWN, name)

    def import_name(self, frame: FrameType, name: str) -> None:
        level, names = self.take(2)
        try:
            self.push(__import__(name, frame.f_globals, None, names, level))
        except Exception:
            self.push(UNKNOWN)

    def import_from(self, frame: FrameType, name: str) -> None:
        self.copy(frame, 1)
        self.load_attribute(frame, (name, 1))

    def call(self, frame: FrameType, count: int) -> None:
        first, second, *args = self.take(count + 2)
        if _NULL is first or _NULL is second:
            self.push(self._result(second if first is _NULL else first, args))
        else:
            self.escape(first, second, *args)
            self.push(UNKNOWN)

    def _result(self, function: Any, args: list[Any]) -> Any:
        reads, name = self.reads, None
        if isinstance(function, WrapperDescriptorType | MethodWrapperType | BuiltinMethodType):
            if (name := function.__name__) in _COPYING:
                reads.any_attribute(getattr(function, "__self__", UNKNOWN))
            elif name in _ACCESSORS:
                bound = [function.__self__] if isinstance(function, MethodWrapperType) else []
                function, args = _ACCESSORS[name], bound + args
        if args and purity.is_among(function, purity.REFLECTIVE):
            owner, key, *rest = args if function is not vars else (args[0], "__dict__")
            self.escape(*rest)
            if not isinstance(key, str) or (function is vars and owner is UNKNOWN):
                reads.any_attribute(owner)
            elif function is setattr or function is delattr:
                reads.attribute(owner, key, reads=False)
            elif function is hasattr:
                reads.optional_attribute(owner, key)
            else:
                return reads.optional_attribute(owner, key)
        elif args and purity.is_among(function, _SHALLOW):
            if function is len or function is bool:
                self.shallow(args[0])
            elif function is id and self.author is Author.USER and isinstance(args[0], Tensor):
                reads.capture(args[0])
            return type(args[0]) if function is type and _is_single(args) else UNKNOWN
        elif (
            name == "get"
            and args
            and isinstance(function.__self__, dict)
            and (value := reads.item(function.__self__, args[0])) is not UNKNOWN
        ):
            return [*args[1:], None][0] if value is ABSENT else value
        elif purity.is_among(function, (str, repr, format)):
            self.use(*args)
        else:
            self.escape(function, *args)
            if name in ("format", "format_map") and isinstance(text := function.__self__, str):
                for attribute in re.findall(r"\.(\w+)", text):
                    reads.optional_attribute(UNKNOWN, attribute)
        return UNKNOWN


def _is_single(args: list[Any]) -> bool:
    return len(args) == 1 and args[0] is not UNKNOWN


def _action(instruction: dis.Instruction, code: CodeType) -> tuple[Any, Any] | None:
    """The method of `_Frame` that models an instruction, and its argument."""
    name, value = instruction.opname, instruction.argval
    effect = dis.stack_effect(instruction.opcode, instruction.arg)
    if name in _IGNORED:
        return None
    if name in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF") and value in code.co_freevars:
        return _Frame.load_free if name == "LOAD_DEREF" else _Frame.store_free, value
    if name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
        return _Frame.load_locals, value if isinstance(value, tuple) else (value,)
    if name in ("STORE_FAST", "STORE_FAST_STORE_FAST", "STORE_DEREF", "POP_TOP"):
        return _Frame.drop, -effect
    if name.startswith("POP_JUMP"):
        return (_Frame.drop, 1) if name.endswith("NONE") else (_Frame.truth, False)
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return _Frame.load_item, None
    if name in ("TO_BOOL", "UNARY_NOT"):
        return _Frame.truth, True
    if name.startswith(_COMPUTING):
        return _Frame.compute, 1 - effect
    if name in ("LOAD_NAME", "LOAD_CLASSDEREF") or name.startswith("LOAD_FROM_DICT"):
        return _Frame.load_by_name, value
    return {
        "LOAD_CONST": (_Frame.constant, value),
        "LOAD_SMALL_INT": (_Frame.constant, value),
        "PUSH_NULL": (_Frame.constant, _NULL),
        "COPY": (_Frame.copy, value),
        "SWAP": (_Frame.swap, value),
        "IS_OP": (_Frame.is_, None),
        "STORE_FAST_LOAD_FAST": (_Frame.store_and_load, value),
        "LOAD_GLOBAL": (_Frame.load_global, (value, effect)),
        "STORE_GLOBAL": (_Frame.store_global, value),
        "DELETE_GLOBAL": (_Frame.store_global, value),
        "LOAD_ATTR": (_Frame.load_attribute, (value, effect + 1)),
        "LOAD_METHOD": (_Frame.load_attribute, (value, effect + 1)),
        "LOAD_SUPER_ATTR": (_Frame.load_from_super, value),
        "STORE_ATTR": (_Frame.store_attribute, value),
        "DELETE_ATTR": (_Frame.store_attribute, value),
        "STORE_SUBSCR": (_Frame.store_item, None),
        "DELETE_SUBSCR": (_Frame.store_item, None),
        "CONTAINS_OP": (_Frame.contains, None),
        "GET_ITER": (_Frame.iterate, None),
        "IMPORT_NAME": (_Frame.import_name, value),
        "IMPORT_FROM": (_Frame.import_from, value),
        "CALL": (_Frame.call, value),
        "MATCH_CLASS": (_Frame.match_class, None),
    }.get(name, (_Frame.forget, None))


@lru_cache(maxsize=4096)
def _actions(code: CodeType) -> dict[int, tuple[Any, Any] | None]:
    actions, offsets = dict[int, Any](), []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            actions.update(dict.fromkeys(offsets, _action(instruction, code)))
            offsets = []
    return actions

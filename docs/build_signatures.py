"""Writes the stub that shows type checkers and editors what is made at import: `make docs`."""

import builtins
import inspect
import re
import textwrap
import typing
from pathlib import Path

import gradloom as gl
from gradloom.nn import functional

STUB = Path(__file__).parents[1] / "src" / "gradloom" / "tensor" / "signatures.pyi"
HEADER = '''\
"""The methods that ops attach to `Tensor`, and the functions that other functions make.

`make docs` writes this file from the real ones. Do not edit it.
"""
# ruff: noqa
# fmt: off
# mypy: disable-error-code="override"
'''
# These would hide the built-in types from their neighbours' annotations, so they get a base class.
CONVERSIONS = "bool", "float", "int", "type"


def annotation(text, owner, function, imports):
    """`text` as the stub must spell it for `owner`. The names that it uses join `imports`."""
    scope = inspect.unwrap(function).__globals__

    def resolved(match):
        name = match[0]
        if name not in scope and hasattr(builtins, name):
            return f"builtins.{name}" if owner in CONVERSIONS and name in CONVERSIONS else name
        if inspect.ismodule(thing := scope.get(name)):
            imports[name] = f"import {thing.__name__} as {name}"
        else:
            home = thing.__module__ if getattr(thing, "__name__", "") == name else scope["__name__"]
            imports.setdefault(name, f"from {home} import {name}")
        return name

    return re.sub(r"(?<![.\w'\"])[A-Za-z_]\w*", resolved, text)


def keeps_class(name):
    """In-place methods return their own tensor, so a `Parameter` stays one."""
    is_augmented = name.startswith("__i") and hasattr(gl.Tensor, f"__r{name[3:]}")
    return is_augmented or name == "__new__" or (name[-1] == "_" and name[0] != "_")


def heading(name, function, imports, receiver):
    """The `def` line. `receiver` is the name of a method's first parameter."""
    signature = inspect.signature(function)
    parts, has_star = [], False
    for each in signature.parameters.values():
        if receiver and not parts:
            parts.append(receiver)
            continue
        if each.kind is each.KEYWORD_ONLY and not has_star:
            parts.append("*")
        has_star = each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        part = f"{stars}{each.name}: {annotation(each.annotation, name, function, imports)}"
        if each.default is not each.empty:
            is_literal = isinstance(each.default, int | float | str | None)
            part += f" = {each.default!r}" if is_literal else " = ..."
        parts.append(part)
    result = annotation(signature.return_annotation, name, function, imports)
    result = "Self" if receiver and keeps_class(name) else result
    return f"def {name}({', '.join(parts)}) -> {result}:"


def body(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    return "\n" + textwrap.indent(f'"""{text}"""', "    ") if text else " ..."


def definitions(name, thing, imports, receiver=None):
    if isinstance(thing, property):
        yield "@property\n" + heading(name, thing.fget, imports, receiver) + body(thing)
        if thing.fset:
            kind = annotation(thing.fget.__annotations__["return"], name, thing.fget, imports)
            yield f"@{name}.setter\ndef {name}(self, value: {kind}) -> None:" + body(thing)
        if thing.fdel:
            yield f"@{name}.deleter\ndef {name}(self) -> None:" + body(thing)
    elif overloads := typing.get_overloads(thing):
        for each in overloads:
            yield "@overload\n" + heading(name, each, imports, receiver) + body(thing)
    else:
        yield heading(name, thing, imports, receiver) + body(thing)


def attached():
    """The methods and properties of `Tensor` that are not defined in its body."""
    for name in sorted(vars(gl.Tensor)):
        function = getattr(member := getattr(gl.Tensor, name), "fget", member)
        if inspect.isfunction(function) and function.__qualname__ != f"Tensor.{name}":
            yield name, member


def made(module):
    """Its public functions that have no `def` of their own."""
    public = {name: getattr(module, name) for name in sorted(module.__all__)}
    return {
        name: thing
        for name, thing in public.items()
        if inspect.isfunction(thing) and "<locals>" in inspect.unwrap(thing).__code__.co_qualname
    }


def stub():
    imports = {"builtins": "import builtins", "Self": "from typing import Self, overload"}
    conversions, methods, functions = [], [], []
    for name, member in attached():
        found = definitions(name, member, imports, "cls" if name == "__new__" else "self")
        (conversions if name in CONVERSIONS else methods).extend(found)
    for name, function in (made(gl) | made(functional)).items():
        functions += definitions(name, function, imports)
    exported = textwrap.fill(f"__all__ = {list(made(gl))}", 100, subsequent_indent="    ")
    parts = [
        HEADER,
        "\n".join(sorted(imports.values())),
        exported,
        "class _Conversions:\n" + textwrap.indent("\n".join(conversions), "    "),
        "class TensorMethods(_Conversions):\n" + textwrap.indent("\n".join(methods), "    "),
        "\n".join(functions),
    ]
    return "\n\n".join(part.rstrip() for part in parts) + "\n"


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")

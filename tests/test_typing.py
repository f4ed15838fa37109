"""What an editor sees of `Tensor`. `typed_program.py` does the same for a type checker."""

import inspect
import typing
from pathlib import Path

import jedi

import gradloom as gl
from docs.build_signatures import STUB, stub

SOURCE = str(Path(gl.__file__).parents[1])
PRELUDE = "import gradloom as gl\nimport gradloom.nn.functional as F\nx = gl.ones(3)\n"
PUBLIC = [name for name in dir(gl.Tensor) if name[0] != "_"]


def test_the_stub_is_what_the_methods_say():
    assert STUB.read_text("utf-8") == stub(), "run `make docs`"


def test_every_method_has_a_docstring_and_a_type():
    untyped = []
    for name in PUBLIC:
        function = getattr(member := getattr(gl.Tensor, name), "fget", member)
        assert member.__doc__, name
        forms = typing.get_overloads(function) or [function]
        if inspect.signature(forms[0]).return_annotation in ("Any", inspect.Signature.empty):
            untyped.append(name)
    # Their results are bools, ints or floats, as the tensor's type decides.
    assert untyped == ["item", "tolist"]


def test_an_editor_shows_every_method_with_its_docstring(tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    project = jedi.Project(tmp_path, added_sys_path=[SOURCE])

    def offered(text):
        script = jedi.Script(
            PRELUDE + text, project=project, environment=jedi.InterpreterEnvironment()
        )
        return {each.name: each for each in script.complete() if each.name[0] != "_"}

    methods = offered("x.add_(1).exp().")
    assert sorted(methods) == PUBLIC
    for name, shown in methods.items():
        assert shown.docstring(raw=True) == inspect.getdoc(getattr(gl.Tensor, name)), name
    assert methods["add_"].docstring().startswith("add_(other: Any, *, alpha: Any=1)")
    assert offered("gl.ex")["exp"].docstring() == "exp(input: Tensor) -> Tensor\n\n`e ** input`."
    assert offered("F.conv")["conv2d"].docstring().startswith("conv2d(input: Tensor, weight: ")

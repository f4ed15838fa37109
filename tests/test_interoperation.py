"""Annotations, other libraries' arrays, and scalars where a dimension is named."""

import importlib
import inspect
import typing

import numpy as np
import pytest
import torch
from oracle import assert_close, from_torch, type_name

import gradloom as gl
from docs.build_reference import MODULES
from gradloom import nn


def test_tensor_types_work_in_annotations():
    def annotated(ids: gl.LongTensor, mask: "gl.FloatTensor | None"): ...

    hints = typing.get_type_hints(annotated)
    assert hints["ids"] is gl.LongTensor
    assert typing.get_args(hints["mask"]) == (gl.FloatTensor, type(None))
    assert isinstance(gl.ones(1), gl.FloatTensor | gl.HalfTensor)
    assert not isinstance(gl.ones(1), gl.LongTensor | None)
    assert gl.ones(1).type() == repr(gl.FloatTensor) == "gradloom.FloatTensor"


@pytest.mark.parametrize("module", MODULES)
def test_every_public_annotation_resolves(module):
    module, unresolved = importlib.import_module(module), []
    for name in module.__all__:
        thing = getattr(module, name)
        members = inspect.getmembers(thing) if inspect.isclass(thing) else []
        for member, value in [("", thing), *members]:
            value = value.fget if isinstance(value, property) else value
            if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value):
                try:
                    typing.get_type_hints(value)
                except (NameError, TypeError) as error:
                    unresolved.append(f"{name} {member}: {error}")
    assert unresolved == []


@pytest.mark.parametrize("name", ["from_numpy", "from_dlpack"])
def test_an_array_of_another_type_gets_advice_that_works(name):
    with pytest.raises(TypeError, match=f"^{name}: expected .*int32.*got uint16; convert it"):
        getattr(gl, name)(np.zeros(2, np.uint16))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_module_loads_pytorchs_tensors(dtype, assign):
    ours, theirs = (
        lib.nn.Sequential(lib.nn.Linear(3, 2), lib.nn.BatchNorm1d(2)).to(getattr(lib, dtype))
        for lib in (gl, torch)
    )
    theirs[0].weight.data = theirs[0].weight.data.T.contiguous().T
    theirs[1].num_batches_tracked += 7
    ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=assign)
    for key, expected in theirs.state_dict().items():
        found = ours.state_dict()[key]
        assert (type_name(found), found.tolist()) == (type_name(expected), expected.tolist())


def test_a_tensor_that_cannot_load_is_named_and_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.weight.tolist()
    with pytest.raises(RuntimeError, match=r"bias: .*got uint16"):
        layer.load_state_dict({"weight": torch.ones(2, 2), "bias": torch.ones(2).to(torch.uint16)})
    assert layer.weight.tolist() == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Adagrad", {}),
    ],
)
def test_an_optimizer_goes_on_from_pytorchs_state(name, options):
    def step(optimizer, weight):
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()

    reference = torch.randn(3, 4, requires_grad=True)
    theirs = getattr(torch.optim, name)([reference], lr=0.1, **options)
    for _ in range(3):
        step(theirs, reference)
    ours = getattr(gl.optim, name)([weight := from_torch(reference)], lr=0.5)
    ours.load_state_dict(theirs.state_dict())
    for _ in range(2):
        step(ours, weight)
        step(theirs, reference)
    assert_close(weight, reference)


ON_A_SCALAR = {
    "unfold": lambda x: [x.unfold(0, 1, 1), x.unfold(-1, 0, 2)],
    "topk": lambda x: x.topk(1),
    "kthvalue": lambda x: x.kthvalue(1, 0, True),
    "median": lambda x: x.median(-1),
}


@pytest.mark.parametrize("name", ON_A_SCALAR)
def test_a_scalar_has_the_dimension_that_pytorch_gives_it(name):
    x = torch.tensor(5.0, requires_grad=True)
    actual, expected = ON_A_SCALAR[name](ours := from_torch(x)), ON_A_SCALAR[name](x)
    assert [each.tolist() for each in actual] == [each.tolist() for each in expected]
    (3 * actual[0]).sum().backward()
    assert ours.grad.tolist() == 3


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("size", [0]), ("unbind", []), ("narrow", [0, 0, 1]), ("roll", [1, 0]), ("diag_embed", [])],
)
def test_a_scalar_is_refused_as_one(name, arguments):
    with pytest.raises(IndexError, match=f"^{name}: expected a tensor with at least one dimension"):
        getattr(gl.tensor(5.0), name)(*arguments)


def test_padding_takes_its_value_from_a_tensor():
    assert nn.functional.pad(gl.ones(2), (1, 1), value=gl.tensor(2.0)).tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize(
    "use",
    [nn.Linear(2, 2), gl.ones(2).add, lambda x: gl.cat([x, x]), lambda x: gl.optim.SGD([x], 0.1)],
)
def test_a_tensor_of_pytorchs_is_refused_by_its_full_name(use):
    with pytest.raises(TypeError, match=r"got torch\.Tensor$"):
        use(torch.ones(2))

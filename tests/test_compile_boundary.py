"""What crosses the edge of a compiled call: its arguments, hooks, and its results' gradients."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from modes import replayed

import gradloom as gl
from gradloom import nn

PROGRAMS = []


def program(function):
    """A generator of results, given what stands for `gl.compile`."""
    PROGRAMS.append(function)
    return function


def values(seed):
    return (gl.arange(3.0) + seed).sin()


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


@program
def tensor_replaced_in_an_argument(compile):
    @compile
    def f(x, state):
        state["h"] = (state["h"] + x).tanh()

    state = {"h": gl.zeros(3)}
    for n in range(4):
        f(values(n), state)
        yield state["h"]


@program
def argument_handed_back(compile):
    f = compile(lambda batch: (batch, batch["x"] * 2))
    for n in range(3):
        batch = {"x": values(n)}
        yield f(batch)[0] is batch


@program
def id_of_an_argument(compile):
    tensors = [values(n) for n in range(3)]
    rates = {id(x): float(n) for n, x in enumerate(tensors)}
    yield from map(compile(lambda x: x * rates[id(x)]), tensors)


@program
def argument_kept_for_backward(compile):
    class Reverse(gl.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            ctx.settings = settings
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad * ctx.settings.scale, None

    f, x = compile(lambda x, settings: Reverse.apply(x, settings).sum()), values(1).requires_grad_()
    for n in range(3):
        y = f(x, settings := Settings())
        settings.scale = float(n)
        yield gl.autograd.grad(y, x)[0]


@program
def hooks_that_are_no_functions(compile):
    settings, log, w = Settings(), [], values(1).requires_grad_()
    w.register_hook(functools.partial(lambda settings, grad: grad * settings.scale, settings))
    f = compile(lambda x: (w * x).sum().backward())
    for n in range(6):
        if n == 3:
            w.register_hook(log.append)
        settings.scale, w.grad = float(min(n, 2)), None
        f(values(1))
        yield from (w.grad, len(log))


@program
def partial_behind_a_wrapper(compile):
    settings = Settings()
    inner = functools.partial(lambda settings, x: (x * x * settings.scale).sum(), settings)
    for wrapper in gl.func.grad, gl.vmap, gl.func.jacfwd, gl.no_grad(), gl.defer(), compile:
        f = compile(wrapper(inner))
        for n in range(3):
            settings.scale = float(n)
            yield f(values(1))


@program
def namespace_read_as_a_whole(compile):
    ours, theirs = types.SimpleNamespace(k=0), types.SimpleNamespace(k=0)
    for read in (
        lambda: ours == theirs,
        lambda: int("{.k}".format(ours)),  # noqa: UP032
        lambda: str(ours).count("1"),
    ):
        f = compile(lambda x, read=read: x * read())
        for ours.k in range(3):
            yield f(values(1))


@program
def factory_of_a_defaultdict(compile):
    table = collections.defaultdict(itertools.count().__next__)
    f = compile(lambda x: x * table["a"])
    for _ in range(3):
        yield f(values(1))
        table.clear()


@program
def method_patched_onto_tensor(compile):
    f = compile(lambda x: x.relu())
    yield f(values(3))
    with mock.patch.object(gl.Tensor, "relu", lambda x: x * 3):
        yield f(values(3))


@program
def generator_made_inside(compile):
    yield from map(compile(lambda x: x + gl.rand(3, generator=gl.Generator())), [values(0)] * 3)


@program
def result_that_feeds_another(compile):
    w = values(1).requires_grad_()
    f = compile(lambda x: (h := (x * w).sin(), (h * w).square().sum()))
    for n in range(4):
        h, loss = f(values(n))
        yield gl.autograd.grad(loss, h, retain_graph=True)[0]
        if n % 2:
            h.register_hook(lambda grad: grad * 3)
            h.retain_grad()
        (loss + h.sum()).backward()
        yield from (w.grad.clone(), h.grad if n % 2 else 0)


@program
def two_losses_with_a_backward_each(compile):
    a, b = values(1).requires_grad_(), values(2).requires_grad_()
    f = compile(lambda x: ((a * x).square().sum(), (b * x).square().sum()))
    for n in range(3):
        for loss in f(values(n)):
            loss.backward()
            with pytest.raises(RuntimeError, match="freed by an earlier backward"):
                loss.backward()
        yield from (a.grad.clone(), b.grad.clone())


@pytest.mark.parametrize("run", PROGRAMS)
def test_compiled_equals_eager(run):
    def observed(compile):
        return [np.array(x.tolist() if gl.is_tensor(x) else x, float) for x in run(compile)]

    with warnings.catch_warnings(action="ignore"):
        found = observed(gl.compile)
    for ours, expected in zip(found, observed(lambda function: function), strict=True):
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-6)


def test_ordinary_library_code_is_replayed():
    vocabulary, log = dict.fromkeys(range(20_000)), logging.getLogger("quiet")

    class Scaled(nn.Module):
        @functools.cached_property
        def scale(self):
            return 2.0

        def forward(self, x):
            log.debug("forward")
            with contextlib.ExitStack() as stack:
                stack.enter_context(gl.no_grad())
                return x * self.scale * len(vocabulary)

    f = replayed(Scaled())
    assert [f(gl.ones(())).item() for _ in range(3)] == [40_000] * 3
    vocabulary.popitem()
    assert f(gl.ones(())).item() == 39_998


@pytest.mark.filterwarnings("ignore:gl.compile")
def test_arguments_of_calls_that_were_not_traced_are_let_go():
    class Batch:
        x = gl.ones(3)

    f, batches = gl.compile(lambda batch: batch.x * 2), [Batch() for _ in range(100)]
    for batch in batches:
        f(batch)
    references = list(map(weakref.ref, batches))
    del batches, batch
    gc.collect()
    assert sum(each() is not None for each in references) <= 10

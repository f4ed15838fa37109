"""Subclasses of `Tensor`, and `__torch_function__`, beside PyTorch."""

import copy
import pickle

import pytest
import torch

import gradloom as gl
import gradloom.overrides

both = pytest.mark.parametrize("t", [torch, gl], ids=["torch", "gradloom"])


class Tagged(gl.Tensor):
    pass


def kinds(value):
    return [*map(kinds, value)] if isinstance(value, tuple | list) else type(value).__name__


def test_results_keep_the_subclass():
    def run(t):
        class Sub(t.Tensor):
            def doubled(self):
                return super().clone().mul_(2)

        class Deeper(Sub):
            pass

        class Weight(t.nn.Parameter):
            pass

        plain = t.ones(2, 2)
        x, F = plain.clone().as_subclass(Sub), t.nn.functional
        summed = plain.clone()
        summed += x
        return kinds(
            [
                *(x + 1, 1 - x, plain * x, plain @ x, plain < x, -x, x[0], x.T, x.data, [*x]),
                *(x.view(4), x.to(t.float64), x.sum(), x.max(0), x.split(1), x.shape, x.tolist()),
                *(plain.add(x), plain[x.long()], summed, x.doubled(), x.new_zeros(1), x.detach()),
                *(t.cat([plain, x]), t.add(plain, other=x), t.zeros_like(x), F.linear(plain, x)),
                *(x + plain.as_subclass(Deeper), Weight(plain) * 2, t.nn.Parameter(plain) + x),
                *(Sub([1.0]), Sub(plain), x.as_subclass(t.Tensor), t.as_tensor(x), t.tensor(x)),
                *(t.Tensor._make_subclass(Sub, plain, True)),
            ]
        )

    with pytest.warns(UserWarning, match="copy construct"):
        assert run(gl) == run(torch)


def test_what_a_subclass_is_told():
    def run(t):
        told = []

        class Logged(t.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                told.append((func.__name__, len(types), kinds(args), list(kwargs or ())))
                return super().__torch_function__(func, types, args, kwargs)

        plain = t.ones(2)
        x = plain.clone().as_subclass(Logged)
        _ = x + 1, plain - x, 2 * x, x / 2, x < 1, x == 1, -x, x[0], x @ x, x**2, 1 - x
        _ = t.stack([x, plain], dim=0), x.sum(axis=0), x.var(), x.clone().item
        x += 1
        return told

    assert run(gl) == run(torch)


@both
def test_an_object_that_is_no_tensor(t):
    class Scaled:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "taken" if func in (t.mean, t.cat, t.Tensor.mul) else NotImplemented

    x = t.ones(2)
    found = t.mean(Scaled()), t.cat([x, Scaled()]), x.mul(Scaled()), x * Scaled()
    assert set(found) == {"taken"}
    with pytest.raises(TypeError, match="__torch_function__"):
        t.sum(Scaled())
    assert t.overrides.is_tensor_like(Scaled()) and t.overrides.has_torch_function([x, Scaled()])
    assert not t.overrides.has_torch_function_variadic(x, t.nn.Parameter(x), None)


@both
def test_unrelated_subclasses_do_not_mix(t):
    a, b = (t.ones(1).as_subclass(type(name, (t.Tensor,), {})) for name in "AB")
    with pytest.raises(TypeError):
        t.add(a, b)


@both
def test_a_function_of_ones_own(t):
    def halved(x):
        if t.overrides.has_torch_function_unary(x):
            return t.overrides.handle_torch_function(halved, (x,), x)
        return t.full((1,), 0.5)

    kind = type("Sub", (t.Tensor,), {})
    assert type(halved(t.ones(1).as_subclass(kind))) is kind


def test_switching_it_off():
    x = Tagged([1.0])
    with gl.overrides.disable_torch_function():
        assert type(x + 1) is type(gl.exp(x)) is gl.Tensor
    assert type(x + 1) is type(pickle.loads(pickle.dumps(x))) is type(copy.deepcopy(x)) is Tagged


def test_training_a_subclass():
    weight = gl.Tensor._make_subclass(Tagged, gl.ones(2), True)
    optimizer = gl.optim.SGD([weight], lr=0.25)
    alias = weight.as_subclass(gl.Tensor)
    (weight * alias).sum().backward()
    optimizer.step()
    assert weight.is_leaf and alias.tolist() == [0.5, 0.5]


def test_compiled_results_keep_the_subclass():
    step = gl.compile(lambda x: x.exp() * 2)
    for kind in (Tagged, gl.Tensor, Tagged, Tagged, gl.Tensor):
        result = step(gl.zeros(1).as_subclass(kind))
        assert (type(result), result.item()) == (kind, 2)


def test_modes_see_each_call_once():
    def run(t):
        seen, known = [], {t.Tensor.view: "a view"}

        class Logging(t.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.append((known.get(func, func.__name__), func is t.Tensor.exp))
                return func(*args, **kwargs or {})

        class Skipping(t.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return args[0] if func is t.nn.functional.gelu else func(*args, **kwargs or {})

        def step():
            x = t.ones(2).view(1, 2).exp() * 0
            return t.nn.functional.gelu(weight + x).var(1)[0]

        weight = t.nn.Parameter(t.arange(2.0))
        before = step()
        with Logging(), Skipping():
            results = step(), step()
        return seen, [each.item() for each in results], (step() == before).item()

    assert run(gl) == run(torch)


def test_a_class_that_counts_on_torch_dispatch_is_refused_when_it_is_used():
    class Counting(gl.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs): ...

    with pytest.raises(NotImplementedError, match="add: Counting has a __torch_dispatch__"):
        gl.ones(2).as_subclass(Counting) + 1

"""Random programs of ops, views and in-place writes, as lines of Python that either library runs.

In a line, `t` is the library. `own(x)` is `x`, or a copy for PyTorch, which leaves a write from
an overlapping source undefined.
"""

import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np
import torch

# Around the vector widths, with size 1 well represented.
SIZES = (1, 1, 2, 3, 3, 4, 4, 6, 8, 9, 17)
MAX_ELEMENTS = 160_000
MAX_MAGNITUDE = 50


@dataclass(frozen=True)
class Program:
    dtype: str
    # The shapes of the arrays `s0`, `s1` ... The last is captured, and lasts from call to call.
    storages: tuple
    # For each argument `x0`, `x1` ...: a view of a storage, and whether it requires grad.
    arguments: tuple
    lines: tuple = ()
    results: tuple = ()
    backward_inside: bool = True
    # For each call, how far into a larger allocation the storages start.
    shifts: tuple = (0, 0)
    # A result that the caller doubles in place, before any backward of its own.
    doubled: str | None = None

    def __str__(self):
        return "\n".join(
            [
                f"# {self.dtype} {self.storages}, {self.shifts=}, {self.backward_inside=}",
                *(f"x{n} = {view}  # grad={grad}" for n, (view, grad) in enumerate(self.arguments)),
                *self.lines,
                f"return {', '.join(self.results)}  # {self.doubled=}",
            ]
        )

    def data(self, lib, call):
        """New storages and the arguments that view them."""
        rng = np.random.default_rng(call)
        storages, shift = {}, self.shifts[call]
        for n, shape in enumerate(self.storages):
            array = rng.uniform(-1, 1, shift + math.prod(shape)).astype(self.dtype)
            storages[f"s{n}"] = lib.tensor(array)[shift:].view(shape).detach()
        views = [(eval(view, dict(storages)), grad) for view, grad in self.arguments]
        return [*storages.values()], [view.detach().requires_grad_(grad) for view, grad in views]

    def function(self, lib):
        """A function of the state and the arguments, which returns every tensor by name."""
        names = ["state", *(f"x{n}" for n in range(len(self.arguments)))]
        head, body = f"def run({', '.join(names)}):", [f" {line}" for line in self.lines]
        names += re.findall(r"^(v\d+) =", "\n".join(self.lines), re.M)
        result = f" return dict({', '.join(f'{name}={name}' for name in dict.fromkeys(names))})"
        helpers = {"t": lib, "own": torch.clone if lib is torch else lambda x: x}
        exec("\n".join([head, *body, result]), helpers)
        # Saving copies gives PyTorch our rule that a later write never changes a gradient.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)

        def with_hooks(*arguments):
            with hooks:
                return helpers["run"](*arguments)

        return with_hooks if lib is torch else helpers["run"]

    def reference_values(self):
        """PyTorch's, or None if it refuses the program or the program is out of bounds."""
        storages, arguments = self.data(torch, 0)
        try:
            values = self.function(torch)(storages[-1], *arguments)
            flags = [values[name].requires_grad for name in self.results]
        except (RuntimeError, IndexError, NameError, KeyError, ValueError):
            return None
        # A compiled function may not give a tensor from outside a new history.
        leaves = all(x.is_leaf for x in (storages[-1], *arguments))
        tame = all(
            x.numel() <= MAX_ELEMENTS and x.ndim <= 5 and (x.detach().abs() < MAX_MAGNITUDE).all()
            for x in values.values()
        )
        return values if leaves and tame and len(flags) == len(self.results) else None


class Writer(random.Random):
    """Proposes lines. Those that PyTorch refuses are thrown away."""

    def program(self, length):
        self.sizes = self.choices(SIZES, k=3) + self.choices([70, 530], k=self.random() < 0.2)
        shapes = [tuple(self.choices(self.sizes[:3], k=self.randint(1, 3))) for _ in range(4)]
        shapes[0] = (*shapes[0][:-1], self.sizes[-1])
        views = [self.argument(self.choice([n, n, 0]) % 3, shapes) for n in range(4)]
        program = Program(
            self.choice(["float32", "float64"]),
            tuple(shapes),
            tuple((view, self.random() < 0.55) for view in views),
            backward_inside=self.random() < 0.7,
            shifts=self.choice([(0, 0), (0, 0), (0, 5), (5, 0), (5, 2)]),
        )
        if (values := program.reference_values()) is None:
            return self.program(length)
        self.values = values
        # Whether `reshape` copies depends on strides, which only these must share with PyTorch.
        self.laid_out = set(self.values)
        while len(program.lines) < length:
            name, self.keeps_layout = f"v{len(program.lines)}", False
            line = self.write() if self.random() < 0.3 else f"{name} = {self.expression()}"
            longer = replace(program, lines=(*program.lines, line))
            if (values := longer.reference_values()) is not None:
                program, self.values = longer, values
                self.laid_out.update([name] * self.keeps_layout)
        # Whatever no later line reads is a result, so that little of the program is dead.
        read = set(re.findall(r"\bv\d+\b(?! =|\[|\.\w+_\()", "\n".join(program.lines)))
        unread = [name for name in self.values if name.startswith("v") and name not in read]
        others = self.sample(list(self.values), self.randint(not unread, 2))
        doubled = self.choice([*unread, *others])
        y = self.values[doubled]
        base = y if y._base is None else y._base
        refused = overlaps_itself(y) or overlaps_itself(base) or base.is_leaf
        return replace(program, results=(*unread, *others), doubled=None if refused else doubled)

    def argument(self, number, shapes):
        shape = shapes[number]
        return f"s{number}" + self.choice(["", "", self.sliced(shape), self.permuted(shape)])

    def pick(self):
        """Mostly a recent value, so that chains form."""
        names = list(self.values)
        name = names[-1 - int(len(names) * self.random() ** 2.5)]
        return name, tuple(self.values[name].shape)

    def sliced(self, shape):
        def item(size):
            start = self.randrange(size)
            stop = self.randint(start + 1, size)
            return self.choice([":", ":", f"{start}:{stop}", f"{start}::2", "::3", f"{start}"])

        return f"[{', '.join(map(item, shape)) or '...'}]"

    def permuted(self, shape):
        return f".permute({self.sample(range(len(shape)), len(shape))})"

    def refactored(self, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self.randint(0, 2)):
            sizes.append(self.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= sizes[-1]
        return [*sizes, left]

    def axis(self, shape):
        return self.randrange(max(len(shape), 1))

    def matching(self, shape):
        """An expression that broadcasts to `shape`, cut from any value however it fits."""
        name, own = self.pick()
        if self.random() < 0.7:
            shape = [size if self.random() < 0.7 else 1 for size in shape]
        if len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1])):
            return name
        return self.shaped(name, own, shape)

    def shaped(self, name, own, shape):
        count, has = math.prod(shape), math.prod(own)
        flat = f"{name}{self.permuted(own) * (self.random() < 0.3)}.reshape(-1)"
        if has < count:
            flat, has = f"{flat}.repeat({-(-count // has)})", -(-count // has) * has
        start = self.choice([0, self.randint(0, has - count)])
        return f"{flat}[{start}:{start + count}].reshape({list(shape)})"

    def expression(self):
        kinds = self.elementwise, self.view, self.reduction, self.product, self.copy, self.lookup
        return self.choices([*kinds, self.fused, self.gradient], [6, 6, 2, 2, 2, 1, 2, 2])[0](
            *self.pick()
        )

    def elementwise(self, x, shape):
        y, z = self.matching(shape), self.matching(shape)
        return self.choice(
            [
                *(f"{x} + {y}", f"{y} * {x}", f"{x} - {y} * {z}", f"{x} / ({y} * {y} + 1)"),
                *(f"{x}.tanh()", f"{x}.sigmoid()", f"{x} * 1.5", f"1 - {x}", f"-{x}"),
                *(f"{x} * {x}", f"({x} - 0.3).relu()", f"t.where({y} > 0.2, {x}, {z})"),
                f"{x} + {self.pick()[0]}",
            ]
        )

    def view(self, x, shape):
        self.keeps_layout = x in self.laid_out
        wider = [self.choice(self.sizes) if size == 1 else size for size in (1, *shape)]
        steps = [self.sliced(shape)] * 3 + [self.permuted(shape)] * 3
        steps += [f".unsqueeze({self.randint(0, len(shape))})", ".squeeze()", ".detach()"]
        steps += [f".expand({wider[self.randint(0, 1) :]})", ".diagonal()"]
        steps += [f".unfold({self.axis(shape)}, 2, {self.randint(1, 2)})"] * bool(shape)
        steps += [f".reshape({self.refactored(shape)})"] * 5 * self.keeps_layout
        return x + self.choice(steps)

    def reduction(self, x, shape):
        axes = self.sample(range(len(shape)), self.randint(min(len(shape), 1), len(shape)))
        op = self.choice(["sum", "sum", "mean"])
        return f"{x}.{op}({axes}, keepdim={self.random() < 0.5})"

    def product(self, x, shape):
        other = (*shape[: self.choice([0, -2])], *shape[-1:], self.choice(self.sizes))
        return f"{x} @ {self.shaped(*self.pick(), other)}"

    def copy(self, x, shape):
        axis = self.axis(shape)
        if self.random() < 0.5:
            self.keeps_layout = True
            return f"{x}.reshape(-1).clone().view({self.choice([shape, self.refactored(shape)])})"
        return self.choice(
            [
                f"{x}.clone()",
                f"t.cat([{x}, {self.shaped(*self.pick(), shape)}], {axis})",
                f"t.stack([{x}, {x} * 2], {axis})",
                f"t.cat({x}.split(2, {axis})[::-1], {axis})",
                f"{x}.float().double().to({x}.dtype).clone()",
                f"{x} * ({x} * 3.1).int()",
            ]
        )

    def lookup(self, x, shape):
        axis = self.axis(shape)
        ids = self.choices(range(shape[axis] if shape else 1), k=self.choice(self.sizes[:3]))
        return self.choice(
            [f"{x}[{':, ' * axis}{ids}]", f"{x}.flip({axis})", f"{x}.cumsum({axis})", f"{x}.tril()"]
        )

    def fused(self, x, shape):
        axis, row, layers = self.axis(shape), shape[-1:], "t.nn.functional"
        weight, bias, matrix = (self.shaped(*self.pick(), each) for each in (row, row, row * 2))
        return self.choice(
            [
                *(f"{x}.softmax({axis})", f"{x}.log_softmax({axis})", f"{x}.logsumexp({axis})"),
                f"{layers}.layer_norm({x}, {row}, {weight}, {bias}, eps=0.1)",
                f"{layers}.linear({x}, {matrix}, {bias})",
                f"{layers}.pad({x}, (1, {self.randint(0, 2)}))",
            ]
        )

    def gradient(self, x, shape):
        leaf, nested = f"x{self.randrange(4)}", self.random() < 0.7
        options = f"create_graph={nested}, retain_graph=True"
        return f"t.autograd.grad(({x} * {x}).mean(), {leaf}, {options})[0] + {leaf}"

    def write(self):
        x, shape = self.pick()
        x += self.choice(["", self.sliced(shape), self.sliced(shape), self.permuted(shape)])
        target = eval(x, dict(self.values))
        if overlaps_itself(target) or overlaps_itself(target._base):
            return f"{x}.view(0)"
        y = f"own({self.matching(target.shape)})"
        pairs, pair = (self.shaped(*self.pick(), (*each, 2)) for each in (target.shape, ()))
        line = x + self.choice(
            [
                *(f".add_({y})", f".mul_({y})", f".copy_({y})", f".copy_({y})", f"[...] = {y}"),
                *(f".sub_({y}, alpha=0.5)", ".mul_(0.5)", ".tanh_()", ".fill_(0.75)", ".zero_()"),
                f".add_({pairs}.sum(-1))",
                f".sub_({pairs} @ {pair})",
                *(f"[{x} > 0.1] = -0.5", f"[[-1]] = {y}[:1]"),
            ]
        )
        return f"with t.no_grad(): {line}" if self.random() < 0.35 else line


def overlaps_itself(tensor):
    if tensor is None:
        return False
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return (
        len(torch.arange(span).as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()
    )


def random_program(seed):
    writer = Writer(seed)
    return writer.program(length=writer.randint(5, 24))

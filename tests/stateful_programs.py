"""Seeded programs that change Python's state around a function, and inside it.

A program is source text, so that the watcher meets real globals, closures and bytecode. It keeps
some values in *places*, reads each by some *route*, and between calls changes one or none.
"""

import random
import textwrap

PRELUDE = """
import collections, contextlib, copy, dataclasses, functools, itertools, operator, os, random, types
import weakref
import numpy as np
import gradloom as gl
from gradloom import nn

class Box:
    pass
"""

# The set-up, an expression that reads the value, and a statement that stores `new` there.
# A `#` becomes the place's number, and `V` its first value.
PLACES = {
    "global": ("g# = V", "g#", "global g#; g# = new"),
    "closure": (
        "def make#(v):\n def put(new):\n  nonlocal v; v = new\n return (lambda: v), put\n"
        "get#, put# = make#(V)",
        "get#()",
        "put#(new)",
    ),
    "default": ("def d#(v=V): return v", "d#()", "d#.__defaults__ = (new,)"),
    "keyword default": ("def d#(*, v=V): return v", "d#()", "d#.__kwdefaults__['v'] = new"),
    "mutable default": ("b# = [V]\ndef d#(box=b#): return box[0]", "d#()", "b#[0] = new"),
    "namespace": ("a# = types.SimpleNamespace(kl=V)", "a#.kl", "a#.kl = new"),
    "class": ("class C#: k = V", "C#.k", "C#.k = new"),
    "inherited": ("class C#: k = V\nclass D#(C#): pass\no# = D#()", "o#.k", "C#.k = new"),
    "shadowed": ("class C#: k = V\no# = C#()", "o#.k", "o#.k = new"),
    "class of a new object": ("class C#: k = V", "C#().k", "C#.k = new"),
    "super": (
        "class C#: k = V\nclass D#(C#):\n k = None\n def get(self): return super().k\no# = D#()",
        "o#.get()",
        "C#.k = new",
    ),
    "classmethod": (
        "class C#:\n k = V\n @classmethod\n def get(cls): return cls.k",
        "C#.get()",
        "C#.k = new",
    ),
    "patched method": (
        "v# = V\nclass C#:\n def __call__(self): return v#\no# = C#()",
        "o#()",
        "C#.__call__ = lambda self: new",
    ),
    "dict": ("t# = {'k': V}", "t#['k']", "t#['k'] = new"),
    "dict.get": ("t# = {}; v# = V", "t#.get('k', v#)", "t#['k'] = new"),
    "dict values": ("t# = {'k': V}", "next(iter(t#.values()))", "t#['k'] = new"),
    "keywords": ("t# = {'k': V}", "(lambda k: k)(**t#)", "t#['k'] = new"),
    "list": ("l# = [None, V]", "l#[-1]", "l#.append(new)"),
    "reordered": ("l# = [V, V]", "[*l#][0]", "l#[1] = new; l#.reverse()"),
    "list of dicts": ("l# = [{'k': V}]", "[g['k'] for g in l#][0]", "l#[0]['k'] = new"),
    "deque": ("l# = collections.deque([V])", "l#[0]", "l#.appendleft(new)"),
    "list in a tuple": ("l# = (0, [V])", "l#[1][0]", "l#[1][0] = new"),
    "named tuple": (
        "n# = collections.namedtuple('N', 'box')([V])",
        "n#.box[0]",
        "n#.box[0] = new",
    ),
    "slots": ("class C#: __slots__ = ('k',)\no# = C#(); o#.k = V", "o#.k", "o#.k = new"),
    "private": (
        "class C#:\n def __init__(self): self.__k = V\n def get(self): return self.__k\no# = C#()",
        "o#.get()",
        "o#._C#__k = new",
    ),
    "property": (
        "class C#:\n k = property(lambda self: self._k)\no# = C#(); o#._k = V",
        "o#.k",
        "o#._k = new",
    ),
    "__getattr__": (
        "class C#(dict):\n def __getattr__(self, name): return self[name]\no# = C#(k=V)",
        "o#.k",
        "o#['k'] = new",
    ),
    "nested": (
        "o# = Box(); o#.a = {'b': [Box()]}; o#.a['b'][0].c = V",
        "o#.a['b'][0].c",
        "o#.a['b'][0].c = new",
    ),
    "replaced holder": (
        "o# = Box(); o#.a = types.SimpleNamespace(k=V)",
        "o#.a.k",
        "o#.a = types.SimpleNamespace(k=new)",
    ),
    "returned holder": ("o# = Box(); o#.k = V\ndef h#(): return o#", "h#().k", "o#.k = new"),
    "cached holder": (
        "@functools.cache\ndef h#(): return types.SimpleNamespace(k=V)\nh#()",
        "h#().k",
        "h#().k = new",
    ),
    "cleared cache": (
        "g# = V\n@functools.lru_cache(4)\ndef h#(n): return {'k': g#}\nh#(1)",
        "h#(1)['k']",
        "global g#; g# = new; h#.cache_clear(); h#(1)",
    ),
    "getattr": ("o# = Box(); o#.k1 = V; n# = 1", "getattr(o#, f'k{n#}')", "o#.k1 = new"),
    "optional": ("o# = Box(); v# = V", "getattr([o#][0], 'k', v#)", "o#.k = new"),
    "vars": ("o# = Box(); o#.k = V", "vars(o#)['k']", "o#.k = new"),
    "attrgetter": ("o# = Box(); o#.k = V", "operator.attrgetter('k')(o#)", "o#.k = new"),
    "copy": ("o# = Box(); o#.k = V", "(twin := copy.copy(o#), twin.k)[1]", "o#.k = new"),
    "globals()": ("g# = V", "globals()['g#']", "global g#; g# = new"),
    "module": ("m# = types.ModuleType('m'); m#.k = V", "m#.k", "m#.k = new"),
    "partial": (
        "t# = {'k': V}; p# = functools.partial(dict.get, t#, 'k')",
        "p#()",
        "t#['k'] = new",
    ),
    "weak reference": ("o# = Box(); o#.k = V; r# = weakref.ref(o#)", "r#().k", "o#.k = new"),
    "generator": (
        "o# = Box(); o#.k = V\ndef y#():\n yield o#.k",
        "next(y#())",
        "o#.k = new",
    ),
    "context": (
        "o# = Box(); o#.k = V\n@contextlib.contextmanager\ndef c#():\n yield o#\n"
        "def w#():\n with c#() as o:\n  return o.k",
        "w#()",
        "o#.k = new",
    ),
    "match": (
        "o# = Box(); o#.k = V\ndef w#():\n match o#:\n  case Box(k=k): return k",
        "w#()",
        "o#.k = new",
    ),
    "dataclass": (
        "@dataclasses.dataclass\nclass C#: k: object\no# = C#(V)",
        "dataclasses.replace(o#).k",
        "o#.k = new",
    ),
    "uncalled module": (
        "class M#(nn.Module):\n def kl(self): return self.beta\nm# = M#(); m#.beta = V",
        "m#.kl()",
        "m#.beta = new",
    ),
    "module in a container": (
        "class M#(nn.Module):\n def forward(self, _): return self.k\n"
        "def new#(k):\n m = M#(); m.k = k; return m\ns# = nn.Sequential(new#(V))",
        "s#(None)",
        "s#.append(new#(new))",
    ),
    "hook": (
        "o# = Box(); o#.k = V; m# = nn.Identity()\nm#.register_forward_hook(lambda *_: o#.k)",
        "m#(None)",
        "o#.k = new",
    ),
    "attribute of a tensor": ("t# = gl.ones(1); t#.k = V", "t#.k", "t#.k = new"),
}

# A value made from the number `n`, and how a tensor `x` is combined with the value `v`.
VALUES = {
    "float": ("float(n)", "x * v"),
    "int": ("n", "x + v"),
    "branch": ("n % 2 == 0", "(x * 2 if v else x - 1)"),
    "count": ("n % 3", "sum([x] * v, x)"),
    "signed zero": ("[0.0, -0.0][n % 2]", "x + (1 / gl.full((), v)).sign()"),
    "NumPy number": ("np.float32(n)", "x * v"),
    "array": ("np.full(3, n, np.float32)", "x + gl.from_numpy(v)"),
    "tensor": ("gl.full((3,), float(n))", "x * v"),
    "pair of tensors": ("(gl.ones(3) * n, gl.ones(3))", "x * v[0] + v[1]"),
    "function": ("types.MethodType(operator.call, [gl.sin, gl.tanh, gl.cos][n % 3])", "v(x)"),
}

# What else the function does: the set-up, a statement on `x`, and what the caller then looks at.
EFFECTS = {
    "none": ("", "pass", "None"),
    "cycle": ("e = Box(); e.i = 0", "e.i = (e.i + 1) % 3; x = x * e.i", "e.i"),
    "counter": ("steps = 0", "global steps; steps += 1; x = x + steps", "steps"),
    "dict counter": ("e = collections.Counter()", "e['n'] += 1", "e['n']"),
    "log": ("e = []", "e.append(x.sum())", "e"),
    "set": ("e = set()", "e.add(len(e)); x = x + len(e)", "len(e)"),
    "iterator": ("e = itertools.count()", "x = x + next(e)", "None"),
    "generator": ("e = (n * n for n in range(99))", "x = x + next(e)", "None"),
    "Python's generator": ("random.seed(0)", "x = x + random.random()", "None"),
    "NumPy's generator": ("np.random.seed(0)", "x = x + np.random.rand()", "None"),
    "held generator": (
        "e = nn.Identity(); e.rng = np.random.default_rng(0)",
        "x = x + e.rng.random()",
        "None",
    ),
    "our generator": ("", "x = x + gl.rand(3)", "gl.rand(1)"),
    "array written": ("e = np.zeros(1)", "e[0] += 1; x = x + e[0]", "e[0]"),
    "array changed outside": ("e = np.zeros(1)", "x = x + float(e[0])", "np.add(e, 1, out=e)[0]"),
    "environment": (
        "os.environ['GRADLOOM_TEST_SCALE'] = '1'",
        "x = x * len(os.environ['GRADLOOM_TEST_SCALE'])",
        "os.environ.update(GRADLOOM_TEST_SCALE=os.environ['GRADLOOM_TEST_SCALE'] + '1')",
    ),
    "carried state": (
        "e = Box(); e.hc = gl.zeros(3), gl.ones(3)",
        "h, c = e.hc; e.hc = h + x.tanh(), c / 2; x = x + h * c",
        "e.hc",
    ),
    "cached mask": (
        "e = nn.Identity(); e.mask = None",
        "e.mask = gl.arange(3) > 0 if e.mask is None else e.mask; x = x * e.mask",
        "e.mask",
    ),
    "cached function": (
        "@functools.cache\ndef mask(n): return gl.arange(n) > 0",
        "x = x * mask(3)",
        "mask(3).logical_not_()",
    ),
    "kept feature": (
        "e = {}; m = nn.Tanh(); m.register_forward_hook(lambda _, __, y: e.update(y=y))",
        "x = m(x) + x",
        "e['y']",
    ),
    "stored feature": ("e = {}", "e['y'] = x * 2", "e.pop('y')"),
    "replaced buffer": (
        "e = nn.Identity(); e.register_buffer('mean', gl.zeros(3))",
        "e.mean = 0.9 * e.mean + x.tanh()",
        "e.mean",
    ),
    "switched and put back": (
        "e = nn.Dropout(0.5)",
        "was = e.training; e.eval(); x = e(x); e.train(was); x = e(x)",
        "e.train(not e.training).training",
    ),
    "swapped": ("e = [gl.ones(3), gl.zeros(3)]", "e[0], e[1] = e[1], e[0]; x = x + e[0]", "e"),
    "deleted": ("e = {'k': 1}", "x = x + e.get('k', 0); del e['k']", "e.setdefault('k', 2)"),
    "read": ("", "x = x if x.sum().item() > 3 else -x", "None"),
    "in place": ("e = gl.zeros(3)", "e.add_(x.tanh()); x = x + e", "e"),
}


def program(places, effect, seed):
    """Source that defines `step(x)`, and `run(step)`, which yields all that can be seen."""
    rng = random.Random(seed)
    setups, uses, changes = [PRELUDE, EFFECTS[effect][0]], [], []
    for number, place in enumerate(places):
        value, use = VALUES[rng.choice(list(VALUES))]
        setup, read, write = (text.replace("#", str(number)) for text in PLACES[place])
        setups += [f"def value{number}(n): return {value}", setup.replace("V", f"value{number}(1)")]
        setups.append(f"def change{number}(new):\n {write}")
        setups.append(f"def use{number}(x):\n v = {read}\n return {use}")
        uses.append(rng.choice([f"x = use{number}(x)", f"v = {read}; x = {use}"]))
        changes.append(f"change{number}(value{number}({{}}))")
    uses.insert(rng.randint(0, len(uses)), EFFECTS[effect][1])
    calls = []
    for call in range(7):
        if changes and call in (2, 3, 5):
            calls.append(
                rng.choice(changes).format(rng.randint(2, 9) * 6 + (call % 3 or 2) % 2 * 5)
            )
        calls += [f"yield step(gl.full((3,), {call}.0))", f"yield {EFFECTS[effect][2]}"]
    bodies = {"step(x)": [*uses, "return x"], "run(step)": calls}
    functions = [
        f"def {head}:\n" + textwrap.indent("\n".join(body), " ") for head, body in bodies.items()
    ]
    return "\n".join([*setups, *functions])


def random_program(seed):
    rng = random.Random(seed)
    return program(rng.choices(list(PLACES), k=rng.randint(1, 4)), rng.choice(list(EFFECTS)), seed)

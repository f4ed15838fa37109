"""Elementwise maths, activations, conversion and creation."""

import operator

from cases import ALL, FLOATS, INTEGERS, N, case, ids, mask, positive, x

NUMERIC = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, "bool")
# A half type rounds a quotient across a whole number where the float64 reference does not.
WIDE = ("float32", "float64", *INTEGERS)


def function(name, *inputs, **options):
    return case(name, lambda t, *args: getattr(t, name)(*args), *inputs, **options)


def functions(names, *inputs, **options):
    return [function(name, *inputs, **options) for name in names.split()]


def activation(name, *args, label="", **kwargs):
    def call(lib, a):
        return getattr(lib.nn.functional, name)(a, *args, **kwargs)

    return case(name + label, call, x(N, 19, low=-7, high=7))


def in_place(lib, a, b):
    a = a * 1
    earlier = a[:, 1:]
    a += b
    a *= b
    a -= 1
    a /= b
    a **= 2
    return a.clamp_(max=9).addcmul_(b, b, value=0.5).sigmoid_(), earlier


def in_place_bits(lib, a, b):
    a = a.clone()
    a |= b
    a ^= 5
    a <<= 1
    a &= 29
    a //= 2
    a %= 5
    return a


def created(lib, a):
    like = lib.zeros_like(a), lib.ones_like(a), lib.full_like(a, 1)
    return *like, a.new_zeros(2), a.new_ones((2, 1)), a.new_full((3,), 1), a.new_tensor([1, 0])


def sequences(lib, a):
    return (
        lib.arange(21, dtype=a.dtype),
        lib.arange(20, 2, -3, dtype=a.dtype),
        lib.linspace(0, 20, 11, dtype=a.dtype),
        lib.eye(3, 11, dtype=a.dtype),
    )


any_value, pair = x(N, 19), (x(N, 19), x(19))
unit = x(N, 19, low=-0.9, high=0.9)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)

CASES = [
    *functions("add mul maximum minimum", *pair, dtypes=ALL),
    function("sub", *pair, dtypes=NUMERIC),
    function("div", any_value, positive(19), dtypes=NUMERIC),
    case(
        "add-alpha", lambda t, a, b: (a.add(b, alpha=3), a.sub(b, alpha=2)), *pair, dtypes=NUMERIC
    ),
    case(
        "numbers",
        lambda t, a: (2 + a, 7 - a, a * 0.5, 3 / a, 2**a),
        positive(N, 19),
        dtypes=NUMERIC,
    ),
    case("in-place", in_place, any_value, positive(19)),
    case("in-place-bits", in_place_bits, *pair, dtypes=INTEGERS),
    *functions("neg abs square relu floor ceil trunc round", any_value, dtypes=NUMERIC),
    function("sign", any_value, dtypes=ALL),
    function("frac", any_value),
    case(
        "round-decimals",
        lambda t, a: (a.round(decimals=1), (a * 50).round(decimals=-1)),
        any_value,
        dtypes=FLOATS[:2],
    ),
    *functions("exp exp2 expm1 sin cos atan sinh cosh tanh asinh", any_value, dtypes=ALL),
    *functions("sigmoid erf deg2rad rad2deg", any_value, dtypes=ALL),
    *functions("sqrt rsqrt reciprocal log log2 log10 log1p", positive(N, 19), dtypes=NUMERIC),
    *functions("tan asin acos atanh erfinv", unit),
    function("acosh", x(N, 19, low=1.2, high=9)),
    case("logit", lambda t, a: (a.logit(), a.logit(0.25)), x(N, 19, low=0.1, high=0.9)),
    *functions("atan2 xlogy", any_value, positive(19), dtypes=NUMERIC),
    function("logaddexp", *pair),
    # PyTorch's slope is `result / a`, a sign, and it differentiates that by the quotient rule.
    function("copysign", *pair, terms={(2, 2): 1}),
    function("nan_to_num", any_value, dtypes=ALL),
    *[
        case(f"pow-{power}", lambda t, a, power=power: a**power, positive(N, 19))
        for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)
    ],
    case("pow-negative-base", lambda t, a: a**5, any_value, dtypes=NUMERIC),
    function("pow", positive(N, 19), x(19), dtypes=NUMERIC),
    *[
        case(name, call, x(N, 19, low=-9, high=9), positive(19), dtypes=WIDE)
        for name, call in {
            "div-floor": lambda t, a, b: [t.div(a, c, rounding_mode="floor") for c in (b, -b)],
            "div-trunc": lambda t, a, b: [t.div(a, c, rounding_mode="trunc") for c in (b, -b)],
            "floor_divide": lambda t, a, b: (a.detach() // b.detach(), 7 // b.detach()),
        }.items()
    ],
    case(
        "remainder", lambda t, a, b: (a % b, a % -b, a % 3), any_value, positive(19), dtypes=NUMERIC
    ),
    case("fmod", lambda t, a, b: (a.fmod(b), a.fmod(-b)), any_value, positive(19), dtypes=NUMERIC),
    case("lerp", lambda t, a, b, w: (a.lerp(b, w), a.lerp(b, 0.3)), *pair, x(N, 1)),
    case("addcmul", lambda t, a, b: t.addcmul(a, a, b, value=2), *pair, dtypes=NUMERIC),
    case("addcdiv", lambda t, a, b: t.addcdiv(a, a, b, value=0.3), any_value, positive(19)),
    case(
        "clamp",
        lambda t, a: (a.clamp(0, 1), a.clamp(min=1), a.clip(max=1)),
        any_value,
        dtypes=NUMERIC,
    ),
    case(
        "clamp-tensors", lambda t, a, b: (a.clamp(-b, b), a.clamp_min(b)), any_value, positive(19)
    ),
    case(
        "where", lambda t, m, a, b: (t.where(m, a, b), a.where(m, 1)), mask(N, 1), *pair, dtypes=ALL
    ),
    case(
        "masked_fill",
        lambda t, m, a, v: (a.masked_fill(m, 1), a.masked_fill(m, v)),
        mask(19),
        any_value,
        x(),
        dtypes=ALL,
    ),
    case(
        "compare",
        lambda t, a, b: [op(a, c) for op in COMPARISONS for c in (b, 1)],
        *pair,
        dtypes=ALL,
    ),
    *functions("logical_and logical_or logical_xor", *pair, dtypes=ALL),
    *functions("logical_not isnan isinf isfinite isposinf isneginf", any_value, dtypes=ALL),
    case("isclose", lambda t, a, b: t.isclose(a, b, 0.25, 0.5), *pair, dtypes=NUMERIC),
    case("bitwise", lambda t, a, b: (a & b, a | b, a ^ b, ~a), *pair, dtypes=BITS),
    case(
        "shift",
        lambda t, a, b: (a << b, a >> b),
        any_value,
        ids(19, below=70, low=-2),
        dtypes=INTEGERS,
    ),
    case(
        "shift-number", lambda t, a: (a << 2, a >> 1, a << 40, a >> 40), any_value, dtypes=INTEGERS
    ),
    case(
        "to",
        lambda t, a: (a.float(), a.double(), a.long(), a.int(), a.bool()),
        any_value,
        dtypes=ALL,
    ),
    case("created", created, any_value, dtypes=ALL),
    case("sequences", sequences, x(1), dtypes=NUMERIC, wide=True),
    *map(
        activation, ["gelu", "silu", "mish", "selu", "relu6", "logsigmoid", "softsign", "hardswish"]
    ),
    case(
        "hardsigmoid",
        lambda t, a: t.nn.functional.hardsigmoid(a),
        x(N, 19, low=-7, high=7),
        # PyTorch's own rounds its slope to float32, and has no second derivative.
        reference=lambda t, a: t.nn.functional.relu6(a + 3) / 6,
    ),
    activation("gelu", approximate="tanh", label="-tanh"),
    activation("leaky_relu", 0.2),
    activation("elu", 0.7),
    activation("celu", 0.5),
    activation("softplus", 2, 9),
    activation("hardtanh", -2, 3),
    activation("threshold", 1, -3),
    activation("normalize"),
    activation("normalize", 1, 0, label="-1"),
    case("glu", lambda t, a: t.nn.functional.glu(a, 1), x(N, 10, 3)),
    case("prelu", lambda t, a, w: t.nn.functional.prelu(a, w), x(N, 4, 9), x(4)),
    case("prelu-shared", lambda t, a, w: t.nn.functional.prelu(a, w), x(19), x(1)),
    case("silu-inplace", lambda t, a: t.nn.functional.silu(a * 1, inplace=True), any_value),
    case("cosine_similarity", lambda t, a, b: t.nn.functional.cosine_similarity(a, b), *pair),
]

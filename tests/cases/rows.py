"""Softmax, norms and losses."""

from cases import N, case, ids, positive, x


def layer(name, *args, **options):
    """The layer's tensors come first, then `args`."""
    return lambda t, *tensors: getattr(t.nn.functional, name)(*tensors, *args, **options)


def with_size(name, size, **options):
    """For a layer whose second argument is no tensor."""
    return lambda t, a, *rest: getattr(t.nn.functional, name)(a, size, *rest, **options)


def channels_last(call):
    return lambda t, a, *rest: call(t, a.movedim(-1, 1), *rest)


def training_batch_norm(t, a, *parameters):
    return t.nn.functional.batch_norm(a, None, None, *parameters, training=True)


def instance_norm(t, a, *parameters):
    return t.nn.functional.instance_norm(a, None, None, *parameters)


def group_norm_silu(t, a, weight, bias):
    y = t.nn.functional.group_norm(a, 2, weight, bias)
    return y * y.sigmoid()


def head(**options):
    def call(t, a, matrix, target, bias=None, weight=None):
        return t.nn.functional.linear_cross_entropy(
            a, matrix, target, linear_bias=bias, weight=weight, **options
        )

    return call


def logit_loss(t, a, target, weight, pos_weight):
    return t.nn.functional.binary_cross_entropy_with_logits(
        a, target, weight, pos_weight=pos_weight, reduction="none"
    )


def chances(*shape, **options):
    return x(*shape, low=0.05, high=0.95, **options)


def fixed(*shape):
    return positive(*shape, grad=False)


WIDE = ("float32", "float64")
SOFTMAX_SHAPES = {
    "rows": (-1, x(N, 5, 37, low=-9, high=9)),
    "columns": (1, x(N, 7, 19)),
    "short": (1, x(41, 3)),
    "scalar": (0, x()),
    "beyond-scratch": (0, x(270_001)),
}

CASES = [
    *(
        case(f"{op}-{name}", lambda t, a, op=op, dim=dim: getattr(t, op)(a, dim), a)
        for name, (dim, a) in SOFTMAX_SHAPES.items()
        for op in ["softmax", *["log_softmax"] * (name in ("rows", "columns", "beyond-scratch"))]
    ),
    case("softmin", layer("softmin", 1), x(N, 9)),
    case("softmax-fused", lambda t, a, b: (a * 0.5 + b).softmax(-1) * b, x(N, 4, 19), x(4, 19)),
    case("layer_norm", with_size("layer_norm", [37]), x(N, 23, 37), x(37), x(37)),
    case("layer_norm-plain", with_size("layer_norm", [3, 5]), x(N, 3, 5)),
    case("layer_norm-matrix", with_size("layer_norm", [3, 9]), x(N, 3, 9), x(3, 9), x(3, 9)),
    case("layer_norm-long", with_size("layer_norm", [9001]), x(2, 9001), x(9001)),
    case("rms_norm", with_size("rms_norm", [37]), x(N, 5, 37), x(37)),
    case("rms_norm-long", with_size("rms_norm", [9001], eps=0.1), x(9001)),
    case("group_norm", with_size("group_norm", 2), x(N, 6, 5, 7), x(6), x(6), empty=False),
    case("group_norm-plain", with_size("group_norm", 1), x(N, 6, 11)),
    case("group_norm-rank-2", with_size("group_norm", 2), x(5, 22), x(22), x(22)),
    case("group_norm-frozen", with_size("group_norm", 3), x(2, 6, 9, grad=False), x(6), x(6)),
    case("group_norm-large", with_size("group_norm", 2), x(1, 4, 17_001), x(4), x(4), dtypes=WIDE),
    case("group_norm-silu", group_norm_silu, x(2, 6, 5, 7), x(6), x(6)),
    case("group_norm-last", channels_last(group_norm_silu), x(2, 17, 19, 12), x(12), x(12)),
    case("instance_norm", instance_norm, x(2, 5, 3, 7), x(5), x(5)),
    case("instance_norm-last", channels_last(instance_norm), x(2, 3, 7, 11)),
    case("batch_norm", training_batch_norm, x(4, 5, 3, 7), x(5), x(5)),
    case("batch_norm-rank-2", training_batch_norm, x(300, 11), x(11), x(11)),
    case("batch_norm-large", training_batch_norm, x(7, 2, 5001), x(2), x(2), dtypes=WIDE),
    case("batch_norm-last", channels_last(training_batch_norm), x(4, 3, 7, 11), x(11), x(11)),
    case("batch_norm-eval", layer("batch_norm"), x(N, 5, 7), fixed(5), fixed(5), x(5), x(5)),
    case("cross_entropy", layer("cross_entropy"), x(13, 37), ids(13, below=37)),
    case("cross_entropy-unbatched", layer("cross_entropy"), x(9), ids(below=9)),
    case("cross_entropy-sum", layer("cross_entropy", reduction="sum"), x(N, 3), ids(N, below=3)),
    case(
        "cross_entropy-options",
        layer("cross_entropy", ignore_index=1, label_smoothing=0.2),
        *(x(13, 11), ids(13, below=4), fixed(11)),
    ),
    case(
        "cross_entropy-image",
        layer("cross_entropy", ignore_index=-1, label_smoothing=0.1, reduction="none"),
        *(x(N, 5, 3, 7), ids(N, 3, 7, low=-1, below=5)),
    ),
    case(
        "cross_entropy-soft",
        layer("cross_entropy", label_smoothing=0.1),
        *(x(4, 11, 2), chances(4, 11, 2), fixed(11)),
    ),
    case("nll_loss", layer("nll_loss", ignore_index=2), x(13, 5), ids(13, below=5), fixed(5)),
    case("nll_loss-image", layer("nll_loss", reduction="none"), x(N, 5, 7), ids(N, 7, below=5)),
    case("linear_cross_entropy", head(), x(13, 9), x(37, 9), ids(13, below=37)),
    case(
        "linear_cross_entropy-options",
        head(reduction="sum", ignore_index=1, label_smoothing=0.1),
        *(x(N, 9), x(11, 9), ids(N, below=3), x(11), fixed(11)),
    ),
    case(
        "linear_cross_entropy-none",
        head(reduction="none", ignore_index=1),
        *(x(13, 9), x(11, 9), ids(13, below=3), x(11)),
    ),
    case(
        "linear_cross_entropy-chunks",
        head(),
        *(x(301, 4), x(8200, 4), ids(301, below=8200), x(8200)),
        dtypes=WIDE,
    ),
    case("linear_cross_entropy-soft", head(), x(5, 9), x(11, 9), chances(5, 11)),
    case("linear_cross_entropy-image", head(), x(5, 9), x(4, 3, 9), ids(5, 3, below=4), x(4, 3)),
    case("mse_loss", layer("mse_loss"), x(4, 9), x(4, 9)),
    case("l1_loss", layer("l1_loss", reduction="sum"), x(N, 9), x(N, 9), second_in_torch=False),
    case("smooth_l1_loss", layer("smooth_l1_loss", beta=0.7, reduction="none"), x(N, 9), x(N, 9)),
    case("huber_loss", layer("huber_loss", delta=1.3), x(4, 9), x(4, 9)),
    case(
        "binary_cross_entropy",
        layer("binary_cross_entropy"),
        *(chances(4, 9), chances(4, 9, grad=False), fixed(9)),
    ),
    case(
        "binary_cross_entropy_with_logits", logit_loss, x(N, 9), chances(N, 9), fixed(9), fixed(9)
    ),
    case("kl_div", layer("kl_div", reduction="batchmean"), x(4, 9), chances(4, 9)),
    case("kl_div-log", layer("kl_div", reduction="none", log_target=True), x(N, 9), x(N, 9)),
]

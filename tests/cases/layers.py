"""Patches, grids, filters, bags, further pools and further losses."""

from cases import FLOATS, N, case, ids, positive, x

WIDE = FLOATS[:2]


def op(name, variant, inputs, *args, row=None, **options):
    def call(lib, *tensors):
        return getattr(lib.nn.functional, name)(*tensors, *args, **options)

    return case(f"{name}-{variant}", call, *inputs, **(row or {}))


def sampling(mode, padding, corners, *space):
    inputs = x(N, 2, *space), x(N, *[2] * len(space), len(space))
    row = {"second_in_torch": False, "dtypes": WIDE}
    return op("grid_sample", f"{mode}-{len(space)}d", inputs, mode, padding, corners, row=row)


def resizing(mode, size, **options):
    return op(
        "interpolate", "-".join([mode, *options]), [x(N, 2, 9, 5)], size, mode=mode, **options
    )


def bags(mode, **options):
    def call(lib, ids, weight, shares=None):
        offsets = lib.tensor([0, 3, 3, 7])
        return lib.nn.functional.embedding_bag(
            ids, weight, offsets, mode=mode, per_sample_weights=shares, **options
        )

    inputs = [ids(9, below=5), x(5, 3, distinct=True), *[x(9)] * (mode == "sum")]
    return case(f"embedding_bag-{mode}", call, *inputs, second_in_torch=False)


def ctc(lib, logits, targets, lengths, sizes):
    scores = logits.log_softmax(2)
    return lib.nn.functional.ctc_loss(scores, targets, lengths, sizes, 4, "none")


def grouped(lib, a, b):
    return lib.nn.functional.grouped_mm(a, b, offs=lib.tensor([2, 2, 7], dtype=lib.int32))


def one_group_at_a_time(lib, a, b):
    return lib.cat([rows @ matrix for rows, matrix in zip(a.split([2, 0, 5]), b)])


def unpooled(lib, input):
    F = lib.nn.functional
    return F.max_unpool2d(*F.max_pool2d_with_indices(input, 2), 2, output_size=input.shape)


def fractional(lib, input, samples):
    return lib.nn.functional.fractional_max_pool2d(input, 2, (3, 4), None, True, samples)


def signed(name, count, **options):
    def call(lib, *tensors):
        *inputs, target = tensors
        return getattr(lib.nn.functional, name)(*inputs, 2 * target - 1, **options)

    shape = (N, 4) if name == "cosine_embedding_loss" else (N,)
    return case(name, call, *[x(*shape)] * count, ids(N, below=2))


def projected_heads(lib, tokens, weight, bias, out):
    extras = bias[:4].view(1, 1, 4), bias[4:8].view(1, 1, 4), True
    return lib.nn.functional.multi_head_attention_forward(
        tokens, tokens, tokens, 4, 2, weight, bias, *extras, 0.0, out, None
    )


BY_DIFFERENCES = {"second_in_torch": False}

CASES = [
    op("unfold", "uneven", [x(N, 2, 5, 6)], (2, 3), (2, 1), 1, (1, 2)),
    op("fold", "overlapping", [x(N, 8, 12)], (4, 5), 2),
    sampling("bilinear", "zeros", False, 4, 5),
    sampling("bicubic", "reflection", False, 4, 5),
    sampling("nearest", "border", True, 4, 5),
    sampling("bilinear", "reflection", True, 3, 4, 2),
    op("affine_grid", "2d", [x(2, 2, 3)], (2, 1, 3, 4), False),
    resizing("bicubic", (4, 11)),
    resizing("bilinear", (4, 7), antialias=True),
    resizing("lanczos", (4, 7), antialias=True),
    bags("sum"),
    bags("mean", padding_idx=1),
    bags("max", padding_idx=1),
    case(
        "ctc_loss",
        ctc,
        *(x(7, 3, 5), ids(3, 3, below=3), ids(3, low=5, below=8), ids(3, below=4)),
        dtypes=WIDE,
        **BY_DIFFERENCES,
    ),
    case("grouped_mm", grouped, x(7, 4), x(3, 4, 5), reference=one_group_at_a_time, compiles=False),
    op("bilinear", "biased", [x(N, 2), x(N, 3), x(4, 2, 3), x(4)]),
    case(
        "multi_head_attention", projected_heads, x(3, 2, 4), x(12, 4), x(12), x(4, 4), dtypes=WIDE
    ),
    case("max_unpool2d", unpooled, x(N, 2, 5, 4, distinct=True)),
    op("lp_pool2d", "ceil", [positive(N, 2, 5, 4)], 3, 2, ceil_mode=True),
    case(
        "fractional_max_pool2d",
        fractional,
        *(x(2, 2, 6, 7, distinct=True), x(2, 2, 2, low=0, high=0.99, grad=False)),
    ),
    op("local_response_norm", "even", [x(N, 5, 3, 2)], 4, 0.5),
    op("channel_shuffle", "3", [x(N, 6, 2)], 3),
    op("rrelu", "evaluating", [x(N, 5)]),
    op("pdist", "cubic", [x(4, 3)], 3, row=BY_DIFFERENCES),
    signed("margin_ranking_loss", 2, margin=0.7, reduction="sum"),
    signed("hinge_embedding_loss", 1, reduction="none"),
    signed("cosine_embedding_loss", 2, margin=-0.5, reduction="sum"),
    op("soft_margin_loss", "mean", [x(3, 4), x(3, 4, grad=False)]),
    op(
        "multilabel_soft_margin_loss",
        "weighted",
        [x(N, 4), x(N, 4, low=0, high=1), positive(4)],
        reduction="none",
    ),
    op(
        "multi_margin_loss",
        "squared",
        [x(N, 4), ids(N, below=4)],
        2,
        0.7,
        reduction="none",
        row=BY_DIFFERENCES,
    ),
    op("multilabel_margin_loss", "mean", [x(3, 5), ids(3, 5, low=-1, below=5)], row=BY_DIFFERENCES),
    op("triplet_margin_loss", "swap", [x(N, 4)] * 3, 2.0, swap=True, reduction="none"),
    op("poisson_nll_loss", "full", [x(N, 4), positive(N, 4)], full=True, reduction="sum"),
    op("gaussian_nll_loss", "shared", [x(N, 4), x(N, 4), positive(N)], full=True, reduction="none"),
]

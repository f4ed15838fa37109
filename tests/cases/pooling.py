"""Pooling and interpolation."""

from cases import FLOATS, N, case, x


def op(name, variant, input, *args, dtypes=FLOATS, **options):
    def call(lib, tensor):
        return getattr(lib.nn.functional, name)(tensor, *args, **options)

    return case(f"{name}-{variant}", call, input, dtypes=dtypes)


def distinct(*shape):
    return x(*shape, distinct=True)


CASES = [
    op("max_pool2d", "halving", distinct(N, 2, 5, 19), 2),
    op("max_pool2d", "overlapping", distinct(N, 2, 6, 7), 3, 2, 1, 1, True, return_indices=True),
    op("max_pool2d", "integers", x(N, 2, 6, 7), 3, 1, 1, dtypes=("int64", "int32", "uint8")),
    op("max_pool1d", "long-window", distinct(2, 40), 5, 3, 2, 2),
    op("max_pool3d", "sparse", distinct(N, 1, 4, 5, 4), 2, (1, 3, 2), return_indices=True),
    op("max_pool2d", "global", distinct(N, 2, 3, 4), (3, 4), return_indices=True),
    op("avg_pool2d", "global", x(N, 2, 3, 3), 3),
    op("avg_pool1d", "long-window", x(N, 2, 50), 20, 1),
    op("avg_pool2d", "halving", x(N, 2, 6, 19), 2),
    op("avg_pool2d", "ceil", x(N, 2, 6, 8), 3, 2, 1, True),
    op("avg_pool2d", "excluding-padding", x(2, 6, 7), 3, 1, 1, count_include_pad=False),
    op("avg_pool3d", "divisor", x(N, 2, 4, 5, 6), 2, divisor_override=3),
    op("adaptive_avg_pool1d", "long-windows", x(N, 2, 23), 3),
    op("adaptive_avg_pool2d", "global", x(N, 2, 5, 7), 1),
    op("adaptive_avg_pool3d", "uneven", x(2, 3, 5, 11), (4, None, 4)),
    op("adaptive_max_pool1d", "even", distinct(N, 2, 12), 4, return_indices=True),
    op("adaptive_max_pool2d", "uneven", distinct(N, 2, 7, 5), (3, 6), return_indices=True),
    op("interpolate", "nearest", x(N, 2, 3, 9), scale_factor=2, dtypes=(*FLOATS, "uint8")),
    op("interpolate", "nearest-exact", x(N, 2, 11), size=7, mode="nearest-exact"),
    op("interpolate", "linear", x(N, 2, 5), scale_factor=3.3, mode="linear"),
    op("interpolate", "bilinear", x(N, 2, 7, 5), (4, 11), mode="bilinear", align_corners=True),
    op("interpolate", "trilinear", x(N, 1, 2, 3, 4), (3, 3, 9), mode="trilinear"),
    op("interpolate", "area", x(N, 2, 7, 9), scale_factor=0.5, mode="area"),
]

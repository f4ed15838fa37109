"""Convolution, on both sides of each choice of kernel and of blocking."""

from cases import N, case, x


def functional(op, name, *inputs, **options):
    def call(lib, *tensors):
        return getattr(lib.nn.functional, op)(*tensors, **options)

    return case(f"{op}-{name}", call, *inputs)


def with_residual(lib, image, weight, bias):
    out = lib.nn.functional.conv2d(image, weight, bias, padding=1)
    return out * image + 1


CASES = [
    functional("conv2d", "padded", x(N, 3, 9, 11), x(7, 3, 3, 3), x(7), padding=1),
    functional("conv2d", "strided", x(N, 4, 13, 18), x(19, 4, 3, 3), stride=2, padding=1),
    functional("conv2d", "deep", x(2, 200, 4, 5), x(140, 200, 3, 3), padding=1),
    functional("conv2d", "winograd", x(N, 17, 9, 13), x(19, 17, 3, 3), x(19), padding=1),
    functional("conv2d", "wide", x(1, 2, 19, 300), x(3, 2, 2, 3)),
    functional("conv2d", "pointwise", x(N, 5, 6, 7), x(9, 5, 1, 1)),
    functional("conv2d", "skipping", x(N, 5, 6, 7), x(9, 5, 1, 1), stride=2),
    functional("conv2d", "same", x(5, 6, 7), x(4, 5, 2, 5), padding="same", dilation=(4, 1)),
    functional("conv2d", "grouped", x(N, 6, 8, 9), x(4, 3, 3, 2), groups=2, padding=(4, 0)),
    functional("conv2d", "depthwise", x(N, 4, 9, 11), x(4, 1, 3, 3), x(4), groups=4, padding=1),
    functional("conv2d", "channelwise", x(N, 19, 7, 9), x(19, 1, 3, 3), groups=19, stride=2),
    functional("conv2d", "one-tap", x(2, 5, 12, 13), x(9, 5, 1, 1), x(9)),
    functional("conv2d", "depthwise-large", x(2, 2, 70, 150), x(4, 1, 3, 3), groups=2, stride=2),
    functional("conv1d", "dilated", x(N, 3, 41), x(5, 3, 4), stride=3, padding=5, dilation=2),
    functional("conv3d", "strided", x(N, 2, 5, 6, 7), x(3, 2, 3, 2, 3), stride=2, padding=1),
    functional("conv_transpose1d", "few", x(N, 2, 9), x(2, 2, 2), x(2), stride=3),
    functional(
        "conv_transpose2d",
        "strided",
        *(x(N, 6, 4, 5), x(6, 2, 4, 3), x(4)),
        stride=2,
        padding=1,
        output_padding=(0, 1),
        groups=2,
    ),
    functional("conv_transpose3d", "unbatched", x(3, 2, 3, 4), x(3, 2, 2, 2, 2), dilation=2),
    case("conv2d-fused", with_residual, x(N, 3, 5, 9), x(3, 3, 3, 3), x(3)),
]

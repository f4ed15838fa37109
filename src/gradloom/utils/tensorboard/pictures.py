"""Tensors as pictures."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from gradloom.graph.extras import require
from gradloom.graph.scalar import ceil_div
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import to_host


def as_array(value: Any) -> np.ndarray:
    array = to_host("SummaryWriter", value) if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"SummaryWriter: expected real numbers, got {type(value).__name__}")
    return array


def pixels(value: Any, axes: str) -> np.ndarray:
    """Bytes in the order NHWC, from bytes or numbers up to 1 in the order `axes`."""
    array, axes = as_array(value), axes.upper()
    if not {*"HW"} <= {*axes} <= {*"NHWC"} or not len(axes) == len({*axes}) == array.ndim:
        raise ValueError(
            f"SummaryWriter: expected dataformats of H, W and perhaps N and C, one for each "
            f"dimension of {list(array.shape)}, got {axes!r}"
        )
    absent = "".join(axis for axis in "NC" if axis not in axes)
    array = array.reshape(array.shape + (1,) * len(absent))
    array = array.transpose([(axes + absent).index(axis) for axis in "NHWC"])
    if (channels := np.size(array, 3)) > 4:
        raise ValueError(f"SummaryWriter: expected at most 4 channels, got {channels}")
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    return array.repeat(3, 3) if array.shape[3] == 1 else array


def tiled(images: np.ndarray, columns: int, rows: int | None = None) -> Any:
    """One of Pillow's pictures, with the images side by side."""
    count, height, width, channels = images.shape
    rows = rows or ceil_div(count, columns)
    images = np.pad(images, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    grid = images.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return require("PIL.Image", "images").fromarray(grid.reshape(rows * height, -1, channels))


def encoded(picture: Any, format: str = "PNG", **options: Any) -> dict[str, Any]:
    """The fields of a summary's image."""
    picture.save(stream := io.BytesIO(), format, **options)
    return {
        "height": picture.height,
        "width": picture.width,
        "colorspace": len(picture.getbands()),
        "encoded_image_string": stream.getvalue(),
    }

"""Image transforms, with torchvision's names.

Crops and flips take Pillow images, or tensors of shape `[..., height, width]`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradloom.data.images import pillow
from gradloom.data.samplers import host_random, require_count
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.ops.exchange import from_numpy, tensor

__all__ = [
    "CenterCrop",
    "Compose",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "Resize",
    "ToTensor",
]

ImageSize = int | Sequence[int]
_FILTERS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def _counts(op: str, name: str, value: Any, lengths: Sequence[int], least: int = 1) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in lengths:
        raise ValueError(f"{op}: expected {name} of a length in {list(lengths)}, got {value!r}")
    return [require_count(op, name, each, least) for each in values]


def _height_and_width(op: str, size: ImageSize) -> list[int]:
    return (_counts(op, "size", size, (1, 2)) * 2)[:2]


def _require_image(op: str, image: Any) -> None:
    if not isinstance(image, pillow().Image):
        raise TypeError(f"{op}: expected a Pillow image, got {type(image).__name__}")


def _rearranged(op: str, image: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """`image`, of the same kind, after `change` to its pixels as `[height, width, ...]`."""
    if isinstance(image, Tensor):
        if image.ndim < 2:
            raise ShapeError(f"{op}: expected [..., height, width], got {list(image.shape)}")
        pixels = change(np.moveaxis(image.detach().cpu().numpy(), (-2, -1), (0, 1)))
        return tensor(np.moveaxis(pixels, (0, 1), (-2, -1)), device=image.device)
    _require_image(op, image)
    if image.mode in ("1", "P"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels = change(np.asarray(image))
    return pillow().frombytes(image.mode, pixels.shape[1::-1], pixels.tobytes())


def _padded(pixels: np.ndarray, widths: Any, mode: Any = "constant", fill: Any = 0) -> np.ndarray:
    """`widths` are `((top, bottom), (left, right))`."""
    (top, bottom), (left, right) = widths
    if not (top or bottom or left or right):
        return pixels
    if mode != "constant":
        return np.pad(pixels, [*widths, *[(0, 0)] * (pixels.ndim - 2)], mode)
    height, width, *rest = pixels.shape
    canvas = np.full((top + height + bottom, left + width + right, *rest), fill, pixels.dtype)
    canvas[top : top + height, left : left + width] = pixels
    return canvas


class Compose:
    """Applies `transforms` in turn."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image


class Resize:
    """Scales a Pillow image to `(height, width)` or, given one number, its shorter side to that."""

    def __init__(
        self, size: ImageSize, interpolation: str = "bilinear", antialias: bool = True
    ) -> None:
        if interpolation not in _FILTERS:
            raise ValueError(f"Resize: expected interpolation in {_FILTERS}, got {interpolation!r}")
        if antialias is False:
            raise ValueError("Resize: Pillow always antialiases, got antialias=False")
        self.size, self.interpolation = _counts("Resize", "size", size, (1, 2)), interpolation

    def __call__(self, image: Any) -> Any:
        _require_image("Resize", image)
        size = self.size[::-1]
        if len(size) == 1:
            size = [side * self.size[0] // min(image.size) for side in image.size]
        return image.resize(tuple(size), pillow().Resampling[self.interpolation.upper()])


class CenterCrop:
    """Cuts `size` out of the middle. A smaller image is padded with zeros."""

    def __init__(self, size: ImageSize) -> None:
        self.size = _height_and_width("CenterCrop", size)

    def __call__(self, image: Any) -> Any:
        return _rearranged("CenterCrop", image, self._crop)

    def _crop(self, pixels: np.ndarray) -> np.ndarray:
        missing = [max(wanted - has, 0) for wanted, has in zip(self.size, pixels.shape)]
        pixels = _padded(pixels, [(each // 2, each - each // 2) for each in missing])
        top, left = (round((has - wanted) / 2) for wanted, has in zip(self.size, pixels.shape))
        return pixels[top : top + self.size[0], left : left + self.size[1]]


class RandomCrop:
    """Cuts `size` out at a random place, after `padding`.

    That is one number, `(left and right, top and bottom)` or `(left, top, right, bottom)`.
    """

    def __init__(
        self,
        size: ImageSize,
        padding: ImageSize | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: str = "constant",
    ) -> None:
        if padding_mode not in (modes := ("constant", "edge", "reflect", "symmetric")):
            raise ValueError(f"RandomCrop: expected padding_mode in {modes}, got {padding_mode!r}")
        self.size = _height_and_width("RandomCrop", size)
        self.padding = (_counts("RandomCrop", "padding", padding or 0, (1, 2, 4), least=0) * 4)[:4]
        self.pad_if_needed, self.fill, self.padding_mode = pad_if_needed, fill, padding_mode

    def __call__(self, image: Any) -> Any:
        return _rearranged("RandomCrop", image, self._crop)

    def _crop(self, pixels: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.padding
        pixels = _padded(pixels, [(top, bottom), (left, right)], self.padding_mode, self.fill)
        missing = [max(wanted - has, 0) for wanted, has in zip(self.size, pixels.shape)]
        if any(missing) and not self.pad_if_needed:
            raise ShapeError(
                f"RandomCrop: expected an image of at least {self.size}, "
                f"got {list(pixels.shape[:2])}; pass pad_if_needed=True"
            )
        pixels = _padded(pixels, [(each, each) for each in missing], self.padding_mode, self.fill)
        top, left = host_random(None).integers(np.subtract(pixels.shape[:2], self.size) + 1)
        return pixels[top : top + self.size[0], left : left + self.size[1]]


class RandomHorizontalFlip:
    """Mirrors an image with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"RandomHorizontalFlip: expected p in [0, 1], got {p}")
        self.p = p

    def __call__(self, image: Any) -> Any:
        if host_random(None).random() >= self.p:
            return image
        if isinstance(image, Tensor):
            return image.flip(-1)
        _require_image("RandomHorizontalFlip", image)
        return image.transpose(pillow().Transpose.FLIP_LEFT_RIGHT)


class ToTensor:
    """A Pillow image, or an array `[height, width, channels]`, as `[channels, height, width]`.

    Bytes become float32 in [0, 1]; other types stay as they are.
    """

    def __call__(self, image: Any) -> Tensor:
        if not isinstance(image, np.ndarray):
            _require_image("ToTensor", image)
            wider = {"1": "L", "I;16": "I"}.get(image.mode)
            image = np.asarray(image.convert(wider) if wider else image)
        if image.ndim not in (2, 3):
            raise ShapeError(f"ToTensor: expected 2 or 3 dimensions, got shape {list(image.shape)}")
        planes = np.atleast_3d(image).transpose(2, 0, 1)
        return from_numpy(planes) / 255 if planes.dtype == np.uint8 else from_numpy(planes)


class Normalize:
    """`(x - mean) / std` for each channel of a tensor `[..., channels, height, width]`."""

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        self.mean, self.std = (np.array(each, np.float64).reshape(-1) for each in (mean, std))
        if not self.std.all():
            raise ValueError(f"Normalize: expected no zero in std, got {self.std.tolist()}")

    def __call__(self, image: Tensor) -> Tensor:
        if not isinstance(image, Tensor) or not image.is_floating_point():
            got = image.dtype if isinstance(image, Tensor) else type(image).__name__
            raise DTypeError(f"Normalize: expected a float tensor, as from ToTensor, got {got}")
        if image.ndim < 3 or not {len(self.mean), len(self.std)} <= {1, image.shape[-3]}:
            raise ShapeError(
                f"Normalize: expected [..., {max(len(self.mean), len(self.std))}, height, width], "
                f"got {list(image.shape)}"
            )
        mean, std = (image.new_tensor(each[:, None, None]) for each in (self.mean, self.std))
        return (image - mean) / std

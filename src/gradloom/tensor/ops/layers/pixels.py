"""Reordering an image's channels, and trading them for its resolution."""

from __future__ import annotations

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, require_tensor

__all__ = ["channel_shuffle", "native_channel_shuffle", "pixel_shuffle", "pixel_unshuffle"]


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """[..., C * r * r, H, W] to [..., C, H * r, W * r], for the factor `r`."""
    require_tensor("pixel_shuffle", input)
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(
            "pixel_shuffle: expected [..., C * r * r, H, W] for a positive factor r, "
            f"got shape {list(input.shape)} and factor {r}"
        )
    blocks = input.unflatten(-3, (input.shape[-3] // (r * r), r, r))
    return blocks.movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """[..., C, H * r, W * r] to [..., C * r * r, H, W], for the factor `r`."""
    require_tensor("pixel_unshuffle", input)
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(
            "pixel_unshuffle: expected [..., C, H * r, W * r] for a positive factor r, "
            f"got shape {list(input.shape)} and factor {r}"
        )
    *outer, height, width = input.shape
    blocks = input.reshape(*outer, height // r, r, width // r, r)
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the `groups` runs of channels of [N, C, ...]."""
    require_tensor("channel_shuffle", input)
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ShapeError(
            "channel_shuffle: expected [N, C, L, ...] and a positive count of groups that divides "
            f"C, got shape {list(input.shape)} and {groups} groups"
        )
    runs = input.unflatten(1, (groups, input.shape[1] // groups))
    return runs.transpose(1, 2).flatten(1, 2).clone()


native_channel_shuffle = channel_shuffle

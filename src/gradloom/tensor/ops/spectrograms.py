"""The short-time Fourier transform, and windows for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.ops.complex import view_as_real
from gradloom.tensor.ops.creation import arange, finished, new_spec
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.fourier import transform
from gradloom.tensor.ops.layers.padding import pad
from gradloom.tensor.ops.logic import refuse_any

__all__ = [
    "bartlett_window", "blackman_window", "hamming_window", "hann_window", "istft", "kaiser_window",
    "stft",
]  # fmt: skip


def _window(
    op: str, length: int, periodic: bool, shape: Callable[[int], np.ndarray], options: Any
) -> Tensor:
    """A periodic window is the symmetric `shape` of one more point, without its last."""
    device, dtype, (length,), _ = new_spec(op, (length,), options)
    if not dtype.is_floating_point:
        raise DTypeError(f"{op}: expected a floating type, got {dtype}")
    values = shape(length + bool(periodic))[:length] if length > 1 else np.ones(length)
    return finished(tensor(values, dtype=dtype, device=device), options)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """One period of a raised cosine. Without `periodic` it is symmetric, as for a filter."""
    return _window("hann_window", window_length, periodic, np.hanning, options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    """`alpha - beta * cos` over one period."""

    def shape(count: int) -> np.ndarray:
        return alpha + beta * (2 * np.hanning(count) - 1)

    return _window("hamming_window", window_length, periodic, shape, options)


def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """`0.42 - 0.5 * cos(x) + 0.08 * cos(2 * x)` over one period."""
    return _window("blackman_window", window_length, periodic, np.blackman, options)


def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A triangle from 0 to 1 and back."""
    return _window("bartlett_window", window_length, periodic, np.bartlett, options)


def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Tensor:
    """A bell that narrows as `beta` grows."""
    return _window("kaiser_window", window_length, periodic, lambda n: np.kaiser(n, beta), options)


def _framing(
    op: str, x: Tensor, n_fft: int, hop: int | None, length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The hop, and the window in the middle of `n_fft` points."""
    hop, length = n_fft // 4 if hop is None else hop, n_fft if length is None else length
    if hop < 1 or not 0 < length <= n_fft:
        raise ShapeError(
            f"{op}: expected a positive hop_length, and a win_length from 1 to n_fft, "
            f"got {hop}, {length} and {n_fft}"
        )
    window = x.new_ones(length, dtype=x.dtype.to_real()) if window is None else window
    require_tensor(op, window)
    if window.shape != (length,):
        raise ShapeError(f"{op}: expected a window of [{length}], got {list(window.shape)}")
    before = (n_fft - length) // 2
    return hop, window if length == n_fft else pad(window, (before, n_fft - length - before))


@method
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of `[batch?, time]`, as `[batch?, frequency, frame]`."""
    require_tensor("stft", input)
    if input.ndim not in (1, 2) or not input.dtype.is_inexact:
        raise ShapeError(
            f"stft: expected a floating or complex [time] or [batch, time], "
            f"got {list(input.shape)} of {input.dtype}"
        )
    hop, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.dtype.is_complex or window.dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("stft: expected return_complex=True or False for a real input")
    if center and align_to_window is not None:
        raise RuntimeError("stft: expected center=False with align_to_window, got center=True")
    if center:
        input = pad(input.unsqueeze(-2), (n_fft // 2,) * 2, pad_mode).squeeze(-2)
    if input.shape[-1] < n_fft:
        raise ShapeError(f"stft: expected at least {n_fft} samples, got {input.shape[-1]}")
    if align_to_window and win_length is not None:
        before = (n_fft - win_length) // 2
        input = pad(input, (before, n_fft - win_length - before))
    kind = "rfft" if (not is_complex if onesided is None else onesided) else "fft"
    frames = input.unfold(-1, n_fft, hop) * window
    spectra = transform("stft", frames, None, -1, "ortho" if normalized else None, kind).mT
    return view_as_real(spectra) if return_complex is False else spectra


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of `[..., frame, point]`, where each frame starts `hop` points after the last."""
    *batch, count, width = frames.shape
    starts, points = arange(count, device=frames.device) * hop, arange(width, device=frames.device)
    total = frames.new_zeros(*batch, width + hop * (count - 1))
    return total.index_add(-1, (starts.unsqueeze(1) + points).flatten(), frames.flatten(-2))


@method
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to `input`, cut or padded to `length` if that is given."""
    require_tensor("istft", input)
    if input.ndim not in (2, 3) or not input.dtype.is_complex or not input.shape[-1]:
        raise ShapeError(
            "istft: expected a complex [frequency, frame] or [batch, frequency, frame], "
            f"got {list(input.shape)} of {input.dtype}"
        )
    hop, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (count := n_fft // 2 + 1 if onesided else n_fft):
        raise ShapeError(f"istft: expected {count} frequencies, got {input.shape[-2]}")
    if (onesided and return_complex) or (window.dtype.is_complex and not return_complex):
        raise RuntimeError(
            "istft: expected onesided=False for a complex result, and a complex result for a "
            f"complex window, got onesided={onesided} and return_complex={return_complex}"
        )
    norm, kind = "ortho" if normalized else None, "ifft" if return_complex else "irfft"
    frames = transform("istft", input.mT, n_fft, -1, norm, kind)
    total = _overlapped(frames * window.conj(), hop)
    weight = _overlapped((window * window.conj()).real.expand(frames.shape[-2:]), hop)
    start = n_fft // 2 if center else 0
    kept = slice(start, len(weight) - start if length is None else start + length)
    message = "istft: expected windows that between them cover every sample, got a gap"
    refuse_any("istft", weight[kept] < 1e-11, RuntimeError, message)
    signal = total[..., kept] / weight[kept]
    return signal if length is None else pad(signal, (0, length - signal.shape[-1]))

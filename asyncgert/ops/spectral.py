"""The short-time Fourier transform, whose reference misreads the signals that PyTorch exports."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asyncgert.ops.dtypes import like, widen
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array


@operator("STFT", since=17)
def stft(
    x: Array, step: Array, window: Array | None = None, length: Array | None = None, /, *, onesided: int = 1
) -> Array:
    # A last axis holds the real part and maybe the imaginary one. PyTorch leaves it out.
    parts = np.atleast_3d(widen(x))
    signal = parts[..., 0] + 1j * parts[..., 1] if parts.shape[-1] == 2 else parts.squeeze(-1)
    size = length.item() if length is not None else signal.shape[-1] if window is None else len(window)
    if step.item() < 1 or size > signal.shape[-1]:
        raise ValueError(f"frames of {size} in steps of {step} do not fit a signal of shape {x.shape}")
    frames = sliding_window_view(signal, size, axis=-1)[..., :: step.item(), :]
    spectrum = np.fft.fft(frames if window is None else frames * widen(window))
    kept = spectrum[..., : size // 2 + 1] if onesided else spectrum
    return like(np.stack([kept.real, kept.imag], axis=-1), x)

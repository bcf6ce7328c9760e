"""Samples as log-mel frames, whole or block by block. Saved models depend on these rules."""

from functools import cache
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from gatewise.data.signal.samples import Mixer
from gatewise.errors import InputError

MELS = 40
FRAMES_A_SECOND = 100
RATES = (8000, 16_000)
_RATE_LIMITS = (1000, 768_000)
_WINDOW_SECONDS = 0.025
# About the noise of 16-bit samples, so that digital silence is no outlier.
POWER_FLOOR = 1e-9


def check_model_rate(rate: Any) -> None:
    """A model file may declare any rate, and each sound would be resampled to it."""
    if rate not in RATES:
        raise ValueError(f"its sample rate is not one of {RATES}")


class Framer:
    """Turns samples into (frames, MELS). The frames do not depend on how the samples are cut into blocks."""

    def __init__(self, given_rate: int, rate: int) -> None:
        low, high = _RATE_LIMITS
        if not low <= given_rate <= high:
            raise InputError(f"the sample rate must be from {low:,} to {high:,} a second, not {given_rate}")
        self._resampler = None if given_rate == rate else soxr.ResampleStream(given_rate, rate, 1)
        self._window, self._filters = _analysis(rate)
        self._hop = rate // FRAMES_A_SECOND
        self._mixer, self._waiting = Mixer(given_rate), np.zeros(0, np.float32)

    def feed(self, samples: Any, last: bool = False) -> np.ndarray:
        """`samples` is (time,) or (time, channels): floats from -1 to 1, or integers of full range."""
        mono = self._mixer.mono(samples, last)
        if self._resampler is not None:
            mono = self._resampler.resample_chunk(mono, last)
        size = len(self._window)
        waiting = np.concatenate([self._waiting, mono, np.zeros((size - 1) * last, np.float32)])
        count = max(0, (len(waiting) - size) // self._hop + 1)
        self._waiting = waiting[count * self._hop :]
        if not count:
            return np.zeros((0, MELS), np.float32)
        windows = sliding_window_view(waiting, size)[:: self._hop]
        windows = (windows - windows.mean(axis=1, keepdims=True)) * self._window
        spectra = np.fft.rfft(windows, 2 * (len(self._filters) - 1))
        return np.log((spectra.real**2 + spectra.imag**2) @ self._filters + POWER_FLOOR)


@cache
def _analysis(rate: int) -> tuple[np.ndarray, np.ndarray]:
    """A Hann window, and triangular filters of (frequencies, MELS), evenly spaced on the mel scale."""
    window = np.hanning(round(_WINDOW_SECONDS * rate))
    frequencies = np.fft.rfftfreq(1 << len(window).bit_length(), 1 / rate)
    # Resampling dims the top of the band, so the filters stop short of it.
    edges = 700 * np.expm1(np.linspace(np.log1p(20 / 700), np.log1p(0.46 * rate / 700), MELS + 2))
    filters = [np.interp(frequencies, edges[mel : mel + 3], [0, 1, 0]) for mel in range(MELS)]
    return (window / window.sum()).astype(np.float32), np.array(filters, np.float32).T

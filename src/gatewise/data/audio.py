"""Sound files and samples as log-mel frames, whole or block by block. Saved models depend on these rules."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from gatewise.data.ragged import Ragged
from gatewise.data.reading import is_path, suffix_of
from gatewise.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
MELS = 40
FRAMES_A_SECOND = 100
MAX_SECONDS = 3600
MAX_TOTAL_SECONDS = 100 * 3600
RATES = (8000, 16_000)
_RATE_LIMITS = (1000, 768_000)
_WINDOW_SECONDS = 0.025
# About the noise of 16-bit samples, so that digital silence is no outlier.
_FLOOR = 1e-9
_BLOCK_SAMPLES = 1 << 18
_CUT_SHORT = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Programs that write to a pipe put a size from here up in the header.
_UNKNOWN_SIZE = 0x7FFF0000


def is_audio(cell: Any) -> bool:
    """A path to a sound file, or `(samples, rate)`."""
    if isinstance(cell, tuple):
        return len(cell) == 2 and np.ndim(cell[0]) > 0 and np.ndim(cell[1]) == 0
    return is_path(cell) and suffix_of(str(cell).strip()) in AUDIO_SUFFIXES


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
        self._waiting = np.zeros(0, np.float32)

    def feed(self, samples: Any, last: bool = False) -> np.ndarray:
        """`samples` is (time,) or (time, channels): floats from -1 to 1, or integers of full range."""
        mono = _mono(samples)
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
        return np.log((spectra.real**2 + spectra.imag**2) @ self._filters + _FLOOR)


def read_sounds(
    sounds: Sequence[Any], folder: Path, rate: int | None, where: Callable[[int], str]
) -> tuple[Ragged, int]:
    """The frames of each sound at `rate`, or else at the one that suits most of them; and that rate."""
    sounds = [_located(sound, folder) for sound in sounds]
    if rate is None:
        rates: Counter[int] = Counter()
        for row in range(0, len(sounds), len(sounds) // 50 + 1):
            with _opened(sounds[row], where(row)) as (own_rate, _):
                rates[RATES[own_rate >= RATES[1]]] += 1
        rate = rates.most_common(1)[0][0]
    frames, total = [], 0
    for row, sound in enumerate(sounds):
        with _opened(sound, where(row)) as (own_rate, blocks):
            framer = Framer(own_rate, rate)
            frames.append(np.concatenate([*map(framer.feed, blocks), framer.feed([], last=True)]))
            total += len(frames[-1])
            if not len(frames[-1]):
                raise InputError("it has no samples")
            if total > MAX_TOTAL_SECONDS * FRAMES_A_SECOND:
                raise InputError(f"the sounds so far pass the limit of {MAX_TOTAL_SECONDS // 3600} hours")
    return Ragged.of(frames, np.float32), rate


def _located(sound: Any, folder: Path) -> Any:
    """A table's paths start at its folder, and may have been written on Windows."""
    if isinstance(sound, tuple):
        return sound
    name = str(sound or "").strip()
    places = [folder / name, folder / name.replace("\\", "/"), Path(name)]
    return next((place for place in places if os.path.isfile(place)), places[0])


@contextmanager
def _opened(sound: Any, place: str) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """The sample rate and the blocks of samples. Errors gain the place."""
    name = "the sound" if isinstance(sound, tuple) else sound
    try:
        if isinstance(sound, tuple):
            yield int(sound[1]), iter([sound[0]])
            return
        if not os.path.isfile(sound):
            raise InputError("there is no such file")
        with soundfile.SoundFile(sound) as file:
            if file.frames > MAX_SECONDS * file.samplerate:
                raise InputError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes")
            # libsndfile reads what there is of a file that was cut short, and says so only in its log.
            if (cut := _CUT_SHORT.search(file.extra_info)) and int(cut[2]) < int(cut[1]) < _UNKNOWN_SIZE:
                raise InputError("it is cut short")
            yield file.samplerate, file.blocks(_BLOCK_SAMPLES, dtype="float32")
    except (InputError, soundfile.LibsndfileError) as error:
        raise InputError(f"{place}: cannot use {name}: {getattr(error, 'error_string', error)}") from error


def _mono(samples: Any) -> np.ndarray:
    array = np.asarray(samples)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[1] > 64):
        raise InputError(
            f"samples are numbers of shape (time,) or (time, channels), not {array.dtype} {array.shape}"
        )
    scale = 2.0 ** (1 - 8 * min(array.itemsize, 4)) if array.dtype.kind == "i" else 1.0
    mono = (array.mean(axis=1) if array.ndim == 2 else array).astype(np.float32) * scale
    if not (np.abs(mono) < 1e10).all():
        raise InputError("some samples are not finite numbers")
    return mono


@cache
def _analysis(rate: int) -> tuple[np.ndarray, np.ndarray]:
    """A Hann window, and triangular filters of (frequencies, MELS), evenly spaced on the mel scale."""
    window = np.hanning(round(_WINDOW_SECONDS * rate))
    frequencies = np.fft.rfftfreq(1 << len(window).bit_length(), 1 / rate)
    # Resampling dims the top of the band, so the filters stop short of it.
    edges = 700 * np.expm1(np.linspace(np.log1p(20 / 700), np.log1p(0.46 * rate / 700), MELS + 2))
    filters = [np.interp(frequencies, edges[mel : mel + 3], [0, 1, 0]) for mel in range(MELS)]
    return (window / window.sum()).astype(np.float32), np.array(filters, np.float32).T

"""Samples of any type and number of channels, as one channel of floats from -1 to 1."""

from typing import Any

import numpy as np

from gatewise.errors import InputError

_MOST_CHANNELS = 64
# Floats may overshoot 1 a little; far more, and they are on some scale of integers.
_LOUDEST_FLOAT = 8
# 16 or 24 bits in the low end of 32 never pass this share of the range.
_QUIETEST_32_BITS = 2.0**-8
_AS_FLOATS = "divide them by their full scale, such as 32768, to give floats from -1 to 1"


class Mixer:
    """Takes the blocks of one sound. What only a longer stretch can show is checked from a second on."""

    def __init__(self, rate: int) -> None:
        self._rate, self._count, self._channels, self._type = rate, 0, 1, np.dtype(np.float32)
        self._peak = self._sum = self._energy = self._mixed_energy = 0.0

    def mono(self, samples: Any, last: bool) -> np.ndarray:
        array = _checked(samples)
        mono = np.zeros(0, np.float32)
        if len(array):
            floats = _as_floats(array)
            mono = floats.mean(axis=1) if floats.shape[1] > 1 else floats[:, 0]
            self._count, self._channels, self._type = self._count + len(mono), array.shape[1], array.dtype
            self._peak = max(self._peak, float(np.abs(floats).max()))
            self._sum += float(mono.sum())
            if self._channels > 1:
                self._energy += len(mono) * float(floats.var(axis=0).mean())
                self._mixed_energy += len(mono) * float(mono.var())
        if self._count and (last or self._count >= self._rate):
            self._check(last)
        return mono

    def _check(self, last: bool) -> None:
        # Unrelated channels keep one part in their number of the energy.
        if self._mixed_energy < self._energy / (4 * self._channels):
            raise InputError("its channels cancel each other, as when one is wired in reverse; keep only one")
        if self._type.kind == "u" and abs(self._sum) > self._count / 4:
            raise InputError(
                f"the samples are not centred in the range of {self._type}; centre and {_AS_FLOATS}"
            )
        # A stream may open with a long silence.
        if (
            last
            and self._type.kind in "iu"
            and self._type.itemsize == 4
            and 0 < self._peak <= _QUIETEST_32_BITS
        ):
            raise InputError(f"the samples use little of the range of {self._type}; {_AS_FLOATS}")


def _checked(samples: Any) -> np.ndarray:
    """(time, channels)."""
    try:
        array = np.asarray(samples)
    except ValueError as error:
        raise InputError("the channels differ in length") from error
    if array.ndim == 2 and array.shape[1] > _MOST_CHANNELS >= len(array):
        array = array.T
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or array.shape[1:] > (_MOST_CHANNELS,):
        raise InputError(
            f"samples are numbers of shape (time,) or (time, channels), not {array.dtype} {array.shape}"
        )
    return array[:, None] if array.ndim == 1 else array if array.size else np.zeros((0, 1))


def _as_floats(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise InputError("some samples are not finite numbers")
        if (peak := np.abs(array).max()) > _LOUDEST_FLOAT:
            raise InputError(f"the samples are floats that reach {peak:g}; {_AS_FLOATS}")
        return array.astype(np.float32, copy=False)
    if array.itemsize > 4 and array.any():
        raise InputError(
            f"whole numbers in a list or of type {array.dtype} do not say how loud they are; "
            f"give them in their own type, such as int16, or {_AS_FLOATS}"
        )
    return array.astype(np.float32) * np.float32(2.0 ** (1 - 8 * array.itemsize)) - (array.dtype.kind == "u")

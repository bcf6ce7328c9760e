"""Random noise and changes of tone, as power in the mel bands, where sounds mix by adding."""

from functools import cache

import numpy as np

from gatewise.data.signal.audio import FRAMES_A_SECOND, MELS, Framer

_BANDS = np.linspace(0, 1, MELS, dtype=np.float32)
_RIPPLES = np.cos(np.pi * np.arange(1, 7)[:, None] * _BANDS) / np.arange(1, 7)[:, None]


def from_decibels(decibels: float | np.ndarray) -> np.ndarray:
    return np.exp(np.asarray(decibels * np.log(10) / 10, np.float32))


def random_tone(rng: np.random.Generator, decibels: float) -> np.ndarray:
    """A smooth gain for each band, as of a microphone or a room."""
    return from_decibels(decibels * rng.normal(size=len(_RIPPLES)) @ _RIPPLES)


def random_noise(rng: np.random.Generator, frames: int, rate: int) -> np.ndarray:
    """(frames, MELS) with a power of about 1: hiss, rumble or hum, which may swell and rattle."""
    white = _white_noise(rate)
    noise = white.take(rng.integers(len(white)) + np.arange(frames), axis=0, mode="wrap")
    noise *= random_tone(rng, 5) * from_decibels(rng.uniform(-35, 8) * _BANDS ** rng.uniform(0.4, 1.2))
    if rng.random() < 0.5:
        centres, heights = rng.random((2, rng.integers(1, 6), 1))
        peaks = from_decibels(15 * heights) * np.exp(-np.square((_BANDS - centres**2) * MELS))
        noise += peaks.sum(axis=0) * noise.mean(axis=0)
    seconds = np.arange(frames)[:, None] / FRAMES_A_SECOND
    cycles = np.exp(rng.uniform(np.log(0.2), np.log(30), 3)) * seconds + rng.random(3)
    swell = np.sin(2 * np.pi * cycles) @ rng.exponential(1.2, 3)
    noise *= from_decibels(swell)[:, None]
    return noise / noise.sum(axis=1).mean()


def random_patches(rng: np.random.Generator, frames: int) -> np.ndarray:
    """(frames, MELS) gains that come and go in small patches, as in bubbling or rustling."""
    steps, bands = np.arange(frames) // rng.integers(3, 20), np.arange(MELS) // rng.integers(1, 5)
    patches = rng.normal(size=(steps[-1] + 1, bands[-1] + 1))[steps][:, bands]
    return from_decibels(rng.uniform(0, 3.5) * patches + rng.uniform(0, 3) * rng.normal(size=MELS))


def random_burst(rng: np.random.Generator, frames: int, rate: int) -> np.ndarray:
    """(frames, MELS) with a peak power of about 1: a click, knock or gust somewhere in silence."""
    offsets = np.arange(frames) - rng.integers(frames)
    rise, fall = np.exp(rng.uniform(-1, 2.5, 2))
    envelope = np.exp(np.minimum(offsets / rise, -offsets / fall).clip(min=-40), dtype=np.float32)
    return random_noise(rng, frames, rate) * envelope[:, None]


@cache
def _white_noise(rate: int) -> np.ndarray:
    """Frames of real samples, since narrow bands flicker more than wide ones."""
    samples = np.random.default_rng(0).uniform(-1, 1, 20 * rate).astype(np.float32)
    power = np.exp(Framer(rate, rate).feed(samples))
    return power / power.mean(axis=0)

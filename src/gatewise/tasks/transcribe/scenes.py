"""Training sounds as a microphone that stays open would hear them: several in a row, with pauses and noise.

On clips alone, CTC learns that every sound holds a word, and a one-way network guesses it at the first step.
So training also gets windows, the only frames at which it may write a token.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND, MELS, POWER_FLOOR
from gatewise.data.text.tokens import Vocabulary
from gatewise.tasks.transcribe.features import (
    RESPONSE_FRAMES,
    SpeechBatch,
    SpeechExamples,
    fewest_steps,
    loud_spans,
    with_tail,
)
from gatewise.tasks.transcribe.noise import (
    from_decibels,
    random_burst,
    random_noise,
    random_patches,
    random_tone,
)

_SCENE_FRAMES = 3 * FRAMES_A_SECOND
_MOST_IN_A_SCENE = 3
_MEAN_PAUSE_FRAMES = 35
# Weak consonants lie outside the loud part of a word.
_MARGIN_FRAMES = np.array([-12, 18])


class Scene(NamedTuple):
    frames: np.ndarray  # (frames, MELS)
    tokens: np.ndarray
    windows: np.ndarray  # (steps,), true where a token may be written
    candidates: np.ndarray  # (steps, vocabulary), true for the tokens of the sound that is being spoken


@dataclass(frozen=True)
class SceneMaker:
    """`strength` scales all that is random: 1 is usual, and 0 leaves each sound alone and as it is."""

    sounds: SpeechExamples
    vocabulary: Vocabulary
    rate: int
    is_causal: bool
    strength: float

    def batch(self, rows: np.ndarray, rng: np.random.Generator) -> SpeechBatch:
        frames, tokens, windows, candidates = (
            Ragged.of(part, part[0].dtype) for part in zip(*self.scenes(rows, rng), strict=True)
        )
        return SpeechBatch(
            frames.padded(),
            frames.lengths,
            tokens.values,
            tokens.lengths,
            windows.padded(),
            candidates.padded(),
        )

    def scenes(self, rows: np.ndarray, rng: np.random.Generator) -> list[Scene]:
        """Each of these sounds once, and one scene without speech."""
        if not self.strength:
            return [self._scene(group, rng) for group in rows[:, None]]
        each = np.clip(_SCENE_FRAMES // self.sounds.frames.lengths[rows].max(), 1, _MOST_IN_A_SCENE)
        groups = np.array_split(rng.permutation(rows), -(-len(rows) // each))
        return [self._scene(group, rng) for group in (*groups, rows[:0])]

    def _scene(self, rows: np.ndarray, rng: np.random.Generator) -> Scene:
        pieces, spans = [self._pause(rng)], []
        for row in rows:
            sound, span = self._varied(row, rng)
            spans.append(span + sum(map(len, pieces)))
            pieces += [sound, self._pause(rng)]
        if not len(rows):
            pieces.append(np.zeros((rng.integers(_SCENE_FRAMES // 4, _SCENE_FRAMES), MELS), np.float32))
        power = np.concatenate(pieces)
        if self.strength:
            power += self._surroundings(power, rng)
        return self._labelled(power, rows, spans)

    def _labelled(self, power: np.ndarray, rows: np.ndarray, spans: list[np.ndarray]) -> Scene:
        stride, needed = self.sounds.stride, self._fewest_steps[rows]
        steps = with_tail(len(power), self.sounds.tail, stride) // stride
        windows = np.zeros(steps + needed.sum(), bool)
        candidates = np.zeros((len(windows), len(self.vocabulary)), bool)
        response, free = self.is_causal * RESPONSE_FRAMES // stride, 0
        for row, span, room in zip(rows, spans, needed, strict=True):
            if not room:
                continue
            (start, end), tokens = span // stride, self._transcripts[row]
            # A one-way network must first hear a token's share of the speech.
            lead = self.is_causal * (end - start) // len(tokens)
            close = end + 1 + response
            # Sounds that were sped up or put close together still get the steps that they need.
            opening = max(free, min(start + lead, close - room))
            free = opening + room
            windows[opening : max(close, free)] = True
            candidates[start + lead // 3 : close - response // 3, tokens] = True
        steps = max(steps, free)
        frames = np.zeros((steps * stride, MELS), np.float32)
        frames[: len(power)] = power
        said = np.concatenate([np.zeros(0, np.int64), *(self._transcripts[row] for row in rows)])
        return Scene(np.log(frames + POWER_FLOOR), said, windows[:steps], candidates[:steps])

    def _pause(self, rng: np.random.Generator) -> np.ndarray:
        is_there = self.strength and rng.random() < 0.75
        return np.zeros((int(rng.exponential(_MEAN_PAUSE_FRAMES)) if is_there else 0, MELS), np.float32)

    def _varied(self, row: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A sound's power as another speaker, room and microphone would give it, and its loud span."""
        start, length = self.sounds.frames.starts[row], self.sounds.frames.lengths[row]
        frames, span, strength = (
            self.sounds.frames.values[start : start + length],
            self._spans[row],
            self.strength,
        )
        if not strength:
            return _power(frames), span
        first, last = 0, length
        if self.sounds.tokens.lengths[row] == 1:
            first, last = (span + _MARGIN_FRAMES * (1 + rng.exponential(0.7, 2))).clip(0, length).astype(int)
        speed = np.exp(0.25 * strength * rng.uniform(-1, 1))
        sources = np.arange(first, last, speed).astype(np.int64).clip(max=length - 1)
        # A longer or shorter vocal tract moves the formants.
        shifts = 1.5 * strength * (rng.uniform(-1, 1) + rng.uniform(-0.7, 0.7, 4))
        bands = np.arange(MELS)
        places = (bands + np.interp(bands, np.linspace(0, MELS, 4), shifts * [0.5, 1, 1, 1])).clip(
            0, MELS - 1
        )
        warp = (1 - np.abs(bands[:, None] - places)).clip(min=0).astype(np.float32)
        power = _power(frames[sources] @ warp)
        power *= random_tone(rng, 3 * strength) * from_decibels(strength * rng.uniform(-14, 8))
        if rng.random() < 0.5:
            power[:, np.abs(bands - rng.integers(MELS)) < 4 * strength * rng.random()] *= from_decibels(-20)
        if rng.random() < 0.3 * strength:
            power = _echoing(power, rng)
        return power, ((span - first) / speed).astype(np.int64)

    def _surroundings(self, speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What else the microphone picks up. Without speech, it may be louder than speech is."""
        count, level = len(speech), speech.sum(axis=1).max()
        loudest = -12 / min(self.strength, 1) ** 0.5 if level else 5
        level = level or self._usual_level
        sounds = np.zeros_like(speech)
        if rng.random() < 0.7:
            sounds = self._noise(count, rng) * level * from_decibels(rng.uniform(loudest - 40, loudest))
            if rng.random() < 0.3:
                sounds[slice(*np.sort(rng.integers(count, size=2)))] = 0
        for _ in range(rng.poisson(0.7)):
            burst = random_burst(rng, count, self.rate)
            sounds += burst * level * from_decibels(rng.uniform(loudest - 20, loudest + 3))
        return sounds

    def _noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if not len(self._background) or rng.random() < 0.5:
            noise = random_noise(rng, count, self.rate)
            # A model that is left running also meets the sounds of a busy room.
            return (
                self._busier(noise, rng) if self.is_causal and rng.random() < 0.6 * self.strength else noise
            )
        places = rng.integers(len(self._background)) + np.arange(count)
        noise = _power(self._background.take(places, axis=0, mode="wrap"))
        return noise / (noise.sum(axis=1).max() + POWER_FLOOR)

    def _busier(self, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """With patches, and with far voices that barely rise above it: several sounds at once, backwards."""
        noise = noise * random_patches(rng, len(noise))
        values = self.sounds.frames.values
        places = rng.integers(len(values), size=(rng.integers(1, 5), 1)) - np.arange(len(noise))
        voices = _echoing(_power(values.take(places, axis=0, mode="wrap")).sum(axis=0), rng)
        voices *= random_tone(rng, 5)
        peak = from_decibels(rng.uniform(-8, 5))
        voices *= peak / (voices.sum(axis=1).max() + POWER_FLOOR)
        return (noise / noise.sum(axis=1).mean() + voices) / (1 + peak)

    @cached_property
    def _transcripts(self) -> list[np.ndarray]:
        """Where words are spelt, a space ends each transcript, so that a stream knows its last word to be
        whole."""
        space = self.vocabulary.encode([" "]).values
        return [np.append(own, space) if len(own) else own for own in self.sounds.tokens.split()]

    @cached_property
    def _fewest_steps(self) -> np.ndarray:
        """With a blank after the last token, which the next sound may repeat."""
        steps = fewest_steps(Ragged.of(self._transcripts))
        return steps + (steps > 0)

    @cached_property
    def _spans(self) -> np.ndarray:
        return loud_spans(self.sounds.frames)

    @cached_property
    def _background(self) -> np.ndarray:
        """The frames of the sounds in which nothing is to be heard."""
        return self.sounds.frames.take(np.flatnonzero(self.sounds.tokens.lengths == 0)).values

    @cached_property
    def _usual_level(self) -> np.float32:
        spoken = self.sounds.frames.take(np.flatnonzero(self.sounds.tokens.lengths)[:200]).split()
        return np.median(
            [np.exp(sound).sum(axis=1).max() for sound in spoken or [np.zeros((1, 1), np.float32)]]
        )


def _power(frames: np.ndarray) -> np.ndarray:
    return (np.exp(frames) - POWER_FLOOR).clip(min=0)


def _echoing(power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With a room's reverberation, which dies away in 0.2 to 0.7 seconds."""
    decay = from_decibels(-60 / rng.uniform(20, 70))
    echo = power * (1 - decay) * from_decibels(rng.uniform(-15, 0))
    # Doubling the reach each time sums the decaying copies in few steps.
    for reach in 2 ** np.arange(6):
        echo[reach:] += echo[:-reach] * decay ** int(reach)
    return power + echo

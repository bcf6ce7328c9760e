"""Sounds and transcripts as the transcriber's network reads them. Axes: T frames, S steps, B sounds."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND, MELS, POWER_FLOOR, check_model_rate
from gatewise.data.table.table import Table
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.signal.features import SOUND_STRIDE

#: The frames that a one-way network has, after the end of speech, to write the last token.
RESPONSE_FRAMES = 30
#: Higher coefficients follow a voice's pitch more than its words.
CEPSTRA = 26
SILENCE = np.log(np.float32(POWER_FLOOR))
_BACKGROUND_PIECE_FRAMES = 2 * FRAMES_A_SECOND


class SpeechSchema(TypedDict):
    """Models of format 1 lack the last three."""

    layout: dict[str, Any]
    target: str | None
    vocabulary: dict[str, Any]
    #: The frames in a step.
    stride: int
    #: The cepstral coefficients that the network takes of each frame, if not its bands as they are.
    cepstra: NotRequired[int]
    #: The frames of silence that are added after each sound.
    tail: NotRequired[int]
    #: The seconds by which the network usually writes a word after its middle.
    delay: NotRequired[float]


def check_schema(schema: SpeechSchema) -> None:
    check_model_rate(schema["layout"]["rate"])
    check_within("number of channels", schema["layout"]["channels"], MELS, MELS)
    check_within("stride", schema["stride"], 1, SOUND_STRIDE)
    check_within("number of cepstra", schema.get("cepstra", MELS), 1, MELS)
    check_within("tail", schema.get("tail", 0), 0, FRAMES_A_SECOND)
    if not np.isfinite(schema.get("delay", 0)):
        raise ValueError("its delay is not a finite number")


def with_tail(frames: Any, tail: int, stride: int) -> Any:
    """A number of frames, or several, with a tail of silence that ends on a whole step."""
    return frames + tail + -(frames + tail) % stride if tail else frames


class SpeechBatch(NamedTuple):
    """NumPy arrays, or the same as tensors. Only training has the last two, which `Scene` explains."""

    frames: Any  # (T, B, MELS)
    lengths: Any  # (B,)
    tokens: Any  # all the transcripts, end to end
    token_counts: Any  # (B,)
    windows: Any = None  # (S, B)
    candidates: Any = None  # (S, B, vocabulary)


@dataclass(frozen=True)
class SpeechExamples:
    frames: Ragged
    tokens: Ragged
    stride: int
    tail: int

    @classmethod
    def of(cls, frames: Ragged, tokens: Ragged | None, schema: SpeechSchema) -> "SpeechExamples":
        tokens = Ragged.of([[]] * len(frames)) if tokens is None else tokens
        return cls(frames, tokens, schema["stride"], schema.get("tail", 0))

    @property
    def lengths(self) -> np.ndarray:
        return with_tail(self.frames.lengths, self.tail, self.stride)

    def take(self, rows: np.ndarray) -> "SpeechExamples":
        return replace(self, frames=self.frames.take(rows), tokens=self.tokens.take(rows))

    def batch(self, rows: np.ndarray) -> SpeechBatch:
        taken = self.take(rows)
        padded = np.full((taken.lengths.max(), len(rows), MELS), SILENCE)
        padded[taken.frames.steps, taken.frames.rows] = taken.frames.values
        return SpeechBatch(padded, taken.lengths, taken.tokens.values, taken.tokens.lengths)

    def with_background_cut(self) -> "SpeechExamples":
        """A long sound without words becomes several short ones, so that every epoch mixes them in."""
        lengths = self.frames.lengths
        pieces = np.where(self.tokens.lengths > 0, 1, -(-lengths // _BACKGROUND_PIECE_FRAMES))
        cut = np.repeat(lengths // pieces, pieces)
        cut[np.cumsum(pieces) - 1] += lengths % pieces
        tokens = Ragged(self.tokens.values, np.repeat(self.tokens.lengths, pieces))
        return replace(self, frames=Ragged(self.frames.values, cut), tokens=tokens)


def fewest_steps(tokens: Ragged) -> np.ndarray:
    """CTC needs a step for each token, and a blank between repeated ones."""
    is_repeat = (tokens.values == np.roll(tokens.values, 1)) & (tokens.steps > 0)
    return tokens.lengths + np.bincount(tokens.rows[is_repeat], minlength=len(tokens))


def widest_stride(frames: Ragged, tokens: Ragged, table: Table) -> int:
    """The most frames in a step that leave each transcript the steps that it needs."""
    needed = fewest_steps(tokens)
    for stride in range(SOUND_STRIDE, 0, -1):
        is_short = -(-frames.lengths // stride) < needed
        if not is_short.any():
            return stride
    row = int(is_short.argmax())
    raise InputError(
        f"{table.where(row)}: the transcript needs {needed[row]} frames, and its sound has only "
        f"{frames.lengths[row]}; correct it or remove the row"
    )


def loud_spans(frames: Ragged) -> np.ndarray:
    """(sounds, 2): the frames between which nearly all of each sound's rise above its background lies."""
    spans = np.stack([np.zeros_like(frames.lengths), frames.lengths], axis=1)
    for span, sound in zip(spans, frames.split(), strict=True):
        amplitude = np.sqrt(np.exp(sound).sum(axis=1))
        rise = np.cumsum((amplitude - 2 * np.quantile(amplitude, 0.1)).clip(min=0))
        if rise[-1]:
            span[:] = np.searchsorted(rise, rise[-1] * np.array([0.02, 0.97]))
    return spans

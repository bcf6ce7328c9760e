"""`gatewise.Transcriber`: sound to text with connectionist temporal classification (Graves et al. 2006)."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.capture.torch.chains import to_model
from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND, MELS
from gatewise.data.signal.signals import Signals, read_signals
from gatewise.data.splitting import hold_out
from gatewise.data.table import columns
from gatewise.data.table.table import Table
from gatewise.data.text.texts import texts_of
from gatewise.data.text.tokens import END, Vocabulary, count_tokens, learn_vocabulary, vocabulary_of
from gatewise.errors import InputError
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.layers import dropout
from gatewise.tasks.scores import error_rate
from gatewise.tasks.settings import TranscriberSettings
from gatewise.tasks.signal.network import FEWEST_HELD_OUT, MAX_SCALED, SOUND_STRIDE, SignalEncoder
from gatewise.tasks.transcribe.listener import Listener, collapsed
from gatewise.training.objective import Loss, Network, Objective, Plan, epochs_for, in_batches

log = logging.getLogger("gatewise")

_TRANSCRIPT_NAMES = ({"text", "transcript", "transcription", "sentence", "نص", "النص"}, {"target", "label"})
# Whole words are the tokens only if each was said at least this often.
_FEWEST_USES_OF_A_WORD = 10


class SpeechBatch(NamedTuple):
    frames: Tensor  # (T, B, MELS)
    lengths: Tensor  # (B,)
    tokens: Tensor  # all the transcripts, end to end
    token_counts: Tensor  # (B,)


@dataclass(frozen=True)
class SpeechExamples:
    frames: Ragged
    tokens: Ragged

    @property
    def lengths(self) -> np.ndarray:
        return self.frames.lengths

    def take(self, rows: np.ndarray) -> "SpeechExamples":
        return SpeechExamples(self.frames.take(rows), self.tokens.take(rows))

    def batch(self, rows: np.ndarray) -> SpeechBatch:
        frames, tokens = self.frames.take(rows), self.tokens.take(rows)
        return SpeechBatch(
            *map(torch.as_tensor, (frames.padded(), frames.lengths, tokens.values, tokens.lengths))
        )


class SpeechNetwork(Network):
    def __init__(self, schema: dict[str, Any], vocabulary_size: int, settings: Any) -> None:
        super().__init__()
        self.encoder = SignalEncoder(
            schema["layout"], schema["stride"], settings, not settings.unidirectional
        )
        self.output = nn.Linear(self.encoder.recurrent.output_size, vocabulary_size)

    def forward(self, batch: SpeechBatch) -> tuple[Tensor, Tensor]:
        """The scores of the blank and of each token, (steps, B, vocabulary), and the steps of each row."""
        states, steps = self.encoder(batch.frames, batch.lengths)
        return self.output(dropout(states, self.encoder.noise, self.training)), steps

    def loss(self, batch: SpeechBatch) -> Loss:
        scores, steps = self(batch)
        # A sound that was sped up may have become too short for its transcript; it then counts for nothing.
        total = functional.ctc_loss(
            scores.float().log_softmax(2),
            batch.tokens,
            steps,
            batch.token_counts,
            END,
            "sum",
            zero_infinity=True,
        )
        return Loss(total, batch.token_counts.clamp(min=1).sum().item())


class _Stacked(nn.Module):
    """Scales a step of stacked frames, as `SignalEncoder` does before it stacks them."""

    def __init__(self, encoder: SignalEncoder) -> None:
        super().__init__()
        self.mean = nn.Buffer(encoder.scaling.mean.repeat(encoder.stride))
        self.deviation = nn.Buffer(encoder.scaling.deviation.repeat(encoder.stride))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.deviation).clamp(-MAX_SCALED, MAX_SCALED)


class Transcriber(Estimator):
    """model = Transcriber().fit("train.csv")     # a table of paths and transcripts; or fit(paths, texts)

    model.predict(["call.wav"])       # ["two"]; a sound may also be (samples, rate)
    model.evaluate("test.csv")        # {"wer": ..., "cer": ...}
    """

    kind, settings_type = "transcriber", TranscriberSettings

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["vocabulary"])

    def listener(self, rate: int) -> Listener:
        """Transcribes sound of this sample rate block by block. It needs a unidirectional model."""
        return Listener(
            self.causal_network(), self.schema, self.network.encoder.scaling.mean.numpy(force=True), rate
        )

    def causal_network(self) -> Model:
        """From `stride` log-mel frames, end to end, to the scores of the blank and of each token."""
        encoder = self.network.encoder
        if not self.settings.unidirectional:
            raise UnsupportedError(
                "this Transcriber reads each sound in both directions; train with --unidirectional to stream"
            )
        chain = [_Stacked(encoder), encoder.entry, nn.GELU(), encoder.recurrent, self.network.output]
        return to_model(chain, encoder.stride * MELS)

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        signals, texts = self._read_transcribed(data, targets, self.settings)
        if not any(texts):
            raise InputError(f"every transcript in {signals.table.source} is empty")
        is_closed = min(count_tokens(texts, "word").values()) >= _FEWEST_USES_OF_A_WORD
        count = len(texts)
        settings = self.settings.filled(
            unit="word" if is_closed else "char", batch_size=int(np.clip(count // 40, 4, 32))
        )
        self.settings = settings.filled(epochs=epochs_for(4000, count, settings.batch_size, 20, 300))
        self.schema = {
            "layout": signals.layout,
            "target": columns.name_of(signals.table, next(iter(signals.targets), None)),
            "vocabulary": learn_vocabulary(texts, settings.unit, 512 if settings.unit == "subword" else None),
        }
        examples = SpeechExamples(signals.frames, self.vocabulary.encode(texts))
        self.schema["stride"] = _widest_stride(examples, signals.table)
        log.info(
            "%s sounds, %.1f minutes, as %ss",
            f"{count:,}",
            len(signals.frames.values) / FRAMES_A_SECOND / 60,
            settings.unit,
        )
        held = hold_out(range(count), None, rng, FEWEST_HELD_OUT, 500) & (valid is None)
        training, network = examples.take(np.flatnonzero(~held)), self._build()
        network.encoder.scaling.measure(training.frames.values)
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        return Objective(
            network, training, validation, settings.batch_size, self._validation_scores, Plan("cer")
        )

    def _build(self) -> SpeechNetwork:
        return SpeechNetwork(self.schema, len(self.vocabulary), self.settings)

    def _read_transcribed(self, data: Any, given: Any, chosen: Any) -> tuple[Signals, list[str]]:
        def find_transcripts(table: Table, taken: list[int | None]) -> list[int]:
            if given is not None:
                return []
            column = columns.find(table, chosen.target, self.schema.get("target"), _TRANSCRIPT_NAMES, *taken)
            return [
                columns.only(
                    table,
                    columns.others(table, *taken) if column is None else [column],
                    "transcripts",
                    "--target",
                )
            ]

        signals = read_signals(
            data, self._reading(chosen), self.schema.get("layout", {}), find_transcripts, "transcript"
        )
        if not signals.layout.get("rate"):
            raise InputError("a Transcriber takes sound: paths to files, or (samples, rate) for each")
        if given is None:
            texts = texts_of(signals.table, signals.targets[0])
        else:
            texts = texts_of(Table.from_columns({"sounds": signals.table.positions, "transcripts": given}), 1)
        return signals, [" ".join(normalize("NFC", text).split()) for text in texts.to_list()]

    def _examples(self, data: Any, targets: Any, chosen: Any) -> SpeechExamples:
        signals, texts = self._read_transcribed(data, targets, chosen)
        return SpeechExamples(signals.frames, self.vocabulary.encode(texts))

    def _transcripts(self, frames: Ragged) -> list[str]:
        """The likeliest token at each step, without blanks and repeats."""
        texts = [""] * len(frames)
        for rows, batch in in_batches(SpeechExamples(frames, Ragged.of([[]] * len(frames)))):
            scores, steps = self.network(batch)
            for row, best, count in zip(rows, scores.argmax(2).T.tolist(), steps.tolist(), strict=True):
                texts[row] = collapsed(best[:count], self.vocabulary)
        return texts

    def _validation_scores(self, examples: SpeechExamples) -> dict[str, float]:
        return _error_rates(
            list(map(self.vocabulary.decode, examples.tokens.split())), self._transcripts(examples.frames)
        )

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        signals, texts = self._read_transcribed(data, targets, chosen)
        return _error_rates(texts, self._transcripts(signals.frames))

    def _predictions(self, data: Any, chosen: Any) -> list[str]:
        return self._transcripts(read_signals(data, self._reading(chosen), self.schema["layout"]).frames)

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        signals = read_signals(data, self._reading(chosen), self.schema["layout"])
        yield signals.table.with_columns({"prediction": self._transcripts(signals.frames)})


def _error_rates(truth: list[str], outputs: list[str]) -> dict[str, float]:
    return {
        "wer": error_rate([[text.split()] for text in truth], [text.split() for text in outputs]),
        "cer": error_rate([[text] for text in truth], outputs),
    }


def _widest_stride(examples: SpeechExamples, table: Table) -> int:
    """The most frames in a step that leave a step for each token, and a blank between repeated ones."""
    tokens = examples.tokens
    is_repeat = (tokens.values == np.roll(tokens.values, 1)) & (tokens.steps > 0)
    needed = tokens.lengths + np.bincount(tokens.rows[is_repeat], minlength=len(tokens))
    for stride in range(SOUND_STRIDE, 0, -1):
        is_short = -(-examples.lengths // stride) < needed
        if not is_short.any():
            return stride
    row = int(is_short.argmax())
    raise InputError(
        f"{table.where(row)}: the transcript needs {needed[row]} frames, and its sound has only "
        f"{examples.lengths[row]}; correct it or remove the row"
    )

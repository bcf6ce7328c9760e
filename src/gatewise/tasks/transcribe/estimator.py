"""`gatewise.Transcriber`: sound to words and their times."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from gatewise.data.options import Data
from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND
from gatewise.data.signal.signals import Signals, read_signals
from gatewise.data.splitting import hold_out
from gatewise.data.table import columns
from gatewise.data.table.table import Table
from gatewise.data.text.texts import texts_of
from gatewise.data.text.tokens import (
    Vocabulary,
    count_tokens,
    extended_vocabulary,
    learn_vocabulary,
    vocabulary_of,
)
from gatewise.errors import InputError
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.results import Results
from gatewise.tasks.settings import TranscriberSettings
from gatewise.tasks.signal.features import FEWEST_HELD_OUT
from gatewise.tasks.transcribe import decoding, features
from gatewise.tasks.transcribe.decoding import Word, transcript
from gatewise.tasks.transcribe.features import SpeechExamples, SpeechSchema
from gatewise.tasks.transcribe.listener import Listener

if TYPE_CHECKING:
    from gatewise.tasks.transcribe.network import SpeechNetwork
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")

_TRANSCRIPT_NAMES = ({"text", "transcript", "transcription", "sentence", "نص", "النص"}, {"target", "label"})
# The usual labels of keyword data for sounds in which nothing is to be heard.
_NO_WORDS = ("_background_noise_", "_silence_", "_unknown_")
# Whole words are the tokens only if each was said at least this often.
_FEWEST_USES_OF_A_WORD = 10
_SOUNDS_TO_MEASURE = 300


class Transcriber(Estimator[TranscriberSettings, SpeechSchema]):
    """Writes down the words in a sound. `options` are those of `gatewise train transcribe`.

    Example:
        model = Transcriber().fit("train.csv")  # a table of paths and transcripts; or fit(paths, texts)
        model.predict(["call.wav"])             # ["two"]; a sound may also be (samples, rate)
        model.evaluate("test.csv")              # {"wer": ..., "cer": ...}
    """

    kind, settings_type, main_score = "transcriber", TranscriberSettings, "-wer"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["vocabulary"])

    def listener(self, rate: int) -> Listener:
        """Hears sound of this sample `rate` block by block. It needs a unidirectional model.

        Example:
            words = model.listener(16000).hear(block)
        """
        mean_frame = self.network.encoder.scaling.mean.numpy(force=True)
        return Listener(self.causal_network(), self.schema, mean_frame, rate)

    def causal_network(self) -> Model:
        """From `stride` log-mel frames, end to end, to the scores of the blank and of each token.

        Example:
            stream = gatewise.Stream(model.causal_network())
        """
        if not self.settings.unidirectional:
            raise UnsupportedError(
                "this Transcriber reads each sound in both directions; train with --unidirectional to stream"
            )
        return self.network.causal()

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        from gatewise.tasks.transcribe.network import SceneObjective
        from gatewise.tasks.transcribe.scenes import SceneMaker
        from gatewise.training.objective import Plan, epochs_for

        signals, texts = self._read_transcribed(data, targets, self.settings)
        examples = self._learn_schema(signals, texts)
        minutes = len(signals.frames.values) / FRAMES_A_SECOND / 60
        log.info("%s sounds, %.1f minutes, as %ss", f"{len(texts):,}", minutes, self.settings.unit)
        held = hold_out(range(len(texts)), None, rng, FEWEST_HELD_OUT, 500) & (valid is None)
        training = examples.take(np.flatnonzero(~held)).with_background_cut()
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        count = len(training.frames)
        batch_size = self.settings.batch_size or int(np.clip(count // 36, 4, 32))
        settings = self.settings = self.settings.filled(
            batch_size=batch_size, epochs=epochs_for(2500, count, batch_size, 20, 300)
        )
        strength = min(settings.dropout / TranscriberSettings.dropout, 1.5)
        scenes = SceneMaker(
            training, self.vocabulary, signals.layout["rate"], settings.unidirectional, strength
        )
        network, sample = self._build(), rng.permutation(count)[:_SOUNDS_TO_MEASURE]
        network.measure(np.concatenate([scene.frames for scene in scenes.scenes(sample, rng)]))
        return SceneObjective(
            network,
            training,
            validation,
            batch_size,
            lambda examples: decoding.error_rates(*self._actual_and_predicted(examples)),
            Plan("cer"),
            scenes=scenes,
            when_trained=lambda: self._measure_delay(training.take(sample)),
        )

    def _learn_schema(self, signals: Signals, texts: list[str]) -> SpeechExamples:
        if not any(texts):
            raise InputError(f"every transcript in {signals.table.source} is empty")
        earlier = self._earlier.schema if self._earlier else None
        is_closed = min(count_tokens(texts, "word").values()) >= _FEWEST_USES_OF_A_WORD
        self.settings = self.settings.filled(unit="word" if is_closed else "char")
        unit = str(self.settings.unit)
        learnt = learn_vocabulary([*texts, " "], unit, 512 if unit == "subword" else None)
        vocabulary = extended_vocabulary(earlier["vocabulary"] if earlier else None, learnt)
        tokens = vocabulary_of(vocabulary).encode(texts)
        stride = features.widest_stride(signals.frames, tokens, signals.table)
        self.schema = {
            "layout": signals.layout,
            "target": columns.name_of(signals.table, next(iter(signals.targets), None)),
            "vocabulary": vocabulary,
            "stride": earlier["stride"] if earlier else stride,
            "tail": features.RESPONSE_FRAMES,
        }
        if cepstra := earlier.get("cepstra") if earlier else features.CEPSTRA:
            self.schema["cepstra"] = cepstra
        return SpeechExamples.of(signals.frames, tokens, self.schema)

    def _measure_delay(self, examples: SpeechExamples) -> None:
        middles = features.loud_spans(examples.frames).mean(axis=1) / FRAMES_A_SECOND
        heard = zip(self._words(examples.frames), middles, strict=True)
        delays = [(words[0].time + words[-1].time) / 2 - middle for words, middle in heard if words]
        self.schema["delay"] = round(float(np.median(delays or [0])), 2)

    def _check_schema(self) -> None:
        features.check_schema(self.schema)

    def _build(self) -> "SpeechNetwork":
        from gatewise.tasks.transcribe.network import SpeechNetwork

        return SpeechNetwork(self.schema, len(self.vocabulary), self.settings)

    def _read_transcribed(
        self, data: Data, given: Any, chosen: TranscriberSettings
    ) -> tuple[Signals, list[str]]:
        schema = (self._earlier or self).schema

        def find_transcripts(table: Table, taken: list[int | None]) -> list[int]:
            if given is not None:
                return []
            column = columns.find(table, chosen.target, schema.get("target"), _TRANSCRIPT_NAMES, *taken)
            found = columns.others(table, *taken) if column is None else [column]
            return [columns.only(table, found, "transcripts", "--target")]

        signals = read_signals(
            data, self._reading(chosen), schema.get("layout", {}), find_transcripts, "transcript"
        )
        if not signals.layout.get("rate"):
            raise InputError("a Transcriber takes sound: paths to files, or (samples, rate) for each")
        if given is None:
            cells = texts_of(signals.table, signals.targets[0])
        else:
            cells = texts_of(Table.from_columns({"sounds": signals.table.positions, "transcripts": given}), 1)
        texts = (" ".join(normalize("NFC", text).split()) for text in cells.to_list())
        # A model of format 1 may have learnt such a label as a word.
        unspoken = set(_NO_WORDS) - set(schema.get("vocabulary", {}).get("tokens", []))
        return signals, ["" if text in unspoken else text for text in texts]

    def _examples(self, data: Data, targets: Data, chosen: TranscriberSettings) -> SpeechExamples:
        signals, texts = self._read_transcribed(data, targets, chosen)
        return SpeechExamples.of(signals.frames, self.vocabulary.encode(texts), self.schema)

    def _words(self, frames: Ragged) -> list[list[Word]]:
        examples = SpeechExamples.of(frames, None, self.schema)
        return decoding.heard_words(self._runner, examples, self.schema, self.vocabulary)

    def _actual_and_predicted(self, examples: SpeechExamples) -> tuple[list[str], list[str]]:
        actual = list(map(self.vocabulary.decode, examples.tokens.split()))
        return actual, list(map(transcript, self._words(examples.frames)))

    def _against_guessing(self, examples: SpeechExamples) -> Comparison:
        return decoding.against_guessing(*self._actual_and_predicted(examples), self.settings.unit == "word")

    def _results(self, data: Data, targets: Data, chosen: TranscriberSettings) -> Results:
        """A sound's error is its character error rate, and its confidence that of its least sure word."""
        signals, actual = self._read_transcribed(data, targets, chosen)
        heard = self._words(signals.frames)
        predicted = list(map(transcript, heard))
        added: dict[str, Any] = {
            "actual": actual,
            "prediction": predicted,
            "word_errors": decoding.edits(actual, predicted, True),
        }
        return Results(
            scores=decoding.error_rates(actual, predicted),
            examples=SpeechExamples.of(signals.frames, self.vocabulary.encode(actual), self.schema),
            inputs=list(map(signals.table.where, range(len(actual)))),
            actual=actual,
            predicted=predicted,
            errors=decoding.edits(actual, predicted, False) / np.maximum(list(map(len, actual)), 1),
            table=lambda: signals.table.with_columns(added),
            confidences=np.array([min((word.probability for word in own), default=1.0) for own in heard]),
        )

    def _heard(self, data: Data, chosen: TranscriberSettings) -> tuple[Table, list[list[Word]]]:
        signals = read_signals(data, self._reading(chosen), self.schema["layout"])
        return signals.table, self._words(signals.frames)

    def _predictions(self, data: Data, chosen: TranscriberSettings) -> list[str] | list[list[Word]]:
        _, heard = self._heard(data, chosen)
        return heard if chosen.word_times else list(map(transcript, heard))

    def _tables(self, data: Data, chosen: TranscriberSettings) -> Iterator[Table]:
        table, heard = self._heard(data, chosen)
        if not chosen.word_times:
            yield table.with_columns({"prediction": list(map(transcript, heard))})
            return
        words = [word for own in heard for word in own]
        added: dict[str, Any] = {
            "prediction": [word.text for word in words],
            "time": [word.time for word in words],
            "probability": [word.probability for word in words],
        }
        yield table.take(np.repeat(np.arange(len(heard)), list(map(len, heard)))).with_columns(added)

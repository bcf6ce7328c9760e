"""From the network's scores to words and their times, and from transcripts to error rates."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from gatewise.data.batches import scoring_rows
from gatewise.data.signal.audio import FRAMES_A_SECOND
from gatewise.data.text.tokens import END, UNKNOWN, Vocabulary
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.scores import error_rate
from gatewise.tasks.transcribe.features import SpeechExamples, SpeechSchema


class Word(NamedTuple):
    """A word that was heard."""

    text: str
    #: About its middle, in seconds from the start of the sound.
    time: float
    #: That of its least sure token.
    probability: float


class _Run(NamedTuple):
    """Steps in a row at which one token is the likeliest."""

    token: int
    first_step: int
    probability: float


class Decoder:
    """Greedy CTC, some steps at a time: repeats merge, and then blanks go. It keeps only the open word."""

    def __init__(self, schema: SpeechSchema, vocabulary: Vocabulary) -> None:
        self._schema, self._vocabulary = schema, vocabulary
        self._steps, self._previous = 0, END
        self._runs: list[_Run] = []

    @property
    def unfinished(self) -> str:
        """The word that later steps may add to."""
        return self._vocabulary.decode(run.token for run in self._runs)

    def feed(self, scores: np.ndarray, last: bool = False) -> list[Word]:
        """The words that these further scores, (steps, vocabulary), complete."""
        best = np.append(self._previous, scores.argmax(axis=1))
        words, are_whole = [], self._vocabulary.unit == "word"
        for step in np.flatnonzero((best[1:] != END) | (best[:-1] != END)).tolist():
            token, is_new = int(best[step + 1]), best[step] != best[step + 1]
            if is_new and (are_whole or (token != END and self._vocabulary.tokens[token][0].isspace())):
                words += self._closed()
            if token in (END, UNKNOWN) or self._vocabulary.tokens[token].isspace():
                continue
            probability = float(1 / np.exp(scores[step] - scores[step, token]).sum())
            if is_new:
                self._runs.append(_Run(token, self._steps + step, probability))
            elif probability > self._runs[-1].probability:
                self._runs[-1] = self._runs[-1]._replace(probability=probability)
        self._steps, self._previous = self._steps + len(scores), int(best[-1])
        return words + self._closed() if last else words

    def _closed(self) -> list[Word]:
        if not (runs := self._runs):
            return []
        texts, self._runs = self.unfinished.split(), []
        frames = (1 + (runs[0].first_step + runs[-1].first_step) / 2) * self._schema["stride"]
        time = max(0.0, round(frames / FRAMES_A_SECOND - self._schema.get("delay", 0), 2))
        return [Word(text, time, round(min(run.probability for run in runs), 4)) for text in texts]


def heard_words(
    network: Runner, examples: SpeechExamples, schema: SpeechSchema, vocabulary: Vocabulary
) -> list[list[Word]]:
    heard: list[list[Word]] = [[]] * len(examples.frames)

    def decode(rows: np.ndarray) -> None:
        scores, steps = network("forward", examples.batch(rows))
        for index, row in enumerate(rows):
            heard[row] = Decoder(schema, vocabulary).feed(scores[: steps[index], index], last=True)

    network.map(decode, scoring_rows(examples))
    return heard


def transcript(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words)


def error_rates(actual: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    return {
        "wer": error_rate([[text.split()] for text in actual], [text.split() for text in predicted]),
        "cer": error_rate([[text] for text in actual], predicted),
    }


def edits(actual: Sequence[str], predicted: Sequence[str], in_words: bool) -> np.ndarray:
    """For each transcript, the words or characters to insert, delete or change."""
    pieces = str.split if in_words else str
    return np.array(
        [Levenshtein.distance(*map(pieces, pair)) for pair in zip(actual, predicted, strict=True)]
    )


def against_guessing(actual: Sequence[str], predicted: Sequence[str], in_words: bool) -> Comparison:
    """The guess is the commonest transcript or none, whichever does better."""
    guesses = {
        text: edits(actual, [text] * len(actual), in_words)
        for text in (Counter(actual).most_common(1)[0][0], "")
    }
    guess, length = min(guesses, key=lambda text: guesses[text].sum()), guesses[""].mean() or 1
    return Comparison(
        "word error rate" if in_words else "character error rate",
        edits(actual, predicted, in_words) / length,
        f"always hearing {guess[:40]!r}" if guess else "hearing nothing",
        guesses[guess] / length,
    )

"""Texts as the network reads them. Axes: T words, B texts, W distinct words, S sources, K classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.text.features import FeaturedTexts
from gatewise.data.text.lexicon import EVIDENCE_SOURCES, Lexicon
from gatewise.data.text.vectors import VectorRows
from gatewise.data.text.words import split_words
from gatewise.tasks.signal.features import taken

EVERY_ROW = slice(None)
_FEWEST_CROSS_VALIDATED = 200


class TextBatch(NamedTuple):
    """NumPy arrays, or the same as tensors. Each distinct word is a bag of embedding rows."""

    features: Any  # the distinct embedding rows in use
    bags: Any  # the words' bags end to end, as indices into `features`
    bag_sizes: Any  # (W,)
    words: Any  # (T, B) indices of distinct words
    evidence: Any  # (T, B, S, K), zero past each end
    lengths: Any  # (B,)
    vector_rows: Any = None  # (T, B), rows of the pretrained table
    answers: Any = None  # (B,) classes, or (B, outputs)
    weights: Any = None  # (B, 1) or (B, outputs)
    linear_scores: Any = None  # (B, K), for several labels a row

    @classmethod
    def example(cls, steps: int, rows: int, classes: int, embedded: int) -> "TextBatch":
        features = np.zeros(rows * (embedded > 0), np.int64)
        sizes = np.arange(steps + rows) % 3 * (embedded > 0)
        words = np.arange(steps * rows).reshape(steps, rows) % len(sizes)
        evidence = np.random.default_rng(0).random((steps, rows, EVIDENCE_SOURCES, classes), np.float32)
        bags, lengths = np.arange(sizes.sum()) % rows, steps - np.arange(rows) % steps
        return cls(
            features, bags, sizes, words, evidence, lengths, 0 * words, linear_scores=evidence[0, :, 0]
        )


@dataclass(frozen=True)
class TextExamples:
    """Texts that the lexicon has numbered."""

    texts: FeaturedTexts
    lexicon: Lexicon
    vector_rows: Ragged | None = None
    answers: np.ndarray | None = None
    weights: np.ndarray | None = None
    #: The classes and weights with which the lexicon has counted them. A batch is left out of its evidence.
    counted: np.ndarray | None = None
    counted_weights: np.ndarray | None = None

    @classmethod
    def of(
        cls, texts: list[str], where: Callable[[int], str], lexicon: Lexicon, vectors: VectorRows | None
    ) -> "TextExamples":
        numbered = lexicon.number(FeaturedTexts.from_texts(texts, where))
        return cls(numbered, lexicon, vector_rows(texts, vectors))

    @property
    def lengths(self) -> np.ndarray:
        return self.texts.tokens.lengths

    def take(self, rows: np.ndarray) -> "TextExamples":
        own = (self.answers, self.weights, self.counted, self.counted_weights)
        vectors = None if self.vector_rows is None else self.vector_rows.take(rows)
        return TextExamples(
            self.texts.take(rows), self.lexicon, vectors, *(taken(each, rows) for each in own)
        )

    def as_unseen(self) -> "TextExamples":
        """Training texts lose their vectors, which memorise them.

        A few only show whether they were fitted.
        """
        if self.counted is None or len(self.texts) < _FEWEST_CROSS_VALIDATED:
            return replace(self, counted=None)
        return replace(self, lexicon=replace(self.lexicon, embedded=0, slopes=None))

    def batch(self, rows: np.ndarray, share: slice = EVERY_ROW) -> TextBatch:
        """All of `rows` are left out of the evidence, whichever `share` of them this process takes."""
        own = self.take(rows)
        evidence = self.lexicon.evidence(own.texts, own.counted, own.counted_weights)
        padded = Ragged(evidence, own.lengths).padded()
        if len(rows[share]) < len(rows):
            own = self.take(rows[share])
            padded = padded[: own.lengths.max(initial=1), share]
        texts = own.texts
        # Features are sorted and the embedded ones come first.
        embedded = texts.features[: np.searchsorted(texts.features, self.lexicon.embedded)]
        bags = texts.pieces.where(texts.pieces.values < len(embedded))
        return TextBatch(
            embedded,
            bags.values,
            # A spare empty bag gives padding something to point at when every text is empty.
            np.append(bags.lengths, 0),
            texts.tokens.padded(),
            padded,
            own.lengths,
            None if own.vector_rows is None else own.vector_rows.padded(),
            own.answers,
            own.weights,
            self.lexicon.linear_scores(texts),
        )


def vector_rows(texts: list[str], vectors: VectorRows | None) -> Ragged | None:
    if vectors is None:
        return None
    words, tokens = split_words(texts)
    return replace(tokens, values=vectors(words)[tokens.values])

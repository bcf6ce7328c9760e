"""What a text classifier remembers of its training texts: which features occur, and in which classes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.text.features import FeaturedTexts

#: A token's evidence comes from its word, its pair and its character n-grams.
EVIDENCE_SOURCES = 3
_MAX_FEATURES = 1 << 21
_MAX_COUNTS = 1 << 25
_MAX_EMBEDDED = 1 << 17
_MIN_TEXTS_TO_EMBED = 3
_SMOOTHING = 2.0


@dataclass
class Lexicon:
    """Features are numbered by their place in `hashes`. The first `embedded` of them have a vector."""

    hashes: np.ndarray
    embedded: int
    #: (features + 1, classes). The last row stands for every unknown feature and stays zero.
    counts: np.ndarray

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.hashes) + 1 or not 0 <= self.embedded <= len(self.hashes):
            raise ValueError("the lexicon's arrays differ in size")

    @classmethod
    def for_texts(cls, texts: FeaturedTexts, class_count: int) -> "Lexicon":
        """Keeps the most frequent features. Nothing is counted yet."""
        frequency = texts.tally(np.zeros(len(texts), np.int64), 1)[:, 0]
        kept = np.argsort(-frequency, kind="stable")[: min(_MAX_FEATURES, _MAX_COUNTS // class_count)]
        deserves_vector = frequency >= _MIN_TEXTS_TO_EMBED
        deserves_vector[texts.pairs] = False
        kept = kept[np.argsort(~deserves_vector[kept], kind="stable")]
        embedded = min(int(deserves_vector[kept].sum()), _MAX_EMBEDDED)
        return cls(texts.features[kept], embedded, np.zeros((len(kept) + 1, class_count), np.int32))

    def number(self, texts: FeaturedTexts) -> FeaturedTexts:
        """Replaces the texts' hashes with feature numbers, which the other methods expect."""
        order, ordered = self._sorted_hashes
        found = np.searchsorted(ordered, texts.features).clip(max=len(order) - 1)
        return texts.with_features(np.where(ordered[found] == texts.features, order[found], len(order)))

    def count(self, texts: FeaturedTexts, classes: np.ndarray) -> None:
        self.counts[texts.features] += texts.tally(classes, self.counts.shape[1])
        self.counts[-1] = 0
        self.__dict__.pop("_class_weights", None)

    def evidence(self, texts: FeaturedTexts, own_classes: np.ndarray | None = None) -> np.ndarray:
        """Naive Bayes log-odds for each token: (tokens, sources, classes), zero for unknown features.

        For texts that were counted, give their classes. Their share is then taken out, so the network
        sees evidence as weak as that for new texts, and never its own answer.
        """
        counts = self.counts.take(texts.features, axis=0)
        if own_classes is not None:
            counts = np.maximum(counts - texts.tally(own_classes, counts.shape[1]), 0)
        odds = np.log1p(counts.astype(np.float32) * self._class_weights)
        pieces, words = texts.pieces, texts.tokens.values
        whole = odds.take(pieces.values[pieces.starts], axis=0)
        subwords = Ragged(odds.take(pieces.values, axis=0), pieces.lengths).sums() - whole
        # A word's n-grams overlap, so together they say less than as many separate features would.
        subwords *= (pieces.lengths[:, None] - 1) ** -0.75
        sources = [whole.take(words, axis=0), odds.take(texts.pairs, axis=0), subwords.take(words, axis=0)]
        evidence = np.stack(sources, axis=1)
        # einsum sums a short last axis several times faster than mean does.
        return evidence - np.einsum("tsk->ts", evidence)[..., None] / counts.shape[1]

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.hashes)
        return order, self.hashes[order]

    @cached_property
    def _class_weights(self) -> np.ndarray:
        """Makes a count in a class with little text weigh as much as many in a class with much."""
        totals = self.counts.sum(axis=0) + 1.0
        return (totals.sum() / totals / _SMOOTHING).astype(np.float32)

"""What a model remembers of its training texts: which features occur, and in which classes."""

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
    #: Whether a text has any number of the classes. A last column of `counts` then counts all texts.
    is_multilabel: bool = False
    #: (features + 1, classes): a linear model of a multi-label lexicon's TF-IDF. The last row is its bias.
    slopes: np.ndarray | None = None

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.hashes) + 1 or not 0 <= self.embedded <= len(self.hashes):
            raise ValueError("the lexicon's arrays differ in size")
        if self.slopes is not None and self.slopes.shape != (len(self.counts), self.class_count):
            raise ValueError("the lexicon's slopes and counts differ in size")

    @classmethod
    def for_texts(cls, texts: FeaturedTexts, class_count: int, is_multilabel: bool = False) -> "Lexicon":
        """Keeps the most frequent features. Nothing is counted yet."""
        frequency = texts.tally(Ragged.singles(np.zeros(len(texts), np.int64)), 1)[:, 0]
        kept = np.argsort(-frequency, kind="stable")[: _most_features(class_count)]
        deserves_vector = frequency >= _MIN_TEXTS_TO_EMBED
        deserves_vector[texts.pairs] = False
        kept = kept[np.argsort(~deserves_vector[kept], kind="stable")]
        embedded = min(int(deserves_vector[kept].sum()), _MAX_EMBEDDED)
        counts = np.zeros((len(kept) + 1, class_count + is_multilabel), np.int32)
        return cls(texts.features[kept], embedded, counts, is_multilabel)

    @property
    def class_count(self) -> int:
        return self.counts.shape[1] - self.is_multilabel

    def after(self, earlier: "Lexicon") -> "Lexicon":
        """With the features and counts of `earlier` too, whose vectors and classes keep their numbers."""
        parts = [own.hashes[: own.embedded] for own in (earlier, self)]
        joined = np.concatenate([*parts, earlier.hashes, self.hashes])
        firsts = np.sort(np.unique(joined, return_index=True)[1])
        firsts = firsts[: max(earlier.embedded, _most_features(self.class_count))]
        embedded = min(int((firsts < earlier.embedded + self.embedded).sum()), _MAX_EMBEDDED)
        counts = earlier.counts[np.append(earlier._numbers(joined[firsts]), -1)]
        counts = np.insert(
            counts, [earlier.class_count] * (self.class_count - earlier.class_count), 0, axis=1
        )
        return Lexicon(joined[firsts], embedded, counts, self.is_multilabel)

    def slopes_of(self, earlier: "Lexicon") -> np.ndarray | None:
        """Those of `earlier`, in the order of these features."""
        if earlier.slopes is None:
            return None
        numbers = earlier._numbers(self.hashes)
        slopes = earlier.slopes[numbers] * (numbers < len(earlier.hashes))[:, None]
        return np.concatenate([slopes, earlier.slopes[-1:]])

    def tf_idf(self, texts: FeaturedTexts) -> tuple[Ragged, np.ndarray]:
        """Each text's features, and their values.

        Its words and pairs have length 1, and so have its n-grams.
        """
        uses = self.counts[texts.features, -1]
        rarity = np.where(uses > 0, 1 + np.log((1 + self._most_uses) / (1 + uses)), 0).astype(np.float32)
        pieces = texts.pieces.take(texts.tokens.values)
        members = np.insert(pieces.values, pieces.starts, texts.pairs)
        by_token, values = Ragged(members, pieces.lengths + 1), rarity[members]
        groups = 2 * texts.tokens.rows[by_token.rows] + (by_token.steps >= 2)
        values /= np.sqrt(np.bincount(groups, np.square(values)) + 1e-9)[groups]
        return Ragged(texts.features[members], Ragged(by_token.lengths, texts.tokens.lengths).sums()), values

    def linear_scores(self, texts: FeaturedTexts) -> np.ndarray | None:
        """(texts, classes), if there are `slopes`."""
        if self.slopes is None:
            return None
        features, values = self.tf_idf(texts)
        terms = self.slopes.take(features.values, axis=0)
        terms *= values[:, None]
        return Ragged(terms, features.lengths).sums() + self.slopes[-1]

    def has_counted(self, texts: FeaturedTexts, classes: np.ndarray) -> np.ndarray:
        """For each text, whether all its pairs of words have a count in its class, as they do if it has."""
        features, own = texts.features[texts.pairs], classes[texts.tokens.rows]
        if self.is_multilabel:
            is_new = ((self.counts[features] == 0) & _with_total(own)).any(axis=1)
        else:
            is_new = self.counts[features, own] == 0
        return np.bincount(texts.tokens.rows, is_new, len(texts)) == 0

    def number(self, texts: FeaturedTexts) -> FeaturedTexts:
        """Replaces the texts' hashes with feature numbers, which the other methods expect."""
        return texts.with_features(self._numbers(texts.features))

    def count(self, texts: FeaturedTexts, classes: np.ndarray, weights: np.ndarray | None = None) -> None:
        """`classes` has a number for each text, or in a multi-label lexicon a row of 0 and 1."""
        self.counts[texts.features] += self._tally(texts, classes, weights)
        self.counts[-1] = 0
        for name in ("_totals", "_most_uses"):
            self.__dict__.pop(name, None)

    def evidence(
        self, texts: FeaturedTexts, own_classes: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Naive Bayes log-odds for each token: (tokens, sources, classes), zero for unknown features.

        For texts that were counted, give their classes and weights. Their share is then taken out, so the
        network sees evidence as weak as that for new texts, and never its own answer.
        """
        counts = self.counts.take(texts.features, axis=0)
        if own_classes is not None:
            counts = np.maximum(counts - self._tally(texts, own_classes, weights), 0)
        odds = self._odds(counts.astype(np.float32))
        pieces, words = texts.pieces, texts.tokens.values
        whole, of_pieces = odds.take(pieces.values[pieces.starts], axis=0), odds.take(pieces.values, axis=0)
        if self.is_multilabel:
            subwords = np.maximum.reduceat(of_pieces, pieces.starts)
        else:
            subwords = Ragged(of_pieces, pieces.lengths).sums() - whole
            # A word's n-grams overlap, so together they say less than as many separate features would.
            subwords *= (pieces.lengths[:, None] - 1) ** -0.75
        sources = [whole.take(words, axis=0), odds.take(texts.pairs, axis=0), subwords.take(words, axis=0)]
        return np.stack(sources, axis=1)

    def _odds(self, counts: np.ndarray) -> np.ndarray:
        """A count in a class with little text weighs as much as many in a class with much."""
        totals = self._totals
        if self.is_multilabel:
            shares = totals[:-1] / (totals[-1] + 1)
            with_label, without = counts[:, :-1], np.maximum(counts[:, -1:] - counts[:, :-1], 0)
            ratios = (with_label / shares + _SMOOTHING) / (without / (1 - shares).clip(1e-6) + _SMOOTHING)
            return np.log(ratios)
        odds = np.log1p(counts * (totals.sum() / totals / _SMOOTHING))
        # einsum sums a short last axis several times faster than mean does.
        return odds - np.einsum("fk->f", odds)[:, None] / len(totals)

    def _tally(self, texts: FeaturedTexts, classes: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if not self.is_multilabel:
            return texts.tally(Ragged.singles(classes), self.class_count, weights)
        marks = _with_total(classes)
        return texts.tally(Ragged(np.nonzero(marks)[1], marks.sum(axis=1)), marks.shape[1], weights)

    def _numbers(self, hashes: np.ndarray) -> np.ndarray:
        order, ordered = self._sorted_hashes
        found = np.searchsorted(ordered, hashes).clip(max=len(order) - 1)
        return np.where(ordered[found] == hashes, order[found], len(order))

    @cached_property
    def _sorted_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.hashes)
        return order, self.hashes[order]

    @cached_property
    def _most_uses(self) -> float:
        """It stands for the number of texts."""
        return float(self.counts[:, -1].max())

    @cached_property
    def _totals(self) -> np.ndarray:
        return (self.counts.sum(axis=0, dtype=np.float64) + 1).astype(np.float32)


def _most_features(class_count: int) -> int:
    return min(_MAX_FEATURES, _MAX_COUNTS // class_count)


def _with_total(classes: np.ndarray) -> np.ndarray:
    return np.pad(classes > 0, [(0, 0), (0, 1)], constant_values=True)

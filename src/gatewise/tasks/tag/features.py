"""Sentences as the tagger's network reads them. Axes: T words, B sentences, W distinct words, L letters."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from gatewise.data.ragged import Ragged, renumbered
from gatewise.data.text.sentences import Sentences
from gatewise.data.text.tokens import Vocabulary
from gatewise.data.text.vectors import VectorRows, VectorSchema
from gatewise.data.text.words import normalised

log = logging.getLogger("gatewise")

UNSEEN_TAG = -100
# Of a longer word, the letters at its two ends are read.
_MOST_LETTERS = 20
_MOST_FEATURES = 300_000


class TagSchema(TypedDict):
    """Models of format 1 lack the last three."""

    tags: list[str]
    #: BIO or the like, if the tags mark spans.
    scheme: str | None
    #: Words, shapes and affixes; each has a learnt vector.
    features: list[str]
    letters: dict[str, Any]
    vectors: VectorSchema | None
    #: Whether a word's features include its longer beginnings and endings.
    long_affixes: NotRequired[bool]
    #: Whether the words and the lower layers also reach the output directly.
    shortcuts: NotRequired[bool]
    #: The share of each tag's probability that training spread over all tags.
    smoothing: NotRequired[float]


class TagBatch(NamedTuple):
    """NumPy arrays, or the same as tensors."""

    words: Any  # (T, B) indices of distinct words
    lengths: Any  # (B,)
    tags: Any  # (T, B)
    letters: Any  # (L, W)
    letter_counts: Any  # (W,)
    features: Any  # the distinct rows of the learnt table that are in use; 0 for none
    word_features: Any  # (W, features of a word) indices into `features`; the word itself comes first
    vector_rows: Any  # (W,) rows of the pretrained table


@dataclass(frozen=True)
class TagExamples:
    """Each distinct spelling is stored, and read by the network, once."""

    words: Ragged
    tags: np.ndarray
    letters: Ragged
    #: For each spelling, its features' rows in the learnt table, and then its row in the pretrained one.
    rows: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.words.lengths

    def take(self, rows: np.ndarray) -> "TagExamples":
        return replace(self, words=self.words.take(rows), tags=self.tags[self.words.places(rows)])

    def batch(self, rows: np.ndarray) -> TagBatch:
        taken = self.take(rows)
        # Word 0 is always there, for padding to point at.
        distinct, words = renumbered(np.append(taken.words.values, 0), len(self.rows))
        letters = self.letters.take(distinct)
        words, tags = (Ragged(values, taken.lengths).padded() for values in (words[:-1], taken.tags))
        own = self.rows[distinct]
        features, places = np.unique(own[:, :-1], return_inverse=True)
        return TagBatch(
            words, taken.lengths, tags, letters.padded(), letters.lengths, features, places, own[:, -1]
        )


class TagEncoder:
    """Numbers the words, letters and tags of sentences as a schema says."""

    def __init__(self, schema: TagSchema) -> None:
        self._features = {feature: row for row, feature in enumerate(schema["features"], 1)}
        self._tags = {tag: number for number, tag in enumerate(schema["tags"])}
        self._letters = Vocabulary(schema["letters"])
        self._long_affixes = schema.get("long_affixes", False)
        self._vector_rows = VectorRows(schema["vectors"]) if schema["vectors"] else None

    def __call__(self, sentences: Sentences) -> TagExamples:
        spellings = {"": 0}
        words = np.array(
            [spellings.setdefault(token, len(spellings)) for token in sentences.tokens], np.int64
        )
        half, keys = _MOST_LETTERS // 2, normalised(list(spellings)).to_list()
        shortened = [word if len(word) <= _MOST_LETTERS else word[:half] + word[-half:] for word in spellings]
        features = map(_features, spellings, keys, repeat(self._long_affixes))
        rows = np.array([[*(self._features.get(each, 0) for each in own), 0] for own in features])
        if self._vector_rows is not None:
            rows[:, -1] = self._vector_rows(keys)
        tags = np.zeros_like(words)
        if "tag" in sentences.table.names:
            tags[:] = [self._tags.get(tag, UNSEEN_TAG) for tag in sentences.tags]
        if len(unseen := np.flatnonzero(tags == UNSEEN_TAG)):
            place, tag = sentences.table.where(unseen[0]), sentences.tags[unseen[0]]
            log.warning(
                "%s: the model never saw the tag %r; such tokens (%d) count as wrong", place, tag, len(unseen)
            )
        letters = self._letters.encode(shortened)
        return TagExamples(Ragged(words, sentences.lengths), tags, letters, rows)


def _features(spelling: str, key: str, long_affixes: bool) -> list[str]:
    """The normalised word, its shape of capitals and digits, and its first and last letters."""
    kinds = "".join(
        "A" if each.isupper() else "a" if each.isalpha() else "0" if each.isdigit() else each
        for each in spelling[:_MOST_LETTERS]
    )
    ends = ["<" + key[:1], "<" + key[:3], ">" + key[-1:], ">" + key[-2:], ">" + key[-3:], ">" + key[-4:]]
    if long_affixes:
        # A long beginning is mostly the stem, which a new word shares with its known relatives.
        ends += ["<" + key[:4], "<" + key[:6], ">" + key[-5:], f"^{spelling[:1].isupper():d}{key[-2:]}"]
    return [f"={key}", _shape(kinds), *ends]


@lru_cache(maxsize=4096)
def _shape(kinds: str) -> str:
    return "~" + re.sub(r"(.)\1+", r"\1\1", kinds)


def feature_counts(uses: Counter[str], long_affixes: bool) -> dict[str, int]:
    """Words by their uses. Other features must be shared by several words, or each would stand for one."""
    words: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for (spelling, count), key in zip(uses.items(), normalised(list(uses)), strict=True):
        word, *rest = _features(spelling, key, long_affixes)
        words[word] += count
        others.update(rest)
    shared = Counter({feature: count for feature, count in others.items() if count >= 3})
    return dict((words + shared).most_common(_MOST_FEATURES))

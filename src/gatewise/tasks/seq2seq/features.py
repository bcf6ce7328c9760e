"""Pairs as the network reads them. Axes: S source steps, T target steps, B rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.table.table import Table
from gatewise.data.text.pairs import Pairs
from gatewise.data.text.tokens import END, Vocabulary
from gatewise.errors import InputError

#: Attention's work and memory grow with the product of the two lengths.
MAX_TOKENS = 1000


class PairSchema(TypedDict):
    #: The columns that were read, and in "features" the size of a source that is a vector.
    layout: dict[str, Any]
    #: The vocabularies. A source that is a vector has none.
    target: dict[str, Any]
    source: NotRequired[dict[str, Any]]
    #: The tokens of the longest target.
    longest: int
    #: That of the model which this one started from. Otherwise it follows from the vocabularies.
    embedding_size: NotRequired[int]


class PairBatch(NamedTuple):
    """NumPy arrays, or the same as tensors."""

    sources: Any  # (S, B) tokens, each row closed by END; or (1, B, features)
    source_lengths: Any  # (B,)
    targets: Any  # (T, B) tokens, each row closed by END
    target_lengths: Any  # (B,)


class Memory(NamedTuple):
    """What the decoder attends to."""

    values: Any  # (B, S, features)
    keys: Any  # (B, S, attention size)
    bias: Any  # (B, 1, S), minus infinity past each end
    summary: Any  # (B, embedding size), added to each of the decoder's inputs


@dataclass(frozen=True)
class PairExamples:
    sources: Ragged
    targets: Ragged
    #: The same number for rows with the same source.
    groups: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.sources.lengths + self.targets.lengths

    def take(self, rows: np.ndarray) -> "PairExamples":
        return PairExamples(self.sources.take(rows), self.targets.take(rows), self.groups[rows])

    def batch(self, rows: np.ndarray) -> PairBatch:
        sources, targets = self.sources.take(rows), self.targets.take(rows)
        return PairBatch(sources.padded(), sources.lengths, targets.padded(), targets.lengths)


def encode_pairs(pairs: Pairs, source: Vocabulary | None, target: Vocabulary) -> PairExamples:
    count = len(pairs.table)
    targets = _closed(target.encode(pairs.targets or [""] * count), pairs.table)
    if source is None:
        sources = Ragged(pairs.sources, np.ones(count, np.int64))
    else:
        sources = _closed(source.encode(pairs.sources), pairs.table)
    numbers: dict[Any, int] = {}
    groups = np.array([numbers.setdefault(key, len(numbers)) for key in pairs.source_keys()], np.int64)
    return PairExamples(sources, targets, groups)


def _closed(tokens: Ragged, table: Table) -> Ragged:
    """With `END` after each row."""
    if (tokens.lengths > MAX_TOKENS).any():
        raise InputError(
            f"{table.where(int(tokens.lengths.argmax()))}: past the limit of {MAX_TOKENS:,} tokens"
        )
    return Ragged(np.insert(tokens.values, tokens.starts + tokens.lengths, END), tokens.lengths + 1)

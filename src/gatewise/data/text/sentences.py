"""Sentences with a row for each token, and how they are gathered."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.table.cells import BLOCK_ROWS, ColumnBuilder, TextStore, text_series
from gatewise.data.table.table import Table

# Combining marks, such as Arabic's vowels, stay with their word, as do the marks of hashtags and mentions.
_WORD = re.compile(
    r"(?:(?<!\w)[#@])?[\w\u0300-\u036F\u064B-\u065F\u0670\u0900-\u0DFF]+(?:[-.]\w+)*|['’]\w+|\S"
)
_BLOCK_TOKENS = 1 << 16

#: Runs of sentences in order, each with a tag for each of its tokens.
Tagged = Iterable[tuple["Sentences", Sequence[str]]]


def tokens_of(text: str) -> list[str]:
    return _WORD.findall(text)


def token_lines(tagged: Tagged) -> Iterator[str]:
    """A token and its tag on each line, and an empty line after each sentence."""
    for sentences, tags in tagged:
        lines = sentences.grouped(
            [f"{token}\t{tag}\n" for token, tag in zip(sentences.tokens, tags, strict=True)]
        )
        yield "".join("".join(sentence) + "\n" for sentence in lines)


@dataclass(frozen=True)
class Sentences:
    #: A row for each token, with the columns `sentence`, `token` and, if they were asked for, `tag`.
    table: Table
    lengths: np.ndarray
    #: Gives the input's text with these tags in place of its own, and all else as it was.
    retagged: Callable[[Tagged], Iterator[str]] = token_lines

    @cached_property
    def tokens(self) -> list[str]:
        return self.table.texts(1).to_list()

    @cached_property
    def tags(self) -> list[str]:
        return self.table.texts(2).to_list()

    def grouped(self, values: Sequence[Any]) -> list[list[Any]]:
        """A value for each token, as a list for each sentence."""
        lengths = self.lengths.tolist()
        return [
            list(values[end - length : end]) for end, length in zip(accumulate(lengths), lengths, strict=True)
        ]

    def blocks(self) -> Iterator["Sentences"]:
        """Runs of sentences that are small enough to work on at once. There is at least one."""
        starts = np.append(0, np.cumsum(self.lengths))
        cuts = np.flatnonzero(np.diff(starts[:-1] // _BLOCK_TOKENS)) + 1
        for first, last in zip([0, *cuts], [*cuts, len(self.lengths)], strict=True):
            yield replace(
                self, table=self.table.rows(starts[first], starts[last]), lengths=self.lengths[first:last]
            )


class SentenceBuilder:
    """Gathers sentences without holding a Python object for each token."""

    def __init__(self, is_tagged: bool) -> None:
        store = TextStore()
        self._columns = [ColumnBuilder(store) for _ in range(1 + is_tagged)]
        self._waiting: list[list[str]] = [[] for _ in self._columns]
        self._lengths, self._positions = array("q"), array("i")

    def add(self, tokens: Iterable[str], tags: Iterable[str], positions: Sequence[int]) -> None:
        for waiting, cells in zip(self._waiting, (tokens, tags), strict=False):
            waiting += cells
        self._lengths.append(len(positions))
        self._positions.extend(positions)
        if len(self._waiting[0]) >= BLOCK_ROWS:
            self._flush()

    def finish(self, source: Table) -> Sentences:
        """`source` says where the positions are."""
        self._flush()
        lengths = np.array(self._lengths, np.int64)
        numbers = pl.Series(np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths))
        columns = [numbers, *(builder.finish() for builder in self._columns)]
        names, positions = (
            ["sentence", "token", "tag"][: len(columns)],
            np.frombuffer(self._positions, np.int32),
        )
        return Sentences(
            replace(source, names=names, columns=columns, positions=positions, header=None), lengths
        )

    def _flush(self) -> None:
        for builder, waiting in zip(self._columns, self._waiting, strict=True):
            builder.add(text_series(waiting))
            waiting.clear()

"""Pretrained word vectors from a text file: a word and its numbers on each line, with or without a header."""

import logging
from collections.abc import Collection, Iterable, Iterator
from typing import TypedDict

import numpy as np

from gatewise.data.text.words import normalised
from gatewise.errors import InputError
from gatewise.outputs import StrPath

log = logging.getLogger("gatewise")

#: Such files list the most frequent words first. After these, only the training data's words are kept.
COMMON_WORDS = 100_000
_MAX_SIZE = 4096
_MAX_LINE_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 24


class VectorSchema(TypedDict):
    """What a model notes of its pretrained vectors."""

    words: list[str]
    size: int


class VectorRows:
    """Finds normalised words in the table of pretrained vectors. Row 0 serves those without one."""

    def __init__(self, schema: VectorSchema) -> None:
        self._rows = {word: row for row, word in enumerate(schema["words"], 1)}

    def __call__(self, words: Iterable[str]) -> np.ndarray:
        return np.array([self._rows.get(word, 0) for word in words], np.int64)


def learn_vectors(
    path: StrPath | None, wanted: Iterable[str], earlier: VectorSchema | None = None
) -> tuple[VectorSchema | None, np.ndarray | None]:
    """The schema and the table for the file at `path`, if any.

    The `earlier` words keep their rows, as zeros.
    """
    if path is None:
        return earlier, None
    words, table = read_vectors(path, set(wanted))
    if earlier is None:
        return {"words": words, "size": table.shape[1]}, table
    if table.shape[1] != earlier["size"]:
        raise InputError(
            f"{path} has {table.shape[1]} numbers a word, and the model to start from {earlier['size']}"
        )
    (new,) = np.nonzero(VectorRows(earlier)(words) == 0)
    rows = np.pad(table[1 + new], [(1 + len(earlier["words"]), 0), (0, 0)])
    return {"words": earlier["words"] + [words[at] for at in new], "size": earlier["size"]}, rows


def read_vectors(path: StrPath, wanted: Collection[str]) -> tuple[list[str], np.ndarray]:
    """Normalised words, and their vectors at a mean square of 1. Row 0 is zero, for every other word."""
    vectors: dict[str, np.ndarray] = {}
    size = 0
    for number, word, numbers in _entries(path):
        if word in vectors or not (len(vectors) < COMMON_WORDS or word in wanted):
            continue
        fields = numbers.split()
        if number == 1 and len(fields) == 1 and word.isdecimal():
            continue
        size = size or len(fields)
        try:
            vector = np.array(fields[-size:], np.float32)
        except ValueError:
            vector = np.zeros(0, np.float32)
        if not 0 < len(vector) == size <= _MAX_SIZE or not np.isfinite(vector).all():
            raise InputError(
                f"{path}, line {number}: expected a word and {size or 'its'} numbers, up to {_MAX_SIZE:,}; "
                "give word vectors in text form, not binary"
            )
        # More fields belong to a phrase with spaces in it, which no token can match.
        if len(fields) == size:
            vectors[word] = vector
    known = sum(word in vectors for word in wanted)
    if not known:
        raise InputError(f"{path} has a vector for none of the training data's words")
    log.info("%s has vectors for %s of %s words", path, f"{known:,}", f"{len(wanted):,}")
    table = np.stack([np.zeros(size, np.float32), *vectors.values()])
    return list(vectors), table / max(float(table[1:].std(dtype=np.float64)), 1e-12)


def _entries(path: StrPath) -> Iterator[tuple[int, str, str]]:
    """These files run to gigabytes and are UTF-8 by convention, so they are read in blocks."""
    number = 0
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            while lines := file.readlines(_BLOCK_BYTES):
                parts = [line[:_MAX_LINE_BYTES].replace("\t", " ").partition(" ") for line in lines]
                for word, (_, _, numbers) in zip(normalised([part[0] for part in parts]), parts, strict=True):
                    number += 1
                    if word.strip():
                        yield number, word, numbers
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error

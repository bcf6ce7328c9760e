"""A running text as one array of token numbers. It is read in blocks, never as a list of all its words."""

import logging
from typing import Any

import numpy as np

from gatewise.data.io.files import WORKBOOK_SUFFIXES, TextFile, is_folder, is_path, suffix_of
from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.table.columns import counted
from gatewise.data.text.texts import read_texts
from gatewise.data.text.tokens import END, Vocabulary
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", *WORKBOOK_SUFFIXES)
_BLOCK_CHARACTERS = 1 << 18


def is_plain_text(data: Any) -> bool:
    return is_path(data) and suffix_of(data) not in _TABLE_SUFFIXES and not is_folder(data)


def read_corpus(data: Any, options: ReadOptions = NO_OPTIONS) -> list[str]:
    """A text file, or the texts of a table or list as lines, in blocks that split no word."""
    if is_plain_text(data):
        file = TextFile(data, options)
        text = file.text()
        lines = text.count("\n") + (not text.endswith("\n"))
        log.info("%s: %s", data, ", ".join([f"a running text of {counted(lines, 'line')}", *file.remarks]))
    else:
        text = "".join(f"{line}\n" for line in read_texts(data, options, options.settled("text")).to_list())
    if not text or text.isspace():
        raise InputError(f"{data if is_path(data) else 'the data'} has no text")
    blocks, start = [], 0
    while start < len(text):
        end = start + _BLOCK_CHARACTERS
        if end < len(text):
            cut = max(text.rfind(space, start, end) for space in " \n")
            end = cut if cut > start else end
        blocks.append(text[start:end])
        start = end
    return blocks


def encode_lines(text: str, vocabulary: Vocabulary) -> np.ndarray:
    """With `END` for each line feed."""
    lines = vocabulary.encode(text.split("\n"))
    return np.insert(lines.values, lines.starts[1:], END).astype(np.int32)


def encode_corpus(blocks: list[str], vocabulary: Vocabulary) -> np.ndarray:
    """An `END` comes first, to predict the first token from. A last line of words always ends with one."""
    is_open = vocabulary.unit == "word" and not blocks[-1].rstrip(" \t").endswith("\n")
    parts = (encode_lines(block, vocabulary) for block in ["\n", *blocks, "\n" * is_open])
    return np.concatenate(list(parts))

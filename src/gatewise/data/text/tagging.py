"""A tagger's sentences, from files of lines, tables, or Python's lists."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from gatewise.data.io.files import JSON_SUFFIXES, WORKBOOK_SUFFIXES, TextFile, is_folder, is_path, suffix_of
from gatewise.data.options import ReadOptions
from gatewise.data.reading import is_tabular, read_table
from gatewise.data.table import columns
from gatewise.data.table.cells import (
    WESTERN_DIGITS,
    ColumnBuilder,
    TextStore,
    as_text,
    blocks,
    factorised,
    first_row,
    is_blank,
)
from gatewise.data.table.table import Table, first_nested, listing
from gatewise.data.text.conll import TAG_NAMES, TOKEN_NAMES, read_conll
from gatewise.data.text.sentences import SentenceBuilder, Sentences, tokens_of
from gatewise.errors import InputError

_SENTENCE_NAMES = ({"sentence", "sentenceid", "sentid", "sentence#"}, {"id"})
_TABLE_SUFFIXES = (".csv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)


def is_in_lines(data: Any) -> bool:
    return is_path(data) and suffix_of(data) not in _TABLE_SUFFIXES and not is_folder(data)


def read_sentences(
    data: Any, given: Any, options: ReadOptions, tagged: bool, known_tags: Collection[str] = ()
) -> Sentences:
    """`given` are tags apart from `data`. `known_tags` are a model's."""
    if given is not None and is_tabular(data):
        raise InputError("a file or a table holds its own tags; give others only beside lists of tokens")
    if is_in_lines(data):
        sentences = read_conll(TextFile(data, options), options, tagged, known_tags)
    elif is_tabular(data) or not np.iterable(data):
        sentences = _from_table(read_table(data, [*TOKEN_NAMES[0], *TAG_NAMES[0]], options), tagged)
    elif (rows := list(data)) and isinstance(rows[0], Mapping):
        sentences = _from_table(read_table(rows, options=options), tagged)
    else:
        # As lists, since an array of one token a sentence would pass for a column.
        cells = {"tokens": rows} | (
            {} if given is None else {"tags": list(given) if np.iterable(given) else given}
        )
        sentences = _from_lists(
            Table.from_columns(cells, options=options), 0, None if given is None else 1, tagged
        )
    if tagged and (row := first_row(sentences.table.require_rows().columns[2], is_blank)) is not None:
        raise InputError(f"{sentences.table.where(row)}: the token has no tag")
    return sentences


def _from_lists(table: Table, token_column: int, tag_column: int | None, tagged: bool) -> Sentences:
    """A sentence in each row: a text, a list of tokens, or a list of (token, tag) pairs."""
    builder = SentenceBuilder(tagged)
    for block in table.blocks(4096):
        given = [None] * len(block) if tag_column is None else block.columns[tag_column].to_list()
        for row, (cell, own) in enumerate(zip(block.columns[token_column].to_list(), given, strict=True)):
            if not np.iterable(cell):
                raise InputError(
                    f"{block.where(row)}: a sentence is a text or a list of tokens, not {listing([cell])}"
                )
            words: list[Any] = (
                list(cell) if not isinstance(cell, str) else cell.split() if tagged else tokens_of(cell)
            )
            if words and all(isinstance(word, tuple | list) and len(word) == 2 for word in words):
                words, own = [word for word, _ in words], [tag for _, tag in words]
            tags = own.split() if isinstance(own, str) else list(own) if np.iterable(own) else []
            if tagged and len(tags) != len(words):
                raise InputError(f"{block.where(row)}: {len(words)} tokens and {len(tags)} tags")
            words, tags = (
                _texts(words, "token", block, row),
                _texts(tags if tagged else (), "tag", block, row),
            )
            builder.add(words, map(str.strip, tags), [block.positions[row]] * len(words))
    sentences = builder.finish(table)
    _say_read(table, sentences, {"tokens": [token_column], "tags": [tag_column]})
    return sentences


def _texts(cells: Iterable[Any], role: str, table: Table, row: int) -> list[str]:
    """Tokens and tags may be numbered, but measurements are neither."""
    texts = []
    for cell in cells:
        cell = cell.item() if getattr(cell, "shape", None) == () else cell
        is_whole = isinstance(cell, Integral) or (isinstance(cell, float) and cell.is_integer())
        if not (
            isinstance(cell, str) or cell is None or is_whole or (table.header and not np.iterable(cell))
        ):
            kind = "an array" if np.iterable(cell) else f"the number {cell}"
            raise InputError(f"{table.where(row)}: a {role} is a text, not {kind}")
        texts.append("" if cell is None else str(cell))
    return texts


def _from_table(table: Table, tagged: bool) -> Sentences:
    options = table.options
    token = columns.find(table, options.text, options.settled("text"), TOKEN_NAMES)
    if token is None:
        raise InputError(
            f"{table.source} has no column 'token' or 'tokens', only {listing(table.names)}; "
            "name it with --text"
        )
    tag = columns.find(table, options.target, options.settled("target"), TAG_NAMES) if tagged else None
    sentence = columns.usually_named(table, _SENTENCE_NAMES, token)
    if tagged and tag is None:
        tag = columns.only(table, columns.others(table, token, sentence), "tags", "--target")
    if not _has_a_token_a_row(table, token, sentence):
        return _from_lists(table, token, tag, tagged)
    if sentence is None:
        raise InputError(
            f"{table.source} has a token in each row, so it needs a column 'sentence' that groups them"
        )
    if tag is not None and (row := first_nested(table.columns[tag])) is not None:
        raise InputError(f"{table.where(row)}: a token has one tag, not several")
    cells = [_stripped(table.columns[column]) for column in (sentence, token, tag) if column is not None]
    ids, codes = factorised(cells[0])
    # A number may be typed in another script.
    _, alike = factorised(ids.str.normalize("NFKC").str.replace_many(WESTERN_DIGITS))
    # Some tables name a sentence only in its first row.
    named = (
        pl.Series(codes)
        .set(pl.Series((ids == "").to_numpy()[codes]), None)
        .forward_fill()
        .fill_null(codes[0])
    )
    lengths = pl.Series(alike).gather(named).rle().struct.field("len").to_numpy().astype(np.int64)
    cells[0] = ids.cast(pl.Categorical(pl.Categories.random())).gather(named)
    own = replace(table, names=["sentence", "token", "tag"][: len(cells)], columns=cells, header=None)
    sentences = Sentences(own, lengths)
    _say_read(table, sentences, {"sentence": [sentence], "token": [token], "tag": [tag]})
    return sentences


def _stripped(column: pl.Series) -> pl.Series:
    builder = ColumnBuilder(TextStore())
    for _, block in blocks(column):
        builder.add(as_text(block).str.strip_chars())
    return builder.finish()


def _has_a_token_a_row(table: Table, token: int, sentence: int | None) -> bool:
    if not len(table) or first_nested(table.columns[token].head(1000)) is not None:
        return False
    texts = as_text(table.columns[token].head(5000))
    spaced = texts.str.strip_chars().str.contains(" ").sum()
    # Where rows share a sentence, a few tokens such as "New York" may have a space.
    is_grouped = sentence is not None and as_text(table.columns[sentence].head(5000)).n_unique() < len(texts)
    return 2 * spaced < len(texts) if is_grouped else not spaced


def _say_read(table: Table, sentences: Sentences, roles: Mapping[str, list[int | None]]) -> None:
    counts = (
        columns.counted(len(sentences.lengths), "sentence"),
        columns.counted(len(sentences.table), "token"),
    )
    columns.say_read(table, ", ".join(counts), roles)

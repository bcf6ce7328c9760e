"""Sources and their targets, from a table of two columns of texts or from feature vectors and texts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gatewise.data.options import ReadOptions
from gatewise.data.reading import read_table
from gatewise.data.signal.signals import opened
from gatewise.data.table import columns
from gatewise.data.table.numbers import MAX_MAGNITUDE, NumberReader, numeric_columns
from gatewise.data.table.offsets import without_offsets
from gatewise.data.table.table import Table, listing
from gatewise.data.text.texts import Texts, texts_of
from gatewise.data.text.tokens import count_tokens
from gatewise.errors import InputError

_SOURCE_NAMES = ({"source", "src", "input", "المصدر"},)
_TARGET_NAMES = ({"target", "tgt", "output", "الهدف"}, {"translation", "caption"})
_BLOCK_VECTORS = 4096


@dataclass(frozen=True)
class Pairs:
    table: Table
    #: The column of source texts, or else (rows, features) of float32, less the layout's `offsets`.
    source: int | np.ndarray
    targets: list[str]
    #: The names of the `source` and `target` columns, and the number of `features` in a vector, or 0.
    layout: dict[str, Any]

    @cached_property
    def sources(self) -> Any:
        """Texts, or vectors."""
        return self.source if isinstance(self.source, np.ndarray) else _spaced(Texts(self.table, self.source))

    def source_keys(self) -> list[Any]:
        """The same for rows with the same source."""
        return [row.tobytes() for row in self.sources] if self.layout["features"] else self.sources

    def blocks(self) -> Iterator["Pairs"]:
        """Runs of rows without targets that are small enough to work on at once."""
        if isinstance(self.source, np.ndarray):
            for number, table in enumerate(self.table.blocks(_BLOCK_VECTORS)):
                yield replace(self, table=table, source=self.source[number * _BLOCK_VECTORS :][: len(table)])
        else:
            yield from (replace(self, table=own.table) for own in Texts(self.table, self.source).blocks())


def read_pairs(
    data: Any, given: Any, options: ReadOptions, trained: Mapping[str, Any], answered: bool = True
) -> Pairs:
    """`given` are targets apart from `data`. `trained` is a model's layout, or empty in training."""
    expected = [
        *(options.source or trained.get("source") or ["source"]),
        options.target or trained.get("target") or "target",
    ]
    has_texts = (not answered or given is not None) and not trained.get("features")
    data = (opened if trained.get("features", True) else read_table)(data, expected, options, has_texts)
    target, found = None, []
    if isinstance(data, Table):
        table = _with_header_settled(data, expected, trained)
        target = _target_column(table, options, trained) if answered and given is None else None
        found = _source_columns(table, options, trained, target)
        size = len(found) * (len(found) > 1)
        features: Iterable[np.ndarray] = map(NumberReader(table, found), found) if size else ()
    else:
        vectors = _vectors(data)
        table, size, features = Table.from_columns({"row": np.arange(len(data))}), vectors.shape[1], vectors.T
    if trained and size != trained["features"]:
        raise InputError(f"{table.source} has {size} features, and the model takes {trained['features']}")
    names = [table.names[column] for column in found] or None
    layout: dict[str, Any] = {"source": names, "features": size, "target": columns.name_of(table, target)}
    source: Any = None if size else texts_of(table, found[0]).column
    if size:
        source, layout["offsets"] = without_offsets(features, (len(table), size), trained)
    targets = [] if target is None else _spaced(texts_of(table, target))
    if given is not None:
        targets = _spaced(texts_of(Table.from_columns({"sources": table.positions, "targets": given}), 1))
    table = table.require_rows() if answered else table
    columns.say_read(
        table, columns.counted(len(table), "row"), {"source": found, "target": [target]} if found else {}
    )
    return Pairs(table, source, targets, layout)


def suited_unit(texts: Sequence[str]) -> str:
    """Words where the same ones recur, as phonemes do; else characters, or subwords for long texts."""
    counts = count_tokens(texts, "word")
    # The share of tokens seen once estimates how often a new text brings a new one (Good 1953).
    is_closed = sum(count == 1 for count in counts.values()) <= 0.01 * counts.total()
    if is_closed and counts.total() >= 1.2 * len(texts):
        return "word"
    return "subword" if sum(map(len, texts)) > 32 * len(texts) and len(texts) >= 1000 else "char"


def _spaced(texts: Texts) -> list[str]:
    return [" ".join(text.split()) for text in texts.to_list()]


def _with_header_settled(table: Table, expected: list[str], trained: Mapping[str, Any]) -> Table:
    if table.header is None or any(table.find(name) is not None for name in expected):
        return table
    if trained.get("source") == ["column 1"] or columns.first_row_is_like_the_rest(table):
        return table.with_header_as_data()
    if trained:
        raise InputError(
            f"{table.source} has no column {expected[0]!r}, only {listing(table.names)}; "
            "name it with --source, or if that is a row of data, give --header no"
        )
    return table


def _target_column(table: Table, chosen: ReadOptions, trained: Mapping[str, Any]) -> int:
    target = columns.find(table, chosen.target, trained.get("target"), _TARGET_NAMES)
    if target is not None:
        return target
    named = columns.all_named(table, chosen.source)
    spare = columns.others(table, *named, columns.usually_named(table, _SOURCE_NAMES))
    if len(spare) == 2 == len(columns.others(table)):
        return spare[1]
    worded = [column for column in spare if not numeric_columns(table, [column])]
    return columns.only(table, worded or spare, "targets", "--target")


def _source_columns(
    table: Table, chosen: ReadOptions, trained: Mapping[str, Any], target: int | None
) -> list[int]:
    """One of texts, or several of numbers."""
    known = trained.get("source") or []
    names = chosen.source or (
        known if len(known) > 1 or (known and table.find(known[0]) is not None) else None
    )
    usual = columns.usually_named(table, _SOURCE_NAMES, target)
    found = columns.all_named(table, names) or (columns.others(table, target) if usual is None else [usual])
    if target in found or not found:
        raise InputError(f"{table.source} needs a source and a target column, and has {listing(table.names)}")
    if len(found) > 1 and numeric_columns(table, found) == found:
        return found
    return [columns.only(table, found, "sources", "--source")]


def _vectors(data: Any) -> np.ndarray:
    try:
        vectors = np.asarray(data, np.float64).reshape(len(data), -1)
    except (ValueError, TypeError) as error:
        raise InputError("sources are texts, or vectors of numbers that all have one size") from error
    if (np.abs(vectors) > MAX_MAGNITUDE).any():
        raise InputError(f"a feature is past the limit of {MAX_MAGNITUDE:g}")
    return vectors

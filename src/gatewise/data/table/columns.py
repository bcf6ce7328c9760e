"""Finds the column that plays a role, or says which option names it.

A `chosen` name comes from an option and must exist. A `trained` name, which a model learnt from, is used
where it exists. After those come the names that people usually give such a column.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from gatewise.data.table.cells import as_text
from gatewise.data.table.table import Table, listing, name_key
from gatewise.errors import InputError

log = logging.getLogger("gatewise")

# In each list, a name in an earlier group wins over any in a later one.
TEXT_NAMES = (
    {"text", "texts", "نص", "النص"},
    {"sentence", "review", "comment", "message", "content", "body", "tweet", "document", "utterance"},
)
LABEL_NAMES = (
    {"label", "labels", "target", "class", "تصنيف", "التصنيف"},
    {"category", "sentiment", "polarity", "intent", "topic", "y"},
)
TARGET_NAMES = ({"y", "target"}, {"label", "value", "values", "القيمة"})
ID_NAMES = (
    {"uniqueid", "sequenceid", "seriesid", "itemid", "windowid", "seriesname"},
    {"id", "sequence", "series", "unit", "unitid", "caseid", "window", "المعرف"},
)
_ROW_NUMBER_NAMES = {"", "id", "idx", "index", "unnamed:0", "rownames"}
_HEADER_EVIDENCE_ROWS = 50_000


def named(table: Table, chosen: str | None, trained: str | None) -> int | None:
    if chosen is not None:
        return table.require(chosen)
    return None if trained is None else table.find(trained)


def usually_named(table: Table, groups: Iterable[set[str]], *taken: int | None) -> int | None:
    for group in groups:
        names = enumerate(table.names)
        matches = [column for column, name in names if column not in taken and name_key(name) in group]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def find(
    table: Table, chosen: str | None, trained: str | None, groups: Iterable[set[str]], *taken: int | None
) -> int | None:
    column = named(table, chosen, trained)
    return usually_named(table, groups, *taken) if column is None else column


def all_named(table: Table, names: str | Iterable[str] | None) -> list[int]:
    """An entry that names no column may be several names with commas between them."""
    names = [names] if isinstance(names, str) else names
    split = ([name] if table.find(name) is not None else re.split("[,،]", name) for name in names or ())
    return list(dict.fromkeys(table.require(name) for part in split for name in part))


def name_of(table: Table, column: int | None) -> str | None:
    return None if column is None else table.names[column]


def others(table: Table, *taken: int | None) -> list[int]:
    """The columns that are not taken and do not just number the rows."""
    names, used = enumerate(table.names), set(taken)
    return [
        column for column, name in names if column not in used and name_key(name) not in _ROW_NUMBER_NAMES
    ]


def only(table: Table, columns: Sequence[int], role: str, option: str) -> int:
    if not columns and len(table.names) == 1:
        raise InputError(
            f"{table.source} has only the column {listing(table.names)}, and none for the {role}"
        )
    if len(columns) != 1:
        raise InputError(
            f"cannot tell which column of {table.source} holds the {role}; "
            f"name one of {listing(table.names)} with {option}"
        )
    return columns[0]


def say_read(
    table: Table, contents: str, roles: Mapping[str, Sequence[int | None]], advice: str = ""
) -> None:
    """The one line that tells the user how the data was read. `advice` says how to use further columns."""
    used = {role: [table.names[each] for each in own if each is not None] for role, own in roles.items()}
    parts = [", ".join([contents, *table.remarks])]
    parts += [f"{role}: {listing(names, 12)}" for role, names in used.items() if names]
    taken = (column for own in roles.values() for column in own)
    if roles and (unused := [table.names[column] for column in others(table, *taken)]):
        parts.append(f"left out: {listing(unused, 12)}" + f" ({advice})" * bool(advice))
    log.info("%s: %s", table.source, "; ".join(parts))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def has_known_name(table: Table, expected: Collection[str]) -> bool:
    """Whether the header surely is one: it has a known name that is not also a value below it."""
    known = set(map(name_key, expected)).union(*TEXT_NAMES, *LABEL_NAMES, _ROW_NUMBER_NAMES - {""})
    return any(
        name_key(name) in known and not _recurs(table, index) for index, name in enumerate(table.names)
    )


def header_is_data(table: Table) -> bool:
    """A file without a header shows itself by a label that is repeated below the first row."""
    if table.header is None or len(table.names) < 2 or has_numbered_columns(table):
        return False
    return any(name and _recurs(table, column) for column, name in enumerate(table.names))


def has_numbered_columns(table: Table) -> bool:
    """pandas numbers unnamed columns, and those numbers could pass for data."""
    return table.names == [str(number) for number in range(len(table.names))]


def _recurs(table: Table, column: int) -> bool:
    texts = as_text(table.columns[column].head(_HEADER_EVIDENCE_ROWS)).str.strip_chars()
    return texts.str.to_lowercase().eq(table.names[column].lower()).any()


def first_row_is_like_the_rest(table: Table) -> bool:
    """For columns of texts whose values need not recur: names are short, and seldom end a sentence."""

    def is_like(name: str, values: Iterable[str]) -> bool:
        is_name = re.fullmatch(r"[^\W\d][\w-]{0,30}( [\w-]{1,15})?", name) is not None
        # In a column of several tokens a row, such as phonemes, a row of data is made of those tokens.
        tokens = {token for value in values if " " in value for token in value.split()}
        return not is_name or (" " in name and tokens.issuperset(name.split()))

    columns = [column for column, name in enumerate(table.names) if name]
    return not has_numbered_columns(table) and any(
        is_like(table.names[column], as_text(table.columns[column].head(5000))) for column in columns
    )

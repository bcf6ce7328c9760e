"""Whatever is done to a file, each reader gives a result or one line that names the file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.options import NO_OPTIONS
from gatewise.data.series.reading import read_series
from gatewise.data.signal.signals import read_signals
from gatewise.data.table.labels import read_labels
from gatewise.data.text.pairs import read_pairs
from gatewise.data.text.tagging import read_sentences
from gatewise.data.text.texts import read_answered_texts, read_texts
from gatewise.errors import InputError


def labels_in(path):
    texts, (column,) = read_answered_texts(path, NO_OPTIONS)
    return read_labels(texts.table, column)


READERS = [
    lambda path: read_series(path, NO_OPTIONS, {}),
    lambda path: read_signals(path, NO_OPTIONS, {}, lambda table, _: [len(table.names) - 1]),
    labels_in,
    lambda path: list(read_texts(path, NO_OPTIONS, "text").blocks()),
    lambda path: read_pairs(path, None, NO_OPTIONS, {}).sources,
    lambda path: read_sentences(path, None, NO_OPTIONS, True),
    lambda path: list(read_sentences(path, None, NO_OPTIONS, False, {"O"}).blocks()),
]
FILES = {
    "long.csv": "id,ds,x,y\na,2024-01-30 10:00+01:00,1,2\nb,2024-01-31 10:00Z,,4\n",
    "split.csv": "year;week;y\n2023;52;1,5\n2024;1;2\n2024;2;3\n",
    "numbers.txt": "date y\n45292 1\n45293 2\n45295 3\n",
    "wide.csv": "item,Jan-24,Feb-24,Mar-24,Apr-24\na,1,2,3,4\nb,5,,6\n",
    "a.tsf": "@attribute n string\n@attribute s date\n@frequency daily\n@data\nT:2020-01-31 00-00-00:1,?\n",
    "a.json": '[{"text": "a b", "label": 1, "tokens": ["a"], "tags": ["O"]}, {"text": "c", "label": 2}]',
    "a.conll": "# c\n1\twe\tO\n2\tgo\tO\n\n1\tno\tO\n",
    "a.txt": "__label__a b c\n__label__b d\n",
}
INSERTS = [*'0159,;:.-"\n\t #TeW', "", "99999999999999999999", "1e400", "nan", "é", "null", "time"]


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=15)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(INSERTS)), max_size=3))
def test_any_damage_gives_a_result_or_one_line(saved, name, edits):
    text = FILES[name]
    for share, length, insert in edits:
        start = int(share * len(text))
        text = text[:start] + insert + text[start + length :]
    path, problems = saved(text, name), []
    for reader in READERS:
        try:
            reader(path)
        except InputError as error:
            problems.append(str(error))
    assert [
        problem for problem in problems if "\n" in problem or not (name in problem or "column" in problem)
    ] == []

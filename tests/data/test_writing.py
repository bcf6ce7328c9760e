import csv
import json
import os
import zipfile

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatewise.data.io.writing import check_table_output, table_chunks
from gatewise.data.options import ReadOptions
from gatewise.data.reading import read_table
from gatewise.data.table.table import Table
from gatewise.errors import InputError
from gatewise.outputs import write_atomically

TEXTS = ["=1+1", "@SUM(A1)", "-2+3", " +cmd", "-1", "007", 'a "b",\nc', "جيد", "<r>a & b</r>"]
TABLE = Table.from_columns({"=text": TEXTS, "probability": [0.25] * len(TEXTS)})


def write_table(table, path):
    write_atomically(path, table_chunks([table], path))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_delimited_cells_cannot_run_as_formulas(tmp_path, name, delimiter):
    write_table(TABLE, tmp_path / name)
    with open(tmp_path / name, newline="", encoding="utf-8") as file:
        texts = [row[0] for row in csv.reader(file, delimiter=delimiter)]
    assert texts == ["'=text", "'=1+1", "'@SUM(A1)", "'-2+3", "' +cmd", *TEXTS[4:]]


def test_signed_numbers_go_out_as_they_came(tmp_path):
    numbers = ["-3%", "-1,234.50", "+1 234,5", "-$5", "-٣٫٥", "-1e-5", "-"]
    write_table(Table.from_columns({"a": numbers, "b": numbers}), tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        assert [row[0] for row in csv.reader(file)][1:] == numbers


@given(
    st.lists(st.text("'=+-@ 1a%,;\t\"\n\r", max_size=6), min_size=1, max_size=5),
    st.sampled_from(["out.csv", "out.tsv", "out.jsonl"]),
)
def test_our_own_output_reads_back_as_it_was_written(tmp_path_factory, texts, name):
    path = tmp_path_factory.mktemp("out") / name
    write_table(
        Table.from_columns({"text": texts, "-label": ["+ve"] * len(texts), "p": [0.5] * len(texts)}), path
    )
    table = read_table(path, ["text"], ReadOptions(), has_texts=True)
    assert (table.names, table.texts(0).to_list(), table.texts(1)[0]) == (
        ["text", "-label", "p"],
        texts,
        "+ve",
    )


def test_a_workbook_holds_the_exact_text_and_no_formula(tmp_path):
    write_table(TABLE, tmp_path / "out.xlsx")
    assert pl.read_excel(tmp_path / "out.xlsx").rows() == [(text, 0.25) for text in TEXTS]
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")


def test_a_text_too_long_for_a_cell_is_refused_not_cut(tmp_path):
    with pytest.raises(InputError, match="index 1: does not fit"):
        write_table(Table.from_columns({"text": ["a", "b" * 40_000]}), tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())


def test_added_columns_never_overwrite_the_inputs(tmp_path):
    write_table(TABLE.with_columns({"probability": [1] * len(TEXTS)}), tmp_path / "out.jsonl")
    first = (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()[0]
    assert json.loads(first) == {"=text": "=1+1", "probability": 0.25, "probability_": 1}


def test_outputs_that_are_refused(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("text\n")
    os.link(source, tmp_path / "alias.csv")
    for name, message in [
        ("in.csv", "also an input"),
        ("alias.csv", "also an input"),
        ("absent/out.csv", "cannot write"),
        (".", "is a folder"),
        ("out.docx", "cannot tell the format"),
    ]:
        with pytest.raises(InputError, match=message):
            check_table_output(tmp_path / name, [source])

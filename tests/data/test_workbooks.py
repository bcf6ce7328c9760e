import io
import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.io import workbook as reader
from gatewise.data.io.writing import table_chunks
from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.data.reading import read_table
from gatewise.data.series.reading import read_series
from gatewise.data.table.numbers import read_numbers
from gatewise.data.table.table import Table
from gatewise.errors import InputError


def book(rows, far=None, state=None):
    """With `far`, a second sheet has a cell there."""
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        workbook.active.append(row)
    if far:
        other = workbook.create_sheet("other")
        other["A1"], other[far], other.sheet_state = "x", "x", state or "visible"
    workbook.save(content)
    return content.getvalue()


def written(table):
    return b"".join(table_chunks([table], "out.xlsx"))


@settings(max_examples=25)
@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=8))
def test_numbers_go_out_and_come_back_exactly(saved, numbers):
    path = saved(written(Table.from_columns({"x": numbers})), "a.xlsx")
    assert [row[0] for row in openpyxl.load_workbook(path).active.values][1:] == numbers
    assert read_numbers(read_table(path), [0])[:, 0].tolist() == numbers


def test_each_cell_goes_back_out_in_its_own_type(saved):
    rows = [
        ("day", "at", "clock", "length", "small", "whole", "flag", "mixed", "code"),
        (
            date(2024, 1, 31),
            datetime(2024, 1, 31, 9, 30),
            time(9, 30),
            timedelta(hours=30),
            3.4e-10,
            7,
            True,
            1.5,
            "007",
        ),
        (date(2024, 2, 1), datetime(2024, 2, 1), time(0), timedelta(minutes=5), None, 8, False, "n/a", "8"),
    ]
    table = read_table(saved(book(rows), "a.xlsx"))
    rows[1:] = [(datetime.combine(row[0], time()), *row[1:]) for row in rows[1:]]
    assert list(openpyxl.load_workbook(io.BytesIO(written(table))).active.values) == rows
    line = b"".join(table_chunks([table], None)).splitlines()[1]
    assert line == b"2024-01-31,2024-01-31 09:30:00,09:30:00,30:00:00,3.4e-10,7,True,1.5,007"


def test_hours_that_were_filled_down_are_hourly(saved):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["ds", "y"])
    for row, serial in enumerate(np.cumsum([45292, *[1 / 24] * 2500]), 2):
        workbook.active.append([serial, row])
        workbook.active.cell(row, 1).number_format = "yyyy-mm-dd hh:mm"
    workbook.save(content)
    series = read_series(saved(content.getvalue(), "a.xlsx"), NO_OPTIONS, {})
    assert (str(series.frequency), series.ends[0], series.first_ticks[0] % 3600e6) == ("1:00:00", 2501, 0)


@pytest.mark.parametrize("far", ["XFD1048576", "BZ1048576", "XFD9000"])
def test_a_far_cell_is_refused_before_loading_and_a_hidden_sheet_is_not_loaded(saved, far):
    rows = [("a", "b"), (1, 2)]
    with pytest.raises(InputError, match=r"'other' has only 2 cells, and reaches column [A-Z]+ and row"):
        read_table(saved(book(rows, far), "a.xlsx"))
    assert len(read_table(saved(book(rows, far), "a.xlsx"), options=ReadOptions(sheet="sheet"))) == 1
    assert len(read_table(saved(book(rows, far, "hidden"), "a.xlsx"))) == 1


def test_a_workbook_that_unpacks_past_the_limit_is_refused(saved, monkeypatch):
    content = io.BytesIO(book([("a",)]))
    with zipfile.ZipFile(content, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 200_000)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(InputError, match="unpacks to more than"):
        read_table(saved(content.getvalue(), "a.xlsx"))


def test_a_cell_with_an_error_is_no_missing_number(saved):
    with pytest.raises(InputError, match="row 3: '#DIV/0!' in column 'y' is not a number"):
        read_numbers(read_table(saved(book([("y",), (1,), ("#DIV/0!",), (2,)]), "a.xlsx")), [0])

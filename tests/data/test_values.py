"""Numbers and times as people write them."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatewise.data.options import ReadOptions
from gatewise.data.table import times
from gatewise.data.table.cells import column_of
from gatewise.data.table.numbers import numeric_columns, read_numbers
from gatewise.data.table.table import Table
from gatewise.errors import InputError


def column(cells, separator=",", **options):
    lines, options = range(2, 2 + len(cells)), ReadOptions(**options)
    return Table(["x"], [column_of(cells)], "a.csv", lines, "line", separator=separator, options=options)


def read_times(table, place):
    found = times.read_times(table, [place], np.zeros(len(table), np.int32))
    return replace(found.times, values=found.times.instants[found.codes])


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", ""],
        ["1234,5", "-0,25", "NA"],
        ["1,234.50", "(0.25)", "n/a"],
        ["1.234,5", "0,25-", "#N/A"],
        ["1\u00a0234,5", "−0,25", " "],
        ["1'234.5", " -.25 ", "?"],
        ["١٬٢٣٤٫٥", "\u200f-٠٫٢٥", "null"],
        ["1.2345E+03", "-2.5e-1", "NaN"],
        [1234.5, "-0.25", None],
    ],
)
def test_spellings_of_the_same_numbers(cells):
    assert numeric_columns(column(cells), [0])
    np.testing.assert_array_equal(read_numbers(column(cells), [0])[:, 0], [1234.5, -0.25, np.nan])


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_amounts_are_read_back(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    np.testing.assert_array_equal(read_numbers(column(cells, ";"), [0])[:, 0], np.array(cents) / 100)


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["12", "1,234"], ",", "line 3: '1,234' in column 'x' may have a decimal mark"),
        (["1.234", "950"], ";", "line 2: '1.234' in column 'x' may have a decimal mark"),
        (["998", "1.001"], "\t", "line 3: '1.001' in column 'x' may have a decimal mark.*--decimal"),
        (["1.5", "2.5", "3,5"], ";", "line 4: '3,5' in column 'x' is not a number"),
        (["1", "2 kg"], ",", "line 3: '2 kg' in column 'x' is not a number"),
        (["1", "inf"], ",", "line 3: 'inf' in column 'x' is past the limit"),
    ],
)
def test_doubtful_numbers_are_named(cells, separator, message):
    with pytest.raises(InputError, match=message):
        read_numbers(column(cells, separator), [0])


@pytest.mark.parametrize(
    ("cells", "options", "numbers"),
    [
        (["998", "1.130"], {"decimal": "comma"}, [998, 1130]),
        (["998", "1.130"], {"trained": ReadOptions(decimal="point")}, [998, 1.13]),
        (["0.5", "1.130"], {"trained": ReadOptions(decimal="comma")}, [0.5, 1.13]),
        (["12.500", "1.130"], {}, [12.5, 1.13]),
        (["1,130", "2,000,000"], {}, [1130, 2e6]),
        ([1.234, "2,5"], {}, [1.234, 2.5]),
        ([timedelta(hours=25, seconds=1.5)], {}, [90_001.5]),
        (["7"] * 40_000 + ["1,130", "0,5"], {}, [7] * 40_000 + [1.13, 0.5]),
    ],
    ids=range(8),
)
def test_the_decimal_mark_is_the_one_that_is_proven_or_chosen(cells, options, numbers):
    assert read_numbers(column(cells, **options), [0])[:, 0].tolist() == numbers


@pytest.mark.parametrize(
    "layout",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y, %H:%M",
        "%d-%b-%Y %H:%M",
        "%A, %B %d, %Y %I:%M%p",
        "%Y%m%d %H:%M",
        "%d%b%Y %H:%M:%S",
        "%a %d %B %y %H:%M",
        "%y-%m-%d %H:%M",
    ],
)
def test_spellings_of_the_same_times(layout):
    moments = [datetime(2024, 2, 11, 0, 30) + timedelta(hours=12 * step) for step in range(6)]
    cells = [moment.strftime(layout) for moment in moments]
    for spelt in (cells, [cell.translate(str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")) for cell in cells]):
        assert read_times(column(spelt), 0).values.tolist() == moments


def test_arabic_months_and_hours():
    cells = ["٣١ كانون الثاني ٢٠٢٤ ١١:٠٠ م", "1 فبراير 2024، 1:00 ص", "15 مارس 2024"]
    expected = [datetime(2024, 1, 31, 23), datetime(2024, 2, 1, 1), datetime(2024, 3, 15)]
    assert read_times(column(cells), 0).values.tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ["01/01/2024", "01/02/2024"],
            "line 3: '01/02/2024' in column 'x' may have the day or the month first",
        ),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "line 4: '01/15/2024' in column 'x' is not a time"),
        (["2024-01-01", "2024-02-30"], "line 3: '2024-02-30' in column 'x' is not a time"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "line 3: .* has no time zone"),
        (["2024-01-01", ""], "line 3: no time"),
    ],
)
def test_doubtful_times_are_named(cells, message):
    with pytest.raises(InputError, match=message):
        read_times(column(cells), 0)

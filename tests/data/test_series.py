import numpy as np
import pandas as pd
import pytest

from gatewise.data.options import NO_OPTIONS
from gatewise.data.series.reading import read_series
from gatewise.data.series.seasons import find_season
from gatewise.data.series.series import continued
from gatewise.errors import InputError


def contents(series):
    return {
        name: np.nan_to_num(own, nan=-1).tolist()
        for name, own in zip(series.ids, series.values.split(), strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        "unique_id,ds,y\na,1,1.5\na,2,\na,3,3\na,4,4\nb,1,5\nb,2,6\n",
        "Sales\n\n Y ;DS;Unique ID\n6;14.01.2024;b\n4;16.01.2024;a\n\n"
        "1,5;13.01.2024;a\n3;15.01.2024;a\n5;13.01.2024;b\n",
        "shop,month,sold\nb,2024-02,6\nb,2024-01,5\na,2023-11,1.5\na,2024-01,3\na,2024-02,4\n",
        "shop,note,ds,y\nb,x,2,6\nb,x,1,5\na,x,1,1.5\na,z,3,3\na,x,4,4\n",
        "V1,V2,V3,V4,V5\nb,5,6,,\na,1.5,,3,4\n",
        "item,2024-01-31,2024-02-29,2024-03-31,2024-04-30\na,1.5,NA,3,4\nb,5,6\n",
        "a,1.5,,3,4\nb,5,6,,\n",
    ],
)
def test_long_and_wide_tables_in_any_order_give_the_same_series(read, text):
    assert contents(read(text)) == {"a": [1.5, -1, 3, 4], "b": [5, 6]}


def test_a_single_series_needs_no_names_nor_times(read):
    frame = pd.Series([1.5, None, 3], pd.date_range("2024-01-01", periods=3))
    given = [read_series(each, NO_OPTIONS, {}) for each in (frame, np.array([1.5, np.nan, 3]))]
    for series in (
        *given,
        read("load\n1.5\n\n3\n"),
        read("1.5\nNA\n3\n"),
        read("2024-01-01,1.5\n2024-01-02,\n2024-01-03,3\n"),
    ):
        assert contents(series) == {"": [1.5, -1, 3]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            "ds,y\n2024-10-27 01:00,1\n2024-10-27 02:00,2\n2024-10-27 02:00,3\n",
            {},
            "line 4: .* repeats the time of line 3",
        ),
        (
            "ds,y\n" + "".join(f"{step},1\n" for step in (0, 2, 4, 6, 8, 10, 13)),
            {},
            "line 8: '13' .* off the series' steps of 2",
        ),
        ("ds,y\n2024-01-01,1\n2024-01-02,2\n2204-01-03,3\n", {}, "line 4: .* a gap too long"),
        ("n,s1,s2,s3,s4\nW1,1,2,3,4\nW2,1,2,3,4\nW3,1,2,3,4\n", {}, "a series or a step"),
        ("n,s1,s2,s3,s4\nJan,1,2,3,4\nFeb,1,2,3,4\nMar,1,2,3,4\n", {}, "a series or a step"),
        ("ds\ty\n13.01.2024\t1.130\n14.01.2024\t1.131\n", {}, "--decimal"),
        ("id,y\na,1\na,2\nTotal,3\n", {}, "line 4: this is a row of totals"),
        ("item,45322,45351,45382,45412\na,1,2,3,4\n", {}, "--time-format with 'excel'"),
        ("date,a,b\n2024-01-01,1,2\n", {}, "with --target"),
        ("id,ds,y\na,1,1\na,2,1\nb,1,\n", {}, "the series 'b' of .* has no values"),
        ("y,size\n1,2\n1,3\n", {"static": ["size"]}, "line 2: '2' in column 'size' is not constant"),
        ("y,size\n1,2\n1,3\n", {"target": "y", "future": ["y"]}, "both the target and a covariate"),
    ],
)
def test_mistakes_are_named(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_a_continuation_is_joined_by_id_and_time(read):
    history = read("id,ds,y\na,1,1\na,2,2\nb,1,5\nb,2,6\n")
    whole, ends = continued(history, read("id,ds,y\nb,4,8\nb,5,9\n", history))
    assert (contents(whole), ends.tolist()) == ({"b": [5, 6, -1, 8, 9]}, [2])
    for text, message in (("id,ds,y\nb,2,8\n", "does not continue"), ("id,ds,y\nc,3,8\n", "has no history")):
        with pytest.raises(InputError, match=message):
            continued(history, read(text, history))


def test_a_history_at_another_frequency_is_refused(read):
    daily = read("ds,y\n2024-01-05,1\n2024-01-06,2\n")
    with pytest.raises(
        InputError, match="steps of 1 month, and the model was trained on dates with steps of 1 day"
    ):
        read("ds,y\n" + "".join(f"2024-{month:02}-01,1\n" for month in range(1, 13)), daily)


@pytest.mark.parametrize("season", [1, 7, 24])
def test_the_season_shows_through_trend_and_noise(season):
    rng, steps = np.random.default_rng(0), np.arange(300)
    assert (
        find_season(
            [np.sin(2 * np.pi * steps / season) + steps / 20 + rng.normal(0, 0.4, 300) for _ in range(3)]
        )
        == season
    )


def test_spellings_of_an_id_are_one_series_unless_their_times_overlap(read, caplog):
    mistyped = read("id,ds,y\nnorth,1,1\nNORTH,2,2\nnorth,3,3\nsouth,1,4\n")
    assert contents(mistyped) == {"north": [1, 2, 3], "south": [4]}
    assert "line 3: reading the id 'NORTH' as 'north'" in caplog.text
    assert contents(read("id,ds,y\nxY,1,1\nxY,2,2\nXy,1,3\nXy,2,4\n")) == {"Xy": [3, 4], "xY": [1, 2]}


@pytest.mark.parametrize(
    ("ids", "letter_case", "expected"),
    [
        ("aB3x Ab3X", None, {"Ab3X": [2], "aB3x": [1]}),
        ("abc ABC qQz", None, {"ABC": [2], "abc": [1], "qQz": [3]}),
        ("a1 A1", "ignore", {"a1": [1, 2]}),
        ("north North", "keep", {"North": [2], "north": [1]}),
        ("a1 A1", None, "--letter-case"),
    ],
)
def test_ids_that_are_codes_are_never_merged_unasked(read, ids, letter_case, expected):
    text = "unique_id,ds,y\n" + "".join(f"{name},{step},{step}\n" for step, name in enumerate(ids.split(), 1))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(text)
    else:
        assert contents(read(text, letter_case=letter_case)) == expected


@pytest.mark.parametrize(
    ("how", "values", "prices"),
    [("sum", [1, 6, 5], [7, 9, 6]), ("mean", [1, 3, 5], [7, 9, 6]), ("last", [1, 4, 5], [7, 10, 6])],
)
def test_repeated_times_stop_until_the_user_chooses(read, how, values, prices):
    text = "order,ds,y,price\nA,2,2,8\nB,1,1,7\nC,2,4,10\nD,3,5,6\nE,2,,\n"
    with pytest.raises(InputError, match=r"line 4: .* line 2; .*--repeats mean, sum or last"):
        read(text)
    series = read(text, repeats=how, past=["price"])
    assert (contents(series), series.covariates[:, 0].tolist()) == ({"": values}, prices)


def sales(days, name="a", value=5):
    return "".join(f"{name},{np.datetime64('2024-01-01') + day},{value}\n" for day in days)


def test_many_absent_days_of_sales_stop_until_the_user_chooses(read):
    days = np.flatnonzero(np.random.default_rng(0).random(200) < 0.4)
    text = "id,ds,y\n" + sales(days) + sales([3, 5], "b")
    with pytest.raises(InputError, match=r"--absent zero .* --absent unknown"):
        read(text)
    sold = np.isin(np.arange(days[0], days[-1] + 1), days)
    assert contents(read(text, absent="unknown")) == {"a": np.where(sold, 5, -1).tolist(), "b": [5, -1, 5]}
    zeros = contents(read(text, absent="zero"))
    assert zeros == {"a": (5 * sold).tolist(), "b": [5, 0, 5] + [0] * (days[-1] - 5)}


@pytest.mark.parametrize(
    "rows",
    [
        sales([day for day in range(100) if day % 17]),
        sales([*range(40), *range(70, 100)]),
        sales([day for day in range(100) if day % 5 and day % 3], value=0),
        sales([day for day in range(100) if day % 5 and day % 3], value=-3),
        sales([day for day in range(100) if day % 7 < 4]) + sales(range(100), "b"),
    ],
    ids=["few", "one outage", "zeros are written", "below zero", "closed"],
)
def test_other_gaps_are_unknown_without_asking(read, rows):
    assert np.isnan(read("id,ds,y\n" + rows).values.values).any()


@pytest.mark.parametrize("first", ["week", "n", ""])
def test_a_series_in_each_column_is_never_read_transposed(read, first):
    text = f"{first},shop1,shop2,shop3,shop4\n" + "".join(f"{n},1{n},2{n},3{n},4{n}\n" for n in range(1, 6))
    with pytest.raises(InputError, match="--target"):
        read(text)
    assert contents(read(text, target="shop2")) == {"": [21, 22, 23, 24, 25]}
    if first:
        assert contents(read(text, id=first))["2"] == [12, 22, 32, 42]


@pytest.mark.parametrize(
    ("header", "following"),
    [
        ("2023,2022,2021,2020", "2024"),
        ("31.12.2023,30.11.2023,31.10.2023,30.09.2023", "2024-01-31"),
        ("Dec-23,Nov-23,Oct-23,Sep-23", "2024-01-01"),
        ("2023-W52,2023-W51,2023-W50,2023-W49", "2024-W01"),
    ],
)
def test_a_wide_table_may_have_the_newest_first_and_further_texts(read, header, following):
    series = read(f"item,region,{header}\nb,east,8,7,6,5\na,west,4,,2,1\n", static=["region"])
    assert contents(series) == {"a": [1, 2, -1, 4], "b": [5, 6, 7, 8]}
    assert series.covariates[:, 0].tolist() == [2] * 4 + [1] * 4
    assert str(series.frequency.shown(series.first_ticks + 4 * series.frequency.size)[0]) == following


TSF = """# caf\xe9
@relation r
@attribute series_name string
@attribute start_timestamp date
@frequency {}
@horizon 3
@missing true
@data
T2:2020-01-01 00-00-00:1,?,3
T1:2020-04-01 00-00-00:4.5,5
"""


@pytest.mark.parametrize(
    ("name", "following"),
    [("quarterly", "2020-10-01"), ("daily", "2020-04-03"), ("10_minutes", "2020-04-01 00:20:00")],
)
def test_a_tsf_file_gives_its_series_their_times_and_its_horizon(saved, name, following):
    series = read_series(saved(TSF.format(name).encode("cp1252"), "a.tsf"), NO_OPTIONS, {})
    assert (contents(series), series.horizon) == ({"T1": [4.5, 5], "T2": [1, -1, 3]}, 3)
    assert str(series.frequency.shown(series.first_ticks + 2 * series.frequency.size)[0]) == following


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("T1:", "", "line 10: expected 2"),
        ("T1", "T2", "line 10: 'T2'"),
        ("{}", "often", "'often'"),
        ("04-01", "04-31", "line 10"),
    ],
)
def test_a_broken_tsf_file_names_its_cause(saved, old, new, message):
    with pytest.raises(InputError, match=message):
        read_series(saved(TSF.replace(old, new).format("daily"), "a.tsf"), NO_OPTIONS, {})


def test_a_table_without_the_trained_target_is_refused(read):
    trained = read("ds,sales\n1,5\n2,6\n")
    for other in ("price", "y"):
        with pytest.raises(InputError, match="no column 'sales', which the model forecasts"):
            read(f"ds,{other}\n1,5\n2,6\n", trained)
    assert contents(read("ds,price\n1,7\n", trained, target="price")) == {"": [7]}
    assert contents(read_series([7, 8], NO_OPTIONS, trained.layout)) == {"": [7, 8]}


def test_a_covariate_is_not_carried_forward_without_limit(read):
    text = "ds,y,price\n1,5,2\n" + "".join(f"{step},5,\n" for step in range(2, 40))
    with pytest.raises(InputError, match=r"line 3: 'price' has no value for 38 steps.*--max-gap 38"):
        read(text, past=["price"])
    assert read(text, past=["price"], max_gap=38).filled_covariates[-1] == 2


def test_arrays_of_other_shapes():
    assert contents(read_series(np.arange(3.0)[:, None], NO_OPTIONS, {})) == {"": [0, 1, 2]}
    assert contents(read_series([np.arange(2), [0.5]], NO_OPTIONS, {})) == {"0": [0, 1], "1": [0.5]}
    with pytest.raises(InputError, match="more axes"):
        read_series(np.ones((2, 3, 4)), NO_OPTIONS, {})


def test_one_line_says_what_was_read(read, caplog):
    caplog.set_level("INFO")
    read("id,ds,y,note\n" + sales([*range(10), *range(11, 20)]).replace("\n", ",x\n"))
    (line,) = caplog.messages
    assert "1 series, steps of 1 day, from 2024-01-01 to 2024-01-20, 5.0% gaps; " in line
    assert "id: 'id'; time: 'ds'; target: 'y'; left out: 'note'" in line

import numpy as np
import pandas as pd
import pytest

from gatewise.data.options import ReadOptions
from gatewise.data.table.labels import class_numbers, find_classes, read_labels
from gatewise.data.table.table import Table
from gatewise.errors import InputError


def labels(cells, **options):
    return read_labels(Table.from_columns({"label": cells}, options=ReadOptions(**options)), 0)


def test_spellings_of_one_label_merge_with_a_warning(caplog):
    classes, numbers = find_classes(
        labels(["good", "good", "Good.", "1", "1.0", "١", "007", "7", "1.5", "15"])
    )
    assert (classes, numbers.tolist()) == (
        ["007", "1", "1.5", "15", "7", "good"],
        [5, 5, 5, 1, 1, 1, 0, 4, 2, 3],
    )
    assert "'Good.' as 'good'" in caplog.text
    numbers, unknown = class_numbers(labels(["GOOD", 1, "new"]), classes)
    assert (numbers.tolist(), unknown) == ([5, 1, 6], ["new"])


@pytest.mark.parametrize("pair", ["Positive/POSITIVE", "no/No", "OK/ok", "Not at all/not at all", "été/ÉTÉ"])
def test_a_word_is_one_class_in_any_letter_case_unless_the_user_says_not(pair):
    cells = [*pair.split("/"), "other"]
    assert [len(find_classes(labels(cells, letter_case=own))[0]) for own in (None, "keep")] == [2, 3]


@pytest.mark.parametrize("pair", ["CM/Cm", "A/a", "CM7/Cm7", "mRNA/MRNA", "Type A/Type a", "BbM/Bbm"])
def test_codes_that_differ_in_letter_case_are_never_merged_unasked(pair):
    cells = [*pair.split("/"), "other"]
    with pytest.raises(InputError, match=r"index 1: .* --letter-case keep"):
        find_classes(labels(cells))
    assert [len(find_classes(labels(cells, letter_case=own))[0]) for own in ("ignore", "keep")] == [2, 3]
    assert class_numbers(labels(cells), cells)[0].tolist() == [0, 1, 2]
    assert class_numbers(labels(cells), cells[1:])[1] == cells[:1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["one", "One"], "at least two"),
        (range(1001), "limit of 1,000"),
        (np.eye(3), r"an array of shape \(3,\)"),
        (pd.DataFrame({"a": [0, 1], "b": [1, 0]}), r"an array of shape \(2,\)"),
        ([(1, 2), (2, 1)], "a tuple"),
    ],
)
def test_unsuitable_labels_are_named(cells, message):
    with pytest.raises(InputError, match=message):
        find_classes(labels(cells))


@pytest.mark.parametrize(
    "cells", [np.array([[3], [4]]), pd.DataFrame({"a": [3, 4]}), pd.Series([3, 4], dtype="Int64")]
)
def test_one_column_of_labels_serves_in_any_container(cells):
    assert find_classes(labels(cells))[0] == [3, 4]


def test_spellings_of_a_label_that_the_model_lacks_are_one_label():
    numbers, unknown = class_numbers(labels(["tea", "caf\u00e9", "cafe\u0301"]), ["tea"])
    assert (numbers.tolist(), len(unknown)) == ([0, 1, 1], 1)

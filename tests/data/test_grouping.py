import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.ragged import Ragged, length_batches
from gatewise.data.splitting import hold_out


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1), st.data())
def test_ragged_rows_behave_as_lists(lists, data):
    rows = data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=1))
    ragged = Ragged(
        np.array([value for row in lists for value in row], int), np.array([len(r) for r in lists])
    )
    taken, expected = ragged.take(np.array(rows)), [lists[row] for row in rows]
    longest = max(1, *map(len, expected))
    assert taken.padded().T.tolist() == [row + [0] * (longest - len(row)) for row in expected]
    assert taken.sums().tolist() == [sum(row) for row in expected]
    assert taken.where(taken.values > 4).lengths.tolist() == [sum(v > 4 for v in row) for row in expected]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 80)), st.integers(1, 9), st.none() | st.integers(0, 9))
def test_batches_hold_each_row_once_within_their_limits(lengths, max_rows, seed):
    lengths = np.array(lengths, int)
    batches = length_batches(lengths, max_rows, 60, None if seed is None else np.random.default_rng(seed))
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or (len(batch) <= max_rows and len(batch) * lengths[batch].max() <= 60)


def test_batches_waste_little_on_padding():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 200, 5000)
    padded = sum(len(rows) * lengths[rows].max() for rows in length_batches(lengths, 64, 10**6, rng))
    assert padded < 1.15 * lengths.sum()


def test_hold_out_is_stratified_and_keeps_copies_together():
    groups = np.tile(np.arange(401), 2)
    strata = np.digitize(groups, [300, 400])
    held = hold_out(groups.tolist(), strata, np.random.default_rng(0))
    assert np.bincount(strata[held], minlength=3).tolist() == [60, 20, 0]
    assert set(groups[held]).isdisjoint(groups[~held])


def test_nothing_is_held_out_of_very_little():
    assert not hold_out(range(50), np.zeros(50, int), np.random.default_rng(0)).any()


@given(st.lists(st.lists(st.none() | st.integers(1, 9), max_size=5), min_size=1))
def test_a_missing_value_takes_the_last_one_of_its_own_row(lists):
    expected = [value for row in lists for value in pl.Series(row, dtype=pl.Int64).forward_fill()]
    filled = Ragged.of(lists, np.float64).filled_forward().values
    np.testing.assert_array_equal(filled, np.array(expected, np.float64))

"""The forecaster's statistics, each against an independent calculation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gatewise.data.series.seasons import further_season
from gatewise.tasks.forecast.blending import Parts, blended, fitted_blend, prior_blend
from gatewise.tasks.forecast.distributions import QUANTILES, Amounts, Dependence, Estimate, SplitStudentT
from gatewise.tasks.forecast.statistical.kalman import FILTERS, filtered, predicted
from gatewise.tasks.forecast.statistical.smoothing import smoothed


def covariance_of_changes(number, steps):
    """Of a series less its first value, under one filter's model, written out as sums of shocks."""
    noise, wander, spread, damping, is_slope, drift, _ = (own[number] for own in FILTERS)
    times = np.arange(steps)
    transient = spread * damping ** np.abs(times[:, None] - times)
    sums = np.tri(steps, k=-1) if is_slope else np.eye(steps)
    whole = noise * np.eye(steps) + wander * np.minimum.outer(times, times) + drift * np.outer(times, times)
    less_first = np.eye(steps)[1:] - np.eye(steps)[0]
    return less_first @ (whole + sums @ transient @ sums.T) @ less_first.T


@pytest.mark.parametrize("number", range(0, len(FILTERS.noise), 17))
def test_each_kalman_filter_is_its_gaussian_process(number):
    values, known = np.random.default_rng(number).normal(size=14).cumsum(), np.arange(14) % 5 != 3
    padded = np.pad([values, known, np.ones(14)], ((0, 0), (3, 0)))[:, None]
    state, chosen = filtered(*padded), np.eye(len(FILTERS.noise))[[number]]
    mean, variance, _ = predicted(state, chosen, np.ones_like(chosen), 4)
    covariance, seen = covariance_of_changes(number, 19), np.flatnonzero(known)
    past, cross = covariance[np.ix_(seen, seen)], covariance[14:, seen]
    gain = cross @ np.linalg.inv(past)
    np.testing.assert_allclose(mean[0], gain @ values[seen], atol=2e-3)
    np.testing.assert_allclose(variance[0], np.diag(covariance[14:, 14:] - gain @ cross.T), rtol=2e-3)
    assert state.squares[0, number] == pytest.approx(
        values[seen] @ np.linalg.solve(past, values[seen]), rel=1e-3
    )
    assert state.log_variances[0, number] == pytest.approx(np.linalg.slogdet(past)[1], abs=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(1, 60), st.sampled_from([1e-6, 1, 1e9]), st.sampled_from([[], [4], [3, 21]]), st.booleans()
)
def test_smoothing_follows_the_unit_and_ignores_padding_and_neighbours(length, unit, seasons, has_gaps):
    rng = np.random.default_rng(length)
    values = 40 + rng.normal(size=length).cumsum() + 3 * (np.arange(length) % 4)
    values[1:-1][has_gaps & (rng.random(length) < 0.3)[1:-1]] = np.nan
    together = np.stack(
        [np.pad(unit * values, (70 - length, 0), constant_values=np.nan), rng.normal(size=70)]
    )
    alone, beside = smoothed(values[None], seasons, 5), smoothed(together, seasons, 5)
    assert np.isfinite(alone.mean).all()
    np.testing.assert_allclose(beside.mean[0], unit * alone.mean[0], rtol=1e-4)
    np.testing.assert_allclose(beside.variance[0], unit**2 * alone.variance[0], rtol=1e-2)


def test_smoothing_continues_two_seasons_and_a_trend_and_finds_none_in_noise():
    rng, steps = np.random.default_rng(0), np.arange(600)
    pattern = 0.05 * steps + np.resize(rng.normal(0, 5, 6), 600) + 4 * (steps // 6 % 7 > 4)
    values = pattern + rng.normal(0, 0.3, (4, 600))
    assert further_season(list(values), 6) == 42
    assert np.abs(smoothed(values[:, :558], [6, 42], 42).mean - pattern[558:]).mean() < 0.2
    noise = rng.normal(size=(40, 300))
    # That adds 2% to the error.
    assert smoothed(noise, [12], 12).mean.std() < 0.2
    assert {further_season([own], season) for own in noise.cumsum(1)[:10] for season in (1, 7)} == {1}


def test_a_lone_spike_moves_neither_forecast_nor_interval_and_a_long_gap_is_no_error():
    values = np.tile(np.random.default_rng(0).normal(10, 1, 100), (3, 1))
    values[1, 70], values[2] = 1e4, np.nan
    mean, variance, _ = smoothed(values, [], 3)
    np.testing.assert_allclose([mean[1], variance[1]], [mean[0], variance[0]], rtol=0.05)
    assert np.isnan(mean[2]).all()


def estimate_of(*numbers, steps=1):
    return Estimate(*(np.full((steps, 1), float(own)) for own in numbers))


def test_the_split_student_t_is_scipys_on_each_side_and_its_paths_agree():
    student, dependence = stats.t(4), Dependence(np.full((1, 1), 0.3), 100_000, (0,))
    reach = student.ppf(0.9)
    forecast = SplitStudentT(estimate_of(3, 2 * reach, 5 * reach), np.zeros(1), dependence)
    expected = np.maximum(3 + student.ppf(QUANTILES) * np.where(QUANTILES < 0.5, 2, 5), 0)
    np.testing.assert_allclose(forecast.quantiles.ravel(), expected, atol=1e-7)
    np.testing.assert_allclose(forecast.share_below(expected[1:, None]).ravel(), QUANTILES[1:])
    assert forecast.mean.item() == pytest.approx(
        student.expect(lambda t: max(3 + t * (2 if t < 0 else 5), 0)), rel=1e-5
    )
    np.testing.assert_allclose(np.quantile(forecast.paths, QUANTILES), expected, atol=0.1)


@pytest.mark.parametrize("are_counts", [True, False])
def test_amounts_have_their_mean_variance_and_zeros_and_paths_that_persist(are_counts):
    forecast = Amounts(
        estimate_of(2, 3, 3, steps=2), are_counts, Dependence(np.full((2, 1), 0.2), 50_000, (0,))
    )
    first, second = forecast.paths[:, 0]
    zeros = stats.nbinom(4 / 7, 2 / 9).pmf(0) if are_counts else np.exp(-2 * 4 / 9)
    assert (first.mean(), first.std(), np.mean(first == 0)) == pytest.approx((2, 3, zeros), rel=0.03)
    assert stats.spearmanr(first, second).statistic == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("best", ["network", "statistical", "seasonal_naive"])
def test_validation_finds_the_best_part_and_the_right_width_at_each_step(best):
    rng, growth = np.random.default_rng(0), np.linspace(0.5, 2, 8)[:, None]
    truth, widths = growth * rng.normal(size=(8, 2000)), np.full((8, 2000), 1.28)
    network, statistical, naive = (
        (name != best) * 9 * rng.normal(size=truth.shape)
        for name in ("network", "statistical", "seasonal_naive")
    )
    parts = Parts(Estimate(network, widths, widths), Estimate(statistical, widths, widths), naive, widths)
    blend = fitted_blend(prior_blend(10_000, False), parts, truth, np.ones(2000), truth.size, is_amount=False)
    assert blend[best] >= 0.95
    centre, below, _ = blended(parts, blend)
    np.testing.assert_allclose((np.abs(truth - centre) < below).mean(1), 0.8, atol=0.05)

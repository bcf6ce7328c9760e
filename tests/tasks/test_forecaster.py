import logging
from datetime import date
from functools import cache

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from tasks.samples import SMALL, shops, trained, untrained

import gatewise
from gatewise.errors import InputError
from gatewise.tasks.forecast.distributions import NegativeBinomial, StudentT
from gatewise.tasks.forecast.scores import least_widening, widening_needed

LAST_WEEK = pl.col("ds") > pl.col("ds").max() - pl.duration(days=7)
QUANTILES = [f"q0.{tenth}" for tenth in range(1, 10)]


@cache
def with_covariates(role):
    options = {"target": "sales", "static": "kind", "future": "promotion", "epochs": 25} | (
        {"past": "y"} if role == "past" else {}
    )
    return untrained("forecaster", **options)[0].fit(shops())


def test_a_forecast_continues_the_history_it_is_given():
    table = shops(100, seed=1)
    forecast = trained("forecaster").predict(table.filter(~LAST_WEEK))
    truth = table.filter(LAST_WEEK)
    assert forecast.select("unique_id", "ds").rows() == [
        (name, str(day)) for name, day in truth[:, :2].rows()
    ]
    np.testing.assert_allclose(forecast["prediction"], truth["y"], rtol=0.2)
    assert (np.diff(forecast[QUANTILES].to_numpy()) > 0).all()
    assert trained("forecaster").sample_paths(table, samples=11)["small"].shape == (11, 7)


def test_scores_follow_their_definitions_with_and_without_a_history():
    model, table = trained("forecaster"), shops(100, seed=1)
    history, future = table.filter(~LAST_WEEK), table.filter(LAST_WEEK)
    past, truth = history["y"].to_numpy().reshape(3, -1), future["y"].to_numpy().reshape(3, -1)
    quantiles = model.predict(history)[QUANTILES].to_numpy().T.reshape(9, 3, -1)
    errors = np.abs(truth - quantiles[4])
    pinball = [
        2 * np.abs((truth - q) * ((truth <= q) - level / 10)).sum() for level, q in enumerate(quantiles, 1)
    ]
    expected = {
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": errors.mean(),
        "smape": np.mean(200 * errors / (truth + quantiles[4])),
        "mase": np.mean(errors.mean(1) / np.abs(past[:, 7:] - past[:, :-7]).mean(1)),
        "wql": np.mean(pinball) / truth.sum(),
        "coverage_80": np.mean((quantiles[0] <= truth) & (truth <= quantiles[8])),
        "seasonal_naive_mae": np.abs(truth - past[:, -7:]).mean(),
        "last_value_mae": np.abs(truth - past[:, -1:]).mean(),
    }
    for scores in (model.evaluate(table), model.evaluate(future, history=history)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
    last_three = table.filter(pl.col("ds") > pl.col("ds").max() - pl.duration(days=21))
    assert model.evaluate(last_three, history=table.join(last_three, ["ds"], "anti")) == model.evaluate(
        table, windows=3
    )


@pytest.mark.parametrize("role", ["future", "past"])
def test_a_known_future_is_used_and_no_other_value_from_the_future(role):
    model, table = with_covariates(role), shops(100, seed=1)
    scores = model.evaluate(table, windows=5)
    assert scores["wql"] < 0.5 * scores["seasonal_naive_wql"]
    changed = table.with_columns(
        pl.when(LAST_WEEK).then(-1e6).otherwise(name).alias(name) for name in ("y", "sales")
    )
    hidden = table.with_columns(pl.when(~LAST_WEEK).then(name) for name in ("y", "sales"))
    expected = model.predict(hidden)["prediction"].to_numpy()
    # Each error is the forecast's distance from the truth, so the same forecast gives exactly these scores.
    assert model.evaluate(changed)["mae"] == pytest.approx(expected.mean() + 1e6, rel=1e-12)
    assert model.evaluate(table)["mae"] == pytest.approx(
        np.abs(expected - table.filter(LAST_WEEK)["sales"].to_numpy()).mean()
    )
    with pytest.raises(InputError, match="needs 'promotion' for the 7 steps"):
        model.predict(table)


def test_held_out_steps_reach_neither_the_weights_nor_the_scaling():
    table = shops(300)
    changed = table.with_columns(
        pl.when(LAST_WEEK).then(-9e5).otherwise(name).alias(name) for name in ("y", "sales", "promotion")
    )
    options = {"target": "sales", "static": "kind", "future": "promotion", "past": "y", "epochs": 1}
    first, second = (untrained("forecaster", **options)[0].fit(each) for each in (table, changed))
    assert first.history.best.validation != second.history.best.validation
    assert first.schema == second.schema
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)


def test_sampling_feeds_on_its_own_path_as_training_does_on_the_truth(monkeypatch):
    model = trained("forecaster")
    ((_, taught),) = model.batches(shops(seed=1))
    outputs, steps = [], iter(taught.targets)

    def draw_the_truth(given, spread):
        outputs.append(given[:, 0])
        return next(steps)[:, None]

    monkeypatch.setattr(StudentT, "draw", draw_the_truth)
    model.sample_paths(shops(seed=1).filter(~LAST_WEEK), samples=2)
    torch.testing.assert_close(torch.stack(outputs), model.network(taught))


def test_gaps_and_constant_zero_or_very_short_series_get_sound_forecasts():
    days = np.datetime64("2024-01-01") + np.arange(40)
    parts = {"constant": [5.0] * 40, "zero": [0.0] * 40, "short": [8.0], "holes": [3.0, None, 3.5, 2.5] * 10}
    table = pl.concat(
        pl.DataFrame({"unique_id": name, "ds": days[: len(y)], "y": y}) for name, y in parts.items()
    )
    table = table.filter(pl.col("ds").dt.day() != 20)
    for model in (trained("forecaster"), untrained("forecaster", epochs=1)[0].fit(table)):
        medians = dict(model.predict(table).group_by("unique_id").agg(pl.median("prediction")).rows())
        assert medians == pytest.approx({"constant": 5, "zero": 0, "short": 8, "holes": 3}, rel=0.5, abs=0.5)
    assert np.isnan(model.evaluate(table.filter(unique_id="zero"))["wql"])
    with pytest.raises(InputError, match="too short"):
        model.evaluate(table.filter(unique_id="short"))


def test_small_counts_get_a_negative_binomial_and_unused_columns_are_listed(caplog):
    caplog.set_level(logging.INFO)
    table = shops().with_columns(y=np.random.default_rng(0).poisson(2.0, 360))
    model = untrained("forecaster", epochs=6)[0].fit(table)
    assert "left out: 'promotion', 'kind', 'sales'" in caplog.text
    paths = model.sample_paths(table)["large"]
    assert model.settings.distribution == "negative-binomial"
    assert not (paths % 1).any()
    assert paths.mean() == pytest.approx(2, abs=0.6)


def test_the_distributions_draw_and_score_as_scipys_do():
    outputs, spread = torch.tensor([0.7, 0.2, -0.4]), torch.tensor(5.0)
    location, scale, freedom = map(float, StudentT._parameters(outputs))
    mean, shape = map(float, NegativeBinomial._parameters(outputs, spread))
    student, counts = stats.t(freedom, location, scale), stats.nbinom(shape, shape / (shape + mean))
    assert StudentT.losses(outputs, torch.tensor(2.0), spread).item() == pytest.approx(
        -student.logpdf(2), rel=1e-5
    )
    assert NegativeBinomial.losses(outputs, torch.tensor(0.6), spread).item() == pytest.approx(
        -counts.logpmf(3), rel=1e-5
    )
    many = outputs.expand(40_001, 3)
    assert stats.kstest(StudentT.draw(many, spread), student.cdf).statistic < 0.01
    drawn = (NegativeBinomial.draw(many, spread) * spread).round()
    np.testing.assert_allclose(
        [(drawn <= count).float().mean() for count in range(9)], counts.cdf(range(9)), atol=0.01
    )


def test_one_short_series_is_not_learnt_by_heart():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(3):
        walk = 50 + rng.normal(size=300).cumsum() + rng.normal(size=300)
        model = gatewise.Forecaster(horizon=7, hidden_size=16, layers=1).fit(walk[:120])
        coverages.append(model.evaluate(walk, windows=25)["coverage_80"])
    assert 0.6 < np.mean(coverages) < 0.95


def test_intervals_are_widened_until_they_hold_their_share_and_never_narrowed():
    truth = np.random.default_rng(0).normal(size=(50, 400))
    exact = np.broadcast_to(stats.norm.ppf(np.arange(1, 10) / 10)[:, None, None], (9, *truth.shape))
    assert widening_needed(truth, exact / 2.5) == pytest.approx(2.5, rel=0.02)
    assert widening_needed(truth, exact * 2) == widening_needed(truth * np.nan, exact) == 1


def quick(**options):
    return gatewise.Forecaster(**SMALL | {"epochs": 2, "horizon": 3} | options)


@pytest.mark.parametrize("value", [7, 0, -2.5, 1.7e9])
def test_a_constant_series_is_forecast_as_that_constant(value):
    forecast = quick().fit([value] * 40).predict([value] * 40)
    assert (forecast[["prediction", *QUANTILES]].to_numpy() == value).all()


def test_counts_that_are_steadier_than_chance_get_no_negative_binomial():
    steady = np.random.default_rng(0).integers(11, 14, 200)
    forecast = quick(epochs=10, learning_rate=0.02).fit(steady).predict(steady)
    assert 10 < forecast["q0.1"].min() < forecast["q0.9"].max() < 14


@pytest.mark.parametrize("value", [-12, 0.5])
def test_a_model_of_counts_refuses_what_it_cannot_forecast(value):
    model = quick(epochs=1).fit(np.random.default_rng(0).poisson(3, 60))
    with pytest.raises(InputError, match=f"the value {value}, and this model forecasts counts"):
        model.predict([1, value, 2])


def test_a_large_offset_of_the_target_or_a_covariate_costs_no_precision():
    table = shops(80).filter(unique_id="small").with_columns(pl.col("sales").round(1))
    errors = []
    for offset in (1e6, 1.7e9):
        shifted = table.with_columns(pl.col("sales", "promotion") + offset)
        model = quick(target="sales", future="promotion", epochs=20, learning_rate=0.02).fit(shifted)
        errors.append(model.evaluate(shifted, windows=5))
    assert all(scores["mae"] < 0.7 * scores["seasonal_naive_mae"] for scores in errors)


def test_no_forecast_falls_on_a_day_when_its_own_series_is_closed():
    weekday = pl.col("ds").dt.weekday()
    table = shops().filter(~((pl.col("unique_id") == "small") & (weekday == 5)))
    forecast = trained("forecaster").predict(table).with_columns(pl.col("ds").str.to_date())
    days = dict(forecast.group_by("unique_id").agg(weekday.sort()).rows())
    assert (days["small"], days["large"]) == ([1, 2, 3, 4, 6, 7], [1, 2, 3, 4, 5, 6, 7])


def test_a_forecasts_dates_go_into_a_workbook_as_dates():
    content = trained("forecaster").predict_bytes(shops(), "forecast.xlsx")
    assert pl.read_excel(content).row(0)[:2] == ("large", date(2024, 4, 30))


@pytest.mark.parametrize("kind", ["noise", "line", "season", "walk"])
def test_a_short_series_gets_intervals_no_narrower_than_its_best_simple_forecasts(kind):
    steps, exact = np.arange(140), stats.norm.ppf(np.arange(1, 10) / 10)[:, None]
    pattern = {"line": steps / 2, "season": 9 * (steps % 4)}.get(kind, 0)
    noises = np.random.default_rng(0).normal(size=(20, 140))
    histories = 1e9 + pattern + (noises.cumsum(1) if kind == "walk" else noises)
    assert np.mean([least_widening(own, 4, exact / 2) for own in histories]) == pytest.approx(2, rel=0.08)


def test_a_few_values_widen_the_intervals_where_none_can_be_held_out(monkeypatch):
    monkeypatch.setattr(StudentT, "draw", lambda outputs, _: 0.4 * torch.randn(outputs.shape[:2]))
    values = 100 + np.random.default_rng(0).normal(size=24)
    model = quick().fit(values)
    forecast = model.predict(values)
    assert model.history.best.validation == {}
    assert (forecast["q0.9"] - forecast["q0.1"]).mean() == pytest.approx(2 * 1.28 * values.std(), rel=0.25)

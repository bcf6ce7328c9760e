import logging
from datetime import date
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from cli.running import status_of
from scipy import stats
from tasks.samples import SMALL, shops, trained, untrained

import gatewise
from gatewise.errors import InputError
from gatewise.tasks.forecast.format1.decoding import _student_draws

LAST_WEEK = pl.col("ds") > pl.col("ds").max() - pl.duration(days=7)
QUANTILES = [f"q0.{tenth}" for tenth in range(1, 10)]


@cache
def with_covariates(role):
    options = {"target": "sales", "static": "kind", "future": "promotion", "epochs": 6} | (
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
    forecast = model.predict(history)
    quantiles = forecast[QUANTILES].to_numpy().T.reshape(9, 3, -1)
    errors = np.abs(truth - quantiles[4])
    pinball = [
        2 * np.abs((truth - q) * ((truth <= q) - level / 10)).sum() for level, q in enumerate(quantiles, 1)
    ]
    expected = {
        "rmse": np.sqrt(np.mean((forecast["mean"].to_numpy() - truth.ravel()) ** 2)),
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


def test_held_out_steps_reach_the_weights_only_once_validation_is_over():
    table = shops(300)
    changed = table.with_columns(
        pl.col(name)
        .sort_by(pl.when(LAST_WEEK).then(-pl.int_range(300)).otherwise(-999), maintain_order=True)
        .over("unique_id")
        for name in ("y", "sales", "promotion")
    )
    options = {"target": "sales", "static": "kind", "future": "promotion", "past": "y", "epochs": 1}
    first, second = (untrained("forecaster", **options)[0].fit(each) for each in (table, changed))
    assert first.history.best.validation != second.history.best.validation
    assert first.history.losses == pytest.approx(second.history.losses, rel=1e-6)
    assert not torch.equal(*(own.network.members[0].output.bias for own in (first, second)))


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


def test_one_short_series_is_not_learnt_by_heart():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(3):
        walk = 50 + rng.normal(size=300).cumsum() + rng.normal(size=300)
        model = gatewise.Forecaster(horizon=7, hidden_size=16, layers=1).fit(walk[:120])
        coverages.append(model.evaluate(walk, windows=25)["coverage_80"])
    assert 0.6 < np.mean(coverages) < 0.95


def quick(**options):
    return gatewise.Forecaster(**SMALL | {"epochs": 2, "horizon": 3} | options)


@pytest.mark.parametrize("value", [7, 0, -2.5, 1.7e9])
def test_a_constant_series_is_forecast_as_that_constant(value):
    forecast = quick().fit([value] * 40).predict([value] * 40)
    assert (forecast[["prediction", *QUANTILES]].to_numpy() == value).all()


def test_counts_that_are_steadier_than_chance_get_no_negative_binomial():
    steady = np.random.default_rng(0).integers(11, 14, 200)
    forecast = quick().fit(steady).predict(steady)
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
        model = quick(target="sales", future="promotion", epochs=5, learning_rate=0.02).fit(shifted)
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


def test_a_few_values_get_sound_intervals_where_none_can_be_held_out():
    values = 100 + np.random.default_rng(0).normal(size=(200, 18))
    values[100:] = 100 + (values[100:] - 100).cumsum(1)
    model = quick().fit(values[0, :15])
    assert model.history.best.validation == {}
    assert model.evaluate(values)["coverage_80"] == pytest.approx(0.8, abs=0.06)


def test_a_short_seasonal_series_beats_last_year_and_training_says_so(caplog):
    caplog.set_level(logging.INFO)
    rng = np.random.default_rng(0)
    values = np.linspace(100, 160, 60) * np.resize(rng.uniform(0.5, 2, 12), 60) * rng.normal(1, 0.02, 60)
    model = quick(horizon=12, season=12).fit(values[:48])
    scores, held = model.evaluate(values), model.schema["validation"]
    assert scores["mase"] < 0.5 * scores["seasonal_naive_mase"]
    said = [held[name] for name in ("mase", "seasonal_naive_mase", "last_value_mase")]
    assert "model {:.4g}, seasonal naive {:.4g}, last value {:.4g}".format(*said) in caplog.text


@pytest.mark.parametrize("drift", [0, 0.5])
def test_a_random_walk_gets_its_drift_and_intervals_that_widen_as_its_paths_do(drift):
    walks = 500 + np.random.default_rng(0).normal(drift, 1, (100, 209)).cumsum(1)
    model = quick(horizon=9, epochs=1).fit(walks[:10, :200])
    results, best = model.results(walks), walks[:, 199:200] + drift * np.arange(1, 10)
    assert results.scores["mae"] < 1.05 * np.abs(walks[:, 200:] - best).mean()
    widths = (results.quantiles[..., -1] - results.quantiles[..., 0]).mean(0)
    np.testing.assert_allclose(widths, 2 * 1.28 * np.sqrt(np.arange(1, 10)), rtol=0.2)
    (paths,) = model.sample_paths(walks[0], samples=4000).values()
    assert stats.spearmanr(paths[:, 3], paths[:, 8]).statistic == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.parametrize(("unit", "distribution"), [(1, "negative-binomial"), (2.5, "tweedie")])
def test_sparse_demand_leads_to_the_mean_which_rmse_scores(unit, distribution, caplog):
    sales = unit * np.random.default_rng(0).poisson(0.3, (60, 43))
    model = quick(epochs=6).fit(sales[:, :40])
    forecast = model.predict(sales[:, :40])
    assert (model.settings.distribution, forecast.columns[2]) == (distribution, "mean")
    assert forecast["mean"].mean() == pytest.approx(0.3 * unit, rel=0.15)
    assert "plan with the column `mean`" in caplog.text
    errors = forecast["mean"].to_numpy() - sales[:, 40:].ravel()
    assert model.evaluate(sales)["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_the_backtest_has_a_row_for_each_series_origin_and_step_and_flags_an_outlier():
    table = shops(100, seed=1)
    table = table.with_columns(pl.col("y") * (1 + (pl.int_range(300) == 297)))
    results = trained("forecaster").results(table, windows=2, by_step=True)
    rows = results.frame()
    assert rows.columns[:8] == [
        "unique_id",
        "origin",
        "ds",
        "steps_ahead",
        "actual",
        "percentile",
        "prediction",
        "mean",
    ]
    assert rows.row(0)[:4] == ("large", "2024-03-26", "2024-03-27", 1)
    assert (
        rows["actual"].to_list() == table.group_by("unique_id", maintain_order=True).tail(14)["y"].to_list()
    )
    assert rows.filter(pl.col("percentile") > 99.9).select("unique_id", "ds").rows() == [
        ("small", "2024-04-07")
    ]
    assert ((rows["percentile"] < 10) == (rows["actual"] < rows["q0.1"])).all()
    errors = rows.group_by("steps_ahead").agg((pl.col("actual") - pl.col("prediction")).abs().mean())
    for step, error in errors.rows():
        assert (
            results.scores[f"step_{step}_mae"] == results.by_step()["mae"][step - 1] == pytest.approx(error)
        )


def test_the_command_writes_the_backtest_and_prints_a_row_for_each_step(tmp_path, capsys):
    model, data, output = (tmp_path / name for name in ("model", "shops.csv", "backtest.csv"))
    trained("forecaster").save(model)
    shops().write_csv(data)
    assert status_of("evaluate", model, data, "--by-step", "--mase-season", "1", "-o", output) == 0
    scores = trained("forecaster").evaluate(data, by_step=True, mase_season=1)
    assert capsys.readouterr().out.splitlines()[-1].split()[:6:5] == ["step", f"{scores['step_7_mase']:.4f}"]
    assert pl.read_csv(output)["steps_ahead"].to_list() == [1, 2, 3, 4, 5, 6, 7] * 3


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_training_says_when_a_series_has_no_order_to_learn(is_shuffled, caplog):
    values = shops(400).filter(unique_id="large")["y"]
    quick(season=7, epochs=1).fit(values.shuffle(0) if is_shuffled else values)
    assert ("no better than guessing" in caplog.text) == is_shuffled


def test_mase_can_be_scaled_as_m4_scales_daily_data():
    table = shops(100, seed=1).filter(unique_id="medium")
    scores = trained("forecaster").evaluate(table, mase_season=1)
    assert scores["mase"] == pytest.approx(scores["mae"] / table["y"][:-7].diff().abs().mean())


@pytest.mark.parametrize("has_ids", [True, False])
def test_several_targets_each_get_their_own_forecast_and_scores(has_ids, tmp_path):
    table = shops().select("unique_id", "ds", "y", المبيعات=-3 * pl.col("y"))
    table = table if has_ids else table.filter(unique_id="small").drop("unique_id")
    quick(target="y,المبيعات", horizon=7).fit(table).save(tmp_path / "model")
    model, history = gatewise.load(tmp_path / "model"), table.filter(~LAST_WEEK)
    forecast, scores = model.predict(history), model.evaluate(table.filter(LAST_WEEK), history=history)
    for name in ("y", "المبيعات"):
        own, truth = forecast.filter(target=name), table.filter(LAST_WEEK)
        assert not has_ids or own["unique_id"].equals(truth["unique_id"])
        np.testing.assert_allclose(own["prediction"], truth[name], rtol=0.15)
        assert scores[f"target_{name}_mae"] == pytest.approx((own["prediction"] - truth[name]).abs().mean())
    assert model.predict(history, target=["المبيعات", "y"]).equals(forecast)
    with pytest.raises(InputError, match="needs as many columns"):
        model.predict(history, target="y")


def test_training_goes_on_from_a_model_with_new_categories():
    earlier = with_covariates("future")
    table = shops(seed=2).with_columns(pl.col("kind").replace("s", "a"))
    model = gatewise.Forecaster(epochs=1).fit(table, start_from=earlier)
    assert model.schema["layout"]["covariates"][0]["categories"] == ["l", "m", "s", "a"]
    scores = model.evaluate(shops(100, seed=1), windows=5)
    assert scores["wql"] < 0.5 * scores["seasonal_naive_wql"]
    with pytest.raises(InputError, match="horizon cannot become 3"):
        gatewise.Forecaster(horizon=3).fit(table, start_from=earlier)


def test_a_file_of_format_1_draws_its_releases_numbers_and_can_be_trained_further():
    bits = _student_draws(5)(np.stack([np.zeros((2, 6)), np.ones((2, 6)), np.full((2, 6), 1e9)]))
    angle, radius = torch.rand(2, 2, 3, generator=torch.Generator().manual_seed(5))
    normal = torch.cos(2 * np.pi * angle) * torch.sqrt(-2 * torch.log1p(-radius))
    np.testing.assert_allclose(bits, torch.cat([normal, -normal], 1), atol=1e-5)
    stored = Path(__file__).with_name("stored") / "forecaster-v1.safetensors"
    model = gatewise.Forecaster(epochs=1, learning_rate=1e-9).fit(shops(), start_from=stored)
    np.testing.assert_allclose(
        model.predict(shops())["mean"], gatewise.load(stored).predict(shops())["mean"], rtol=1e-4
    )

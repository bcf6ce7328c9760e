"""Scores the forecaster's defaults on competition data and on generated series.

    python -m benchmarks.forecast DATA_FOLDER [--rows m3-yearly alone ...] [--seeds 0 1 2] [--validation]

DATA_FOLDER holds m3/{yearly,quarterly,monthly,other}-{train,test}.csv, m4-hourly/Hourly-{train,test}.csv and
car-parts/{train,test}.csv. `--validation` scores the end of each training file, and opens no test file.
The row `alone` compares with statsforecast's AutoETS if `--ets` is given.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import gatewise

#: Each set's files, horizon and season.
WIDE = {
    "m3-yearly": ("m3/yearly-{}.csv", 6, 1),
    "m3-quarterly": ("m3/quarterly-{}.csv", 8, 4),
    "m3-monthly": ("m3/monthly-{}.csv", 18, 12),
    "m3-other": ("m3/other-{}.csv", 8, 1),
    "m4-hourly": ("m4-hourly/Hourly-{}.csv", 48, 24),
}


def read(path):
    if "car-parts" in path.parts:
        return [own["Values"].to_numpy() for own in pl.read_csv(path).partition_by("Series")]
    rows = pl.read_csv(path, infer_schema=False)[:, 1:].rows()
    return [np.array([float(cell) for cell in row if cell]) for row in rows]


def split(arguments, pattern, horizon):
    """The histories, and their continuations."""
    training = read(arguments.folder / pattern.format("train"))
    if arguments.validation:
        return [own[:-horizon] for own in training], [own[-horizon:] for own in training]
    return training, read(arguments.folder / pattern.format("test"))


def backtest(past, future, **options):
    started = time.process_time()
    model = gatewise.Forecaster(horizon=len(future[0]), **options).fit(past)
    return model, model.results(future, history=past), time.process_time() - started


def coverages(results):
    steps = results.by_step()["coverage_80"]
    return {"coverage_first": steps[0], "coverage_last": steps[-1]}


def competition(pattern, horizon, season, arguments, seed):
    model, results, seconds = backtest(*split(arguments, pattern, horizon), season=season, seed=seed)
    scores = {name: results.scores[name] for name in ("mase", "smape", "wql", "rmse")}
    return scores | coverages(results) | {"network": model.schema["blend"]["network"], "seconds": seconds}


def alone(arguments, seed):
    """Thirty monthly and thirty quarterly series, each with a model of its own."""
    rows = []
    for pattern, horizon, season in (WIDE["m3-monthly"], WIDE["m3-quarterly"]):
        pasts, futures = split(arguments, pattern, horizon)
        for row in np.linspace(0, len(pasts) - 1, 30).astype(int):
            past, future = pasts[row], futures[row]
            _, results, seconds = backtest([past], [future], season=season, seed=seed)
            scores = {name: results.scores[name] for name in ("mase", "seasonal_naive_mase")}
            if arguments.ets:
                from statsforecast.models import AutoETS

                errors = AutoETS(season_length=season).forecast(past, horizon)["mean"] - future
                scores["ets_mase"] = np.abs(errors).mean() / np.abs(past[season:] - past[:-season]).mean()
            rows.append(scores | coverages(results) | {"seconds": seconds})
    return pl.DataFrame(rows).mean().row(0, named=True)


def generated(count, steps, days, horizon, drift, weekly, arguments, seed):
    """Random walks, scored on 100 further horizons in all or one for each, beside four simple forecasts."""
    rng, later = np.random.default_rng(100 * arguments.validation + seed), horizon * max(1, 200 // count)
    times = np.arange(steps + later)
    values = 1000 + (drift + rng.normal(size=(count, len(times)))).cumsum(1)
    values += weekly * np.sin(2 * np.pi * times / 7)
    dates = np.datetime64("2000-01-03") + days * times
    table = pl.DataFrame(
        {
            "unique_id": (100 + np.arange(count)).repeat(len(times)),
            "ds": np.tile(dates, count),
            "y": values.ravel(),
        }
    )
    is_past = np.tile(times < steps, count)
    model = gatewise.Forecaster(horizon=horizon, seed=seed).fit(table.filter(is_past))
    results = model.results(table.filter(~is_past), history=table.filter(is_past))
    rows, origins, ahead = results.windows.rows[:, None], results.windows.origins[:, None], np.arange(horizon)
    slopes = (values[rows, origins - 1] - values[rows, 0]) / (origins - 1)
    errors = [
        np.abs(values[rows, origins + ahead - lags] + share * slopes * lags - results.actual).mean()
        for lags in (ahead + 1, (ahead // model.settings.season + 1) * model.settings.season)
        for share in (0, 1)
    ]
    widths = (results.quantiles[..., -1] - results.quantiles[..., 0]).mean(0)
    ratios = {
        "over_best_simple": results.scores["mae"] / min(errors),
        "over_root_of_steps": widths[-1] / widths[0] / horizon**0.5,
    }
    return ratios | coverages(results) | {"network": model.schema["blend"]["network"]}


ROWS = {name: partial(competition, *own) for name, own in WIDE.items()} | {
    "car-parts": partial(competition, "car-parts/{}.csv", 12, 12),
    "alone": alone,
    "walk": partial(generated, 1, 1000, 1, 5, 0, 0),
    "daily-drift": partial(generated, 40, 300, 1, 14, 0.2, 0),
    "daily-season": partial(generated, 20, 400, 1, 14, 0.2, 3),
    "weekly-drift": partial(generated, 40, 200, 7, 13, 0.5, 0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--ets", action="store_true")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.rows:
            scores = {key: round(value, 4) for key, value in ROWS[name](arguments, seed).items()}
            print(json.dumps({"row": name, "seed": seed} | scores), flush=True)


if __name__ == "__main__":
    main()

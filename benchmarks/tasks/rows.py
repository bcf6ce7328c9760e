"""The data sets, how each is split, and what it must reach."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

import gatewise

LOADS = ["HULL", "MUFL", "MULL", "LUFL", "LULL"]
DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@dataclass
class Row:
    task: str
    train: Path
    test: Path
    seconds: int
    is_met: Callable
    options: dict = field(default_factory=dict)
    test_options: dict = field(default_factory=dict)
    #: From the model's path and a way to run commands, the scores of others on the same data.
    peers: Callable = lambda model, command: {}


def at_least(key, target):
    return lambda scores: scores[key] >= target


def at_most(key, target):
    return lambda scores: scores[key] <= target


def split_table(table, scratch, name, cut, end=None):
    paths = scratch / f"{name}-train.csv", scratch / f"{name}-test.csv"
    table[:cut].write_csv(paths[0])
    table[cut:end].write_csv(paths[1])
    return paths


def rows_in(folder, scratch):
    """For each name, a function that prepares the row."""

    def files(name, pattern, parts=("train", "test")):
        return [folder / name / pattern.format(part) for part in parts]

    def archive(name, stem):
        return Row(
            "classify", *files(name, stem + "_{}.ts", ("TRAIN", "TEST")), 60, at_least("accuracy", 0.97)
        )

    def wnut17():
        train, test = files("wnut17", "{}.conll")

        def seqeval_f1(model, command):
            from seqeval.metrics import f1_score

            def tags(text):
                return [
                    [line.split("\t")[-1] for line in part.splitlines()]
                    for part in text.strip().split("\n\n")
                ]

            return {
                "seqeval_f1": f1_score(
                    tags(test.read_text("utf-8")), tags(command("predict", model, test).stdout)
                )
            }

        return Row(
            "tag",
            train,
            test,
            120,
            lambda scores: abs(scores["entity_f1"] - scores["seqeval_f1"]) < 1e-12,
            peers=seqeval_f1,
        )

    def shakespeare():
        text = (folder / "tiny-shakespeare/input.txt").read_text("utf-8")
        train, test, cut = scratch / "plays-train.txt", scratch / "plays-test.txt", len(text) * 9 // 10
        train.write_text(text[:cut], "utf-8")
        test.write_text(text[cut:], "utf-8")
        return Row("lm", train, test, 600, at_most("nats_per_token", 1.5), {"unit": "char"})

    def m4():
        def is_met(scores):
            return (
                scores["wql"] <= 0.029 and scores["smape"] <= 10.5 and 0.73 <= scores["coverage_80"] <= 0.87
            )

        train, test = files("m4-hourly", "Hourly-{}.csv")
        return Row("forecast", train, test, 300, is_met, {"horizon": 48}, {"history": train})

    def oil_temperature():
        """Trains on the first four fifths, and forecasts each day of the last from what came before it."""

        def is_met(scores):
            return scores["rmse"] < min(scores["last_value_rmse"], scores["seasonal_naive_rmse"])

        table = pl.read_csv(folder / "etth1/ETTh1.csv")
        train, test = split_table(table, scratch, "oil", len(table) * 4 // 5)
        return Row("forecast", train, test, 120, is_met, {"target": "OT", "horizon": 24}, {"history": train})

    def load():
        table = pl.read_csv(folder / "etth1/ETTh1.csv").drop("OT")
        train, test = split_table(table, scratch, "load", len(table) * 4 // 5)

        def ridge(model, _):
            return {
                "ridge_rmse": ridge_rmse(
                    pl.read_csv(train), pl.read_csv(test), gatewise.load(model).settings.window
                )
            }

        return Row(
            "regress",
            train,
            test,
            120,
            lambda scores: scores["rmse"] < scores["ridge_rmse"],
            {"target": "HUFL"},
            peers=ridge,
        )

    def digits():
        """Spells out the name of each of scikit-learn's images of digits."""
        from sklearn.datasets import load_digits

        images, numbers = load_digits(return_X_y=True)
        table = pl.DataFrame(images).with_columns(target=np.array(DIGIT_NAMES)[numbers])
        shuffled = table[np.random.default_rng(0).permutation(len(table))]
        return Row(
            "seq2seq", *split_table(shuffled, scratch, "digits", 1400), 60, at_most("sequence_error", 0.05)
        )

    sounds = files("fsdd", "{}.csv")
    return {
        "japanese-vowels": lambda: archive("japanese-vowels", "JapaneseVowels"),
        "basic-motions": lambda: archive("basic-motions", "BasicMotions"),
        "fsdd-labels": lambda: Row("classify", *sounds, 60, at_least("accuracy", 0.97)),
        "etth1-load": load,
        "digits": digits,
        "ud-english-partut": lambda: Row(
            "tag", *files("ud-english-partut", "en_partut-ud-{}.conllu"), 120, at_least("accuracy", 0.9615)
        ),
        "wnut17": wnut17,
        "fsdd-transcripts": lambda: Row("transcribe", *sounds, 180, at_most("wer", 0.08)),
        "etth1-oil": oil_temperature,
        "m4-hourly": m4,
        "tiny-shakespeare": shakespeare,
        "ptb": lambda: Row("lm", *files("ptb", "{}.txt"), 1800, at_most("perplexity", 100)),
        "cmudict-g2p": lambda: Row(
            "seq2seq", *files("cmudict-g2p", "{}.tsv"), 1800, at_most("sequence_error", 0.26)
        ),
    }


def ridge_rmse(train, test, window):
    """Ridge regression on windows of the standardised loads, with its penalty chosen by cross-validation.

    Like the network, it sees the test rows without the rows before them.
    """
    from sklearn.linear_model import RidgeCV

    mean, deviation = train[LOADS].to_numpy().mean(0), train[LOADS].to_numpy().std(0)

    def windows(table):
        padded = np.pad((table[LOADS].to_numpy() - mean) / deviation, ((window - 1, 0), (0, 0)), "edge")
        return sliding_window_view(padded, window, axis=0).reshape(len(table), -1)

    ridge = RidgeCV(np.logspace(-3, 3, 7)).fit(windows(train), train["HUFL"])
    return float(np.sqrt(np.mean((ridge.predict(windows(test)) - test["HUFL"].to_numpy()) ** 2)))

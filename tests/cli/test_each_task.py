"""From a file to a model, scores and predictions, for each task's command."""

import csv
import io
import json

import polars as pl
import pytest
from cli.running import status_of
from polars.testing import assert_frame_equal
from tasks import samples

import gatewise


def table(folder, frame):
    frame.write_csv(folder / "data.csv")
    return folder / "data.csv"


def text(folder, name, content):
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name


def windows(folder):
    arrays, labels = samples.waves(20)
    return table(folder, samples.long_table(arrays, label=labels))


def tagged(folder):
    pairs = zip(*samples.sentences(20), strict=True)
    lines = ("".join(f"{a}\t{b}\n" for a, b in zip(*pair, strict=True)) for pair in pairs)
    return text(folder, "data.conll", "\n".join(lines))


def sounds(folder):
    melodies, words = samples.melodies(12)
    return samples.write_sounds(folder, melodies, text=words)


def pairs(folder):
    return table(folder, pl.DataFrame(samples.spellings(30), schema=["digits", "words"], orient="col"))


FORECAST_KEYS = {"rmse", "mae", "smape", "mase", "wql", "coverage_80", "seasonal_naive_smape"}
#: The file, further options, the keys of the scores, and the rows of the predictions.
TASKS = {
    "classify": (windows, "", {"accuracy", "macro_f1"}, 20),
    "regress": (lambda f: table(f, samples.river(90)), "--target flow", {"rmse", "mae", "r2"}, 90),
    "tag": (tagged, "", {"accuracy", "entity_f1"}, sum(map(len, samples.sentences(20)[0]))),
    "lm": (
        lambda f: text(f, "data.txt", "\n".join(samples.story(30))),
        "--unit char",
        {"perplexity", "nats_per_token"},
        30,
    ),
    "forecast": (lambda f: table(f, samples.shops(60)), "--horizon 5 --season 7", FORECAST_KEYS, 15),
    "seq2seq": (pairs, "", {"sequence_error", "token_error", "bleu"}, 30),
    "transcribe": (sounds, "", {"wer", "cer"}, 12),
}


@pytest.mark.parametrize("task", TASKS)
def test_train_evaluate_and_predict(task, tmp_path, capsys):
    write, options, keys, rows = TASKS[task]
    data, model = write(tmp_path), tmp_path / "model"
    small = f"--hidden-size 16 --layers 1 --epochs 2 {options}".split()
    assert status_of("train", task, data, "-o", model, *small) == 0
    assert not list(tmp_path.glob("*.checkpoint"))

    assert status_of("evaluate", model, data, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.keys() >= keys
    assert scores == gatewise.load(model).evaluate(data)

    assert status_of("predict", model, data, "-o", tmp_path / "out.csv") == 0
    written = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))))
    assert len(written) == rows
    assert "prediction" in written[0]


def test_generate_continues_the_prompt_or_suggests_words(tmp_path, capsys):
    samples.trained("words").save(tmp_path / "model")
    options = "--prompt", "the dog", "--temperature", 0
    assert status_of("generate", tmp_path / "model", *options, "--length", 2) == 0
    assert capsys.readouterr().out == "the dog says woof\n"
    assert status_of("generate", tmp_path / "model", "--prompt", "the", "--suggest", 2) == 0
    assert {line.split("\t")[0] for line in capsys.readouterr().out.splitlines()} == {"cat", "dog"}


@pytest.mark.parametrize("name", samples.RECIPES)
def test_predictions_do_not_depend_on_the_blocks(name, monkeypatch):
    model, data = samples.trained(name), samples.RECIPES[name][1]()[0][:150]
    whole = pl.read_csv(model.predict_bytes(data, "out.csv"))
    for size in (
        "data.text.texts._BLOCK_BYTES",
        "data.text.sentences._BLOCK_TOKENS",
        "tasks.supervised.rows.BLOCK_ROWS",
    ):
        monkeypatch.setattr(f"gatewise.{size}", 64)
    monkeypatch.setattr("gatewise.tasks.forecast.decoding._WINDOWS_IN_A_BATCH", 1)
    assert_frame_equal(pl.read_csv(model.predict_bytes(data, "out.csv")), whole, abs_tol=2e-4)
